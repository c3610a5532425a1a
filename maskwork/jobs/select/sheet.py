"""What the person who labels gets: a list to fill in, and a page of its images."""

from __future__ import annotations

import base64
import contextlib
import io
import os
from pathlib import Path
from typing import Any, Sequence

import jinja2

from maskwork.datasets.decode.base import BadFile
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.containers.lists.table import MAX_BYTES, find_table
from maskwork.errors import UserError
from maskwork.files import output_file, read_text, write_text
from maskwork.jobs.thumbnails import thumbnail
from maskwork.spreadsheets import write_csv

_HEADER = ["path", "label"]
_MARK = '<meta name="generator" content="maskwork select">'
_SIDE = 192


def check_output(output: str | Path, inputs: Sequence[str]) -> Path:
    """Only what `select` wrote, and nobody has filled in, may be replaced."""
    target = output_file(output, ".csv", inputs=inputs)
    for path, is_spare in ((target, _has_no_labels), (page_of(target), _is_own_page)):
        if path.exists() and not is_spare(path):
            what = "may hold labels" if path == target else "is another page, where that of the images would go"
            raise UserError(f"{path} {what}, so it is not overwritten. Choose another --output.")
    return target


def page_of(listed: Path) -> Path:
    return listed.with_suffix(".html")


def _has_no_labels(path: Path) -> bool:
    with contextlib.suppress(UserError):
        table = find_table(text := read_text(path, MAX_BYTES), path, lambda cell: 2 * (cell == _HEADER[0]))
        if table and not table.above and table.first.cells == _HEADER:
            return all(os.path.exists(row.cells[0]) and not any(row.cells[1:]) for row in table.rest())
        return not text.strip()
    return False


def _is_own_page(path: Path) -> bool:
    with open(path, "rb") as file:
        return _MARK.encode() in file.read(1024)


def write_sheet(target: Path, chosen: Source, paths: Sequence[str], video: bool) -> None:
    """The paths are absolute, so the list may be saved anywhere. The page holds its images, and may be sent alone."""
    folder = os.path.commonpath([os.path.dirname(path) for path in paths])

    def shown(index: int) -> dict[str, Any]:
        data = io.BytesIO()
        with contextlib.suppress(BadFile):
            thumbnail(chosen, index, video, longest=_SIDE).save(data, "JPEG", quality=90)
        name, encoded = os.path.relpath(paths[index], folder), base64.b64encode(data.getvalue()).decode()
        return {"row": index + 2, "name": name, "link": Path(paths[index]).as_uri(), "jpeg": encoded}

    template = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True).get_template(
        "page.html"
    )
    page = template.render(listed=target.name, folder=folder, side=_SIDE, images=list(map(shown, range(len(paths)))))
    write_csv(check_output(target, ()), _HEADER, ([path, ""] for path in paths), all(map(str.isascii, paths)))
    write_text(page_of(target), page)
