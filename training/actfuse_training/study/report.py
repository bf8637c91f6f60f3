"""Writes results.csv, report.html and the figures of a study."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from actfuse_models import storage
from actfuse_training.overrides import as_text
from actfuse_training.study import best, figures, method, paper, tables
from actfuse_training.study.drawing import Palette, draw_functions, styled
from actfuse_training.study.grid import CSV, FIGURES, LATEX, PAGE, Condition
from actfuse_training.study.results import EndedRun, Entrants, Results, as_csv
from actfuse_training.study.tables import Table

_MARKS = "Bars are 95% t intervals and ticks are single seeds."
_VERDICTS = (
    f"{_MARKS} A filled marker differs from zero after Holm's correction; "
    "an open one is a tie, or untested."
)
_BANDS = "Lines are means over the completed seeds, and bands their range."


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    svg: str  # in base64
    width: float  # in inches


class _Sections:
    """Each of the page's sections as a sequence of tables and pictures."""

    def __init__(self, results: Results, path: Path) -> None:
        self.results, self.path, self.palette = results, path, Palette(results.acts)
        self.named = {results.name(condition): condition for condition in results.conditions}
        self.trained = {
            name: condition
            for name, condition in self.named.items()
            if any(results.completed(condition, act) for act in results.acts)
        }

    def picture(self, name: str, figure: Figure, caption: str) -> Picture:
        svg, pdf = io.BytesIO(), io.BytesIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator")))
        figure.set_layout_engine("none")  # laying out takes longer than drawing
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        for kind, content in (("svg", svg), ("pdf", pdf)):
            storage.save_bytes(self.path / FIGURES / f"{name}.{kind}", content.getvalue())
        encoded = base64.b64encode(svg.getvalue()).decode()
        return Picture(name, caption, encoded, figure.get_figwidth())

    def accuracy(self) -> Iterator[Table | Picture | None]:
        results = self.results
        yield paper.table(results)
        yield best.ranking(results)
        yield tables.ranking(results)
        yield tables.incidents(results)
        if self.trained:
            blocks = {name: results.ranking(c) for name, c in self.named.items()}
            figure = figures.intervals(blocks, self.palette, "Test accuracy (%)", tested=False)
            yield self.picture("accuracy", figure, f"Test accuracy. {_MARKS}")
        blocks = {name: results.against_baseline(c) for name, c in self.named.items()}
        if any(e.values for block in blocks.values() for e in block.values()):
            label = f"Test accuracy minus that of {self.palette.label(results.baseline)} (points)"
            figure = figures.intervals(blocks, self.palette, label, tested=True)
            caption = f"Differences from {results.baseline}, paired by seed. {_VERDICTS}"
            yield self.picture("differences", figure, caption)
        yield tables.monotonicity(results)

    def effects(self) -> Iterator[Table | Picture | None]:
        results = self.results
        for axis in dict.fromkeys(["dino", *results.levels]):
            table = tables.effect(results, axis)
            yield table
            blocks = {
                tables.effect_name(results, axis, condition, control): family
                for condition, control, family in results.effects(axis)
            }
            if table and any(e.values for block in blocks.values() for e in block.values()):
                label = f"{table.title} (points of test accuracy)"
                figure = figures.intervals(blocks, self.palette, label, tested=True)
                yield self.picture(f"effect_{axis}", figure, f"{table.title}. {_VERDICTS}")

    def _curves(self, name: str, curve: figures.Curve, label: str, caption: str) -> Picture:
        blocks = {
            title: {act: [*self.results.completed(c, act).values()] for act in self.results.acts}
            for title, c in self.trained.items()
        }
        figure = figures.curves(blocks, self.palette, curve, label)
        return self.picture(name, figure, f"{caption} {_BANDS}")

    def _loss_gaps(self) -> Picture | None:
        """Paired runs share their batches, whose noise hides small gaps in the plain curves."""
        results = self.results
        blocks: dict[str, dict[str, list[EndedRun]]] = {}
        for title, condition in self.trained.items():
            baseline = results.completed(condition, results.baseline)
            for act in results.acts:
                for seed, phase in results.completed(condition, act).items():
                    if seed in baseline:
                        gap = EndedRun({}, [{"step_losses": phase.losses - baseline[seed].losses}])
                        blocks.setdefault(title, {}).setdefault(act, []).append(gap)
        if all(len(block) < 2 for block in blocks.values()):
            return None
        label = f"Loss minus that of {self.palette.label(results.baseline)}"
        figure = figures.curves(blocks, self.palette, figures.loss_curve, label)
        caption = f"The same, minus the loss of {results.baseline} on the same seed and batches."
        return self.picture("loss-differences", figure, f"{caption} {_BANDS}")

    def _pretrained(self, condition: Condition, act: str) -> list[EndedRun]:
        phases = [outcome.dino for outcome in self.results.ended(condition, act)]
        return [phase for phase in phases if phase and phase.result["status"] == "completed"]

    def training(self) -> Iterator[Table | Picture | None]:
        if not self.trained:
            return
        smoothing = "averaged over a window of 5% of the run."
        yield self._curves("loss", figures.loss_curve, "Training loss", f"Loss, {smoothing}")
        yield self._loss_gaps()
        caption = "Test accuracy after each epoch."
        yield self._curves("accuracy-curves", figures.accuracy_curve, "Test accuracy (%)", caption)
        yield tables.convergence(self.results)
        blocks = {
            self.results.name(c, without=["dino"]): {
                act: self._pretrained(c, act) for act in self.results.acts
            }
            for c in self.trained.values()
            if c.dino
        }
        if blocks:
            figure = figures.curves(blocks, self.palette, figures.loss_curve, "DINO loss")
            yield self.picture("dino-loss", figure, f"DINO's loss, {smoothing} {_BANDS}")

    def saturation(self) -> Iterator[Table | Picture | None]:
        if not self.trained:
            return
        yield tables.saturation(self.results)
        caption = "Pre-activations whose derivative is under 0.01 in size, as the mean over layers."
        yield self._curves("flat", figures.flat_curve, "Flat pre-activations (%)", caption)
        scales = figures.colour_scales(self.results)
        for title, condition in self.trained.items():
            figure = figures.saturation_map(self.results, condition, self.palette, scales)
            words = [condition.arch, condition.depth, condition.init, condition.input_scale]
            words += [condition.loss, "dino" if condition.dino else "scratch"]
            words += [f"lr{condition.lr}"] if len(self.results.levels["lr"]) > 1 else []
            words += [
                f"{key}={as_text(v)}"
                for key, v in condition.overrides
                if key in self.results.study.tuned
            ]
            name = "_".join(map(str, words))
            caption = f"Saturation by layer and epoch, as means over seeds: {title}."
            yield self.picture(f"saturation_{name}", figure, caption)

    def functions(self) -> Iterator[Table | Picture | None]:
        caption = "Each activation and its derivative, on a vertical scale of its own."
        yield self.picture("functions", draw_functions(self.palette), caption)
        yield tables.functions(self.results.acts)

    def sections(self) -> dict[str, list[Table | Picture]]:
        parts = {
            "Accuracy": self.accuracy(),
            "Effects of the settings": self.effects(),
            "Training": self.training(),
            "Saturation": self.saturation(),
            "Functions": self.functions(),
            "Cost": iter([tables.speed(self.results)]),
        }
        found = {title: [item for item in items if item] for title, items in parts.items()}
        return {title: items for title, items in found.items() if items}


