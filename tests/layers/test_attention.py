import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import purenet as pn
from tests.layers.catalogue import CONTEXT, LENGTHS, REAL, STEPS, normal
from tests.layers.programs import KEY, params_for, quickly

ATTENTION = pn.MultiHeadAttention(2)


@pytest.mark.parametrize("dtype", [np.float16, pytest.param(np.float32, marks=pytest.mark.slow)])
def test_padding_is_never_read_and_a_query_with_no_key_attends_to_nothing(dtype):
    lengths = {"lengths": LENGTHS, "context_lengths": np.int32([0, 1, 2])}
    params = params_for(ATTENTION, {"x": STEPS, "context": CONTEXT})

    @quickly
    def run(arrays):
        y, backward = jax.vjp(lambda p, arrays: ATTENTION(p, arrays | lengths), params, arrays)
        return y, backward(y)

    def padded_with(value):
        real = np.arange(2) < lengths["context_lengths"][:, None]
        x = np.where(REAL[..., None], STEPS, value)
        return run({"x": dtype(x), "context": dtype(np.where(real[..., None], CONTEXT, value))})

    dirty = padded_with(np.nan)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(dirty))
    jax.tree.map(np.testing.assert_array_equal, dirty, padded_with(0))
    y = np.asarray(dirty[0])
    assert (y[0] == params["out"]["bias"]).all()
    assert not y[~REAL].any()


@pytest.mark.parametrize("broadcast", [True, False])
def test_dropout_drops_attention_weights_in_training_only(broadcast):
    layer = pn.MultiHeadAttention(1, dropout_rate=0.25, broadcast_dropout=broadcast, use_bias=False)
    eye = np.eye(32, dtype=np.float32)
    # Even attention over one-hot values, so that the output is the matrix of weights.
    kernels = {"query": 0 * eye[:, None], "key": eye[:, None], "value": eye[:, None]}
    params = {name: {"kernel": kernel} for name, kernel in (kernels | {"out": eye[None]}).items()}
    run = quickly(lambda x: (layer.apply(params, {}, x, train=True, key=KEY)[0], layer(params, x)))
    dropped, whole = map(np.asarray, run(np.stack([eye, eye])))
    np.testing.assert_allclose(whole, 1 / 32, rtol=1e-3)
    np.testing.assert_allclose(dropped[dropped > 0], 1 / 32 / 0.75, rtol=1e-3)
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.04)
    assert np.array_equal(*dropped) == broadcast


def in_float64(layer, params, x, context, positions, context_positions, bias, rates):
    """Head by head, with each pair of features as a complex number."""

    def project(name, x):
        return np.einsum("bsi,ihd->hbsd", np.float64(x), params[name]["kernel"])

    def turned(x, positions):
        x, count = x.copy(), len(rates)
        first = np.arange(count) * (1 if layer.rotary_pairing == "halves" else 2)
        second = first + (count if layer.rotary_pairing == "halves" else 1)
        pairs = (x[..., first] + 1j * x[..., second]) * np.exp(1j * positions[..., None] * rates)
        x[..., first], x[..., second] = pairs.real, pairs.imag
        return x

    keys, values = turned(project("key", context), context_positions), project("value", context)
    y = 0
    for head, query in enumerate(turned(project("query", x), positions)):
        shared = head * len(keys) // layer.num_heads
        logits = query @ keys[shared].mT * (layer.scale or query.shape[-1] ** -0.5)
        weights = np.exp(logits + bias[:, head])
        weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
        y += weights @ values[shared] @ params["out"]["kernel"][head]
    return y


