"""Recognising the images that a model was trained on, whatever their files are now called."""

import base64
import hashlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from actfuse_training.data.dataset import Dataset, Split

MAX_RECORDED = 8_000_000  # images; their hashes must fit in safetensors' header of 100 MB
_HASH = np.dtype("<u8")
NO_HASHES = np.empty(0, _HASH)


def pixel_hashes(images: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each image's decoded pixels."""
    digests = (hashlib.sha256(image.tobytes()).digest()[:8] for image in images)
    return np.frombuffer(b"".join(digests), _HASH)


def image_hashes(split: Split) -> np.ndarray:
    return pixel_hashes(split.images.numpy())


def found_in(split: Split, hashes: np.ndarray) -> Tensor:
    """A mask of the images whose hash is one of `hashes`."""
    return torch.from_numpy(np.isin(image_hashes(split), hashes))


def encode_hashes(hashes: np.ndarray) -> str:
    return base64.b64encode(hashes.astype(_HASH).tobytes()).decode()


def decode_hashes(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), _HASH)


@dataclass(frozen=True, eq=False)
class SeenImages:
    """The hashes of the images that a run trained on, and of those that it tested on."""

    train: np.ndarray
    test: np.ndarray

    @classmethod
    def of(cls, dataset: Dataset, pretraining: np.ndarray = NO_HASHES) -> "SeenImages":
        """An image in both splits, as some published sets have, counts as a test image."""
        test = np.unique(image_hashes(dataset.test))
        train = np.concatenate([image_hashes(dataset.train), pretraining])
        return cls(np.setdiff1d(train, test), test)

    def as_note(self) -> dict[str, str] | None:
        if len(self.train) + len(self.test) > MAX_RECORDED:
            return None
        return {"train": encode_hashes(self.train), "test": encode_hashes(self.test)}

    @classmethod
    def from_note(cls, note: dict[str, str]) -> "SeenImages":
        return cls(decode_hashes(note["train"]), decode_hashes(note["test"]))
