"""Finding image files."""

import os
import unicodedata
from pathlib import Path

from actfuse_models.pixels import UNSUPPORTED_SUFFIXES
from actfuse_training.data.dataset import DataError

MAX_DEPTH = 16  # of folders inside a class
_JPEG = (".jpg", ".jpeg", ".jpe", ".jfif", ".jp2")
_NETPBM = (".pbm", ".pgm", ".ppm", ".pnm")
IMAGE_SUFFIXES = (*_JPEG, *_NETPBM, ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif")
_SYSTEM_NAMES = {
    "$recycle.bin",
    "@eadir",
    "__macosx",
    "__pycache__",
    "desktop.ini",
    "icon\r",
    "lost+found",
    "system volume information",
    "thumbs.db",
}


def composed(text: str) -> str:
    """macOS stores an accented letter as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", text)


class Scanner:
    """Walks folders in sorted order, each once, and ignores hidden and system entries."""

    def __init__(self) -> None:
        self.skipped: list[str] = []  # visible files that are not images
        self._listed: dict[str, tuple[list[str], list[str]]] = {}

    def children(self, folder: str) -> tuple[list[str], list[str]]:
        """The folders and the images directly in `folder`."""
        if folder not in self._listed:
            self._listed[folder] = self._list(folder)
        return self._listed[folder]

    def _list(self, folder: str) -> tuple[list[str], list[str]]:
        folders, images = [], []
        try:
            for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
                name = entry.name.lower()
                if name.startswith(".") or name in _SYSTEM_NAMES:
                    continue
                if entry.is_dir():
                    folders.append(entry.path)
                elif name.endswith(IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES):
                    images.append(entry.path)
                elif entry.is_symlink() and not os.path.exists(entry.path):
                    raise DataError(f"cannot read {entry.path}: it is a broken link")
                else:
                    self.skipped.append(entry.path)
        except OSError as error:
            raise DataError(f"cannot read {error.filename or folder}: {error.strerror}") from error
        return folders, images

    def images(self, folder: str, depth: int = 0) -> list[str]:
        """The images anywhere below `folder`."""
        if depth > MAX_DEPTH:
            raise DataError(f"{folder} is over {MAX_DEPTH} folders deep; is it a loop of links?")
        folders, images = self.children(folder)
        return images + [path for inner in folders for path in self.images(inner, depth + 1)]

    def holds_only_runs(self, folder: str) -> bool:
        """`--data .` puts runs/ beside the images."""
        marks = ("*.safetensors", "study.json")
        return not self.images(folder) and any(any(Path(folder).rglob(mark)) for mark in marks)