@pytest.mark.parametrize(
    ("options", "rates", "implementation"),
    [
        ({"rotary": 1000, "num_kv_heads": 2}, [1, 0.1, 0.01], "auto"),
        ({"rotary": [0.5, 0.2], "rotary_pairing": "adjacent", "scale": 0.3}, [0.5, 0.2], "xla"),
        # So low a rate drops nothing, but passes its factors to the op.
        (
            {"rotary": np.ones(2), "num_kv_heads": 2, "scale": 0.3, "dropout_rate": 1e-9},
            [1, 1],
            "auto",
        ),
    ],
)
def test_rotary_positions_grouped_queries_and_a_bias_give_the_formulas_values(
    options, rates, implementation
):
    layer = pn.MultiHeadAttention(4, qkv_features=24, use_bias=False, **options)
    bias = normal(3, 4, 5, 2)
    bias[0, 1, 2], bias[1, 0, 3, 1] = -np.inf, -np.inf
    positions = {"positions": np.arange(15).reshape(3, 5), "context_positions": np.array([7, 2.5])}
    inputs = {"x": STEPS, "context": CONTEXT, "bias": bias, **positions}
    params = params_for(layer, inputs)
    with pn.kernels.implementation(implementation):
        y = quickly(lambda x: layer.apply(params, {}, x, train=True, key=KEY)[0])(inputs)
    expected = in_float64(layer, params, **inputs, rates=np.array(rates))
    np.testing.assert_allclose(y, expected, atol=2e-5 * abs(expected).max())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_kv_heads": 3}, r"num_heads \(4\) must be a multiple of num_kv_heads \(3\)"),
        ({"rotary": True}, "a base, such as 10_000"),
        ({"rotary": 0}, "a base above 0"),
        ({"rotary_pairing": "interleaved"}, "'halves' or 'adjacent'"),
        ({"scale": "1"}, "scale must be a number"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pn.MultiHeadAttention(4, **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")  # It is from another release and machine.
def test_a_run_of_the_first_release_resumes_with_the_masks_that_it_drew(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "attention-run-v1", tmp_path / "run")
    layer = pn.MultiHeadAttention(2, causal=True, dropout_rate=0.1)
    model = pn.Sequential([layer, pn.GlobalAvgPool(), pn.Dense(3)])
    data = np.float32(np.random.default_rng(0).normal(size=(8, 5, 12))), np.arange(8) % 3
    options = {"batch_size": 8, "epochs": 2, "run_dir": folder, "resume": True}
    result = pn.fit(model, pn.losses.cross_entropy, optax.sgd(0.1), data, **options)
    assert result.history[1]["loss"] == pytest.approx(0.8397223, rel=1e-5)  # That release's.


def test_initializers_see_the_true_fan_in_and_fan_out():
    shapes = []

    def record(key, shape, dtype):
        shapes.append(shape)
        return jnp.zeros(shape, dtype)

    layer = pn.MultiHeadAttention(2, qkv_features=6, out_features=3, kernel_init=record)
    jax.eval_shape(layer.init, KEY, {"x": STEPS, "context": CONTEXT})
    assert shapes == [(4, 6), (7, 6), (7, 6), (6, 3)]


@pytest.mark.parametrize(
    ("layer", "x", "message"),
    [
        (pn.MultiHeadAttention(3), STEPS, "4 features cannot be shared between 3 heads"),
        (ATTENTION, (STEPS, CONTEXT), "a dict with 'x'.*'context'"),
        (ATTENTION, {"x": STEPS, "context": CONTEXT[:1]}, "a context an example"),
        (ATTENTION, {"x": STEPS, "context_lengths": LENGTHS}, "needs a context"),
        (ATTENTION, {"x": STEPS, "mask": np.ones((3, 5, 5))}, "must be boolean"),
        (ATTENTION, {"x": STEPS, "mask": REAL}, r"mask\[:, None\] for \(batch, keys\)"),
        (ATTENTION, {"x": STEPS, "mask": np.ones((2, 5, 5), bool)}, r"got \(2, 5, 5\)"),
        (pn.MultiHeadAttention(2, causal=True), {"x": STEPS, "context": CONTEXT}, "5 queries and"),
        (ATTENTION, {"x": STEPS, "bias": np.ones((3, 5, 5), bool)}, "pass booleans as 'mask'"),
        (ATTENTION, {"x": STEPS, "bias": np.ones((5, 5))}, r"write bias\[None\]"),
        (ATTENTION, {"x": STEPS, "positions": np.arange(5)}, "no effect without rotary"),
        (pn.MultiHeadAttention(2, rotary=10), {"x": STEPS, "positions": LENGTHS}, r"or \(5,\)"),
        (pn.MultiHeadAttention(4, rotary=10), STEPS, "a head has 1"),
        (pn.MultiHeadAttention(2, rotary=[1, 2]), STEPS, "2 frequencies need heads of 4, got 2"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(layer, x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        layer.init(KEY, x)
