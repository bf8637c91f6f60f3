"""`python tests/emulator`, and a training run under it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from actfuse_training.cli import main
from actfuse_training.run_folder import read_result

COMMAND = [sys.executable, Path(__file__).parent]
SCRIPT = """
import sys, torch, actfuse
x = torch.linspace(-1, 1, 40 * 128).view(40, 128).bfloat16()
assert torch.equal(actfuse.bias_act(x, None, "relu"), x.relu())
print(__name__, actfuse.backend("cpu"), *sys.argv[1:])
sys.exit(3)
"""


def test_it_runs_a_module_and_writes_the_counts(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    arguments = ["--arch", "80", "--counts=counts.json", "-m", "job", "--arch", "x"]
    done = subprocess.run([*COMMAND, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "__main__ triton-emulator --arch x\n"), done.stderr
    (counts,) = json.loads((tmp_path / "counts.json").read_text())
    assert counts.pop("instructions") > 100
    moved = {"bytes_loaded": 2 * 40 * 128, "bytes_stored": 2 * 40 * 128}
    assert counts == {"kernel": "bias_act_forward_kernel", "programs": 2, "barriers": 0, **moved}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["none.py"], "no script"),
        (["--counts", "a/b", "-c", ""], "no folder"),
    ],
)
def test_mistakes_are_named(arguments, message, tmp_path):
    done = subprocess.run([*COMMAND, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.emulator
def test_a_run_trains_on_the_compiled_kernels_and_reports_no_speed(gpu, tmp_path):
    options = "--depth 1 --max-steps 1 --batch-size 2 --eval-images 10 --precision bf16 --fused-act"
    assert main(["finetune", *options.split(), "--out", str(tmp_path / "run")]) == 0
    result = read_result(tmp_path / "run")
    assert {"whole_backward_kernel", "attention_backward_kernel"} < {c.kernel for c in gpu.launches}
    assert result["backend"] == "triton-emulator"
    assert result["images_per_second"] is result["train_seconds"] is None
