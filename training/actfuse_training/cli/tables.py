"""Tables on the terminal. Their cells are text, never markup."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from actfuse_training import overrides

if TYPE_CHECKING:
    from actfuse_training.study import tables


def print_table(title: str, columns: list[str], rows: Iterable[list[str]], align: str = "") -> None:
    """`align` has l or r for each column. By default only the first is on the left."""
    table = Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=bool(align)
    )
    for column, side in zip(columns, align or "l".ljust(len(columns), "r"), strict=True):
        table.add_column(column, justify="right" if side == "r" else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell, "bold" if hasattr(cell, "bold") else "") for cell in row))
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"\n{title}\n", soft_wrap=True)
    console.print(table)


def print_study_table(table: "tables.Table") -> None:
    for heading, rows in table.sections:
        title = f"{table.title}: {heading}" if heading else table.title
        print_table(title, table.columns, rows, table.align)
    Console(markup=False, highlight=False, emoji=False).print(f"\n{table.note}")


def print_keys(keys: Mapping[str, overrides.Key]) -> None:
    """The keys of --set, for the help."""
    groups = {
        "the model": overrides.MODEL_KEYS,
        "both phases": overrides.SHARED_KEYS,
        "the optimizer": overrides.OPTIMIZER_KEYS,
        "fine-tuning": overrides.FINETUNE_KEYS,
        "DINO": overrides.DINO_KEYS,
    }
    for title, group in groups.items():
        if group.keys() <= keys.keys():
            if overrides.PRETRAIN + min(group) in keys:
                title += f" in fine-tuning; put {overrides.PRETRAIN} before a key for DINO's"
            rows = ([name, key.values, key.help] for name, key in group.items())
            print_table(f"--set keys for {title}", ["key", "values", "meaning"], rows, "lll")
