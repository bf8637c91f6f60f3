"""An op's tensors travel by name, so a new one can be added without touching the rest."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import actfuse

PROGRAM = """
import torch, actfuse
from actfuse.kernels.launch import record_launches
assert "unused" in actfuse.spec.Tensors._fields
mlp, norm, x = actfuse.FusedMlp(16, 32), torch.nn.LayerNorm(16), torch.randn(3, 16)
gradient = lambda y: torch.autograd.grad(y.square().sum(), mlp.fc1.weight)
expected = gradient(x + mlp.fc2(mlp.act(mlp.fc1(norm(x)))))
for path in ("whole", "epilogue", "simple"):
    with actfuse.force_path(path), record_launches() as launches:
        torch.testing.assert_close(gradient(mlp.residual(x, norm)), expected)
        with torch.device("cpu"):  # a mode, under which the call goes through the operator
            torch.testing.assert_close(gradient(mlp.residual(x, norm)), expected)
    assert launches
"""


def test_an_unused_field_breaks_nothing(tmp_path):
    shutil.copytree(Path(actfuse.__file__).parent, tmp_path / "actfuse")
    spec = tmp_path / "actfuse/spec.py"
    last = "    keep: Any = None\n"
    spec.write_text(spec.read_text().replace(last, f"{last}    unused: Any = None\n"))
    env = os.environ | {"PYTHONPATH": str(tmp_path), "TRITON_INTERPRET": "1"}
    run = subprocess.run([sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
