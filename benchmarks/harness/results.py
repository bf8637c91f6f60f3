"""What a benchmark reports, and the CSV that keeps its figures."""

import csv
import dataclasses
import io
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, get_args

from actfuse.files import atomic_write

FORMAT = 1
OURS = "actfuse"
REHEARSAL = "REHEARSAL-no-gpu"  # stands where the GPU's name would
COPY, MATMUL = "ceiling_copy", "ceiling_product"

RESULTS = Path(__file__).resolve().parents[1] / "results"


class Failure(NamedTuple):
    """An implementation or a test that raised, or gave a wrong result. The rest go on."""

    text: str


def tells_of_no_memory(trace: str) -> bool:
    """Reads the message, since compilers and cuBLAS raise it under types of their own."""
    return "out of memory" in trace or "ALLOC_FAILED" in trace


class Note(NamedTuple):
    """A line for the log."""

    text: str


class Profile(NamedTuple):
    text: str


class Key(NamedTuple):
    op: str
    act: str
    dtype: str
    shape: str

    def __str__(self) -> str:
        return "-".join(filter(None, self))


@dataclass(frozen=True)
class Row:
    """One implementation on one pass of one case. docs/benchmarks.md explains the columns."""

    op: str
    act: str
    dtype: str
    shape: str
    pass_: str
    impl: str
    median_us: float
    p10_us: float
    p90_us: float
    wall_us: float | None = None
    floor_us: float | None = None
    bytes: int | None = None
    flops: int | None = None
    kept_bytes: float | None = None
    error: float | None = None
    plan: str = ""
    gpu: str = ""
    torch: str = ""
    triton: str = ""
    commit: str = ""
    format: int = FORMAT

    @property
    def key(self) -> Key:
        return Key(self.op, self.act, self.dtype, self.shape)

    @property
    def is_ours(self) -> bool:
        return self.impl.partition(":")[0] == OURS


def timed_row(key: Key, pass_: str, impl: str, times: Sequence[float], **columns: Any) -> Row:
    deciles = statistics.quantiles(times, n=10, method="inclusive") if times[1:] else [times[0]]
    spread = statistics.median(times), deciles[0], deciles[-1]
    return Row(*key, pass_, impl, *spread, **columns)


_COLUMNS = {field.name.rstrip("_"): field for field in dataclasses.fields(Row)}


def _value(field: dataclasses.Field, text: str) -> Any:
    kind: Any
    kind, *optional = get_args(field.type) or [field.type]
    return None if optional and not text else kind(text)


def read_rows(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        records = list(csv.DictReader(file))
    rows = []
    for line, record in enumerate(records, start=2):
        try:
            if int(record["format"]) > FORMAT:
                raise ValueError(f"its format is {record['format']}, and this code reads {FORMAT}")
            rows.append(Row(*(_value(field, record[name]) for name, field in _COLUMNS.items())))
        except KeyError as error:
            raise ValueError(f"{path} is no results file: it has no column {error}") from None
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
    return rows


def write_text(path: Path, text: str) -> None:
    """Whole or not at all: a run may be killed at any moment."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


class Results:
    """A GPU's results file. A case that runs again replaces its own rows and no others."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows = read_rows(path) if path.exists() else []

    def add(self, rows: Iterable[Row]) -> None:
        fresh = [self._with_floor(row) for row in rows]
        keys = {row.key for row in fresh}
        kept = [row for row in self.rows if row.key not in keys]
        self.rows = sorted(kept + fresh, key=lambda row: row.key)
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(_COLUMNS)
        for row in self.rows:
            values = dataclasses.astuple(row)
            writer.writerow(f"{v:.6g}" if isinstance(v, float) else v for v in values)
        write_text(self.path, text.getvalue())

    def _with_floor(self, row: Row) -> Row:
        """The longer of moving its bytes and doing its matmuls, at the measured ceilings."""
        ceilings = {other.op: other for other in self.rows if other.op in (COPY, MATMUL)}
        if row.floor_us or row.op in ceilings or len(ceilings) < 2 or not (row.bytes or row.flops):
            return row
        copy, matmul = ceilings[COPY], ceilings[MATMUL]
        assert copy.bytes and matmul.flops
        moving = (row.bytes or 0) / copy.bytes * copy.median_us
        multiplying = (row.flops or 0) / matmul.flops * matmul.median_us
        return dataclasses.replace(row, floor_us=max(moving, multiplying))
