"""Files that are whole or absent, carry a version, and load without unpickling anything."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

VERSION = 1
_HEADER_KEY = "actfuse"


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def write_atomically(path: Path, content: bytes) -> None:
    """After a crash or a full disk, `path` holds what it held before."""
    partial = partial_path(path)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from error


def _parse(text: str | bytes, path: Path) -> dict[str, Any]:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if not isinstance(record, dict) or not isinstance(record.get("version"), int):
        raise ValueError(f"{path} was not written by actfuse: it has no format version")
    if record["version"] > VERSION:
        raise ValueError(
            f"{path} has format version {record['version']}, and this actfuse reads up to "
            f"{VERSION}: upgrade actfuse"
        )
    return record


def save_json(path: Path, record: Mapping[str, Any]) -> None:
    text = json.dumps({"version": VERSION, **record}, indent=2, allow_nan=False)
    write_atomically(path, f"{text}\n".encode())


def load_json(path: Path) -> dict[str, Any]:
    return _parse(path.read_bytes(), path)


def save_tensors(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    # Copies, because safetensors refuses tensors that share storage.
    copies = {name: t.detach().to("cpu", copy=True).contiguous() for name, t in tensors.items()}
    metadata = {_HEADER_KEY: json.dumps({"version": VERSION, **header})}
    write_atomically(path, safetensors.torch.save(copies, metadata))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, on the CPU, and the header that `save_tensors` was given."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file ({error})") from error
    if _HEADER_KEY not in metadata:
        raise ValueError(f"{path} was not written by actfuse: it records no architecture")
    return tensors, _parse(metadata[_HEADER_KEY], path)


def require_same_layout(
    found: Mapping[str, Tensor], needed: Mapping[str, Tensor], path: Path
) -> None:
    """Tensors pair by name and shape, and none is ever left out in silence."""
    faults = [f"{name} is missing" for name in needed if name not in found]
    faults += [f"{name} is unexpected" for name in found if name not in needed]
    faults += [
        f"{name} has shape {tuple(found[name].shape)}, not {tuple(tensor.shape)}"
        for name, tensor in needed.items()
        if name in found and found[name].shape != tensor.shape
    ]
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise ValueError(f"{path} does not fit the model: {'; '.join(faults[:3])}{more}")
