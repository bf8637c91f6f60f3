"""The look of every figure: a journal's text width, and colours safe for the colour-blind."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from actfuse_training.study.functions import sample

WIDTH = 6.75  # inches
GREY = "#555555"
_COLOURS = (
    "#222222",
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#d55e00",
    "#56b4e9",
)  # Okabe-Ito
_DASHES = ("-", "--", ":", "-.")
_LABEL_LENGTH = 26
DISPLAY_NAMES = {
    name.lower(): name for name in ("GELU", "SiLU", "ReLU", "Mish", "ELU", "SELU", "PReLU")
}
_CHARACTERS_PER_INCH = 15.5  # of a legend, in which a line counts as six
_STYLE = {
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "figure.labelsize": 8,
    "figure.constrained_layout.wspace": 0.05,
    "figure.constrained_layout.hspace": 0.04,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.2,
    "legend.frameon": False,
    "xtick.labelsize": 7.5,
    "ytick.labelsize": 7.5,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "savefig.dpi": 200,
    "svg.hashsalt": "actfuse",  # the same results give the same bytes
}


def styled() -> contextlib.AbstractContextManager[None]:
    """Figures must be both drawn and saved inside it."""
    return matplotlib.style.context(["default", _STYLE])


class Palette:
    """Each activation's colour, dashes and label, which are the same in every figure."""

    def __init__(self, acts: Sequence[str]) -> None:
        self.acts = list(acts)

    def colour(self, act: str) -> str:
        return _COLOURS[self.acts.index(act) % len(_COLOURS)]

    def line(self, act: str) -> dict[str, Any]:
        dashes = _DASHES[self.acts.index(act) // len(_COLOURS) % len(_DASHES)]
        return {"color": self.colour(act), "linestyle": dashes}

    def label(self, act: str) -> str:
        """A long formula is cut, and numbered by its place among the activations."""
        if len(act) <= _LABEL_LENGTH:
            return DISPLAY_NAMES.get(act, act)
        return f"{act[: _LABEL_LENGTH - 5]}… [{self.acts.index(act) + 1}]"

    def legend(self, figure: Figure) -> None:
        labels = [self.label(act) for act in self.acts]
        room, widths = figure.get_figwidth() * _CHARACTERS_PER_INCH, [len(s) + 6 for s in labels]
        columns = len(labels) if sum(widths) <= room else int(room // max(widths))
        handles = [Line2D([], [], **self.line(act)) for act in self.acts]
        spacing = {"columnspacing": 1.3, "handlelength": 1.6, "handletextpad": 0.5}
        figure.legend(handles, labels, loc="outside upper center", ncols=columns, **spacing)
        figure.set_figheight(figure.get_figheight() + 0.1 + 0.16 * math.ceil(len(labels) / columns))


def panels(
    count: int, height: float, *, columns: int | None = None, **shared: Any
) -> tuple[Figure, list[Axes]]:
    """`count` panels in rows, each `height` inches high."""
    columns = min(count, columns or (2 if count == 4 else 3))
    rows = math.ceil(count / columns)
    width = WIDTH if columns > 1 else WIDTH * 0.7
    figure = Figure((width, rows * height + 0.3), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for index in range(count, len(grid)):
        grid[index].remove()
        grid[index - columns].tick_params(labelbottom=True)
    return figure, grid[:count]


def draw_functions(palette: Palette, reach: float = 4.0) -> Figure:
    """A panel for each, since one that grows fast would flatten the others."""
    figure, axes = panels(len(palette.acts), 1.45 if len(palette.acts) > 2 else 2.3, columns=4)
    for ax, act in zip(axes, palette.acts, strict=True):
        x, value, slope = sample(act, reach, 801)
        value, slope = (np.where(np.isfinite(y), y, np.nan) for y in (value, slope))
        for through_zero in (ax.axhline, ax.axvline):
            through_zero(0, color="#cccccc", linewidth=0.6)
        ax.plot(x, slope, color=GREY, linestyle=(0, (3, 1.5)), linewidth=0.9)
        ax.plot(x, value, color=palette.colour(act), linewidth=1.5)
        ax.set(title=palette.label(act), xlim=(-reach, reach))
        ax.locator_params(nbins=4)
    keys = [Line2D([], [], color=GREY, linestyle=dashes) for dashes in ("-", (0, (3, 1.5)))]
    figure.legend(keys, ["function", "derivative"], loc="outside upper center", ncols=2)
    figure.set_figheight(figure.get_figheight() + 0.2)
    figure.supxlabel("$x$")
    return figure
