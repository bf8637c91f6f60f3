"""Plan tables: the plans that the search chose, as one JSON file for each model of GPU."""

import functools
import json
import warnings
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import torch
import triton

from actfuse.cache import cache_dir
from actfuse.dispatch import devices
from actfuse.dispatch.plans import Plan
from actfuse.files import atomic_write
from actfuse.spec import AnySpec, AttentionSpec

VERSION = 1
_PACKAGE = Path(__file__).parents[1]
SHIPPED = _PACKAGE / "tables"

PlanPair = tuple[Plan, Plan]  # for few rows, and for many
Table = dict[str, PlanPair]  # by `layer_key`


@functools.cache
def layer_key(spec: AnySpec) -> str:
    """Layers with the same key share their plans. It leaves out what barely affects the time."""
    if isinstance(spec, AttentionSpec):
        sizes = f"{spec.tokens}x{spec.heads}x{spec.head_width}"
        bias = "" if spec.bias_dtype is None else " trained-bias" if spec.trains_bias else " bias"
        return f"attention {sizes} {spec.dtype}{bias}".replace("torch.", "")
    flags = {
        "gated": spec.gated,
        "normed" if spec.norm == "layer" else str(spec.norm): spec.norm is not None,
        "residual" if spec.residual else "no-residual": spec.residual != (spec.norm is not None),
        "scaled": spec.dtypes.scale is not None,
        "transposed": spec.transposed,
    }
    sizes = f"{spec.width}x{spec.hidden}x{spec.out_width if spec.has_fc2 else 0}"
    types = f"{spec.dtypes.x}>{spec.dtype}".replace("torch.", "")
    return " ".join([sizes, types, *(name for name, on in flags.items() if on), spec.act.name])


def source_digest(package: Path) -> str:
    """A hash of all the code that could change a timing."""
    folders = ("kernels", "activations", "dispatch")
    sources = sorted(path for folder in folders for path in (package / folder).rglob("*.py"))
    return sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


@functools.cache
def _build_name() -> str:
    return f"torch-{torch.__version__}-triton-{triton.__version__}-{source_digest(_PACKAGE)}"


def table_path(device: torch.device) -> Path:
    """This machine's table. A copy in `SHIPPED` serves every GPU of the same name."""
    return cache_dir() / "plans" / _build_name() / f"{devices.device_name(device)}.json"


def read_table(path: Path) -> Table:
    """Raises `ValueError` if the file is damaged or has another version."""
    try:
        content = json.loads(path.read_bytes())
        if content["version"] != VERSION:
            raise ValueError(f"it has version {content['version']}, and this code reads {VERSION}")
        return {key: (Plan.parse(a), Plan.parse(b)) for key, (a, b) in content["plans"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot read the plan table {path}: {error}") from error


def write_table(path: Path, table: Table) -> None:
    content = {"version": VERSION, "plans": {key: list(map(str, table[key])) for key in table}}
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as temporary:
        temporary.write_text(json.dumps(content, indent=1, sort_keys=True) + "\n")


def _read_or_empty(path: Path) -> Table:
    """Nothing is lost with a table that cannot be read: the search fills a new one."""
    with suppress(OSError, ValueError):
        return read_table(path)
    return {}


def stored_plans(spec: AnySpec, device: torch.device) -> PlanPair | None:
    path = table_path(device)
    return (_read_or_empty(SHIPPED / path.name) | _read_or_empty(path)).get(layer_key(spec))


def store_plans(spec: AnySpec, device: torch.device, plans: PlanPair) -> None:
    path = table_path(device)
    try:
        write_table(path, _read_or_empty(path) | {layer_key(spec): plans})
    except OSError as error:
        warnings.warn(f"actfuse will search again in each process: {error}", stacklevel=1)
