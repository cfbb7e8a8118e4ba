"""Users' arrays, of any library, layout and type, give the right values or a refusal."""

import functools
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import purenet as pn
from tests.train.line import LINE, PARAMS, SGD, X, Y, fit_line, weight
from tests.train.problems import IDENTITY, bits, output_as_loss

COUNTING = np.float32([[1], [2], [3], [4]])
SQUARED = {"loss": pn.losses.squared_error}


class Rows:
    def __init__(self, *arrays):
        self.arrays = arrays

    def __len__(self):
        return len(self.arrays[0])

    def __getitem__(self, number):
        item = tuple(array[number] for array in self.arrays)
        return item if len(item) > 1 else item[0]


def swapped(array):
    return array.astype(array.dtype.newbyteorder())


def labelled(array, index):
    return (pd.DataFrame if array.ndim == 2 else pd.Series)(array, index=index)


def mapped(array, folder):
    np.save(path := Path(tempfile.mkdtemp(dir=folder), "array.npy"), array)
    return np.load(path, mmap_mode="r")


FORMS = {
    "columns first": lambda a, *_: np.asfortranarray(a),
    "every other row": lambda a, *_: np.repeat(a, 2, 0)[::2],
    "backwards": lambda a, *_: a[::-1].copy()[::-1],
    "other byte order": lambda a, *_: swapped(a),
    "64 bits": lambda a, *_: a.astype(f"{a.dtype.kind}8"),
    "nothing masked": lambda a, *_: np.ma.array(a),
    "jax": lambda a, *_: jnp.asarray(a),
    "pandas": lambda a, index, _: labelled(a, index),
    "pandas, nullable": lambda a, index, _: labelled(a, index).astype(a.dtype.name.title()),
    "memory map": lambda a, _, folder: mapped(a, folder),
    "memory map, other byte order": lambda a, _, folder: mapped(swapped(a), folder),
}
INDEX = [3, 1, "a", 3, -1, 0, 9, "", 2, 7]
MODEL = pn.Dense(2)
INPUTS = np.random.default_rng(0).normal(size=(10, 3)).astype(np.float32)
LABELS = np.int32([0, 1, 1, 0, 1, 0, 0, 0, 1, 1])


def outcomes(data, inputs, stream=None):
    options = {"batch_size": 5, "epochs": 2, "validation": data, "stream": stream}
    result = pn.fit(MODEL, pn.losses.cross_entropy, SGD, data, **options)
    scores = pn.evaluate(MODEL, result.params, data, metrics={"loss": pn.losses.cross_entropy})
    parts = jax.tree.leaves(pn.data.split(data, 0.3, stratify=True))
    return (
        bits(result),
        scores,
        pn.predict(MODEL, result.params, inputs).tobytes(),
        [np.asarray(jnp.asarray(part)).tobytes() for part in parts],
        pn.data.Normalization.fit(inputs),
    )


@functools.cache
def plain_outcomes():
    return outcomes((INPUTS, LABELS), INPUTS)


@pytest.mark.parametrize(("number", "form"), list(enumerate([*FORMS, "source"])))
def test_every_form_of_the_same_values_gives_the_same_bits(number, form, tmp_path):
    """Each form is the inputs once, and the labels of the form before it."""
    if form == "source":
        data = inputs = Rows(swapped(INPUTS), LABELS)
    else:
        other = list(FORMS.values())[(number + 1) % len(FORMS)]
        inputs = FORMS[form](INPUTS, INDEX, tmp_path)
        data = inputs, other(LABELS, INDEX[::-1], tmp_path)
    assert outcomes(data, inputs, stream=number % 2 == 1) == plain_outcomes()


@pytest.mark.parametrize("stream", [False, True])
def test_pandas_rows_go_by_position(stream):
    data = COUNTING, pd.Series([1.0, 2, 3, 4], index=[3, 2, 1, 0])
    assert fit_line(data=data, stream=stream).history[0]["loss"] == 0


@pytest.mark.parametrize("vectorize", [False, True])
def test_a_sweep_takes_pandas_and_any_byte_order(vectorize):
    data = swapped(COUNTING), pd.Series([1.0, 2, 3, 4], index=[3, 2, 1, 0])
    options = {"batch_size": 4, "epochs": 1, "params": PARAMS, "vectorize": vectorize}
    sweep = pn.sweep(LINE, pn.losses.squared_error, lambda: SGD, data, seeds=[0], **options)
    assert sweep.members[0].result.history[0]["loss"] == 0


