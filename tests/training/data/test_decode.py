import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from actfuse_models.pixels import Decoder, ImageError
from actfuse_training.data import DataError, ReadOptions, decode, load_dataset

RGB = np.random.default_rng(0).integers(0, 256, (16, 16, 3), dtype=np.uint8)
GREY = RGB[..., 0]


@pytest.fixture
def round_trip(tmp_path):
    def run(image, name, **options):
        image.save(tmp_path / name, **options)
        return Decoder(16, 16).from_file(str(tmp_path / name)).transpose(1, 2, 0)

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


def save_all(root, values):
    """Each file gets another row first, so that none is a copy."""
    for number, path in enumerate(sorted(root.rglob("*.png"))):
        Image.fromarray(np.roll(values, number, axis=0)).save(path)
    return root


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_the_bits_in_use_are_detected_beside_an_8_bit_file(bits, pets):
    expected = load_dataset(save_all(pets, GREY), img_size=8)
    last = max(pets.rglob("*.png"))
    eight_bits = last.read_bytes()
    save_all(pets, np.rint(GREY * ((2**bits - 1) / 255)).astype(np.uint16))
    last.write_bytes(eight_bits)
    data = load_dataset(pets, img_size=8)
    assert (data.fingerprint, data.bit_depth) == (expected.fingerprint, bits)


def test_a_hot_pixel_makes_the_depth_a_question(pets):
    values = np.tile(GREY, (4, 4)).astype(np.uint16) * 16
    values[0, 0] = 65535
    twelve = load_dataset(save_all(pets, values), img_size=64, options=ReadOptions(bit_depth=12))
    assert twelve.test.images[0, 0, 0, :3].tolist() == [255, *GREY[0, 1:3]]
    with pytest.raises(DataError, match="could have 12 or 16 bits"):
        load_dataset(pets, img_size=64)  # not the cached entry, which has the given depth
    assert load_dataset(pets, img_size=64, options=ReadOptions(bit_depth=16)).mean[0] < 0.04


def png_of_16_bit_colour(values):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = b"IHDR" + struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0)
    chunks = (header, b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def test_16_bit_colour_is_read_only_if_it_uses_the_high_bits(pets):
    path = pets / "train/cat/1.png"
    path.write_bytes(png_of_16_bit_colour(RGB.astype(int) * 257))
    assert (load_dataset(pets, img_size=16).train.images[0].permute(1, 2, 0).numpy() == RGB).all()
    path.write_bytes(png_of_16_bit_colour(RGB.astype(int) * 16))
    with pytest.raises(DataError, match="holds 12-bit colour"):
        load_dataset(pets, img_size=16)


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_a_16_bit_tiff_where_white_is_zero(compression, round_trip, tmp_path):
    negative = Image.fromarray((255 - GREY).astype(np.uint16) * 257)
    pixels = round_trip(negative, "a.tif", tiffinfo={262: 0}, compression=compression)
    assert (pixels == GREY[..., None]).all()
    as_in_old_runs = Decoder(16, 16, inverts_white_zero=False).from_file(str(tmp_path / "a.tif"))
    assert (as_in_old_runs == 255 - GREY).all()


def test_a_tiff_s_preview_page_is_skipped(round_trip):
    image, small, marked = Image.fromarray(RGB), Image.new("L", (4, 4)), Image.new("L", (16, 16))
    marked.encoderinfo = {"tiffinfo": {254: 1}}
    for first, second in ((image, small), (small, image), (image, marked)):
        assert (round_trip(first, "a.tif", save_all=True, append_images=[second]) == RGB).all()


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
    with pytest.raises(ImageError, match=r"stack\.tif: it has 3 frames"):
        round_trip(image, "stack.tif", save_all=True, append_images=[image, image])
    with pytest.raises(ImageError, match=r"float\.tif: floating-point"):
        round_trip(image.convert("F"), "float.tif")
    with pytest.raises(ImageError, match=r"signed\.tif: its values are outside"):
        round_trip(Image.fromarray(GREY.astype(np.int32) - 100), "signed.tif")


@pytest.fixture
def many(make_tree, monkeypatch):
    """More tasks than two workers' queue holds."""
    monkeypatch.setattr(decode, "CHUNK", 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    root = make_tree({f"{i}.png": i for i in range(41)})
    return [str(root / f"{i}.png") for i in range(41)]


def test_workers_keep_the_order_and_report_a_bad_file(many):
    assert np.concatenate(list(decode.decode_files(many, Decoder(8))))[:, 0, 0, 0].tolist() == [
        *range(41)
    ]
    os.truncate(many[30], 3)
    with pytest.raises(DataError, match=r"30\.png"):
        list(decode.decode_files(many, Decoder(8)))


def test_a_dead_worker_is_an_error_not_a_hang(many, monkeypatch):
    parent = os.getpid()
    monkeypatch.setattr(Decoder, "from_file", lambda *_: os.getpid() == parent or os._exit(1))
    with pytest.raises(DataError, match="a worker process died"):
        list(decode.decode_files(many, Decoder(8)))
