"""What only real processes show: kill -9, the folder's lock, and torchrun."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch

from actfuse_models import storage
from actfuse_training.cli import main
from actfuse_training.distributed import World
from actfuse_training.run_folder import CHECKPOINT, METRICS, read_metrics, read_result

SEVERAL_COMMANDS = """
import json, os, sys
from actfuse_models import storage
from actfuse_training.cli import main
if os.environ["RANK"] != "0":
    storage.save_bytes = None
*commands, refused = json.loads(sys.argv[1])
assert [main(command) for command in commands] == [0] * len(commands)
assert main(refused) == 2
"""


@pytest.mark.skipif(os.environ["TRITON_INTERPRET"] != "1", reason="needs Triton's interpreter")
def test_a_killed_fused_run_resumes_to_the_same_bits(quick_options, child_env, tmp_path, capsys):
    command = ["pretrain", *quick_options, "--fused-act", "--depth", "1", "--epochs", "4", "--out"]
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    del child_env["TRITON_INTERPRET"]  # the command must switch it on by itself
    child = subprocess.Popen(
        [sys.executable, "-m", "actfuse_training", *command, killed],
        env=child_env,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        while not ((killed / METRICS).exists() and len(read_metrics(killed)) >= 2):
            assert child.poll() is None, child.stderr.read()
            time.sleep(0.005)
        child.send_signal(signal.SIGSTOP)
        assert main(["pretrain", "--resume", "--device", "cpu", "--out", str(killed)]) == 2
        assert "another process is using" in capsys.readouterr().err
    finally:
        child.kill()
    assert "On the CPU, the kernels run in Triton's interpreter" in child.communicate()[1]
    assert read_result(killed) is None

    assert main(["pretrain", "--resume", "--device", "cpu", "--out", str(killed)]) == 0
    assert main([*command, str(whole)]) == 0
    assert read_result(killed)["backend"] == "triton-interpreter"
    assert (killed / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_two_ranks_match_one_process(kind, digits_file, child_env, tmp_path):
    """The centre is among the states: one that is not reduced collapses only on several GPUs."""
    if kind == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")

    def commands(name):
        options = f"--batch-size 16 --img-size 8 --epochs 2 --device {kind} --precision fp32"
        shared = ["--data", digits_file, *options.split()]
        tiny = [*shared, "--preset", "tiny"]
        dino, tuned = (str(tmp_path / name / phase) for phase in ("pretrain", "finetune"))
        tune = ["finetune", *tiny, "--pretrained", dino, "--out", tuned]
        # Small images and steps, under the paper's augmentation: it mixes images in pairs.
        paper = ["--preset", "paper", "--depth", "1", "--no-compile", "--out", tuned + "-paper"]
        return [["pretrain", *tiny, "--out", dino], tune, ["finetune", *shared, *paper], tune]

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (script := tmp_path / "commands.py").write_text(SEVERAL_COMMANDS)
    torchrun = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    ranks = subprocess.run(
        [sys.executable, *torchrun.split(), script, json.dumps(commands("two"))],
        env=child_env | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert ranks.returncode == 0, ranks.stderr
    assert ranks.stdout.count("Saved in") == 3
    assert [main(command) for command in commands("one")[:-1]] == [0, 0, 0]

    for phase in ("pretrain", "finetune", "finetune-paper"):
        two, one = (tmp_path / name / phase for name in ("two", "one"))
        assert read_result(two)["ranks"] == 2 and read_result(two)["test_images"] == 31
        for ours, theirs in zip(read_metrics(two), read_metrics(one), strict=True):
            del ours["time"], theirs["time"]
            assert ours.pop("step_losses") == pytest.approx(theirs.pop("step_losses"), rel=1e-4)
            assert ours.pop("stalled_layers") == theirs.pop("stalled_layers")
            for layer, expected in zip(
                ours.pop("saturation"), theirs.pop("saturation"), strict=True
            ):
                assert layer.pop("layer") == expected.pop("layer")
                assert layer == pytest.approx(expected, rel=1e-3, abs=1e-3)
            assert ours == pytest.approx(theirs, rel=1e-3)
        states = [storage.load_tensors(path / CHECKPOINT)[0] for path in (two, one)]
        for name, expected in states[1].items():
            # A key's bias has no gradient but rounding noise, which AdamW scales up to full steps.
            if not name.endswith("qkv.bias"):
                error = (states[0][name] - expected).double().norm()
                assert error <= 1e-3 * expected.double().norm(), name


def test_ranks_take_different_rows_of_the_global_batch():
    worlds = [World(torch.device("cpu"), rank, 2) for rank in range(2)]
    assert [world.local_rows(8) for world in worlds] == [slice(0, 4), slice(4, 8)]
    with pytest.raises(ValueError, match="multiple of 4"):
        worlds[0].local_rows(6)
