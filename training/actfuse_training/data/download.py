"""Checksummed downloads, kept in the cache."""

import hashlib
import http.client
import urllib.request
from pathlib import Path
from typing import NamedTuple

from actfuse.cache import cache_dir
from actfuse_training.data.cache import locked
from actfuse_training.data.dataset import DataError
from actfuse_training.data.source import note, progress_bar

TIMEOUT_S = 30  # of silence from the server


class Download(NamedTuple):
    url: str
    filename: str
    md5: str  # as its publisher gives it

    def fetch(self) -> Path:
        """The verified file, downloaded unless it is already there."""
        path = cache_dir() / "downloads" / self.filename
        with locked(path.with_name(f"{path.name}.lock")):
            if path.exists() and _md5(path) == self.md5:
                return path
            note(f"downloading {self.url}")
            partial = path.with_name(f"{path.name}.partial")
            try:
                self._save(partial)
                if (found := _md5(partial)) != self.md5:
                    raise DataError(
                        f"the download of {self.url} is incomplete or altered: "
                        f"its MD5 is {found}, not {self.md5}"
                    )
                partial.replace(path)
            except (OSError, http.client.HTTPException) as error:
                raise DataError(
                    f"cannot download {self.url} ({error}); "
                    f"you can fetch it yourself and save it as {path}"
                ) from error
            finally:
                partial.unlink(missing_ok=True)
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
