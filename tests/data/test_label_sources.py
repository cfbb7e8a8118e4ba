"""Labels come from the right place: not from a shard's name, a list of tags or a run's files."""

import gzip
import pickle

import numpy as np
import pytest

from purenet.data import DataError, load
from tests.data.loading import picture_bytes, refusal, write, zipped
from tests.data.test_published_forms import tarred

pytestmark = pytest.mark.filterwarnings("error")


def image(value):
    return picture_bytes(np.full((2, 2), value, np.uint8))


def saved(root, files):
    """A number is an image of that grey. A dict is an archive, or a folder, of more files."""
    for name, held in files.items():
        if isinstance(held, dict) and "." not in name:
            saved(root / name, held)
        else:
            write(root / name, contents(name, held))
    return root


def contents(name, held):
    if isinstance(held, dict):
        members = {inner: contents(inner, value) for inner, value in held.items()}
        whole = zipped(members) if name.endswith(".zip") else tarred(members)
        return gzip.compress(whole) if name.endswith("gz") else whole
    return image(held) if isinstance(held, int) else held.encode()


def seen(data, split="train"):
    images, labels = getattr(data, split)
    return {round(255 * x.max()): data.classes[y] for x, y in zip(images, labels, strict=True)}


def shard(first, *labels):
    pairs = enumerate(labels, first)
    return {k: v for n, label in pairs for k, v in [(f"{n}.png", n), (f"{n}.cls", label)]}


@pytest.mark.parametrize(
    "names",
    ["shard-000.tar shard-001.tar", "0.tar.gz 1.tar.gz", "a.zip b.zip", "shard-000 shard-001"],
)
def test_cls_files_give_the_labels_and_shards_do_not(root, names):
    first, second = names.split()
    saved(root, {first: shard(0, "2", "0\r\n"), second: shard(2, "\ufeff1\n", "2")})
    assert seen(load(root)) == {0: "2", 1: "0", 2: "1", 3: "2"}
    assert seen(load(root / first)) == {0: "2", 1: "0"}
    assert load(root, lazy=True).train.labels.tolist() == [2, 0, 1, 2]


@pytest.mark.parametrize("name", ["pets-{}-00{}.tar", "{}/shard-{}.tar", "{0}/x-{0}-{1}-of-2.tgz"])
def test_shards_keep_their_splits(root, name):
    shards = {("train", 0): shard(0, "cat"), ("train", 1): shard(1, "dog")}
    shards |= {("val", 0): shard(2, "dog"), ("test", 0): {"3.png": 3}}
    data = load(saved(root, {name.format(*place): held for place, held in shards.items()}))
    assert (seen(data), seen(data, "test")) == ({0: "cat", 1: "dog"}, {2: "dog"})
    assert len(data.unlabelled) == 1


@pytest.mark.parametrize(
    ("more", "cause", "option"),
    [
        ({"9.png": 9}, "9.png: has no .cls file", "ignore"),
        (shard(9, ""), "9.cls: the label is missing", None),
        (shard(9, "1\n2\n"), "must hold one label", None),
    ],
)
def test_a_missing_or_faulty_cls_file_is_refused(root, more, cause, option):
    saved(root, {"shard-0.tar": shard(0, "0", "1"), "shard-1.tar": more})
    assert cause in refusal(root, option)


@pytest.mark.parametrize(
    "names",
    ["part0.tar part1.tar part2.tar", "1.zip 2.zip 3.zip", "part_a.tgz part_b.tgz partC.tgz"],
)
def test_class_folders_are_joined_across_numbered_archives(root, names):
    held = [{"ash/a.png": 0}, {"ash/a.png": 1, "oak/a.png": 2}, {"oak/a.png": 3}]
    data = load(saved(root, dict(zip(names.split(), held, strict=True))))
    assert seen(data) == {0: "ash", 1: "ash", 2: "oak", 3: "oak"}


@pytest.mark.parametrize("names", ["mon.tar tue.tar wed.tar", "part0 part1 part2"])
def test_folders_of_which_some_hold_one_and_the_same_name_are_refused(root, names):
    held = [{"ash/a.png": 0}, {"ash/a.png": 1}, {"oak/a.png": 2}]
    saved(root, dict(zip(names.split(), held, strict=True)))
    assert "several hold 'ash'" in refusal(root, "classes")


def test_an_archive_of_loose_images_is_a_class_only_if_its_name_is_no_shards(root):
    def with_names(*names):
        return saved(root / names[0][:2], {name: {"a.png": n} for n, name in enumerate(names)})

    for names in (
        ("cat.zip", "dog.zip"),
        ("n01440764.tar", "n01443537.tar"),
        ("ash1.zip", "oak1.zip"),
    ):
        assert load(with_names(*names)).classes == names
    assert load(with_names("shard-0.tar", "shard-1.tar")).train[1] is None
    assert load(with_names("elm-part1.zip", "elm-part2.zip", "fir-part1.zip")).classes == (
        "elm",
        "fir",
    )
    numbered = with_names("00.tar", "01.tar")
    assert "may be shards of one set" in refusal(numbered, "classes")
    assert seen(load(numbered, classes="00.tar,01.tar")) == {0: "00.tar", 1: "01.tar"}