def test_a_frame_is_split_by_rows():
    values = np.arange(24.0).reshape(4, 6)
    (rest, numbers), _ = pn.data.split((pd.DataFrame(values), np.arange(4)), 0.5)
    assert rest.shape == (2, 6)
    assert (rest == values[numbers]).all()


def test_a_column_may_have_the_name_of_a_tables_attribute():
    frame = pd.DataFrame({"column_names": X[:, 0]})
    np.testing.assert_array_equal(pn.predict(IDENTITY, {}, frame), X)


def test_a_frame_may_mix_numbers_and_booleans_but_not_hold_text():
    frame = pd.DataFrame({"age": [30, 40], "smokes": [True, False], "size": [1.5, 2.0]})
    assert pn.predict(IDENTITY, {}, frame).tolist() == [[30, 1, 1.5], [40, 0, 2]]
    with pytest.raises(TypeError, match="holds 'Oslo', which is no number"):
        pn.predict(IDENTITY, {}, frame.assign(town=["Oslo", "Rome"]))


def test_the_model_the_step_and_the_losses_take_the_same_arrays_as_fit():
    x, y = pd.DataFrame(X, index=[5, 6, 7, 8]), swapped(Y)
    assert jax.tree.map(np.shape, LINE.init(jax.random.key(0), x)[0]) == {"kernel": (1, 1)}
    params = {"kernel": swapped(PARAMS["kernel"])}
    assert pn.losses.squared_error(LINE(params, x), y).tolist() == [1] * 4
    start = pn.init_train_state(LINE, SGD, x, seed=0, params=params)
    step = functools.partial(pn.train_step, LINE, pn.losses.squared_error, SGD, batch=(x, y))
    after, _ = jax.jit(step)(start)
    assert weight(after) == pytest.approx(0.8)


def test_inspection_takes_the_same_arrays_as_fit():
    x = pd.DataFrame(swapped(COUNTING), index=[3, 2, 1, 0])
    assert pn.summary(LINE, x).parameters == 1
    assert pn.first_nan(LINE, PARAMS, x) is None
    found = pn.activations(pn.Sequential([LINE]), {"dense_0": PARAMS}, x, "dense_0")
    assert found["dense_0"].tolist() == COUNTING.tolist()


MASKED = np.ma.masked_equal(np.float32([[1], [2], [3], [-999]]), -999)


@pytest.mark.parametrize(
    "call",
    [
        lambda: fit_line(data=(MASKED, Y), stream=True),
        lambda: fit_line(data=(X, MASKED)),
        lambda: fit_line(data=Rows(MASKED, Y)),
        lambda: fit_line(validation=(MASKED, Y)),
        lambda: pn.evaluate(LINE, PARAMS, (MASKED, Y), metrics=SQUARED),
        lambda: [pn.predict(LINE, PARAMS, x) for x in (X, MASKED)],
        lambda: pn.data.Normalization.fit(MASKED),
        lambda: pn.data.split((MASKED, Y), 0.5),
        lambda: LINE(PARAMS, MASKED),
    ],
)
def test_masked_values_are_refused(call):
    with pytest.raises(ValueError, match="has masked values"):
        call()


LARGE = np.array([[0], [0], [0], [3_000_000_000]])
EMBED, TABLE = pn.Embed(5, 1), {"embedding": np.ones((5, 1), np.float32)}


@pytest.mark.parametrize(
    "call",
    [
        lambda: fit_line(data=(X, LARGE)),
        lambda: fit_line(data=(X, LARGE), stream=True),
        lambda: fit_line(data=Rows(X, LARGE.astype(np.uint64) * 2)),
        lambda: fit_line(data=(LARGE * 1e40, Y)),
        lambda: pn.evaluate(LINE, PARAMS, (X, LARGE), metrics=SQUARED),
        lambda: pn.predict(EMBED, TABLE, np.array([2**32 + 3])),
        lambda: pn.Sequential([pn.Flatten(), EMBED])({"embed_0": TABLE}, np.array([[2**32 + 3]])),
        lambda: pn.losses.squared_error(X, LARGE),
        lambda: pn.losses.cross_entropy(np.zeros((1, 5)), np.array([2**32 + 3])),
    ],
)
def test_a_value_that_32_bits_cannot_hold_is_refused(call):
    with pytest.raises(ValueError, match=r"does not fit JAX's \w+32.*jax_enable_x64"):
        call()


