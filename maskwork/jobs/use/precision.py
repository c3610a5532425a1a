"""Settling the precision `fastest` once for a command, so that all the features that it reads were computed alike."""

from __future__ import annotations

import contextlib

from maskwork import __version__
from maskwork.core.backends.pytorch.capabilities import fastest_precision
from maskwork.core.backends.pytorch.frozen.check import arithmetic_of, checked_precision, views_to_check
from maskwork.core.methods.pooled import Pooled
from maskwork.core.weights.model_file import Weights, digest
from maskwork.datasets.feature_store import key_of
from maskwork.datasets.sources.base import Source
from maskwork.jobs.models import build
from maskwork.jobs.use.inference import Inference


def settled(inference: Inference, encoder: Weights, source: Source) -> Inference:
    """The check is made on features from all depths. Its outcome is stored for those very pixels."""
    execution = inference.execution
    if not execution.fastest:
        return inference

    def decide() -> str | None:
        feed = inference.feed(encoder, source, quiet=True)
        if not (numbers := views_to_check(execution, len(feed))):
            return None
        sample, store = feed.collate(numbers), inference.store()
        pixels, tried = sample["pixels"][sample["valid"]], execution.settled(fastest_precision(execution.device))
        key = key_of(__version__, digest(encoder), execution.device, arithmetic_of(tried), pixels.numpy().tobytes())
        if stored := store.get(key):
            return bytes(stored).decode()
        method = build(encoder._replace(spec=encoder.spec.replace(pool="levels")), Pooled).to(execution.device)
        checked = checked_precision(lambda pixels: method({"pixels": pixels}), method.encoder, execution, pixels)
        with contextlib.suppress(OSError):
            if store.limit:
                store.put(key, checked.encode())
        return checked

    return inference._replace(execution=execution.settled(inference.group.on_writer(decide)))
