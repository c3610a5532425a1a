"""`compare`: is one model better than another, or could the difference be noise?"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Sequence

from maskwork.errors import UserError
from maskwork.jobs.use.compare import compare_models
from maskwork.jobs.use.compiling import stops_once_compiled


@stops_once_compiled
def compare(
    models: Sequence[str | Path],
    data_path: Any,
    *,
    split: str | None = None,
    metric: str = "auto",
    pool: str = "levels",
    **settings: Any,
) -> dict[str, Any]:
    """Each model's `score` on the same samples, and its `difference` from the first, with 95% intervals.

    A model with a head is judged by its own predictions, and an encoder by the head that `fit` would give it.
    """
    several = [models] if isinstance(models, (str, os.PathLike)) else list(models)
    if len(several) < 2:
        raise UserError("Give two or more models to compare. `evaluate` and `probe` judge one.")
    return compare_models(several, data_path, split, pool, metric, settings)
