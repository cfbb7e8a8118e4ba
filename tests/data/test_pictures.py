import numpy as np
import pytest
from PIL import Image

from purenet.data import DataError, load, read_picture
from tests.data.loading import assert_examples, picture_bytes, refusal, write, zipped

pytestmark = pytest.mark.filterwarnings("error")
GREY = np.uint8([[0, 51, 102], [153, 204, 255]])
COLOUR = np.stack([GREY, 255 - GREY, GREY // 3], axis=-1)
BLACK, WHITE = np.zeros_like(GREY), np.full_like(GREY, 255)


def with_palette(colours):
    picture = Image.fromarray(np.uint8([[5, 4, 3], [2, 1, 0]]))
    picture.putpalette(colours.reshape(6, 3)[::-1].tobytes())
    return picture


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # To be shown a quarter turn clockwise.
    return picture_bytes(np.rot90(GREY), exif=exif)


# The file, and what a person sees, from 0 to 255.
SEEN = {
    **{form: (picture_bytes(GREY, form), GREY) for form in ("PNG", "BMP", "GIF", "TIFF", "PPM")},
    "colour": (picture_bytes(COLOUR), COLOUR),
    "WebP": (picture_bytes(COLOUR, "WEBP", lossless=True), COLOUR),
    "JPEG": (picture_bytes(BLACK + 128, "JPEG"), BLACK + 128),
    "CMYK": (picture_bytes(Image.fromarray(COLOUR).convert("CMYK"), "TIFF"), COLOUR),
    "one bit": (picture_bytes(GREY > 128), 255 * (GREY > 128)),
    "palette": (picture_bytes(with_palette(COLOUR)), COLOUR),
    "grey palette": (picture_bytes(with_palette(GREY.repeat(3))), GREY),
    "16 bits": (picture_bytes(GREY * np.uint16(256)), GREY * 256.0 / 257),
    "16-bit PGM": (b"P5 3 2 65535\n" + (GREY * np.uint16(257)).astype(">u2").tobytes(), GREY),
    "floats": (picture_bytes(np.float32(GREY / 255), "TIFF"), GREY),
    "black ink on nothing": (picture_bytes(np.dstack([BLACK, GREY])), 255 - GREY),
    "white ink on nothing": (picture_bytes(np.dstack([WHITE, GREY])), GREY),
    "opaque alpha": (picture_bytes(np.dstack([COLOUR, WHITE])), COLOUR),
    "transparent colour": (picture_bytes(GREY, transparency=51), np.where(GREY == 51, 255, GREY)),
    "turned by EXIF": (turned(), GREY),
}
UNFIT = {
    "cut short": (picture_bytes(COLOUR)[:50], "cut short"),
    "web page": (b"<html>", "HTML"),
    "PostScript": (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not a picture"),
    "pages": (
        picture_bytes(GREY, "TIFF", save_all=True, append_images=[Image.new("L", (3, 2))]),
        "several",
    ),
    "floats to 255": (picture_bytes(np.float32(GREY), "TIFF"), "do not fit"),
}


def folder_of(root, *names):
    """Picture n is plain grey of value n."""
    for value, name in enumerate(names):
        write(root / name, picture_bytes(BLACK + value))
    return root


def values(pictures):
    return np.rint(pictures[:, 0, 0, 0] * 255).tolist()


@pytest.mark.parametrize("form", SEEN)
def test_a_picture_gives_the_pixels_that_a_person_sees(root, form):
    contents, seen = SEEN[form]
    picture = read_picture(write(root / "a.png", contents))
    expected = np.float32(np.atleast_3d(seen) / 255)
    np.testing.assert_allclose(picture, expected, atol=1e-6, strict=True)


@pytest.mark.parametrize("form", UNFIT)
def test_an_unfit_picture_is_refused_with_its_name_and_the_cause(root, form):
    contents, cause = UNFIT[form]
    with pytest.raises(DataError, match=rf"a\.png: .*{cause}"):
        read_picture(write(root / "a.png", contents))


def test_all_splits_share_one_class_map_in_numeric_order(root):
    names = ["train/10/a.png", "train/2/a.PNG", "train/0/10.png", "train/0/9.png", "test/10/a.png"]
    hidden = ["train/.ipynb_checkpoints/a.png", "train/2/._a.png", "train/2/Thumbs.db"]
    data = load(folder_of(root, *names, *hidden, "README.md"))
    assert data.classes == ("0", "2", "10")
    assert_examples(data.train, [BLACK + value for value in (3, 2, 1, 0)], [0, 0, 1, 2])
    assert_examples(data.test, [BLACK + 4], [2])
    assert load(root, classes="10,2,0").train[1].tolist() == [2, 2, 1, 0]


@pytest.mark.parametrize(
    "names",
    [
        ("all/Training/a", "all/Training/b", "all/Testing/b"),
        ("seg_train/seg_train/a", "seg_train/seg_train/b", "seg_test/seg_test/b"),
        ("train/a/first", "train/b/second", "val/b"),
        ("a/train", "b/train", "b/test"),
    ],
)
def test_splits_are_found_however_the_folders_nest(root, names):
    members = {f"{name}/x.png": picture_bytes(BLACK + n) for n, name in enumerate(names)}
    data = load(write(root / "a.zip", zipped(members)))
    assert data.classes == ("a", "b")
    assert_examples(data.train, [BLACK, BLACK + 1], [0, 1])
    assert_examples(data.test, [BLACK + 2], [1])


@pytest.mark.parametrize("inner", ["test", "unknown"])
def test_a_test_splits_one_strange_folder_is_no_class(root, inner):
    data = load(folder_of(root, "train/a/x.png", "train/b/x.png", f"test/{inner}/x.png"))
    assert (data.classes, data.test, values(data.unlabelled)) == (("a", "b"), None, [2])


def test_a_class_named_train_is_no_split(root):
    data = load(folder_of(root, "car/a.png", "train/a.png"))
    assert (data.classes, data.test) == (("car", "train"), None)


def test_pictures_in_no_class_folder_have_no_labels(root):
    data = load(folder_of(root, "train/a/x.png", "train/b/x.png", "test/x.png"))
    assert (data.test, values(data.unlabelled)) == (None, [2])
    assert_examples(load(root / "test").train, [BLACK + 2], None)
    assert_examples(load(root / "test" / "x.png").train, [BLACK + 2], None)
    assert values(load(root, label="none").train[0]) == [2, 0, 1]


@pytest.mark.parametrize(
    ("stray", "contents"), [("train/a/x.txt", "notes"), ("train/preview.png", picture_bytes(GREY))]
)
def test_a_file_that_is_left_out_is_named(root, stray, contents):
    write(root / stray, contents)
    with pytest.warns(UserWarning, match=f"Left out 1 file .*{stray}"):
        data = load(folder_of(root, "train/a/x.png", "train/b/x.png"))
    assert values(data.train[0]) == [0, 1]


def test_links_are_followed_but_not_in_circles(root):
    folder_of(root, "set/a/x.png", "elsewhere/x.png")
    (root / "set" / "b").symlink_to(root / "elsewhere")
    (root / "set" / "a" / "up").symlink_to(root / "set")
    assert values(load(root / "set").train[0]) == [0, 1]


def test_a_set_is_grey_until_one_picture_shows_a_colour(root):
    write(root / "a" / "1.png", picture_bytes(np.dstack([GREY] * 3)))
    assert load(root).train[0].shape[-1] == 3
    write(root / "a" / "2.png", picture_bytes(GREY))
    assert_examples(load(root).train, [GREY, GREY], None)
    write(root / "b" / "3.png", picture_bytes(COLOUR))
    assert_examples(load(root).train, [np.dstack([GREY] * 3)] * 2 + [COLOUR], [0, 0, 1])


def test_pictures_of_two_sizes_ask_for_one_and_shrink_to_their_average(root):
    folder_of(root, "a/x.png")
    write(root / "b" / "x.png", picture_bytes(np.uint8(np.indices((40, 60)).sum(0) % 2 * 255)))
    assert "has size (40, 60)" in refusal(root, "size")
    np.testing.assert_allclose(
        load(root, size=(2, 3)).train[0][1], np.full((2, 3, 1), 0.5), atol=0.01
    )


def test_a_damaged_picture_in_a_folder_is_not_passed_over(root):
    write(folder_of(root, "a/x.png") / "b" / "y.jpg", b"")
    assert "y.jpg: not a picture" in refusal(root)


def test_a_preview_beside_the_sets_folder_makes_it_no_class(root):
    folder_of(root, "set/train/a/x.png", "set/train/b/x.png", "set/test/b/x.png", "preview.png")
    with pytest.warns(UserWarning, match="Left out 1 file .*preview"):
        data = load(root)
    assert (data.classes, values(data.train[0]), values(data.test[0])) == (("a", "b"), [0, 1], [2])


def test_a_finder_zip_keeps_the_letters_of_its_names(root):
    members = {"QQQ/x.png": picture_bytes(GREY), "é/x.png": picture_bytes(GREY)}
    contents = zipped(members | {"__MACOSX/QQQ/._x.png": b""}).replace(b"QQQ", "あ".encode())
    assert load(write(root / "a.zip", contents)).classes == ("é", "あ")


def test_a_windows_zip_keeps_the_letters_of_its_names(root):
    contents = zipped({"QQQ/x.png": picture_bytes(GREY), "b/x.png": picture_bytes(GREY)})
    contents = contents.replace(b"QQQ", "été".encode("cp437"))
    assert load(write(root / "a.zip", contents)).classes == ("b", "été")
