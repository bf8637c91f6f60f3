"""One training step of either phase, from uint8 images to updated weights.

`feed` puts the next batch and its random numbers into fixed buffers. `compute` does all the rest
from device tensors alone, so a CUDA graph of it can be replayed for the whole run.
"""

import contextlib
import gc
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import actfuse
from actfuse.kernels.launch import record_launches
from actfuse_models import create_model
from actfuse_models.backbones import Run
from actfuse_training.augment import Normalise
from actfuse_training.config import Precision, RunConfig
from actfuse_training.data import BatchSource, Dataset
from actfuse_training.devices import default_precision
from actfuse_training.distributed import World
from actfuse_training.memory import PeakMemory
from actfuse_training.objectives import Dino, Objective, Supervised, Values
from actfuse_training.resolve import model_spec, resolve, style_for
from actfuse_training.sampling import epoch_order, stream_seed
from actfuse_training.schedules import Plan, schedules

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
INITIAL_LOSS_SCALE = 2.0**16
MAX_LOSS_SCALE = 2.0**24
LOSS_SCALE_PATIENCE = 2000  # steps without overflow before the scale doubles
WARM_UP_STEPS = 3
# One compiled function runs every piece of the step, and Swin alone needs about thirty variants.
_MAX_VARIANTS = 4096
# Capture streams are reused, because torch 2.11 never frees a stream's cuBLAS workspaces. Two live
# graphs must not share one: later versions free its workspaces when either graph is destroyed.
_free_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


def autocast(device: torch.device, precision: Precision) -> contextlib.AbstractContextManager[Any]:
    if precision == "fp32":
        return contextlib.nullcontext()
    return torch.autocast(device.type, DTYPES[precision], cache_enabled=False)


@contextlib.contextmanager
def forward_context(device: torch.device, precision: Precision) -> Iterator[None]:
    """Autocast, with cuDNN's attention switched off.

    cuDNN's backward pass is reported to give NaN when a row's logsumexp is under -88.7
    (pytorch/pytorch#196678), which large initial weights can reach. A study would count that as the
    activation diverging. The forward pass chooses the backend for both, also under torch.compile.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        with autocast(device, precision):
            yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def _mlp_weights(*models: nn.Module) -> list[Tensor]:
    """Those that the kernels read, and so want in the matmuls' type."""
    modules = [module for model in models for module in model.modules()]
    mlps = [module for module in modules if isinstance(module, actfuse.FusedMlp)]
    return [layer.weight for mlp in mlps for layer in (mlp.fc1, mlp.fc2)]