def test_with_64_bits_turned_on_large_values_are_right():
    with jax.enable_x64():
        assert pn.predict(IDENTITY, {}, LARGE).tolist() == LARGE.tolist()


TIMES = 1.7e9 + np.arange(4.0)[:, None]


@pytest.mark.parametrize(
    "times",
    [
        TIMES,
        TIMES * [[0], [1], [1], [1]],
        TIMES * [[np.nan], [1], [1], [9]],
        1.7e9 + np.arange(4.0)[:, None] / 100,
        np.vstack([TIMES + 86400 * day for day in range(3)]),
        np.vstack([1.7e9 + 60 * np.arange(99.0)[:, None], np.full((900, 1), -1)]),
        TIMES.T,
        1.7e9 + np.arange(100_000.0)[:, None],
        1.7e9 + 60 * np.arange(100_000.0).reshape(100, -1),
        1.7e9 + np.random.default_rng(0).permutation(3600)[:, None],
    ],
)
def test_timestamps_are_refused_wherever_they_come_in(times):
    zeros, metrics = np.zeros(len(times), np.float32), {"loss": output_as_loss}
    options = {"model": IDENTITY, "params": None, "loss": output_as_loss}
    plain = np.zeros(times.shape, np.float32), zeros
    for what, call in {
        "data": lambda: fit_line(data=(times, zeros), **options),
        "validation": lambda: fit_line(data=plain, validation=(times, zeros), **options),
        r"data\[1\]": lambda: pn.evaluate(IDENTITY, {}, (zeros, times), metrics=metrics),
        "inputs": lambda: pn.predict(IDENTITY, {}, pd.DataFrame(times)),
    }.items():
        with pytest.raises(ValueError, match=rf"{what}.* within .* of 17.*subtract an offset"):
            call()


def test_integer_timestamps_are_refused_only_where_they_become_floats():
    times = TIMES.astype(int)
    with pytest.raises(ValueError, match=r"inputs has values .* subtract an offset"):
        pn.predict(lambda x: x.astype("float32"), {}, times)
    with pytest.raises(ValueError, match=r"data\[1\] has values .* subtract an offset"):
        fit_line(data=(X, times))
    assert pn.predict(lambda x: (x - 1_700_000_000) / 1, {}, times).tolist() == [[0], [1], [2], [3]]
    assert pn.predict(lambda x: x[:, 1] / 1, {}, np.c_[times, [5] * 4]).tolist() == [5] * 4


def test_a_step_refuses_timestamps_in_its_batch():
    start = pn.init_train_state(LINE, SGD, X, seed=0, params=PARAMS)
    with pytest.raises(ValueError, match=r"batch\[0\] has values .* subtract an offset"):
        pn.train_step(LINE, pn.losses.squared_error, SGD, start, (TIMES, Y))


def test_a_step_takes_float64_inputs_beside_traced_labels():
    model = pn.Dense(2)
    start = pn.init_train_state(model, SGD, X, seed=0)

    def loss(labels):
        batch = np.float64(X), labels
        return pn.train_step(model, pn.losses.cross_entropy, SGD, start, batch)[1]["loss"]

    assert jax.eval_shape(loss, np.zeros(4, np.int32)).shape == ()


def test_two_close_prices_are_no_series_but_two_close_timestamps_are():
    bids = np.random.default_rng(0).uniform(3e6, 9e6, (50, 1)).round(2)
    for prices in (
        np.array([[450_000], [2_999_999.99], [3_000_000]]),
        np.array([[19_999_999], [20_000_000], [24_999_999], [25_000_000]]),
        np.hstack([bids, bids + 0.01]),
    ):
        assert (pn.predict(lambda x: x.astype("float32"), {}, prices) == np.float32(prices)).all()
    for times in (TIMES[:2], TIMES[:2].astype(int)):
        with pytest.raises(ValueError, match="subtract an offset"):
            pn.predict(lambda x: x.astype("float32"), {}, times)


