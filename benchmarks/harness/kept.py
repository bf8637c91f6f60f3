"""Prints, as JSON, the bytes that each path keeps per token. Run it with TRITON_INTERPRET=1."""

import json

from harness.catalogue import CUSTOM, STUDY
from harness.comparison import kept_bytes
from harness.op_cases import OpCase


def count(op: str, act: str) -> dict[str, float]:
    case = OpCase(op, act, STUDY[0]._replace(rows=16))
    inputs, counts = case.draw("cpu"), {}
    for name, impl in {"eager": case.eager(), **case.fused_paths()}.items():
        with impl.context():
            counts[name] = kept_bytes(impl.call, inputs)
    return counts


if __name__ == "__main__":
    cases = [*(("mlp", act) for act in ("gelu", *CUSTOM)), ("gated_mlp", "silu")]
    print(json.dumps({" ".join(case): count(*case) for case in cases}))
