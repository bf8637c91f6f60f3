"""Runs the jobs of `gpu_check.py`, and keeps its files up to date as their reports come in."""

import json
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import IO

from actfuse.dispatch.tables import table_path
from harness import tables
from harness.jobs import TESTS, Tested
from harness.machine import Gpu
from harness.output import StampedResults, merge_tuning_tables
from harness.pool import Ended, Job, Pool
from harness.results import Failure, Note, Profile, write_text

PROGRESS_VERSION = 1
_FAILURES_SHOWN = 12


class Check:
    """Every file's name starts with the GPU's, or with the mark of a rehearsal."""

    def __init__(self, out: Path, machine: Gpu, commit: str | None, *, resume: bool) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self.out, self.machine = out, machine
        self.results = StampedResults(out, machine.name, commit)
        self.passed: list[str] = []  # jobs that ended without a failure
        self.tests: dict[str, str] = {}
        self.failures: list[tuple[str, str]] = []
        self.unfinished: list[str] = []
        if resume and self.file("-progress.json").exists():
            progress = json.loads(self.file("-progress.json").read_bytes())
            if progress["version"] != PROGRESS_VERSION:
                raise ValueError(f"cannot resume from progress of version {progress['version']}")
            self.passed, self.tests = progress["passed"], progress["tests"]

    @property
    def passed_tests(self) -> frozenset[str]:
        return frozenset(test for test, outcome in self.tests.items() if outcome == "passed")

    def file(self, ending: str) -> Path:
        return self.out / f"{self.machine.name}{ending}"

    def run(self, jobs: list[Job], workers: int, deadline: float) -> None:
        self.unfinished = [job.name for job in jobs]
        with self.file(".log").open("a", buffering=1) as log:
            try:
                with closing(Pool(jobs, workers, log).events(deadline)) as events:
                    for job, event in events:
                        self._take(job.name, event, log, deadline)
            finally:
                self._save()

    def _take(self, name: str, event: object, log: IO, deadline: float) -> None:
        match event:
            case list():
                self.results.record(event)
            case Tested(test, outcome):
                self.tests[test] = outcome
            case Job():
                self.unfinished.append(event.name)
            case Note(text):
                print(f"{name}: {text}", file=log)
            case Profile(text):
                with self.file("-profile.txt").open("a") as file:
                    print(text, end="\n\n", file=file)
            case Failure(text):
                print(f"FAILED {name}: {text}", file=log)
                self.failures.append((name, text))
                print(f"FAILED {_brief(name, text)}", flush=True)
            case Ended(again=True):
                print(f"{name} ran out of memory, and will be tried again", file=log)
            case Ended(seconds):
                self.unfinished.remove(name)
                if all(name != failed for failed, _ in self.failures):
                    self.passed.append(name)
                left = deadline - time.monotonic()
                for stream in (log, None):
                    print(
                        f"ended {name}: {seconds:.0f} s, {left:.0f} s left", file=stream, flush=True
                    )
                self._save()

    def _save(self) -> None:
        progress = {"version": PROGRESS_VERSION, "passed": self.passed, "tests": self.tests}
        write_text(self.file("-progress.json"), json.dumps(progress, indent=0))
        everything = tables.every_row(self.results.rows)
        write_text(self.file("-summary.txt"), f"{self.summary()}\n\n{everything}\n")
        if not self.machine.rehearsal:
            found = table_path(self.machine.device)
            merge_tuning_tables([self.file(".json"), found], self.file(".json"))

    def summary(self) -> str:
        outcomes = Counter(self.tests.values())
        tests = ", ".join(f"{count} {outcome}" for outcome, count in sorted(outcomes.items()))
        cut_short = any(name.startswith(f"{TESTS}-") for name in self.unfinished)
        lines = [f"FAILED {_brief(*failure)}" for failure in self.failures[:_FAILURES_SHOWN]]
        lines += [
            f"CUDA tests: {tests or 'none ran'}{', and more are left' * cut_short}.",
            f"{len(self.failures)} failures, in full in {self.file('.log')}.",
            f"{len(self.unfinished)} jobs are left for --resume.",
            tables.provenance(self.results.rows),
            tables.targets(self.results.rows),
        ]
        if self.machine.rehearsal:
            lines.append(tables.REHEARSAL_BANNER)
        return "\n".join(lines)


def _brief(name: str, text: str) -> str:
    first, *_, last = text.strip().splitlines() * 2
    first = first.removesuffix("Traceback (most recent call last):")
    return f"{name}: {first[:120]} {last[:160] if last != first else ''}".strip()