def _region(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


class TrainingStep:
    """Call it to train on the next batch. It needs no run folder, and never waits for the GPU.

    `self.config` is `config` with its defaults filled in. Calls after the plan's last step keep
    training, at the schedules' last values.
    """

    def __init__(self, config: RunConfig, dataset: Dataset, world: World | None = None) -> None:
        self.world = world or World.join(config.device)
        self.device = device = self.world.device
        self.peak_memory = PeakMemory(device)
        self.config = config = resolve(config, dataset, device)
        self.plan = Plan.of(config, len(dataset.train))
        self.precision = config.precision or default_precision(device)
        self.normalise = Normalise(dataset.mean, dataset.std, config.input_scale).to(device)
        self.objective = self._build_objective(config, dataset)
        self._fused_weights = _mlp_weights(self.objective.model, self.objective.output_model)

        self.backend = actfuse.backend(device) if config.fused_act else "eager"
        on_gpu = device.type == "cuda" and self.backend != "triton-interpreter"
        if config.cuda_graph and not on_gpu:
            raise ValueError("--cuda-graph needs a GPU, and TRITON_INTERPRET unset")
        self.captured = on_gpu if config.cuda_graph is None else config.cuda_graph
        # Compiling would take longer than a whole tiny run.
        compile_by_default = on_gpu and config.preset_name == "paper"
        self.compiled = compile_by_default if config.compile is None else config.compile
        self.run: Run = operator.call
        if self.compiled:
            self.run = torch.compile(_region, fullgraph=True, dynamic=False)

        table = schedules(config, self.plan)
        self._schedule_names = list(table)
        self._schedules = torch.stack(list(table.values()), dim=1).to(device)
        self.metrics = ("loss", "diverged", "lr", "grad_norm", *self.objective.metrics)
        self.history = torch.zeros(self.plan.steps_per_epoch, len(self.metrics), device=device)
        self._counter = torch.zeros(1, dtype=torch.int64, device=device)
        self._scales_loss = self.precision == "fp16"
        self.loss_scale = torch.tensor(INITIAL_LOSS_SCALE if self._scales_loss else 1.0).to(device)
        self._clean_steps = torch.zeros((), device=device)

        self.done = 0  # the host's copy of the counter
        self._source = BatchSource(dataset.train, device)
        self._rows = self.world.local_rows(self.plan.batch_size)
        self._generator = torch.Generator(device)
        self._order: tuple[int, Tensor] | None = None
        self._inputs = [tensor.clone() for tensor in self._next_inputs()]
        self._replay: Callable[[], None] | None = None
        self._stream: torch.cuda.Stream | None = None

    def _build_objective(self, config: RunConfig, dataset: Dataset) -> Objective:
        pretrains = config.phase == "pretrain"
        spec = model_spec(config, 0 if pretrains else dataset.num_classes)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(stream_seed(config, "weights"))
            model = create_model(**vars(spec), fused=config.fused_act, init=config.init)
            kind = Dino if pretrains else Supervised
            return kind(config, model, style_for(config), self.normalise, self.device)

    def __call__(self) -> None:
        self.prepare()
        assert self._replay is not None
        self.feed()
        self._replay()
        self.done += 1

    def feed(self) -> None:
        for buffer, tensor in zip(self._inputs, self._next_inputs(), strict=True):
            buffer.copy_(tensor)

    def _next_inputs(self) -> list[Tensor]:
        """This rank's images, labels, and random numbers for augmentation and drop path."""
        epoch, position = divmod(self.done, self.plan.steps_per_epoch)
        if self._order is None or self._order[0] != epoch:
            order = epoch_order(self.config, self.plan, len(self._source), epoch)
            self._order = epoch, order[:, self._rows].contiguous().to(self._source.images.device)
        batch_size, objective = self.plan.batch_size, self.objective
        self._generator.manual_seed(stream_seed(self.config, "draws", self.done))
        draws = objective.augment.draw(batch_size, self._generator)
        shape = (batch_size, objective.views, objective.model.draws_per_image)
        drops = torch.rand(shape, generator=self._generator, device=self.device)
        return [*self._source.batch(self._order[1][position]), draws[self._rows], drops[self._rows]]

    def _values(self) -> Values:
        row = self._schedules.index_select(0, self._counter.clamp(max=self.plan.steps - 1))
        return dict(zip(self._schedule_names, row[0].unbind(), strict=True))

    def _backward(self, values: Values) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        images, labels, draws, drops = self._inputs
        keep = self.objective.model.keep_from(drops.transpose(0, 1).flatten(0, 1))
        casts = actfuse.cast_weights_once(self._fused_weights, DTYPES[self.precision])
        with forward_context(self.device, self.precision), casts:
            loss, outputs = self.objective.loss(images, labels, draws, keep, values, self.run)
        gradients = torch.autograd.grad(loss * self.loss_scale, self.objective.optimizer.parameters)
        return loss.detach(), outputs, gradients

    def gradients(self) -> dict[str, Tensor]:
        """Each parameter's gradient on the next batch, on this rank. Trains nothing."""
        self.feed()
        with self.compiler_limits():
            gradients = self._backward(self._values())[2]
        names = self.objective.optimizer.names
        return {name: g / self.loss_scale for name, g in zip(names, gradients, strict=True)}

    def compute(self) -> None:
        values = self._values()
        loss, outputs, gradients = self._backward(values)
        with torch.no_grad():
            norm = self.objective.optimizer.step(
                gradients,
                self.world,
                lr=values["lr"],
                weight_decay=values["weight_decay"],
                loss_scale=self.loss_scale,
                frozen=values.get("frozen"),
            )
            extras = self.objective.finish(outputs, values, self.world)
            loss, *extras = self.world.mean_(torch.stack([loss, *extras]))
            overflow = ~norm.isfinite()
            # An overflow is divergence only when no smaller loss scale is left to try.
            diverged = ~loss.isfinite() | (overflow & (self.loss_scale <= 1))
            row = torch.stack([loss, diverged.float(), values["lr"], norm, *extras])
            self.history.index_copy_(0, self._counter % self.plan.steps_per_epoch, row[None])
            if self._scales_loss:
                self._adjust_loss_scale(overflow)
            self._counter += 1

    def _adjust_loss_scale(self, overflow: Tensor) -> None:
        clean = (self._clean_steps + 1) * ~overflow
        grows = clean >= LOSS_SCALE_PATIENCE
        self.loss_scale.mul_(1.0 + grows.float() - 0.5 * overflow).clamp_(1, MAX_LOSS_SCALE)
        self._clean_steps.copy_(clean * ~grows)

    @contextlib.contextmanager
    def compiler_limits(self) -> Iterator[None]:
        limits = {"recompile_limit": _MAX_VARIANTS, "accumulated_recompile_limit": _MAX_VARIANTS}
        with torch.compiler.config.patch(limits if self.compiled else {}):  # type: ignore[attr-defined]
            yield

    def prepare(self) -> None:
        """Compiles, tunes and captures without changing the state. The first step calls it."""
        if self._replay is not None:
            return
        if self.device.type != "cuda":
            self._replay = self._first_compute
            if self.compiled:
                self._warm_up(1)
            return
        # Collected during a capture, an earlier step's graph would invalidate it.
        gc.collect()
        stream = current = torch.cuda.current_stream(self.device)
        if self.captured:
            free = _free_streams[self.device]
            stream = self._stream = free.pop() if free else torch.cuda.Stream(self.device)
        # Warming up on the capture's stream allocates its cuBLAS workspaces outside the capture.
        stream.wait_stream(current)
        with self.peak_memory.excluded(), torch.cuda.stream(stream):
            self._warm_up(WARM_UP_STEPS)
        current.wait_stream(stream)
        if self.captured:
            graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog thread polls events, which the default mode treats as an error.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self.compute()
            self._replay = graph.replay

    def _warm_up(self, steps: int) -> None:
        state = self.state()
        before = {name: tensor.clone() for name, tensor in state.items()}
        with self.compiler_limits():
            for _ in range(steps):
                self._first_compute()
        for name, tensor in state.items():
            tensor.copy_(before[name])

    def _first_compute(self) -> None:
        """`compute`, which also sets `backend` to eager if no kernel was launched."""
        with record_launches() as launches:
            self.compute()
        if not launches:
            self.backend = "eager"
        self._replay = self.compute

    def release(self) -> None:
        """Frees the graph and its memory. NCCL cannot shut down while a graph holds its work."""
        self._replay = None
        if self._stream is not None:
            _free_streams[self.device].append(self._stream)
            self._stream = None

    def state(self) -> dict[str, Tensor]:
        """The tensors that a step changes, not copies. After writing to them, call `resync`."""
        return (
            self.objective.state()
            | self.objective.optimizer.state()
            | {
                "step": self._counter,
                "history": self.history,
                "loss_scale": self.loss_scale,
                "clean_steps": self._clean_steps,
            }
        )

    def resync(self) -> None:
        self.done = int(self._counter)

    def read(self) -> dict[str, Tensor]:
        """The metrics of each step so far in the latest epoch. This waits for the device."""
        rows = self.history[: (self.done - 1) % self.plan.steps_per_epoch + 1].to("cpu", copy=True)
        return dict(zip(self.metrics, rows.T, strict=True))
