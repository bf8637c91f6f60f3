"""Prints, as JSON, what the compiler makes of a group of kernels. Run by test_compiled.py.

It is a script because a process that interprets Triton cannot also compile it.
"""

import json
import sys

import torch
import triton

from actfuse import offline
from actfuse.dispatch.candidates import candidates, forward_paths
from actfuse.dispatch.examples import example_spec
from actfuse.dispatch.tables import layer_key


def bias_act(acts, dtype):
    for act in acts:
        for launch in offline.bias_act_launches(act, getattr(torch, dtype)):
            yield act, launch


def layer(act, dtype, x_dtype, shape, arch, paths=("whole", "recompute", "epilogue"), **flags):
    rows, width, hidden = shape
    op, flags["storage_dtype"] = flags.pop("op", "mlp"), getattr(torch, x_dtype)
    found = example_spec(op, act, width, hidden, getattr(torch, dtype), **flags)
    for backward, steps in enumerate(candidates(found, arch)):
        for step in (step for step in steps if step.path in paths):
            # The epilogue's backward reads z, or makes it again after a whole-MLP forward.
            both = backward and step.path == "epilogue" and "whole" in forward_paths(found)
            for keeps_z in (True, False) if both else (True,):
                options = {"backward": bool(backward), "keeps_z": keeps_z}
                for launch in offline.layer_launches(found, rows, step, **options):
                    yield f"{layer_key(found)} {step}", launch


def main(jobs):
    report = []
    for job in jobs:
        arch, kind, only = job["arch"], job.pop("kind"), tuple(job.pop("only", [""]))
        launches = layer(**job) if kind == "layer" else bias_act(job["acts"], job["dtype"])
        for label, launch in launches:
            if not launch.name.startswith(only):
                continue
            found = offline.resources(launch, arch)
            per_element = found.instructions_per_element if found.elements else None
            report.append(
                found._asdict() | {"label": label, "arch": arch, "per_element": per_element}
            )
    json.dump({"triton": triton.__version__, "kernels": report}, sys.stdout)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
