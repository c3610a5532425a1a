"""`select`: the images to label next."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Sequence

from maskwork.config.schema.tasks import DEFAULT_ENCODER, FitConfig
from maskwork.datasets.sources.reading.together import parts_of
from maskwork.errors import Problems, UserError
from maskwork.jobs.models import open_model
from maskwork.jobs.prepare.data import absolute_paths
from maskwork.jobs.prepare.settings import load_settings
from maskwork.jobs.select.run import select_run
from maskwork.jobs.select.sheet import check_output
from maskwork.jobs.use.compiling import stops_once_compiled
from maskwork.jobs.use.inference import Inference

_MOST = 10_000


@stops_once_compiled
def select(
    model: str | Path = DEFAULT_ENCODER,
    data_path: str | Path | None = None,
    count: int = 100,
    output: str | Path | None = None,
    *,
    input_size: int | Sequence[int] | None = None,
    seed: int = 0,
    **settings: Any,
) -> dict[str, Any]:
    """The `paths` of the `count` samples of `data_path` to label next. If `model` is a run, its labels are counted in.

    The CSV file `output` gets them too, with empty labels, and a page beside it shows them.
    """
    if not (isinstance(data_path, (str, os.PathLike)) and os.fspath(data_path)):
        raise UserError("Give the pool as --data_path: a folder, or a list of files.")
    if not (isinstance(count, int) and 1 <= count <= _MOST):
        raise UserError(f"count must be a whole number from 1 to {_MOST:,}.")
    target = None if output is None else check_output(output, parts_of(os.fspath(data_path)))
    weights = open_model(model)
    inference = Inference.resolve(settings, weights)
    given = {"encoder": os.fspath(model), "data_path": data_path, "input_size": input_size, "seed": seed, **settings}
    config = load_settings(FitConfig, given, problems := Problems(), target=weights.spec.target)
    problems.raise_any()
    return select_run(config.replace(**absolute_paths(config)), weights, inference, count, target)
