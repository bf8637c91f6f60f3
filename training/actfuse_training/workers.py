"""A pool of worker processes, for decoding images and for the runs of a study.

Unlike the standard library's pools, it gives each worker its own function (and so its own GPU),
passes on messages while a task runs, and leaves no worker behind when the parent is killed.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Generator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, Literal, TypeVar, cast

Task = TypeVar("Task")
Result = TypeVar("Result")
Send = Callable[[Any], None]

_POLL_SECONDS = 0.5


class WorkerDied(OSError):
    def __init__(self) -> None:
        super().__init__("a worker process died, perhaps for lack of memory")


def map_in_workers(
    functions: Sequence[Callable[[Task, Send], Result]],
    tasks: Sequence[Task],
    *,
    start_method: Literal["fork", "spawn"],
    on_message: Send = lambda message: None,
    should_stop: Callable[[], bool] = lambda: False,
    max_ahead: int | None = None,
) -> Generator[Result, None, None]:
    """Starts a process for each function, and yields the result of each task, in order.

    A function takes a task and `send`, whose argument reaches `on_message` in this process. An
    exception in a worker is raised here. `max_ahead` limits the results that wait in memory.
    However the iteration ends, the workers get SIGTERM and are waited for.
    """
    context: Any = multiprocessing.get_context(start_method)
    processes = []
    idle: list[Connection] = []
    busy: dict[Connection, int] = {}  # the index of each one's task
    results: dict[int, Result] = {}
    started = yielded = 0
    try:
        for function in functions:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(function, theirs))
            process.start()
            theirs.close()
            processes.append(process)
            idle.append(ours)
        while yielded < len(tasks) and not should_stop():
            limit = min(len(tasks), yielded + (max_ahead or len(tasks)))
            try:
                while idle and started < limit:
                    pipe = idle.pop(0)
                    pipe.send(tasks[started])
                    busy[pipe] = started
                    started += 1
                ready = wait(list(busy), timeout=0 if yielded in results else _POLL_SECONDS)
                replies = {pipe: pipe.recv() for pipe in cast("list[Connection]", ready)}
            except (EOFError, ConnectionError):
                if should_stop():  # the same signal reached the workers
                    return
                raise WorkerDied from None
            for pipe, (kind, content) in replies.items():
                if kind == "error":
                    raise content
                if kind == "message":
                    on_message(content)
                else:
                    results[busy.pop(pipe)] = content
                    idle.append(pipe)
            if not replies and yielded in results:  # only once no worker is left waiting
                yield results.pop(yielded)
                yielded += 1
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.join()


def _serve(function: Callable[[Any, Send], Any], parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()

    def send(message: Any) -> None:
        parent.send(("message", message))

    # A task that handles signals itself ends with KeyboardInterrupt.
    with contextlib.suppress(KeyboardInterrupt, EOFError, ConnectionError):
        while True:
            task = parent.recv()
            try:
                parent.send(("result", function(task, send)))
            except Exception as error:
                error.add_note(f"In a worker process:\n{traceback.format_exc()}")
                parent.send(("error", error))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
