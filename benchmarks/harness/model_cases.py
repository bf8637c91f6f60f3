"""The cases that time whole models: training steps, the start of a run, and `fuse`."""

import copy
import gc
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

import actfuse
from actfuse.accuracy import relative_error
from actfuse_training.config import Arch, Phase
from actfuse_training.data import Dataset
from actfuse_training.step import WARM_UP_STEPS, TrainingStep, autocast
from harness import our_step, stock
from harness.comparison import GROSS_ERROR, Comparison, Impl, Inputs, forward_backward
from harness.machine import Gpu, Timed
from harness.results import OURS, Key, Profile, timed_row

COMPILED_TIMM, CONVENTIONAL = "compiled-timm", "conventional"
MLP_ONLY = f"{OURS}:mlp-only"
_SAMPLE_SECONDS = 0.1
_CACHES = ("ACTFUSE_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def _augmentation(step: TrainingStep, data: Dataset) -> Callable[[], stock.Batch]:
    """The step's own augmentation of one batch, compiled as it is there."""
    size, augment = step.plan.batch_size, step.objective.augment
    images, labels = (t[:size].to(step.device) for t in (data.train.images, data.train.labels))
    draws = augment.draw(size, torch.Generator(step.device).manual_seed(0))
    arguments = (images, draws) if step.config.phase == "pretrain" else (images, labels, draws)

    def run() -> stock.Batch:
        with step.compiler_limits(), autocast(step.device, step.precision):
            return step.run(augment, *arguments)

    return run


@torch.no_grad()
def _error_against_timm(step: TrainingStep, images: Tensor) -> float:
    """Also shows that the peer is the same network."""
    ours = copy.deepcopy(step.objective.model).eval()
    theirs = stock.timm_model(ours.spec, any_size=step.config.phase == "pretrain")
    theirs.to(step.device).eval().load_state_dict(ours.state_dict())
    with autocast(step.device, step.precision):
        found = ours.logits(images)
    error = relative_error(found, theirs(images.float()))
    if not error <= GROSS_ERROR:
        raise RuntimeError(f"wrong result: the fused model's output is off by {error:.2g}")
    return error


@dataclass(frozen=True)
class StepCase:
    """Reports after each implementation, because compiling timm's model takes minutes."""

    phase: Phase
    arch: Arch

    @property
    def key(self) -> Key:
        return Key(f"{self.phase}_step", "gelu", "bf16", self.arch)

    def run(self, machine: Gpu) -> None:
        data = our_step.noise(machine.rehearsal)
        step = our_step.build(self.phase, self.arch, data, machine.rehearsal)
        step.prepare()
        augment = _augmentation(step, data)
        batch = augment()
        make_peer = partial(stock.StockStep, step.config, step.objective.model.spec)
        error = _error_against_timm(step, batch[0])
        flops, rows = _flops(make_peer(torch.device("meta")), batch), {}

        def time_together(works: dict[str, Timed], **options: Any) -> None:
            for impl, times in machine.wall_times(works, **options).items():
                checked = {"error": error} if impl == OURS else {}
                rows[impl] = timed_row(self.key, "fwd_bwd", impl, times, flops=flops, **checked)
            our_step.require_healthy(step)
            machine.emit(list(rows.values()))

        machine.free_memory()
        with machine.alone():
            time_together({OURS: Timed(step)}, seconds=_SAMPLE_SECONDS, rounds=3)
            if self.arch == "vit":  # the shortest step, of which it is the largest share
                times = machine.device_times({OURS: Timed(machine.capturer()(augment))})[OURS]
                key = self.key._replace(op=f"{self.phase}_augment")
                machine.emit([timed_row(key, "fwd", OURS, times)])

        peer = make_peer(machine.device)
        peer.forward = machine.compile(peer.loss)
        for _ in range(1 if machine.rehearsal else WARM_UP_STEPS):
            peer(batch)
        machine.free_memory()
        with machine.alone():
            replay = machine.capturer()(partial(peer, batch))
            replay()
            if not peer.last_loss.isfinite():
                raise RuntimeError("compiled timm's loss is not finite")
            time_together(
                {OURS: Timed(step), COMPILED_TIMM: Timed(replay)}, seconds=_SAMPLE_SECONDS
            )
        del replay

        if self.arch != "cait":  # whose attention is timm's anyway
            mlp_only = our_step.build(
                self.phase, self.arch, data, machine.rehearsal, attention=False
            )
            mlp_only.prepare()
            with machine.alone():
                time_together({MLP_ONLY: Timed(mlp_only)}, seconds=_SAMPLE_SECONDS)
            our_step.require_healthy(mlp_only)
            mlp_only.release()
            del mlp_only
        step.release()

        peer = make_peer(machine.device)
        gc.collect()
        machine.free_memory()
        peer(batch)  # cuDNN builds its plans
        workers = 1 if machine.rehearsal else stock.cores()
        batches = stock.loaded_batches(step.config, data, machine.device, workers)

        # Each worker delivers one batch a round. `wall_times` discards two rounds, which is what
        # the loader holds in advance.
        def one_round() -> None:
            for _ in range(workers):
                peer(next(batches))

        with machine.alone(), closing(batches):
            time_together({CONVENTIONAL: Timed(one_round, workers)}, seconds=1e-6, rounds=2)


def _flops(peer: stock.StockStep, batch: stock.Batch) -> int:
    with FlopCounterMode(display=False) as counter:
        peer.loss(*(tensor.to("meta", torch.float32) for tensor in batch))[0].backward()
    return counter.get_total_flops()


@dataclass(frozen=True)
class ProfileCase:
    """Where one step's time goes, by kernel."""

    phase: Phase
    arch: Arch

    @property
    def key(self) -> Key:
        return Key(f"{self.phase}_profile", "gelu", "bf16", self.arch)

    def run(self, machine: Gpu) -> None:
        data = our_step.noise(machine.rehearsal)
        step = our_step.build(self.phase, self.arch, data, machine.rehearsal)
        step()
        kind = "CPU" if machine.rehearsal else "CUDA"
        with machine.alone(), profile(activities=[getattr(ProfilerActivity, kind)]) as trace:
            step()
            machine.synchronize()
        times: Counter[str] = Counter()  # nanoseconds
        launches: Counter[str] = Counter()
        for event in trace.events():
            if event.device_type.name == kind:
                times[event.name] += round(1e3 * machine.reading(event.time_range.elapsed_us()))
                launches[event.name] += 1
        if not times:
            raise RuntimeError("the profiler saw no kernel")
        total = times.total()
        lines = [
            f"{self.key} on {machine.name}: {total / 1e3:.0f} us in {launches.total()} launches"
        ]
        lines += [
            f"{ns / 1e3:10.1f} us {ns / total:6.1%} {launches[name]:5} x  {name[:120]}"
            for name, ns in times.most_common(60)
        ]
        machine.emit(Profile("\n".join(lines)))


@dataclass(frozen=True)
class StartCase:
    """A new process, from its launch to the end of its first step: empty caches, then full."""

    phase: Phase
    arch: Arch

    @property
    def key(self) -> Key:
        return Key(f"{self.phase}_start", "gelu", "bf16", self.arch)

    def run(self, machine: Gpu) -> None:
        command = [sys.executable, "-P", our_step.__file__, self.phase, self.arch]
        command += ["--rehearse"] * machine.rehearsal
        rows = []
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            env = os.environ | {name: os.path.join(folder, name) for name in _CACHES}
            env.pop("TORCHINDUCTOR_COMPILE_THREADS", None)  # it has the machine to itself
            for caches in ("cold", "warm"):
                start = time.perf_counter()
                subprocess.run(command, env=env, check=True)
                taken = machine.reading(1e6 * (time.perf_counter() - start))
                rows.append(timed_row(self.key, "fwd_bwd", f"{OURS}:{caches}", [taken]))
                machine.emit(rows.copy())


@dataclass(frozen=True)
class FuseCase:
    """timm's ViT-Small at 224 px under autocast, before and after `fuse`."""

    key = Key("fuse", "gelu", "bf16", "vit_small_patch16_224")

    def run(self, machine: Gpu) -> None:
        tiny: Any = {"img_size": 32, "depth": 1, "embed_dim": 24} if machine.rehearsal else {}
        batch, size = (2, 32) if machine.rehearsal else (128, 224)
        model: Any = timm.create_model(self.key.shape, **tiny).to(machine.device)
        weights = list(model.parameters())
        fused = copy.deepcopy(model, {id(weight): weight for weight in weights})
        actfuse.fuse(fused)

        def draw() -> Inputs:
            images = torch.randn(batch, 3, size, size, device=machine.device)
            dy = torch.randn(batch, model.num_classes, device=machine.device)
            return Inputs(images, weights, dy.bfloat16())

        def impl(network: nn.Module, *, compiled: bool) -> Impl:
            run = machine.compile(network) if compiled else network

            def call(images: Tensor) -> Tensor:
                with autocast(machine.device, "bf16"):
                    return run(images)

            return Impl(call, fused=network is fused)

        impls = {
            "eager": impl(model, compiled=False),
            OURS: impl(fused, compiled=False),
            "compile": impl(model, compiled=True),
            f"{OURS}:compile": impl(fused, compiled=True),
        }
        work: dict[str, dict[str, int]] = {"fwd": {}, "fwd_bwd": {}}

        def truth(inputs: Inputs) -> list[Tensor]:
            return forward_backward(model, [inputs])

        Comparison(self.key, draw, truth, impls, work, torch.bfloat16).run(machine)
