"""Learning rates and keys of --set on the grid, the best of them, and the paper's table."""

import dataclasses
import json
import shlex
import shutil
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from actfuse_training.cli import main
from actfuse_training.run_folder import read_config
from actfuse_training.study import best, figures, method, paper, running, tables
from actfuse_training.study.definition import Request, define
from actfuse_training.study.grid import Study
from actfuse_training.study.results import Results, as_csv


def defined(saved=None, **axes):
    axes = {"act": ["gelu"], "seed": [0], **axes}
    return define(Request(settings={"device": "cpu"}, axes=axes), saved)


def test_each_key_reaches_the_runs_that_it_affects(tmp_path):
    study, cells, _ = defined(weight_decay=[0.04, 0.1], local_views=[2, 3], mlp_ratio=[4.0])
    jobs = running.pending_jobs(study, tmp_path, cells)
    wide, decay = {"mlp_ratio": 4}, {"mlp_ratio": 4, "weight_decay": 0.1}
    assert {run.folder.name: run.config.overrides for job in jobs for run in job.runs} == {
        "scratch": wide,
        "scratch-weight_decay=0.1": decay,
        "dino": wide,
        "finetuned": wide,
        "finetuned-weight_decay=0.1": decay,
        "dino-local_views=3": wide | {"local_views": 3},
        "finetuned-local_views=3": wide,
        "finetuned-local_views=3-weight_decay=0.1": decay,
    }


def test_only_a_new_study_of_several_settings_holds_out_validation_images():
    plain, _, whole = defined()
    tuned, _, data = defined(lr=[1e-3, 2e-3])
    assert (plain.data["has_validation"], tuned.data["has_validation"]) == (False, True)
    assert len(data.val) == pytest.approx(len(whole.train) / 10, abs=5)
    assert len(data.train) + len(data.val) == len(whole.train) and len(data.test) == 359

    grown, cells, _ = defined(plain, mlp_ratio=[2.0, 3.0], window_size=[2], arch=["vit", "swin"])
    assert not grown.data["has_validation"] and grown.axes["mlp_ratio"] == [None, 2, 3]
    assert [grown.runs(cell) for cell in cells[:2]] == [plain.runs(cell) for cell in plain.cells()]


@pytest.fixture(scope="module")
def tuned(run_study, quick_options, tmp_path_factory):
    out = tmp_path_factory.mktemp("tuned")
    options = "--act gelu --act relu --lr 1e-3 --lr 3e-3 --seeds 2 --no-dino --max-steps 1"
    assert run_study(out, *quick_options, *options.split(), "--set", "gated=true") == 0
    return out


@pytest.fixture
def scored(tuned, tmp_path):
    """Gives each activation and learning rate its validation and test accuracy. None diverges."""

    def results(scores):
        path = shutil.copytree(tuned, tmp_path / "copy", dirs_exist_ok=True)
        for outcome in Results(path).outcomes:
            file, (condition, act, seed) = path / outcome.folder / "result.json", outcome.cell
            val, test = scores[act, condition.lr]
            change = {"val_accuracy": val, "test_accuracy": test + seed, "test_images": 10_000}
            if isinstance(val, list):
                change["val_accuracy"] = val[seed]
            if change["val_accuracy"] is None:
                change |= {"status": "diverged", "diverged_step": 1}
            file.write_text(json.dumps(json.loads(file.read_text()) | change))
        return Results(path)

    return results


SCORES = {
    ("gelu", 1e-3): (60, 50),
    ("gelu", 3e-3): (55, 99),  # the best on the test images, which must not count
    ("relu", 1e-3): (40, 10),
    ("relu", 3e-3): (45, 70),
}


def test_the_best_setting_is_chosen_on_validation_images(scored):
    results = scored(SCORES)
    assert best.ranking(results).sections[0][1] == [
        ["relu", "lr 0.003", "45.00", "2", "70.50 ± 6.35", "+20.00 ± 0.09", "<0.001", "better"],
        ["gelu", "lr 0.001", "60.00", "2", "50.50 ± 6.35", "", "", "baseline"],
    ]
    table = paper.table(results)
    assert table.sections == [("", [["GELU", "50.50 ± 6.35"], ["ReLU", "70.50 ± 6.35*"]])]
    assert [type(row[1]) for row in table.sections[0][1]] == [str, tables.Bold]
    assert "best learning rate, chosen on validation images" in table.note
    assert as_csv(results).splitlines()[1].endswith(",0.001,60,True") and not best.caveats(results)


