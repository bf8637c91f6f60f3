from dataclasses import replace

import pytest
import torch
from torchvision import transforms
from torchvision.transforms.autoaugment import _apply_op
from torchvision.transforms.v2 import functional as tv

from actfuse_training.augment import FinetuneAugment, get_style
from actfuse_training.augment.autoaugment import POLICY_DRAWS, AutoAugment
from actfuse_training.augment.draws import BOX_DRAWS
from actfuse_training.augment.finetune import MIX_DRAWS, erase, mix


@pytest.mark.parametrize(("style", "size"), [("cifar", 32), ("imagenet", 64)])
def test_every_sub_policy_after_flip_and_crop_matches_torchvision(
    style, size, make_images, raw, device
):
    style = replace(get_style(style), erase_p=0, cutmix_p=0, mixup_p=0)
    augment = FinetuneAugment(style, size, raw, 10).to(device)
    images, draws = make_images(100, size), augment.draw(100).cpu()
    draws[:, 4] = (torch.arange(100) % 25 + 0.5) / 25
    draws[:50, 5:7] = 1e-3  # both stages apply
    result = augment(images.to(device), torch.zeros(100, device=device), draws.to(device))[0].cpu()

    reference = transforms.AutoAugment(transforms.AutoAugmentPolicy(style.policy))
    space = reference._augmentation_space(10, (size, size))
    for i, (image, row) in enumerate(zip(images, draws.tolist(), strict=True)):
        image = tv.horizontal_flip(image) if row[0] < 0.5 else image
        image = tv.crop(tv.pad(image, [4]), int(9 * row[2]), int(9 * row[3]), size, size)
        for stage, (name, p, strength) in enumerate(reference.policies[i % 25]):
            if row[5 + stage] < p:
                magnitudes, signed = space[name]
                m = 0.0 if strength is None else float(magnitudes[strength])
                m = -m if signed and row[7 + stage] < 0.5 else m
                image = _apply_op(image, name, m, tv.InterpolationMode.NEAREST, None)
        # A second stage can magnify a tie that the first rounded the other way.
        assert ((result[i] - image).abs() > 1).float().mean() < 0.05, reference.policies[i % 25]


def test_each_image_draws_its_own_sub_policy():
    policy = AutoAugment("cifar10", 32)
    for stage, choice in enumerate(policy.choose(torch.rand(50_000, POLICY_DRAWS))):
        shares = choice.bincount(minlength=51)[1:].view(25, 2) / 1000
        expected = policy.probabilities[:, stage, None].expand(25, 2)
        torch.testing.assert_close(shares, expected, atol=0.12, rtol=0)  # four sigma


def test_erase_paints_one_box_in_a_quarter_of_the_images():
    images, fill = torch.rand(800, 3, 32, 32), torch.tensor([2.0, 3, 4]).view(3, 1, 1)
    result = erase(images, torch.rand(800, 1 + BOX_DRAWS), 0.25, fill)
    painted = result[:, 0] == 2
    hit = painted.flatten(1).any(1)
    assert hit.float().mean() == pytest.approx(0.25, abs=0.05)
    assert torch.equal(result[~hit], images[~hit])
    for image, erased, mask in zip(images[hit], result[hit], painted[hit], strict=True):
        (top, left), (bottom, right) = mask.nonzero()[[0, -1]].tolist()
        height, width = bottom - top + 1, right - left + 1
        assert torch.equal(erased, tv.erase(image, top, left, height, width, fill))
        assert 0.015 < height * width / 1024 < 0.43  # 0.02 to 0.4, in whole pixels


@pytest.mark.parametrize("n", [1, 7, 600])
def test_targets_give_each_class_its_share_of_the_pixels(n):
    labels = torch.arange(n) % 3
    targets = torch.eye(3)[labels]
    images = targets[:, :, None, None].expand(n, 3, 16, 16)  # each class lights its own channel
    mixed, soft = mix(images, targets, torch.rand(n, MIX_DRAWS), 0.5, 0.5)
    torch.testing.assert_close(mixed.mean((2, 3)), soft)
    torch.testing.assert_close(soft.sum(1), torch.ones(n))
    assert n == 1 or not torch.equal(soft, targets)


def test_cutmix_matches_torchvisions_box():
    images = torch.arange(2.0).view(2, 1, 1, 1).expand(2, 3, 32, 32)
    draws = torch.tensor([[0.1, 0.25, 2.5 / 32, 20.5 / 32]] * 2)
    mixed, soft = mix(images, torch.eye(2), draws, 0.25, 0.25)
    # A quarter of the area is 16 x 16; about (2, 20), the top edge clips it to 10 x 16.
    assert torch.equal(mixed[0], tv.erase(images[0], 0, 12, 10, 16, torch.tensor(1.0)))
    assert soft[0].tolist() == [1 - 160 / 1024, 160 / 1024]


def test_half_the_batches_are_unmixed_and_a_quarter_get_each_kind(raw):
    style = replace(get_style("unflipped"), autoaugment=False, padding=0, erase_p=0)
    augment = FinetuneAugment(style, 32, raw, 2)
    labels = torch.tensor([0, 1, 0, 1])
    images = (255 * labels).to(torch.uint8).view(4, 1, 1, 1).expand(4, 3, 32, 32)
    draws = torch.cat([augment.draw(4) for _ in range(400)])
    mixed = augment(images.repeat(400, 1, 1, 1), labels.repeat(400), draws)[0].view(400, 4, -1)
    assert torch.equal(mixed[:, 0], mixed[:, 2])  # one choice for the whole batch
    cut = mixed[:, 0].amax(1) > mixed[:, 0].amin(1)
    blended = ~cut & (mixed[:, 0, 0] > 0)
    assert cut.float().mean() == pytest.approx(0.25, abs=0.07)
    assert blended.float().mean() == pytest.approx(0.25, abs=0.07)


@pytest.mark.parametrize("name", ["digits", "unflipped"])
def test_some_styles_never_mirror(name, raw):
    augment = FinetuneAugment(get_style(name, light=True), 8, raw, 2)
    images = torch.zeros(200, 3, 8, 8, dtype=torch.uint8)
    images[..., 1] = 255
    result, _ = augment(images, torch.zeros(200), augment.draw(200))
    assert result.amax((0, 1, 2)).tolist() == [255] * 3 + [0] * 5  # moved by a pixel at most
