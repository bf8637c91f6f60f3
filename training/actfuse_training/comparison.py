"""The kernels against eager mode: activations, gradients, and two whole runs side by side."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import actfuse
from actfuse.accuracy import ActivationErrors, activation_errors
from actfuse.activations import get_activation
from actfuse_training.config import Precision, RunConfig
from actfuse_training.distributed import choose_device, launched_ranks
from actfuse_training.gradient_check import GradientCheck, check_gradients
from actfuse_training.monitor import Monitor
from actfuse_training.run import dataset_for, run_phase
from actfuse_training.run_folder import Record, holds_run, read_metrics
from actfuse_training.step import DTYPES, default_precision

SIDES = ("fused", "eager")


@dataclasses.dataclass(frozen=True)
class Side:
    """One side's results and per-step losses, by phase. A phase that did not run is absent."""

    results: dict[str, Record]
    losses: dict[str, list[float]]


class Comparison:
    """`config` describes the fine-tuning run. `pretrain_epochs=0` leaves DINO out."""

    def __init__(self, config: RunConfig, *, pretrain_epochs: int | None = None) -> None:
        if launched_ranks() > 1:
            raise ValueError("compare runs in one process: start it without torchrun")
        self.device = choose_device(config.device)
        if actfuse.backend(self.device) == "eager":
            raise ValueError("with no GPU, compare needs Triton's interpreter: TRITON_INTERPRET=1")
        self.act = get_activation(config.act).name
        self.precision = config.precision or default_precision(self.device)
        finetune = config.replace(phase="finetune", compile=False, precision=self.precision)
        self.configs = [finetune]
        if pretrain_epochs != 0:
            epochs = pretrain_epochs or config.epochs
            self.configs.insert(0, finetune.for_pretraining().replace(epochs=epochs))
        self.dataset = dataset_for(config)

    def activation_errors(self) -> dict[str, dict[Precision, ActivationErrors]]:
        """Every built-in activation's, and the run's own, in fp32 and in one 16-bit type."""
        types: list[Precision] = ["fp32", "fp16" if self.precision == "fp32" else self.precision]
        return {
            act: {name: activation_errors(act, DTYPES[name], self.device) for name in types}
            for act in dict.fromkeys([*actfuse.list_activations(), self.act])
        }

    def gradient_checks(self) -> Iterator[GradientCheck]:
        """Each phase in fp32, where the bound is tightest, and in the precision of the runs."""
        precisions: list[Precision] = ["fp32", self.precision]
        for config in self.configs:
            for precision in dict.fromkeys(precisions):
                yield check_gradients(config, self.dataset, precision)

    def train(
        self, side: str, out: Path, *, resume: bool, overwrite: bool, monitor: Monitor | None = None
    ) -> Side:
        """DINO, then fine-tuning. A seed gives both sides the same weights, batches and draws."""
        outcome, pretrained = Side({}, {}), None
        for config in self.configs:
            folder = _folder(out, side, config.phase)
            config = config.replace(fused_act=side == "fused", pretrained=pretrained)
            result = run_phase(
                config,
                folder,
                resume=resume,
                overwrite=overwrite,
                dataset=self.dataset,
                monitor=monitor,
            )
            outcome.results[config.phase] = result
            epochs = read_metrics(folder)
            outcome.losses[config.phase] = [loss for e in epochs for loss in e["step_losses"]]
            if result["status"] != "completed":
                break
            pretrained = str(folder)
        return outcome


def _folder(out: Path, side: str, phase: str) -> Path:
    return out / side / "pretrain" if phase == "pretrain" else out / side


def holds_comparison(out: Path) -> bool:
    return any(holds_run(_folder(out, s, p)) for s in SIDES for p in ("pretrain", "finetune"))


def largest_loss_difference(fused: Side, eager: Side, phase: str) -> float | None:
    """Over the steps that both sides finished."""
    pairs = zip(fused.losses.get(phase, []), eager.losses.get(phase, []), strict=False)
    return max((abs(ours - theirs) for ours, theirs in pairs), default=None)