def test_the_report_draws_each_activation_at_its_best_setting(
    scored, tmp_path, monkeypatch, capsys
):
    def curves(blocks, *_):
        drawn.append(blocks)
        return Figure()

    drawn = []
    monkeypatch.setattr(figures, "curves", curves)
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    scored(SCORES)
    assert main(["report", str(tmp_path / "copy")]) == 0
    assert "99.50" not in capsys.readouterr().out
    (block,) = drawn[0].values()
    assert {act: runs[0].result["test_accuracy"] for act, runs in block.items()} == {
        "gelu": 50,
        "relu": 70,
    }
    page = (tmp_path / "copy/report.html").read_text("utf-8")
    assert "relu ranks first, at 70.50%" in page and "<strong>70.50 ± 6.35*</strong>" in page


def test_a_setting_wins_neither_by_diverging_nor_by_missing_a_bad_seed(scored, tmp_path):
    lucky = {("relu", 1e-3): ([99, None], 10), ("gelu", 1e-3): ([60, 20], 50)}
    unfinished = scored(SCORES | lucky).outcomes[6]
    assert unfinished.cell[1:] == ("gelu", 1) and unfinished.cell.condition.lr == 3e-3
    (tmp_path / "copy" / unfinished.folder / "result.json").unlink()
    (chosen,) = best.choices(Results(tmp_path / "copy")).values()
    assert {act: c.condition.lr for act, c in chosen.items()} == {"gelu": 1e-3, "relu": 3e-3}
    shutil.rmtree(tmp_path / "copy/runs/vit2_default_standard/gelu/seed0/scratch-lr0.003")
    assert (
        "fewer settings than the others so far: gelu" in best.caveats(Results(tmp_path / "copy"))[0]
    )


def test_without_validation_images_nothing_is_chosen(own_copy, run_study, tmp_path, monkeypatch):
    options = "--set label_smoothing=0 --act gelu --no-dino --seeds 1"
    assert run_study(own_copy, *options.split()) == 0
    results = Results(own_copy)
    folder = own_copy / "runs/vit2_default_standard/gelu/seed0/scratch-label_smoothing=0"
    assert read_config(folder).overrides == {"label_smoothing": 0}
    assert best.ranking(results) is None and "no validation images" in best.caveats(results)[0]
    heading = tables.effect(results, "label_smoothing").sections[0][0]
    assert heading == "label_smoothing 0 vs label_smoothing 0.1 (from scratch)"
    sections = dict(paper.table(results).sections)
    assert list(sections) == ["default label_smoothing", "label_smoothing 0"]
    assert sections["label_smoothing 0"][0][2] == tables.ABSENT

    monkeypatch.chdir(Path(results.study.settings["data"]).parent)
    monkeypatch.setattr("actfuse_training.study.running.run_jobs", lambda *arguments: None)
    words = shlex.split(method.command(results.study).replace("\\\n", ""))
    assert run_study(tmp_path / "again", *words[2:]) == 0
    assert Study.read(tmp_path / "again") == results.study


def test_the_latex_table_has_the_same_cells_and_keeps_text_as_text(finished):
    table = paper.table(Results(finished))
    assert table.columns == ["activation", "ViT, scratch", "ViT, DINO"]
    rows = [["GELU", "1.00 ± 0.50", tables.Bold("2.00*")], ["x^2 < a_b % \\", "diverged", "3.00"]]
    lines = paper.as_latex(dataclasses.replace(table, sections=[("", rows)])).splitlines()
    assert r"on \textless{}b\textgreater{}few\&. Mean $\pm$ half the 95\% t" in lines[4]
    assert lines[8:14] == [
        r" & \multicolumn{2}{c}{ViT} \\",
        r"\cmidrule(lr){2-3}",
        r"Activation & Scratch & DINO \\",
        r"\midrule",
        r"GELU & 1.00 $\pm$ 0.50 & \textbf{2.00$^*$} \\",
        r"\texttt{x\textasciicircum{}2 \textless{} a\_b \% \textbackslash{}} & diverged & 3.00 \\",
    ]
