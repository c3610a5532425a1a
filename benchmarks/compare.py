"""maskwork against its peers, in the same run and on the same cores. It prints the tables of docs/performance.md.

    python benchmarks/compare.py --photos FOLDER_OF_JPEGS --flowers CLASS_FOLDERS

Run nothing beside it. The loaders and steps take about eight minutes, embedding fifteen, and accuracy half an hour.
"""

from __future__ import annotations

import argparse
import itertools
import shutil
import statistics
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import contestants
from turns import Timing, spread, take_turns

from maskwork.commands.pack import pack
from maskwork.core.backends import describe_machine, host_device
from maskwork.core.backends.base import Group
from maskwork.core.backends.pytorch.capabilities import fastest_precision, native_precision

PARTS = ("loaders", "workers", "steps", "embed", "accuracy")


def row(title: str, ours: Timing, peer: Timing, form: str = ".0f") -> None:
    ratios = [a / b for a, b in zip(ours.rates, peer.rates)]
    print(f"| {title} | {spread(ours.rates, form)} | {spread(peer.rates, form)} | {spread(ratios)} |", flush=True)


def loaders(options: argparse.Namespace, scratch: Path) -> None:
    photos = options.photos.resolve()
    pack(str(photos), str(scratch / "pack"), short_side=256)
    (scratch / "small").mkdir()
    with tarfile.open(scratch / "pack/train-000000.tar") as shard:
        for member in shard:
            (scratch / "small" / member.name).write_bytes(shard.extractfile(member).read())
    ours = {
        "Pre-training loader; torchvision": ("mae_base", photos),
        "From a 256 px pack; torchvision on the loose files": ("mae_base", scratch / "pack"),
        "Fine-tuning loader; timm": ("finetune_base", contestants.labelled_list(photos, scratch)),
    }
    builders = {
        "mae_base": partial(contestants.peer_loader, photos, contestants.torchvision_transform),
        "small": partial(contestants.peer_loader, scratch / "small", contestants.torchvision_transform),
        "finetune_base": partial(contestants.peer_loader, photos, contestants.timm_transform),
        **{title: partial(contestants.our_loader, *job, kernels=options.kernels) for title, job in ours.items()},
    }
    found = take_turns(builders, options.rounds, 2, options.turn, one_core=True)
    for title, (recipe, _) in ours.items():
        row(title, found[title], found[recipe])
    row("From that pack; torchvision on the same 256 px files", found[list(ours)[1]], found["small"])


def workers(options: argparse.Namespace, scratch: Path) -> None:
    builders = {str(n): partial(contestants.our_loader, "mae_base", options.photos, n, options.kernels) for n in (2, 1)}
    found = take_turns(builders, 3 * options.rounds, 1, None)  # workers cannot be suspended, so it takes more rounds
    row("Two workers; one", found["2"], found["1"])


def steps(options: argparse.Namespace, scratch: Path) -> None:
    device, gigaflop = host_device(), contestants.gigaflop("mae_base")
    for precision in ["float32", "bfloat16"] if native_precision(device) == "bfloat16" else ["float32"]:
        settings = {
            "device": device,
            "precision": precision,
            "global_batch_size": options.batch,
            "compile": options.compile,
        }
        builders = {
            "base": partial(contestants.our_step, "mae_base", settings),
            "peer": partial(contestants.transformers_step, device, precision, options.batch),
            "fast": partial(contestants.our_step, "mae_base_fast", settings),
            "products": partial(contestants.matrix_products, device, precision),
        }
        found = take_turns(builders, options.rounds, 4, options.turn if device == "cpu" else None)
        peaks = f" ({found['base'].peak_megabytes:,.0f} MB; {found['peer'].peak_megabytes:,.0f} MB)"
        memory = peaks if device == "cpu" else ""
        row(f"`mae_base` step, {precision}; transformers{memory}", found["base"], found["peer"], ".2f")
        row(f"`mae_base_fast` step, {precision}; transformers", found["fast"], found["peer"], ".2f")
        achieved = Timing([rate * gigaflop for rate in found["base"].rates], 0)
        row(f"`mae_base` step, {precision}; matrix products alone (GFLOP/s)", achieved, found["products"])


def embed(options: argparse.Namespace, scratch: Path) -> None:
    device, copies = host_device(), scratch / "copies"
    copies.mkdir()
    for number, path in zip(range(options.images), itertools.cycle(sorted(options.photos.glob("*.jpg")))):
        shutil.copy(path, copies / f"{number}.jpg")
    builders = {
        "peer": partial(contestants.transformers_embedding, options.model, copies, device),
        **{name: partial(contestants.our_embedding, options.model, copies, name) for name in ("float32", "fastest")},
    }
    has_workers = describe_machine(device, Group()).workers(None)
    found = take_turns(builders, options.rounds, 1, None if has_workers or device != "cpu" else options.turn)
    row("`embed`, float32; transformers", found["float32"], found["peer"], ".1f")
    row(
        f"`embed`, fastest ({fastest_precision(device)}); transformers in float32",
        found["fastest"],
        found["peer"],
        ".1f",
    )


def accuracy(options: argparse.Namespace, scratch: Path) -> None:
    ways, folder = {"default": {}, "long": {"decode_ratio": 1, "epochs": 70}}, options.keep or scratch
    runs = [
        [
            contestants.train_and_probe("mae_tiny", options.flowers, folder / f"{name}-{seed}", seed=seed, **changes)
            for name, changes in ways.items()
        ]
        for seed in options.seeds
    ]
    fast, plain = (Timing([run[which][0] for run in runs], 0) for which in (0, 1))
    probes = [statistics.mean(run[which][1] for run in runs) for which in (0, 1)]
    row(f"Seconds for `mae_tiny` (probe {probes[0]:.1%}); all patches for 70 epochs ({probes[1]:.1%})", fast, plain)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=Path, help="a flat folder of JPEGs about 500 px wide")
    parser.add_argument("--flowers", type=Path, help="class folders in train and validation")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--turn", type=lambda text: float(text) or None, default=0.1, help="seconds; 0 for no limit")
    parser.add_argument("--no_kernels", dest="kernels", action="store_false", help="load as without a C compiler")
    parser.add_argument("--batch", type=int, default=8, help="of the steps")
    parser.add_argument("--model", default="facebook/dinov2-small", help="to embed with")
    parser.add_argument("--images", type=int, default=400, help="to embed, as copies of the photos")
    parser.add_argument("--compile", action="store_true", help="compile maskwork's steps")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="a folder to keep the trained runs in")
    options = parser.parse_args()
    for part, needed in (("loaders", "photos"), ("workers", "photos"), ("embed", "photos"), ("accuracy", "flowers")):
        if part in options.only and not getattr(options, needed):
            parser.error(f"{part} needs --{needed}")
    print("| Work; peer | maskwork | Peer | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for part in options.only:
            globals()[part](options, Path(scratch))


if __name__ == "__main__":
    main()