def test_julian_days_are_refused_too():
    with pytest.raises(ValueError, match=r"within .* of 246.*subtract an offset"):
        pn.predict(IDENTITY, {}, 2_460_000.5 + np.arange(500)[:, None] / 24)


def test_ordinary_float64_values_are_not_taken_for_timestamps():
    random = np.random.default_rng(0)
    columns = [
        random.normal(size=300),
        random.lognormal(15, 3, 300),
        random.normal(1e9, 1e6, 300),
        1.7e9 + 3600 * np.arange(300),
        1.7e9 * random.integers(0, 2, 300),
        1.7e9 * (1 + 2e-16 * random.integers(0, 4, 300)),
        np.r_[2e7, 2e7 + 100, np.zeros(298)],
        5e6 + np.arange(300),
        1.7e9 + 128 * random.integers(0, 9, 300),
        np.r_[np.inf, np.ones(299)],
    ]
    table = np.stack(columns, 1)
    for rows in (table, table[:2]):
        assert (pn.predict(IDENTITY, {}, rows, batch_size=300) == np.float32(rows)).all()


def test_a_validation_frame_goes_by_the_names_of_its_columns():
    def scores(data, *validation, **options):
        result = fit_line(data=data, validation=validation, params=params, **options).history[-1]
        return result["loss"], result["validation_loss"]

    frame, params = pd.DataFrame({"a": X[:, 0], "b": Y[:, 0]}), {"kernel": np.float32([[1], [0]])}
    assert scores((frame, Y), frame[["b", "a"]], Y) == pytest.approx((1, 0.64))
    assert scores((frame, Y), pd.DataFrame(frame.to_numpy()), Y) == pytest.approx((1, 0.64))
    with pytest.raises(ValueError, match=r"validation\[0\] has the columns \['a', 'c'\], but data"):
        scores((frame, Y), frame.rename(columns={"b": "c"}), Y)

    def batches(step):
        return frame[["b", "a"]] if step else frame, Y

    found = scores(batches, *batches(1), steps=2, epochs=None)
    assert found == pytest.approx((0.82, 0.64**2))


def test_normalization_refuses_seconds_and_takes_months():
    seconds = np.arange(4.0)[:, None]
    with pytest.raises(
        ValueError, match=r"channel 0 varies by 1\.12 around 17.*subtract an offset"
    ):
        pn.data.Normalization.fit(1.7e9 + seconds)
    months = 1.7e9 + seconds * 2.6e6
    assert np.std(pn.data.Normalization.fit(months)(months)) == pytest.approx(1, rel=1e-4)


class Batched(Rows):
    def __getitems__(self, numbers):
        self.batched = True
        return [Rows.__getitem__(self, number) for number in numbers]


class Doubled(Batched):
    def __getitem__(self, number):
        x, y = super().__getitem__(number)
        return 2 * x, y


class Unbatched(Batched):
    __getitems__ = None


@pytest.mark.parametrize(("kind", "loss"), [(Batched, 1), (Doubled, 4), (Unbatched, 1)])
def test_a_source_gives_what_its_getitem_gives(kind, loss):
    source = kind(X, Y)
    assert fit_line(data=source).history[0]["loss"] == loss
    assert hasattr(source, "batched") == (kind is Batched)


def test_a_list_of_batches_is_refused_and_a_list_of_sequences_is_not():
    items = [(np.ones((16, 1), np.float32), np.zeros(16, np.float32))] * 8
    with pytest.raises(ValueError, match=r"look like batches of 16.*np\.concatenate"):
        fit_line(data=items, batch_size=16)
    assert fit_line(data=items, batch_size=4).history[0]["step"] == 2


@pytest.mark.parametrize(
    "source", [Rows(COUNTING, Y), Rows(COUNTING), [{"image": x, "label": "cat"} for x in COUNTING]]
)
def test_predict_takes_a_source_with_or_without_targets(source):
    assert pn.predict(LINE, PARAMS, source, batch_size=3).tolist() == COUNTING.tolist()


def test_split_keeps_a_sources_names_whole():
    names = ["cat", "elephant", "cat", "elephant"]
    (_, rest), (_, held) = pn.data.split(Rows(COUNTING, names), 0.5, stratify=True)
    assert sorted(rest) == sorted(held) == ["cat", "elephant"]
