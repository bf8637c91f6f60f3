"""Versioned JSON and safetensors files, written atomically and loaded without unpickling."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from actfuse.files import atomic_write

VERSION = 1
_HEADER_KEY = "actfuse"


def save_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as temporary:
        temporary.write_bytes(content)


def _parse(text: str | bytes, path: Path, newest: int = VERSION) -> dict[str, Any]:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if not isinstance(record, dict) or not isinstance(record.get("version"), int):
        raise ValueError(f"{path} was not written by actfuse: it has no format version")
    if record["version"] > newest:
        raise ValueError(
            f"{path} has format version {record['version']}, and this actfuse reads up to "
            f"{newest}: upgrade actfuse"
        )
    return record


def save_json(path: Path, record: Mapping[str, Any], version: int = VERSION) -> None:
    text = json.dumps({"version": version, **record}, indent=2, allow_nan=False)
    save_bytes(path, f"{text}\n".encode())


def load_json(path: Path, newest_version: int = VERSION) -> dict[str, Any]:
    return _parse(path.read_bytes(), path, newest_version)


def _checksum(tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> int:
    total = zlib.crc32(json.dumps(header).encode())
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return total


def save_tensors(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    # Copies, because safetensors refuses tensors that share storage.
    copies = {name: t.detach().to("cpu", copy=True).contiguous() for name, t in tensors.items()}
    header = {"version": VERSION, **header}
    metadata = {_HEADER_KEY: json.dumps(header | {"crc32": _checksum(copies, header)})}
    save_bytes(path, safetensors.torch.save(copies, metadata))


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
    header = _parse(metadata[_HEADER_KEY], path)
    if "crc32" in header:
        if header.pop("crc32") != _checksum(tensors, header):
            raise ValueError(f"{path} is damaged: its contents do not match its checksum")
    elif _has_zeroed_end(tensors, header):
        raise ValueError(f"{path} is damaged: its end has been overwritten with zeros")
    return tensors, header


def _has_zeroed_end(tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> bool:
    """For the files of 0.1.0, which have no checksum. A copy that was cut short can end in zeros,
    and the last tensor of a run's checkpoint or model is always a randomly initialised weight."""
    from_a_run = "records" in header or "data" in header.get("notes", {})
    # safetensors orders a file by type, widest first, and then by name.
    names = [name for name, tensor in tensors.items() if tensor.dtype == torch.float32]
    return from_a_run and bool(names) and not tensors[max(names)].flatten()[-2:].any()


def layout_differences(found: Mapping[str, Tensor], needed: Mapping[str, Tensor]) -> list[str]:
    """How two state_dicts differ in their names and shapes."""
    differences = [f"{name} is missing" for name in needed if name not in found]
    differences += [f"{name} is unexpected" for name in found if name not in needed]
    return differences + [
        f"{name} has shape {tuple(found[name].shape)}, not {tuple(tensor.shape)}"
        for name, tensor in needed.items()
        if name in found and found[name].shape != tensor.shape
    ]


def require_same_layout(
    found: Mapping[str, Tensor], needed: Mapping[str, Tensor], path: Path
) -> None:
    if differences := layout_differences(found, needed):
        more = f"; and {len(differences) - 3} more" if len(differences) > 3 else ""
        raise ValueError(f"{path} does not fit the model: {'; '.join(differences[:3])}{more}")
