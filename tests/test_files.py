import errno
import os

import pytest

from actfuse.files import atomic_write, remove_partial_writes


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a[1].json").write_text("old")
    return tmp_path / "a[1].json"


def test_the_file_changes_only_when_the_block_ends(path):
    with atomic_write(path) as first:
        first.write_text("first")
        with atomic_write(path) as second:
            second.write_text("second")
            assert path.read_text() == "old"
        assert path.read_text() == "second"
    assert path.read_text() == "first"
    assert list(path.parent.iterdir()) == [path]


def test_an_interrupted_write_leaves_the_old_file_alone(path):
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as temporary:
        temporary.write_text("ne")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


def test_an_error_names_the_file_it_is_about(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def failure(target, write):
        with pytest.raises(OSError) as caught, atomic_write(target) as temporary:
            write(temporary)
        return caught.value.errno, caught.value.filename

    monkeypatch.setattr(os, "fsync", full)
    missing = path.parent / "missing" / "b"
    assert failure(path, lambda file: file.touch()) == (errno.ENOSPC, str(path))
    assert failure(missing, lambda file: file.touch()) == (errno.ENOENT, str(missing))
    assert failure(path, lambda file: missing.read_text()) == (errno.ENOENT, str(missing))
    assert path.read_text() == "old"


def test_what_a_killed_writer_left_can_be_removed(path):
    writer = atomic_write(path)
    writer.__enter__().touch()
    assert len(list(path.parent.iterdir())) == 2
    remove_partial_writes(path)
    assert list(path.parent.iterdir()) == [path]
