import functools
import threading

import jax
import numpy as np
import pytest

import purenet as pn
from tests.train.problems import METRICS, SGD, bits, stripes

IMAGES, LABELS = stripes(57)  # Seven full batches, and a short one.
MODEL = pn.Sequential([pn.Flatten(), pn.Dense(2)])


class Source:
    def __init__(self, item=lambda n: (IMAGES[n], int(LABELS[n])), count=57):
        self.item, self.count, self.read = item, count, []

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        assert type(number) is int
        self.read.append((number, threading.current_thread()))
        return self.item(number)


def fit(data, **options):
    options = {"batch_size": 8, "epochs": 3, "metrics": METRICS} | options
    return pn.fit(MODEL, pn.losses.cross_entropy, SGD, data, **options)


@functools.cache
def on_arrays():
    return fit((IMAGES, LABELS), validation=(IMAGES, LABELS))


def mapped(folder, mode):
    np.save(folder / "images.npy", IMAGES)
    return np.load(folder / "images.npy", mmap_mode=mode)


def test_a_stream_of_several_chunks_gives_the_bits_of_arrays():
    data, options = stripes(601), {"batch_size": 1, "epochs": 1}
    assert bits(fit(data, stream=True, **options)) == bits(fit(data, **options))


@pytest.mark.parametrize(
    "form",
    [
        lambda folder: (mapped(folder, "r"), LABELS),
        lambda _: Source(),
        lambda _: Source(lambda n: {"id": "text", "image": IMAGES[n], "label": LABELS[n]}),
        lambda _: list(zip(IMAGES.astype(np.float64), LABELS, strict=True)),
    ],
    ids=["memory map", "source", "source of dicts", "list"],
)
def test_streams_give_the_bits_of_arrays(form, tmp_path):
    data, expected = form(tmp_path), on_arrays()
    assert bits(fit(data, validation=data)) == bits(expected)
    weights = {"params": expected.params, "state": expected.state}
    score = pn.evaluate(MODEL, data=data, **weights, metrics=METRICS, batch_size=8)["accuracy"]
    assert score == expected.history[-1]["validation_accuracy"]


def test_a_memory_map_never_goes_to_the_device_whole(tmp_path, monkeypatch):
    def goes_whole(images, **options):
        def put(tree, *arguments, put=jax.device_put, **how):
            shapes.extend(map(np.shape, jax.tree.leaves(tree)))
            return put(tree, *arguments, **how)

        shapes = []
        with monkeypatch.context() as patch:
            patch.setattr(jax, "device_put", put)
            fit((images, LABELS), **options)
        return IMAGES.shape in shapes

    assert goes_whole(IMAGES)
    assert not goes_whole(mapped(tmp_path, "r")[:])
    assert not goes_whole(IMAGES, stream=True)


def test_changes_to_a_copy_on_write_map_are_kept(tmp_path):
    images = mapped(tmp_path, "c")
    images[0] = 7
    fit((images, LABELS))
    assert (images[0] == 7).all()


def test_each_item_is_read_once_an_epoch_by_another_thread():
    fit(source := Source(), epochs=1)
    ahead = [number for number, thread in source.read if thread is not threading.current_thread()]
    assert sorted(ahead) == list(range(57))


@pytest.mark.slow
def test_a_run_on_arrays_resumes_on_a_source_of_the_same_rows(tmp_path):
    fit((IMAGES, LABELS), epochs=1, run_dir=tmp_path)
    assert bits(fit(Source(), run_dir=tmp_path, resume=True)) == bits(fit((IMAGES, LABELS)))


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ((IMAGES[0, :3], 0), r"data\[40\] is \(float32\[3, 4, 1\].*data\[0\] is \(float32\[4, 4"),
        ((IMAGES[0], 0.5), r"data\[40\] is .*float64"),
        ((IMAGES[0], "cat"), r"data\[40\] holds 'cat'"),
        ({"x": IMAGES[0]}, r"data\[40\] must be a pair .* a dict of \['x'\]"),
        ((IMAGES[0], 2), r"has label 2.*this example is data\[40\]"),
    ],
)
def test_a_bad_item_is_refused_by_number_and_no_thread_is_left(odd, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(Source(lambda n: odd if n == 40 else (IMAGES[n], 0)), shuffle=False)
    assert not [thread for thread in threading.enumerate() if "prefetch" in thread.name]


def test_a_source_with_randomness_of_its_own_gets_a_warning():
    random = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="differs each time it is read"):
        fit(Source(lambda n: (IMAGES[n] + random.random(1, np.float32), 0)), epochs=1)


def test_an_empty_source_is_refused():
    with pytest.raises(ValueError, match="data has no examples"):
        fit(Source(count=0))
