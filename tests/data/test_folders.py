"""Which of a folder's files are the data, and which of its folders are splits and classes."""

import gzip

import numpy as np
import pytest

from purenet.data import load
from tests.data.loading import assert_examples, npy_bytes, picture_bytes, refusal, write, zipped

pytestmark = pytest.mark.filterwarnings("error")
TABLE = "label,p0,p1,p2,p3\n7,0,255,0,9\n3,0,1,2,0\n"
PIXELS, LABELS = np.uint8([[[0, 255], [0, 9]], [[0, 1], [2, 0]]]), [7, 3]
PICTURE = picture_bytes(PIXELS[0])


def with_pictures(root, folders, count=2):
    for folder in folders:
        for index in range(count):
            write(root / folder / f"{index}.png", PICTURE)
    return root


def names_of(data, examples):
    return [data.classes[label] for label in examples[1]]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("raw/train.csv", TABLE.replace("7", "8")),
        ("train.csv.gz", gzip.compress(TABLE.replace("7", "8").encode(), mtime=0)),
        *((name, TABLE) for name in ("test.txt", "train.txt", "test.dat", "test", "a_test.csv")),
        ("test.csv.zip", zipped({"test.csv": TABLE})),
        ("test/0.png", PICTURE),
    ],
)
def test_a_file_that_could_be_data_too_is_refused_until_it_is_ignored(root, name, contents):
    write(root / "train.csv", TABLE)
    write(root / name, contents)
    assert name in refusal(root, "ignore")
    assert_examples(load(root, ignore=name).train, PIXELS, LABELS)


