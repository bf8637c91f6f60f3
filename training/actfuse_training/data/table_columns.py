"""Which columns of a table hold the labels and the splits, and whether they make sense as such."""

import re
from decimal import Decimal

from actfuse_training.data.dataset import DataError
from actfuse_training.data.layout import SPLIT_NAMES
from actfuse_training.data.table import Table, plain

_LABEL_NAME = re.compile("(labels?|class(es)?|category|target|diagnosis|dx)(name|id)?")
_SPLIT_NAME = re.compile("split|set|subset|partition")
_NOTES_NAME = re.compile("(note|remark|comment)s?")
_NO_VALUE = re.compile(r"n/?a|nan|null|-?inf(inity)?|\?|#n/a|#.+[!?]")  # the last as #DIV/0!
_NUMBER = re.compile(r"-?\d+([.,]0{1,2}|(\.\d+)?E\+\d\d)?")
_BOOLEANS = {"true": "True", "false": "False"}


def _spelling(cell: str) -> str:
    """Undoes what a spreadsheet or pandas does to whole numbers and to booleans."""
    if _NUMBER.fullmatch(cell) and not (cell.isascii() and cell.isdecimal()):  # 01 is a name
        number = Decimal(cell.replace(",", "."))
        return str(int(number)) if number == int(number) else cell
    return _BOOLEANS.get(cell.lower(), cell)


def _split_column(table: Table) -> int | None:
    def is_split(column: int) -> bool:
        values = {value.lower() for value in set(table.values(column))} - {""}
        named = _SPLIT_NAME.fullmatch(plain(table.columns[column]))
        return bool(named) or (len(values) > 1 and values <= SPLIT_NAMES.keys())

    return next(filter(is_split, table.other_columns()), None)


def splits(table: Table, labels: list[str]) -> list[str | None]:
    """Each row's split, if a column gives it. A row without a label needs none."""
    if (column := _split_column(table)) is None:
        return [None] * len(labels)
    for row, label in zip(table.rows, labels, strict=True):
        if label and row.cell(column).lower() not in SPLIT_NAMES:
            raise DataError(
                f"{table.path}, line {row.line}: {table.columns[column]!r} is "
                f"{row.cell(column)!r}, but must be train, val or test. If that column is no "
                "split, rename it"
            )
    return [SPLIT_NAMES.get(value.lower()) for value in table.values(column)]


def _one_hot(table: Table, columns: list[int]) -> list[str] | None:
    """The name of the column with each row's 1, if the others are all 0."""
    labels = []
    for row in table.rows:
        cells = [_spelling(row.cell(column)) for column in columns]
        if cells.count("1") != 1 or cells.count("0") != len(cells) - 1:
            return None
        labels.append(table.columns[columns[cells.index("1")]])
    return labels


def label_column(table: Table, name: str | None) -> int | None:
    """The one of that name. By default, the only one with a usual name, or the only other one."""
    columns = table.other_columns()
    if name is not None:
        found = [column for column in columns if table.columns[column] == name]
        found = found or [c for c in columns if plain(table.columns[c]) == plain(name)]
    else:
        split = _split_column(table)
        names = {c: plain(table.columns[c]) for c in columns if c != split}
        found = [c for c in names if _LABEL_NAME.fullmatch(names[c])]
        found = found or [c for c in names if not _NOTES_NAME.fullmatch(names[c])]
        found = [c for c in found if any(table.values(c))] or found
    return found[0] if len(found) == 1 else None


def labels(table: Table, name: str | None) -> list[str] | None:
    """Each row's label, which may be empty. None if no column clearly holds them."""
    if (column := label_column(table, name)) is not None:
        spellings = {cell: _spelling(cell) for cell in set(table.values(column))}
        return [spellings[cell] for cell in table.values(column)]
    split = _split_column(table)
    columns = [column for column in table.other_columns() if column != split]
    return _one_hot(table, columns) if name is None and len(columns) > 1 else None


def unclear_labels(table: Table, name: str | None) -> DataError:
    names = [repr(table.columns[column]) for column in table.other_columns()]
    if not names:
        return DataError(f"{table.path} has no column of labels beside the images")
    listed = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
    problem = f"has no single column {name!r}" if name else "has no clear column of labels"
    return DataError(f"{table.path} {problem}: give --label-column, one of {listed}")


def require_classes(table: Table, found: list[str], *, chosen: bool) -> None:
    """Raises if the labels may not be classes. `chosen` says that the user named their column."""
    lines = dict(zip(found[::-1], (row.line for row in table.rows[::-1]), strict=True))
    lines.pop("", None)
    words = [label for label in lines if not _NUMBER.fullmatch(label)]
    spellings: dict[str, str] = {}
    for label, line in sorted(lines.items(), key=lambda pair: pair[1]):
        where = f"{table.path}, line {line}: the label {label!r}"
        if (twin := spellings.setdefault(label.casefold(), label)) != label:
            raise DataError(f"{where} is {twin!r} in line {lines[twin]}: spell them alike")
        if "\n" in label:
            raise DataError(f"{where[:200]} spans several lines: is a quote left open?")
        if _NO_VALUE.fullmatch(label.casefold()):
            raise DataError(f"{where} could be a class or a gap: rename it, or empty the cell")
        parts = re.split(r"[\s,;|]+", label)
        if not chosen and len(parts) > 1 and all(part in lines for part in parts):
            problem = "combines others, and an image can have only one"
        elif not chosen and re.fullmatch(r"-?\d*[.,]\d+", label):
            problem = "looks like a measurement"
        elif not chosen and words == [label] and len(lines) > 2 and found.count(label) == 1:
            problem = "is the only one that is no number"
        else:
            continue
        raise DataError(f"{where} {problem}. If it is a class, give --label-column")
    if 2 * len(lines) > max(20, sum(map(bool, found))):
        raise DataError(
            f"{table.path} has {len(lines):,} different labels in {len(found):,} rows, so they "
            "are no classes: give another --label-column"
        )
