"""Decoded data sets on disk, written once and read as memory maps.

An entry is a folder with `meta.json` and, for each split, raw `.images` and `.labels` files. It is
built under another name and renamed, so an entry that exists is whole.
"""

import fcntl
import hashlib
import json
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from actfuse.cache import cache_dir
from actfuse_training.data.dataset import DataError, Dataset, Split
from actfuse_training.data.source import Contents, Source, digest, note, progress_bar

VERSION = 1
# Linux's flag, which Python names only from 3.13. Without it, a private map of a file larger than
# the machine's memory is refused.
_MAP_NORESERVE = 0x4000
_DARK = 64  # 14 bits or fewer in a 16-bit file stay below this level


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Excludes other processes. The lock ends with its process, and children do not inherit it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            note("waiting for another process that is preparing this data")
            fcntl.lockf(file, fcntl.LOCK_EX)
        yield


def load(source: Source) -> Dataset:
    """The source's cached entry, built first if it is missing, damaged or out of date."""
    root = cache_dir() / "datasets"
    entry = root / digest([source.origin, str(source.img_size)])
    try:
        with locked(entry.with_suffix(".lock")):
            dataset = _open(entry, source)
            if dataset is None:
                _build(entry, source)
                dataset = _open(entry, source)
    except OSError as error:
        raise DataError(
            f"cannot prepare {source.name} in {root} (ACTFUSE_CACHE moves it): {error}"
        ) from error
    assert dataset is not None
    return dataset


def _map(path: Path, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    # Private, so that writing to the tensor cannot reach the cache.
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def _open(entry: Path, source: Source) -> Dataset | None:
    size = source.img_size
    try:
        meta = json.loads((entry / "meta.json").read_bytes())
        if meta["version"] > VERSION:
            raise DataError(
                f"{entry} has data cache version {meta['version']}, and this actfuse reads up to "
                f"{VERSION}: upgrade, or delete that folder"
            )
        if (meta["version"], meta["signature"]) != (VERSION, source.signature):
            return None
        splits = {
            name: Split(
                _map(entry / f"{name}.images", torch.uint8, count, 3, size, size),
                _map(entry / f"{name}.labels", torch.int64, count).clone(),
            )
            for name, count in meta["counts"].items()
        }
        dataset = Dataset(
            name=source.name,
            classes=tuple(meta["classes"]),
            train=splits["train"],
            val=splits.get("val"),
            test=splits["test"],
            mean=tuple(meta["mean"]),
            std=tuple(meta["std"]),
            fingerprint=meta["fingerprint"],
            style=source.style,
        )
        brightest = meta["brightest"]
    except DataError:
        raise
    except (FileNotFoundError, KeyError, TypeError, ValueError, RuntimeError):
        return None  # absent or damaged
    if brightest < _DARK:
        note(
            f"the brightest training pixel of {source.name} is {brightest} of 255; "
            "if its 16-bit files use only the low bits, scale them to the full range"
        )
    return dataset


def _build(entry: Path, source: Source) -> None:
    staging = entry.with_suffix(".partial")
    shutil.rmtree(staging, ignore_errors=True)  # left by a killed process
    staging.mkdir()
    try:
        with tempfile.TemporaryDirectory(dir=staging) as scratch:
            meta = _write(staging, source.read(Path(scratch)), source.name)
        meta |= {"version": VERSION, "origin": source.origin, "signature": source.signature}
        with _durable(staging / "meta.json") as file:
            file.write(json.dumps(meta).encode())
        # A run that has the old files mapped keeps them until it ends.
        shutil.rmtree(entry, ignore_errors=True)
        staging.rename(entry)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def _durable(path: Path) -> Iterator[IO[bytes]]:
    # Plain writes: on a full disk they raise, where a writable map would crash the process.
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _write(folder: Path, contents: Contents, name: str) -> dict[str, Any]:
    """Streams every split to disk, and returns what was learnt on the way."""
    counts = {split: len(part.labels) for split, part in sorted(contents.parts.items())}
    fingerprint = hashlib.sha256(json.dumps([contents.classes, counts]).encode())
    histogram = np.zeros((3, 256), np.int64)
    with progress_bar() as bar:
        task = bar.add_task(f"Decoding {name}", total=sum(counts.values()))
        for split in counts:
            part = contents.parts[split]
            labels = part.labels.astype(np.int64).tobytes()
            fingerprint.update(labels)
            with _durable(folder / f"{split}.labels") as file:
                file.write(labels)
            with _durable(folder / f"{split}.images") as file, closing(part.chunks) as chunks:
                for chunk in chunks:
                    pixels = chunk.tobytes()
                    file.write(pixels)
                    fingerprint.update(pixels)
                    if split == "train":
                        for channel, row in enumerate(histogram):
                            row += np.bincount(chunk[:, channel].ravel(), minlength=256)
                    bar.update(task, advance=len(chunk), refresh=True)

    levels, shares = np.arange(256) / 255, histogram / histogram.sum(1, keepdims=True)
    mean = (shares * levels).sum(1)
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1))
    return {
        "classes": contents.classes,
        "counts": counts,
        "fingerprint": fingerprint.hexdigest()[:16],
        "mean": mean.tolist(),
        "std": std.tolist(),
        "brightest": int(histogram.nonzero()[1].max()),
    }
