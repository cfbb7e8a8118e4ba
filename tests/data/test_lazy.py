"""The published preprocessing, and sets that are decoded as they are read."""

import gc
import shutil

import numpy as np
import optax
import pytest
from PIL import Image

import purenet as pn
from purenet.data import DataError, Normalization, load, split
from tests.data.loading import peak_bytes, picture_bytes, refusal, write

pytestmark = pytest.mark.filterwarnings("error")
PUBLISHED = {"size": 8, "crop": 0.875, "interpolation": "bicubic"}


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


@pytest.fixture
def photos(root):
    """Of many sizes. The first is grey, and the JPEGs are large enough for threads."""
    for index in range(12):
        values = noise(150 + 9 * index, 300 - 11 * index, 3, seed=index)
        name = f"{'train' if index < 10 else 'test'}/{'cat' if index % 2 else 'ant'}/{index}.jpg"
        write(root / "set" / name, picture_bytes(values if index else values[..., 0], "JPEG"))
    write(root / "set" / "train" / "cat" / "alpha.png", picture_bytes(noise(20, 11, 4)))
    write(root / "set" / "train" / "cat" / "deep.png", picture_bytes(np.uint16(noise(9, 14)) * 99))
    return root / "set"


def assert_same(lazy, eager):
    pictures, labels = zip(*lazy.__getitems__(range(len(lazy))), strict=True)
    np.testing.assert_array_equal(np.stack(pictures), eager[0], strict=True)
    np.testing.assert_array_equal(np.array(labels), eager[1], strict=True)


@pytest.mark.parametrize(
    ("shape", "resized", "box"),
    [((20, 30), (13, 9), (2, 0, 10, 8)), ((5, 4), (9, 11), (0, 2, 8, 10))],
)
def test_crop_resizes_the_shorter_side_and_takes_the_centre_from_any_form(
    root, shape, resized, box
):
    values = noise(*shape, 3)
    expected = np.float32(Image.fromarray(values).resize(resized, Image.BICUBIC).crop(box)) / 255
    write(root / "rgb.png", picture_bytes(values))
    write(root / "rgba.png", picture_bytes(Image.fromarray(values).convert("RGBA")))
    np.save(root / "floats.npy", np.float32(values[None]))
    for name in ("rgb.png", "rgba.png", "floats.npy"):
        np.testing.assert_array_equal(load(root / name, **PUBLISHED).train[0][0], expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("size", "crop", "interpolation"),
    [
        ((224, 224), 0.875, "bicubic"),
        ((224, 224), 0.95, "bilinear"),
        ((31, 31), 1.0, "lanczos"),
        ((33, 50), 0.9, "nearest"),
        ((50, 33), None, "bicubic"),
    ],
)
def test_the_pixels_are_timms(root, size, crop, interpolation):
    from timm.data import create_transform

    shapes = [(375, 500, 3), (1300, 1021, 3), (97, 130), (256, 256, 3), (40, 333, 3), (227, 224, 3)]
    for index, shape in enumerate(shapes):
        write(root / f"{index}.jpg", picture_bytes(noise(*shape), "JPEG"))
    mean, deviation = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    transform = create_transform(
        (3, *size),
        interpolation=interpolation,
        mean=mean,
        std=deviation,
        crop_pct=crop or 1.0,
        crop_mode="center" if crop else "squash",
    )
    expected = [transform(Image.open(path).convert("RGB")) for path in sorted(root.iterdir())]
    options = {"size": size, "crop": crop, "interpolation": interpolation}
    found = load(root, normalization=Normalization(mean, deviation), **options).train[0]
    np.testing.assert_array_equal(found, np.stack(expected).transpose(0, 2, 3, 1))


@pytest.mark.parametrize(
    "options",
    [
        PUBLISHED | {"normalization": Normalization((0.1, 0.2, 0.3), (1, 2, 3))},
        {"size": (5, 7), "channels": 1},
    ],
)
def test_lazy_pictures_are_the_eager_ones_from_a_folder_a_zip_or_arrays(photos, options):
    np.savez(
        photos.parent / "a.npz",
        x_train=noise(4, 9, 9),
        y_train=[0, 1, 1, 0],
        x_test=noise(2, 9, 9),
        y_test=[1, 0],
    )
    for source in (photos, shutil.make_archive(photos, "zip", photos), photos.parent / "a.npz"):
        eager, lazy = load(source, **options), load(source, lazy=True, **options)
        assert (lazy.classes, lazy.source, lazy.scale) == (eager.classes, eager.source, eager.scale)
        test, lazy = lazy.test, lazy.train
        if str(source).endswith(".zip"):  # It must stay open when the `Dataset` is gone.
            gc.collect()
        assert_same(lazy, eager.train)
        assert_same(test, eager.test)


