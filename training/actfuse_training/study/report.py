"""Writes results.csv, report.html and the figures of a study."""

import base64
import dataclasses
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

_MAX_EFFECT_PANELS = 18  # more would not fit a page; the table has them all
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
        # The figures have a panel for each of these. A grid of settings would give hundreds.
        self.shown: dict[Condition, Entrants] = {c: c for c in results.conditions}
        self.suffix = ""
        if chosen := best.choices(results):
            self.shown = {group: best.entrants(by_act) for group, by_act in chosen.items()}
            self.suffix = ", best settings"
        self.named = {self.title(c): entrants for c, entrants in self.shown.items()}
        self.trained = {
            condition: entrants
            for condition, entrants in self.shown.items()
            if any(results.completed(entrants, act) for act in results.acts)
        }

    def title(self, condition: Condition, *without: str) -> str:
        chosen_axes = ["lr"] if self.suffix else []
        return self.results.name(condition, without=[*without, *chosen_axes]) + self.suffix

    def findings(self) -> dict[str, str]:
        return {title: _summary(self.results, entrants) for title, entrants in self.named.items()}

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
        yield best.ranking(results) or tables.ranking(results)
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
        if best.can_choose(results):
            yield dataclasses.replace(tables.ranking(results), title="Ranking at every setting")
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
            has_values = any(e.values for block in blocks.values() for e in block.values())
            if table and has_values and len(blocks) <= _MAX_EFFECT_PANELS:
                label = f"{table.title} (points of test accuracy)"
                figure = figures.intervals(blocks, self.palette, label, tested=True)
                yield self.picture(f"effect_{axis}", figure, f"{table.title}. {_VERDICTS}")

    def _curves(self, name: str, curve: figures.Curve, label: str, caption: str) -> Picture:
        blocks = {
            self.title(c): {a: [*self.results.completed(e, a).values()] for a in self.results.acts}
            for c, e in self.trained.items()
        }
        figure = figures.curves(blocks, self.palette, curve, label)
        return self.picture(name, figure, f"{caption} {_BANDS}")

    def _loss_gaps(self) -> Picture | None:
        """Paired runs share their batches, whose noise hides small gaps in the plain curves."""
        results = self.results
        blocks: dict[str, dict[str, list[EndedRun]]] = {}
        for condition, entrants in self.trained.items():
            title, baseline = self.title(condition), results.completed(entrants, results.baseline)
            for act in results.acts:
                for seed, phase in results.completed(entrants, act).items():
                    if seed in baseline and len(phase.losses) == len(baseline[seed].losses):
                        gap = EndedRun({}, [{"step_losses": phase.losses - baseline[seed].losses}])
                        blocks.setdefault(title, {}).setdefault(act, []).append(gap)
        if all(len(block) < 2 for block in blocks.values()):
            return None
        label = f"Loss minus that of {self.palette.label(results.baseline)}"
        figure = figures.curves(blocks, self.palette, figures.loss_curve, label)
        caption = f"The same, minus the loss of {results.baseline} on the same seed and batches."
        return self.picture("loss-differences", figure, f"{caption} {_BANDS}")

    def _pretrained(self, entrants: Entrants, act: str) -> list[EndedRun]:
        phases = [outcome.dino for outcome in self.results.ended(entrants, act)]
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
            self.title(c, "dino"): {a: self._pretrained(entrants, a) for a in self.results.acts}
            for c, entrants in self.trained.items()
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
        for condition, entrants in self.trained.items():
            figure = figures.saturation_map(self.results, entrants, self.palette, scales)
            words = [condition.arch, condition.depth, condition.init, condition.input_scale]
            words += [condition.loss, "dino" if condition.dino else "scratch"]
            varied = [] if self.suffix else self.results.study.tuned
            words += [f"{k}{as_text(v)}" for k, v in condition.levels.items() if k in varied]
            name = "_".join(map(str, words))
            caption = (
                f"Saturation by layer and epoch, as means over seeds: {self.title(condition)}."
            )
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
    page_parts = _Sections(results, path)
    with styled():
        sections = page_parts.sections()
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = files("actfuse_training.study").joinpath("report.html.jinja").read_text("utf-8")
    page = environment.from_string(template).render(
        data=results.study.data["name"],
        tally=tally(results),
        warnings=method.environment_warnings(results) + best.caveats(results),
        findings=page_parts.findings(),
        sections=sections,
        facts=method.facts(results),
        command=method.command(results.study),
    )
    storage.save_bytes(path / PAGE, page.encode(errors="replace"))
    return results
