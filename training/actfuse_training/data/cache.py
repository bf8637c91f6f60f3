"""Decoded data sets on disk, written once and read as memory maps.

An entry is a folder with raw `.images` and `.labels` files for each split. Its `meta.json` is
written last, so an entry that has one is complete.
"""

import errno
import hashlib
import json
import mmap
import shutil
import tempfile
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from actfuse.cache import cache_dir
from actfuse.files import atomic_write
from actfuse_training.data.dataset import DataError, Dataset, Split
from actfuse_training.data.seen import pixel_hashes
from actfuse_training.data.source import (
    BitDepth,
    Contents,
    Source,
    UnreadableImages,
    digest,
    note,
    progress_bar,
)
from actfuse_training.locks import locked

VERSION = 1
_META = "meta.json"
# Linux's flag, which Python names only from 3.13. Without it, a private map of a file larger than
# the machine's memory is refused.
_MAP_NORESERVE = 0x4000


def preparing(path: Path) -> AbstractContextManager[None]:
    """Keeps other processes from preparing `path` at the same time."""
    message = "waiting for another process that is preparing this data"
    return locked(path.with_name(f"{path.name}.lock"), lambda: note(message))


def is_read_only_error(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)


def load(source: Source) -> Dataset:
    """The source's cached entry, built first if it is missing, damaged or out of date."""
    root = cache_dir() / "datasets"
    entry = root / digest([source.origin, str(source.img_size)])
    try:
        try:
            with preparing(entry):
                return _open(entry, source) or _build(entry, source)
        except OSError as error:
            if not is_read_only_error(error):
                raise
        return _open(entry, source) or _build_temporarily(source)
    except OSError as error:
        raise DataError(
            f"cannot prepare {source.name} in {root} (ACTFUSE_CACHE moves it): {error}"
        ) from error


def _build_temporarily(source: Source) -> Dataset:
    note(f"{cache_dir()} is read-only, so {source.name} is decoded for this command only")
    with tempfile.TemporaryDirectory() as folder:  # a memory map outlives its file
        return _build(Path(folder, "entry"), source)


