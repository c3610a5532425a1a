"""Looking at a model while it trains. The checks work on copies and draw from no shared generator."""

from __future__ import annotations

import functools
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable

import numpy as np
from PIL import Image

from maskwork.core.backends.base import Backend
from maskwork.core.measure import probes
from maskwork.core.run import run_folder
from maskwork.core.run.best import Best
from maskwork.core.run.trainer import BLANK_INPUT
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.draws import Draws
from maskwork.datasets.feeds import EvaluationFeed
from maskwork.datasets.sources.base import Source, Subset
from maskwork.geometry import Shape
from maskwork.jobs import models
from maskwork.jobs.drawing import as_rgb, save_picture
from maskwork.jobs.inference import Inference, input_of, parts_of
from maskwork.jobs.job import Job
from maskwork.jobs.reconstruction import draw_reconstructions, mean_predictor_loss
from maskwork.jobs.scoring import FIGURES, Scores, usual_figure

log = logging.getLogger(__name__)

_THUMBNAIL = 128
_RECONSTRUCTIONS = 6
_GLANCE, _GLANCED_AT = 16, 128  # pixels a side, and samples


def validation_feed(job: Job) -> EvaluationFeed:
    assert job.splits.validation is not None
    shown = input_of(job.spec.encoder, job.settings["num_clips"])
    return EvaluationFeed(job.splits.validation, *shown, job.settings["max_bad_share"])


def _save_picture(run: Path, name: str, picture: Image.Image) -> str:
    save_picture(picture, run / run_folder.PICTURES / name)
    return f"{run_folder.PICTURES}/{name}"


@dataclass
class _Check:
    """Every process calls `during` and `at_end`; only the one that writes has a `folder`."""

    job: Job
    backend: Backend
    folder: Path | None
    track: Callable[[dict[str, Any]], None]

    def so_far(self) -> dict[str, Any]:
        """For the summary of a run, finished or not."""
        return {}

    def _record(self, step: int, figures: dict[str, Any]) -> None:
        hidden = "top5" if len(self.job.spec.classes) <= 5 else ""
        shown = ", ".join(
            f"{n} {value:.4g}" for n, value in figures.items() if isinstance(value, float) and n != hidden
        )
        log.info("Step %d: %s.", step, shown)
        if self.folder:
            run_folder.append_line(self.folder / run_folder.EVALUATIONS, {"step": step, **figures})
            self.track({"step": step, **figures})


class Validation(_Check):
    """A classifier's accuracy, on the back end that trains it."""

    @functools.cached_property
    def _feed(self) -> EvaluationFeed:
        return validation_feed(self.job)

    @functools.cached_property
    def best(self) -> Best | None:
        """In the process that writes."""
        by, source = self.job.settings["best_by"], self._feed.source
        by = by if by != "auto" else "map" if source.tags else usual_figure(source.labels)
        return Best(self.folder, by) if self.folder else None

    def so_far(self) -> dict[str, Any]:
        return self.best.summary() if self.best else {}

    def during(self, step: int) -> tuple[Scores, dict[str, Any]]:
        scores, best = Scores(self._feed.source, parts_of(self.backend, self._feed)), self.best
        result = {**scores.result(), "bad_files": self._feed.bad_files.names()}
        figures = {name: result[name] for name in FIGURES if name in result}
        self._record(step, figures)
        if self.backend.group.on_writer(lambda: best and scores.is_finite and best.is_beaten_by(figures)):
            weights = Weights(self.job.spec, self.backend.weights())
            self.backend.group.on_writer(lambda: best.keep(weights, {"step": step, **figures}) if best else None)
        return scores, result

    def at_end(self, step: int) -> dict[str, Any]:
        scores, result = self.during(step)
        if self.folder:
            frames = self.job.spec.encoder.frames
            thumbnails = EvaluationFeed(self._feed.source, Shape(_THUMBNAIL, _THUMBNAIL, min(frames, 1), 1))
            for place, mistake in enumerate(result["mistakes"]):
                pixels = thumbnails.collate([mistake["index"]])["pixels"].reshape(-1, _THUMBNAIL, _THUMBNAIL)
                picture = Image.fromarray(as_rgb(pixels.permute(1, 2, 0).numpy()))
                mistake["picture"] = _save_picture(self.folder, f"mistake-{place:02}.jpg", picture)
            run_folder.write_validation(self.folder, {**result, "outcomes": _outcomes(scores)})
        bad_files = self.job.feed.bad_files.names() + result["bad_files"]
        shown = {name: value for name, value in result.items() if name in FIGURES or name.endswith("_interval")}
        return {**shown, "nb_classes": len(result["classes"]), "warnings": result["warnings"], "bad_files": bad_files}


