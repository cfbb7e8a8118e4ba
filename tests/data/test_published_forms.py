"""The forms of CIFAR, FER2013, ChestMNIST and QMNIST, and tar archives."""

import gzip
import io
import struct
import tarfile

import numpy as np
import pytest

from purenet.data import load, mnist
from tests.data.loading import assert_examples, picture_bytes, refusal, write

pytestmark = pytest.mark.filterwarnings("error")
PHOTOS = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), np.uint8)
FER = """emotion,pixels,Usage
3,0 255 0 9,Training
0,1 2 3 4,PublicTest
1,5 6 7 8,Training
2,9 8 7 6,PrivateTest
"""


def records(rows, *labels):
    return b"".join(
        bytes(own) + b"".join(PHOTOS[row, :, :, colour].tobytes() for colour in range(3))
        for row, *own in zip(rows, *labels, strict=True)
    )


CIFAR_10 = {
    "cifar-10-batches-bin/data_batch_2.bin": records([2, 3], [2, 0]),
    "cifar-10-batches-bin/data_batch_1.bin": records([0, 1], [1, 0]),
    "cifar-10-batches-bin/test_batch.bin": records([4, 5], [0, 1]),
    "cifar-10-batches-bin/batches.meta.txt": b"airplane\r\nautomobile\r\nbird\r\n\r\n",
    "cifar-10-batches-bin/readme.html": b"<meta>",
}


def tarred(members, **fields):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, contents in members.items():
            member = tarfile.TarInfo(name)
            for field, value in ({"size": len(contents)} | fields).items():
                setattr(member, field, value)
            archive.addfile(member, io.BytesIO(contents))
    return buffer.getvalue()


def test_cifar_10_loads_from_its_archive_its_folder_or_both(root):
    archive = write(root / "cifar-10-binary.tar.gz", gzip.compress(tarred(CIFAR_10)))
    found = [load(archive), load(root)]
    paths = [write(root / name, contents) for name, contents in CIFAR_10.items()]
    for data in (*found, load(root), load(paths[0].parent)):
        assert_examples(data.train, PHOTOS[:4], [1, 0, 2, 0])
        assert_examples(data.test, PHOTOS[4:], [0, 1])
        assert data.classes == ("airplane", "automobile", "bird")
    assert load(paths[2]).classes == data.classes


def test_cifar_100_gives_its_fine_or_its_coarse_labels(root):
    write(root / "train.bin", records([0, 1], [1, 0], [2, 1]))
    write(root / "test.bin.gz", gzip.compress(records([2], [0], [0])))
    assert_examples(load(root).train, PHOTOS[:2], [2, 1])
    write(root / "fine_label_names.txt", "\ufeffapple\nbaby\nbear\n")
    write(root / "coarse_label_names.txt", "fruit\nmammals\n")
    fine, coarse = load(root), load(root, label="coarse")
    assert (fine.classes, coarse.classes) == (("apple", "baby", "bear"), ("fruit", "mammals"))
    assert_examples(coarse.train, PHOTOS[:2], [1, 0])
    assert_examples(fine.test, PHOTOS[2:3], [0])
    assert '"fine" or "coarse"' in refusal(root, "label", label="class")


@pytest.mark.parametrize(
    ("name", "contents", "cause", "option"),
    [
        ("data_batch_2.bin", records([0], [1])[:-1], "3,073 bytes. It may be cut short", None),
        ("data_batch_2.bin", b"<html>Not found", "HTML", None),
        ("data_batch_2.bin", records([0], [7]), "'7' is none of", "classes"),
        ("old/data_batch_1.bin", records([0], [1]), "not the same", "ignore"),
        ("batches.meta.txt", "cat\ncat\n", "names two classes 'cat'", None),
    ],
    ids=range(5),
)
def test_faulty_cifar_files_are_refused(root, name, contents, cause, option):
    for path, whole in CIFAR_10.items():
        write(root / path, whole)
    write(root / "cifar-10-batches-bin" / name, contents)
    assert cause in refusal(root, option)


def test_cifars_pickles_are_refused_with_the_way_on(root):
    members = dict.fromkeys(["py/batches.meta", "py/data_batch_1"], b"\x80\x02}")
    assert "binary version" in refusal(write(root / "cifar.tgz", gzip.compress(tarred(members))))


