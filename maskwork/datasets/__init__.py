"""The host side: sources, samplers, masks and batches. Nothing here imports `maskwork.core`.

The names in `__all__` are public, and each works alone with a plain `torch.utils.data.DataLoader`.
"""

from maskwork.lazy import lazy_names

__all__ = [
    "AspectViewBatchSampler",
    "GeneratedData",
    "MaskedImageFolder",
    "MultiBlock3DMaskCollator",
    "MultiBlockMaskCollator",
    "MultiScaleBatchSampler",
    "round_to_multiple",
]

__getattr__ = lazy_names(
    __name__,
    AspectViewBatchSampler="samplers.views",
    GeneratedData="standalone",
    MaskedImageFolder="standalone",
    MultiBlock3DMaskCollator="masks.collators",
    MultiBlockMaskCollator="masks.collators",
    MultiScaleBatchSampler="samplers.multiscale",
    round_to_multiple="samplers.views",
)
