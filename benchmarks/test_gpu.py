"""Every case of the catalogue, one after another, in this process."""

import pytest
from harness import catalogue, tables
from harness.machine import Gpu, Rehearsal
from harness.model_cases import ProfileCase
from harness.op_cases import Ceilings
from harness.output import StampedResults
from harness.results import OURS, RESULTS, Failure, Profile

import actfuse


class Clock:
    """Hands pytest-benchmark a time that the GPU measured, in place of the host's."""

    seconds = 0.0

    def __call__(self):
        return self.seconds

    def advance(self, seconds):
        self.seconds += seconds


CLOCK = Clock()


def pytest_generate_tests(metafunc):
    stages = catalogue.stages(metafunc.config.getoption("shape_seed", 0))
    cases = {f"{stage}-{case.key}": case for stage in stages for case in stages[stage]}
    # The profiler slows a process for good, so it comes last.
    names = sorted(cases, key=lambda name: isinstance(cases[name], ProfileCase))
    metafunc.parametrize("case", [cases[name] for name in names], ids=names)


@pytest.fixture(scope="module")
def run(pytestconfig, tmp_path_factory, show):
    """Runs a case, records its rows, and returns all that it reported."""
    rehearsal, events, measured = pytestconfig.getoption("rehearse", False), [], set()

    def emit(event):
        events.append(event)
        if isinstance(event, list):
            results.record(event)
            measured.update(row.key for row in event)

    def run(case):
        events.clear()
        catalogue.run_case(case, machine)
        return events

    machine = (Rehearsal if rehearsal else Gpu)(emit)
    if actfuse.backend(machine.device) != ("triton-interpreter" if rehearsal else "triton"):
        pytest.exit(f"this needs TRITON_INTERPRET={int(rehearsal)}, or that variable unset", 2)
    folder = tmp_path_factory.mktemp("rehearsal") if rehearsal else RESULTS
    results = StampedResults(folder, machine.name)
    run(Ceilings())
    yield run
    show("times", tables.every_row(row for row in results.rows if row.key in measured))
    show(f"targets, from {results.path}", tables.targets(results.rows))
    show("measured on", tables.provenance(results.rows))


@pytest.mark.benchmark(timer=CLOCK)
def test_case(benchmark, case, run, show, pytestconfig):
    events = run(case)
    rows = [row for event in events if isinstance(event, list) for row in event]
    default = (case.key, "fwd_bwd", OURS)
    median = {(row.key, row.pass_, row.impl): row.median_us for row in rows}.get(default, 0)
    benchmark.disabled |= pytestconfig.getoption("rehearse", False) or not median
    benchmark.group = f"actfuse's median, forward + backward: {case.key.op}"
    benchmark.pedantic(CLOCK.advance, (median / 1e6,))
    for event in events:
        if isinstance(event, Profile):
            show("profile", event.text)
    failures = [event.text for event in events if isinstance(event, Failure)]
    assert not failures, "\n".join(failures)
