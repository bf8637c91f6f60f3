"""Jobs for test_pool.py, in a module that a worker can import."""

import os
import time


def report(value, link):
    link.emit((value, os.getpid()))


def fail(link):
    raise ValueError("a planted fault")


def die_in_turn(link):
    with link.alone():
        os._exit(1)


def hang(link, in_turn=False):
    link.emit(("hanging", os.getpid()))
    if in_turn:
        with link.alone():
            time.sleep(600)
    time.sleep(600)


def run_out_of_memory(link):
    link.emit(("trying", os.getpid()))
    raise RuntimeError("CUDA out of memory")


def tick(folder, link):
    with open(folder / "ticks", "ab", buffering=0) as file:
        while not (folder / "stop").exists():
            file.write(b".")
            time.sleep(0.002)


def watch_ticks(folder, link):
    ticks = folder / "ticks"
    while not ticks.exists():
        time.sleep(0.01)
    with link.alone(), link.alone():
        time.sleep(0.1)
        before = ticks.stat().st_size
        time.sleep(0.2)
        link.emit(("ticks while alone", ticks.stat().st_size - before))
    while ticks.stat().st_size == before:  # ends only if the other worker goes on
        time.sleep(0.01)
    (folder / "stop").touch()
