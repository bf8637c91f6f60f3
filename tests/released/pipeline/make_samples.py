"""Writes the samples in this folder. Run it here, with actfuse 0.1.0 (c2382f7) on the path."""

import io
import lzma
import platform
import shutil
import signal
from pathlib import Path

import torch

from actfuse_models import create_model
from actfuse_training.cli import main
from actfuse_training.monitor import ProgressBar
from actfuse_training.run_folder import read_metrics

SMALL = ["--depth", "1", "--device", "cpu"]
TWO_EPOCHS = ["finetune", *SMALL, "--act", "prelu", "--batch-size", "512", "--epochs", "2"]

# A finished run, and the same run stopped after its first epoch.
main([*TWO_EPOCHS, "--out", "finished"])
with_epoch = ProgressBar.epoch
ProgressBar.epoch = lambda *_: signal.raise_signal(signal.SIGTERM)
main([*TWO_EPOCHS, "--out", "interrupted"])
ProgressBar.epoch = with_epoch
assert len(read_metrics(Path("interrupted"))) == 1

study = "study --act gelu --act mish --seeds 1 --batch-size 16 --max-steps 2 --eval-images 40"
main([*study.split(), *SMALL, "--out", "study"])

# Pickled models, with weights that repeat so that they compress.
images = torch.linspace(-1, 1, 2 * 3 * 8 * 8).view(2, 3, 8, 8).mul(40).sin()
pickled = {"images": images, "models": []}
for arch, fused in (("vit", False), ("cait", False), ("swin", False), ("vit", True)):
    model = create_model(arch, act="mish", fused=fused, preset="tiny", img_size=8).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_((torch.arange(weight.numel()) * 7 % 23 - 11).view_as(weight) / 64)
        pickled["models"].append((model, model(images)))
torch.save(pickled, file := io.BytesIO())
Path("models.pt.xz").write_bytes(lzma.compress(file.getvalue()))

# Drop what can be made again or is not read, and what tells of this machine.
shutil.rmtree("study/figures")
for pattern in ("finished/checkpoint*", "study/**/*.safetensors", "study/re*.*", "**/.lock"):
    for path in list(Path().glob(pattern)):
        path.unlink()
for path in list(Path().glob("**/events.*")):
    path.unlink()
for path in Path().glob("**/*.json"):
    text = path.read_text().replace(f"{Path.cwd()}/", "/")
    path.write_text(text.replace(platform.platform(terse=True), "Linux"))