def test_reading_lazy_floats_leaves_them_as_they_were(root):
    np.savez(root / "a.npz", x=np.float32(noise(3, 2, 2, 1)), y=[0, 1, 0])
    lazy = load(root / "a.npz", lazy=True).train
    for _ in range(2):
        assert_same(lazy, load(root / "a.npz").train)


@pytest.mark.parametrize(("modes", "channels"), [("L L", 1), ("RGB L", 1), ("RGB RGB", 3)])
def test_lazy_grey_pictures_get_the_eager_channels(root, modes, channels):
    for index, mode in enumerate(modes.split()):
        write(root / f"{index}.png", picture_bytes(Image.fromarray(noise(2, 2)).convert(mode)))
    picture, label = load(root, lazy=True).train[-1]
    assert (picture.shape[2], load(root).train[0].shape[3], label) == (channels, channels, None)


def test_lazy_splits_and_slices_decode_nothing_and_hold_the_eager_examples(photos, monkeypatch):
    monkeypatch.chdir(photos.parent)
    eager, lazy = (load("set", lazy=lazy, **PUBLISHED).train for lazy in (False, True))
    monkeypatch.chdir(photos)
    last = photos / "train" / "cat" / "deep.png"
    last.rename(photos / "away")
    parts = split(lazy, 0.3, seed=1, stratify=True)
    (photos / "away").rename(last)
    for part, expected in zip(parts, split(eager, 0.3, seed=1, stratify=True), strict=True):
        assert_same(part[1:], [array[1:] for array in expected])
    assert Normalization.fit(lazy) == Normalization.fit(eager[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("default")
def test_a_lazy_run_resumes_and_scores_as_the_eager_one(photos, tmp_path):
    model = pn.Sequential([pn.Flatten(), pn.Dense(2)])

    def trained(data, epochs, **run):
        train, validation = split(data.train, 0.25)
        loss, options = pn.losses.cross_entropy, {"batch_size": 4, "epochs": epochs} | run
        result = pn.fit(model, loss, optax.sgd(0.1), train, validation=validation, **options)
        return (
            result.history,
            pn.evaluate(model, result.params, data.test, metrics={"loss": loss}),
            result.params,
        )

    eager, lazy = (load(photos, lazy=lazy, **PUBLISHED) for lazy in (False, True))
    trained(lazy, 1, run_dir=tmp_path / "run")
    *scores, params = trained(lazy, 2, run_dir=tmp_path / "run", resume=True)
    assert tuple(scores) == trained(eager, 2)[:2]
    np.testing.assert_array_equal(
        *(pn.predict(model, params, x) for x in (lazy.test, eager.test[0]))
    )
    write(photos / "train" / "cat" / "5.jpg", b"\xff\xd8\xff")
    with pytest.raises(DataError, match=r"5\.jpg: .*damaged"):
        trained(lazy, 1)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "cut short"),
        (lambda path: path.write_bytes(b""), "it is empty"),
        (lambda path: path.unlink(), "No such file"),
        (
            lambda path: path.write_bytes(picture_bytes(noise(3, 3, 3))),
            r"has size \(3, 3\).*`size=",
        ),
    ],
)
def test_a_damaged_file_is_named_when_it_is_read(root, damage, cause):
    for name in "ab":
        write(root / f"{name}.png", picture_bytes(noise(6, 6, 3)))
    lazy = load(root, lazy=True).train
    damage(root / "b.png")
    with pytest.raises(DataError, match=rf"b\.png.*{cause}"):
        list(lazy)


def test_a_lazy_set_takes_no_memory_for_pixels_and_is_free_of_their_limit(root):
    def count_rows():
        lazy = load(root, size=256, lazy=True, max_bytes=10**6).train
        return sum(len(picture) for picture, _ in lazy)

    for index in range(100):
        write(root / f"{index}.png", picture_bytes(noise(4, 4, 3)))
    assert "`lazy=True`" in refusal(root, "max_bytes", size=256, max_bytes=10**6)
    rows, peak = peak_bytes(count_rows)
    assert rows == 100 * 256
    assert peak < 15 * 256 * 256 * 3 * 4


@pytest.mark.parametrize(
    ("options", "option"),
    [
        ({"crop": 0.9}, "size"),
        ({"size": 8, "crop": 224}, "crop"),
        ({"size": 8, "interpolation": "cubic"}, "interpolation"),
        ({"normalization": (0.5, 0.5)}, "normalization"),
        ({"normalization": Normalization(0.5, 0.5), "lazy": True}, "channels"),
        ({"size": 1000, "crop": 1}, "max_pixels"),
    ],
)
def test_settings_that_cannot_work_name_the_option(root, options, option):
    with pytest.raises(DataError) as caught:
        load(write(root / "thin.png", picture_bytes(noise(1, 1000, 3))), **options)
    assert caught.value.option == option
