"""What differs between DINO and fine-tuning: the networks, the views and the loss."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from actfuse_models import Backbone, DinoHead
from actfuse_models.backbones import Run
from actfuse_training.augment import FinetuneAugment, MultiCrop, Normalise, Style
from actfuse_training.config import Recipe, RunConfig
from actfuse_training.distributed import World
from actfuse_training.optimizer import FlatAdamW, flatten

SIGMOID_TARGETS = (0.01, 0.99)

Values = Mapping[str, Tensor]  # each schedule at this step


class Objective(ABC):
    """One phase. Its methods run inside a CUDA graph, so they must not read values on the host."""

    model: Backbone  # the one that takes gradients
    output_model: Backbone  # the one that is evaluated and saved
    augment: MultiCrop | FinetuneAugment
    optimizer: FlatAdamW
    views: int  # of each image
    metrics: tuple[str, ...] = ()

    @abstractmethod
    def loss(
        self, images: Tensor, labels: Tensor, draws: Tensor, keep: Tensor, values: Values, run: Run
    ) -> tuple[Tensor, Tensor]:
        """The loss, and whatever `finish` needs. Changes no state."""

    def finish(self, outputs: Tensor, values: Values, world: World) -> list[Tensor]:
        """Runs after the optimizer's step. Returns this rank's value of each of `metrics`."""
        return []

    @abstractmethod
    def state(self) -> dict[str, Tensor]:
        """The tensors that a checkpoint must hold, apart from the optimizer's. Not copies."""


def _prefixed(prefix: str, module: nn.Module) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in module.state_dict().items()}


def cross_entropy(
    logits: Tensor, targets: Tensor, smoothing: float = Recipe.label_smoothing
) -> Tensor:
    return F.cross_entropy(logits.float(), targets, label_smoothing=smoothing)


def sigmoid_error(logits: Tensor, targets: Tensor) -> Tensor:
    """Squared error of sigmoid outputs, against targets that a sigmoid can reach."""
    low, high = SIGMOID_TARGETS
    return (logits.float().sigmoid() - (low + (high - low) * targets)).square().sum(1).mean()


class Supervised(Objective):
    views = 1

    def __init__(
        self,
        config: RunConfig,
        model: Backbone,
        style: Style,
        normalise: Normalise,
        device: torch.device,
    ) -> None:
        spec = model.spec
        self.model = self.output_model = model.to(device)
        self.augment = FinetuneAugment(style, spec.img_size, normalise, spec.num_classes).to(device)
        self._sigmoid, self._smoothing = config.loss == "sigmoid", config.recipe.label_smoothing
        self.optimizer = FlatAdamW(
            dict(model.named_parameters()), clip=config.recipe.clip, clip_each=False
        )

    def loss(
        self, images: Tensor, labels: Tensor, draws: Tensor, keep: Tensor, values: Values, run: Run
    ) -> tuple[Tensor, Tensor]:
        inputs, targets = run(self.augment, images, labels, draws)
        logits = self.model.logits(inputs, keep, run)
        if self._sigmoid:
            return run(sigmoid_error, logits, targets), logits.detach()
        return run(cross_entropy, logits, targets, self._smoothing), logits.detach()

    def state(self) -> dict[str, Tensor]:
        return _prefixed("model", self.model)


def dino_loss(
    student: Tensor,
    teacher: Tensor,
    centre: Tensor,
    temperature: Tensor,
    student_temperature: float = Recipe.student_temperature,
) -> tuple[Tensor, Tensor]:
    """Mean cross-entropy over all pairs of different views, and the teacher's probabilities.

    `student` is (views, batch, outputs) and `teacher` its first two views.
    """
    log_probs = F.log_softmax(student.float() / student_temperature, dim=-1)
    probs = F.softmax((teacher.float() - centre) / temperature, dim=-1)
    # Each teacher view pairs with the other global view and every local view.
    others = log_probs[:2].flip(0) + log_probs[2:].sum(0)
    return -(probs * others).sum(-1).mean() / (student.shape[0] - 1), probs


def _entropy(probs: Tensor) -> Tensor:
    return -torch.xlogy(probs, probs).sum(-1)


class Dino(Objective):
    # Information is the entropy of the batch's mean output minus the mean entropy. It is zero when
    # every image gets the same output, whether uniform or a single prototype.
    metrics = ("teacher_entropy", "teacher_information")

    def __init__(
        self,
        config: RunConfig,
        model: Backbone,
        style: Style,
        normalise: Normalise,
        device: torch.device,
    ) -> None:
        self._recipe = config.recipe
        hidden, bottleneck, outputs = config.recipe.head
        head = DinoHead(model.num_features, hidden=hidden, bottleneck=bottleneck, outputs=outputs)
        self.model, self.head = model.to(device), head.to(device)
        self.output_model, self.teacher_head = copy.deepcopy(model), copy.deepcopy(head)
        self.student = nn.ModuleDict({"backbone": model, "head": head})
        self.teacher = nn.ModuleDict({"backbone": self.output_model, "head": self.teacher_head})
        self.teacher.eval().requires_grad_(False)
        patch_size = model.spec.settings()["patch_size"]
        self.augment = MultiCrop(style, model.spec.img_size, normalise, patch_size).to(device)
        self.views = 2 + style.local_views
        self.centre = torch.zeros(outputs, device=device)

        named = dict(self.student.named_parameters())
        named["head.prototypes"] = named.pop("head.prototypes")  # last, where it can be frozen
        self.optimizer = FlatAdamW(named, clip=config.recipe.clip, clip_each=True, freezable=1)
        self._teacher_weights = flatten([self.teacher.get_parameter(name) for name in named])

    def loss(
        self, images: Tensor, labels: Tensor, draws: Tensor, keep: Tensor, values: Values, run: Run
    ) -> tuple[Tensor, Tensor]:
        batch = len(images)
        full, small = run(self.augment, images, draws)
        with torch.no_grad():
            teacher = run(self.teacher_head, self.output_model.features(full, None, run))
        features = [
            self.model.features(views, views_keep.contiguous(), run)
            for views, views_keep in zip(
                (full, small), keep.split([len(full), len(small)], dim=-1), strict=True
            )
        ]
        student = run(self.head, torch.cat(features)).unflatten(0, (-1, batch))
        teacher = teacher.unflatten(0, (2, batch))
        temperatures = values["teacher_temperature"], self._recipe.student_temperature
        loss, probs = run(dino_loss, student, teacher, self.centre, *temperatures)
        return loss, torch.stack((teacher.float(), probs.detach())).flatten(1, 2)

    def finish(self, outputs: Tensor, values: Values, world: World) -> list[Tensor]:
        mean_output, mean_probs = world.mean_(outputs.mean(1))
        self.centre.lerp_(mean_output, 1 - self._recipe.centre_momentum)
        self._teacher_weights.lerp_(self.optimizer.weights, 1 - values["momentum"])
        entropy = _entropy(outputs[1]).mean()
        return [entropy, _entropy(mean_probs) - entropy]

    def state(self) -> dict[str, Tensor]:
        networks = _prefixed("student", self.student) | _prefixed("teacher", self.teacher)
        return networks | {"centre": self.centre}
