"""What a device can run, and whether this machine has what Triton needs."""

import functools
import os
import re
import shutil
import sysconfig
import warnings
from pathlib import Path

import torch
import triton

from actfuse._private import constant_for_dynamo
from actfuse.kernels.launch import INTERPRETED

OLDEST_ARCHITECTURE = 80  # Ampere: the first with bf16, and with room for the matmul kernels' tiles


@constant_for_dynamo
def backend(device: torch.device | str) -> str:
    """What the ops run on `device`: `triton`, `triton-interpreter` or `eager`.

    Under tests/emulator, which stands in for a GPU, the CPU's backend is `triton-emulator`.
    """
    return _backend(device)


@functools.cache
def _backend(name: torch.device | str) -> str:
    device = torch.device(name)
    if INTERPRETED:
        return "triton-interpreter" if device.type in ("cpu", "cuda") else "eager"
    arch = architecture(device)
    if arch is None:
        return "triton" if device.type == "cuda" else "eager"
    if arch < OLDEST_ARCHITECTURE:
        warnings.warn(
            f"actfuse runs eager PyTorch on {device}: its kernels need sm_{OLDEST_ARCHITECTURE} "
            f"(Ampere) or later, and this GPU is sm_{arch}",
            stacklevel=1,
        )
        return "eager"
    _require_c_toolchain()
    return "triton" if device.type == "cuda" else "triton-emulator"


def architecture(device: torch.device) -> int | None:
    """The compute capability, such as 90 for sm_90, or None if there is no such GPU."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def device_name(device: torch.device) -> str:
    """The GPU's name, in a form that suits a file name."""
    return re.sub(r"[^a-z0-9]+", "-", torch.cuda.get_device_name(device).lower()).strip("-")


def _require_c_toolchain() -> None:
    """Triton builds its launcher as a Python extension. This looks where Triton will look."""
    if triton.knobs.build.impl is not None:
        return
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        raise OSError(
            f"Triton needs a C compiler to launch kernels, and {' or '.join(compilers)} was not "
            "found: install gcc, or set CC"
        )
    # Debian's own scheme points into /usr/local, where the headers are not.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    extra = os.pathsep.join(os.environ.get(name, "") for name in ("CPATH", "C_INCLUDE_PATH"))
    folders = [sysconfig.get_path("include", scheme), *filter(None, extra.split(os.pathsep))]
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        raise OSError(
            f"Triton needs Python.h to launch kernels, and it is not in {folders[0]}: install "
            "Python's headers (python3-dev on Debian and Ubuntu)"
        )
