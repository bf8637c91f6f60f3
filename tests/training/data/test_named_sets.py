"""Each published format, as a small file of its layout, by path and from a local server."""

import errno
import hashlib
import io
import pickle
import shutil
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch

from actfuse_training.data import DataError, cifar, load_dataset, medmnist, tiny_imagenet
from actfuse_training.data.download import Download


def test_digits():
    data = load_dataset("digits")
    assert (len(data.train), len(data.test), data.img_size, data.style) == (1438, 359, 8, "digits")
    assert set(data.test.labels.bincount().tolist()) == {35, 36, 37}
    assert data.train.images.max() == 255
    # Nearest neighbours find the class only if images and labels are still paired.
    train, test = (split.images.flatten(1).float() for split in (data.train, data.test))
    guesses = data.train.labels[torch.cdist(test, train).argmin(1)]
    assert 0.95 < (guesses == data.test.labels).float().mean() < 1


def test_a_download_is_kept_and_a_damaged_copy_replaced(server, tmp_path):
    url, md5 = server.offer("a.bin", b"payload")
    download = Download(url, "a.bin", md5)
    assert download.fetch(tmp_path).read_bytes() == b"payload"
    download.fetch(tmp_path).write_bytes(b"damaged")
    assert len(server.requests) == 1
    assert download.fetch(tmp_path).read_bytes() == b"payload"


def test_a_read_only_cache_serves_its_downloads_and_takes_no_more(server, tmp_path, monkeypatch):
    def read_only(lock, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    offers = {name: server.offer(name, name.encode()) for name in ("kept", "new")}
    kept, new = (Download(url, name, md5) for name, (url, md5) in offers.items())
    path = kept.fetch(tmp_path)
    monkeypatch.setattr(filelock.FileLock, "acquire", read_only)
    assert (kept.fetch(tmp_path), new.fetch(tmp_path)) == (path, tmp_path / "new")
    assert server.requests == ["/kept", "/new"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda server: server.offer("a.bin", b"another"), "incomplete or altered"),
        (lambda server: setattr(server, "cut", 3), "incomplete or altered"),
        (lambda server: server.files.clear(), r"404.*save it as .*a\.bin"),
    ],
)
def test_a_failed_download_is_named_and_not_kept(fault, message, server, cache, tmp_path):
    url, md5 = server.offer("a.bin", b"payload")
    fault(server)
    with pytest.raises(DataError, match=message):
        Download(url, "a.bin", md5).fetch(tmp_path)
    assert [path.name for path in (cache / "downloads").iterdir()] == ["a.bin.lock"]


def packed(folder, kind):
    return Path(shutil.make_archive(folder, kind, folder.parent, folder.name)).read_bytes()


@pytest.mark.parametrize(("name", "key"), [("cifar10", "labels"), ("cifar100", "fine_labels")])
def test_cifar(name, key, server, tmp_path, cache, monkeypatch):
    reader = cifar.READERS[name]
    folder = tmp_path / "root" / reader.base_folder
    folder.mkdir(parents=True)

    def write(filename, value):
        (folder / filename).write_bytes(body := pickle.dumps(value))
        return [filename, hashlib.md5(body).hexdigest()]

    pixels = np.random.default_rng(0).integers(0, 256, (3, 3072), dtype=np.uint8)
    filename, md5 = write("meta", {reader.meta["key"]: ["plane", "car"]})
    settings = {
        "meta": reader.meta | {"filename": filename, "md5": md5},
        "train_list": [write("train", {"data": pixels[:2], key: [1, 0]})],
        "test_list": [write("test", {"data": pixels[2:], key: [1]})],
    }
    settings["url"], settings["tgz_md5"] = server.offer("c.tar.gz", packed(folder, "gztar"))
    for attribute, value in settings.items():
        monkeypatch.setattr(reader, attribute, value)

    data = load_dataset(name)
    assert (data.classes, data.train.labels.tolist()) == (("plane", "car"), [1, 0])
    assert (data.train.images.numpy() == pixels[:2].reshape(2, 3, 32, 32)).all()
    for path in (folder, folder.parent):
        shutil.rmtree(cache)
        assert load_dataset(path).fingerprint == data.fingerprint
    assert len(server.requests) == 1
    shutil.rmtree(cache)
    (folder / "test").write_bytes(b"junk")
    with pytest.raises(DataError, match="incomplete or damaged"):
        load_dataset(folder)


@pytest.fixture
def tiny(make_tree):
    levels = {
        "train/n02/images/n02_0.JPEG": 200,
        "train/n01/images/n01_0.JPEG": 100,
        "val/images/val_0.JPEG": 202,
        "val/images/val_1.JPEG": 102,
        "test/images/test_0.JPEG": 0,
    }
    root = make_tree(levels, root="tiny-imagenet-200", size=(64, 64))
    (root / "wnids.txt").write_text("n02\nn01\n")
    (root / "train/n01/n01_boxes.txt").write_text("n01_0.JPEG\t0\t0\t9\t9\n")
    lines = "val_0.JPEG\tn02\t0\t0\t9\t9\nval_1.JPEG\tn01\t0\t0\t9\t9\n"
    (root / tiny_imagenet.ANNOTATIONS).write_text(lines)
    return root


