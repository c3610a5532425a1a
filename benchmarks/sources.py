"""The loader on the same samples in each container, and on deep TIFFs against tifffile with torchvision.

python benchmarks/sources.py --photos FOLDER_OF_JPEGS [--satellite FOLDER_OF_TIFFS]
"""

from __future__ import annotations

import argparse
import itertools
import tarfile
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import contestants
import numpy as np
import pyarrow
import pyarrow.parquet
import tifffile
import torch
from compare import row
from PIL import Image
from turns import Work, take_turns


def containers(photos: list[Path], scratch: Path) -> dict[str, Path]:
    with tarfile.open(scratch / "shard.tar", "w") as tar:
        for path in photos:
            tar.add(path, path.name)
    for name, compression in (("stored.zip", zipfile.ZIP_STORED), ("deflated.zip", zipfile.ZIP_DEFLATED)):
        with zipfile.ZipFile(scratch / name, "w", compression) as file:
            for path in photos:
                file.write(path, path.name)
    pyarrow.parquet.write_table(pyarrow.table({"image": [path.read_bytes() for path in photos]}), scratch / "a.parquet")
    names = {"A shard": "shard.tar", "A zip file": "stored.zip", "A compressed zip file": "deflated.zip"}
    return {title: scratch / name for title, name in {**names, "Parquet": "a.parquet"}.items()}


def deep_copies(photos: list[Path], folder: Path, mode: str) -> Path:
    folder.mkdir()
    for path in photos:
        tifffile.imwrite(folder / f"{path.stem}.tif", np.asarray(Image.open(path).convert(mode)).astype(np.uint16) * 16)
    return folder


def tifffile_loader(folder: Path, side: int) -> Work:
    from torchvision.transforms import InterpolationMode, v2

    crop = v2.RandomResizedCrop(side, (0.2, 1.0), interpolation=InterpolationMode.BICUBIC, antialias=True)
    transform = v2.Compose([crop, v2.RandomHorizontalFlip(), v2.Normalize([2000.0], [1000.0])])
    paths = itertools.cycle(sorted(folder.rglob("*.tif")))

    def load() -> torch.Tensor:
        values = np.atleast_3d(tifffile.imread(next(paths))).astype(np.float32)
        return transform(torch.from_numpy(values).permute(2, 0, 1))

    return lambda: len(torch.stack([load() for _ in range(contestants.LOADER_BATCH)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=Path, required=True, help="a flat folder of JPEGs about 500 px wide")
    parser.add_argument("--satellite", type=Path, help="TIFFs of about 64 px with many bands")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    photos, ours = sorted(options.photos.glob("*.jpg")), partial(contestants.our_loader, "mae_base")
    print("| Work; peer | maskwork | Peer | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        forms = {"folder": options.photos, **containers(photos, scratch)}
        builders = {title: partial(ours, path, cache_dir=scratch) for title, path in forms.items()}
        found = take_turns(builders, options.rounds, 2, 0.1, one_core=True)
        for title in list(forms)[1:]:
            row(f"{title}; the folder", found[title], found["folder"])
        deep = [("Colour", deep_copies(photos, scratch / "RGB", "RGB"), 224, 3)]
        deep += [("Grey", deep_copies(photos, scratch / "L", "L"), 224, 1)]
        deep += [("Satellite", options.satellite, 64, None)] if options.satellite else []
        for title, folder, side, channels in deep:
            builders = {"ours": partial(ours, folder, input_size=side, in_chans=channels)}
            found = take_turns(
                {**builders, "peer": partial(tifffile_loader, folder, side)}, options.rounds, 2, 0.1, True
            )
            row(f"{title} TIFFs of 16 bits, to {side} px; tifffile and torchvision", found["ours"], found["peer"])


if __name__ == "__main__":
    main()
