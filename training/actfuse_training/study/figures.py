"""The report's figures."""

import itertools
import textwrap
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from actfuse_training.study.drawing import GREY, Palette, panels
from actfuse_training.study.results import EndedRun, Entrants, Results
from actfuse_training.study.statistics import ALPHA, Estimate
from actfuse_training.study.tables import smoothed

_MAX_POINTS = 400  # of a curve
_MARKED_UP_TO = 8  # points, beyond which a curve needs no markers
_MAX_SQUEEZE = 4
_PROBED = {
    "flat": "Flat (%)",
    "dead": "Dead units (%)",
    "spread": "Spread",
    "grad_norm": "Gradient norm",
}

Curve = Callable[[EndedRun], tuple[np.ndarray, np.ndarray]]


def _title(ax: Axes, text: str, count: int) -> None:
    ax.set_title(textwrap.fill(text[0].upper() + text[1:], 44 if count in (1, 2, 4) else 30))


def intervals(
    blocks: Mapping[str, Mapping[str, Estimate]], palette: Palette, label: str, *, tested: bool
) -> Figure:
    """Means with their intervals and seeds. If `tested`, significant ones are filled."""
    acts = list(dict.fromkeys(act for block in blocks.values() for act in block))
    figure, axes = panels(len(blocks), 0.55 + 0.22 * len(acts), sharex=True, sharey=True)
    for ax, (title, block) in zip(axes, blocks.items(), strict=True):
        if tested:
            ax.axvline(0, color=GREY, linewidth=0.7)
        for act, e in block.items():
            row, colour = acts.index(act), palette.colour(act)
            if e.mean is not None:
                filled = not tested or (e.p is not None and e.p < ALPHA)
                ax.errorbar(e.mean, row, xerr=e.margin, color=colour, capsize=2)
                ax.plot(e.mean, row, "o", color=colour, mfc=colour if filled else "white", ms=4.5)
                beneath = [row + 0.3] * len(e.values)
                ax.plot(e.values, beneath, "|", color=colour, markersize=3, markeredgewidth=0.7)
            if e.diverged:
                text, at_edge = f"{e.diverged} diverged", ax.get_yaxis_transform()
                ax.text(0.01, row - 0.15, text, color="#b00020", size=6.5, transform=at_edge)
        ax.set_yticks(range(len(acts)), [palette.label(act) for act in acts])
        ax.set_ylim(len(acts) - 0.35, -0.6)
        ax.tick_params(axis="y", length=0)
        ax.locator_params(axis="x", nbins=6)
        ax.grid(axis="x")
        _title(ax, title, len(blocks))
    low, high = axes[0].get_xlim()  # few seeds give intervals beyond what is possible
    axes[0].set_xlim(max(low, -101 if tested else -1), min(high, 101))
    figure.supxlabel(label)
    return figure


