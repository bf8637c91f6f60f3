"""A run's files. One process writes them, and nothing is overwritten unless the user asks."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from actfuse.files import remove_partial_writes
from actfuse_models import storage
from actfuse_models.weights import MODEL_FILE
from actfuse_training.config import (
    ADDED_SETTINGS,
    DATA_ACCESS,
    EXECUTION,
    RunConfig,
    flattened,
    option,
)
from actfuse_training.locks import locked

CONFIG = "config.json"
METRICS = "metrics.jsonl"
EVENTS = "events.out.tfevents.actfuse"
CHECKPOINT = "checkpoint.safetensors"
RESULT = "result.json"
# In the order of removal, so that an interrupted removal leaves a valid earlier state.
_FILES = (RESULT, MODEL_FILE, CHECKPOINT, EVENTS, METRICS, CONFIG)

FINGERPRINT = "data_fingerprint"  # beside the settings in config.json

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


def is_actfuse_run(path: Path) -> bool:
    """Other programs use the same file names, but config.json is written first and removed last."""
    try:
        return FINGERPRINT in json.loads((path / CONFIG).read_bytes())
    except (OSError, ValueError, TypeError):
        return False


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
    saved = ADDED_SETTINGS | storage.load_json(path / CONFIG)
    names = [field.name for field in dataclasses.fields(RunConfig)]
    if missing := [name for name in names if name not in saved]:
        raise ValueError(f"{path / CONFIG} is not a run's settings: it lacks {missing[0]!r}")
    return RunConfig(**{name: saved[name] for name in names})


def _lost_file(path: Path, problem: str) -> ValueError:
    """For a file that a finished run should have."""
    if (path.parent / CHECKPOINT).exists():
        remedy = f"delete {RESULT} beside it and resume, which writes it again from the checkpoint"
    else:
        remedy = "restore it, or delete that folder and run it again"
    return ValueError(f"{path} {problem}: {remedy}")


def read_metrics(path: Path, *, epochs: int = 0) -> list[Record]:
    """One record for each finished epoch, of which there must be at least `epochs`."""
    try:
        lines = (path / METRICS).read_bytes().split(b"\n")[:-1]  # a crash can cut the last short
        records = [json.loads(line) for line in lines]
        if [record["epoch"] for record in records] != list(range(1, len(records) + 1)):
            raise ValueError
    except FileNotFoundError:
        raise _lost_file(path / METRICS, "is missing") from None
    except (ValueError, KeyError, TypeError):
        raise _lost_file(path / METRICS, "is damaged") from None
    if len(records) < epochs:
        raise _lost_file(path / METRICS, f"has {len(records)} of the run's {epochs} epochs")
    return records


def read_result(path: Path) -> Record | None:
    """None if the run has not ended. `folder` is where it is now: it may have been moved."""
    if not (path / RESULT).exists():
        return None
    return storage.load_json(path / RESULT) | {"folder": str(path)}


def require_model(path: Path) -> None:
    """Of a completed run."""
    if not (path / MODEL_FILE).is_file():
        raise _lost_file(path / MODEL_FILE, "is missing, though the run has finished")


@contextlib.contextmanager
def locked_folder(path: Path) -> Iterator[None]:
    """Creates the folder of a run or study if necessary, and keeps other processes out of it."""

    def refuse() -> None:
        raise ValueError(f"another process is using {path}")

    if path.is_file():
        raise ValueError(f"--out {path} is a file, not a folder")
    with locked(path / ".lock", refuse):
        yield


class RunFolder:
    """Writes a run's settings and logs. The caller holds `locked_folder(path)`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def continues(self, settings: Record, *, resume: bool, overwrite: bool) -> bool:
        """Whether a run in the folder is to be continued. Raises if it is in the way."""
        if not holds_run(self.path):
            return False
        if not is_actfuse_run(self.path):
            found = next(name for name in reversed(_FILES) if (self.path / name).exists())
            raise ValueError(
                f"{self.path / found} is not part of an actfuse run: choose another --out"
            )
        if overwrite:
            return False
        if not resume:
            raise occupied(self.path)
        self._require_same(settings)
        return True

    def _require_same(self, settings: Record) -> None:
        saved, names = ADDED_SETTINGS | self.settings(), dataclasses.fields(RunConfig)
        may_differ = [*EXECUTION, *DATA_ACCESS]
        trained = any((self.path / name).exists() for name in (CHECKPOINT, RESULT))
        if not trained and saved.get("pretrained") and settings["pretrained"]:
            may_differ.append("pretrained")  # they are still to be loaded, and may have moved
        old, new = (flattened({f.name: s.get(f.name) for f in names}) for s in (saved, settings))
        changes = [
            f"{option(name)} was {old.get(name)!r}, now {new.get(name)!r}"
            for name in old | new
            if name not in may_differ and old.get(name) != new.get(name)
        ]
        if saved.get(FINGERPRINT) != settings[FINGERPRINT]:
            changes.append(f"the data has changed (--data was {saved.get('data')!r})")
        if changes:
            raise ValueError(f"cannot resume {self.path}: {'; '.join(changes)}")

    def settings(self) -> Record:
        return storage.load_json(self.path / CONFIG)

    def start(self, settings: Record, *, continuing: bool) -> None:
        """Saves the settings. Unless `continuing`, it first removes the run that is there."""
        settings = self.settings() | settings if continuing else settings
        for name in _FILES:
            remove_partial_writes(self.path / name)
            if not continuing:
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
