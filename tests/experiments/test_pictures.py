import types
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import purenet as pn
from experiments import mnist_cnn, mnist_mlp
from experiments._images import Images, ImageSettings, have_mnist_form, in_flags
from tests.experiments.running import command, raising, write_colors

pytestmark = pytest.mark.usefixtures("sealed")


def load(mixed=False, **flags):
    data = Images.load(ImageSettings(**flags), None, shuffled=not mixed)
    return types.SimpleNamespace(**data.parts, profile=data.profile, source=data.details["data"])


def rows(examples):
    return {picture.tobytes() for picture in examples[0]}


def test_without_a_test_split_each_class_gives_a_share_that_only_the_split_seed_moves():
    path = str(write_colors("colors.npz"))
    data = load(data=path)
    assert "12 of 60 examples are held out to test (--split-seed 0)" in data.source
    assert np.bincount(data.test[1]).tolist() == [4, 4, 4]
    assert len(rows(data.train) | rows(data.test)) == 60
    assert rows(load(data=path, split_seed=1).test) != rows(data.test)
    assert len(load(data=path, test_share=0.5).test[1]) == 30


def test_data_in_class_order_is_mixed_for_a_recipe_that_validates_on_its_end(capsys):
    data = load(data=str(write_colors("colors.npz")), mixed=True)
    pictures, labels = data.train
    assert len(set(labels[-8:])) > 1
    assert (pictures.mean((1, 2)).argmax(1) == labels).all()
    assert "shuffled once" in data.source
    assert "shuffled" not in load(data="sample", train_examples=50, mixed=True).source

    load(data="colors.npz", train_examples=10)
    assert "--train-examples leaves 1 of 3 classes" in capsys.readouterr().err


def test_every_option_of_load_has_a_flag_but_those_that_the_manual_excepts():
    without = set(pn.data.load.__kwdefaults__) - set(ImageSettings.__dataclass_fields__)
    assert without == {"crop", "interpolation", "normalization", "lazy"}


def test_flags_reach_the_loader():
    for name, size in (("cat", (9, 7)), ("dog", (5, 5))):
        Path("pets", name).mkdir(parents=True)
        for index in range(5):
            Image.new("RGB", size, (index, 0, 0)).save(f"pets/{name}/{index}.png")
    assert "--size" in command(mnist_cnn, "--data", "pets")[2]
    data = load(data="pets", size="6x4", channels=1)
    assert (data.train[0].shape, data.profile.classes) == ((8, 6, 4, 1), ("cat", "dog"))


def test_the_loaders_options_are_respelled_as_flags():
    message = 'use `label="first"`, `shape=(3, 8, 8)`, `subset="a b"` or `max_bytes=`, not `x=1`'
    expected = "use --label first, --shape 3x8x8, --subset 'a b' or --max-bytes, not `x=1`"
    assert in_flags(message) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "colors.npz", "--label", "none"], "no labels to train on"),
        (["--data", "colors.npz", "--channels", 2], "--channels must be 1 or 3"),
        (["--data", "colors.npz", "--max-bytes", 10], "raise --max-bytes"),
        (["--data", "colors.npz", "--test-share", 1], "--test-share must lie between"),
        (["--data", "colors.npz", "--split-seed", -1], "--split-seed must be from 0"),
        (["--data", "colors.npz", "--train-examples", 1], "at least 2 training examples"),
        (["--data", "three.npz"], "too few examples in each class"),
        (["--data", "alike.npz"], "only one class"),
        (["--data", "sample", "--size", 14], "--size says how to read a file"),
    ],
)
def test_data_that_cannot_be_trained_on_gets_a_message_and_leaves_no_run(flags, message):
    write_colors("colors.npz")
    write_colors("three.npz", count=3)
    np.savez("alike.npz", images=np.ones((4, 5, 5), np.uint8), labels=np.zeros(4, int))
    status, _, errors = command(mnist_mlp, *flags)
    assert status == 2
    assert message in errors
    assert list(Path().glob("runs/*")) == []


def test_damaged_mnist_never_falls_back(monkeypatch):
    monkeypatch.setattr(pn.data, "mnist", raising(pn.data.DataError("a file is cut short")))
    with pytest.raises(pn.data.DataError, match="cut short"):
        load()


def test_mnists_form_is_light_centred_figures_on_black():
    digits = pn.data.mnist_sample().test[0][:200]
    assert have_mnist_form(digits)
    shrunk = np.pad(digits[:, ::2, ::2], [(0, 0), (1, 13), (1, 13), (0, 0)])
    for others in (1 - digits, shrunk, digits[:, 1:], digits.repeat(3, -1), 0 * digits):
        assert not have_mnist_form(others)
