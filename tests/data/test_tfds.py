"""`tfds:` sources. tfds itself prepares the sets here, and is the oracle for slices."""

import io
import json
import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

from purenet.data import DataError, DataUnavailableError, Normalization, _tfds, _tfds_job, load
from tests.data.idx_files import (
    TEST_IMAGES,
    TEST_LABELS,
    TRAIN_IMAGES,
    TRAIN_LABELS,
    assert_holds,
    made_up_arrays,
    write_folder,
)
from tests.data.loading import assert_examples, picture_bytes, refusal

PIXELS = np.random.default_rng(0).integers(0, 256, (10, 4, 5, 3), np.uint8)
LABELS = np.arange(10) % 3
STORED = {"train": (TRAIN_IMAGES, TRAIN_LABELS), "test": (TEST_IMAGES, TEST_LABELS)}
# Written by format 1, and never to be made again: users' caches hold this layout.
FORMAT_1 = Path(__file__).with_name("tfds-cache-v1.npz")


@pytest.fixture(scope="module")
def tfds():
    pytest.importorskip("array_record")
    from tensorflow_datasets import public_api
    from tensorflow_datasets.core.utils import gcs_utils

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gcs_utils, "_is_gcs_disabled", True)
        yield public_api


@pytest.fixture(scope="module")
def prepared_once(tfds, tmp_path_factory):
    class Pets(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name = "pets"
        VERSION = tfds.core.Version("1.2.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(shape=(None, None, 3)),
                "raw": tfds.features.Tensor(shape=(4, 5), dtype=np.uint8),
                "label": tfds.features.ClassLabel(names=["cat", "dog", "eel"]),
                "size": tfds.features.ClassLabel(num_classes=10),
            }
            features = tfds.features.FeaturesDict(features)
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, manager):
            counts = {"train": 10, "validation": 3, "test": 2, "extra": 1}
            return {name: self._generate_examples(name, count) for name, count in counts.items()}

        def _generate_examples(self, split, count):
            for index in range(count):
                image = io.BytesIO(picture_bytes(PIXELS[index]))
                label = -1 if split == "test" else LABELS[index]
                yield (
                    index,
                    {"image": image, "raw": PIXELS[index, ..., 0], "label": label, "size": index},
                )

    folder = tmp_path_factory.mktemp("tfds")
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    Pets(data_dir=folder, file_format="array_record").download_and_prepare(download_config=config)
    return folder


@pytest.fixture(autouse=True)
def data_folder(root, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(root))


@pytest.fixture
def pets(prepared_once, root):
    return Path(shutil.copytree(prepared_once / "pets", root / "pets")) / "1.2.0"


@pytest.fixture
def jobs(monkeypatch):
    """Runs each job in this process, which spares the seconds of a start; lists the requests."""
    requests = []

    def run(request, workspace, subject):
        requests.append(request)
        return _tfds_job.run(request, workspace)

    monkeypatch.setattr(_tfds, "run_job", run)
    return requests


