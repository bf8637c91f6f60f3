"""Runs jobs in worker processes on all cores, and pauses all the others while one is timing.

Compiling takes nearly all of a benchmark's time and may share the machine. Timing may not: another
process's kernels, and even its load on the cores, would be counted.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, Pipe, wait
from typing import IO, NamedTuple

from harness.results import Failure, tells_of_no_memory

TURN_LIMIT = 120.0  # seconds for which one job may hold all the others up
_ASK, _RELEASE = "ask", "release"


class Link:
    """A job's end of the connection."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._has_turn = connection, False
        self.spoiled = False  # once set, the process ends with the job

    def emit(self, event: object) -> None:
        """Any picklable report. A `Job` is put at the head of the queue."""
        self.spoiled |= isinstance(event, Failure)  # most CUDA errors last as long as the process
        self._connection.send(event)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        if self._has_turn:
            yield
            return
        self._connection.send(_ASK)
        self._connection.recv()
        self._has_turn = True
        try:
            yield
        finally:
            self._has_turn = False
            self._connection.send(_RELEASE)


@dataclass(frozen=True)
class Job:
    name: str
    work: Callable[[Link], None]
    shares: str | None = None  # jobs with the same value wait for the first, to reuse its caches
    solo: bool = False  # runs when nothing else is left, with nothing beside it
    retried: bool = False


class Ended(NamedTuple):
    seconds: float
    again: bool = False  # it ran out of memory, and is queued: at once, and the second time solo


class _Done(NamedTuple):
    spoiled: bool
    out_of_memory: str = ""


def serve(descriptor: int) -> None:
    """A worker's whole life."""
    connection = Connection(descriptor)
    while True:
        job, link, out_of_memory = connection.recv(), Link(connection), ""
        try:
            job.work(link)
        except Exception:
            text = traceback.format_exc()
            if tells_of_no_memory(text):
                out_of_memory, link.spoiled = text, True
            else:
                link.emit(Failure(text))
        connection.send(_Done(link.spoiled, out_of_memory))


class _Worker:
    """Has a process group of its own, so that a signal also reaches its compilers."""

    def __init__(self, log: IO) -> None:
        self.connection, theirs = Pipe()
        program = f"from harness.pool import serve; serve({theirs.fileno()})"
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", program],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[theirs.fileno()],
            process_group=0,
        )
        theirs.close()
        self.job: Job | None = None
        self.started = 0.0

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self.process.wait()
        self.connection.close()


class Pool:
    def __init__(self, jobs: list[Job], size: int, log: IO) -> None:
        self.queue, self.size, self.log = list(jobs), size, log
        self._workers: list[_Worker] = []
        self._warm: set[str | None] = {None}
        self._holder: _Worker | None = None
        self._held_since = 0.0

    def events(self, deadline: float) -> Generator[tuple[Job, object], None, None]:
        """What the jobs emit, and an `Ended` for each, until `time.monotonic()` is `deadline`."""
        try:
            while time.monotonic() < deadline:
                if self._holder is None:
                    self._start_jobs()
                elif time.monotonic() - self._held_since > TURN_LIMIT:
                    yield from self._lose(self._holder, f"it timed for over {TURN_LIMIT:.0f} s")
                    continue
                # A paused worker may be halfway through a message.
                heard = [self._holder] if self._holder else self._busy()
                if not heard:
                    return
                ready = wait([worker.connection for worker in heard], timeout=0.2)
                if ready:
                    yield from self._receive(next(w for w in heard if w.connection in ready))
        finally:
            for worker in self._workers:
                worker.signal(signal.SIGKILL)  # all at once: a process with a GPU is slow to go
            for worker in self._workers:
                worker.kill()

    def _busy(self) -> list[_Worker]:
        return [worker for worker in self._workers if worker.job is not None]

    def _next_job(self) -> Job | None:
        running = [worker.job for worker in self._workers if worker.job is not None]
        if len(running) >= self.size or any(job.solo for job in running):
            return None
        warming = {job.shares for job in running} - self._warm
        ready = (job for job in self.queue if not job.solo and job.shares not in warming)
        return next(ready, None if running else next(iter(self.queue), None))

    def _start_jobs(self) -> None:
        while job := self._next_job():
            self.queue.remove(job)
            worker = next((worker for worker in self._workers if worker.job is None), None)
            if worker is None:
                self._workers.append(worker := _Worker(self.log))
            worker.job, worker.started = job, time.monotonic()
            with contextlib.suppress(OSError):  # a dead worker shows when it is next heard
                worker.connection.send(job)

    def _give_turn(self, holder: _Worker | None) -> None:
        self._holder, self._held_since = holder, time.monotonic()
        for worker in self._workers:
            if worker is not holder:
                worker.signal(signal.SIGCONT if holder is None else signal.SIGSTOP)

    def _receive(self, worker: _Worker) -> Iterator[tuple[Job, object]]:
        assert worker.job is not None
        try:
            message = worker.connection.recv()
            if message == _ASK:
                self._give_turn(worker)
                worker.connection.send(None)
                return
        except (EOFError, OSError):
            yield from self._lose(worker, "its process died")
            return
        if message == _RELEASE:
            self._give_turn(None)
        elif isinstance(message, Job):
            self.queue.insert(0, message)
            yield worker.job, message
        elif isinstance(message, _Done):
            yield from self._end(worker, message)
        else:
            yield worker.job, message

    def _lose(self, worker: _Worker, why: str) -> Iterator[tuple[Job, object]]:
        assert worker.job is not None
        yield worker.job, Failure(why)
        yield from self._end(worker, _Done(spoiled=True))

    def _end(self, worker: _Worker, done: _Done) -> Iterator[tuple[Job, object]]:
        job, worker.job = worker.job, None
        assert job is not None
        self._warm.add(job.shares)
        if done.spoiled:
            self._workers.remove(worker)
            worker.kill()
        if worker is self._holder:
            self._give_turn(None)
        again = bool(done.out_of_memory) and not job.solo
        if again:
            self.queue.insert(0, replace(job, solo=job.retried, retried=True))
        elif done.out_of_memory:
            yield job, Failure(done.out_of_memory)
        yield job, Ended(time.monotonic() - worker.started, again)
