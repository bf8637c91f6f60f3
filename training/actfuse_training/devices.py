"""Choosing the device of a run, and its default precision."""

import functools
import os
import warnings

import torch

from actfuse_training.config import Precision


@functools.cache
def _cuda_failure() -> str | None:
    """Why CUDA could not start, such as an old driver. None if it did, or if there is no GPU."""
    # torch gives the reason as a warning, and only on the first call in a process.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    return None if available or not caught else " ".join(str(caught[0].message).split())


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=3)


def choose_device(name: str | None) -> torch.device:
    """The named device, or else this rank's GPU, or else the CPU."""
    if name == "cpu":
        return torch.device("cpu")
    kind, _, index = (name or "cuda").partition(":")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise ValueError(f"--device is {name!r}, but must be cpu, cuda or cuda:N")
    if failure := _cuda_failure():
        if name:
            raise ValueError(f"the GPU cannot be used: {failure}")
        _warn_once(f"running on the CPU, because the GPU cannot be used: {failure}")
    if not name and not torch.cuda.is_available():
        return torch.device("cpu")
    number = int(index or os.environ.get("LOCAL_RANK", "0"))
    if number >= torch.cuda.device_count():
        raise ValueError(f"there is no cuda:{number}: {torch.cuda.device_count()} GPUs are visible")
    return torch.device("cuda", number)


def default_precision(device: torch.device) -> Precision:
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
