"""Listing the rows of a CSV list: a column of paths or ids, and any others."""

from __future__ import annotations

import array
import itertools
import logging
import os
import re
from pathlib import Path
from typing import Sequence

import numpy as np

from maskwork.datasets.sources.containers.listing import Books, Listing, like_masks_in, places_of
from maskwork.datasets.sources.containers.lists.paths import Ids, Paths, usual_folders
from maskwork.datasets.sources.containers.lists.table import MAX_BYTES, Row, Table, find_table
from maskwork.datasets.sources.containers.loose_files import LooseFiles, existing
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.mask_names import has_mask_word
from maskwork.datasets.sources.names import IMAGE, OTHER, VIDEO, Names, kind_of
from maskwork.datasets.targets.columns import PATH_HEADINGS, Column, column_number, plain_heading
from maskwork.errors import UserError
from maskwork.files import read_text
from maskwork.wording import abbreviate

log = logging.getLogger(__name__)

_SAMPLED_ROWS = 100  # rows looked at to find the table's width, and to see that the files are where the list says


def list_rows(path: Path, how: Reading) -> Listing:
    """The list's order is kept."""
    table, paths = _find(path, how)
    header, above = _header(table, isinstance(paths, Ids))
    leading = [*above, table.first, *itertools.islice(table.rest(), _SAMPLED_ROWS)]
    if how.layout.path_column:
        column = column_number("path_column", how.layout.path_column, header, len(table.ratings), str(path))
    else:
        able = _id_columns(leading, header, paths) if isinstance(paths, Ids) else _path_columns(table, header)
        if how.layout.has_masks:
            able = [at for at in able if not has_mask_word(f"{header[at : at + 1]} {table.first.cells[at]}")] or able
        if len(able) > 1:
            listed = abbreviate([repr(header[at]) if at < len(header) else str(at + 1) for at in able])
            raise UserError(f"{path} names files in the columns {listed}. Choose one with --path_column.")
        (column,) = able
    width = len(header) or max(len(row.cells) for row in leading if row is table.first or row.cells[0][:1] != "#")
    values: dict[int, dict[str, int]] = {other: {} for other in range(width) if other != column}
    names: list[str] = []
    codes, lines = {other: array.array("i") for other in values}, array.array("q")
    skipped = table.above[: len(table.above) - len(above)]
    for row in itertools.chain(above, [table.first], table.rest()):
        try:
            name = paths.name(_cell(row, column))
            if is_header := _repeats(header, row):  # a list that was pasted below may have further columns
                header = [own or more for own, more in itertools.zip_longest(header, row.cells, fillvalue="")]
                for other in range(width, len(header)):
                    values[other], codes[other] = {"": 0}, array.array("i", [0] * len(names))
                width = len(header)
            if is_header or (row.cells[0].startswith("#") and not (name and paths.exists(name))):
                skipped.append(row)
                continue
            _check(row, name, paths, width)
        except UserError as error:
            raise UserError(f"{path}, line {row.line}: {error}") from None
        names.append(name)
        lines.append(row.line)
        for other, known in values.items():
            codes[other].append(known.setdefault(_cell(row, other), len(known)))
    if not any(map(paths.exists, names[:: len(names) // _SAMPLED_ROWS + 1])):
        example = f", such as {os.path.join(paths.root, names[0])}," if names else ""
        raise UserError(
            f"The files that {path} names{example} do not exist. Give paths relative to the list, or their folder as "
            "--image_root."
        )
    are_paths = [bool(_rating(table, at)) and not isinstance(paths, Ids) for at in range(width)]
    columns = [
        Column(
            "".join(header[at : at + 1]),
            list(known),
            np.array(codes[at], np.int32),
            at + 1,
            "paths" if are_paths[at] else "table",
            separator=table.separator,
        )
        for at, known in values.items()
    ]
    books = Books("row", len(names) + len(skipped))
    books = books.with_others(
        "with a title, headings or a comment", len(skipped), f"line {skipped[0].line}" if skipped else ""
    )
    places, place_of = places_of(names)
    like_masks = None if how.video else like_masks_in(names, place_of)
    store, stamp = LooseFiles(paths.root, how.video), str(path.stat().st_mtime_ns)
    return Listing(
        str(path), store, Names.of(names), books, places, place_of, columns, like_masks, np.array(lines), stamp
    )


def _find(path: Path, how: Reading) -> tuple[Table, Paths]:
    text, given = read_text(path, MAX_BYTES), how.layout.image_root
    root = str(existing(given) if given else path.parent)
    if not os.path.isdir(root):
        raise UserError(f"image_root {root} is not a folder.")
    paths = Paths(root, how.video)
    if table := find_table(text, path, paths.rate):
        return table, paths
    ids = Ids(root, how.video, None if given else usual_folders(path), how.cache_dir)
    if (table := find_table(text, path, ids.rate)) and 2 in table.ratings:
        example = ids.name(table.first.cells[table.ratings.index(2)])
        log.info("The list's names are matched to files such as %s.", os.path.join(root, example))
        return table, ids
    if table := find_table(text, path, lambda cell: 2 * paths.rate(cell)):  # whose first files are missing
        return table, paths
    raise UserError(
        f"{path} names no {'videos' if how.video else 'images'}. Give one path per row, then its label. If it has "
        "ids, give the folder of their files as --image_root."
    )


def _repeats(header: list[str], row: Row) -> bool:
    """Whether it has the same headings, as far as both have any."""
    if not header or row.cells[:2] != header[:2]:
        return False
    return all(own == other for own, other in zip(header, row.cells) if own and other)


def _rating(table: Table, column: int) -> int:
    return table.ratings[column] if column < len(table.ratings) else 0


def _header(table: Table, has_ids: bool) -> tuple[list[str], list[Row]]:
    """The headings, and the rows between them and the first sample that was found, which must not be lost."""
    column = table.ratings.index(max(table.ratings))
    for i, row in reversed(list(enumerate(table.above))):
        if any(plain_heading(cell) in PATH_HEADINGS for at, cell in enumerate(row.cells) if _rating(table, at)):
            return row.cells, table.above[i + 1 :]
    if has_ids:  # whose files may be missing, and which look like headings
        wide = [i for i, row in enumerate(table.above) if len(row.cells) == len(table.first.cells) and row.cells[-1]]
        return (table.above[wide[0]].cells, table.above[wide[0] + 1 :]) if wide else ([], [])
    # A row that is written like a sample's is one, with a mistake in it.
    like_samples = itertools.takewhile(lambda row: _is_like_path(_cell(row, column)), reversed(table.above))
    missing = list(like_samples)[::-1]
    above = table.above[: len(table.above) - len(missing)]
    # Unknown headings differ from a title by standing above every column, except perhaps a first one of row numbers.
    filled = [at for at, cell in enumerate(table.first.cells) if cell and at]
    return above[-1].cells if above and all(_cell(above[-1], at) for at in [column, *filled]) else [], missing


def _is_like_path(cell: str) -> bool:
    return bool(re.search(r"\.[A-Za-z][A-Za-z0-9]{1,3}$|\S[/\\]\S*\d", cell[-256:])) and not cell.startswith("#")


def _path_columns(table: Table, header: Sequence[str]) -> list[int]:
    """Those that could be meant."""
    headings = [plain_heading(cell) if _rating(table, at) else "" for at, cell in enumerate(header)]
    best = [at for at, rating in enumerate(table.ratings) if rating == max(table.ratings)]
    headed = [headings.index(name) for name in PATH_HEADINGS if name in headings]
    if headed:  # a bare file name may stand beside a path under some other heading
        same_file = [at for at in best if table.first.cells[at].endswith(table.first.cells[headed[0]])]
        return [next((at for at in headed if at in best), same_file[0] if same_file else headed[0])]
    return best if len({table.first.cells[at] for at in best}) > 1 else best[:1]


def _id_columns(rows: Sequence[Row], header: Sequence[str], ids: Ids) -> list[int]:
    """A label or a row's number may be the id of some file too. Labels repeat, and a heading decides the rest."""
    columns = range(max(len(row.cells) for row in rows))
    matches = [sum(ids.rate(cell) > 1 for cell in {_cell(row, at) for row in rows}) for at in columns]
    able = [at for at in columns if 2 * matches[at] >= max(matches)]
    headings = [plain_heading(cell) for cell in header] + [""] * len(columns)
    headed = [at for at in columns if headings[at] in PATH_HEADINGS or re.search("^id|id$|name$", headings[at])]
    headed = [at for at in headed if headings[at] != "classid"]
    are_labels = 2 * max(matches) < len(rows)  # and the ids' files are missing
    return [at for at in able if at in headed] or (headed[:1] if are_labels else []) or able


def _check(row: Row, name: str, paths: Paths, width: int) -> None:
    kind, video = kind_of(name), paths.video
    swallowed = (part for cell in row.cells if "\n" in cell for part in re.split("[\n,;\t|]", cell)[1:])
    if "\n" in name or any(paths.rate(part.strip(' "')) > 1 for part in swallowed):
        raise UserError("a cell runs over several lines. Check that its quotes are closed.")
    if any(row.cells[width:]):
        raise UserError(
            f"there are {len(row.cells)} cells where {width} are expected. Put quotes around cells with separators."
        )
    if kind == (IMAGE if video else VIDEO):
        found, wanted = ("an image", "videos or folders of frames") if video else ("a video", "images")
        raise UserError(f"{name} is {found}, but {wanted} are wanted. Remove the row, or use another recipe.")
    if not name or (kind == OTHER and not video and not os.path.isfile(os.path.join(paths.root, name))):
        what = "the id of a file in " + paths.root if isinstance(paths, Ids) else "the path of a sample"
        raise UserError(f"{name!r} is not {what}. Correct or remove the row.")


def _cell(row: Row, column: int) -> str:
    return row.cells[column] if column < len(row.cells) else ""
