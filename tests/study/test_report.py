import base64
import csv
import dataclasses
import json
import shlex
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

from actfuse.activations import get_activation, list_activations
from actfuse_training.cli import main
from actfuse_training.study import figures, method, tables
from actfuse_training.study.drawing import Palette
from actfuse_training.study.functions import properties
from actfuse_training.study.grid import Study
from actfuse_training.study.results import EndedRun, Results


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def set_accuracies(path, values):
    """For each seed: GELU from scratch and after DINO, then the formula. None diverges."""
    for outcome, value in zip(Results(path).outcomes, values, strict=True):
        file = path / outcome.folder / "result.json"
        change = {"test_accuracy": value, "test_images": 10_000}
        if value is None:
            change |= {"status": "diverged", "diverged_step": 5}
        file.write_text(json.dumps(json.loads(file.read_text()) | change))
    return Results(path)


def cells(table):
    return dict(table.sections)


def test_the_tables_hold_the_paired_statistics(own_copy, formula):
    results = set_accuracies(own_copy, [50, 60, 55, 61, 70, 80.2, 75.1, 79.1])
    name = get_activation(formula).name
    ranking = cells(tables.ranking(results))
    assert ranking["from scratch"] == [
        [name, "2", "65.05 ± 127.70", "+5.05 ± 0.64", "0.006", "better"],
        ["gelu", "2", "60.00 ± 127.06", "", "", "baseline"],
    ]
    assert [row[-1] for row in ranking["after DINO"]] == ["baseline", "tie"]
    gelu, other, mean = tables.effect(results, "dino").sections[0][1]
    assert gelu[3:] == ["60.00", "70.10", "+10.10 ± 1.27", "0.013", "better"]  # Holm: p doubled
    assert (other[-1], mean[-3].split()[0]) == ("tie", "+7.55")
    assert tables.monotonicity(results).sections[0][1][0][2:] == [
        "\N{MINUS SIGN}5.05 ± 0.64",
        "0.013",
        "worse",
    ]
    assert cells(tables.ranking(Results(own_copy, formula)))["from scratch"][1][-1] == "worse"


def test_an_effects_means_are_of_the_paired_seeds(own_copy):
    results = set_accuracies(own_copy, [50, 60, 55, 61, 70, 80, 75, 79])
    (own_copy / results.outcomes[5].folder / "result.json").unlink()
    gelu = tables.effect(Results(own_copy), "dino").sections[0][1][0]
    assert [gelu[1], *gelu[3:6]] == ["1", "50.00", "60.00", "+10.00"]


def test_each_architecture_is_compared_with_its_own_default_depth(finished, monkeypatch):
    study, ended = Study.read(finished), Results(finished).outcomes[0]
    axes = study.axes | {"arch": ["vit", "cait"], "depth": [None, 4], "dino": [False]}
    study = dataclasses.replace(study, axes=axes, default_depths={"vit": 2, "cait": 1})
    monkeypatch.setattr(Study, "read", lambda path: study)
    monkeypatch.setattr(
        "actfuse_training.study.results._read",
        lambda study, path, cell: dataclasses.replace(ended, cell=cell),
    )
    pairs = [(c.arch, c.depth, to.depth) for c, to, _ in Results(finished).effects("depth")]
    assert pairs == [("vit", 4, 2), ("cait", 4, 1)]


