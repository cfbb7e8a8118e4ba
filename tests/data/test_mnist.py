import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from purenet.data import DataError, DataUnavailableError, mnist, mnist_sample
from purenet.data._load import SAMPLE_PATH
from purenet.data._published import PRESET_FILES, PRESETS
from tests.data.idx_files import TRAIN_IMAGES, assert_holds, made_up_arrays, write_folder

REAL_FOLDER = Path(os.environ.get("PURENET_DATA", "absent")).expanduser().resolve() / "mnist"
needs_real_files = pytest.mark.skipif(not REAL_FOLDER.is_dir(), reason="no $PURENET_DATA/mnist")


def test_the_variable_names_the_folder_and_a_path_comes_before_it(monkeypatch, tmp_path, arrays):
    others = made_up_arrays(train_count=2)
    write_folder(tmp_path / "mnist", arrays)
    monkeypatch.setenv("PURENET_DATA", str(tmp_path))
    assert_holds(mnist(), arrays)
    assert_holds(mnist(write_folder(tmp_path / "others", others)), others)


def test_damaged_files_under_the_variable_are_not_passed_over(monkeypatch, tmp_path, arrays):
    (write_folder(tmp_path / "mnist", arrays) / TRAIN_IMAGES).write_bytes(b"<html>")
    monkeypatch.setenv("PURENET_DATA", str(tmp_path))
    with pytest.raises(DataError, match="HTML"):
        mnist()


def test_a_variable_that_leads_nowhere_is_pointed_out(monkeypatch, tmp_path):
    monkeypatch.setenv("PURENET_DATA", str(tmp_path / "typo"))
    with pytest.raises(DataUnavailableError, match=r"typo.mnist does not exist"):
        mnist()


def test_other_pictures_under_the_same_names_are_not_called_mnist(tmp_path, arrays):
    assert "not the published MNIST" in mnist(write_folder(tmp_path, arrays)).source


@pytest.mark.parametrize("name", PRESETS)
def test_our_addresses_and_checksums_are_those_that_tfds_publishes(name):
    tfds = importlib.metadata.distribution("tensorflow-datasets")
    table = tfds.locate_file(f"tensorflow_datasets/url_checksums/{name}.txt").read_text()
    rows = [line.split() for line in table.splitlines()]
    urls = [PRESETS[name].url + file for file in PRESET_FILES]
    ours = dict(zip(urls, PRESETS[name].files, strict=True))
    assert ours == {url: (int(size), sha256) for url, size, sha256, _ in rows}


def test_the_sample_is_balanced_and_in_the_usual_form():
    data = mnist_sample()
    assert data.classes == tuple(str(digit) for digit in range(10))
    assert "sample" in data.source
    for (images, labels), count in [(data.train, 8000), (data.test, 2000)]:
        assert (images.shape, images.dtype) == ((count, 28, 28, 1), np.float32)
        assert (images.min(), images.max(), labels.dtype) == (0, 1, np.int32)
        assert np.bincount(labels).tolist() == [count // 10] * 10


def test_the_samples_labels_belong_to_its_pictures():
    data = mnist_sample()
    (images, labels), (test_images, test_labels) = data.train, data.test
    means = [images[labels == digit].mean(axis=0) for digit in range(10)]
    distances = [np.square(test_images - mean).sum(axis=(1, 2, 3)) for mean in means]
    assert np.mean(np.argmin(distances, axis=0) == test_labels) > 0.75


def test_the_sample_is_small_and_carries_its_credit_and_licence():
    assert SAMPLE_PATH.stat().st_size <= 2_000_000
    notice = SAMPLE_PATH.with_name("NOTICE.md").read_text()
    assert "LeCun" in notice
    assert "by-sa/3.0" in notice


@needs_real_files
def test_the_real_files_are_recognised_and_the_sample_comes_from_their_splits():
    data, sample = mnist(REAL_FOLDER), mnist_sample()
    assert data.source.startswith("MNIST")
    assert data.train[1][:5].tolist() == [5, 0, 4, 1, 9]
    for whole, part, count in [(data.train, sample.train, 60000), (data.test, sample.test, 10000)]:
        assert whole[0].shape == (count, 28, 28, 1)
        known = {hash((image.tobytes(), label)) for image, label in zip(*whole, strict=True)}
        assert all(hash((x.tobytes(), label)) in known for x, label in zip(*part, strict=True))


@pytest.mark.slow
def test_local_data_loads_without_the_download_packages(tmp_path, arrays):
    program = (
        "import sys;"
        "sys.modules.update(dict.fromkeys(['tensorflow_datasets', 'filelock', 'platformdirs']));"
        "import purenet.data as data; data.mnist_sample(); data.mnist(sys.argv[1])"
    )
    command = [sys.executable, "-c", program, write_folder(tmp_path, arrays)]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
