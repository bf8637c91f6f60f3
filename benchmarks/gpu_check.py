"""Tests and times actfuse on a GPU for a set number of minutes, the most important first.

It runs from a bare checkout, with nothing installed. docs/benchmarks.md describes what it writes.
"""

import argparse
import os
import signal
import sys
import time
from fnmatch import fnmatchcase
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = [str(ROOT / name) for name in ("benchmarks", "kernels", "models", "training")]
STAGES = (
    "tests",
    "study",
    "attention",
    "training",
    "bias_act",
    "formulas",
    "fuse",
    "shapes",
    "profile",
    "start",
)
GIB_PER_WORKER = 4
SECONDS_TO_FINISH = 10


def _positive(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"must be more than 0, found {text}")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--minutes", type=_positive, default=9, help="end within this time (default: 9)")
    add("--out", type=Path, default=Path("runs/gpu_check"), help="default: runs/gpu_check")
    add("--stages", nargs="+", choices=STAGES, default=STAGES, help="run these, in this order")
    add("--only", nargs="+", default=["*"], metavar="GLOB", help="of those, the jobs so named")
    add(
        "--resume",
        action="store_true",
        help="leave out the jobs and tests that have passed in --out",
    )
    add("--seed", type=int, default=0, help="draws the untuned shapes (default: 0)")
    add("--workers", type=_positive, help="default: one for each core, as far as memory allows")
    add("--commit", help="to record, if the checkout has no history")
    add("--list", action="store_true", help="name the jobs, and run none")
    add("--rehearse", action="store_true", help="without a GPU, on tiny shapes, timing nothing")
    return parser


def main(arguments: list[str] | None = None) -> int:
    started, parser = time.monotonic(), _parser()
    options = parser.parse_args(arguments)
    # For the workers too, and before Triton is imported.
    os.environ["TRITON_INTERPRET"] = "1" if options.rehearse else "0"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*SOURCES, os.getenv("PYTHONPATH")]))
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    sys.path[:0] = SOURCES

    import torch

    if not (options.rehearse or options.list or torch.cuda.is_available()):
        parser.error("there is no CUDA GPU: --rehearse runs the same steps without one")

    from harness import jobs, stock
    from harness.check import Check
    from harness.machine import Gpu, Rehearsal

    workers = stock.cores()
    if torch.cuda.is_available():
        memory = torch.cuda.get_device_properties(0).total_memory
        workers = min(workers, memory // (GIB_PER_WORKER * 2**30))
    workers = max(1, int(options.workers or workers))
    check = None
    if not options.list:
        machine = (Rehearsal if options.rehearse else Gpu)(print)
        try:
            check = Check(options.out, machine, options.commit, resume=options.resume)
        except (OSError, ValueError) as error:
            parser.error(str(error))
    # Beside other stages the tests take half the workers, so that slow compilations can start.
    shards = workers if set(options.stages) == {jobs.TESTS} else max(1, workers // 2)
    passed = check.passed_tests if check else frozenset()
    staged = jobs.staged_jobs(options.seed, shards, passed, options.rehearse)
    chosen = [
        job
        for stage in dict.fromkeys(options.stages)
        for job in staged[stage]
        if any(fnmatchcase(job.name, pattern) for pattern in options.only)
    ]
    if not chosen:
        parser.error(f"no job of these stages matches {' '.join(options.only)}: see --list")
    if check is None:
        print(*(job.name for job in chosen), sep="\n")
        return 0

    chosen = [job for job in chosen if job.name not in check.passed]
    threads = stock.cores() // max(1, min(workers, len(chosen)))
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(max(1, threads))
    deadline = started + max(60 * options.minutes - SECONDS_TO_FINISH, 30 * options.minutes)
    try:
        check.run([jobs.ceilings_job(options.rehearse), *chosen], workers, deadline)
    except KeyboardInterrupt:
        print("Interrupted.")
    print(check.summary())
    return int(bool(check.failures))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