def _map(path: Path, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    # Private, so that writing to the tensor cannot reach the cache.
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def _map_splits(entry: Path, counts: dict[str, int], size: int) -> dict[str, Split]:
    return {
        name: Split(
            _map(entry / f"{name}.images", torch.uint8, count, 3, size, size),
            _map(entry / f"{name}.labels", torch.int64, count).clone(),
        )
        for name, count in counts.items()
    }


def _open(entry: Path, source: Source) -> Dataset | None:
    """None if the entry is absent, damaged or out of date."""
    try:
        meta = json.loads((entry / _META).read_bytes())
        if meta["version"] > VERSION:
            raise DataError(
                f"{entry} has data cache version {meta['version']}, and this actfuse reads up to "
                f"{VERSION}: upgrade, or delete that folder"
            )
        if (meta["version"], meta["signature"]) != (VERSION, source.signature):
            return None
        depth = BitDepth(*meta["bit_depth"]) if meta.get("bit_depth") else None
        if depth and not (depth.bits == source.bit_depth if source.bit_depth else depth.detected):
            return None
        splits = _map_splits(entry, meta["counts"], source.img_size)
        for name, rows in meta.get("copies", {}).items():
            splits[name] = _without_copies(splits[name], rows, f"{name} images of {source.name}")
        train = splits["train"]
        return Dataset(
            name=source.name,
            classes=tuple(meta["classes"]),
            train=train,
            val=splits.get("val"),
            test=splits.get("test", Split(train.images[:0], train.labels[:0])),
            mean=tuple(meta["mean"]),
            std=tuple(meta["std"]),
            fingerprint=meta["fingerprint"],
            style=source.style,
            held_out=source.held_out,
            bit_depth=depth.bits if depth else None,
            largest_16_bit_value=depth.largest_value if depth else None,
        )
    except DataError:
        raise
    except (FileNotFoundError, PermissionError, KeyError, TypeError, ValueError, RuntimeError):
        return None


def _without_copies(split: Split, rows: list[int], what: str) -> Split:
    if not rows:
        return split
    if len(rows) == len(split):
        note(f"all {what} are copies of training images, so their score is a training accuracy")
        return split
    note(f"leaving out {len(rows)} of the {len(split)} {what}: they are copies of training images")
    return split.select(torch.from_numpy(np.delete(np.arange(len(split)), rows)))


def _find_copies(chunk_hashes: dict[str, list[np.ndarray]]) -> dict[str, list[int]]:
    """The rows of each other split that have the same pixels as a training image."""
    hashes = {split: np.concatenate(chunks) for split, chunks in chunk_hashes.items()}
    train = hashes.pop("train")
    return {split: np.flatnonzero(np.isin(h, train)).tolist() for split, h in hashes.items()}


def _build(entry: Path, source: Source) -> Dataset:
    # A run that has the old files mapped keeps them until it ends.
    (entry / _META).unlink(missing_ok=True)
    shutil.rmtree(entry, ignore_errors=True)
    entry.mkdir(exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=entry) as scratch:
            meta = _write_splits(entry, source.read(Path(scratch)), source)
        meta |= {"version": VERSION, "origin": source.origin, "signature": source.signature}
        with atomic_write(entry / _META) as temporary:
            temporary.write_text(json.dumps(meta))
    except BaseException:
        shutil.rmtree(entry, ignore_errors=True)
        raise
    dataset = _open(entry, source)
    assert dataset is not None
    return dataset


def _write_splits(entry: Path, contents: Contents, source: Source) -> dict[str, Any]:
    """Streams every split to disk, and returns their metadata."""
    counts = {split: len(part.labels) for split, part in sorted(contents.parts.items())}
    fingerprint = hashlib.sha256(json.dumps([contents.classes, counts]).encode())
    histogram = np.zeros((3, 256), np.int64)
    hashes: dict[str, list[np.ndarray]] = {split: [] for split in counts}
    problems = []
    with progress_bar() as bar:
        task = bar.add_task(f"Decoding {source.name}", total=sum(counts.values()))
        for split in counts:
            part = contents.parts[split]
            labels = part.labels.astype(np.int64).tobytes()
            fingerprint.update(labels)
            with atomic_write(entry / f"{split}.labels") as temporary:
                temporary.write_bytes(labels)
            try:
                # Plain writes raise on a full disk, where a writable map would crash the process.
                with (
                    atomic_write(entry / f"{split}.images") as temporary,
                    temporary.open("wb") as file,
                    closing(part.chunks) as chunks,
                ):
                    for chunk in chunks:
                        pixels = chunk.tobytes()
                        file.write(pixels)
                        fingerprint.update(pixels)
                        hashes[split].append(pixel_hashes(chunk))
                        if split == "train":
                            histogram += _histogram(chunk)
                        bar.update(task, advance=len(chunk), refresh=True)
            except UnreadableImages as error:
                problems += error.problems
    if problems:
        raise UnreadableImages(problems)

    levels, frequencies = np.arange(256) / 255, histogram / histogram.sum(1, keepdims=True)
    mean = (frequencies * levels).sum(1)
    std = np.sqrt((frequencies * (levels - mean[:, None]) ** 2).sum(1))
    return {
        "classes": contents.classes,
        "counts": counts,
        "fingerprint": fingerprint.hexdigest()[:16],
        "mean": mean.tolist(),
        "std": std.tolist(),
        "bit_depth": contents.bit_depth,
        "copies": _find_copies(hashes) if source.drops_copies else {},
    }


def _histogram(images: np.ndarray) -> np.ndarray:
    """(3, 256) counts of each level in each channel."""
    return np.stack([np.bincount(images[:, c].ravel(), minlength=256) for c in range(3)])
