import numpy as np
import pytest

from purenet.data import load
from tests.data.loading import assert_examples, npy_bytes, refusal, write

pytestmark = pytest.mark.filterwarnings("error")
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 5, 5), np.uint8)
COLOURS = np.random.default_rng(1).integers(0, 256, (3, 5, 6, 3), np.uint8)
LABELS = np.array([2, 0, 1])
ORDINARY = {
    "x and y": {"x": PIXELS, "y": LABELS},
    "no names": {"arr_0": PIXELS, "arr_1": LABELS},
    "no names, one-hot": {"arr_0": PIXELS, "arr_1": np.eye(3)[LABELS]},
    "run together": {"xtrain": PIXELS, "ytrain": LABELS, "xtest": PIXELS, "ytest": LABELS},
    "other names": {"scans": PIXELS, "kinds": LABELS, "version": 3},
    "flat": {"X": PIXELS.reshape(3, 25), "Y": LABELS[:, None]},
    "0 to 1": {"images": PIXELS[..., None] / 255, "labels": LABELS.astype(float)},
    "floats to 255": {"data": PIXELS.astype(np.float32), "target": LABELS},
    "channels first": {"x": PIXELS[:, None], "y": LABELS},
    "big-endian Fortran": {"x": np.asfortranarray(PIXELS.astype(">i4")), "y": LABELS.astype(">i2")},
    "one-hot": {"x": PIXELS, "y": np.eye(3)[LABELS]},
    "text": {"x": PIXELS, "y": np.array(["c", "a", "b"])},
    "bytes": {"x": PIXELS, "y": np.array([b"c", b"a", b"b"])},
}
REFUSED = {
    "pickle": ({"x": PIXELS, "y": np.array([1, None, 2])}, "pickled", None),
    "counts": ({"x": PIXELS, "y": LABELS[:2]}, "holds 2 labels", None),
    "normalised": ({"x": PIXELS / 255 - 0.5, "y": LABELS}, "pixels start at 0", None),
    "NaN": ({"x": np.where(PIXELS[1, 0, 2] == PIXELS, np.nan, 0)}, "holds nan", None),
    "16 bits": ({"x": PIXELS * np.uint16(257)}, "example 0, value 0", "scale"),
    "soft labels": ({"x": PIXELS, "y": np.full((3, 2), 0.5)}, "zeros and ones", None),
    "label 1.7": ({"x": PIXELS, "y": [0, 1.7, 2]}, "example 1", "label"),
    "complex": ({"x": PIXELS * 1j}, "complex", None),
    "nothing": ({"x": PIXELS[:0]}, "holds nothing", None),
    "video": ({"x": np.zeros((2, 5, 6, 7))}, "no picture", "shape"),
    "swapped": ({"x_train": LABELS, "y_train": PIXELS}, "swapped", "inputs"),
    "two of pictures": ({"a": PIXELS, "b": PIXELS}, "a (3, 5, 5), b (3, 5, 5)", "inputs"),
    "two of labels": ({"x": PIXELS, "fine": LABELS, "coarse": LABELS}, "fine (3,)", "label"),
}


def saved(root, arrays):
    np.savez_compressed(root / "digits.npz", **arrays)
    return root / "digits.npz"


@pytest.mark.parametrize("form", ORDINARY)
def test_ordinary_arrays_give_the_usual_form(root, form):
    assert_examples(load(saved(root, ORDINARY[form])).train, PIXELS, LABELS)


@pytest.mark.parametrize("form", REFUSED)
def test_unfit_arrays_are_refused_with_the_cause(root, form):
    arrays, cause, option = REFUSED[form]
    assert cause in refusal(saved(root, arrays), option)


def test_keras_file_gives_both_splits(root):
    arrays = {"x_test": PIXELS[:1], "x_train": PIXELS, "y_train": LABELS, "y_test": [4]}
    data = load(saved(root, arrays))
    assert_examples(data.train, PIXELS, LABELS)
    assert_examples(data.test, PIXELS[:1], [4])
    assert (data.classes, data.validation) == (tuple("01234"), None)


def test_a_third_split_and_the_names_of_classes_are_kept(root):
    arrays = {"class_names": ["cat", "dog", "eel"]}
    for count, split in enumerate(["val", "test", "train"], 1):
        arrays |= {f"{split}_images": COLOURS[:count], f"{split}_labels": LABELS[:count, None]}
    data = load(saved(root, arrays))
    assert_examples(data.validation, COLOURS[:1], LABELS[:1])
    assert_examples(data.test, COLOURS[:2], LABELS[:2])
    assert data.classes == ("cat", "dog", "eel")


