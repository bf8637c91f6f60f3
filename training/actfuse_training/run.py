"""Running one phase in a folder: the entry point for Python, and for the command line."""

import contextlib
import dataclasses
import gc
from pathlib import Path

from actfuse.activations import get_activation
from actfuse_models import SavedModel
from actfuse_training.config import RunConfig
from actfuse_training.data import DATASET_NAMES, Dataset, load_dataset
from actfuse_training.distributed import World, choose_device, is_first_rank
from actfuse_training.loop import Loop
from actfuse_training.monitor import Monitor, Silence
from actfuse_training.run_folder import (
    CHECKPOINT,
    FINGERPRINT,
    Record,
    RunFolder,
    check_request,
    fresh_folder,
    read_result,
)
from actfuse_training.step import TrainingStep

RUNS = Path("runs")
_PAPER_DIGITS_SIZE = 32  # the paper's models need more pixels than digits have


def dataset_for(config: RunConfig) -> Dataset:
    upscales = config.on_digits and config.preset_name == "paper"
    img_size = config.img_size or (_PAPER_DIGITS_SIZE if upscales else None)
    return load_dataset(config.data, img_size=img_size)


def _load_pretrained(step: TrainingStep, path: str) -> Path:
    saved, config = SavedModel.read(path), step.config
    scale = saved.notes.get("input_scale", config.input_scale)
    if scale != config.input_scale:
        raise ValueError(
            f"{saved.path} was trained with --input-scale {scale}, not {config.input_scale}"
        )
    saved.copy_backbone(step.objective.model, allow_act_change=config.allow_act_change)
    return saved.path


def _open_folder(
    folder: RunFolder, step: TrainingStep, dataset: Dataset, *, resume: bool, overwrite: bool
) -> Record | None:
    """Readies the folder and the initial weights. Returns the result if the run has one already."""
    pretrained = step.config.pretrained
    if pretrained is not None and not (resume and (folder.path / CHECKPOINT).exists()):
        source = _load_pretrained(step, pretrained)
        if source.parent == folder.path.resolve():
            raise ValueError(f"--out {folder.path} holds the pretrained weights: choose another")
    settings = dataclasses.asdict(step.config) | {FINGERPRINT: dataset.fingerprint}
    if folder.claim(settings, resume=resume, overwrite=overwrite):
        return read_result(folder.path)
    folder.start(settings)
    return None


def run_phase(
    config: RunConfig,
    out: Path | str | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    dataset: Dataset | None = None,
    monitor: Monitor | None = None,
) -> Record:
    """Trains one phase in the folder `out`, by default a new one, and returns its result.

    With `resume` it continues the run there, returns its result if it has ended, or starts it if
    there is none. Divergence is a result. A mistake raises `ValueError`, and a signal
    `Interrupted`. `dataset` stands in for loading `config.data`.
    """
    # Loading the data can take minutes, so the quick refusals come first.
    get_activation(config.act)
    choose_device(config.device)
    check_request(out, resume=resume, overwrite=overwrite)
    if config.pretrained is not None and not resume and is_first_rank():
        SavedModel.read(config.pretrained)
    if dataset is None:
        dataset = dataset_for(config)
    location = Path(config.data).expanduser().absolute()
    if config.data.lower() not in DATASET_NAMES and location.exists():
        config = config.replace(data=str(location))  # `evaluate` may run from another folder

    world = World.join(config.device)
    monitor = (monitor or Monitor()) if world.is_main else Silence()
    if world.device.type == "cuda":
        gc.collect()  # an earlier run's tensors must not count towards this one's peak
    step = TrainingStep(config, dataset, world)
    path = Path(out) if out else world.on_main(lambda: fresh_folder(RUNS, config.phase))
    with contextlib.closing(RunFolder(path)) as folder, contextlib.ExitStack() as cleanup:
        cleanup.callback(step.release)
        result = world.on_main(
            lambda: _open_folder(folder, step, dataset, resume=resume, overwrite=overwrite)
        )
        if result is not None:
            return result
        loop = Loop(step, dataset, folder, monitor)
        loop.restore()
        return loop.run()
