"""Labels from CSV files: finding the files, and matching their rows with images."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from actfuse_training.data import table_columns
from actfuse_training.data.dataset import DataError
from actfuse_training.data.image_ids import ImageIndex
from actfuse_training.data.layout import matching_splits, split_in_name
from actfuse_training.data.listing import Classes
from actfuse_training.data.source import note
from actfuse_training.data.table import Row, Table, may_hold_labels, read_table

TABLE_SUFFIXES = (".csv", ".tsv")
_LISTED_PROBLEMS = 10


class _Entry(NamedTuple):
    """What one row says about its image."""

    label: str
    split: str
    table: Path
    line: int


def tables_in(folders: list[str]) -> list[Path]:
    """Without Kaggle's sample_submission.csv, whose labels are placeholders."""
    files = (
        Path(folder, name)
        for folder in folders
        for name in sorted(os.listdir(folder))
        if name.lower().endswith(TABLE_SUFFIXES)
    )
    return [
        path
        for path in files
        if not path.name.startswith(".") and "submission" not in path.name.lower()
    ]


def _held_out_tables(train: Path) -> dict[Path, str]:
    """As val.csv and test.csv beside train.csv."""
    if not split_in_name(train.stem):
        return {}
    siblings = {path.stem: path for path in tables_in([str(train.parent)])}
    splits = matching_splits(train.stem, siblings)
    return {siblings[stem]: split for stem, split in splits.items() if split != "train"}


class TableLabels:
    """`images` has every image below `root`, with the split that its folder suggests."""

    def __init__(self, root: str, images: dict[str, str], column: str | None) -> None:
        self._images, self._column, self._index = images, column, ImageIndex(root, images)

    def candidates(self, tables: list[Path]) -> list[Path]:
        """Those that may hold labels. A train table stands for its val and test tables too."""
        found = [path for path in tables if may_hold_labels(path, self._index)]
        held_out = {other for path in found for other in _held_out_tables(path)}
        return [path for path in found if path not in held_out]

    def require_agreement(self, tables: list[Path], splits: dict[str, Classes]) -> None:
        """Folders beside a table may be batches or sites, and the table may be mere metadata."""
        for path in tables:
            if not self._agrees(path, splits):
                raise DataError(
                    f"{path} and the folders in {self._index.root} group the images differently: "
                    f"give --labels {path} for its classes, or --class-level 1 for the folders"
                )

    def _agrees(self, path: Path, splits: dict[str, Classes]) -> bool:
        table = read_table(path, self._index)
        folder = {p: name for found in splits.values() for name in found for p in found[name]}
        matches = map(self._index.find, table.values(table.id_column))
        names = [folder.get(found[0]) if len(found) == 1 else None for found in matches]

        def same_groups(values: list[str]) -> bool:
            pairs = {pair for pair in zip(values, names, strict=True) if all(pair)}
            sizes = {len(pairs), len({a for a, _ in pairs}), len({b for _, b in pairs})}
            return len(sizes) == 1 and sizes != {1}

        labels = table_columns.labels(table, None)
        return any(
            map(same_groups, [labels] if labels else map(table.values, table.other_columns()))
        )

    def read(self, path: Path) -> dict[str, Classes]:
        """The classes of each split, from this table and the val and test tables beside it."""
        table = read_table(path, self._index)
        if (labels := table_columns.labels(table, self._column)) is None:
            raise table_columns.unclear_labels(table, self._column)
        column = table_columns.label_column(table, self._column)
        name = None if column is None else table.columns[column]
        others = list(self._labelled_siblings(path, name))
        entries: dict[str, _Entry] = {}
        for each, its_labels, split in [(table, labels, "train" if others else None), *others]:
            table_columns.require_classes(each, its_labels, chosen=self._column is not None)
            self._add(each, its_labels, split, entries)
            note(f"labels from {each.path}, {f'column {name!r}' if name else 'a column per class'}")

        splits: dict[str, Classes] = {}
        for image in filter(entries.__contains__, self._images):  # whatever the rows' order
            entry = entries[image]
            splits.setdefault(entry.split, {}).setdefault(entry.label, []).append(image)
        if not splits:
            raise DataError(f"{path}: the column {name!r} is empty")
        if len(splits.get("train", {})) < 2:
            raise DataError(f"{path} gives its training images fewer than two classes")
        return splits

    def _labelled_siblings(
        self, train: Path, name: str | None
    ) -> Iterator[tuple[Table, list[str], str]]:
        for path, split in _held_out_tables(train).items():
            labels = None
            if may_hold_labels(path, self._index):
                table = read_table(path, self._index)
                labels = table_columns.labels(table, name)
            # Kaggle's test tables have no labels, or one placeholder.
            if labels and len(set(labels) - {""}) > 1:
                yield table, labels, split
            else:
                note(f"skipped {path}: it has no labels for these images")

    def _matches(self, table: Table, row: Row, split: str | None) -> list[str]:
        found = self._index.find(row.cell(table.id_column))
        if len(found) > 1:  # train/1.png and test/1.png
            if not split and (named := split_in_name(table.path.stem)):
                split = named[0]
            return [path for path in found if self._images[path] == split] or found
        return found

    def _add(
        self, table: Table, labels: list[str], split: str | None, entries: dict[str, _Entry]
    ) -> None:
        splits = [own or split for own in table_columns.splits(table, labels)]
        problems = []
        for row, label, row_split in zip(table.rows, labels, splits, strict=True):
            if not label:
                continue
            found, cell = self._matches(table, row, row_split), row.cell(table.id_column)
            if len(found) != 1:
                what = f"could be {found[0]} or {found[1]}" if found else "matches no image"
                problems.append(f"line {row.line}: {cell!r} {what}")
                continue
            entry = _Entry(label, row_split or self._images[found[0]], table.path, row.line)
            first = entries.setdefault(found[0], entry)
            if (first.label, first.split) != (entry.label, entry.split):
                problems.append(
                    f"line {row.line}: {cell!r} is {label!r} in {entry.split}, but {first.label!r} "
                    f"in {first.split} by line {first.line} of {first.table.name}"
                )
        if problems:
            more = len(problems) - _LISTED_PROBLEMS
            listed = problems[:_LISTED_PROBLEMS] + [f"and {more:,} more"] * (more > 0)
            heading = f"{table.path} does not fit the images in {self._index.root}:"
            raise DataError("\n  ".join([heading, *listed]))