def test_options_name_the_arrays(root):
    path = saved(root, {"a": 255 - PIXELS, "b": PIXELS, "fine": LABELS, "coarse": LABELS // 2})
    assert_examples(load(path, inputs="b", label="fine").train, PIXELS, LABELS)
    assert "no array 'c'" in refusal(path, "inputs", inputs="c")


def test_an_archive_a_split_loads_whatever_its_arrays_are_called(root):
    for count, split in [(3, "train"), (2, "test")]:
        np.savez(root / f"{split}.npz", PIXELS[:count], LABELS[:count])
    assert_examples(load(root).test, PIXELS[:2], LABELS[:2])
    assert_examples(load(root, label="arr_1").test, PIXELS[:2], LABELS[:2])


def test_a_file_an_array_loads_as_a_folder_or_by_its_pictures(root):
    for split in ("train", "test"):
        np.savez(root / f"kmnist-{split}-imgs.npz", PIXELS)
        np.savez(root / f"kmnist-{split}-labels.npz", LABELS)
    assert_examples(load(root).test, PIXELS, LABELS)
    assert_examples(load(root / "kmnist-train-imgs.npz").train, PIXELS, LABELS)

    path = write(root / "more" / "x.npy", npy_bytes(PIXELS))
    assert_examples(load(path).train, PIXELS, None)
    write(root / "more" / "y.npy", npy_bytes(LABELS))
    assert_examples(load(path).train, PIXELS, LABELS)


@pytest.mark.parametrize("picture", [PIXELS[0, :4, :4], COLOURS[0]])
def test_an_array_that_could_be_one_picture_asks(root, picture):
    refusal(path := write(root / "a.npy", npy_bytes(picture)), "shape")
    assert_examples(load(path, shape=picture.shape).train, picture[None], None)


def test_colour_converts_to_grey_and_back(root):
    path = saved(root, {"x": COLOURS.transpose(0, 3, 1, 2), "y": LABELS})
    assert_examples(load(path).train, COLOURS, LABELS)
    luma = COLOURS @ [0.299, 0.587, 0.114] / 255
    np.testing.assert_allclose(load(path, channels=1).train[0][..., 0], luma, atol=1e-6)
    grey = load(saved(root, {"x": PIXELS}), channels=3)
    assert_examples(grey.train, np.stack([PIXELS] * 3, axis=-1), None)


def test_a_changed_byte_or_a_short_file_is_refused(root):
    np.savez(path := root / "a.npz", x=PIXELS)
    changed = path.read_bytes().replace(PIXELS.tobytes(), (PIXELS ^ 1).tobytes())
    assert "CRC" in refusal(write(path, changed))
    assert "cut short" in refusal(write(root / "a.npy", npy_bytes(PIXELS)[:-1]))


@pytest.mark.parametrize("count", [2, 3])
def test_channels_that_come_first_are_moved_and_never_reshaped(root, count):
    path = saved(root, {"x": np.moveaxis(COLOURS[..., :count], 3, 1), "y": LABELS})
    assert_examples(load(path).train, COLOURS[..., :count], LABELS)
    assert f"stored as ({count}, 5, 6)" in refusal(path, "shape", shape=(5, 6, count))


def test_names_of_classes_may_be_bytes(root):
    path = saved(root, {"x": PIXELS, "y": LABELS, "classes": [b"cat", b"dog", b"eel"]})
    assert load(path).classes == ("cat", "dog", "eel")


def test_white_is_255_unless_scale_gives_another(root):
    pixels = np.arange(4 * 64).reshape(4, 8, 8) % 17
    path = saved(root, {"x": pixels, "y": [0, 1, 2, 3]})
    np.testing.assert_array_equal(load(path, scale=16).train[0][..., 0], pixels / 16)
    assert_examples(load(path).train, pixels, [0, 1, 2, 3])


@pytest.mark.parametrize("options", [{}, {"scale": 255}])
def test_a_boolean_split_beside_bytes_has_white_at_one(root, options):
    arrays = {"x_train": PIXELS, "y_train": LABELS, "x_test": PIXELS > 99, "y_test": LABELS}
    data = load(saved(root, arrays), **options)
    assert_examples(data.train, PIXELS, LABELS)
    assert_examples(data.test, 255 * (PIXELS > 99), LABELS)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_a_split_of_zeros_and_ones_beside_bytes_asks_for_the_scale(root, dtype):
    ones = (PIXELS > 99).astype(dtype)
    path = saved(root, {"x_train": PIXELS, "y_train": LABELS, "x_test": ones, "y_test": LABELS})
    assert "x_test" in refusal(path, "scale")
    assert_examples(load(path, scale=255).test, ones, LABELS)


@pytest.mark.parametrize(("pixels", "scale"), [(PIXELS, 255), (PIXELS / 255, 1), (PIXELS > 9, 1)])
def test_the_data_set_tells_what_value_was_white(root, pixels, scale):
    assert load(saved(root, {"x": pixels})).scale == scale


def test_masks_beside_the_pictures_are_not_dropped_unasked(root):
    path = saved(root, {"images": PIXELS, "masks": PIXELS > 99})
    assert "masks (3, 5, 5)" in refusal(path, "label")
    assert_examples(load(path, label="none").train, PIXELS, None)


@pytest.mark.parametrize("ids", [np.arange(100, 112), [f"{n}.png" for n in range(12)]])
def test_an_array_that_differs_in_every_row_holds_the_labels_only_if_it_is_named(root, ids):
    path = saved(root, {"images": PIXELS.repeat(4, 0), "ids": ids})
    assert "like an index" in refusal(path, "label")
    assert len(set(load(path, label="ids").train[1])) == 12
    assert load(path, ignore="ids.npy").train[1] is None


def test_a_test_split_is_not_trained_on_for_want_of_another(root):
    arrays = {"x_val": PIXELS, "y_val": LABELS, "x_test": PIXELS, "y_test": LABELS}
    assert "none to train on" in refusal(saved(root, arrays))
