"""From rows to the CSV, the verdicts and the docs. The times here are made up."""

import json
from dataclasses import replace

import pytest
import report
from harness import tables
from harness.catalogue import STUDY
from harness.results import COPY, MATMUL, REHEARSAL, Key, Results, read_rows, timed_row
from harness.targets import standings

MLP = "mlp, study shapes: over the best peer"


def study_rows(ours, gpu="made-up"):
    """The best peer takes 100 us on every shape."""
    rows = []
    for shape, time in zip(STUDY, ours, strict=False):
        key = Key("mlp", "gelu", "bf16", str(shape))
        times = {"actfuse": time, "actfuse:whole": 1, "eager": 150, "compile": 120}
        for impl, us in (times | {"max-autotune": 100}).items():
            rows.append(timed_row(key, "fwd_bwd", impl, [float(us)], gpu=gpu))
    return rows


def standing(rows, name=MLP):
    return next(found for found in standings(rows) if found.target.name == name)


def test_rows_survive_the_file_and_replace_only_their_own_case(tmp_path):
    path = tmp_path / "gpu.csv"
    Results(path).add(study_rows([40, 50]))
    newer = replace(study_rows([30])[0], plan='a "plan", quoted', bytes=7, error=0.25)
    Results(path).add([newer])
    assert read_rows(path) == [newer, *study_rows([40, 50])[5:]]
    required = "op act dtype shape pass impl median_us gpu torch triton commit"
    assert set(required.split()) <= set(path.read_text().splitlines()[0].split(","))


def test_a_spreadsheets_copy_reads_the_same_and_a_newer_format_is_refused(tmp_path):
    path = tmp_path / "gpu.csv"
    Results(path).add(study_rows([40]))
    text = path.read_text()
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_rows(path) == study_rows([40])
    path.write_text(text.replace(",1\n", ",2\n"))
    with pytest.raises(ValueError, match="line 2: its format is 2"):
        Results(path)


def test_the_floor_is_the_slower_of_bytes_and_matmuls(tmp_path):
    results = Results(tmp_path / "gpu.csv")

    def row(op, **amounts):
        return timed_row(Key(op, "", "", ""), "fwd", "x", [10.0], **amounts)

    results.add([row(COPY, bytes=1000), row(MATMUL, flops=5000)])
    results.add([row("a", bytes=300, flops=500), row("b", bytes=300, flops=2000)])
    assert [row.floor_us for row in results.rows[:2]] == [3, 4]


@pytest.mark.parametrize(
    ("ours", "verdict", "figure"),
    [
        ([25, 25, 25, 80, 80, 80], "met", 5**0.5),
        ([80] * 6, "missed", 1.25),
        ([25] * 5, "incomplete", 4),
        ([], "not measured", None),
    ],
)
def test_verdicts(ours, verdict, figure):
    found = standing(study_rows(ours))
    assert (found.verdict, found.figure) == (verdict, pytest.approx(figure))


def test_a_case_without_one_of_its_peers_does_not_count():
    rows = study_rows([25] * 6)
    assert standing(rows[:-1])[1:3] == ("incomplete", 5)


def test_one_loss_misses_the_target_for_every_shape_and_the_worst_gap_leads():
    rows = study_rows([50] * 5 + [400])
    first = standings(rows)[0]
    assert first.target.name.startswith("every op")
    assert (first.verdict, first.gap, first.worst.shape) == ("missed", 4, str(STUDY[5]))
    assert "0.25x (loss)" in tables.comparisons(rows)


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "docs").mkdir()
    for page in ("README.md", "docs/benchmarks.md"):
        (tmp_path / page).write_text("before\n<!-- results -->\nold\n<!-- /results -->\nafter\n")
    return tmp_path


def test_a_run_reaches_the_docs_and_the_shipped_table(checkout):
    run, shipped = checkout / "run", checkout / "tables"
    Results(run / "made-up.csv").add(study_rows([40, 125]))
    shipped.mkdir()
    old, new = ["simple simple"] * 2, ["epilogue:64x64x64w4s4 simple"] * 2
    for folder, plans in ((run, {"a": new, "b": new}), (shipped, {"b": old, "c": old})):
        (folder / "made-up.json").write_text(json.dumps({"version": 1, "plans": plans}))
    report.take_in(run, checkout / "benchmarks/results", shipped)
    report.write_docs(checkout)
    merged = json.loads((shipped / "made-up.json").read_text())["plans"]
    assert merged == {"a": new, "b": new, "c": old}
    manual = (checkout / "docs/benchmarks.md").read_text()
    assert manual.startswith("before\n") and manual.endswith("-->\nafter\n")
    assert "2.50x" in manual and "0.80x (loss)" in manual and "\nold\n" not in manual
    assert "0.80x" in (checkout / "docs/benchmarks-made-up.svg").read_text()
    assert "missed" in (checkout / "README.md").read_text()


def test_a_rehearsal_never_reaches_the_docs(checkout):
    Results(checkout / "run/renamed.csv").add(study_rows([40], gpu=REHEARSAL))
    with pytest.raises(ValueError, match="rehearsal"):
        report.take_in(checkout / "run", checkout / "benchmarks/results", None)
    report.write_docs(checkout)
    assert report.NOT_MEASURED in (checkout / "docs/benchmarks.md").read_text()
