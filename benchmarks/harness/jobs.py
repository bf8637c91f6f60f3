"""The stages of `gpu_check.py` as jobs for the pool."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import pytest
import torch

from actfuse._private import inductor_timers
from actfuse.dispatch import search
from harness import catalogue
from harness.catalogue import Case
from harness.machine import Gpu, Rehearsal
from harness.model_cases import ProfileCase, StartCase
from harness.op_cases import OPERANDS, Ceilings
from harness.pool import Job, Link
from harness.results import Failure, Note

ROOT = Path(__file__).resolve().parents[2]
TESTS = "tests"


class Tested(NamedTuple):
    test: str
    outcome: str  # passed, failed or skipped


def _search_alone(time_steps: Callable[..., dict], link: Link, *arguments: Any) -> dict:
    time_steps(*arguments)  # a kernel's first launch may run a C compiler, which need not wait
    with link.alone():
        times = time_steps(*arguments)
    link.emit(Note("search: " + ", ".join(f"{s} {1e3 * ms:.1f} us" for s, ms in times.items())))
    return times


@contextlib.contextmanager
def _tuning_alone(link: Link) -> Iterator[None]:
    """Neither actfuse's search nor Inductor's may time the other workers' kernels."""
    inductor, methods = inductor_timers()
    with contextlib.ExitStack() as patches:
        ours = partial(_search_alone, search.time_steps, link)
        patches.enter_context(mock.patch.object(search, "time_steps", ours))
        for name in methods:
            theirs = link.alone()(getattr(inductor, name))
            patches.enter_context(mock.patch.object(inductor, name, theirs))
        yield


def _run(case: Case, rehearsal: bool, link: Link) -> None:
    link.spoiled = isinstance(case, ProfileCase)  # the profiler slows a process for good
    with _tuning_alone(link):
        catalogue.run_case(case, (Rehearsal if rehearsal else Gpu)(link.emit, link.alone))


def _gpu_is_broken() -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


class Shard(NamedTuple):
    """One share of `pytest -m cuda`, from its test number `start` on."""

    number: int
    shards: int
    passed: frozenset[str] = frozenset()  # in an earlier run
    start: int = 0
    arguments: tuple[str, ...] = ("-m", "cuda", str(ROOT / "tests"))

    @property
    def job(self) -> Job:
        return Job(f"{TESTS}-{self.number + 1}of{self.shards}-from{self.start}", self.run)

    def run(self, link: Link) -> None:
        link.spoiled = True
        os.chdir(ROOT)
        options = ["-q", "--tb=short", "-pno:cacheprovider", "--continue-on-collection-errors"]
        status = pytest.main([*options, *self.arguments], plugins=[_ShardPlugin(self, link)])
        if status in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR):
            raise RuntimeError(f"pytest could not run the tests: {status!r}")


class _ShardPlugin:
    def __init__(self, shard: Shard, link: Link) -> None:
        self.shard, self.link, self.seen = shard, link, 0

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        # Neighbours often compile the same kernels, so a shard takes a few in a row.
        number, shards, passed, start, _ = self.shard
        mine = [item for n, item in enumerate(items) if n // 4 % shards == number]
        items[:] = [item for item in mine if item.nodeid not in passed][start:]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed and self.shard.number == self.shard.start == 0:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.when == "call" or not report.passed:
            self.link.emit(Tested(report.nodeid, report.outcome))
        if report.failed:
            self.link.emit(Failure(f"{report.nodeid}\n{report.longreprtext[-4000:]}"))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Any:
        failed_before = item.session.testsfailed
        result = yield
        self.seen += 1
        if item.session.testsfailed > failed_before and _gpu_is_broken():
            self.link.emit(self.shard._replace(start=self.shard.start + self.seen).job)
            item.session.shouldstop = "the remaining tests need a new process"
        else:
            torch.cuda.empty_cache()  # the other workers share the GPU's memory
        return result


def _job(case: Case, rehearsal: bool) -> Job:
    # Inductor tunes the same matmuls for every op and activation on one shape.
    op, _, dtype, shape = case.key
    shares = f"{shape} {dtype}" if op in OPERANDS and op != "bias_act" else None
    return Job(str(case.key), partial(_run, case, rehearsal), shares, isinstance(case, StartCase))


def ceilings_job(rehearsal: bool) -> Job:
    return _job(Ceilings(), rehearsal)


def staged_jobs(
    seed: int, shards: int, passed: frozenset[str], rehearsal: bool
) -> dict[str, list[Job]]:
    jobs = {TESTS: [Shard(number, shards, passed).job for number in range(shards)]}
    for stage, cases in catalogue.stages(seed).items():
        jobs[stage] = [_job(case, rehearsal) for case in cases]
    return jobs
