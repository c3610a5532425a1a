"""Weights from and for other libraries."""

from maskwork.core.interchange.opening import open_weights

__all__ = ["open_weights"]
