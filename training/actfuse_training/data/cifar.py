"""CIFAR-10 and CIFAR-100 (Krizhevsky, Nair and Hinton), read by torchvision."""

from pathlib import Path

import numpy as np
from torchvision.datasets import CIFAR10, CIFAR100
from torchvision.datasets.utils import extract_archive

from actfuse_training.data.dataset import DataError
from actfuse_training.data.decode import resize_arrays
from actfuse_training.data.download import Download
from actfuse_training.data.source import Contents, Part, Source

READERS = {"cifar10": CIFAR10, "cifar100": CIFAR100}


def find_cifar(folder: Path) -> tuple[str, Path] | None:
    """The name and torchvision root of a CIFAR set that is unpacked at or in `folder`."""
    found = [
        (name, root)
        for name, reader in READERS.items()
        for root in ([folder.parent] if folder.name == reader.base_folder else [folder])
        if (root / reader.base_folder).is_dir()
    ]
    if len(found) > 1:
        choices = " or ".join(str(root / READERS[name].base_folder) for name, root in found)
        raise DataError(f"{folder} holds both CIFAR sets: give {choices}")
    return found[0] if found else None


def cifar(name: str, img_size: int | None, root: Path | None = None) -> Source:
    """The set unpacked in `root`, or else downloaded."""
    reader, size = READERS[name], img_size or 32

    def read(scratch: Path) -> Contents:
        if root is None:
            archive = Download(reader.url, reader.filename, reader.tgz_md5)
            extract_archive(archive.fetch(scratch), scratch)
        try:  # torchvision checks each file's MD5 before it unpickles it
            train, test = (reader(root or scratch, train=train) for train in (True, False))
        except RuntimeError as error:
            raise DataError(
                f"{(root or scratch) / reader.base_folder} is incomplete or damaged; "
                f"the name {name} downloads a fresh copy"
            ) from error
        parts = {
            split: Part(np.array(data.targets), resize_arrays(data.data, size))
            for split, data in (("train", train), ("test", test))
        }
        return Contents(list(train.classes), parts)

    return Source(
        name=name, origin=name, signature=reader.tgz_md5, img_size=size, style="cifar", read=read
    )
