"""A data set as training sees it."""

from dataclasses import dataclass

import torch
from torch import Tensor


class DataError(ValueError):
    """The data cannot be used. The message names the file and the cause."""


@dataclass(frozen=True, eq=False)
class Split:
    images: Tensor  # (N, 3, S, S) uint8 on the CPU, usually a memory map
    labels: Tensor  # (N,) int64

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, n: int) -> "Split":
        """At most `n` images, always the same, with the classes in their proportions."""
        if n >= len(self):
            return self
        shuffled = torch.randperm(len(self), generator=torch.Generator().manual_seed(0))
        by_class = self.labels[shuffled].argsort(stable=True)
        kept = shuffled[by_class[torch.arange(n) * len(self) // n].sort().values]
        return Split(self.images[kept], self.labels[kept])


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    classes: tuple[str, ...]  # a label is an index into these, in every split
    train: Split
    val: Split | None  # only where the data has a validation split beside its test split
    test: Split
    mean: tuple[float, ...]  # per channel of the training images, on the scale 0 to 1
    std: tuple[float, ...]
    fingerprint: str  # of the decoded pixels, labels and classes, wherever the files lie
    style: str  # the augmentation that suits it

    @property
    def img_size(self) -> int:
        return self.train.images.shape[-1]

    @property
    def num_classes(self) -> int:
        return len(self.classes)
