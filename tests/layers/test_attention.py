import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purenet as pn
from tests.layers.catalogue import CONTEXT, LENGTHS, REAL, STEPS
from tests.layers.programs import KEY, params_for, quickly

ATTENTION = pn.MultiHeadAttention(2)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])  # JAX's function, and our formula.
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
    ],
)
def test_inputs_that_do_not_fit_are_refused(layer, x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        layer.init(KEY, x)
