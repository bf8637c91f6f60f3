"""From image files and arrays to square RGB uint8 pixels."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from itertools import islice

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from actfuse_training.data.dataset import DataError
from actfuse_training.data.source import Chunks

CHUNK = 256  # images per task
MAX_WORKERS = 32


@contextmanager
def opened(path: str) -> Iterator[Image.Image]:
    """The image in a file. Whatever goes wrong while it is in use is reported with its path."""
    try:
        with Image.open(path) as image:
            yield image
    except UnidentifiedImageError as error:
        raise DataError(f"cannot read {path}: it is damaged or not an image") from error
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files
        raise DataError(f"cannot read {path}: {error}") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit values at 255
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 65535:
            raise ValueError("its values lie outside 0 to 65535; save it with 8 or 16 bits")
        image = Image.fromarray((values >> 8).astype(np.uint8))  # as Pillow reads 16-bit colour
    if image.has_transparency_data:  # what lies under transparent pixels is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _square(image: Image.Image, size: int) -> np.ndarray:
    """(3, size, size): the central square, resized."""
    image = _to_rgb(image)
    if image.size != (size, size):
        image = ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC)
    return np.asarray(image).transpose(2, 0, 1)


def decode_file(path: str, size: int) -> np.ndarray:
    with opened(path) as image:
        # A camera's MPO file is a JPEG followed by previews or depth maps.
        if image.format != "MPO" and (frames := getattr(image, "n_frames", 1)) > 1:
            raise ValueError(f"it has {frames} frames: a 3-D stack or an animation, not one image")
        # A large JPEG decodes faster at a smaller scale. Its size is then rounded up, which would
        # move the centre unless the true extent is cut out.
        draft = image.draft(None, (4 * size, 4 * size))
        if draft and draft[1][2:] != image.size:
            image = image.resize(image.size, Image.Resampling.BICUBIC, box=draft[1])
        ImageOps.exif_transpose(image, in_place=True)
        return _square(image, size)


def _decode_chunk(paths: Sequence[str], size: int) -> np.ndarray:
    return np.stack([decode_file(path, size) for path in paths])


def _start_worker() -> None:
    """Leaves Ctrl-C to the parent, and ends with the parent even when that is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def follow_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def decode_files(paths: Sequence[str], size: int) -> Chunks:
    """The files' pixels in order, decoded on all cores."""
    tasks = [paths[start : start + CHUNK] for start in range(0, len(paths), CHUNK)]
    workers = min(len(os.sched_getaffinity(0)), len(tasks), MAX_WORKERS)
    if workers <= 1 or multiprocessing.current_process().daemon:  # a daemon may have no children
        yield from (_decode_chunk(task, size) for task in tasks)
        return
    # Processes, because small images spend their time in Python. Forked, because a fresh process
    # takes seconds to import this package; they touch only Pillow and NumPy.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker)
    submitted = (pool.submit(_decode_chunk, task, size) for task in tasks)
    try:
        # A bounded queue: results cannot pile up in memory ahead of a slow disk.
        pending: deque[Future[np.ndarray]] = deque(islice(submitted, 4 * workers))
        while pending:
            yield pending.popleft().result()
            pending.extend(islice(submitted, 1))
    except BrokenProcessPool as error:
        raise DataError(
            f"a process died while decoding the images beside {paths[0]}; is memory short?"
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def resize_arrays(images: np.ndarray, size: int) -> Chunks:
    """The pixels of (N, H, W) or (N, H, W, 3) uint8 images."""
    for start in range(0, len(images), CHUNK):
        chunk = images[start : start + CHUNK]
        yield np.stack([_square(Image.fromarray(image), size) for image in chunk])
