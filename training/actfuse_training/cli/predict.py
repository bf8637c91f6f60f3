"""`actfuse predict`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from actfuse_training.cli.shared import (
    Settings,
    announce_backend,
    interpret_without_gpu,
    say,
    takes_settings,
)

if TYPE_CHECKING:
    from actfuse_training.prediction import Prediction


def _check_out(out: Path, overwrite: bool) -> None:
    if out.is_dir():
        raise ValueError(f"--out {out} is a folder: name a CSV file")
    if out.exists() and not out.is_file():
        raise ValueError(f"--out {out} is not a regular file")
    if out.exists() and not overwrite:
        raise ValueError(f"{out} exists: replace it with --overwrite, or choose another --out")
    if not out.parent.is_dir():
        raise ValueError(f"--out {out}: there is no folder {out.parent}")


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


def _print_table(predictions: list["Prediction"]) -> None:
    """Plain lines, since laying out a table of a million rows would take minutes."""
    rows = [("label", "probability", "path")]
    rows += [
        (_printable(p.label), f"{p.probability:.3f}", _printable(p.path))
        for p in predictions
        if p.label is not None
    ]
    width = max(len(row[0]) for row in rows)
    print("\n".join(f"{label:{width}}  {number:>11}  {path}" for label, number, path in rows))


@takes_settings("fused_act", "bit_depth", "device", "precision")
def predict(
    settings: Settings,
    model: Annotated[Path, typer.Argument(help="Run folder or model.safetensors.")],
    paths: Annotated[list[Path], typer.Argument(help="Image files, or folders of them.")],
    out: Annotated[
        Path | None, typer.Option(help="CSV file to write. Default: print a table.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
) -> None:
    """Label images with a fine-tuned model: the most probable class, and its probability."""
    if out is not None:
        _check_out(out, overwrite)
    interpret_without_gpu(settings.get("device"))
    if settings.get("fused_act"):
        announce_backend(settings.get("device"))

    from actfuse.files import atomic_write
    from actfuse_training import prediction
    from actfuse_training.data.source import UnreadableImages

    if out is None:
        predictions = list(prediction.predict(model, paths, **settings))
        _print_table(predictions)
    else:
        # Opened first, so that a folder that cannot be written to is found before the work.
        with (
            atomic_write(out.resolve()) as temporary,
            temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            predictions = list(prediction.predict(model, paths, **settings))
            prediction.write_csv(predictions, file)
        labelled = sum(p.label is not None for p in predictions)
        say(f"Wrote {out}: {labelled:,} of {len(predictions):,} images labelled.")
    if problems := [p.problem for p in predictions if p.problem]:
        raise UnreadableImages(problems)