def test_the_report_shows_everything_and_keeps_text_as_text(own_copy, formula, capsys):
    set_accuracies(own_copy, [50, 60, 99, None, 70, 80, None, None])
    assert main(["report", str(own_copy)]) == 0
    printed, name = capsys.readouterr().out, get_activation(formula).name
    assert printed.index("\ngelu") < printed.index("\n-where")  # 99% does not outrank divergence
    assert "5 completed, 3 diverged" in printed

    with (own_copy / "results.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["test_accuracy"] for row in rows] == ["50", "60", "99", "", "70", "80", "", ""]
    assert [row["diverged_step"] for row in rows if row["status"] == "diverged"] == ["5"] * 3
    assert rows[2]["act"][0].isalpha() and get_activation(rows[2]["act"]).name == name
    assert all((own_copy / row["folder"] / "result.json").exists() for row in rows)

    page = Page(own_copy / "report.html")
    assert {name, "1 (+1 diverged)", "no verdict: diverged", "eager, fp32"} <= set(page.texts)
    assert "Activation study: <b>few&" in page.texts
    links = [a[key] for _, a in page.tags for key in ("src", "href") if key in a]
    assert all(link.startswith(("#", "data:image/svg+xml;base64,")) for link in links)
    pictures = [base64.b64decode(link.split(",")[1]) for link in links if link[0] != "#"]
    assert all(ElementTree.fromstring(svg).tag.endswith("svg") for svg in pictures)
    assert len(pictures) == len(list(own_copy.glob("figures/*.pdf"))) == 11


def test_a_study_ends_with_its_report_even_if_every_run_diverged(quick_options, tmp_path, capsys):
    options = [*map(str, quick_options), "--act", "relu2", "--no-dino", "--seeds", "1"]
    assert main(["study", *options, "--lr", "1e30", "--device", "cpu", "--out", str(tmp_path)]) == 0
    assert "0 (+1 diverged)" in capsys.readouterr().out
    assert "every run diverged" in (tmp_path / "report.html").read_text("utf-8")


def test_the_reports_command_defines_the_same_study(
    finished, formula, data_file, run_study, tmp_path, monkeypatch
):
    monkeypatch.chdir(data_file.parent)
    monkeypatch.setattr("actfuse_training.study.running.run_jobs", lambda *arguments: None)
    words = shlex.split(method.command(Study.read(finished)).replace("\\\n", ""))
    assert run_study(tmp_path, *words[2:]) == 0
    assert Study.read(tmp_path) == Study.read(finished)

    assert run_study(tmp_path, "--depth", 3, "--baseline", formula) == 0
    for line in method.command(Study.read(tmp_path)).replace("\\\n", "").splitlines():
        assert run_study("unused", *shlex.split(line)[2:]) == 0
    assert Study.read(data_file.parent / "runs/again") == Study.read(tmp_path)


def test_runs_on_other_hardware_are_pointed_out(own_copy):
    assert method.environment_warnings(Results(own_copy)) == []
    file = next(own_copy.rglob("result.json"))
    file.write_text(json.dumps(json.loads(file.read_text()) | {"backend": "triton"}))
    assert [
        "different backends" in line for line in method.environment_warnings(Results(own_copy))
    ] == [True]


def test_the_map_has_a_band_of_layers_for_each_activation(finished):
    results = Results(finished)
    scales, condition = figures.colour_scales(results), results.conditions[0]
    figure = figures.saturation_map(results, condition, Palette(results.acts), scales)
    spread = figure.axes[2].images[0].get_array()
    runs = results.completed(condition, results.acts[1]).values()
    expected = np.mean([run.records[0]["saturation"][1]["spread"] for run in runs])
    assert spread.shape == (4, 2) and spread[3, 0] == pytest.approx(expected)


def test_measures_of_the_loss():
    def phase(losses):
        return EndedRun({}, [{"step_losses": list(losses)}])

    steady = np.linspace(2, 1, 101)
    fast, uneven = phase(1 + (steady - 1) ** 3), phase(steady + 0.1 * (np.arange(101) % 2))
    assert (phase(steady).mean_loss, phase(steady).roughness) == pytest.approx((1.5, 0.01))
    assert fast.mean_loss < 1.3 and uneven.roughness > 0.09
    halfway = [
        tables._steps_to_halfway({0: run}, {0: phase(steady)})
        for run in (phase(steady - 0.001), fast, phase(steady + 1))
    ]
    assert halfway == ["51", "22", "never in 1 of 1"]


def test_report_names_a_folder_without_a_study(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "holds no study" in capsys.readouterr().err


def test_properties_of_the_built_ins():
    found = [properties(act) for act in list_activations()]
    dipping = "gelu gelu_tanh quick_gelu silu swish_beta mish x2_sigmoid expm1_rational"
    assert {p.name for p in found if not p.monotonic} == set(dipping.split())
    assert {p.name for p in found if not p.smooth} == {"relu", "prelu", "leaky_relu", "selu"}
    assert {p.name for p in found if all(p.flat_tails)} == {"sigmoid", "tanh"}
    assert properties("expm1_rational").minimum == pytest.approx((-0.72, -0.33802), abs=1e-5)


@pytest.mark.filterwarnings("ignore::actfuse.FormulaWarning")
def test_activations_lists_and_plots(tmp_path, capsys):
    assert main(["activations"]) == 0
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line]
    assert set(list_activations()) <= set(listed)

    plot = tmp_path / "plot.svg"
    assert main(["activations", "mish", "--act", "log(x)", "--plot", str(plot)]) == 0
    assert "not finite" in capsys.readouterr().out
    assert not properties("1 / x").defined
    drawn = plot.read_text("utf-8")
    assert "log(x)" in drawn and "derivative" in drawn
    for options in (["--plot", str(plot)], ["--plot", "plot.txt"], ["--reach", "0"], ["gleu"]):
        assert main(["activations", *options]) == 2
    assert plot.read_text("utf-8") == drawn
