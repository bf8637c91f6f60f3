"""A run's files, and the rules that keep them: one writer, and no overwriting unasked."""

import contextlib
import dataclasses
import fcntl
import itertools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from actfuse_models import storage
from actfuse_models.weights import MODEL_FILE
from actfuse_training.config import RunConfig, option

CONFIG = "config.json"
METRICS = "metrics.jsonl"
EVENTS = "events.out.tfevents.actfuse"
CHECKPOINT = "checkpoint.safetensors"
RESULT = "result.json"
# In the order of removal: what is left of an interrupted removal is still an earlier, valid state.
_FILES = (RESULT, MODEL_FILE, CHECKPOINT, EVENTS, METRICS, CONFIG)

# These change how a step runs, not what it computes, so a run may resume under other values.
# The data may move: its fingerprint is compared instead.
_FREE_ON_RESUME = ("device", "compile", "cuda_graph", "data")

FINGERPRINT = "data_fingerprint"

Record = dict[str, Any]


def fresh_folder(parent: Path, name: str) -> Path:
    """Creates and returns the first of `name`, `name-2`, ... that does not exist yet."""
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        path = parent / (name if number == 1 else f"{name}-{number}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path


def holds_run(path: Path) -> bool:
    return any((path / name).exists() for name in _FILES)


def check_request(out: Path | str | None, *, resume: bool, overwrite: bool) -> None:
    if resume and overwrite:
        raise ValueError("--resume and --overwrite contradict each other: give one")
    if resume and out is None:
        raise ValueError("--resume needs --out, the folder of the run")


def occupied(path: Path) -> ValueError:
    return ValueError(
        f"{path} already holds a run: continue it with --resume, replace it with --overwrite, "
        "or choose another --out"
    )


def read_config(path: Path) -> RunConfig:
    """The settings of the run in `path`."""
    saved = storage.load_json(path / CONFIG)
    names = [field.name for field in dataclasses.fields(RunConfig)]
    if missing := [name for name in names if name not in saved]:
        raise ValueError(f"{path / CONFIG} is not a run's settings: it lacks {missing[0]!r}")
    return RunConfig(**{name: saved[name] for name in names})


def read_metrics(path: Path) -> list[Record]:
    """One record for each finished epoch. A crash can leave a last line without its end."""
    lines = (path / METRICS).read_bytes().split(b"\n")[:-1]
    return [json.loads(line) for line in lines]


def read_result(path: Path) -> Record | None:
    return storage.load_json(path / RESULT) if (path / RESULT).exists() else None


class RunFolder:
    """Holds the folder's lock from `claim` to `close`. The system drops it if the process dies."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: int | None = None

    def claim(self, settings: Record, *, resume: bool, overwrite: bool) -> bool:
        """Locks the folder, and tells whether a run there is to be continued. Removes nothing."""
        if self.path.is_file():
            raise ValueError(f"--out {self.path} is a file, not a folder")
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another process is using {self.path}") from None
        if not holds_run(self.path):
            return False
        self._require_ours()
        if overwrite:
            return False
        if not resume:
            raise occupied(self.path)
        self._require_same(settings)
        return True

    def _require_ours(self) -> None:
        """Other programs use the same file names. A run's settings come first and go last."""
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            if FINGERPRINT in json.loads((self.path / CONFIG).read_bytes()):
                return
        found = next(name for name in reversed(_FILES) if (self.path / name).exists())
        raise ValueError(f"{self.path / found} is not part of an actfuse run: choose another --out")

    def _require_same(self, settings: Record) -> None:
        saved = storage.load_json(self.path / CONFIG)
        changes = [
            f"{option(name)} was {saved.get(name)!r}, now {value!r}"
            for name, value in settings.items()
            if name not in (*_FREE_ON_RESUME, FINGERPRINT) and saved.get(name) != value
        ]
        if saved.get(FINGERPRINT) != settings[FINGERPRINT]:
            changes.append(f"the data has changed (--data was {saved.get('data')!r})")
        if changes:
            raise ValueError(f"cannot resume {self.path}: {'; '.join(changes)}")

    def start(self, settings: Record) -> None:
        for name in _FILES:
            (self.path / name).unlink(missing_ok=True)
        storage.save_json(self.path / CONFIG, settings)

    def rewind(self, records: list[Record]) -> None:
        """Makes the logs hold these epochs only: a resumed run repeats any that came later."""
        storage.save_bytes(self.path / METRICS, b"".join(map(_line, records)))
        with (self.path / EVENTS).open("wb") as file:
            writer = RecordWriter(file)
            writer.write(Event(file_version="brain.Event:2").SerializeToString())
            for record in records:
                writer.write(_event(record))

    def log(self, record: Record) -> None:
        with (self.path / METRICS).open("ab") as file:
            file.write(_line(record))
        # Not SummaryWriter: it writes from a thread, where a full disk would hang the run.
        with (self.path / EVENTS).open("ab") as file:
            RecordWriter(file).write(_event(record))

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


def _line(record: Record) -> bytes:
    return json.dumps({"version": storage.VERSION, **record}).encode() + b"\n"


def _event(record: Mapping[str, Any]) -> bytes:
    values = [
        Summary.Value(tag=name, simple_value=value)
        for name, value in record.items()
        if isinstance(value, float) and name != "time"
    ]
    event = Event(wall_time=record["time"], step=record["step"], summary=Summary(value=values))
    return event.SerializeToString()
