"""The loop that both phases share: step, read metrics at intervals, evaluate, checkpoint."""

import functools
import math
import platform
import time
from importlib.metadata import version

import numpy as np
import torch
from torch import Tensor

from actfuse_models import save_model, storage
from actfuse_models.weights import MODEL_FILE
from actfuse_training.data import Dataset
from actfuse_training.evaluation import Evaluator, NonFiniteOutput
from actfuse_training.interrupts import Interrupted, deferred_signals
from actfuse_training.model_data import data_notes
from actfuse_training.monitor import Monitor
from actfuse_training.probe import Probe
from actfuse_training.run_folder import CHECKPOINT, RESULT, Record, RunFolder
from actfuse_training.step import TrainingStep

READ_INTERVAL = {"cuda": 50, "cpu": 1}  # steps between reads of the metrics, which stall a GPU
KNN_EVALUATIONS = 10  # in a DINO run, besides the one after its first epoch
COLLAPSED_BELOW = 1e-3  # nats of information in the teacher's output
# Each epoch ends with a checkpoint, unless saving would take more than this fraction of the time.
CHECKPOINT_TIME_FRACTION = 0.02
CHECKPOINT_SECONDS = 60  # within an epoch


class Loop:
    """Trains `step` to the end of its plan, and keeps `folder` up to date."""

    def __init__(
        self,
        step: TrainingStep,
        dataset: Dataset,
        folder: RunFolder,
        monitor: Monitor,
        *,
        pretraining_images: np.ndarray,
    ) -> None:
        self._pretraining_images = pretraining_images
        self.step, self.dataset, self.folder, self.monitor = step, dataset, folder, monitor
        self.config, self.plan, self.world = step.config, step.plan, step.world
        self.evaluator = Evaluator(
            dataset, step.normalise, self.world, step.precision, self.config.eval_images
        )
        self.probe = Probe(step, dataset)
        self.records: list[Record] = []  # one for each finished epoch
        self.seconds = 0.0  # spent in training steps
        self._saved_at, self._save_took = 0.0, 0.0
        self._weights = step.objective.output_model.state_dict()
        self._keeps_best = self.config.phase == "finetune" and dataset.val is not None
        self._best = {name: w.clone() for name, w in self._weights.items() if self._keeps_best}

    def _state(self) -> dict[str, Tensor]:
        return self.step.state() | {f"best.{name}": w for name, w in self._best.items()}

    def restore(self) -> None:
        """Gives every rank the checkpoint, or if there is none yet, rank 0's initial weights."""
        self.records, self.seconds = self.world.on_main(self._load_checkpoint)
        for tensor in self._state().values():
            self.world.broadcast_(tensor)
        self.step.resync()

    def _load_checkpoint(self) -> tuple[list[Record], float]:
        path = self.folder.path / CHECKPOINT
        if path.exists():
            tensors, header = storage.load_tensors(path)
            state = self._state()
            storage.require_same_layout(tensors, state, path)
            for name, tensor in state.items():
                tensor.copy_(tensors[name])
            self.records, self.seconds = header["records"], header["seconds"]
            self.monitor.note(f"Resuming {self.folder.path} from step {int(tensors['step'])}.")
        else:
            self._save_checkpoint()
        self.folder.rewind(self.records)
        return self.records, self.seconds

    def _save_checkpoint(self) -> None:
        began = time.monotonic()
        header = {"records": self.records, "seconds": self.seconds}
        storage.save_tensors(self.folder.path / CHECKPOINT, self._state(), header)
        self._saved_at = time.monotonic()
        self._save_took = self._saved_at - began

    def _save_if_due(self, *, forced: bool) -> None:
        pause = self._save_took / CHECKPOINT_TIME_FRACTION
        if self.step.done % self.plan.steps_per_epoch:
            pause = max(pause, CHECKPOINT_SECONDS)
        if forced or time.monotonic() - self._saved_at >= pause:
            self._save_checkpoint()

    def run(self) -> Record:
        """Returns the result, which it also writes. A signal raises `Interrupted` instead."""
        step, config = self.step, self.config
        if step.compiled and step.done < self.plan.steps:
            self.monitor.note("Compiling the step; --no-compile starts sooner and runs slower.")
        step.prepare()
        self.monitor.begin(f"{config.phase} ({step.backend})", step.done, self.plan.steps)
        try:
            with deferred_signals() as signals:
                diverged_step = self._train(signals)
        finally:
            self.monitor.end()
        result = self._result(diverged_step)
        self.world.on_main(lambda: self._write(result))
        return result

    def _train(self, signals: list[int]) -> int | None:
        """Returns the step at which the run diverged, counting from 1, if it did."""
        step, per_epoch = self.step, self.plan.steps_per_epoch
        while step.done < self.plan.steps:
            epoch_start = step.done - step.done % per_epoch
            epoch_end = min(epoch_start + per_epoch, self.plan.steps)
            began = time.perf_counter()
            for _ in range(min(READ_INTERVAL[step.device.type], epoch_end - step.done)):
                step()
            metrics = step.read()
            self.seconds += time.perf_counter() - began
            # Before any save, so that the checkpoint on disk is always a good one.
            if metrics["diverged"].any():
                return epoch_start + int(metrics["diverged"].argmax()) + 1
            self.monitor.advance(step.done, float(metrics["loss"].mean()))
            if step.done == epoch_end:
                try:
                    self._end_epoch(metrics)
                except NonFiniteOutput:
                    return step.done
            signal_number = self.world.largest(max(signals, default=0))
            forced = bool(signal_number) or step.done == self.plan.steps
            self.world.on_main(functools.partial(self._save_if_due, forced=forced))
            if signal_number:
                raise Interrupted(
                    f"Stopped at step {step.done} of {self.plan.steps}, and saved "
                    f"{self.folder.path}: continue with --resume.",
                    signal_number,
                )
        return None

    def _measure(self, epoch: int) -> Record:
        """The scores and saturation after an epoch. Every rank must call it."""
        record: Record = {}
        interval = math.ceil(self.plan.epochs / KNN_EVALUATIONS)
        knn_due = epoch % interval == 0 or epoch in (1, self.plan.epochs)
        if self.config.phase == "finetune" or (knn_due and self.dataset.classes):
            record |= self.evaluator.scores(self.step.objective.output_model)
        return record | self.probe.measure(self.records, self.monitor.note)

    def _end_epoch(self, metrics: dict[str, Tensor]) -> None:
        epoch = len(self.records) + 1
        record: Record = {"epoch": epoch, "step": self.step.done, "time": time.time()}
        for name, values in metrics.items():
            finite = values[values.isfinite()]  # an fp16 step that overflowed has no norm
            if name != "diverged" and len(finite):
                record[name] = float(finite.mean())
        with self.step.peak_memory.excluded():
            record |= self._measure(epoch)
        if "teacher_information" in record:
            record["collapsed"] = self._collapsed(record["teacher_information"])
            if record["collapsed"] and not any(past["collapsed"] for past in self.records):
                self.monitor.note(
                    f"DINO has collapsed in epoch {epoch}: the teacher gives every image the same "
                    f"output (entropy {record['teacher_entropy']:.2f}). Try a lower --lr or a "
                    "longer run."
                )
        record["step_losses"] = [float(f"{loss:.8g}") for loss in metrics["loss"].tolist()]
        self.records.append(record)
        if self._keeps_best and self._reported_epoch() is record:
            for name, weight in self._weights.items():
                self._best[name].copy_(weight)
        self.world.on_main(lambda: self.folder.log(record))
        self.monitor.epoch(record)

    def _collapsed(self, information: float) -> bool:
        # A new CaiT's output hardly depends on the image, so allow that during the warm-up.
        warming_up = self.step.done <= self.plan.span(self.config, "warmup_epochs")
        had_some = any(past["teacher_information"] >= COLLAPSED_BELOW for past in self.records)
        return information < COLLAPSED_BELOW and (had_some or not warming_up)

    def _reported_epoch(self) -> Record:
        """The epoch that is reported: the last, or the best on the validation split."""
        if self._keeps_best:
            return max(self.records, key=lambda record: record["val_accuracy"])
        return self.records[-1]

    def _final_scores(self) -> Record:
        selected = self._reported_epoch()
        scores = {"reported_epoch": selected["epoch"], "train_loss": selected["loss"]}
        scores["test_images"] = len(self.evaluator.source("test"))
        if self.config.phase == "pretrain":
            for key in ("knn_accuracy", "teacher_entropy", "collapsed"):
                scores[key] = selected.get(key)  # without labels there is no k-NN accuracy
            return scores | {"test_accuracy": scores["knn_accuracy"]}
        for name, weight in self._best.items():
            self._weights[name].copy_(weight)
        best_on_test = max(self.records, key=lambda record: record["test_accuracy"])
        return scores | {
            **self.evaluator.scores(self.step.objective.output_model, final=True),
            "optimistic_best_test_accuracy": best_on_test["test_accuracy"],
            "optimistic_best_test_epoch": best_on_test["epoch"],
        }

    def _result(self, diverged_step: int | None) -> Record:
        step, device = self.step, self.step.device
        on_gpu = device.type == "cuda"
        seconds = None if step.backend == "triton-emulator" else self.seconds
        peak_memory = step.peak_memory.read()  # before the final evaluation
        result = {
            "version": storage.VERSION,
            "status": "completed" if diverged_step is None else "diverged",
            "backend": step.backend,
            "steps": diverged_step or step.done,
            "test_accuracy": None,
            **(self._final_scores() if diverged_step is None else {"diverged_step": diverged_step}),
        }
        return result | {
            **{name: getattr(self.config, name) for name in ("phase", "arch", "act", "seed")},
            "data": self.dataset.name,
            "folder": str(self.folder.path),
            "parameters": sum(weight.numel() for weight in self._weights.values()),
            "precision": step.precision,
            "compiled": step.compiled,
            "captured": step.captured,
            "ranks": self.world.size,
            "device": torch.cuda.get_device_name(device) if on_gpu else "cpu",
            "host": f"{platform.platform(terse=True)}, CPU threads: {torch.get_num_threads()}",
            "train_seconds": seconds,
            "images_per_second": seconds and step.done * self.plan.batch_size / seconds,
            "peak_memory_bytes": peak_memory,
            "versions": {name: version(name) for name in ("torch", "triton", "timm")},
        }

    def _write(self, result: Record) -> None:
        """The result comes last: a folder that has one is finished."""
        if result["status"] == "completed":
            notes = data_notes(self.config, self.dataset, self._pretraining_images)
            save_model(self.step.objective.output_model, self.folder.path / MODEL_FILE, **notes)
        storage.save_json(self.folder.path / RESULT, result)
