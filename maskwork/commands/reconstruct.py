"""`reconstruct`: what an MAE makes of pictures with most of their patches hidden."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

from maskwork.datasets.sources import discover
from maskwork.errors import UserError
from maskwork.files import output_file
from maskwork.jobs.drawing import save_picture
from maskwork.jobs.models import entry_of, open_model
from maskwork.jobs.reconstruction import BORROWED, draw_reconstructions

_MAX_FILES = 256


def reconstruct(
    model: str | Path,
    files: Sequence[str | Path],
    output: str | Path,
    *,
    mask_ratio: float | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Draw each file's original, masked and reconstructed forms side by side."""
    target, weights = output_file(output, ".png", ".jpg", ".jpeg", inputs=files), open_model(model)
    if not entry_of(weights).reconstructs:
        raise UserError(
            f"{model} has no MAE decoder, so it cannot reconstruct. Use a pre-trained MAE with its decoder."
        )
    if mask_ratio is not None:
        if not 0 < mask_ratio < 1:
            raise UserError("mask_ratio must lie between 0 and 1.")
        weights = weights._replace(spec=weights.spec.replace(mask_ratio=mask_ratio))
    source = discover.open_files([str(file) for file in files])
    if len(source) > _MAX_FILES:
        raise UserError(f"One picture holds at most {_MAX_FILES} reconstructions, not {len(source)}. Name fewer files.")
    save_picture(draw_reconstructions(weights, source, seed), target)
    return {"output": str(target), "note": BORROWED.replace("\n", " ") if weights.spec.norm_pix_loss else None}