@pytest.mark.parametrize("first", ["part0.zip", "part0"])
def test_a_shard_in_another_form_is_not_lost(root, first):
    saved(root, {first: {"ash/a.png": 0, "oak/a.png": 1}, "part1.tar": {"elm/a.png": 2}})
    assert 'ignore="part1.tar"' in refusal(root, "ignore")


def with_labels(root, labels):
    rows = "".join(f'{number}.png,"{label}"\n' for number, label in enumerate(labels))
    images = {f"{number}.png": number for number in range(len(labels))}
    return saved(root, images | {"labels.csv": f"file,label\n{rows}"})


@pytest.mark.parametrize(
    "form", ["{} {}", "{}|{}", "{};{}", "{}; {}", "{},{}", "{}, {}", "{}+{}", "['{}', '{}']"]
)
def test_lists_of_tags_are_refused_until_classes_names_the_tags(root, form):
    with_labels(
        root, ["dent", "chip", form.format("dent", "chip"), form.format("chip", "dent"), ""]
    )
    assert "line 4: the label" in (message := refusal(root, "classes"))
    assert '`classes="chip,dent"`' in message
    data = load(root, classes="chip,dent")
    assert data.train[1].tolist() == [[0, 1], [1, 0], [1, 1], [1, 1], [0, 0]]


@pytest.mark.parametrize(
    "labels",
    [
        ["dent", "chip", "rust", "dent chip", "chip rust"],
        ["dent", "chip", "dent/chip"],
        ["dent chip", "chip dent"],
        ["big dent|chip", "chip|rust"],
        ["16 0", "7 1 2", "5"],
    ],
)
def test_other_signs_of_lists_are_refused_and_whole_labels_can_be_the_classes(root, labels):
    assert "several tags" in refusal(with_labels(root, labels), "classes")
    assert load(root, classes=labels).train[1].tolist() == list(range(len(labels)))


def test_a_tag_that_classes_lacks_is_refused_with_its_line(root):
    with_labels(root, ["dent chip", "chip dnet"])
    assert "line 3: the tag 'dnet'" in refusal(root, "classes", classes="chip,dent")


def test_lists_of_tags_in_an_array_are_read_alike(root):
    np.savez(root / "a.npz", x=np.zeros((3, 2, 2), np.uint8), y=np.array([b"a|b", b"b", b"a"]))
    assert "several tags" in refusal(root / "a.npz", "classes")
    assert load(root / "a.npz", classes="a,b").train[1].tolist() == [[1, 1], [0, 1], [1, 0]]


@pytest.mark.parametrize(
    "labels",
    [
        ["lion", "sea lion", "golden retriever", "labrador retriever"],
        ["lion", "sea", "sea lion"],
        ["good", "very good", "bad", "very bad"],
        ["red car", "red bus", "blue car", "blue bus", "green car", "green bus"],
        ["goldfish, Carassius auratus", "crane", "crane, bird", "C", "C++"],
        ["/c/en/cat", "/c/fr/cat"],
    ],
)
def test_names_of_several_words_stay_classes(root, labels):
    assert list(seen(load(with_labels(root, labels))).values()) == labels


def test_a_class_folder_with_a_manifest_and_a_result_is_read(root):
    exported = {"manifest.json": "{}", "result.json": "{}"}
    saved(root, {"cat": {"a.png": 0}, "dog": {"a.png": 1}, "eel": {"a.png": 2} | exported})
    assert seen(load(root)) == {0: "cat", 1: "dog", 2: "eel"}


@pytest.mark.parametrize(
    ("name", "held"),
    [("eel.zip", {"a.png": 2}), ("cat/b.tgz", {"b.png": 2}), ("eel.7z", "?"), ("eel/a.tga", "?")],
)
def test_a_file_that_may_hold_more_examples_is_not_left_out(root, name, held):
    saved(root, {"cat": {"a.png": 0}, "dog": {"a.png": 1}, name: held})
    assert f'`ignore="{name}"`' in refusal(root, "ignore")
    assert seen(load(root, ignore=name)) == {0: "cat", 1: "dog"}


def test_a_table_does_not_excuse_an_archive_of_its_name(root):
    saved(root, {"train/a/0.png": 0, "train/b/0.png": 1, "test.csv": "id\n0\n"})
    assert "test.zip" in refusal(saved(root, {"test.zip": {"0.png": 2}}), "ignore")


