"""The quality of an encoder's features while it trains. It is measured on the host, so an IPU needs no second graph."""

from __future__ import annotations

import functools
import logging
from typing import Any

import numpy as np

from maskwork.config.schema.tasks import PretrainConfig
from maskwork.core.measure import probes
from maskwork.core.run.run_folder import PICTURES
from maskwork.core.run.trainer import BLANK_INPUT
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.draws import Draws
from maskwork.datasets.feeds import EvaluationFeed
from maskwork.datasets.sources.base import Source, Subset
from maskwork.datasets.targets.classes import Classes
from maskwork.datasets.tiles.viewed import Viewed
from maskwork.datasets.transforms.views import EvaluationViews
from maskwork.geometry import Shape
from maskwork.jobs import models
from maskwork.jobs.drawing import save_picture
from maskwork.jobs.train.monitor import Monitor
from maskwork.jobs.use.inference import Inference
from maskwork.jobs.use.probe import classes_of, score_classes
from maskwork.jobs.use.reconstruction import draw_reconstructions, mean_predictor_loss

log = logging.getLogger(__name__)

_RECONSTRUCTIONS = 6
_GLANCE, _GLANCED_AT = 16, 128  # pixels a side, and samples


class FeatureMonitor(Monitor):
    _untrained_knn: float | None = None

    def during(self, step: int) -> dict[str, Any]:
        weights = Weights(self.job.spec, self.backend.weights())
        return self.backend.group.on_writer(lambda: self._measure(step, weights))

    def at_end(self, step: int) -> dict[str, Any]:
        job = self.job
        figures = self.during(step) if 0 < job.config.eval_every <= step else {}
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
            image = draw_reconstructions(models.for_single_tiles(weights), shown, columns=2, quiet=True)
            figures["reconstruction"] = f"{PICTURES}/step-{step:08}.jpg"
            save_picture(image, self.folder / figures["reconstruction"])
        self.record(step, figures, [name for name, value in figures.items() if isinstance(value, float)])
        if figures["collapsed"]:
            cure = BLANK_INPUT if job.is_blank else "Lower --lr or, for JEPA, raise --ema."
            log.warning("The features have collapsed: they barely differ between samples. %s", cure)
        return figures

    def _judge(self, weights: Weights) -> tuple[dict[str, Any], Source]:
        """The figures, and the samples that were held out for them."""
        size, workers = min(self.job.execution.batch.size, 64), self.job.execution.workers
        host = {"device": self.backend.host_device, "batch_size": size, "num_workers": workers, "max_bad_share": 1}
        inference, encoder = Inference.resolve(host, weights), models.encoder_of(models.for_single_tiles(weights))
        memory, held = self._samples
        queries = inference.run(encoder, held)
        figures: dict[str, Any] = probes.feature_health(queries.values, self._varies_in_one_way)
        if memory is not None:
            known = inference.run(encoder, memory)
            predicted = probes.knn_predict(known.values, classes_of(memory, known), queries.values)
            scorer = score_classes(encoder, held, queries, predicted)
            figures["knn_top1"] = scorer.measure("top1", queries.indices.numpy()).value
        return figures, held

    @functools.cached_property
    def _varies_in_one_way(self) -> bool:
        held = self._samples[1]
        feed = EvaluationFeed(held, EvaluationViews(Shape(_GLANCE, _GLANCE, min(self.job.spec.encoder.frames, 1), 1)))
        batch = feed.collate(np.linspace(0, len(held) - 1, min(len(held), _GLANCED_AT)).astype(int).tolist())
        return bool(batch["valid"].any()) and probes.varies_in_one_way(batch["pixels"][batch["valid"]])

    @functools.cached_property
    def _samples(self) -> tuple[Source | None, Source]:
        """Labelled samples to remember, if there are any, and others to judge on."""
        (train, validation), config, encoder = self.job.splits, self.job.config, self.job.spec.encoder
        assert isinstance(config, PretrainConfig)

        def first(source: Source, candidates: np.ndarray) -> Source:
            some, views = Subset(source, np.sort(candidates[: config.eval_samples])), models.views_of(encoder)
            return Viewed.some_tiles(some, views, config.eval_samples) if encoder.tile else some

        def shuffled(source: Source) -> np.ndarray:
            return Draws("feature check").permutation(len(source))[0]

        order = shuffled(train)
        labelled = order[train.targets.labelled()[order]]
        if len(train.targets.names) < 2 or len(labelled) < 4 or not isinstance(train.targets, Classes):
            return None, first(train, order)
        if validation is not None and validation.targets.labelled().all():
            return first(train, labelled), first(validation, shuffled(validation))
        return first(train, labelled[len(labelled) // 4 :]), first(train, labelled[: len(labelled) // 4])
