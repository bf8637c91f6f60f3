"""MedMNIST (Yang et al., 2023), and any `.npz` file in its layout.

The checksums and class names in `medmnist.json` are those of the `medmnist` package, 3.0.2.
"""

import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path

import numpy as np

from actfuse_training.data.dataset import DataError
from actfuse_training.data.decode import resize_arrays
from actfuse_training.data.defaults import default_size, default_style
from actfuse_training.data.download import Download
from actfuse_training.data.source import (
    Chunks,
    Contents,
    Part,
    Source,
    digest,
    file_state,
)

URL = "https://zenodo.org/records/10519652/files/{filename}?download=1"
SETS = json.loads(resources.files(__package__).joinpath("medmnist.json").read_bytes())
UNSUPPORTED = {"chestmnist": "multi-label"} | {
    f"{part}mnist3d": "3-D"
    for part in ("adrenal", "fracture", "nodule", "organ", "synapse", "vessel")
}


def _style(name: str) -> str:
    # The organ sets have left and right kidneys, lungs and femurs as separate classes.
    return "unflipped" if name.startswith("organ") else "cifar"


def medmnist(name: str, img_size: int | None) -> Source:
    """A set by name: its 28 px file for sizes up to 32, and its 64 px file above."""
    size = img_size or 32
    filename, checksum = (f"{name}.npz", "md5") if size <= 32 else (f"{name}_64.npz", "md5_64")
    download = Download(URL.format(filename=filename), filename, SETS[name][checksum])
    return Source(
        name=name,
        origin=name,
        signature=download.md5,
        img_size=size,
        style=_style(name),
        read=lambda scratch: _read(download.fetch(scratch), name, size),
    )


def npz_file(path: Path, img_size: int | None, smallest_size: int) -> Source:
    name = path.stem.lower().partition("_")[0]  # bloodmnist_64.npz is BloodMNIST
    signature = digest([file_state(path)])
    shape = _image_shape(path, "train")
    side, grey = min(shape[1:3]), shape[3:] != (3,)
    size = img_size or default_size(side, smallest_size)
    is_medmnist = name in SETS or name.startswith("organ")
    return Source(
        name=path.stem,
        origin=str(path),
        signature=signature,
        img_size=size,
        style=_style(name) if is_medmnist else default_style(side, grey=grey),
        read=lambda scratch: _read(path, name, size),
    )


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except DataError:
        raise
    except KeyError as error:
        raise DataError(
            f"{path} needs the arrays train_images, train_labels, and the same for test or val: "
            f"{error.args[0]}"
        ) from error
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"cannot read {path} as a .npz file: {error}") from error


def _array(path: Path, key: str) -> np.ndarray:
    with _archive(path) as archive, archive.open(f"{key}.npy") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _image_shape(path: Path, split: str) -> tuple[int, ...]:
    """Checked from the array's header, so that a wrong file is refused before it is read."""
    key = f"{split}_images"
    with _archive(path) as archive, archive.open(f"{key}.npy") as file:
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    if len(shape) < 3 or shape[3:] not in ((), (1,), (3,)):
        first = len(shape) == 4 and shape[1] in (1, 3)
        found = "channels first" if first else "3-D volumes" if len(shape) > 3 else "no images"
        raise DataError(
            f"{path}: {key} has shape {shape}, which looks like {found}; "
            "expected (N, H, W) or (N, H, W, 3)"
        )
    if dtype != np.uint8:
        raise DataError(f"{path}: {key} is {dtype}; expected uint8 pixels from 0 to 255")
    if 0 in shape:
        raise DataError(f"{path}: {key} is empty")
    return shape


def _labels(path: Path, split: str) -> np.ndarray:
    count, key = _image_shape(path, split)[0], f"{split}_labels"
    labels = _array(path, key)
    if labels.ndim > 1 and labels.size != len(labels):
        raise DataError(
            f"{path}: {key} has shape {labels.shape}, which is multi-label or one-hot; "
            "expected one class number per image"
        )
    if labels.size != count:
        raise DataError(f"{path}: {split} has {count} images and {labels.size} labels")
    if labels.dtype.kind not in "iub" or labels.min() < 0:
        raise DataError(f"{path}: {key} must be integers from 0 up, and is {labels.dtype}")
    return labels.ravel().astype(np.int64)


def _pixels(path: Path, split: str, size: int) -> Chunks:
    images = _array(path, f"{split}_images")
    yield from resize_arrays(images[..., 0] if images.shape[3:] == (1,) else images, size)


def _read(path: Path, name: str, size: int) -> Contents:
    with _archive(path) as archive:
        has = {split: f"{split}_images.npy" in archive.namelist() for split in ("val", "test")}
    stored = {"train": "train", "test": "val" if has["val"] and not has["test"] else "test"}
    if all(has.values()):
        stored["val"] = "val"
    parts = {
        split: Part(_labels(path, key), _pixels(path, key, size)) for split, key in stored.items()
    }
    present = np.unique(np.concatenate([part.labels for part in parts.values()]))
    if (gaps := np.flatnonzero(present != np.arange(len(present)))).size:
        raise DataError(f"{path}: class {gaps[0]} has no images; labels must count up from 0")
    if len(present) < 2:
        raise DataError(f"{path} has one class; classification needs at least two")
    known = SETS.get(name, {}).get("classes", [])
    return Contents(known if len(known) == len(present) else [str(i) for i in present], parts)
