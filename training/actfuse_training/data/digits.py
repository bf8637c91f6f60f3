"""scikit-learn's handwritten digits (Alpaydin and Kaynak), which need no download."""

from importlib.metadata import version
from pathlib import Path

import numpy as np

from actfuse_training.data.decode import resize_arrays
from actfuse_training.data.holdout import held_out
from actfuse_training.data.source import Contents, Part, Source


def digits(size: int) -> Source:
    def read(scratch: Path) -> Contents:
        from sklearn.datasets import load_digits  # slow to import, and not needed once cached

        bunch = load_digits()
        images = np.rint(bunch.images * (255 / 16)).astype(np.uint8)
        test = held_out(bunch.target, [str(i) for i in range(len(images))])
        parts = {
            split: Part(bunch.target[mask], resize_arrays(images[mask], size))
            for split, mask in (("train", ~test), ("test", test))
        }
        return Contents([str(digit) for digit in bunch.target_names], parts)

    return Source(
        name="digits",
        origin="digits",
        signature=version("scikit-learn"),
        img_size=size,
        style="digits",
        read=read,
    )