def prepare(tfds, folder, set_name, version, features, splits, **info):
    """splits: {name: examples}. As in tfds's own MNIST, an example's key is its number."""

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name, VERSION = set_name, tfds.core.Version(version)

        def _info(self):
            kinds = tfds.features.FeaturesDict(features)
            return tfds.core.DatasetInfo(builder=self, features=kinds, **info)

        def _split_generators(self, manager):
            return {split: self._generate_examples(rows) for split, rows in splits.items()}

        def _generate_examples(self, rows):
            yield from enumerate(rows)

    builder = Builder(data_dir=folder, file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return builder


def converted(folder, form, *, lost=0):
    """Stores the set's records in another of tfds's formats."""
    import pyarrow.parquet
    from array_record.python.array_record_module import ArrayRecordReader

    for path in folder.glob("*.array_record-*"):
        records = ArrayRecordReader(str(path)).read_all()[lost:]
        path.unlink()
        path = path.with_name(path.name.replace("array_record", form))
        if form == "parquet":
            pyarrow.parquet.write_table(
                pyarrow.table({"data": pyarrow.array(records, "binary")}), path
            )
        else:
            fields = [field for r in records for field in (struct.pack("<Q", len(r)), r)]
            path.write_bytes(b"".join(field + masked_crc32c(field) for field in fields))
    info = folder / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", form))


def masked_crc32c(data):
    """By TensorBoard's own code for TFRecord files."""
    writer = pytest.importorskip("tensorboard.summary.writer.record_writer")
    return struct.pack("<I", writer.masked_crc32c(data))


@pytest.mark.slow
def test_a_prepared_set_loads_with_no_tensorflow_and_no_network(pets, site_folder):
    data = load("tfds:pets")
    assert_examples(data.train, PIXELS, LABELS)
    assert_examples(data.test, PIXELS[:3], LABELS[:3])
    assert_examples((data.unlabelled, None), PIXELS[:2], None)
    assert data.classes == ("cat", "dog", "eel")
    assert "without the splits extra" in data.source
    assert not (site_folder / "contacts").exists()


@pytest.mark.slow
def test_a_job_that_fails_passes_on_the_cause_and_the_option(pets):
    assert "size (ClassLabel)" in refusal("tfds:pets", "label", label="kind")


@pytest.mark.parametrize("form", ["array_record", "tfrecord", "parquet"])
def test_slices_are_read_from_each_format(pets, jobs, form):
    if form != "array_record":
        converted(pets, form)
    data = load("tfds:pets:1.*.*:train[20%:50%]+validation[-1:]")
    assert_examples(data.train, PIXELS[[2, 3, 4, 2]], LABELS[[2, 3, 4, 2]])
    assert data.test is None


@pytest.mark.parametrize("form", ["tfrecord", "parquet"])
def test_a_file_that_lost_rows_is_refused(pets, jobs, form):
    converted(pets, form, lost=1)
    with pytest.raises(DataError, match=f"pets-train.{form}.*fewer than the 10 examples"):
        load("tfds:pets")


@pytest.mark.parametrize("place", [0, 7, 9, 40, -9, -1])
def test_a_tfrecord_with_a_flipped_bit_is_refused(pets, jobs, place):
    converted(pets, "tfrecord")
    [path] = pets.glob("pets-train.*")
    contents = bytearray(path.read_bytes())
    contents[place] ^= 1
    path.write_bytes(contents)
    with pytest.raises(DataError, match=r"pets-train\.tfrecord.*checksum"):
        load("tfds:pets:train", inputs="raw")


def test_an_array_record_with_a_flipped_bit_is_refused(pets, jobs):
    [path] = pets.glob("pets-train.*")
    contents = bytearray(path.read_bytes())
    contents[300] ^= 1
    path.write_bytes(contents)
    with pytest.raises(DataError, match=r"pets-train\.array_record.*damaged"):
        load("tfds:pets:train", inputs="raw")


@pytest.mark.parametrize("dtype", [np.float32, np.uint16])
def test_an_image_feature_of_a_wider_type_gives_its_values(tfds, root, jobs, monkeypatch, dtype):
    white = 1 if dtype == np.float32 else 65535
    pictures = (PIXELS[:2, ..., :1] / 256 * white).astype(dtype)
    feature = tfds.features.Image(shape=(4, 5, 1), dtype=dtype)
    # tfds would need TensorFlow to make these PNGs.
    stored = [x.view(np.uint8) if dtype == np.float32 else x[..., 0] for x in pictures]
    monkeypatch.setattr(feature, "encode_example", picture_bytes)
    rows = {"train": [{"image": x} for x in stored]}
    prepare(tfds, root, "depth", "1.0.0", {"image": feature}, rows, disable_shuffling=True)
    np.testing.assert_allclose(load("tfds:depth").train[0], pictures / white, rtol=1e-6)


@pytest.mark.parametrize("disable_shuffling", [False, True])
def test_mnist_is_the_same_from_a_prepared_copy_and_from_ours(
    tfds, root, jobs, monkeypatch, disable_shuffling
):
    arrays = made_up_arrays(train_count=20)
    features = {
        "image": tfds.features.Image(shape=(28, 28, 1)),
        "label": tfds.features.ClassLabel(num_classes=10),
    }
    splits = {
        split: [
            {"image": picture_bytes(image), "label": int(label)}
            for image, label in zip(arrays[images], arrays[labels], strict=True)
        ]
        for split, (images, labels) in STORED.items()
    }

    def check():
        assert_holds(load("tfds:mnist"), arrays)
        for source in ["tfds:mnist:train[:5]", "tfds:mnist:3.*.*:train[:25%]"]:
            assert_examples(load(source).train, arrays[TRAIN_IMAGES][:5], arrays[TRAIN_LABELS][:5])
        assert load("tfds:mnist:test", label="none").train[1] is None

    prepare(tfds, root, "mnist", "3.0.1", features, splits, disable_shuffling=disable_shuffling)
    check()
    monkeypatch.setenv("PURENET_DATA", str(write_folder(root / "ours" / "mnist", arrays).parent))
    check()
    shutil.rmtree(root / "mnist")
    check()


@pytest.mark.parametrize("version", ["9.9.9", "1.*.*", "3.0.0"])
def test_a_version_of_mnist_that_is_not_ours_is_refused(root, monkeypatch, arrays, version):
    monkeypatch.setenv("PURENET_DATA", str(write_folder(root / "mnist", arrays).parent))
    assert "at version 3.0.1" in refusal(f"tfds:mnist:{version}")


def test_a_fraction_of_a_percent_counts(root, monkeypatch):
    arrays = made_up_arrays(train_count=200)
    monkeypatch.setenv("PURENET_DATA", str(write_folder(root / "mnist", arrays).parent))
    examples = load("tfds:mnist:train[:2.5%]").train
    assert_examples(examples, arrays[TRAIN_IMAGES][:5], arrays[TRAIN_LABELS][:5])


def test_options_choose_the_features_and_the_size(pets, jobs):
    data = load("tfds:pets:train", inputs="raw", label="size")
    assert_examples(data.train, PIXELS[..., 0], range(10))
    assert load("tfds:pets:train", size=2, channels=1).train[0].shape == (10, 2, 2, 1)
    assert "raw (Tensor)" in refusal("tfds:pets", "inputs", inputs="photo")
    refusal("tfds:pets:extra", "max_bytes", max_bytes=10)
    assert "example 3 of" in refusal("tfds:pets:validation+test")


def test_a_set_is_cropped_once_and_cached_for_each_crop(pets, root, jobs):
    np.save(root / "pets.npy", PIXELS)
    for crop in (0.5, 1):
        options = {"size": 3, "crop": crop, "normalization": Normalization([0.5] * 3, [2] * 3)}
        found = [picture for picture, _ in load("tfds:pets:train", lazy=True, **options).train]
        np.testing.assert_array_equal(found, load(root / "pets.npy", **options).train[0])


def test_the_cache_spares_tfds_until_the_files_change(pets, jobs):
    for _ in range(2):
        assert_examples(load("tfds:pets:train").train, PIXELS, LABELS)
    assert len(jobs) == 1
    converted(pets, "tfrecord")
    load("tfds:pets:train")
    assert len(jobs) == 2


def test_a_cache_in_format_1_loads(root, monkeypatch):
    (folder := root / "pets" / "1.0.0").mkdir(parents=True)
    (folder / "dataset_info.json").touch()
    monkeypatch.setattr(_tfds, "cache_path", lambda name: FORMAT_1)
    assert_examples(load("tfds:pets").train, [[[0, 51], [102, 255]]], [1])


def test_the_newest_complete_version_and_the_default_configuration_are_taken(root, monkeypatch):
    for name in ["a/1.9.0", "a/1.10.0", "a/2.0.0.incomplete1", "b/1.0.0"]:
        (root / "pets" / name).mkdir(parents=True)
        (root / "pets" / name / "dataset_info.json").touch()
    (root / "pets" / "a" / "3.0.0").mkdir()
    with pytest.raises(DataError, match="several configurations: a, b"):
        load("tfds:pets")
    (root / "pets" / ".config").mkdir()
    (root / "pets" / ".config" / "metadata.json").write_text(
        json.dumps({"default_config_name": "a"})
    )
    monkeypatch.setattr(_tfds, "cache_path", lambda name: FORMAT_1)
    assert load("tfds:pets").source.endswith(str(root / "pets" / "a" / "1.10.0"))


def test_prepared_emnist_is_upright_and_its_letters_start_at_a(pets, root, jobs):
    shutil.copytree(pets, root / "emnist" / "letters" / "1.2.0")
    data = load("tfds:emnist/letters:train[1:3]", inputs="raw")
    assert_examples(data.train, PIXELS[1:3, ..., 0].swapaxes(1, 2), [0, 1])
    assert len(data.classes) == 26


@pytest.mark.parametrize("source", ["tfds:cifar10", "tfds:huggingface:mnist"])
def test_a_set_that_is_not_prepared_says_so_without_starting_tfds(root, monkeypatch, source):
    (root / "cifar10" / "3.0.2").mkdir(parents=True)
    monkeypatch.setattr(sys, "executable", None)
    with pytest.raises(DataUnavailableError, match=r"needs TensorFlow.*tfds build"):
        load(source)


@pytest.mark.parametrize(
    "split",
    [
        *("test", "train[:10%]", "train[25%:75%]+test[-2:]", "train[-30%:]", "train[3:1_2]"),
        *("train[12.5%:-33.3%]", "train[10:50%]"),
    ],
)
def test_our_slices_of_mnist_are_those_of_tfds(tfds, root, monkeypatch, split):
    arrays = made_up_arrays(train_count=14)
    monkeypatch.setenv("PURENET_DATA", str(write_folder(root / "mnist", arrays).parent))
    infos = {
        name: tfds.core.SplitInfo(name=name, shard_lengths=[len(arrays[images])], num_bytes=0)
        for name, (images, _) in STORED.items()
    }
    pieces = [
        [arrays[name][piece.from_ : piece.to] for name in STORED[piece.splitname]]
        for piece in tfds.core.ReadInstruction.from_spec(split).to_absolute(infos)
    ]
    assert_examples(
        load(f"tfds:mnist:{split}").train, *map(np.concatenate, zip(*pieces, strict=True))
    )


@pytest.mark.parametrize(
    "split", ["validation", "train[:7]", "train[2:2]", "train[", "all[:1]", "train[:2.5]"]
)
def test_a_slice_that_is_not_there_is_refused(root, monkeypatch, arrays, split):
    monkeypatch.setenv("PURENET_DATA", str(write_folder(root / "mnist", arrays).parent))
    refusal(f"tfds:mnist:{split}")


@pytest.mark.slow
def test_fashion_mnist_is_downloaded_once_into_a_cache_of_its_own(serve, arrays, monkeypatch):
    assert f"amazonaws.com/{TRAIN_IMAGES}" in refusal_text("tfds:fashion_mnist")
    serve(arrays, "fashion_mnist")
    assert_holds(load("tfds:fashion_mnist"), arrays)
    monkeypatch.setenv("PURENET_OFFLINE", "1")
    assert load("tfds:fashion_mnist:all").classes[-1] == "Ankle boot"
    assert "PURENET_OFFLINE" in refusal_text("tfds:mnist")


def refusal_text(source):
    with pytest.raises(DataUnavailableError) as caught:
        load(source)
    return str(caught.value)
