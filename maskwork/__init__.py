"""Pre-train vision transformers by hiding part of the input."""

__version__ = "0.1.0"