def tally(results: Results) -> str:
    statuses = [outcome.status for outcome in results.outcomes]
    counts = [f"{statuses.count(status)} {status}" for status in sorted(set(statuses))]
    return f"Fine-tuning runs: {', '.join(counts)}."


def _findings(results: Results) -> dict[str, str]:
    if chosen := best.choices(results):
        return {
            f"{best.group_name(results, group)}, at the best settings": _summary(
                results, best.entrants(by_act)
            )
            for group, by_act in chosen.items()
        }
    return {results.name(c): _summary(results, c) for c in results.conditions}


def _summary(results: Results, entrants: Entrants) -> str:
    ranked = results.ranking(entrants)
    first, mean = next((act, e.mean) for act, e in ranked.items())
    if mean is None:
        return "every run diverged."
    groups: dict[str, list[str]] = {}
    for act, e in results.against_baseline(entrants).items():
        groups.setdefault(e.verdict(), []).append(act)
    verdicts = "; ".join(f"{verdict} for {', '.join(acts)}" for verdict, acts in groups.items())
    against = f" Against {results.baseline}: {verdicts}." if verdicts else ""
    return f"{first} ranks first, at {mean:.2f}%.{against}"


def write_report(path: Path, baseline: str | None = None) -> Results:
    results = Results(path, baseline)
    storage.save_bytes(path / CSV, as_csv(results).encode())
    (path / FIGURES).mkdir(exist_ok=True)
    storage.save_bytes(path / LATEX, paper.as_latex(paper.table(results)).encode(errors="replace"))
    with styled():
        sections = _Sections(results, path).sections()
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = files("actfuse_training.study").joinpath("report.html.jinja").read_text("utf-8")
    page = environment.from_string(template).render(
        data=results.study.data["name"],
        tally=tally(results),
        warnings=method.environment_warnings(results) + best.caveats(results),
        findings=_findings(results),
        sections=sections,
        facts=method.facts(results),
        command=method.command(results.study),
    )
    storage.save_bytes(path / PAGE, page.encode(errors="replace"))
    return results
