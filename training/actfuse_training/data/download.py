"""Checksummed downloads, kept in the cache."""

import hashlib
import http.client
import urllib.request
from pathlib import Path
from typing import NamedTuple

from actfuse.cache import cache_dir
from actfuse.files import atomic_write, remove_partial_writes
from actfuse_training.data.cache import is_read_only_error, preparing
from actfuse_training.data.dataset import DataError
from actfuse_training.data.source import note, progress_bar

TIMEOUT_S = 30  # of silence from the server


class Download(NamedTuple):
    url: str
    filename: str
    md5: str  # as its publisher gives it

    def fetch(self, scratch: Path) -> Path:
        """The verified file, downloaded into the cache, or into `scratch` if that is read-only."""
        cached = cache_dir() / "downloads" / self.filename
        try:
            with preparing(cached):
                remove_partial_writes(cached)
                return cached if self._is_at(cached) else self._download(cached, cached)
        except OSError as error:
            if not is_read_only_error(error):
                raise
        return cached if self._is_at(cached) else self._download(scratch / self.filename, cached)

    def _is_at(self, path: Path) -> bool:
        return path.exists() and _md5(path) == self.md5

    def _download(self, path: Path, cached: Path) -> Path:
        note(f"downloading {self.url}")
        try:
            with atomic_write(path) as temporary:
                self._save(temporary)
                if (found := _md5(temporary)) != self.md5:
                    raise DataError(
                        f"the download of {self.url} is incomplete or altered: "
                        f"its MD5 is {found}, not {self.md5}"
                    )
        except (OSError, http.client.HTTPException) as error:
            if is_read_only_error(error):
                raise
            raise DataError(
                f"cannot download {self.url} ({error}); "
                f"you can fetch it yourself and save it as {cached}"
            ) from error
        return path

    def _save(self, path: Path) -> None:
        # Not torchvision's downloader: it has no timeout, and writes straight to the final name.
        with (
            urllib.request.urlopen(self.url, timeout=TIMEOUT_S) as response,
            path.open("wb") as file,
            progress_bar() as bar,
        ):
            task = bar.add_task(self.filename, total=response.length)
            while block := response.read(1 << 20):
                file.write(block)
                bar.update(task, advance=len(block), refresh=True)


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