TWO = {"cat/a.png": picture_bytes(PHOTOS[0, :2, :2]), "dog/b.png": picture_bytes(PHOTOS[1, :2, :2])}


def test_a_tar_of_pictures_loads_without_its_hidden_files(root):
    path = write(root / "pets", tarred(TWO | {"./cat/._a.png": b"resource fork"}))
    assert_examples(load(path).train, PHOTOS[:2, :2, :2], [0, 1])


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (tarred(TWO)[:550], "cut short"),
        (tarred(TWO)[:1024], "cut short"),
        (tarred(TWO).replace(b"dog/b", b"dig/b"), "damaged"),
        (gzip.compress(tarred(TWO))[:-4], "cut short"),
        (tarred({"../a.png": b""}), "points outside"),
        (tarred({"a.png": b""}, type=tarfile.SYMTYPE, linkname="../b.png"), "is a link"),
        (b"<html>", "damaged"),
    ],
    ids=range(7),
)
def test_a_faulty_tar_is_refused(root, contents, cause):
    assert cause in refusal(write(root / "set.tar", contents))


def test_a_tar_is_held_to_the_limit(root):
    assert "past the limit" in refusal(
        write(root / "a.tgz", gzip.compress(tarred({"a.npy": bytes(10**6)}))),
        "max_bytes",
        max_bytes=10**5,
    )


@pytest.mark.parametrize(
    "text",
    [
        FER,
        FER.partition("\n")[2],
        "\ufeff" + FER.replace(",", ";").replace("\n", "\r\n"),
        "\n".join(
            f'{a}, {c}, "{b}"' for a, b, c in (row.split(",") for row in FER.split("\n")[:-1])
        ),
    ],
)
def test_fer2013_has_its_pixels_in_one_cell_and_its_splits_in_a_column(root, text):
    data = load(write(root / "fer2013.csv", text))
    assert_examples(data.train, [[[0, 255], [0, 9]], [[5, 6], [7, 8]]], [3, 1])
    assert_examples(data.validation, [[[1, 2], [3, 4]]], [0])
    assert_examples(data.test, [[[9, 8], [7, 6]]], [2])


def test_fer2013s_contest_files_give_unlabelled_test_pictures(root):
    write(root / "train.csv", 'emotion,pixels\n1,"0 255 0 9"\n')
    write(root / "test.csv", 'pixels\n"1 2 3 4"\n')
    data = load(root)
    assert_examples(data.train, [[[0, 255], [0, 9]]], [1])
    assert_examples((data.unlabelled, None), [[[1, 2], [3, 4]]], None)


def test_columns_of_classes_in_another_order_are_not_read_by_position(root):
    write(root / "train.csv", "pixels,rust,scab\n0 1 2 3,1,0\n0 1 2 3,0,1\n")
    write(root / "test.csv", "pixels,scab,rust\n0 1 2 3,1,0\n")
    assert '`label="rust,scab"`' in refusal(root, "label")
    assert load(root, label="rust,scab").test[1].tolist() == [1]


@pytest.mark.parametrize(
    ("right", "wrong", "cause", "option"),
    [
        ("0 255 0 9", "0 255 0", "line 2: has 3 pixels, but the other rows 4", None),
        ("5 6 7 8", "", "line 4: has 0 pixels", None),
        ("5 6 7 8", "5 6 x 8", "line 4: the pixel 'x' is not a number", None),
        ("5 6 7 8", "5 6 700 8", "line 4, pixel 3 holds 700", "scale"),
        ("PublicTest", "Ignored", "line 3: the split 'Ignored'", "ignore"),
    ],
)
def test_a_faulty_row_of_fer2013_is_named(root, right, wrong, cause, option):
    assert cause in refusal(write(root / "fer.csv", FER.replace(right, wrong)), option)


