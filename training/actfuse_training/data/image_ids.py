"""Finding the image that a cell of a table names."""

import os
from collections.abc import Iterable

from actfuse_models.pixels import UNSUPPORTED_SUFFIXES
from actfuse_training.data.files import IMAGE_SUFFIXES, composed

_SUFFIXES = frozenset(IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES)


def split_extension(text: str) -> tuple[str, str]:
    """Only an image's extension counts: ids such as `1.2.840` have dots too."""
    stem, dot, extension = text.rpartition(".")
    suffix = dot + extension.lower()
    return (stem, suffix) if suffix in _SUFFIXES else (text, "")


def _key(stem: str) -> str:
    """A spreadsheet saves the id 007 as 7, or as 7.0."""
    folder, slash, name = stem.rpartition("/")
    whole = name.removesuffix(".0")
    return folder + slash + (whole.lstrip("0") or "0") if whole.isdecimal() else stem


class ImageIndex:
    """The images below a folder, by every ending of their paths."""

    def __init__(self, root: str, paths: Iterable[str]) -> None:
        self.root = root
        self._prefix = len(os.path.join(root, ""))
        self._by_ending: dict[str, list[str]] = {}
        for path in paths:
            ending = _key(self._relative(path)[0])
            while ending:
                self._by_ending.setdefault(ending, []).append(path)
                ending = ending.partition("/")[2]

    def _relative(self, path: str) -> tuple[str, str]:
        return split_extension(composed(path[self._prefix :]))

    def find(self, cell: str) -> list[str]:
        """The images whose path ends with `cell`, or else with which `cell` ends, as one written
        on another machine does. The extension may be left out."""
        stem, extension = split_extension(composed(cell).replace("\\", "/").removeprefix("./"))
        found = self._by_ending.get(_key(stem), [])
        while not found and (stem := stem.partition("/")[2]):
            same_ending = self._by_ending.get(_key(stem), [])
            found = [path for path in same_ending if _key(self._relative(path)[0]) == _key(stem)]
        if extension:
            found = [path for path in found if path.lower().endswith(extension)]
        if len(found) > 1:  # as 007.png beside 7.png
            ending = f"/{stem}"
            found = [p for p in found if f"/{self._relative(p)[0]}".endswith(ending)] or found
        if len(found) > 1 and "/" in stem:  # as a/1.png beside old/a/1.png
            found = [path for path in found if self._relative(path)[0] == stem] or found
        return found
