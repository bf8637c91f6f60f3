"""The training peers: timm's own models in an ordinary step, and a torchvision DataLoader."""

import copy
import os
import random
from collections.abc import Callable, Generator
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter
from timm.layers import resample_abs_pos_embed
from timm.models import cait, swin_transformer, vision_transformer
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms as T
from torchvision.transforms import v2

from actfuse_models import DinoHead, ModelSpec
from actfuse_training.augment import get_style
from actfuse_training.config import RunConfig
from actfuse_training.data import Dataset
from actfuse_training.objectives import cross_entropy, dino_loss

Batch = tuple[Tensor, Tensor]  # images and soft targets; for DINO, global and local views


class _CaitForAnySize(cait.Cait):
    """The least change with which timm's CaiT takes half-size crops."""

    patch_embed: Any

    def forward_features(self, x: Tensor) -> Tensor:
        x = self.patch_embed.proj(x)
        positions = resample_abs_pos_embed(self.pos_embed, list(x.shape[2:]), num_prefix_tokens=0)
        x = self.blocks(x.flatten(2).transpose(1, 2) + positions)
        token = self.cls_token.expand(x.shape[0], -1, -1)
        for block in self.blocks_token_only:
            token = block(x, token)
        return self.norm(torch.cat((token, x), dim=1))


def timm_model(spec: ModelSpec, *, any_size: bool) -> Any:
    arguments = spec.timm_arguments()
    if spec.arch == "vit":
        return vision_transformer.VisionTransformer(dynamic_img_size=any_size, **arguments)
    if spec.arch == "swin":
        return swin_transformer.SwinTransformer(strict_img_size=not any_size, **arguments)
    return (_CaitForAnySize if any_size else cait.Cait)(**arguments)


class StockStep:
    """One step of either phase on a ready batch, in bf16, with its schedules held constant."""

    def __init__(self, config: RunConfig, spec: ModelSpec, device: torch.device) -> None:
        self.recipe, self.dino, self.device = config.recipe, config.phase == "pretrain", device
        self.model = model = timm_model(spec, any_size=self.dino)
        if self.dino:
            sizes = dict(zip(("hidden", "bottleneck", "outputs"), self.recipe.head, strict=True))
            self.model = nn.Sequential(model, DinoHead(model.num_features, **sizes))
            self.teacher = copy.deepcopy(self.model).to(device).eval().requires_grad_(False)
            self.teacher_weights: list[Tensor] = list(self.teacher.parameters())
            self.temperature = torch.tensor(self.recipe.teacher_temperature[0], device=device)
            self.centre = torch.zeros(sizes["outputs"], device=device)
        self.weights: list[Tensor] = list(self.model.to(device).parameters())
        self.forward: Callable[..., Any] = self.loss
        self.optimizer = torch.optim.AdamW(
            self.weights, lr=1e-4, fused=device.type != "meta", capturable=device.type == "cuda"
        )

    def loss(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor | None]:
        """The loss and, with DINO, the teacher's mean output."""
        if not self.dino:
            return cross_entropy(self.model(first), second), None
        backbone, head = self.model
        batch = first.shape[0] // 2
        with torch.no_grad():
            teacher = self.teacher(first).unflatten(0, (2, batch))
        student = head(torch.cat([backbone(first), backbone(second)])).unflatten(0, (-1, batch))
        loss, _ = dino_loss(student, teacher, self.centre, self.temperature)
        return loss, teacher.float().mean((0, 1))

    def __call__(self, batch: Batch) -> None:
        with torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False):
            loss, mean_output = self.forward(*batch)
        loss.backward()
        self.last_loss = loss.detach()
        with torch.no_grad():
            if self.dino:
                grads: list[Any] = [weight.grad for weight in self.weights]
                norms = torch.stack(torch._foreach_norm(grads))
                factors = (self.recipe.clip / (norms + 1e-6)).clamp(max=1)
                torch._foreach_mul_(grads, list(factors.unbind()))
            else:
                nn.utils.clip_grad_norm_(self.weights, self.recipe.clip)
            self.optimizer.step()
            self.optimizer.zero_grad()
            if self.dino:
                torch._foreach_lerp_(self.teacher_weights, self.weights, 1 - self.recipe.momentum)
                self.centre.lerp_(mean_output, 1 - self.recipe.centre_momentum)


def _blur(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2.0)))


def _transforms(config: RunConfig, data: Dataset) -> list[Callable[[Image.Image], Tensor]]:
    """The recipe's augmentation with PIL, one transform for each view of an image."""
    style, size = get_style(data.style, light=config.preset_name == "tiny"), data.img_size
    flip, finish = T.RandomHorizontalFlip(), [T.ToTensor(), T.Normalize(data.mean, data.std)]
    if config.phase == "finetune":
        policy = T.AutoAugment(T.AutoAugmentPolicy.CIFAR10)
        erase = T.RandomErasing(style.erase_p, scale=(0.02, 0.4))
        return [T.Compose([flip, T.RandomCrop(size, style.padding), policy, *finish, erase])]

    def view(side: int, area: tuple[float, float], blur_p: float, *more: Any) -> T.Compose:
        crop = T.RandomResizedCrop(side, area, interpolation=T.InterpolationMode.BICUBIC)
        jitter = T.RandomApply([T.ColorJitter(*style.jitter, style.hue)], style.jitter_p)
        colour = [jitter, T.RandomGrayscale(style.grey_p), T.RandomApply([_blur], blur_p)]
        return T.Compose([crop, flip, *colour, *more, *finish])

    return [
        view(size, style.global_area, style.blur_p[0]),
        view(size, style.global_area, style.blur_p[1], T.RandomSolarize(128, style.solarise_p)),
        *[view(size // 2, style.local_area, style.blur_p[2])] * style.local_views,
    ]


class _Images(torch.utils.data.Dataset):
    """Held in memory and handed out through PIL, as torchvision's CIFAR is."""

    def __init__(self, config: RunConfig, data: Dataset) -> None:
        self.pixels = data.train.images.permute(0, 2, 3, 1).contiguous().numpy()
        self.labels, self.transforms = data.train.labels.tolist(), _transforms(config, data)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[list[Tensor], int]:
        image = Image.fromarray(self.pixels[index])
        return [transform(image) for transform in self.transforms], self.labels[index]


def cores() -> int:
    return len(os.sched_getaffinity(0))


def loaded_batches(
    config: RunConfig, data: Dataset, device: torch.device, workers: int
) -> Generator[Batch, None, None]:
    """Batches from one endless epoch, so that the workers never restart."""
    images = _Images(config, data)
    loader = DataLoader(
        images,
        config.batch_size,
        sampler=RandomSampler(images, num_samples=10**9),
        num_workers=workers,
        pin_memory=device.type == "cuda",
    )
    mixes = [v2.CutMix(num_classes=data.num_classes), v2.MixUp(num_classes=data.num_classes)]
    for views, labels in loader:
        *views, labels = (tensor.to(device, non_blocking=True) for tensor in (*views, labels))
        if config.phase == "pretrain":
            yield torch.cat(views[:2]), torch.cat(views[2:])
        elif random.random() < 0.5:
            yield random.choice(mixes)(views[0], labels)
        else:
            yield views[0], F.one_hot(labels, data.num_classes).float()
