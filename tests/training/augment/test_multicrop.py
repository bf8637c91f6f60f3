from dataclasses import replace

import pytest
import torch
from torchvision.transforms.v2 import functional as tv

from actfuse_training.augment import MultiCrop, get_style
from actfuse_training.augment.draws import BOX_DRAWS, random_box


def torchvision_view(image, draws, size, area, blur_p, solarise_p):
    """The study's settings, written out."""
    box = random_box(draws[None, :BOX_DRAWS], 32, area, (3 / 4, 4 / 3), longest=32, fallback=32)
    flip, jitter, *amounts, grey, blur, sigma, solarise = draws[BOX_DRAWS:].tolist()
    x = tv.resized_crop(image / 255, *map(int, box), [size, size], tv.InterpolationMode.BICUBIC)
    x = x.clamp(0, 1)
    if flip < 0.5:
        x = tv.horizontal_flip(x)
    if jitter < 0.8:
        x = tv.adjust_brightness(x, 0.6 + 0.8 * amounts[0])
        x = tv.adjust_contrast(x, 0.6 + 0.8 * amounts[1])
        x = tv.adjust_saturation(x, 0.8 + 0.4 * amounts[2])
        x = tv.adjust_hue(x, -0.1 + 0.2 * amounts[3])
    if grey < 0.2:
        x = tv.rgb_to_grayscale(x, 3)
    if blur < blur_p:
        x = tv.gaussian_blur(x, 13, 0.1 + 1.9 * sigma)
    return 255 * (tv.solarize(x, 128 / 255) if solarise < solarise_p else x)


@pytest.mark.parametrize(
    ("style", "large", "small"),
    [("cifar", (0.7, 1), (0.2, 0.5)), ("imagenet", (0.5, 1), (0.2, 0.4))],
)
def test_all_ten_views_match_torchvision(style, large, small, make_images, raw, device):
    augment = MultiCrop(get_style(style), 32, raw).to(device)
    images, draws = make_images(16), torch.rand(16, augment.n_draws)
    full, local = (views.cpu() for views in augment(images.to(device), draws.to(device)))
    recipe = [(32, large, 1.0, 0.0), (32, large, 0.1, 0.2)] + [(16, small, 0.5, 0.0)] * 8
    views = (*full.chunk(2), *local.chunk(8))
    for result, rows, settings in zip(views, draws.chunk(10, dim=1), recipe, strict=True):
        pairs = zip(images, rows, strict=True)
        expected = torch.stack([torchvision_view(image, row, *settings) for image, row in pairs])
        torch.testing.assert_close(result, expected, atol=5e-3, rtol=0)


def test_local_views_can_be_left_out(make_images, raw):
    augment = MultiCrop(replace(get_style("digits"), local_views=0), 8, raw)
    full, local = augment(make_images(3, 8), augment.draw(3))
    assert (full.shape, local.shape) == ((6, 3, 8, 8), (0, 3, 4, 4))
