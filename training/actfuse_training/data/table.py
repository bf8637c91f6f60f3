"""Reading a CSV file whose rows name images: its separator, its header and its column of ids."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from actfuse_training.data.dataset import DataError
from actfuse_training.data.files import composed
from actfuse_training.data.image_ids import ImageIndex, split_extension

MAX_BYTES = 256 * 2**20
HEAD_ROWS = 1000  # from which the separator and the column of ids are chosen
_SEPARATORS = ",;\t|"
_IMAGE_NAME = re.compile("(image|img|file)(id|name|path|file(name)?)?|path")
_ID_NAME = re.compile(f"id|{_IMAGE_NAME.pattern}")


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        """A spreadsheet may leave out the empty cells at the end."""
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str]  # without a header, their numbers from 1
    rows: list[Row]
    id_column: int

    def values(self, column: int) -> list[str]:
        return [row.cell(column) for row in self.rows]

    def other_columns(self) -> list[int]:
        """Those with a name, apart from the ids. pandas saves its row numbers without one."""
        named = [i for i, name in enumerate(self.columns) if not re.fullmatch("|Unnamed: .*", name)]
        return [column for column in named if column != self.id_column]


def plain(name: str) -> str:
    """`Image ID` and `image_id` give the same."""
    return re.sub(r"[\W_]", "", name.casefold())


def _rows(path: Path, separator: str, errors: str) -> Iterator[Row]:
    """Those that are not empty."""
    with path.open(encoding="utf-8-sig", errors=errors, newline="") as file:
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
        try:
            for cells in reader:
                if any(stripped := [composed(cell.strip()) for cell in cells]):
                    yield Row(reader.line_num, stripped)
        except csv.Error as error:
            raise DataError(f"{path}, line {reader.line_num}: {error}") from error
        except UnicodeDecodeError as error:
            raise DataError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from error


def _named_images(rows: list[Row], index: ImageIndex) -> list[int]:
    """How many different images each column names."""
    columns = itertools.zip_longest(*(row.cells for row in rows), fillvalue="")
    return [sum(bool(index.find(cell)) for cell in set(column)) for column in columns]


def _header(rows: list[Row], column: int, index: ImageIndex) -> Row | None:
    """The first full row above those that name an image, so not a title. None if that is data."""
    first = next(i for i, row in enumerate(rows) if index.find(row.cell(column)))
    above = [row for row in rows[:first] if any(row.cells[1:]) or len(rows[first].cells) == 1]
    known = [row for row in above if any(_ID_NAME.fullmatch(plain(cell)) for cell in row.cells)]
    header = max(known or above, key=lambda row: sum(map(bool, row.cells)), default=None)
    if header and not known:
        # In a table without a header, the first row's image may be missing.
        below = {
            pair for row in rows[first:] if row[1:] != header[1:] for pair in enumerate(row.cells)
        }
        others = {(i, cell) for i, cell in enumerate(header.cells) if cell and i != column}
        if split_extension(header.cell(column))[1] or others <= below:
            return None
    return header


def _id_column(path: Path, columns: list[str], rows: list[Row], counts: list[int]) -> int:
    """Row numbers can pass for ids, and a column of masks for the images."""
    found = [column for column, count in enumerate(counts) if 2 * count > max(counts)]
    for is_likelier in (
        lambda column: columns[column] and not columns[column].startswith("Unnamed: "),
        lambda column: plain(columns[column]) == "image",
        lambda column: _IMAGE_NAME.fullmatch(plain(columns[column])),
        lambda column: any(split_extension(row.cell(column))[1] for row in rows),
        lambda column: plain(columns[column]) == "id",
    ):
        found = list(filter(is_likelier, found)) or found
    if len(found) > 1:
        raise DataError(
            f"{path}: the columns {columns[found[0]]!r} and {columns[found[1]]!r} both name "
            "images: give the right one the header 'image'"
        )
    return found[0]


def _best_reading(path: Path, index: ImageIndex) -> tuple[str, list[Row], list[int]]:
    """The separator under which the first rows name the most images; those rows; their counts."""
    readings = []
    for separator in _SEPARATORS:
        head = list(itertools.islice(_rows(path, separator, "replace"), HEAD_ROWS))
        readings.append((separator, head, _named_images(head, index) or [0]))
        if 2 * max(readings[-1][2]) > len(head) and len(readings[-1][2]) > 1:
            break
    # With the wrong separator a whole line is one cell, which can end in an image's path.
    return max(readings, key=lambda reading: (max(reading[2]), len(reading[2])))


def may_hold_labels(path: Path, index: ImageIndex) -> bool:
    """Whether one column names images, and another has values that recur, as classes do."""
    try:
        _, head, counts = _best_reading(path, index)
    except (DataError, OSError):
        return False
    if not head or head[0].cells == ["path", "label", "probability"]:  # a model's predictions
        return False
    columns = ([row.cell(i) for row in head if row.cell(i)] for i in range(len(counts)))
    recurs = any(len(set(values)) < len(values) for values in columns)
    # Small numbers in any table match some images with numbers for names.
    by_name = any(split_extension(cell)[1] and index.find(cell) for r in head for cell in r.cells)
    return recurs and (by_name or 2 * max(counts) >= len(head) - 1)


def read_table(path: Path, index: ImageIndex) -> Table:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise DataError(f"{path} is a spreadsheet: save it as CSV UTF-8")
    if path.stat().st_size > MAX_BYTES:
        raise DataError(f"{path} is over the limit of {MAX_BYTES // 2**20} MiB for a table")
    separator, head, counts = _best_reading(path, index)
    rows = list(_rows(path, separator, "strict"))
    if len(rows) < 2:
        raise DataError(f"{path} has no rows below a header")
    if not max(counts):
        raise DataError(
            f"{path} names no image in {index.root}; line {head[-1].line} has {head[-1].cells[:4]}"
        )
    header = _header(head, counts.index(max(counts)), index)
    if header is None:
        columns = [str(number + 1) for number in range(len(counts))]
    else:
        columns = [header.cell(column) for column in range(len(counts))]
        # Files that were joined repeat their header.
        rows = [row for row in rows if row.line > header.line and row.cells != header.cells]
    return Table(path, columns, rows, _id_column(path, columns, head, counts))
