"""The kernels against eager mode: activations, layers, gradients, and two runs side by side."""

import dataclasses
import math
import statistics
from pathlib import Path

import actfuse
from actfuse.accuracy import ActivationErrors, activation_errors
from actfuse.activations import get_activation
from actfuse.dispatch.selection import record_layers
from actfuse.layer_check import LayerCheck, check_layers, without_tf32
from actfuse_training.config import Phase, Precision, RunConfig
from actfuse_training.distributed import choose_device, launched_ranks
from actfuse_training.gradient_check import GradientCheck, check_gradients
from actfuse_training.monitor import Monitor
from actfuse_training.run import dataset_for, run_phase
from actfuse_training.run_folder import Record, holds_run, read_metrics
from actfuse_training.step import DTYPES, default_precision

SIDES = ("fused", "eager")
# Bounds on the difference between the two sides' losses, as a share of the phase's first loss.
# Rounding drives any two runs apart, so only the first steps can be held to a tight one.
EARLY_STEPS = 10
EARLY_BOUNDS: dict[Precision, float] = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 3e-2}
EPOCH_BOUND = 0.1


@dataclasses.dataclass(frozen=True)
class Side:
    """One side's results and losses, by phase. A phase that did not run is absent."""

    results: dict[str, Record]
    losses: dict[str, list[list[float]]]  # by epoch and step


@dataclasses.dataclass(frozen=True)
class LossCheck:
    phase: Phase
    compared: str
    difference: float
    bound: float

    @property
    def passed(self) -> bool:
        return self.difference <= self.bound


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
        """The run's own activation's and every built-in one's, in fp32 and in one 16-bit type."""
        types: list[Precision] = ["fp32", "fp16" if self.precision == "fp32" else self.precision]
        return {
            act: {name: activation_errors(act, DTYPES[name], self.device) for name in types}
            for act in dict.fromkeys([self.act, *actfuse.list_activations()])
        }

    def gradient_checks(self) -> tuple[list[GradientCheck], list[LayerCheck]]:
        """Each phase in fp32, where the bound is tightest, and in the precision of the runs.

        Those take one plan for each layer. The second list checks the layers on their other plans.
        """
        precisions: list[Precision] = ["fp32", self.precision]
        with record_layers() as layers:
            models = [
                check_gradients(config, self.dataset, precision)
                for config in self.configs
                for precision in dict.fromkeys(precisions)
            ]
        return models, check_layers(layers, self.device)

    @without_tf32()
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
            outcome.losses[config.phase] = [epoch["step_losses"] for epoch in epochs]
            if result["status"] != "completed":
                break
            pretrained = str(folder)
        return outcome

    def loss_checks(self, fused: Side, eager: Side) -> list[LossCheck]:
        """Over the steps that both sides finished with a finite loss."""
        checks = []
        for phase in (config.phase for config in self.configs):
            epochs = _paired_losses(fused.losses.get(phase, []), eager.losses.get(phase, []))
            if epochs:
                first = abs(epochs[0][0][1])
                differences = [[ours - theirs for ours, theirs in epoch] for epoch in epochs]
                if phase == self.configs[0].phase:  # the second starts from different weights
                    early = [abs(d) for epoch in differences for d in epoch][:EARLY_STEPS]
                    bound = EARLY_BOUNDS[self.precision] * first
                    checks.append(LossCheck(phase, f"first {len(early)} steps", max(early), bound))
                worst = max(abs(statistics.fmean(epoch)) for epoch in differences)
                checks.append(LossCheck(phase, "each epoch's mean", worst, EPOCH_BOUND * first))
            statuses = [side.results.get(phase, {}).get("status") for side in (fused, eager)]
            if statuses == ["diverged", "completed"]:
                checks.append(LossCheck(phase, "only fused diverged", math.inf, 0))
        return checks


def _folder(out: Path, side: str, phase: str) -> Path:
    return out / side / "pretrain" if phase == "pretrain" else out / side


def holds_comparison(out: Path) -> bool:
    return any(holds_run(_folder(out, s, p)) for s in SIDES for p in ("pretrain", "finetune"))


def _paired_losses(
    fused: list[list[float]], eager: list[list[float]]
) -> list[list[tuple[float, float]]]:
    epochs = (zip(ours, theirs, strict=False) for ours, theirs in zip(fused, eager, strict=False))
    finite = ([pair for pair in epoch if math.isfinite(sum(pair))] for epoch in epochs)
    return [epoch for epoch in finite if epoch]
