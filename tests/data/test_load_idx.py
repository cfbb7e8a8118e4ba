import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from purenet.data import DataError, load
from tests.data.idx_files import (
    TEST_IMAGES,
    TEST_LABELS,
    TRAIN_IMAGES,
    TRAIN_LABELS,
    assert_holds,
    idx_bytes,
    packed,
    write_folder,
)
from tests.data.loading import assert_examples, refusal, write, zipped
from tests.data.test_idx import DAMAGE, NAMINGS

pytestmark = pytest.mark.filterwarnings("error")
REAL_ROOT = Path(os.environ.get("PURENET_DATA", "absent")).expanduser().resolve()


@pytest.mark.parametrize("encode", [packed, idx_bytes])
@pytest.mark.parametrize("naming", NAMINGS)
def test_idx_files_load_from_nested_folders_and_zips(root, arrays, naming, encode):
    members = {f"MNIST/raw/{NAMINGS[naming](name)}": encode(a) for name, a in arrays.items()}
    assert_holds(load(write(root / "archive.zip", zipped(members))), arrays)
    for name, contents in members.items():
        write(root / name, contents)
    assert_holds(load(str(root)), arrays)


def test_kaggles_copies_in_folders_do_no_harm(root, arrays):
    write_folder(root, arrays, rename=NAMINGS["dotted"], encode=idx_bytes)
    for name, array in arrays.items():
        write(root / name[:-3] / name[:-3], idx_bytes(array))
    assert_holds(load(root), arrays)


def test_one_file_of_images_finds_its_labels_if_they_are_there(root, arrays):
    path = write_folder(root, arrays) / TEST_IMAGES
    assert_examples(load(path).train, arrays[TEST_IMAGES], arrays[TEST_LABELS])
    (root / TEST_LABELS).unlink()
    assert_examples(load(path).train, arrays[TEST_IMAGES], None)
    assert TEST_IMAGES in refusal(root, "label")
    path.unlink()
    assert load(root).test is None


def test_emnists_sets_are_chosen_by_name_and_come_out_upright(root, arrays):
    members = {}
    for which, first in [("letters", 1), ("mnist", 0), ("balanced", 0)]:
        for name, array in arrays.items():
            stored = array.swapaxes(1, 2) if array.ndim == 3 else array + first
            members[f"gzip/emnist-{which}-{name.replace('t10k', 'test')}"] = packed(stored)
    path = write(root / "gzip.zip", zipped(members))
    assert "emnist-letters" in refusal(path, "subset")
    assert "has no set 'digits'" in refusal(path, "subset", subset="digits")
    for which, count, last in [("letters", 26, "z"), ("mnist", 10, "9"), ("balanced", 47, "t")]:
        assert_holds(data := load(path, subset=which), arrays)
        assert (len(data.classes), data.classes[-1]) == (count, last)
    stored = load(path, subset="mnist", transpose=False)
    assert_examples(stored.test, arrays[TEST_IMAGES].swapaxes(1, 2), arrays[TEST_LABELS])


def test_kmnist_gets_its_classes_from_its_folders_name(root, arrays):
    assert load(write_folder(root / "KMNIST" / "raw", arrays)).classes[:3] == ("o", "ki", "su")


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_member_is_refused_with_its_name_and_the_cause(root, arrays, damage):
    contents, cause = DAMAGE[damage]
    members = {name: packed(array) for name, array in arrays.items()} | {TRAIN_IMAGES: contents}
    message = refusal(write(root / "a.zip", zipped(members)))
    assert f"a.zip/{TRAIN_IMAGES}" in message
    assert cause in message


def test_files_that_do_not_belong_together_are_refused(root, arrays):
    write_folder(root, arrays | {TEST_IMAGES: arrays[TEST_IMAGES][:2]})
    assert f"holds 2 images, but {root / TEST_LABELS} holds 3 labels" in refusal(root)
    write_folder(root, {TRAIN_IMAGES: arrays[TRAIN_LABELS], TRAIN_LABELS: arrays[TRAIN_IMAGES]})
    assert "swapped" in refusal(root)
    write_folder(root, arrays | {TEST_IMAGES: arrays[TEST_IMAGES][:, :20]})
    assert "(20, 28, 1)" in refusal(root, "size")
    assert load(root, size=14).test[0].shape == (3, 14, 14, 1)


def test_what_is_no_data_is_refused(root):
    assert "No such file" in refusal(root / "absent")
    assert "no files" in refusal(root)
    write(root / "notes.md", "")
    assert "only notes.md" in refusal(root)
    assert "zip is damaged" in refusal(write(root / "a.zip", zipped({"a.csv": "1"})[:-9]))
    assert "pickle" in refusal(write(root / "mnist.pkl", pickle.dumps([1, 2])))
    assert "is no path" in refusal("")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no pipes")
def test_a_pipe_is_refused_and_not_waited_for(root):
    os.mkfifo(root / "a.csv")
    assert "not a regular file" in refusal(root / "a.csv")


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("shape", (1, 2, 3, 4)),
        ("size", 0),
        ("channels", 2),
        ("scale", np.nan),
        ("label", 1.5),
        ("encoding", "hex"),
        ("max_bytes", -1),
        ("classes", "a,a"),
        ("header", "no"),
    ],
)
def test_a_senseless_option_is_refused(root, option, value):
    with pytest.raises(DataError, match=f"`{option}=` must be") as caught:
        load(root, **{option: value})
    assert caught.value.option == option


@pytest.mark.skipif(not (REAL_ROOT / "fashion_mnist").is_dir(), reason="no Fashion-MNIST")
def test_the_real_fashion_mnist_is_recognised():
    data = load(REAL_ROOT / "fashion_mnist")
    assert data.source.startswith("Fashion-MNIST")
    assert data.classes[data.train[1][0]] == "Ankle boot"
