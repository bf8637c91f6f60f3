import errno
import json
import multiprocessing
import os
import signal
import tempfile
import time
from pathlib import Path

import pytest
import torch
from PIL import Image

from actfuse_models.pixels import Decoder
from actfuse_training.data import DataError, load_dataset

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def decoded(tmp_path, monkeypatch):
    """Counts the files decoded so far, by this process and its children."""
    log, original = tmp_path / "log", Decoder.from_file
    log.touch()

    def logging(*arguments):
        with log.open("a") as file:
            file.write(".")
        time.sleep(0.01)  # long enough for other processes to arrive
        return original(*arguments)

    monkeypatch.setattr(Decoder, "from_file", logging)
    return lambda: log.stat().st_size


def test_images_are_decoded_once_and_the_cache_is_not_writable_through_them(pets, decoded):
    first = load_dataset(pets)
    first.train.images.zero_()
    second = load_dataset(pets)
    assert decoded() == 4
    assert second.train.images[:, 0, 0, 0].tolist() == [100, 200]
    assert second.mean == pytest.approx([150 / 255] * 3)
    assert second.std == pytest.approx([50 / 255] * 3)


def test_progress_shows_on_a_terminal(pets, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    load_dataset(pets.rename(pets.with_name("[bold]pets")))
    shown = capsys.readouterr().err
    assert "Decoding [bold]pets" in shown
    assert "100%" in shown


def replace_keeping_size_and_time(root):
    path = root / "train/cat/extra.bmp"
    before = path.stat()
    time.sleep(0.02)  # a tick of the file system's clock
    Image.new("L", (32, 32), 7).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        replace_keeping_size_and_time,
        lambda root: (root / "train/cat/extra.bmp").unlink(),
        lambda root: (root / "train/cat/extra.bmp").rename(root / "train/dog/extra.bmp"),
        lambda root: Image.new("L", (9, 9)).save(root / "test/dog/new.png"),
    ],
)
def test_a_change_is_noticed_and_replaces_the_entry(change, pets, make_tree, cache):
    before = load_dataset(make_tree({"train/cat/extra.bmp": 150}))
    change(pets)
    assert load_dataset(pets).fingerprint != before.fingerprint
    assert len(list(cache.rglob("meta.json"))) == 1
    assert before.train.images[:, 0, 0, 0].tolist() == [100, 150, 200]  # a running job's copy


@pytest.mark.parametrize("name", ["meta.json", "train.images", "test.labels"])
@pytest.mark.parametrize("length", [0, 8])
def test_a_damaged_entry_is_rebuilt(name, length, pets, cache, contents):
    load_dataset(pets)
    os.truncate(next(cache.rglob(name)), length)
    data = load_dataset(pets)
    assert contents(data, data.train) == [("cat", 100), ("dog", 200)]
    assert contents(data, data.test) == [("cat", 101), ("dog", 201)]


def test_a_newer_version_is_refused_by_name(pets, cache):
    load_dataset(pets)
    next(cache.rglob("meta.json")).write_text(json.dumps({"version": 99}))
    with pytest.raises(DataError, match="cache version 99"):
        load_dataset(pets)


def test_a_full_disk_is_one_error_and_leaves_nothing(pets, cache, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(DataError, match=r"ACTFUSE_CACHE.*No space left"):
        load_dataset(pets)
    assert [path.suffix for path in (cache / "datasets").iterdir()] == [".lock"]


def test_several_processes_decode_once_between_them(pets, decoded):
    ranks = [FORK.Process(target=load_dataset, args=(pets,)) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0, 0]
    assert decoded() == 4


def test_a_killed_build_blocks_and_spoils_nothing(pets, cache):
    def die_while_writing():
        os.fsync = lambda descriptor: signal.raise_signal(signal.SIGKILL)
        load_dataset(pets)

    process = FORK.Process(target=die_while_writing)
    process.start()
    process.join()
    assert list(cache.rglob("*.partial"))
    assert torch.equal(load_dataset(pets).test.labels, torch.tensor([0, 1]))
    assert not list(cache.rglob("*.partial"))


def test_a_read_only_cache_is_read_and_left_as_it_is(monkeypatch, capsys):
    # Not under pytest's folder, which only its owner may enter.
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("ACTFUSE_CACHE", folder)
        expected = load_dataset("digits")
        paths = [Path(folder), *Path(folder).rglob("*")]
        for path in paths:
            path.chmod(0o555)
        user = os.geteuid()
        os.seteuid(user or 65534)  # root ignores permissions
        try:
            cached, quiet = load_dataset("digits"), capsys.readouterr().err
            uncached = load_dataset("digits", img_size=12)
        finally:
            os.seteuid(user)
        assert {Path(folder), *Path(folder).rglob("*")} == set(paths)
    assert torch.equal(cached.train.images, expected.train.images) and not quiet
    assert uncached.img_size == 12 and uncached.train.images.max() == 255
