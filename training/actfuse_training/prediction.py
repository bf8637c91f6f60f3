"""Labelling image files with a saved classifier."""

import csv
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TextIO

import torch

from actfuse_models import SavedModel
from actfuse_training.config import Precision, RunConfig
from actfuse_training.data.bit_depth import choose_bit_depth
from actfuse_training.data.decode import decode_chunk, map_chunks
from actfuse_training.data.files import Scanner
from actfuse_training.data.source import note, progress_bar
from actfuse_training.devices import choose_device, default_precision
from actfuse_training.evaluation import batch_size
from actfuse_training.model_data import require_bright_enough
from actfuse_training.step import forward_context


class Prediction(NamedTuple):
    path: str
    label: str | None = None  # None if there is a problem
    probability: float | None = None
    problem: str | None = None


def find_images(paths: Iterable[Path | str]) -> list[str]:
    """The files that are named, and the images anywhere below the folders, each once."""
    scanner, found = Scanner(), []
    for path in map(str, paths):
        if not os.path.exists(path):
            raise ValueError(f"{path} does not exist")
        images = scanner.images(path) if os.path.isdir(path) else [path]
        if not images:
            raise ValueError(f"{path} holds no images")
        found += images
    if scanner.skipped:
        note(f"skipped {len(scanner.skipped)} file(s) that are not images: {scanner.skipped[0]}")
    return list(dict.fromkeys(found))


def predict(
    model: Path | str,
    paths: Sequence[Path | str] | Path | str,
    *,
    fused_act: bool = False,
    device: str | None = None,
    precision: Precision | None = None,
    bit_depth: int | None = None,
) -> Iterator[Prediction]:
    """The most probable class of each image in these files and folders, in order.

    `model` is a run folder or a model file. An image that cannot be read gets a `problem`.
    """
    RunConfig(precision=precision, bit_depth=bit_depth)  # checks the values
    saved, place = SavedModel.read(model), choose_device(device)
    if not saved.spec.num_classes:
        raise ValueError(f"{saved.path} has no classifier: fine-tune it first, with --pretrained")
    network = saved.build(fused=fused_act).to(place)
    classes, preprocess = network.classes, network.preprocess
    if classes is None or preprocess is None:
        raise ValueError(
            f"{saved.path} lacks the notes classes, mean, std or input_scale: a run records them, "
            "and save_model takes them as keywords"
        )
    files = find_images([paths] if isinstance(paths, Path | str) else paths)
    if depth := choose_bit_depth(files, bit_depth or preprocess.bit_depth):
        if not bit_depth and saved.notes.get("bit_depth"):
            require_bright_enough(depth.bits, depth.largest_value, saved.path)
        preprocess = replace(preprocess, bit_depth=depth.bits)

    @torch.no_grad()
    def probabilities(pixels: torch.Tensor) -> torch.Tensor:
        with forward_context(place, precision or default_precision(place)):
            logits = network.logits(preprocess.scale(pixels.to(place)))
        return logits.float().softmax(1)

    done = 0
    chunks = map_chunks(partial(decode_chunk, preprocess), files)
    with progress_bar() as bar, closing(chunks):
        task = bar.add_task("Predicting", total=len(files))
        for pixels, problems in chunks:
            batches = torch.from_numpy(pixels).split(batch_size(network, place))
            best = torch.cat([probabilities(batch) for batch in batches]).max(1)
            outputs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
            for row, (number, probability) in enumerate(outputs):
                path = files[done + row]
                if row in problems or math.isnan(probability):
                    problem = problems.get(row, f"the model's output for {path} is not finite")
                    yield Prediction(path, problem=problem)
                else:
                    yield Prediction(path, classes[number], probability)
            done += len(pixels)
            bar.update(task, completed=done, refresh=True)


def write_csv(predictions: Iterable[Prediction], file: TextIO) -> None:
    """A spreadsheet would evaluate a cell that starts with =, +, - or @, so those get a prefix."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["path", "label", "probability"])
    for path, label, probability, _ in predictions:
        if re.match(r"[-=+@\s]", path):
            path = f"./{path}"
        if label and re.match(r"[-=+@\s]", label) and not re.fullmatch(r"-\d+(\.\d+)?", label):
            label = f"'{label}"
        writer.writerow([path, label, None if probability is None else f"{probability:.6f}"])