def test_tiny_imagenet(tiny, server, contents, monkeypatch):
    data = load_dataset(tiny)
    assert (data.classes, data.style, data.img_size) == (("n01", "n02"), "imagenet", 64)
    assert contents(data, data.train) == [("n01", 100), ("n02", 200)]
    assert contents(data, data.test) == [("n01", 102), ("n02", 202)]

    url, md5 = server.offer("t.zip", packed(tiny, "zip"))
    monkeypatch.setattr(tiny_imagenet, "ARCHIVE", Download(url, "t.zip", md5))
    assert load_dataset("tiny-imagenet").fingerprint == data.fingerprint

    annotations = tiny / tiny_imagenet.ANNOTATIONS
    annotations.write_text(annotations.read_text(), encoding="utf-8-sig", newline="\r\n")
    (tiny / "val/n02").mkdir()
    (tiny / "val/images/val_0.JPEG").rename(tiny / "val/n02/val_0.JPEG")
    assert load_dataset(tiny).fingerprint == data.fingerprint


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("val_0.JPEG\tn02", r"val_1\.JPEG has no line"),
        ("val_0.JPEG\tn09", r"not in wnids\.txt"),
        ("val_0.JPEG\tn02\nval_0.JPEG\tn02", "listed twice"),
    ],
)
def test_tiny_imagenet_annotations_must_cover_val_exactly(lines, message, tiny):
    (tiny / tiny_imagenet.ANNOTATIONS).write_text(lines)
    with pytest.raises(DataError, match=message):
        load_dataset(tiny)


def npz(shape=(28, 28), **changes):
    arrays = {}
    for i, split in enumerate(("train", "val", "test")):
        levels = np.array([200 + i, 100 + i], np.uint8).reshape(2, *[1] * len(shape))
        arrays[f"{split}_images"] = np.broadcast_to(levels, (2, *shape))
        arrays[f"{split}_labels"] = np.array([[1], [0]], np.uint8)
    file = io.BytesIO()
    np.savez_compressed(file, **{k: v for k, v in (arrays | changes).items() if v is not None})
    return file.getvalue()


@pytest.mark.parametrize("shape", [(28, 28), (28, 28, 1), (28, 28, 3)])
def test_npz_by_path(shape, tmp_path, contents):
    path = tmp_path / "organamnist_28.npz"
    path.write_bytes(npz(shape))
    data = load_dataset(path)
    assert (data.train.images.shape, data.style) == ((2, 3, 32, 32), "unflipped")
    assert contents(data, data.val) == [("0", 101), ("1", 201)]
    assert contents(data, data.test) == [("0", 102), ("1", 202)]
    path.write_bytes(npz(shape, test_images=None, test_labels=None))
    data = load_dataset(path)
    assert (data.val, contents(data, data.test)) == (None, [("0", 101), ("1", 201)])


@pytest.mark.parametrize(("size", "suffix"), [(None, ""), (64, "_64")])
def test_medmnist_by_name(size, suffix, server, contents, monkeypatch):
    _, md5 = server.offer(f"pneumoniamnist{suffix}.npz", npz())
    monkeypatch.setattr(medmnist, "URL", server.url + "/{filename}")
    monkeypatch.setitem(medmnist.SETS["pneumoniamnist"], f"md5{suffix}", md5)
    data = load_dataset("PneumoniaMNIST", img_size=size)
    assert contents(data, data.train) == [("normal", 100), ("pneumonia", 200)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda: npz(train_labels=np.zeros((2, 14), int)), "multi-label"),
        (lambda: npz((28, 28, 28)), "3-D volumes"),
        (lambda: npz((3, 28, 28)), "channels first"),
        (lambda: npz(val_images=np.zeros((2, 28, 28))), "val_images is float64"),
        (lambda: npz(test_images=np.zeros((0, 28, 28), np.uint8)), "test_images is empty"),
        (lambda: npz(test_labels=np.arange(3)), "2 images and 3 labels"),
        (lambda: npz(test_labels=np.array([0.5, 1])), "must be integers"),
        (lambda: npz(test_labels=np.array([0, 5])), "class 2 has no images"),
        (lambda: npz(test_labels=np.array([0, None])), "Object arrays"),
        (lambda: npz(val_labels=None), "no item named 'val_labels"),
        (lambda: npz()[:200], "not a zip file"),
    ],
)
def test_an_unusable_npz_is_named_with_its_cause(body, message, tmp_path):
    (tmp_path / "scans.npz").write_bytes(body())
    with pytest.raises(DataError, match=rf"scans\.npz.*{message}"):
        load_dataset(tmp_path / "scans.npz")
