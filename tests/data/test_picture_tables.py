"""Pictures beside tables of their names and labels."""

import numpy as np
import pytest

from purenet.data import load
from tests.data.loading import assert_examples, picture_bytes, refusal, write, zipped

pytestmark = pytest.mark.filterwarnings("error")


def with_pictures(root, names):
    """Each is one pixel, whose value is its place in `names`."""
    for value, name in enumerate(names.split()):
        write(root / name, picture_bytes(np.uint8([[value]])))
    return root


def seen(data, field="train"):
    pictures, labels = getattr(data, field)
    values = np.rint(pictures.ravel() * 255)
    return [(value, data.classes[label]) for value, label in zip(values, labels, strict=True)]


@pytest.mark.parametrize(
    "table",
    [
        "b.png,n02\na.png,n01\n",
        "b,n02\na,n01\n",
        "\ufeffid,breed\r\nb,n02\r\na,n01\r\n\r\n",
        "id,breed\nb,n02\na,n01\n".encode("utf-16"),
        "Label;File;Size\nn02;images\\b.PNG;3\nn01;./images/a.png;4\n",
        ",image,label\n0,b,n02\n1,a,n01\n",
        '"image","kind"\n"1","b","n02"\n"2","a","n01"\n',
        "My dogs,\n,\nphoto,kind\n b , n02\na,n01,\n",
        "My dogs\nb.png,n02\na.png,n01\n",
        "b.png n02\na.png n01",
        "b.png\tn02\t0\t5\t63\t63\na.png\tn01\t1\t5\t9\t63\n",
    ],
)
def test_a_table_gives_the_labels_and_the_order_however_it_was_saved(root, table):
    write(with_pictures(root, "images/a.png images/b.png") / "labels.csv", table)
    assert seen(load(root)) == [(1, "n02"), (0, "n01")]


def test_tiny_imagenet_has_folders_for_training_and_a_table_for_validation(root):
    with_pictures(
        root,
        "train/n01/images/n01_0.JPEG train/n02/images/n02_0.JPEG val/images/val_0.JPEG "
        "val/images/val_1.JPEG test/images/test_0.JPEG",
    )
    for name in ("n01", "n02"):
        write(root / "train" / name / f"{name}_boxes.txt", f"{name}_0.JPEG\t0\t10\t63\t58\n")
    write(root / "wnids.txt", "n02\nn01\n")
    write(root / "words.txt", "n01\tgoldfish, Carassius auratus\nn02\ttabby cat\n")
    write(
        root / "val/val_annotations.txt",
        "val_0.JPEG\tn02\t0\t32\t44\t62\nval_1.JPEG\tn01\t52\t55\t57\t59\n",
    )
    with pytest.warns(UserWarning, match="Left out 4 files .*boxes"):
        data = load(root)
    assert seen(data) == [(0, "n01"), (1, "n02")]
    assert seen(data, "test") == seen(load(root / "val")) == [(2, "n02"), (3, "n01")]
    assert np.rint(data.unlabelled.ravel() * 255).tolist() == [4]


def test_numbered_pictures_of_a_contest_go_by_the_id_and_the_split(root):
    with_pictures(root, "train/0.png train/1.png train/2.png test/0.png test/1.png")
    write(root / "trainLabels.csv", ",id,age,target\n0,2.0,30,1\n1,0.0,41,0\n2,1,30,1\n")
    write(root / "sample_submission.csv", "id,target\n0,0\n1,0\n")
    data = load(root)
    assert seen(data) == [(2, "1"), (0, "0"), (1, "1")]
    assert np.rint(data.unlabelled.ravel() * 255).tolist() == [3, 4]
    write(root / "test.csv", "id,age\n1,30\n0,41\n")
    lazy = load(root, lazy=True)
    assert (lazy.test, [round(255 * x.item()) for x, _ in lazy.unlabelled]) == (None, [4, 3])


def test_a_column_or_a_tables_name_gives_the_split(root):
    with_pictures(root, "a.png b.png c.png")
    table = write(root / "all.csv", "file,split,kind\na,train,x\nb,Test,x\nc,train,y\n")
    data = load(root)
    table.unlink()
    write(root / "train.csv", "a,x\nc,y\n")
    write(root / "test.csv", "b,x\n")
    members = {path.name: path.read_bytes() for path in root.iterdir()}
    for found in (data, load(root), load(write(root / "set.zip", zipped(members)))):
        assert (seen(found), seen(found, "test")) == ([(0, "x"), (2, "y")], [(1, "x")])


def test_a_column_a_class_gives_one_label_or_several(root):
    write(with_pictures(root, "a.png b.png") / "t.csv", "image_id,rust,scab\na,0,1\nb,1,0\n")
    assert seen(load(root)) == [(0, "scab"), (1, "rust")]
    write(root / "t.csv", "image_id;rust;scab\na;0E+00;1,0\nb;TRUE;0.00\n")
    assert seen(load(root)) == [(0, "scab"), (1, "rust")]
    write(root / "t.csv", "image_id,age,rust,scab\na,3,1,1\nb,4,1,0\n")
    data = load(root, label="rust,scab", classes="scab,rust")
    assert_examples(data.train, [[[0]], [[1]]], [[1, 1], [0, 1]])


