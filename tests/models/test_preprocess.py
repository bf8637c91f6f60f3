import pickle

import numpy as np
import pytest
import timm.data
import torch
from PIL import ExifTags, Image

from actfuse_models import create_model, load_model, save_model, to_timm
from actfuse_training.augment import Normalise

RGB = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)
NOTES = {"classes": ["cat", "dog"], "mean": [0.2, 0.4, 0.6], "std": [0.1, 0.3, 0.0]}


@pytest.fixture
def trained(tmp_path):
    def load(input_scale="standard", **notes):
        model = create_model("vit", preset="tiny", img_size=8, num_classes=2)
        save_model(model, tmp_path / "model.safetensors", input_scale=input_scale, **NOTES | notes)
        return load_model(tmp_path)

    return load


@pytest.mark.parametrize("input_scale", ["standard", "unit", "raw"])
def test_ours_and_timm_s_give_the_inputs_of_training(input_scale, trained, tmp_path):
    model, normalise = trained(input_scale), Normalise(NOTES["mean"], NOTES["std"], input_scale)
    image = Image.fromarray(RGB).resize((24, 24))
    image.save(tmp_path / "a.png")
    pixels = np.array(image.resize((8, 8), Image.Resampling.BICUBIC)).transpose(2, 0, 1)
    expected = normalise(torch.from_numpy(pixels))
    preprocess = pickle.loads(pickle.dumps(model.preprocess))  # as a DataLoader's workers do
    for given in (image, tmp_path / "a.png"):
        torch.testing.assert_close(preprocess(given), expected)
    for owner in (model, to_timm(model)):
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(owner))
        torch.testing.assert_close(transform(image), expected)


def test_an_image_is_turned_upright_and_left_as_it_was(trained):
    preprocess, lying = trained().preprocess, Image.fromarray(np.rot90(RGB))
    lying.getexif()[ExifTags.Base.Orientation] = 6
    assert torch.equal(preprocess(lying), preprocess(Image.fromarray(RGB)))
    assert np.array_equal(lying, np.rot90(RGB))


def test_16_bit_images_are_read_at_the_model_s_depth(trained):
    plain, deep = Image.fromarray(RGB[..., 0]), Image.fromarray(RGB[..., 0].astype("u2") << 4)
    preprocess = trained(data_version=2, bit_depth=12).preprocess
    assert torch.equal(preprocess(deep), preprocess(plain))
    with pytest.raises(ValueError, match="set bit_depth"):
        trained(data_version=2).preprocess(deep)


def test_class_names_follow_the_classifier(trained):
    model = trained()
    assert model.classes == model.pretrained_cfg["label_names"] == ["cat", "dog"]
    model.head = torch.nn.Linear(64, 3)
    assert model.classes is None and "label_names" not in model.pretrained_cfg
    model.classes = "abc"
    assert model.pretrained_cfg["label_names"] == ["a", "b", "c"]
    model.pretrained_cfg = {"input_size": (3, 4, 4)}
    assert timm.data.resolve_model_data_config(model)["input_size"] == (3, 4, 4)