def _outcomes(scores: Scores) -> dict[str, Any]:
    """What a report needs in order to compare runs sample by sample."""
    marks = np.where(scores.read, np.where(scores.right, ord("1"), ord("0")), ord("-")).astype(np.uint8)
    labels = None if scores.source.tags else scores.source.labels.tolist()
    return {"fingerprint": scores.source.fingerprint, "right": marks.tobytes().decode(), "labels": labels}


class FeatureCheck(_Check):
    """The quality of an encoder's features. It is measured on the host, so an IPU needs no second executable."""

    _untrained_knn: float | None = None

    def during(self, step: int) -> dict[str, Any]:
        weights = Weights(self.job.spec, self.backend.weights())
        return self.backend.group.on_writer(lambda: self._measure(step, weights))

    def at_end(self, step: int) -> dict[str, Any]:
        job = self.job
        figures = self.during(step) if 0 < job.run.eval_every <= step else {}
        if job.method.reconstructs:
            figures["mean_predictor_loss"] = mean_predictor_loss(job.spec, job.feed.example(job.feed.shapes[0]))
        return figures

    def _measure(self, step: int, weights: Weights) -> dict[str, Any]:
        job = self.job
        figures, held = self._judge(weights)
        if "knn_top1" in figures:
            if self._untrained_knn is None:
                fresh = models.untrained(job.method, job.spec, job.execution.seed).stored()
                self._untrained_knn = self._judge(Weights(job.spec, fresh))[0]["knn_top1"]
            figures["untrained_knn_top1"] = self._untrained_knn
        if job.method.reconstructs and self.folder:
            shown = Subset(held, np.linspace(0, len(held) - 1, min(len(held), _RECONSTRUCTIONS)).astype(int))
            picture = draw_reconstructions(weights, shown, columns=2, quiet=True)
            figures["reconstruction"] = _save_picture(self.folder, f"step-{step:08}.jpg", picture)
        self._record(step, figures)
        if figures["collapsed"]:
            cure = BLANK_INPUT if job.is_blank else "Lower --lr or, for JEPA, raise --ema."
            log.warning("The features have collapsed: they barely differ between samples. %s", cure)
        return figures

    def _judge(self, weights: Weights) -> tuple[dict[str, Any], Source]:
        """The figures, and the samples that were held out for them."""
        size, workers = min(self.job.execution.batch.size, 64), self.job.execution.workers
        host = {"device": self.backend.host_device, "batch_size": size, "num_workers": workers, "max_bad_share": 1}
        inference, encoder = Inference.resolve(host), models.encoder_of(weights)
        memory, held = self._samples()
        queries = inference.run(encoder, held)
        figures: dict[str, Any] = probes.feature_health(queries.values, self._varies_in_one_way)
        if memory is not None:
            known = inference.run(encoder, memory)
            figures["knn_top1"] = probes.accuracy(
                probes.knn_predict(known.values, known.labels, queries.values), queries.labels
            )
        return figures, held

    @functools.cached_property
    def _varies_in_one_way(self) -> bool:
        held = self._samples()[1]
        feed = EvaluationFeed(held, Shape(_GLANCE, _GLANCE, min(self.job.spec.encoder.frames, 1), 1))
        batch = feed.collate(np.linspace(0, len(held) - 1, min(len(held), _GLANCED_AT)).astype(int).tolist())
        return bool(batch["valid"].any()) and probes.varies_in_one_way(batch["pixels"][batch["valid"]])

    def _samples(self) -> tuple[Source | None, Source]:
        """Labelled samples to remember, if there are any, and others to judge on."""
        train, validation = self.job.splits

        def some(source: Source, candidates: np.ndarray) -> Source:
            return Subset(source, np.sort(candidates[: self.job.settings["eval_samples"]]))

        def shuffled(source: Source) -> np.ndarray:
            return Draws("feature check").permutation(len(source))[0]

        order = shuffled(train)
        labelled = order[train.labels[order] >= 0]
        if len(train.classes) < 2 or len(labelled) < 4 or train.tags:
            return None, some(train, order)
        if validation is not None and (validation.labels >= 0).all():
            return some(train, labelled), some(validation, shuffled(validation))
        return some(train, labelled[len(labelled) // 4 :]), some(train, labelled[: len(labelled) // 4])
