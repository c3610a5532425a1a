"""Samples that are files of their own, or folders of frames. Decoders load on first use, since they import torch."""

from __future__ import annotations

import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

from maskwork.datasets.decode.base import BadFile, Picture, Video, failing_as
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.names import ARRAY, IMAGE, VIDEO, Names, kind_of, natural_order, pictures_among
from maskwork.errors import UserError
from maskwork.files import file_identity


@dataclass
class LooseFiles:
    root: str
    video: bool
    variant = ""

    def open(self, row: int, path: str) -> Picture | Video:
        if not self.video:
            from maskwork.datasets.decode.images import open_picture

            return open_picture(path)
        from maskwork.datasets.decode.video.files import FrameFiles, VideoFile

        return FrameFiles(_frames_in(path)) if os.path.isdir(path) else VideoFile(path)

    def read(self, row: int, path: str, most: int | None = None) -> bytes:
        if most is not None:
            with failing_as(path), open(path, "rb", buffering=0) as file:
                return file.read(most)
        from maskwork.datasets.decode.images import read_image_file

        return read_image_file(path)

    def size(self, row: int, path: str) -> int:
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return 0
        return status.st_size if stat.S_ISREG(status.st_mode) else 0

    def identity(self, row: int, path: str) -> str | None:
        try:
            return file_identity(*(_frames_in(path) if self.video and os.path.isdir(path) else [path]))
        except BadFile:
            return None


def _frames_in(folder: str) -> list[str]:
    try:
        names = os.listdir(folder)
    except OSError as error:
        raise BadFile(f"Cannot read {folder}: {error.strerror}.") from None
    if not (names := pictures_among(names)):
        raise BadFile(f"Cannot read {folder}: the folder holds no frames.")
    return [os.path.join(folder, name) for name in sorted(names, key=natural_order)]


def existing(path: str | os.PathLike[str]) -> Path:
    """Made absolute, so that a source still works after the process changes directory."""
    if not os.fspath(path):
        raise UserError("The data path is empty. Give a folder, a CSV list or a pack.")
    absolute = Path(os.path.expanduser(path)).absolute()
    try:
        absolute.stat()
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    return absolute


def list_files(paths: Sequence[str], video: bool) -> Listing:
    """Those files in that order. With `video`, a folder of frames counts as a file."""
    if not paths:
        raise UserError("No files were given. Name at least one.")
    for path in paths:
        if existing(path).is_dir():
            if not video:
                raise UserError(f"{path} is a folder. Name the image files in it.")
        elif kind_of(path) in ((IMAGE, ARRAY) if video else (VIDEO,)):
            found, wanted = ("an image", "videos") if video else ("a video", "images")
            raise UserError(f"{path} is {found}, but this model takes {wanted}. Give {wanted}, or use another model.")
    return Listing.flat(paths[0], LooseFiles("", video), Names.of(map(os.path.expanduser, paths)))
