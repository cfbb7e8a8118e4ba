import shutil
from pathlib import Path

import filelock
import numpy as np
import pytest

from purenet.data import DataUnavailableError, mnist
from purenet.data._tfds import fill_cache, read_cache

# Written by format 1, and never to be made again: users' caches hold this layout.
FORMAT_1 = Path(__file__).with_name("cache-v1.npz")
TRAIN_LABELS = [7, 3]


def rewritten(path, **changes):
    with np.load(FORMAT_1) as arrays:
        np.savez(path, **{**arrays, **changes})


def with_changed_pixel(path):
    contents = bytearray(FORMAT_1.read_bytes())
    contents[contents.index(bytes(range(10, 20)))] ^= 1
    path.write_bytes(contents)


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(FORMAT_1.read_bytes()[:-100]),
    "changed pixel": with_changed_pixel,
    "other format": lambda path: rewritten(path, format_version=2),
    "too few labels": lambda path: rewritten(path, train_labels=np.uint8([1])),
    "pickle": lambda path: rewritten(path, train_labels=np.array([7, None])),
}


def make(workspace):
    return Path(shutil.copy(FORMAT_1, workspace))


@pytest.fixture
def path(cache_folder):
    cache_folder.mkdir(parents=True)
    return cache_folder / "mnist-v1.npz"


def test_a_cache_in_format_1_loads_offline(path):
    shutil.copy(FORMAT_1, path)
    data = mnist()
    pixels = np.arange(2 * 28 * 28).reshape(2, 28, 28, 1) % 256
    np.testing.assert_allclose(data.train[0], pixels / 255, rtol=1e-6)
    assert (data.train[1].tolist(), data.test[1].tolist()) == (TRAIN_LABELS, [9])


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_is_never_used_and_is_replaced(path, damage):
    DAMAGE[damage](path)
    with pytest.warns(UserWarning, match="damaged cache"), pytest.raises(DataUnavailableError):
        mnist()
    fill_cache(path, make)
    assert mnist().train[1].tolist() == TRAIN_LABELS


def test_a_write_that_fails_halfway_leaves_nothing(path):
    def fail(workspace):
        make(workspace).write_bytes(b"half")
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        fill_cache(path, fail)
    assert [entry for entry in path.parent.iterdir() if entry.suffix != ".lock"] == []


def test_the_lock_is_held_while_the_file_is_made(path):
    def make_while_another_tries(workspace):
        with pytest.raises(filelock.Timeout):
            filelock.FileLock(path.with_suffix(".lock")).acquire(timeout=0)
        return make(workspace)

    fill_cache(path, make_while_another_tries)
    assert read_cache(path)["train"].labels.tolist() == TRAIN_LABELS


def test_a_cache_that_cannot_be_written_costs_only_a_warning(path):
    path.touch()
    with pytest.warns(UserWarning, match="PURENET_CACHE"):
        splits = fill_cache(path / "under a file.npz", make)
    assert splits["train"].labels.tolist() == TRAIN_LABELS