def loss_curve(phase: EndedRun) -> tuple[np.ndarray, np.ndarray]:
    steps, losses = smoothed(phase.losses)
    stride = max(1, len(steps) // _MAX_POINTS)
    return steps[::stride], losses[::stride]


def _epoch_ends(phase: EndedRun) -> np.ndarray:
    return np.array([record["step"] for record in phase.records])


def accuracy_curve(phase: EndedRun) -> tuple[np.ndarray, np.ndarray]:
    return _epoch_ends(phase), np.array([record["test_accuracy"] for record in phase.records])


def flat_curve(phase: EndedRun) -> tuple[np.ndarray, np.ndarray]:
    return _epoch_ends(phase), 100 * phase.saturation("flat").mean(1)


def _share_scale_if_alike(axes: Sequence[Axes]) -> None:
    """One scale lets panels be compared, unless it would squeeze one of them flat."""
    limits = np.array([ax.get_ylim() for ax in axes])
    if np.ptp(limits) < _MAX_SQUEEZE * np.diff(limits).min():
        for ax in axes:
            ax.set_ylim(limits.min(), limits.max())


def curves(
    blocks: Mapping[str, Mapping[str, Sequence[EndedRun]]],
    palette: Palette,
    curve: Curve,
    label: str,
) -> Figure:
    """The mean over seeds, in a band from the minimum to the maximum."""
    figure, axes = panels(len(blocks), 2.1 if len(blocks) < 5 else 1.6, sharex=True)
    for ax, (title, block) in zip(axes, blocks.items(), strict=True):
        alpha = min(0.15, 0.5 / max(1, len(block)))  # many bands would hide the lines
        for act, phases in block.items():
            if phases:
                x, y = curve(phases[0])[0], np.array([curve(phase)[1] for phase in phases])
                marker = "o" if len(x) <= _MARKED_UP_TO else None
                ax.plot(x, y.mean(0), marker=marker, markersize=3, **palette.line(act))
                ax.fill_between(x, y.min(0), y.max(0), color=palette.colour(act), alpha=alpha, lw=0)
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        ax.grid()
        _title(ax, title, len(blocks))
    for _, row in itertools.groupby(axes, lambda ax: ax.get_position().y0):
        _share_scale_if_alike(list(row))
    _share_scale_if_alike(axes)
    figure.supxlabel("Step")
    figure.supylabel(label)
    palette.legend(figure)
    return figure


def _probed(results: Results, entrants: Entrants, key: str) -> dict[str, np.ndarray]:
    """Each activation's (layers, epochs), as the mean over seeds."""
    runs = {act: results.completed(entrants, act).values() for act in results.acts}
    scale = 100 if key in ("flat", "dead") else 1
    return {
        act: scale * np.mean([phase.saturation(key) for phase in phases], axis=0).T
        for act, phases in runs.items()
        if phases
    }


def colour_scales(results: Results) -> dict[str, Normalize]:
    """One for each quantity, so that colours compare across conditions."""
    scales = {"flat": Normalize(0, 100), "dead": Normalize(0, 100)}
    for key in ("spread", "grad_norm"):
        maps = [m.ravel() for c in results.conditions for m in _probed(results, c, key).values()]
        values = np.concatenate([[], *maps])
        values = values[np.isfinite(values) & (values > 0)]
        low, high = (values.min(), values.max()) if len(values) else (1.0, 1.0)
        scales[key] = LogNorm(low, high) if high > 100 * low else Normalize(0, high)
    return scales


def saturation_map(
    results: Results, entrants: Entrants, palette: Palette, scales: Mapping[str, Normalize]
) -> Figure:
    """A band for each activation, with its first layer on top."""
    maps = {key: _probed(results, entrants, key) for key in _PROBED}
    acts = list(maps["flat"])
    layers, epochs = np.max([values.shape for values in maps["flat"].values()], axis=0).tolist()
    band = min(0.6, max(0.3, 0.06 * layers))
    figure, axes = panels(len(maps), 0.7 + band * len(acts), columns=len(maps), sharey=True)
    for ax, (key, by_act) in zip(axes, maps.items(), strict=True):
        # At their best settings, activations can differ in the number of epochs.
        gaps = [((0, 0), (0, epochs - m.shape[1])) for m in by_act.values()]
        bands = [
            np.pad(m, gap, constant_values=np.nan)
            for m, gap in zip(by_act.values(), gaps, strict=True)
        ]
        values, scale = np.concatenate(bands), scales[key]
        image = ax.imshow(
            np.maximum(values, scale.vmin or 0),  # a logarithmic scale would leave a zero blank
            norm=scale,
            cmap="YlOrRd" if key in ("flat", "dead") else "viridis",
            aspect="auto",
            interpolation="none",
            extent=(0.5, epochs + 0.5, len(acts), 0),
        )
        ax.hlines(range(1, len(acts)), 0.5, epochs + 0.5, color="white", linewidth=2.5)
        ax.set_yticks(np.arange(len(acts)) + 0.5, [palette.label(act) for act in acts])
        ax.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        ax.tick_params(axis="y", length=0)
        ax.spines[:].set_visible(False)
        bar = figure.colorbar(image, location="top", aspect=16, shrink=0.9, label=_PROBED[key])
        bar.minorticks_off()
    numbered = sorted({1, layers})
    within = np.clip((np.array(numbered) - 0.5) / layers, 0.22, 0.78)  # clear of the next band's
    places = [row + offset for row in range(len(acts)) for offset in within]
    right = axes[-1].secondary_yaxis("right", ylabel="MLP layer")
    right.set_yticks(places, [str(layer) for layer in numbered] * len(acts), fontsize=6)
    right.tick_params(length=0)
    right.spines[:].set_visible(False)
    figure.supxlabel("Epoch")
    return figure
