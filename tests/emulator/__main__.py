"""Runs a Python program with CPU tensors going through actfuse's compiled kernels.

It gives values and counts, and never a speed. docs/testing.md says what it checks.
"""

import argparse
import dataclasses
import json
import os
import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
USAGE = "python tests/emulator [--arch 90] [--counts FILE] (SCRIPT | -m MODULE | -c CODE) [ARG ...]"


def parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our options, and Python's arguments, which start at the first word that is not ours."""
    parser = argparse.ArgumentParser(usage=USAGE, description=__doc__, allow_abbrev=False)
    parser.add_argument("--arch", type=int, default=90, help="80, 86, 89, 90 or 120 (default: 90)")
    parser.add_argument("--counts", type=Path, metavar="FILE", help="write each launch's counts")
    ours = 0
    while ours < len(arguments) and arguments[ours].startswith(("--", "-h")):
        ours += 1 if "=" in arguments[ours] else 2
    options, python = parser.parse_args(arguments[:ours]), arguments[ours:]
    if not python or python in (["-m"], ["-c"]):
        parser.error("name a script, a module or some code to run")
    if python[0] not in ("-m", "-c") and not Path(python[0]).exists():
        parser.error(f"there is no script at {python[0]}")
    if options.counts is not None:
        options.counts = options.counts.absolute()  # the program may change folder
        if not options.counts.parent.is_dir():
            parser.error(f"--counts: there is no folder {options.counts.parent}")
    return options, python


def run_as_python_would(arguments: list[str]) -> None:
    first, *rest = arguments
    sys.path[0] = os.getcwd() if first in ("-m", "-c") else str(Path(first).resolve().parent)
    if first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = ["-c", *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv = arguments
        runpy.run_path(first, run_name="__main__")


def main() -> None:
    options, python = parse(sys.argv[1:])
    os.environ["TRITON_INTERPRET"] = "0"  # before Triton is imported
    sys.path += [str(ROOT / name) for name in ("kernels", "models", "training")]
    from ptx_emulator import gpu

    try:
        launches = gpu.install(options.arch).launches
    except ValueError as error:
        sys.exit(f"error: {error}")
    try:
        run_as_python_would(python)
    finally:
        if options.counts is not None:
            records = [dataclasses.asdict(counts) for counts in launches]
            options.counts.write_text(json.dumps(records, indent=1) + "\n")


if __name__ == "__main__":
    main()
