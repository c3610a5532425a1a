"""Validating a model that has a head, on the back end that trains it, and keeping its best weights."""

from __future__ import annotations

import functools
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, TypeVar, cast

import numpy as np
import torch

from maskwork.config.schema.tasks import FinetuneConfig
from maskwork.core.run import run_folder
from maskwork.core.run.best import Best
from maskwork.core.run.checkpoints import Checkpoint
from maskwork.core.weights.model_file import Weights, write_model_file
from maskwork.datasets.draws import Draws
from maskwork.datasets.feeds import EvaluationFeed
from maskwork.jobs.models import views_of
from maskwork.jobs.prepare.job import Job
from maskwork.jobs.thumbnails import with_pictures
from maskwork.jobs.train.monitor import Monitor
from maskwork.jobs.use.inference import chunks_of, scored
from maskwork.tasks import task_of
from maskwork.tasks.scorer import Scorer

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_KEPT_OUTPUTS, _ENOUGH = 2**20, 500  # for calibrating: so many values, but at least so many samples


def validation_feed(job: Job) -> EvaluationFeed:
    assert job.splits.validation is not None
    views = views_of(job.spec.encoder, job.config.num_clips)
    return EvaluationFeed(job.splits.validation, views, job.config.max_bad_share)


@dataclass
class Validation(Monitor):
    files: str = ""  # stands for the bytes of the validation samples

    @functools.cached_property
    def _feed(self) -> EvaluationFeed:
        return validation_feed(self.job)

    @functools.cached_property
    def _best(self) -> Best | None:
        """In the process that writes."""
        task, source, config = task_of(self.job.spec), self._feed.source, self.job.config
        assert isinstance(config, FinetuneConfig)
        metric = task.metric(task.deciding_metric(config.best_by, source.targets))
        samples = source.fingerprint + self.files
        return Best(self.folder, metric.key, metric.higher_is_better, samples) if self.folder else None

    def so_far(self) -> dict[str, Any]:
        return {"target": self.job.spec.target, **(self._best.summary() if self._best else {})}

    def on_resuming(self, checkpoint: Checkpoint) -> None:
        other_run, step = Path(checkpoint.weights.origin).parent.parent, checkpoint.progress.step
        self._with_best(lambda best: best.take_over(other_run, step))
        if stale := self._with_best(Best.if_stale):
            log.info("The best weights so far may have been validated on other samples, so they are validated again.")
            self.backend.restore(stale.tensors, checkpoint.state)
            scorer, result = self._validate()
            weights, figures = stale._replace(spec=scorer.spec), self._figures(result)
            self._with_best(lambda best: best.keep(weights, {"step": best.figures["step"], **figures}))

    def during(self, step: int) -> tuple[Scorer, dict[str, Any]]:
        scorer, result = self._validate()
        figures = self._figures(result)
        self.record(step, figures, [metric.key for metric in task_of(self.job.spec).shown_metrics(result)])
        if self._with_best(lambda best: scorer.is_finite and best.is_beaten_by(figures)):
            weights = Weights(scorer.spec, self.backend.weights())
            self._with_best(lambda best: best.keep(weights, {"step": step, **figures}))
        return scorer, result

    def _with_best(self, action: Callable[[Best], _T]) -> _T:
        """Every process gets the result of the one that writes."""
        return self.backend.group.on_writer(lambda: action(cast(Best, self._best)))

    def at_end(self, step: int) -> dict[str, Any]:
        scorer, result = self.during(step)
        weights = None if scorer.spec == self.job.spec else Weights(scorer.spec, self.backend.weights())
        if self.folder:
            if weights:  # the model was saved before this validation, which might have failed
                write_model_file(self.folder / run_folder.MODEL, weights)
            shown = with_pictures(self.folder, scorer, result)
            run_folder.write_validation(self.folder, {**result, **shown, "outcomes": outcomes(scorer)})
        bad_files = self.job.feed.bad_files.names() + result["bad_files"]
        return {**task_of(self.job.spec).summary(result), "warnings": result["warnings"], "bad_files": bad_files}

    def _validate(self) -> tuple[Scorer, dict[str, Any]]:
        scorer = self._calibrated()
        result = scorer.result()
        return scorer, {
            **result,
            "bad_files": self._feed.bad_files.names(),
        }

    def _calibrated(self) -> Scorer:
        """Its `spec` has the calibration that these samples give. That changes probabilities, and no answer."""
        spec, source, config = self.job.spec, self._feed.source, self.job.config
        task, chunks = task_of(spec), chunks_of(self.backend, self._feed)
        if task.is_dense:
            return scored(chunks, source, spec)
        assert isinstance(config, FinetuneConfig)
        is_kept = Draws("calibration").permutation(len(source))[0] < max(_ENOUGH, _KEPT_OUTPUTS // len(spec.outputs))
        scorer, kept = task.scorer(source, spec), []
        for indices, outputs in (part.means() for part in chunks):
            scorer.add(indices.numpy(), outputs)
            own = torch.from_numpy(is_kept[indices.numpy()])
            kept.append((indices[own], outputs[own]))
        indices, outputs = map(torch.cat, zip(*kept))
        if not (scorer.is_finite and len(indices)):
            return scorer
        held, train = source.targets.take(indices.numpy()), self.job.splits.train.targets
        is_balanced = config.balance or (config.fit_head and task.favours_rare)
        scorer.spec = task.calibrated(spec, outputs, held, train, is_balanced)
        if scorer.spec != spec and is_kept.all():  # so that the figures are those that `evaluate` gives
            scorer = task.scorer(source, scorer.spec)
            scorer.add(indices.numpy(), outputs * scorer.spec.logit_scale)
        return scorer

    def _figures(self, result: dict[str, Any]) -> dict[str, Any]:
        return {key: result.get(key) for key in (*(metric.key for metric in task_of(self.job.spec).metrics), "count")}


def outcomes(scorer: Scorer) -> dict[str, Any] | None:
    """What a report needs in order to compare runs sample by sample. An unreadable sample has no value."""
    task, source, indices = task_of(scorer.spec), scorer.source, np.flatnonzero(scorer.read)

    def for_each(values: np.ndarray) -> list[Any]:
        return list(map(dict(zip(indices.tolist(), values.tolist())).get, range(len(source))))

    for metric in (task.usual_metric(source.targets), *task.compared_by) if scorer.is_finite else ():
        if (measure := scorer.measure(metric, indices)).values is not None:
            return {
                "fingerprint": source.fingerprint,
                "metric": metric,
                "values": for_each(measure.values),
                "strata": for_each(measure.strata) if measure.strata is not None and measure.strata.any() else None,
                "groups": None if source.groups is None else source.groups.tolist(),
            }
    return None
