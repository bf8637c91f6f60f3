"""`actfuse activations`."""

from pathlib import Path
from typing import Annotated

import typer

from actfuse_training.cli.tables import print_study_table

_FORMATS = (".png", ".svg", ".pdf")
_MAX_PANELS = 64


def activations(
    names: Annotated[
        list[str] | None,
        typer.Argument(help="Names or formulas in x. Default: every built-in.", show_default=False),
    ] = None,
    act: Annotated[list[str] | None, typer.Option(help="The same, as an option.")] = None,
    plot: Annotated[
        Path | None,
        typer.Option(
            "--plot", "--out", help="Draw them, with derivatives, to a .png, .svg or .pdf."
        ),
    ] = None,
    reach: Annotated[float, typer.Option(help="The plot spans x from -reach to reach.")] = 4.0,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
) -> None:
    """List activations with their properties, and plot them."""
    given = [*(names or []), *(act or [])]
    if plot is not None:
        if plot.suffix.lower() not in _FORMATS:
            raise ValueError(f"--plot is {plot}, but must end in one of {', '.join(_FORMATS)}")
        if plot.exists() and not overwrite:
            raise ValueError(f"{plot} exists: replace it with --overwrite, or choose another")
        if len(given) > _MAX_PANELS:
            raise ValueError(f"a plot holds {_MAX_PANELS} activations at most, not {len(given)}")
    if not 0 < reach <= 1e6:
        raise ValueError(f"--reach is {reach}, but must be above 0 and at most 1e6")

    from actfuse.activations import get_activation, list_activations
    from actfuse_training.study import tables

    acts = list(dict.fromkeys(get_activation(name).name for name in given)) or list_activations()
    print_study_table(tables.functions(acts, formulas=False))
    if plot is not None:
        from actfuse_training.study.drawing import Palette, draw_functions, styled

        plot.parent.mkdir(parents=True, exist_ok=True)
        with styled():
            draw_functions(Palette(acts), reach).savefig(plot)
        print(f"The plot is in {plot}.")
