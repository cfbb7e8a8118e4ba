import gzip

import numpy as np
import pytest

from purenet.data import DataError, mnist
from tests.data.idx_files import (
    TEST_IMAGES,
    TEST_LABELS,
    TRAIN_IMAGES,
    TRAIN_LABELS,
    assert_holds,
    idx_bytes,
    idx_header,
    made_up_arrays,
    packed,
    write_folder,
)
from tests.data.loading import peak_bytes

NAMINGS = {
    "usual": str,
    "no .gz": lambda name: name.removesuffix(".gz"),
    "dotted": lambda name: name.removesuffix(".gz").replace("-idx", ".idx"),
    "capitals": str.upper,
}
IMAGES = made_up_arrays()[TRAIN_IMAGES]
DAMAGE = {
    "web page": (b"\n<!DOCTYPE html><title>403</title>", "HTML"),
    "empty": (b"", "empty"),
    "zip": (b"PK\x03\x04 and so on", "not an IDX file"),
    "100 bytes short": (idx_bytes(IMAGES)[:-100], "cut short"),
    "1 byte short": (idx_bytes(IMAGES)[:-1], "cut short"),
    "packed, then cut": (packed(IMAGES)[:-100], "cut short"),
    "cut, then packed": (gzip.compress(idx_bytes(IMAGES)[:-100]), "cut short"),
    "cut in the header": (idx_bytes(IMAGES)[:10], "header"),
    "too long": (idx_bytes(IMAGES) + b"\0", "too long"),
    "wrong checksum": (packed(IMAGES)[:-8] + bytes(8), "damaged"),
    "floats": (b"\0\0\x0d\x03" + idx_bytes(IMAGES)[4:], "type 0x0d"),
    "flat rows": (idx_bytes(IMAGES.reshape(6, 784)), "2 axes"),
    "no pictures": (idx_header(0, 28, 28), "no images"),
}


def refusal(path):
    with pytest.raises(DataError) as caught:
        mnist(path)
    assert caught.type is DataError, "a bad file must not pass for an unavailable data set"
    return str(caught.value)


@pytest.fixture
def folder(root, arrays):
    return write_folder(root, arrays)


@pytest.mark.parametrize("encode", [packed, idx_bytes])
@pytest.mark.parametrize("naming", NAMINGS)
def test_the_bytes_and_not_the_name_say_whether_a_file_is_packed(tmp_path, arrays, naming, encode):
    write_folder(tmp_path, arrays, rename=NAMINGS[naming], encode=encode)
    assert_holds(mnist(str(tmp_path)), arrays)


def test_unpacked_twins_and_folders_named_like_the_files_do_no_harm(folder, arrays):
    write_folder(folder, arrays, rename=NAMINGS["dotted"], encode=idx_bytes)
    (folder / "train-images-idx3-ubyte").mkdir()
    assert_holds(mnist(folder), arrays)


def test_emnist_comes_out_upright(tmp_path, arrays):
    write_folder(
        tmp_path,
        {
            name: array.swapaxes(1, 2) if array.ndim == 3 else array
            for name, array in arrays.items()
        },
        rename=lambda name: "emnist-digits-" + name.replace("t10k", "test"),
    )
    assert_holds(mnist(tmp_path), arrays)


def test_two_sets_in_one_folder_are_refused(folder, arrays):
    write_folder(folder, arrays, rename=lambda name: f"emnist-digits-{name}")
    assert "one set in a folder" in refusal(folder)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_refused_with_its_name_and_the_cause(folder, damage):
    contents, cause = DAMAGE[damage]
    (folder / TRAIN_IMAGES).write_bytes(contents)
    message = refusal(folder)
    assert str(folder / TRAIN_IMAGES) in message
    assert cause in message


def test_unequal_counts_are_refused_naming_both_files(folder):
    write_folder(folder, {TEST_IMAGES: IMAGES[:2]})
    message = refusal(folder)
    assert f"{TEST_IMAGES} holds 2 images" in message
    assert f"{TEST_LABELS} holds 3 labels" in message


def test_swapped_images_and_labels_are_refused(folder, arrays):
    write_folder(folder, {TRAIN_IMAGES: arrays[TRAIN_LABELS], TRAIN_LABELS: arrays[TRAIN_IMAGES]})
    assert f"{TRAIN_IMAGES}: holds labels, not images" in refusal(folder)


def test_a_label_that_is_no_digit_is_refused(folder):
    write_folder(folder, {TEST_LABELS: np.uint8([9, 10, 0])})
    assert f"{TEST_LABELS}: example 1 has label 10" in refusal(folder)


def test_splits_with_pictures_of_two_sizes_are_refused(folder):
    write_folder(folder, {TEST_IMAGES: IMAGES[:3, :20]})
    assert f"{TEST_IMAGES}: its pictures have size (20, 28)" in refusal(folder)


def test_two_files_for_one_part_are_refused_with_no_advice_of_an_option(folder):
    (folder / "t10k-labels.idx1-ubyte").write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 1, 7]))
    assert refusal(folder).endswith("are not the same. Keep one of them in the folder.")


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
@pytest.mark.parametrize("count", [100_000, 2**32 - 1])
def test_a_header_that_promises_too_much_allocates_nothing(folder, encode, count):
    (folder / TRAIN_IMAGES).write_bytes(encode(idx_header(count, 28, 28) + bytes(2_000_000)))
    message, peak = peak_bytes(refusal, folder)
    assert "more than the file holds" in message
    assert peak < 1_000_000


def test_a_missing_file_is_named_and_never_downloaded(folder, arrays, serve):
    server = serve(arrays)
    (folder / TEST_LABELS).unlink()
    assert f"lacks {TEST_LABELS}" in refusal(folder)
    assert server.requested == []


def test_a_lone_file_of_labels_is_not_called_missing(root, arrays):
    assert TRAIN_LABELS not in refusal(write_folder(root, {TRAIN_LABELS: arrays[TRAIN_LABELS]}))


@pytest.mark.parametrize("name", ["absent", TRAIN_IMAGES])
def test_a_path_that_is_no_folder_is_refused(folder, name):
    assert "Expected the folder" in refusal(folder / name)


def test_loading_holds_only_one_float_copy(tmp_path):
    write_folder(tmp_path, made_up_arrays(train_count=4000), encode=idx_bytes)
    data, peak = peak_bytes(mnist, tmp_path)
    assert peak < 1.5 * data.train[0].nbytes
