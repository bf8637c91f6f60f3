"""Decoding many files or arrays, a chunk at a time."""

import multiprocessing
import os
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from typing import TypeVar

import numpy as np
from PIL import Image

from actfuse_models.pixels import Decoder, ImageError, centre_square
from actfuse_training.data.dataset import DataError
from actfuse_training.data.source import Chunks, UnreadableImages
from actfuse_training.workers import WorkerDied, map_in_workers

CHUNK = 256  # images per task
MAX_WORKERS = 32

T = TypeVar("T")


def map_chunks(
    function: Callable[[Sequence[str]], T], paths: Sequence[str]
) -> Generator[T, None, None]:
    """`function` of each chunk of `paths`, in order, computed on all cores."""
    tasks = [paths[start : start + CHUNK] for start in range(0, len(paths), CHUNK)]
    workers = min(len(os.sched_getaffinity(0)), len(tasks), MAX_WORKERS)
    if workers <= 1 or multiprocessing.current_process().daemon:  # a daemon may have no children
        yield from map(function, tasks)
        return
    # Processes, because small images spend their time in Python. Forked, because a fresh process
    # takes seconds to import this package; the workers use only Pillow and NumPy.
    functions = [lambda task, send: function(task)] * workers
    try:
        yield from map_in_workers(functions, tasks, start_method="fork", max_ahead=4 * workers)
    except WorkerDied as error:
        raise DataError(f"cannot decode the images beside {paths[0]}: {error}") from error


def decode_chunk(decoder: Decoder, paths: Sequence[str]) -> tuple[np.ndarray, dict[int, str]]:
    """The files' pixels, and by row, why any file could not be read."""
    pixels, problems = np.zeros((len(paths), 3, decoder.size, decoder.size), np.uint8), {}
    for row, path in enumerate(paths):
        try:
            pixels[row] = decoder.from_file(path)
        except ImageError as error:
            problems[row] = str(error)
    return pixels, problems


def decode_files(paths: Sequence[str], decoder: Decoder) -> Chunks:
    """The files' pixels in order. If some cannot be read, the error at the end lists them all."""
    all_problems: list[str] = []
    with closing(map_chunks(partial(decode_chunk, decoder), paths)) as chunks:
        for pixels, problems in chunks:
            all_problems += problems.values()
            yield pixels
    if all_problems:
        raise UnreadableImages(all_problems)


def resize_arrays(images: np.ndarray, size: int) -> Chunks:
    """The pixels of (N, H, W) or (N, H, W, 3) uint8 images."""
    for start in range(0, len(images), CHUNK):
        chunk = images[start : start + CHUNK]
        yield np.stack([centre_square(Image.fromarray(image), size) for image in chunk])
