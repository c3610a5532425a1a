"""Probes of a frozen encoder: what nearest neighbours and small classifiers make of its features."""

from __future__ import annotations

import contextlib
import math
import shutil
import tempfile
from typing import NamedTuple

import torch
from torch import Tensor

from maskwork.core.measure import probes
from maskwork.core.measure.attentive import Tokens, attentive_predict
from maskwork.core.methods.base import Method, Segment, Tensors
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.sources.base import Source, Splits
from maskwork.errors import UserError
from maskwork.files import cache_folder
from maskwork.jobs.inference import Inference, Outputs, Part, collected
from maskwork.jobs.models import build, encoder_of
from maskwork.jobs.pixels import for_generated, for_inference

POOLS = ("mean", "cls", "attentive")


class Probed(NamedTuple):
    train: Outputs
    held: Outputs
    predictions: dict[str, Tensor]  # for the held-out samples, by the probe's name


def probe_encoder(options: Inference, weights: Weights, splits: Splits, pool: str, generated: bool = False) -> Probed:
    if pool not in POOLS:
        raise UserError(f"pool cannot be {pool!r}: it is {' or '.join(POOLS)}.")
    if splits.train.tags:
        raise UserError("The probes take one label a sample. Fine-tune with --multi_label, or name one --label_column.")
    encoder = encoder_of(weights, "mean" if pool == "attentive" else pool)
    encoder = for_inference(encoder, None if generated else splits.train, options.settings, learns=True)
    profile, device = encoder.spec.encoder.profile, options.execution.device
    known, unknown = splits.through(for_generated(profile) if generated else profile)
    assert unknown is not None
    sources, predictions = {"Training features": known, "Validation features": unknown}, {}
    if pool == "attentive":
        with contextlib.ExitStack() as stack:
            folder = _room_for_tokens(options, encoder, len(known) + len(unknown))
            tokens = [Tokens(stack.enter_context(tempfile.TemporaryFile(dir=folder))) for _ in sources]
            train, held = (
                _with_tokens(options, encoder, sources[name], name, own) for name, own in zip(sources, tokens)
            )
            predictions["attentive"] = attentive_predict(tokens[0], train.labels, tokens[1], device)
    else:
        train, held = (options.run(encoder, source, title) for title, source in sources.items())
    tensors = [tensor.to(device) for tensor in (train.values, train.labels, held.values)]
    plain = {"knn": probes.knn_predict(*tensors).cpu(), "linear": probes.linear_predict(*tensors).cpu()}
    return Probed(train, held, {**plain, **predictions})


def _room_for_tokens(options: Inference, encoder: Weights, samples: int) -> str:
    known, folder = encoder.spec.encoder, cache_folder(options.settings.cache_dir)
    clips = options.settings.num_clips if known.video else 1
    folder.mkdir(parents=True, exist_ok=True)
    needed, free = 2 * samples * clips * (1 + math.prod(known.grid)) * known.width, shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"The attentive probe keeps {needed / 2**30:,.1f} GiB of tokens in {folder} while it runs, and "
            f"{free / 2**30:,.1f} GiB are free. Give another --cache_dir."
        )
    return str(folder)


class _AllTokens(Method):
    def segments(self) -> list[Segment]:
        return [Segment("tokens", self._tokens, ("encoder",), 0)]

    def _tokens(self, batch: Tensors, carried: Tensors) -> Tensors:
        return {"output": self.encoder(batch["pixels"])}


def _with_tokens(options: Inference, encoder: Weights, source: Source, title: str, kept: Tokens) -> Outputs:
    """The mean features. The class token and the patches of all of a sample's clips go to `kept`."""
    with torch.device("meta"):
        method = _AllTokens(encoder.spec)
    method.encoder, feed = build(encoder).encoder, options.feed(encoder, source)

    def means(part: Part) -> Part:
        patches = part.clips[:, :, method.encoder.prefix :]
        with_class = torch.cat([part.clips[:, :, : int(encoder.spec.encoder.class_token)], patches], dim=2)
        kept.add(with_class.flatten(1, 2)[part.readable])
        return part._replace(clips=patches.mean(2))

    return collected(map(means, options.parts(method, feed, title)), feed)
