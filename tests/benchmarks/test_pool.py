import os
import time
from functools import partial

import pytest
import toy_jobs
from harness import pool
from harness.pool import Ended, Job, Pool
from harness.results import Failure


@pytest.fixture
def events(tmp_path, own_environment):
    with (tmp_path / "log").open("a") as log:
        yield lambda jobs, size, seconds=60: Pool(jobs, size, log).events(
            time.monotonic() + seconds
        )


def reporting(name, **options):
    return Job(name, partial(toy_jobs.report, name), **options)


def of_type(found, kind):
    return [(job.name, event) for job, event in found if type(event) is kind]


def test_others_are_paused_while_one_is_alone(events, tmp_path):
    jobs = [Job(f.__name__, partial(f, tmp_path)) for f in (toy_jobs.tick, toy_jobs.watch_ticks)]
    found = list(events(jobs, 2))
    assert of_type(found, tuple) == [("watch_ticks", ("ticks while alone", 0))]
    assert len(of_type(found, Ended)) == 2


def test_a_fault_costs_one_job_and_its_process(events, monkeypatch):
    monkeypatch.setattr(pool, "TURN_LIMIT", 0.5)
    faulty = [
        Job("raises", toy_jobs.fail),
        Job("dies", toy_jobs.die_in_turn),
        Job("hangs", partial(toy_jobs.hang, in_turn=True)),
    ]
    found = list(events([reporting("a"), reporting("b"), *faulty, reporting("c")], 1))
    failures = {name: event.text for name, event in of_type(found, Failure)}
    assert list(failures) == ["raises", "dies", "hangs"]
    assert "a planted fault" in failures["raises"]
    pids = {name: pid for name, (_, pid) in of_type(found, tuple)}
    assert pids["a"] == pids["b"] != pids["c"]


def test_out_of_memory_is_tried_again_at_once_and_then_at_the_end(events):
    found = list(events([Job("big", toy_jobs.run_out_of_memory), reporting("small")], 1))
    assert [name for name, _ in of_type(found, tuple)] == ["big", "big", "small", "big"]
    assert [name for name, _ in of_type(found, Failure)] == ["big"]


def test_waiting_jobs_give_way_and_leaving_early_ends_every_worker(events):
    first = Job("first", toy_jobs.hang, shares="shape")
    jobs = [reporting("solo", solo=True), first, reporting("same", shares="shape"), reporting("x")]
    running, pids = events(jobs, 3), {}
    for job, event in running:
        if type(event) is tuple:
            pids[job.name] = event[1]
        if len(pids) == 2:
            break
    running.close()
    assert set(pids) == {"first", "x"}
    for pid in pids.values():
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_the_deadline_ends_the_run(events):
    assert not of_type(events([Job("endless", toy_jobs.hang)], 1, seconds=0.3), Ended)