@pytest.mark.parametrize(
    ("table", "cause", "option"),
    [
        ("a,x\nc,y\nb,y\n", "line 2: there is no picture 'c'", None),
        ("c,x\na,x\nb,y\n", "line 1: there is no picture 'c'", None),
        ("id,label\nc,z\na,x\nb,y\n", "line 2: there is no picture 'c'", None),
        ("a.jpg,x\nb.jpg,y\n", "line 1: there is no picture 'a.jpg'", None),
        ("id,kind\n07,x\n08,y\n", "name of a picture, such as 'a.png'", "label"),
        ("a,x\nb,\n", "line 2: the label is missing", None),
        ("a,x\nb,y\na,y\n", "line 3: 'a' is also named in", None),
        ("a,x\nb,y,z\n", "line 2: has 3 cells", None),
        ('a,x\nb,"y\n', "line 2 has a stray quote", None),
        ("a,x\nb,y\0\n", "line 2 has a zero byte", None),
        ("a,x\nb,caf\xe9\n".encode("cp1252"), "not UTF-8", "encoding"),
        ("id,sex,kind\na,f,x\nb,m,y\n", "one of 'sex', 'kind'", "label"),
        ("id,u,v\na,0,1\nb,NA,0\n" + "a,0,1\n" * 2, "line 3: with a column", "label"),
        ("before,after,label\na,b,x\nb,a,y\n", "columns 1 and 2", "inputs"),
        ("id,label,split\na,x,0\nb,y,1\n", "line 2: the split '0'", "ignore"),
        ("../out.png,x\nb.png,y\n", "line 1: '../out.png' points outside", None),
        ("ROOT/out.png,x\n", "points outside", None),
        ("C:\\data\\a.png,x\n", "points outside", None),
    ],
)
def test_a_faulty_table_is_refused_with_the_place_and_the_cause(root, table, cause, option):
    with_pictures(root, "set/a.png set/b.png out.png")
    write(
        root / "set/labels.csv", table.replace("ROOT", str(root)) if "ROOT" in str(table) else table
    )
    assert cause in refusal(root / "set", option)


def test_a_name_that_fits_two_pictures_is_refused(root):
    write(with_pictures(root, "a.png a.bmp b.png") / "labels.csv", "a,x\nb,y\n")
    assert "could be any of" in refusal(root, "ignore")
    assert seen(load(root, ignore="*.bmp")) == [(0, "x"), (2, "y")]


def test_pictures_that_no_row_names_are_left_out_with_a_warning(root):
    write(with_pictures(root, "a.png b.png c.png") / "labels.csv", "a,x\nb,y\n")
    with pytest.warns(UserWarning, match=r"1 file that no table names: .*c\.png"):
        assert seen(load(root)) == [(0, "x"), (1, "y")]
    assert load(root, label="none", ignore="*.csv").train[0].shape[0] == 3


def test_images_with_no_row_are_not_left_out_if_their_folder_is_a_class(root):
    with_pictures(root, "a.png b.png cat/c.png cat/d.png dog/e.png dog/f.png")
    write(root / "labels.csv", "a,cat\nb,dog\n")
    assert "cat/c.png" in refusal(root, "ignore")
    assert seen(load(root, ignore="cat,dog")) == [(0, "cat"), (1, "dog")]


def test_a_column_of_notes_on_images_in_class_folders_gives_no_labels(root):
    with_pictures(root, "cat/a.png cat/b.png dog/c.png")
    write(root / "sizes.csv", "file,width\na,3\nb,4\nc,3\n")
    with pytest.warns(UserWarning, match="sizes.csv"):
        assert load(root).classes == ("cat", "dog")


@pytest.mark.parametrize(("header", "label"), [("id,breed\n", "breed"), ("", "2")])
def test_a_folder_beside_the_one_that_a_table_labels_does_not_make_them_classes(
    root, header, label
):
    with_pictures(root, "images/a.png images/b.png extra/c.png")
    write(root / "labels.csv", f"{header}a,x\nb,y\n")
    assert f'`label="{label}"`' in refusal(root, "label")
    with pytest.warns(UserWarning, match=r"no table names: .*c\.png"):
        assert seen(load(root, label=label)) == [(0, "x"), (1, "y")]


def test_a_table_that_contradicts_the_folders_needs_an_option(root):
    with_pictures(root, "part1/a.png part1/b.png part2/c.png")
    write(root / "labels.csv", "id,label\na,x\nb,y\nc,x\n")
    assert "differ from the pictures' folders" in refusal(root, "label")
    assert seen(load(root, label="label")) == [(0, "x"), (1, "y"), (2, "x")]
    assert load(root, ignore="labels.csv").classes == ("part1", "part2")


@pytest.mark.parametrize("table", ["epoch,loss\n0,3\n1,2\n", "0.png\n1.png\n"])
def test_a_log_or_a_list_of_names_gives_no_labels(root, table):
    write(with_pictures(root, "0.png 1.png") / "notes.csv", table)
    with pytest.warns(UserWarning, match="notes.csv"):
        assert load(root).train[1] is None
