"""Running one phase in a folder: the entry point for Python, and for the command line."""

import contextlib
import dataclasses
from pathlib import Path

import numpy as np

from actfuse.activations import get_activation
from actfuse_models import SavedModel
from actfuse_training.augment import get_style
from actfuse_training.config import RunConfig
from actfuse_training.data import Dataset
from actfuse_training.data.seen import decode_hashes, encode_hashes, image_hashes
from actfuse_training.devices import choose_device
from actfuse_training.distributed import World
from actfuse_training.loop import Loop
from actfuse_training.model_data import (
    require_unseen_images,
    training_hashes,
    without_trained_images,
)
from actfuse_training.monitor import Monitor, Silence
from actfuse_training.resolve import dataset_for, describe
from actfuse_training.run_folder import (
    CHECKPOINT,
    FINGERPRINT,
    Record,
    RunFolder,
    check_request,
    fresh_folder,
    is_actfuse_run,
    locked_folder,
    read_config,
    read_result,
    require_model,
)
from actfuse_training.step import TrainingStep

RUNS = Path("runs")
# In config.json: the hashes of the images that the pretrained weights were trained on, and that are
# not among this run's own training images.
_PRETRAINING_IMAGES = "pretraining_images"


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
    there is none. A diverged run returns a result too. Bad input raises `ValueError`, and a signal
    raises `Interrupted`. If `dataset` is given, `config.data` is not loaded.
    """
    # Loading the data can take minutes, so the quick checks come first.
    get_activation(config.act)
    choose_device(config.device)
    check_request(out, resume=resume, overwrite=overwrite)
    get_style(config.augment or "none")
    world = World.join(config.device)
    config = config.replace(**world.on_main(lambda: _inherited(config, out if resume else None)))
    data = dataset_for(config) if dataset is None else dataset

    monitor = (monitor or Monitor()) if world.is_main else Silence()
    step = TrainingStep(config, data, world)
    path = Path(out) if out else world.on_main(lambda: fresh_folder(RUNS, config.phase))
    folder = RunFolder(path)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(step.release)
        result = world.on_main(
            lambda: _open_folder(folder, step, data, cleanup, resume=resume, overwrite=overwrite)
        )
        if result is not None:
            return result
        hashes = decode_hashes(world.on_main(folder.settings).get(_PRETRAINING_IMAGES, ""))
        unseen = without_trained_images(data, hashes, str(config.pretrained))
        loop = Loop(step, unseen, folder, monitor, pretraining_images=hashes)
        loop.restore()
        monitor.announce(unseen.summary())
        monitor.announce(describe(step.config))
        return loop.run()


def _inherited(config: RunConfig, resumed: Path | str | None) -> Record:
    """The settings that come from the run to be resumed, or else from the pretrained weights."""
    if resumed and is_actfuse_run(Path(resumed)):
        saved = read_config(Path(resumed))
        return {
            "data_version": saved.data_version,
            "img_size": config.img_size or saved.img_size,
            "augment": config.augment or saved.augment,
        }
    if config.pretrained is None:
        return {}
    pretrained = SavedModel.read(config.pretrained)
    return {"img_size": config.img_size or pretrained.spec.img_size}


def _open_folder(
    folder: RunFolder,
    step: TrainingStep,
    dataset: Dataset,
    cleanup: contextlib.ExitStack,
    *,
    resume: bool,
    overwrite: bool,
) -> Record | None:
    """Locks and prepares the folder, and loads any pretrained weights.

    Returns the result if the run has already ended.
    """
    settings = dataclasses.asdict(step.config) | {FINGERPRINT: dataset.fingerprint}
    has_weights = resume and ((folder.path / CHECKPOINT).exists() or read_result(folder.path))
    if step.config.pretrained is not None and not has_weights:
        saved = _load_pretrained(step, step.config.pretrained)
        if saved.path.parent == folder.path.resolve():
            raise ValueError(f"--out {folder.path} holds the pretrained weights: choose another")
        settings[_PRETRAINING_IMAGES] = encode_hashes(_to_leave_out(saved, step.config, dataset))

    cleanup.enter_context(locked_folder(folder.path))
    continuing = folder.continues(settings, resume=resume, overwrite=overwrite)
    if continuing and (result := read_result(folder.path)):
        if result["status"] == "completed":
            require_model(folder.path)
        return result
    folder.start(settings, continuing=continuing)
    return None


def _to_leave_out(saved: SavedModel, config: RunConfig, dataset: Dataset) -> np.ndarray:
    """The hashes of the pretraining images that must not be scored."""
    hashes = np.setdiff1d(training_hashes(saved), image_hashes(dataset.train))
    is_classifier = bool(saved.spec.num_classes)
    if config.allow_seen_images:
        if is_classifier:
            raise ValueError(f"--allow-seen-images is for DINO's weights: {saved.path} saw labels")
        return np.setdiff1d(hashes, image_hashes(dataset.test))
    remedy = (
        ". For a fair score, pretrain with this run's --data and --labels, which leaves them out. "
        "DINO saw no labels, so if a slightly optimistic score will do, give --allow-seen-images"
    )
    require_unseen_images(dataset, hashes, saved.path, "" if is_classifier else remedy)
    return hashes


def _load_pretrained(step: TrainingStep, path: str) -> SavedModel:
    saved, config = SavedModel.read(path), step.config
    scale = saved.notes.get("input_scale", config.input_scale)
    if scale != config.input_scale:
        raise ValueError(
            f"{saved.path} was trained with --input-scale {scale}, not {config.input_scale}"
        )
    saved.copy_backbone(step.objective.model, allow_act_change=config.allow_act_change)
    return saved
