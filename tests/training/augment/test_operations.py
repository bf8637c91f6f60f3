"""Each operation, with a different setting per image, against torchvision one image at a time."""

import pytest
import torch
from scipy.stats import ks_2samp
from torchvision import transforms
from torchvision.transforms.autoaugment import _apply_op
from torchvision.transforms.v2 import functional as tv

from actfuse_training.augment import Normalise, colour
from actfuse_training.augment.autoaugment import Operation, Stage
from actfuse_training.augment.draws import BOX_DRAWS, Box, random_box, random_int
from actfuse_training.augment.resample import GaussianBlur, ResizedCrop

ROUNDING = {"atol": 2e-3, "rtol": 0}  # of fp32, in levels out of 255


def each(function, images, settings):
    pairs = zip(images.cpu() / 255, settings.tolist(), strict=True)
    return 255 * torch.stack([function(image, setting) for image, setting in pairs])


@pytest.mark.parametrize(
    ("ours", "theirs", "low", "high"),
    [
        (colour.brightness, tv.adjust_brightness, 0, 2),
        (colour.contrast, tv.adjust_contrast, 0, 2),
        (colour.saturation, tv.adjust_saturation, 0, 2),
        (colour.hue, tv.adjust_hue, -0.5, 0.5),
        (colour.solarise, lambda image, level: tv.solarize(image, level / 255), 0.5, 200.5),
    ],
)
def test_colour(ours, theirs, low, high, make_images, device):
    images = make_images(9).float()
    images[:, :, 0, :4] = torch.tensor([[0, 255, 9, 9], [0, 255, 9, 70], [0, 255, 9, 70]])  # ties
    settings = torch.linspace(low, high, 9)
    result = ours(images.to(device), settings.to(device)).cpu()
    torch.testing.assert_close(result, each(theirs, images, settings), **ROUNDING)


def test_grey(make_images):
    images = make_images(4).float()
    torch.testing.assert_close(colour.grey(images), tv.rgb_to_grayscale(images), **ROUNDING)


@pytest.mark.parametrize("size", [4, 16, 32])
def test_blur(size, make_images, device):
    images, sigmas = make_images(6, size).float(), torch.linspace(0.1, 2, 6)
    blur, taps = GaussianBlur(size, 2.0).to(device), min(13, 2 * size - 1)
    expected = each(lambda image, sigma: tv.gaussian_blur(image, taps, sigma), images, sigmas)
    images, sigmas = images.to(device), sigmas.to(device)
    torch.testing.assert_close(blur(images, sigmas).cpu(), expected, **ROUNDING)
    assert torch.equal(blur(images, 0 * sigmas), images)


@pytest.mark.parametrize(("size", "out"), [(32, 32), (32, 16), (64, 32), (8, 4)])
def test_resized_crop(size, out, make_images, device):
    images, views = make_images(5, size).float(), 3
    draws = torch.rand(5 * views, BOX_DRAWS, device=device)
    box = random_box(draws, size, (0.1, 1), (0.5, 2), longest=size, fallback=size)
    flips = torch.arange(5 * views, device=device) % 2 == 1
    result = ResizedCrop(size, out).to(device)(images.to(device), box, flips).cpu()
    for i, place in enumerate(torch.stack(box, 1).tolist()):
        view = tv.resized_crop(images[i // views], *place, [out, out], tv.InterpolationMode.BICUBIC)
        expected = (tv.horizontal_flip(view) if flips[i] else view).clamp(0, 255)
        torch.testing.assert_close(result[i], expected, **ROUNDING)


def test_boxes_are_distributed_as_torchvisions():
    area, aspect, image = (0.5, 1.0), (3 / 4, 4 / 3), torch.empty(3, 32, 32)
    ours = random_box(torch.rand(4000, BOX_DRAWS), 32, area, aspect, longest=32, fallback=32)
    theirs = [transforms.RandomResizedCrop.get_params(image, area, aspect) for _ in range(1500)]
    for mine, reference in zip(ours, Box(*torch.tensor(theirs).T), strict=True):
        assert ks_2samp(mine, reference).pvalue > 0.01
    assert (ours.top + ours.height).max() == (ours.left + ours.width).max() == 32


def test_box_falls_back_when_no_attempt_fits():
    box = random_box(torch.rand(8, BOX_DRAWS), 32, (0.9, 1), (3, 4), longest=32, fallback=32)
    assert torch.stack(box, 1).tolist() == [[0, 0, 32, 32]] * 8


def test_the_largest_draw_stays_in_range():
    counts = torch.arange(1, 300)
    largest = torch.nextafter(torch.ones(299), torch.zeros(299))
    assert torch.equal(random_int(largest, counts), counts - 1)


SPACE = transforms.AutoAugment()._augmentation_space
# These cut a float down to a level, so the order of the arithmetic decides exact ties.
TRUNCATING = {"Color", "Contrast", "Sharpness", "AutoContrast"}


@pytest.mark.parametrize("size", [32, 64])
@pytest.mark.parametrize("name", SPACE(10, (32, 32)))
def test_autoaugment_operation_at_every_magnitude(name, size, make_images, device):
    magnitudes, signed = SPACE(10, (size, size))[name]
    magnitudes = magnitudes.expand(10).tolist()
    magnitudes += [-m for m in magnitudes if signed]
    images = make_images(len(magnitudes), size)
    images[0, 0], images[1, 1, 1:] = 7, 255  # a flat channel, and one that is nearly so
    stage = Stage([Operation(name, m) for m in magnitudes], size).to(device)
    result = stage(images.to(device), torch.arange(len(images), device=device)).cpu()
    nearest = tv.InterpolationMode.NEAREST
    pairs = zip(images, magnitudes, strict=True)
    expected = torch.stack([_apply_op(image, name, m, nearest, None) for image, m in pairs])
    error = (result.int() - expected.int()).abs()
    if name in TRUNCATING:
        assert error.max() <= 1
        assert error.float().mean() < 0.05
    elif name.startswith("Shear"):
        # A row that moves by a whole number and a half has two nearest neighbours.
        shift = torch.tensor(magnitudes)[:, None] * (torch.arange(size) + 0.5)
        decided = (shift % 1 - 0.5).abs() > 1e-4
        assert not error.amax((1, 3 if name == "ShearX" else 2))[decided].any()
    else:
        assert not error.any()


def test_input_scales(make_images):
    images, mean, std = make_images(2), (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)
    images[0, 0, 0, :2] = torch.tensor([0, 255])
    torch.testing.assert_close(Normalise(mean, std)(images), tv.normalize(images / 255, mean, std))
    unit = Normalise(mean, std, "unit")(images)
    assert (unit.min().item(), unit.max().item()) == pytest.approx((0.01, 1.0))
    assert torch.equal(Normalise(mean, std, "raw")(images), images.float())
    assert Normalise(mean, (0.2, 0.0, 0.3))(images).isfinite().all()
    with pytest.raises(ValueError, match="standard, unit, raw"):
        Normalise(mean, std, "zscore")
