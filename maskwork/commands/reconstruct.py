"""`reconstruct`: what an MAE makes of pictures with most of their patches hidden."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

from maskwork.config.schema.training import BandSettings
from maskwork.datasets.sources.splitting.select_splits import open_files
from maskwork.errors import Problems, UserError
from maskwork.files import output_file
from maskwork.jobs.drawing import save_picture
from maskwork.jobs.models import method_of, open_model
from maskwork.jobs.prepare.pixels import for_inference, seen_by
from maskwork.jobs.prepare.settings import load_settings
from maskwork.jobs.use.reconstruction import BORROWED, draw_reconstructions

_MAX_FILES = 256


def reconstruct(
    model: str | Path,
    files: Sequence[str | Path],
    output: str | Path,
    *,
    mask_ratio: float | None = None,
    seed: int = 0,
    **settings: Any,
) -> dict[str, Any]:
    """Draw each file's original, masked and reconstructed forms side by side."""
    given = load_settings(BandSettings, settings, problems := Problems())
    problems.raise_any()
    target, weights = output_file(output, ".png", ".jpg", ".jpeg", inputs=files), open_model(model)
    if not method_of(weights).reconstructs:
        raise UserError(
            f"{model} has no MAE decoder, so it cannot reconstruct. Use a pre-trained MAE with its decoder."
        )
    if mask_ratio is not None:
        if not 0 < mask_ratio < 1:
            raise UserError("mask_ratio must lie between 0 and 1.")
        weights = weights._replace(spec=weights.spec.replace(mask_ratio=mask_ratio))
    source = open_files([str(file) for file in files])
    if len(source) > _MAX_FILES:
        raise UserError(f"One image holds at most {_MAX_FILES} reconstructions, not {len(source)}. Name fewer files.")
    weights = for_inference(weights, source, given)
    save_picture(draw_reconstructions(weights, seen_by(weights.spec.encoder, source), seed), target)
    return {"output": str(target), "note": BORROWED.replace("\n", " ") if weights.spec.norm_pix_loss else None}