@pytest.mark.parametrize("dtype", [np.uint8, bool, np.float32])
def test_several_labels_an_example_stay_rows_in_every_split(root, dtype):
    several, one_hot = np.array([[1, 0, 1], [0, 0, 0]], dtype), np.eye(3, dtype=dtype)[:2]
    path, pictures = root / "chest.npz", {"train_images": PHOTOS[:2], "test_images": PHOTOS[2:4]}
    for train, test in ((one_hot, several), (several, one_hot)):
        np.savez(path, train_labels=train, test_labels=test, **pictures)
        data = load(path)
        assert_examples(data.train, PHOTOS[:2], train)
        assert_examples(data.test, PHOTOS[2:4], test)
    assert (data.classes, load(path, classes="a,b,c").classes) == (("0", "1", "2"), ("a", "b", "c"))
    assert "has 3 labels" in refusal(path, "classes", classes="a,b")
    np.savez(path, train_labels=several, test_labels=[0, 1], **pictures)
    assert "labels have shape ()" in refusal(path)


def test_qmnists_labels_are_the_first_of_eight_columns(root):
    pixels, labels = PHOTOS[:2, :28, :28, 0], np.array([[5, 0, 326, 39, 35, 19027, 0, 0], [3] * 8])
    wide = struct.pack(">3I", 0xC02, 2, 8) + labels.astype(">i4").tobytes()
    for split in ("train", "test"):
        images = struct.pack(">4I", 0x803, 2, 28, 28) + pixels.tobytes()
        path = write(root / f"qmnist-{split}-images-idx3-ubyte.gz", gzip.compress(images))
        write(root / f"qmnist-{split}-labels-idx2-int.gz", gzip.compress(wide))
    write(root / "qmnist-test-labels-idx1-ubyte", struct.pack(">2I2B", 0x801, 2, 5, 3))
    for examples in (load(root).train, load(root).test, load(path).train, mnist(root).train):
        assert_examples(examples, pixels, [5, 3])
    write(root / "qmnist-train-labels-idx2-int.gz", wide[:-1])
    assert "idx2-int.gz: cut short" in refusal(root)
    write(root / "qmnist-train-labels-idx2-int.gz", wide[:12] + b"\1" + wide[13:])
    assert "example 0 has the label 16777221" in refusal(root)


def test_one_hot_rows_in_an_idx_file_are_not_taken_for_qmnists_columns(root):
    write(root / "train-images-idx3-ubyte", struct.pack(">4I", 0x803, 2, 2, 2) + bytes(8))
    rows = np.eye(10)[[5, 3]].astype(">i4")
    write(root / "train-labels-idx2-int", struct.pack(">3I", 0xC02, 2, 10) + rows.tobytes())
    assert "has 10 columns of labels" in refusal(root)


def test_arrays_of_fer2013s_training_rows_do_not_displace_its_other_splits(root):
    pixels = PHOTOS[:3, :8, :8, 0]
    cells = [" ".join(map(str, image.ravel())) for image in pixels]
    text = "emotion,pixels,Usage\n3,{},Training\n1,{},Training\n2,{},PrivateTest\n"
    write(root / "fer2013.csv", text.format(*cells))
    np.savez(root / "cache.npz", x=pixels[:2], y=[3, 1])
    assert_examples(load(root).test, pixels[2:], [2])
    np.savez(root / "cache.npz", x=pixels[:2], y=[0, 1])
    assert "not the same" in refusal(root, "ignore")


def test_a_sample_that_repeats_training_images_is_left_out_unless_one_differs(root):
    for index, folder in enumerate(["train/cats", "train/dogs", "valid/cats", "valid/dogs"]):
        write(root / folder / f"{index}.png", picture_bytes(PHOTOS[index]))
    write(root / "sample/train/cats/0.png", picture_bytes(PHOTOS[0]))
    with pytest.warns(UserWarning, match="Left out 1 file"):
        assert_examples(load(root).train, PHOTOS[:2], [0, 1])
    write(root / "sample/train/dogs/1.png", picture_bytes(PHOTOS[5]))
    assert '`ignore="sample"`' in refusal(root, "ignore")


def test_fer2013s_contest_files_load_beside_the_archive_of_the_whole_set(root):
    cell = " ".join(map(str, PHOTOS[0, :8, :8, 0].ravel()))
    write(root / "train.csv", f"emotion,pixels\n1,{cell}\n")
    whole = f"emotion,pixels,Usage\n1,{cell},Training\n".encode()
    write(root / "fer2013.tar.gz", gzip.compress(tarred({"fer2013/fer2013.csv": whole})))
    assert_examples(load(root).train, PHOTOS[:1, :8, :8, 0], [1])
