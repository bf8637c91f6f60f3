import os

import numpy as np
import pytest
from PIL import Image

from actfuse_training.data import DataError, decode, load_dataset

RGB = np.random.default_rng(0).integers(0, 256, (16, 16, 3), dtype=np.uint8)
GREY = RGB[..., 0]


@pytest.fixture
def round_trip(tmp_path):
    def run(image, name, **options):
        image.save(tmp_path / name, **options)
        return decode.decode_file(str(tmp_path / name), 16).transpose(1, 2, 0)

    return run


@pytest.mark.parametrize(
    ("mode", "name"), [("L", "a.png"), ("LA", "a.png"), ("P", "a.gif"), ("CMYK", "a.tif")]
)
def test_every_mode_gives_the_same_grey(mode, name, round_trip):
    assert (round_trip(Image.fromarray(GREY).convert(mode), name) == GREY[..., None]).all()


@pytest.mark.parametrize(("order", "name"), [("<", "a.png"), (">", "a.tif"), ("<", "a.pgm")])
def test_16_bits_are_scaled_not_clipped(order, name, round_trip):
    image = Image.fromarray((GREY.astype(int) * 257).astype(f"{order}u2"))
    assert (round_trip(image, name) == GREY[..., None]).all()


def test_12_bit_data_in_16_bit_files_gets_a_note(pets, capsys):
    for path in pets.rglob("*.png"):
        Image.fromarray(GREY.astype(np.uint16) * 16).save(path)
    load_dataset(pets)
    assert "use only the low bits" in capsys.readouterr().err


def test_transparent_pixels_are_white(round_trip):
    opaque = GREY[..., None] > 100
    image = Image.fromarray(np.concatenate([RGB, np.uint8(255) * opaque], axis=2))
    assert (round_trip(image, "a.png") == np.where(opaque, RGB, 255)).all()
    assert (round_trip(Image.new("P", (16, 16), 0), "b.png", transparency=0) == 255).all()


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg"])
def test_exif_rotation_is_applied(name, round_trip):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned clockwise
    image = Image.fromarray(RGB)
    stored = round_trip(image, name)
    assert (round_trip(image, name, exif=exif) == np.rot90(stored, -1)).all()


def test_an_oblong_image_gives_its_central_square(round_trip):
    assert (
        round_trip(Image.fromarray(np.pad(RGB, ((0, 0), (5, 5), (0, 0)))), "a.png") == RGB
    ).all()


def test_a_large_jpeg_matches_its_png(round_trip):
    image = Image.fromarray(GREY).resize((803, 601), Image.Resampling.BICUBIC)
    exif = Image.Exif()
    exif[0x0112] = 3  # to be shown upside down
    jpeg = round_trip(image.rotate(180), "a.jpg", quality=95, exif=exif)
    difference = jpeg.astype(int) - round_trip(image, "a.png")
    assert np.abs(difference).mean() < 2


def test_volumes_and_float_pixels_are_refused(round_trip):
    image = Image.fromarray(GREY)
    with pytest.raises(DataError, match=r"stack\.tif: it has 3 frames"):
        round_trip(image, "stack.tif", save_all=True, append_images=[image, image])
    with pytest.raises(DataError, match=r"float\.tif: floating-point"):
        round_trip(image.convert("F"), "float.tif")
    with pytest.raises(DataError, match=r"signed\.tif: its values lie outside"):
        round_trip(Image.fromarray(GREY.astype(np.int32) - 100), "signed.tif")


@pytest.fixture
def many(make_tree, monkeypatch):
    """More tasks than two workers' queue holds."""
    monkeypatch.setattr(decode, "CHUNK", 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    root = make_tree({f"{i}.png": i for i in range(41)})
    return [str(root / f"{i}.png") for i in range(41)]


def test_workers_keep_the_order_and_report_a_bad_file(many):
    assert np.concatenate(list(decode.decode_files(many, 8)))[:, 0, 0, 0].tolist() == [*range(41)]
    os.truncate(many[30], 3)
    with pytest.raises(DataError, match=r"30\.png"):
        list(decode.decode_files(many, 8))


def test_a_dead_worker_is_an_error_not_a_hang(many, monkeypatch):
    parent = os.getpid()
    monkeypatch.setattr(decode, "decode_file", lambda *_: os.getpid() == parent or os._exit(1))
    with pytest.raises(DataError, match="a process died"):
        list(decode.decode_files(many, 8))