@pytest.mark.parametrize("stem", ["train", "digits"])
@pytest.mark.parametrize("stale", [{"x": PIXELS // 2}, {"y": [7, 4]}, {"x": PIXELS[:1], "y": [7]}])
def test_two_forms_of_a_set_load_only_if_they_agree(root, stem, stale):
    write(root / f"{stem}.csv", TABLE)
    np.savez(root / f"{stem}.npz", x=PIXELS, y=LABELS)
    assert_examples(load(root).train, PIXELS, LABELS)
    np.savez(root / f"{stem}.npz", **{"x": PIXELS, "y": LABELS} | stale)
    assert f"{stem}.npz" in refusal(root, "ignore")
    assert_examples(load(root, ignore="*.npz").train, PIXELS, LABELS)


def test_a_split_in_another_form_is_not_lost(root):
    np.savez(root / "train.npz", x=PIXELS, y=LABELS)
    write(root / "test.csv", TABLE)
    assert "test.csv" in refusal(root, "ignore")


def with_sets(root, names, pixels=PIXELS):
    for name in names.split():
        if name.endswith(".npz"):
            np.savez(root / name, x=pixels, y=LABELS)
        else:
            arrays = {"x.npy": npy_bytes(pixels), "y.npy": npy_bytes(LABELS)}
            write(root / name, arrays.get(name, TABLE))
    return root


@pytest.mark.parametrize(
    ("names", "stray"),
    [
        ("digits.npz", "test.csv"),
        ("x.npy y.npy", "test.csv"),
        ("data.csv", "test.npz"),
        ("train.csv", "data.npz"),
        ("train.csv", "train.npz"),
        ("train.csv test.csv", "train.npz"),
    ],
)
def test_a_form_with_other_examples_is_refused_and_the_advice_names_it(root, names, stray):
    with_sets(with_sets(root, names), stray, PIXELS // 2)
    assert f'`ignore="{stray}"`' in refusal(root, "ignore")
    assert_examples(load(root, ignore=stray).train, PIXELS, LABELS)


@pytest.mark.parametrize(
    ("names", "strays"),
    [
        ("digits.npz", "classes.csv history.csv train_log.csv"),
        ("x.npy y.npy", "classes.csv history.csv"),
        ("train.csv", "requirements-dev.txt val_results.json dev.env test_model.cpp"),
        ("train.csv test.csv", "plots/a.png plots/b.png plots/c.png d.png"),
        ("digits.csv", "mean.npy"),
    ],
)
def test_files_that_hold_no_examples_need_no_option(root, names, strays):
    contents = {
        "csv": "epoch,loss,accuracy,val_loss,val_accuracy\n1,0.5,0.7,0.6,0.6\n",
        "txt": "numpy>=2.0\n",
        "json": '{"loss": 0.5, "accuracy": 0.9}',
        "png": PICTURE,
        "npy": npy_bytes(PIXELS[:1]),
    }
    for name in strays.split():
        text = "id,name\n0,a\n1,b\n" if name == "classes.csv" else "count = 1;\n"
        write(root / name, text if "classes" in name else contents.get(name.split(".")[1], text))
    assert_examples(load(with_sets(root, names)).train, PIXELS, LABELS)


@pytest.mark.parametrize("name", ["unlabelled.npy", "x.npy", "more.npz"])
@pytest.mark.parametrize("images", [PIXELS // 2, PIXELS.reshape(2, 4) / 255, np.ones((3, 5, 5))])
def test_an_array_of_more_images_beside_a_table_is_refused(root, name, images):
    contents = npy_bytes(images)
    write(root / name, zipped({"x.npy": contents}) if name.endswith("z") else contents)
    assert f'`ignore="{name}"`' in refusal(with_sets(root, "train.csv"), "ignore")
    assert_examples(load(root, ignore=name).train, PIXELS, LABELS)


def test_weights_beside_a_table_get_a_warning_and_a_copy_of_its_pixels_none(root):
    assert_examples(load(with_sets(root, "train.csv x.npy")).train, PIXELS, LABELS)
    np.save(root / "weights.npy", np.linspace(-1, 1, 12).reshape(3, 4))
    with pytest.warns(UserWarning, match=r"Left out 1 file .*weights\.npy"):
        assert_examples(load(root).train, PIXELS, LABELS)


def test_labels_in_another_form_are_not_lost(root):
    write(with_sets(root, "x.npy") / "y.csv", "7\n3\n")
    assert "y.csv" in refusal(root, "ignore")


def test_the_advice_names_a_folder_of_pictures_beside_the_tables(root):
    with_pictures(with_sets(root, "train.csv test.csv"), ["val"], 3)
    assert '`ignore="val"`' in refusal(root, "ignore")


def test_copies_code_notes_and_runs_beside_a_table_need_no_option(root):
    for name in ("train.csv", "raw/train.csv", "test.py", "test.log", "notes.txt", "train.xlsx"):
        write(root / name, TABLE)
    write(root / "train.csv.gz", gzip.compress(TABLE.encode(), mtime=0))
    for name in ("a/manifest.json", "a/curves.png", "b/result.json", "b/curves.png"):
        write(root / "runs" / name, PICTURE)
    assert_examples(load(root).train, PIXELS, LABELS)


def test_ignore_takes_files_and_columns_together(root):
    write(root / "train.csv", "a,label,p0,p1,p2,p3\n1,7,0,255,0,9\n2,3,0,1,2,0\n")
    write(root / "old" / "train.csv", TABLE)
    data = load(root, ignore="old/,a")
    assert_examples(data.train, PIXELS, LABELS)


def test_a_table_beside_class_folders_is_notes_unless_it_holds_pixels(root):
    write(with_pictures(root, ["cat", "dog"]) / "labels.csv", "file,label\n0.png,cat\n")
    with pytest.warns(UserWarning, match="labels.csv"):
        assert load(root).classes == ("cat", "dog")
    write(root / "labels.csv", TABLE)
    assert "labels.csv" in refusal(root, "ignore")


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        (["images", "masks"], "pairs"),
        (["scans", "ground_truth"], "pairs"),
        (["clean", "noisy"], "pairs"),
        (["X", "Y"], "pairs"),
        (["train_images", "train_masks"], "pairs"),
        (["imagesTr", "labelsTr"], "pairs"),
        (["JPEGImages", "SegmentationClass"], "pairs"),
        (["images_png", "masks_png"], "pairs"),
        (["Lung images", "Lung masks"], "pairs"),
        (["A", "B", "label"], "pairs"),
        (["bullet_train", "test_tube"], "are splits"),
        (["car", "test", "train"], "are splits"),
        (["Cat", "cat", "cat "], "letter case or spacing"),
        (["cat", "cat ", "dog"], "letter case or spacing"),
        (["docs", "set/0", "set/1"], "holds 0, 1"),
        (["cat", "dog/images", "dog/masks"], "holds images, masks"),
        (["cat", "dog", "dog/masks"], "holds masks"),
        (["car/a", "car/b", "train/a", "train/b"], "are splits"),
        (["bullet_train/a", "bullet_train/b", "test_tube/a"], "are splits"),
    ],
)
def test_folders_that_may_be_no_classes_are_refused_unless_they_are_listed(root, folders, cause):
    assert cause in refusal(with_pictures(root, folders), "classes")
    tops = [folder.split("/")[0] for folder in folders]
    data = load(root, classes=list(dict.fromkeys(tops)))
    assert (sorted(names_of(data, data.train)), data.test) == (sorted(tops * 2), None)


@pytest.mark.parametrize(
    "folders",
    [
        ["cat", "dog"],
        ["car/images", "ship/images", "train/images"],
        ["bullet_train", "cat", "test_tube"],
        ["bullet_train", "freight_train"],
        ["mask", "no_mask"],
        ["with_mask", "without_mask"],
        ["cat", "dog", "eel", "gas mask", "hat"],
        ["cooked", "raw"],
        ["background", "target"],
        ["ground", "sky"],
        ["rise", "set"],
        ["x", "y", "z"],
        ["o", "x"],
        ["known", "unknown"],
        ["cat_images", "dog_images"],
        list("vwxyz"),
    ],
)
def test_ordinary_class_folders_need_no_option(root, folders):
    data = load(with_pictures(root, folders))
    assert data.classes == tuple(folder.split("/")[0] for folder in folders)
    assert (data.train[1].tolist(), data.test) == (sorted([*range(len(folders))] * 2), None)


def test_masks_pair_up_under_a_longer_name(root):
    for index in range(2):
        write(root / "masks" / f"{index}_mask.png", PICTURE)
    assert "pairs" in refusal(with_pictures(root, ["photos"]), "classes")


def test_pairs_are_refused_inside_the_splits_too(root):
    with_pictures(root, ["train/images", "train/masks", "val/images", "val/masks"])
    assert "pairs" in refusal(root, "classes")


def test_a_class_named_train_keeps_its_splits(root):
    data = load(with_pictures(root, ["car/train", "car/test", "train/train", "train/test"], 1))
    assert names_of(data, data.train) == names_of(data, data.test) == ["car", "train"]


@pytest.mark.parametrize("tested", [["cats", "dogs"], ["cats"], ["cat", "eel"]])
def test_a_class_that_is_tested_but_not_trained_is_refused_unless_it_is_listed(root, tested):
    with_pictures(root, ["train/cat", "train/dog", *(f"test/{name}" for name in tested)], 1)
    assert "none of the training split's (cat, dog)" in refusal(root, "classes")
    data = load(root, classes=sorted({"cat", "dog", *tested}))
    assert names_of(data, data.test) == tested


@pytest.mark.parametrize("top", ["", "set/"])
def test_labelled_images_beside_the_splits_are_refused_until_they_are_ignored(root, top):
    with_pictures(root / top, ["train/a", "train/b", "eval/a"])
    assert "eval, train" in refusal(root, "classes")
    assert load(root, ignore=f"{top}eval").classes == ("a", "b")
    with_pictures(root / top, ["test/a"])
    assert f'`ignore="{top}eval"`' in refusal(root, "ignore")
    assert len(load(root, ignore=f"{top}eval").test[1]) == 2


def test_unlabelled_images_beside_the_splits_are_left_out_unless_many_lie_loose(root):
    with_pictures(root, ["train/a", "train/b", "test/a", "."])
    with pytest.warns(UserWarning, match="Left out 7 files"):
        assert len(load(with_pictures(root, ["pred"], 5)).train[1]) == 4
    assert "in no split's folder" in refusal(with_pictures(root, ["."], 3), "ignore")


@pytest.mark.parametrize("extra", ["extra/eel", "extra/A", "more/2024/eel"])
def test_a_folder_of_other_classes_beside_the_splits_is_refused_unless_it_is_small(root, extra):
    with_pictures(root, ["train/a", "train/b", "test/a"])
    with_pictures(root, ["pred/pred", "new/images"], 3)
    with pytest.warns(UserWarning, match="Left out 7 files"):
        assert load(with_pictures(root, [extra], 1)).classes == ("a", "b")
    assert f'`ignore="{extra.split("/")[0]}"`' in refusal(with_pictures(root, [extra]), "ignore")


def test_numbered_splits_are_no_classes(root):
    data = load(with_pictures(root, ["train2017", "val2017"]))
    assert (data.classes, data.train[1], len(data.unlabelled)) == ((), None, 2)


@pytest.mark.parametrize("run", ["run", "runs/first", "cat/run"])
def test_a_runs_folder_is_no_class(root, run):
    with_pictures(root, ["cat", "dog"])
    for name in ("manifest.json", "curves.png", "weights.safetensors"):
        write(root / run / name, PICTURE)
    data = load(root)
    assert names_of(data, data.train) == ["cat", "cat", "dog", "dog"]


def test_many_pictures_outside_the_class_folders_are_refused(root):
    with_pictures(with_pictures(root, ["cat", "dog"]), ["."], 3)
    assert "lie in no class's folder" in refusal(root, "classes")
    assert len(load(root, classes="cat,dog", ignore="0.png,1.png,2.png").train[1]) == 4


def test_a_picture_under_another_name_is_read_or_refused_but_not_lost(root):
    write(with_pictures(root, ["cat"]) / "dog" / "photo", PICTURE)
    assert load(root).classes == ("cat", "dog")
    write(root / "eel" / "a.heic", b"\0\0\0\x18ftypheic" + bytes(20))
    assert "a.heic: not a picture in a format that can be read" in refusal(root)


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("scale", 4095, "state their white"),
        ("transpose", True, "upright"),
        ("subset", "a", "one set"),
    ],
)
def test_an_option_that_image_files_would_not_heed_is_refused(root, option, value, cause):
    assert cause in refusal(with_pictures(root, ["a"]), option, **{option: value})


@pytest.mark.parametrize("typed", ["scans", "~/scans", "~/a.csv", "~/tables", "~/a.npz"])
def test_the_source_has_the_path_as_it_was_typed(root, monkeypatch, typed):
    monkeypatch.setenv("HOME", str(root))
    monkeypatch.chdir(with_pictures(root, ["scans/cat", "scans/dog"]))
    write(root / "a.csv", TABLE)
    write(root / "tables" / "train.csv", TABLE)
    np.savez("a.npz", x=PIXELS, y=LABELS)
    source = load(typed).source
    assert (source.endswith(typed), str(root) in source) == (True, False)


def test_an_option_that_names_nothing_among_image_files_is_pointed_out(root):
    assert "no table" in refusal(with_pictures(root, ["cat", "dog"]), "label", label="breed")
    with pytest.warns(UserWarning, match="matches no file, folder or column: raw"):
        assert load(root, ignore="raw,dog/0.png").classes == ("cat", "dog")


@pytest.mark.parametrize("name", ["extra.parquet", "extra.h5"])
def test_a_file_of_data_in_a_format_that_is_not_read_gets_a_warning(root, name):
    write(with_sets(root, "train.csv") / name, b"\0")
    with pytest.warns(UserWarning, match=name):
        assert_examples(load(root).train, PIXELS, LABELS)
