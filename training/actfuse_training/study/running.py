"""Running a study's unfinished runs, in this process or in one worker for each GPU."""

import signal
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from actfuse_training.data import Dataset
from actfuse_training.devices import choose_device
from actfuse_training.interrupts import Interrupted, deferred_signals
from actfuse_training.monitor import Monitor
from actfuse_training.resolve import dataset_for
from actfuse_training.run import run_phase
from actfuse_training.run_folder import CHECKPOINT, Record, read_config, require_model
from actfuse_training.study.grid import Cell, Run, Study, resume_command
from actfuse_training.study.progress import StudyProgress
from actfuse_training.workers import Send, map_in_workers


class Job(NamedTuple):
    """Runs that one worker does in order: one from scratch, or DINO and what builds on it."""

    dino: Run | None
    runs: list[Run]  # those that have not ended, which may include `dino`


def pending_jobs(study: Study, path: Path, cells: Iterable[Cell]) -> list[Job]:
    jobs: dict[Path, Job] = {}
    for cell in cells:
        runs = study.runs(cell)
        results = [study.result(path, run) for run in runs]
        if results[-1] or (results[0] and results[0]["status"] == "diverged"):
            continue
        if results[0] and not (path / runs[-1].folder / CHECKPOINT).exists():
            require_model(path / runs[0].folder)  # fine-tuning will need DINO's weights
        job = jobs.setdefault(runs[0].folder, Job(runs[0] if cell.condition.dino else None, []))
        for run, result in zip(runs, results, strict=True):
            if result is None and run not in job.runs:
                job.runs.append(run)
    return list(jobs.values())


def worker_devices(device: str | None, workers: int | None) -> list[str]:
    """Each worker's device: by default one on every visible GPU, unless `device` names one."""
    chosen = choose_device(device)
    devices = [str(chosen)]
    if chosen.type == "cuda" and device in (None, "cuda"):
        devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [devices[index % len(devices)] for index in range(workers or len(devices))]


class _Relay(Monitor):
    """Sends a run's progress as messages: a method name of `StudyProgress`, and its arguments."""

    def __init__(self, run: Run, send: Send) -> None:
        self._run, self._send = run, send

    def note(self, text: str) -> None:
        self._send(("note", self._run, text))

    def announce(self, text: str) -> None:
        """The study prints it once for all its runs."""

    def begin(self, label: str, done: int, total: int) -> None:
        self._send(("begin", self._run, done))

    def advance(self, done: int, loss: float) -> None:
        self._send(("advance", self._run, done))


class _JobRunner:
    """Runs jobs on one device. In a worker it sets the thread count and loads the data itself."""

    def __init__(
        self, path: Path, execution: Record, *, dataset: Dataset | None = None, threads: int = 0
    ) -> None:
        self._path, self._execution = path, execution
        self._dataset, self._threads = dataset, threads

    def __call__(self, job: Job, send: Send) -> None:
        if self._threads:
            torch.set_num_threads(self._threads)
        # Both phases train on the labelled images.
        config = job.runs[0].config.replace(phase="finetune", overrides={})
        self._dataset = self._dataset or dataset_for(config)
        dino_diverged = False
        for run in job.runs:
            result = None if dino_diverged else self._run(run, job.dino, send)
            send(("finish", run, result))
            if result and run == job.dino:
                dino_diverged = result["status"] == "diverged"

    def _run(self, run: Run, dino: Run | None, send: Send) -> Record:
        folder, config = self._path / run.folder, run.config.replace(**self._execution)
        if dino and run != dino:
            # A run with a checkpoint keeps the path that it recorded, even if the study has moved.
            started = (folder / CHECKPOINT).exists()
            source = read_config(folder).pretrained if started else self._path / dino.folder
            config = config.replace(pretrained=str(source))
        send(("start", run))
        monitor = _Relay(run, send)
        return run_phase(config, folder, resume=True, dataset=self._dataset, monitor=monitor)


def _run_in_workers(
    jobs: list[Job], path: Path, execution: Record, devices: Sequence[str], show: Send
) -> None:
    threads = max(1, torch.get_num_threads() // len(devices))
    runners = [_JobRunner(path, execution | {"device": d}, threads=threads) for d in devices]
    with deferred_signals() as signals:
        # Spawned, because CUDA does not survive a fork. On SIGTERM a worker saves its checkpoint.
        list(
            map_in_workers(
                runners,
                jobs,
                start_method="spawn",
                on_message=show,
                should_stop=lambda: bool(signals),
            )
        )
        if signals:
            raise Interrupted("", signals[0])


def run_jobs(
    study: Study,
    path: Path,
    jobs: list[Job],
    dataset: Dataset,
    execution: Record,
    workers: int | None = None,
) -> None:
    """Returns when all have ended. An error or a signal stops them all, and keeps what is done."""
    devices = worker_devices(execution.get("device"), workers)[: len(jobs)]
    steps = {run: study.plan(run).steps for job in jobs for run in job.runs}
    try:
        with StudyProgress(steps, len(devices)) as progress:

            def show(message: tuple[Any, ...]) -> None:
                getattr(progress, message[0])(*message[1:])

            if len(devices) > 1:
                _run_in_workers(jobs, path, execution, devices, show)
            else:
                for job in jobs:
                    _JobRunner(path, execution, dataset=dataset)(job, show)
    except KeyboardInterrupt as stop:
        number = stop.signal_number if isinstance(stop, Interrupted) else signal.SIGINT
        raise Interrupted(f"Stopped. Continue with: {resume_command(path)}", number) from None
