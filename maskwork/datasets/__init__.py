"""The host side: sources, samplers, masks and batches. Nothing here imports `maskwork.core`.

The names in `__all__` are public, and each works alone with a plain `torch.utils.data.DataLoader`.
"""

from maskwork.lazy import lazy_names

_MODULES = {
    "AspectViewBatchSampler": "samplers.views",
    "GeneratedData": "standalone",
    "MaskedImageFolder": "standalone",
    "MultiBlock3DMaskCollator": "masks.collators",
    "MultiBlockMaskCollator": "masks.collators",
    "MultiScaleBatchSampler": "samplers.multiscale",
    "open_for_export": "for_exports",
    "round_to_multiple": "samplers.views",
}
__all__ = list(_MODULES)
__getattr__ = lazy_names(__name__, **_MODULES)
