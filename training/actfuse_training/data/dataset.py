"""A data set as training sees it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from actfuse_training.config import DATA_VERSION

UNLABELLED = -1  # the label of a training image that has none; these come last


class DataError(ValueError):
    """The data cannot be used. The message names the file and the cause."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How an image folder is read. Runs and models store most, to read it the same way again."""

    labels: str | None = None  # a CSV file, or "none"; None finds the labels
    label_column: str | None = None
    bit_depth: int | None = None  # the bits in use in 16-bit files; None detects them
    class_level: int | None = None  # 1 or 2 folders down; None means 1, unless that looks wrong
    # Version 1 is how 0.1.0 read a folder: 16-bit files over their full range and never inverted,
    # the top folders as classes, and copies of training images left in the test split.
    data_version: int = DATA_VERSION
    takes_unlabelled: bool = False  # as training images, for DINO
    smallest_size: int = 8  # of the default image size

    @property
    def fixed_bit_depth(self) -> int | None:
        return self.bit_depth or (16 if self.data_version == 1 else None)

    @property
    def fixed_class_level(self) -> int | None:
        return self.class_level or (1 if self.data_version == 1 else None)


@dataclass(frozen=True, eq=False)
class Split:
    images: Tensor  # (N, 3, S, S) uint8 on the CPU, usually a memory map
    labels: Tensor  # (N,) int64

    def __len__(self) -> int:
        return len(self.labels)

    def labelled(self) -> "Split":
        count = int((self.labels != UNLABELLED).sum())
        return Split(self.images[:count], self.labels[:count])

    def subset(self, n: int) -> "Split":
        """At most `n` images, always the same ones, stratified by class."""
        if n >= len(self):
            return self
        shuffled = torch.randperm(len(self), generator=torch.Generator().manual_seed(0))
        by_class = self.labels[shuffled].argsort(stable=True)
        kept = shuffled[by_class[torch.arange(n) * len(self) // n].sort().values]
        return self.select(kept)

    def select(self, rows: Tensor) -> "Split":
        """By indices or by a mask. The images are copied into memory."""
        return Split(self.images[rows], self.labels[rows])


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    classes: tuple[str, ...]  # a label is an index into these, in every split
    train: Split
    val: Split | None  # only where the data has a validation split beside its test split
    test: Split  # empty if there are no classes
    mean: tuple[float, ...]  # per channel of the training images, on the scale 0 to 1
    std: tuple[float, ...]
    fingerprint: str  # of the decoded pixels, labels and classes, wherever the files are
    style: str  # the augmentation that suits it
    held_out: bool = False  # True if the folder has no test split, and actfuse chose one
    bit_depth: int | None = None  # at which its 16-bit files were read; None if it has none
    largest_16_bit_value: int | None = None

    @property
    def img_size(self) -> int:
        return self.train.images.shape[-1]

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    def summary(self) -> str:
        """Its classes, and the number of images that each has in each split."""
        depth = f", 16-bit files read as {self.bit_depth}-bit" if self.bit_depth else ""
        if not self.classes:
            return f"{self.name}: {len(self.train):,} unlabelled images{depth}."
        named = {"train": self.train.labelled(), "val": self.val, "test": self.test}
        splits = {name: split for name, split in named.items() if split is not None}
        counts = [split.labels.bincount(minlength=self.num_classes) for split in splits.values()]
        classes = [
            f"{name} ({'/'.join(map(str, row))})"
            for name, row in zip(self.classes, torch.stack(counts, dim=1).tolist(), strict=True)
        ]
        sizes = ", ".join(f"{len(split):,} {name}" for name, split in splits.items())
        if unlabelled := len(self.train) - len(splits["train"]):
            sizes += f" and {unlabelled:,} unlabelled"
        return (
            f"{self.name}: {sizes} images{depth}. "
            f"{self.num_classes} classes ({'/'.join(splits)}): {', '.join(classes)}."
        )
