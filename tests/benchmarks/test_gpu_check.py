import contextlib
from types import SimpleNamespace

import gpu_check
import pytest
import torch
from harness import jobs
from harness.pool import Job
from harness.results import REHEARSAL, Failure, Note, read_rows
from harness.tables import REHEARSAL_BANNER

from actfuse.dispatch import search


def test_a_rehearsal_from_the_command_line_to_the_files(tmp_path, own_environment, capsys):
    case = "bias_act-prelu-bf16-131072x1024"
    arguments = ["--rehearse", "--workers", "1", "--out", str(tmp_path), "--only", case]
    assert gpu_check.main(arguments) == 0
    printed = capsys.readouterr().out
    assert printed.endswith(REHEARSAL_BANNER + "\n")
    assert "| rehearsed" in printed and "| met" not in printed and "| missed" not in printed
    assert all(path.name.startswith(REHEARSAL) for path in tmp_path.iterdir())
    rows = read_rows(tmp_path / f"{REHEARSAL}.csv")
    assert {(row.gpu, row.median_us) for row in rows} == {(REHEARSAL, 1)}
    timed = [row for row in rows if str(row.key) == case]
    assert {row.impl for row in timed} == {"actfuse", "eager", "compile", "max-autotune"}
    assert all(row.floor_us for row in timed)

    # With no time at all, only the ceilings are left to do, and the rows stay.
    assert gpu_check.main([*arguments, "--resume", "--minutes", "1e-9"]) == 0
    assert "1 jobs are left" in capsys.readouterr().out
    assert read_rows(tmp_path / f"{REHEARSAL}.csv") == rows


def test_it_refuses_to_run_without_a_gpu(own_environment, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        gpu_check.main([])
    assert "there is no CUDA GPU" in capsys.readouterr().err


def test_the_stages_on_offer_are_the_catalogues():
    assert tuple(jobs.staged_jobs(0, 1, frozenset(), rehearsal=True)) == gpu_check.STAGES


def test_actfuses_own_search_is_timed_alone(monkeypatch):
    events = []

    @contextlib.contextmanager
    def alone():
        events.append("alone")
        yield

    monkeypatch.setattr(search, "_time", lambda work: events.append("timed") or 0.002)
    works = {search.SIMPLE: lambda: [torch.ones(2)]}
    case = SimpleNamespace(run=lambda machine: search.time_steps(works))
    jobs._run(case, True, SimpleNamespace(emit=events.append, alone=alone))
    assert events == ["timed", "alone", "timed", Note("search: simple 2.0 us")]


def test_inductor_tunes_the_peers_alone():
    from torch._inductor.runtime.benchmarking import benchmarker

    turns, timed_in_turn = [], []

    @contextlib.contextmanager
    def alone():
        turns.append(True)
        yield
        turns.pop()

    def tune(machine):
        benchmarker.benchmark(lambda _: timed_in_turn.append(bool(turns)), (torch.ones(1),), {})

    jobs._run(SimpleNamespace(run=tune), True, SimpleNamespace(emit=print, alone=alone))
    assert set(timed_in_turn) == {True}


def test_shards_share_out_the_tests_and_go_on_after_a_broken_gpu(tmp_path, monkeypatch):
    (tmp_path / "test_toy.py").write_text(
        "import pytest\n@pytest.mark.parametrize('n', range(10))\ndef test_toy(n): assert n != 1\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(jobs, "_gpu_is_broken", lambda: True)
    arguments = ("--import-mode=importlib", "--capture=no", str(tmp_path))
    events = [jobs.Shard(index, 2, arguments=arguments).job for index in range(2)]
    for event in events:  # it grows as the jobs report
        if isinstance(event, Job):
            event.work(SimpleNamespace(emit=events.append))
    outcomes = sorted((e.test[-2], e.outcome) for e in events if isinstance(e, jobs.Tested))
    assert outcomes == [(str(n), "failed" if n == 1 else "passed") for n in range(10)]
    assert [e.name for e in events if isinstance(e, Job)][2:] == ["tests-1of2-from2"]
    assert ["assert 1 != 1" in e.text for e in events if isinstance(e, Failure)] == [True]

    passed = frozenset(e.test for e in events if isinstance(e, jobs.Tested) and e[1] == "passed")
    resumed = []
    jobs.Shard(0, 1, passed, arguments=arguments).run(SimpleNamespace(emit=resumed.append))
    assert [e.test[-2] for e in resumed if isinstance(e, jobs.Tested)] == ["1"]