def test_only_the_start_of_a_tar_beside_its_unpacked_files_is_read(root):
    pets = {"cat/a.png": 0, "dog/a.png": 1}
    whole = contents("all.tar", pets | {"notes.md": "x" * 2**21, "more.md": "x" * 2**12})
    write(saved(root, pets) / "all.tar", whole[: 2**21 + 2**12])
    with pytest.warns(UserWarning, match="all.tar"):
        assert seen(load(root)) == {0: "cat", 1: "dog"}


def test_an_archive_may_lie_beside_its_unpacked_files_or_hold_no_data(root):
    pets = {"cat/a.png": 0, "dog/a.png": 1}
    saved(root, pets | {"archive.zip": pets, "dog.7z": "?", "model.zip": {"signature.json": "{}"}})
    with pytest.warns(UserWarning, match="Left out 3 files"):
        assert seen(load(root)) == {0: "cat", 1: "dog"}


@pytest.mark.parametrize("names", ["b737.zip b747.zip", "shard-0 shard-1"])
def test_numbered_parts_that_show_no_classes_inside_are_refused(root, names):
    saved(root, {name: {"photos/a.png": n} for n, name in enumerate(names.split())})
    assert "may be shards" in refusal(root, "classes")


def test_a_cls_file_serves_the_images_of_its_key_and_must_serve_one(root):
    saved(root, {"a.tar": {"7.rgb.png": 7, "7.cls": "cat"}, "b.tar": {"7.png": 7, "8.cls": "cat"}})
    assert seen(load(root / "a.tar")) == {7: "cat"}
    assert "no image beside it" in refusal(root / "b.tar", "ignore")


def test_images_with_cls_files_beside_the_splits_are_not_left_out(root):
    saved(root, {"train/a": shard(0, "0"), "train/b": shard(1, "1"), "test": shard(2, "0")})
    assert 'ignore="extra"' in refusal(saved(root, {"extra": shard(3, "1")}), "ignore")
    assert seen(load(root, ignore="extra")) == {0: "0", 1: "1"}


def test_archives_are_read_once_the_table_beside_them_is_ignored(root):
    saved(root, {"0.tar": shard(0, "cat"), "1.tar": shard(1, "dog"), "sizes.csv": "n\n1\n"})
    assert seen(load(root, ignore="sizes.csv")) == {0: "cat", 1: "dog"}


def test_data_among_the_files_of_a_run_is_refused(root):
    run = {"manifest.json": "{}", "metrics.jsonl": "", "curves.png": 9, "log.csv": "a\n1\n"}
    saved(root, {"cat": {"a.png": 0}, "dog": {"a.png": 1}, "eel": run})
    assert load(root).classes == ("cat", "dog")
    write(root / "eel" / "a.png", image(2))
    assert 'ignore="eel"' in refusal(root, "ignore")
    assert load(root, ignore="eel").classes == ("cat", "dog")


PIXELS = "label,p0,p1,p2,p3\n7,0,255,0,9\n3,0,1,2,0\n"


@pytest.mark.parametrize("name", ["test_submissions.csv", "submission_labels.csv"])
def test_a_table_that_may_be_labelled_or_a_submission_is_refused(root, name):
    saved(root, {"train.csv": PIXELS, name: PIXELS, "my_submission.csv": "id,label\n1,0\n"})
    assert f'ignore="{name}"' in refusal(root, "ignore")
    assert load(root, ignore=name).test is None


def test_submissions_that_are_the_set_itself_are_read_or_refused(root):
    tables = saved(root / "a", {"train_submissions.csv": PIXELS, "test_submissions.csv": PIXELS})
    assert load(tables).test[1].tolist() == [7, 3]
    (with_labels(root / "b", ["x", "y"]) / "labels.csv").rename(root / "b" / "submission.csv")
    assert "may hold predictions" in refusal(root / "b", "ignore")


NAME = "a\x1b[2J\nb"


@pytest.mark.parametrize(
    ("files", "source"),
    [
        ({}, NAME),
        ({}, f"tfds:{NAME}"),
        ({NAME: {}, f"{NAME}.csv": "label,p0\n1"}, f"{NAME}.csv"),
        ({NAME: {"cat/a.png": "damaged"}}, NAME),
        ({f"{NAME}.zip": "damaged"}, "."),
        ({"train.csv": PIXELS, f"{NAME}/test.txt": PIXELS}, "."),
    ],
    ids=range(6),
)
def test_an_error_spells_out_the_control_characters_of_a_name(root, monkeypatch, files, source):
    monkeypatch.chdir(saved(root, files))
    with pytest.raises(DataError, match=r"a\\x1b\[2J\\nb") as caught:
        load(source)
    assert str(caught.value).isprintable()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_an_error_hides_the_credentials_of_a_url():
    with pytest.raises(DataError, match=r"^'s3://\*\*\*@bucket/x' is no path"):
        load("s3://ada:hush@bucket/x")
