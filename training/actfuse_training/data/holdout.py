"""Choosing the images of a split that the data comes without."""

from collections.abc import Sequence

import numpy as np

from actfuse_training.data.source import digest

TEST_FRACTION = 0.2


def held_out(
    labels: np.ndarray, keys: Sequence[str], fraction: float = TEST_FRACTION
) -> np.ndarray:
    """A mask of that fraction of each class: at least one image, unless the class has only one.

    Images are ranked by a hash of their key. So the split is the same for every run and machine,
    and adding an image moves at most one other.
    """
    order = np.lexsort((np.array([digest([key]) for key in keys]), labels))
    mask = np.zeros(len(labels), bool)
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        if len(members) > 1:
            mask[members[: max(1, round(fraction * len(members)))]] = True
    return mask
