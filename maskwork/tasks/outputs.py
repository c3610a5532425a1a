"""A prediction's named outputs as a record, as columns of a CSV file, and as a line on a terminal.

An output's type says what it is: a whole number is one of the model's names, a flag for each name chooses several, a
number for each name is a table, and a single number or flag is itself. An export's script reads them in the same way.
"""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from maskwork.tasks.display import percent, show_number

Outputs = Mapping[str, Tensor]

PROBABILITY = "probability"  # that the chosen names are right
PROBABILITIES = "probabilities"  # of each name; there may be thousands, so only the likeliest are shown
UNFAMILIAR = "unfamiliar"  # whether the sample is unlike those that the model was trained on
AREAS = "areas"  # the pixels of each name, which are also shown as shares


def _plain(output: Tensor, names: Sequence[str]) -> Any:
    if output.ndim == 0:
        return names[int(output)] if output.dtype == torch.int64 else output.item()
    if output.dtype == torch.bool:
        return [names[at] for at in output.nonzero()[:, 0].tolist()]
    return dict(zip(names, output.tolist()))


def as_record(outputs: Outputs, names: Sequence[str], top: int) -> dict[str, Any]:
    """With the `top` probabilities, and any more that are above a half."""

    def likeliest(each: Tensor) -> dict[str, float]:
        best = each.topk(min(max(top, int((each > 0.5).sum())), len(names)))
        return _plain(best.values, [names[at] for at in best.indices.tolist()])

    return {key: likeliest(out) if key == PROBABILITIES else _plain(out, names) for key, out in outputs.items()}


def as_columns(outputs: Outputs, names: Sequence[str], all_classes: bool) -> Iterator[tuple[str, str | float]]:
    """Each column's title and cell."""
    for key, output in outputs.items():
        if key == PROBABILITIES:
            for name, odds in _plain(output, names).items() if all_classes else ():
                yield f"{name} (class)" if name in ("path", "label", PROBABILITY, UNFAMILIAR) else name, round(odds, 6)
        elif key == AREAS:
            yield from ((f"pixels of {name}", area) for name, area in _plain(output, names).items())
            for name, share in _plain(output / output.sum().clamp(min=1), names).items():
                yield f"share of {name}", float(f"{share:.5g}")
        elif isinstance(value := _plain(output, names), dict):
            yield from ((name, float(f"{number:.7g}")) for name, number in value.items())
        elif isinstance(value, (str, list)):
            yield "label", value if isinstance(value, str) else "|".join(value)
        else:
            yield key, round(value, 6) if isinstance(value, float) else str(value).lower()


def as_line(record: Mapping[str, Any]) -> str:
    """The probabilities show which names were chosen, and how surely. A rare class may be chosen over a likelier."""
    parts = []
    for key, value in record.items():
        if key in (PROBABILITIES, AREAS):
            total = max(1, sum(value.values())) if key == AREAS else 1
            parts += [f"{name} {percent(number / total)}" for name, number in value.items()]
        elif key == "class" and PROBABILITIES not in record:
            parts.append(value)
        elif key == UNFAMILIAR:
            parts += [key] * value
        elif isinstance(value, dict):
            parts += [f"{name} {show_number(number)}" for name, number in value.items()]
        elif PROBABILITIES not in record or not (key == PROBABILITY or isinstance(value, (str, list))):
            parts.append(f"{key} {show_number(value) if isinstance(value, float) else value}")
    each, chosen = record.get(PROBABILITIES, {}), ""
    if "class" in record and record["class"] != next(iter(each), record["class"]):
        chosen = f"{record['class']}, which is favoured as a rare class or by a threshold: "
    elif "labels" in record and set(record["labels"]) != {name for name, odds in each.items() if odds > 0.5}:
        chosen = f"{'|'.join(record['labels']) or 'none'}, by the labels' own thresholds: "
    return chosen + ", ".join(parts)
