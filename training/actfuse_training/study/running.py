"""Running what a study still lacks, in this process or in one worker for each GPU."""

import contextlib
import multiprocessing
import signal
import traceback
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from actfuse_training.data import Dataset
from actfuse_training.distributed import choose_device
from actfuse_training.interrupts import Interrupted, deferred_signals
from actfuse_training.monitor import Monitor
from actfuse_training.run import dataset_for, run_phase
from actfuse_training.run_folder import CHECKPOINT, Record, read_config
from actfuse_training.study.grid import Cell, Run, Study, resume_command
from actfuse_training.study.progress import StudyProgress

Tell = Callable[..., None]  # takes the name of a method of StudyProgress, and its arguments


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
    def __init__(self, run: Run, tell: Tell) -> None:
        self._run, self._tell = run, tell

    def note(self, text: str) -> None:
        self._tell("note", self._run, text)

    def begin(self, label: str, done: int, total: int) -> None:
        self._tell("begin", self._run, done)

    def advance(self, done: int, loss: float) -> None:
        self._tell("advance", self._run, done)


def _do(job: Job, path: Path, execution: Record, dataset: Dataset, tell: Tell) -> None:
    diverged = False
    for run in job.runs:
        if diverged:
            tell("finish", run, None)
            continue
        folder, config = path / run.folder, run.config.replace(**execution)
        if job.dino and run != job.dino:
            # A run under way has its weights already, and knows DINO by where the study then lay.
            under_way = (folder / CHECKPOINT).exists()
            source = read_config(folder).pretrained if under_way else path / job.dino.folder
            config = config.replace(pretrained=str(source))
        tell("start", run)
        monitor = _Relay(run, tell)
        result = run_phase(config, folder, resume=True, dataset=dataset, monitor=monitor)
        tell("finish", run, result)
        diverged = run == job.dino and result["status"] == "diverged"


def _work(parent: Connection, path: Path, execution: Record, threads: int) -> None:
    """A worker's life: it asks for a job with "ready", and ends when the answer is None."""
    torch.set_num_threads(threads)
    dataset = None
    # A signal has saved the run under way. A closed pipe means that the parent was killed.
    with contextlib.suppress(KeyboardInterrupt, EOFError, ConnectionError):
        try:
            parent.send(("ready",))
            while job := parent.recv():
                dataset = dataset or dataset_for(job.runs[0].config)
                _do(job, path, execution, dataset, lambda *message: parent.send(message))
                parent.send(("ready",))
        except Exception as error:
            error.add_note(f"In the worker on {execution['device']}:\n{traceback.format_exc()}")
            parent.send(("failed", error))


def _spread(
    jobs: list[Job], path: Path, execution: Record, devices: Sequence[str], tell: Tell
) -> None:
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    threads = max(1, torch.get_num_threads() // len(devices))
    queue, workers = iter(jobs), {}
    with deferred_signals() as signals:
        try:
            for device in devices:
                ours, theirs = context.Pipe()
                arguments = theirs, path, execution | {"device": device}, threads
                workers[ours] = process = context.Process(target=_work, args=arguments)
                process.start()
                theirs.close()
            busy = list(workers)
            while busy and not signals:
                for pipe in cast("list[Connection]", wait(busy, timeout=0.5)):
                    try:
                        kind, *details = pipe.recv()
                    except (EOFError, ConnectionError):
                        if signals:
                            break
                        raise OSError("a worker has died, perhaps for lack of memory") from None
                    if kind == "failed":
                        raise details[0]
                    if kind != "ready":
                        tell(kind, *details)
                        continue
                    job = next(queue, None)
                    pipe.send(job)
                    if job is None:
                        busy.remove(pipe)
        finally:
            for process in workers.values():
                if process.is_alive():
                    process.terminate()  # a run under way saves its checkpoint first
            for process in workers.values():
                if process.pid is not None:
                    process.join()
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

            def tell(method: str, *arguments: Any) -> None:
                getattr(progress, method)(*arguments)

            if len(devices) > 1:
                _spread(jobs, path, execution, devices, tell)
            else:
                for job in jobs:
                    _do(job, path, execution, dataset, tell)
    except KeyboardInterrupt as stop:
        number = stop.signal_number if isinstance(stop, Interrupted) else signal.SIGINT
        raise Interrupted(f"Stopped. Continue with: {resume_command(path)}", number) from None
