import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import purenet as pn
from tests.layers.catalogue import LENGTHS, REAL, STEPS, normal
from tests.layers.programs import KEY, params_for, quickly


def test_one_unit_gives_known_values_and_nan_in_the_padding_changes_no_value_or_gradient():
    layer, half = pn.LSTM(1, return_carry=True), np.full((1, 4), 0.5, np.float32)
    params = {"kernel": half, "recurrent_kernel": half, "bias": np.zeros(4, np.float32)}

    @quickly
    def run(x):
        outputs, backward = jax.vjp(lambda p, x: layer(p, (x[None, :, None], [2])), params, x)
        return outputs, backward(outputs)

    clean, dirty = run(np.float32([1, 2, 0, 0])), run(np.float32([1, 2, np.nan, np.inf]))
    ((c, h), outputs), _ = dirty
    assert (h.item(), c.item()) == pytest.approx((0.5008594, 0.8102710), rel=1e-6)
    assert outputs.ravel().tolist()[1:] == [h.item(), 0, 0]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(dirty))
    jax.tree.map(np.testing.assert_array_equal, dirty, clean)


def test_a_carry_continues_a_sequence_and_an_empty_one_hands_it_on():
    layer = pn.GRU(3, return_carry=True)
    params = params_for(layer, STEPS)

    @quickly
    def run(x):
        carry, first = layer(params, (x[:, :3], np.minimum(LENGTHS, 3)))
        rest = {"x": x[:, 3:], "lengths": np.maximum(LENGTHS - 3, 0), "carry": carry}
        carry, second = layer(params, rest)
        return (carry, jnp.concatenate([first, second], 1)), layer(params, (x, LENGTHS))

    for got, expected in zip(*run(np.where(REAL[..., None], STEPS, np.nan)), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-6, equal_nan=False)


def test_a_length_that_is_impossible_raises_or_under_jit_gives_nan():
    layer, lengths = pn.GRU(3), np.int32([6, 5, -1])
    params = params_for(layer, STEPS)
    with pytest.raises(ValueError, match="from 0 to the 5 steps given, got 6"):
        layer(params, (STEPS, lengths))
    outputs = np.asarray(quickly(layer)(params, (STEPS, lengths)))
    assert np.isnan(outputs[[0, 2]]).all()
    assert np.isfinite(outputs[1]).all()


def test_forward_mode_and_second_derivatives_equal_those_of_a_plain_loop():
    layer, x = pn.LSTM(4), STEPS[:, :2]
    params = params_for(layer, x)
    direction = jax.tree.map(np.cos, params)

    def plain(params, x):
        c = h = jnp.zeros((3, 4))
        for step in x.swapaxes(0, 1):
            sums = step @ params["kernel"] + h @ params["recurrent_kernel"] + params["bias"]
            i, f, _, o = jnp.split(jax.nn.sigmoid(sums), 4, -1)
            c = f * c + i * jnp.tanh(sums[:, 8:12])
            h = o * jnp.tanh(c)
        return h

    def derivatives(function):
        both = jax.value_and_grad(lambda params: jnp.sin(function(params, x)).sum())
        with jax.default_matmul_precision("highest"):
            return quickly(lambda params: jax.jvp(both, (params,), (direction,))[1])(params)

    ours = derivatives(lambda params, x: layer(params, x)[:, -1])
    for got, expected in zip(*map(jax.tree.leaves, (ours, derivatives(plain))), strict=True):
        assert np.linalg.norm(got - expected) <= 1e-5 * np.linalg.norm(expected)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs several devices")
def test_a_batch_that_is_split_between_devices_is_never_gathered():
    layer, x = pn.LSTM(4), normal(2 * jax.device_count(), 4, 3)
    split = NamedSharding(jax.sharding.Mesh(jax.devices(), "batch"), PartitionSpec("batch"))
    gradient = quickly(jax.grad(lambda params, x: layer(params, x).sum()))
    program = gradient.lower(params_for(layer, x), jax.device_put(x, split)).compile().as_text()
    assert "all-reduce" in program
    assert not any(op in program for op in ("all-gather", "all-to-all", "collective-permute"))


@pytest.mark.parametrize(
    ("layer", "x", "message"),
    [
        (pn.LSTM(3), STEPS[0], r"\(batch, time, inputs\).*got \(5, 4\)"),
        (pn.LSTM(3), STEPS[:, :0], "a step or more"),
        (pn.LSTM(3), (STEPS, STEPS), r"a pair \(x, lengths\).*'carry'"),
        (pn.LSTM(3), {"x": STEPS, "length": LENGTHS}, "got the keys.*'length'"),
        (pn.LSTM(3), (STEPS, LENGTHS[:2]), r"lengths must have shape \(3,\), got \(2,\)"),
        (pn.LSTM(3), (STEPS, LENGTHS / 2), "lengths must be integers"),
        (pn.LSTM(3), {"x": STEPS, "carry": normal(3, 3)}, r"c and h of shape \(3, 3\)"),
        (pn.GRU(3), {"x": STEPS, "carry": normal(1, 3)}, r"h of shape \(3, 3\), got \(1, 3\)"),
        (pn.GRU(3, bidirectional=True), {"x": STEPS, "carry": normal(3, 3)}, "is a pair"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(layer, x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        layer.init(KEY, x)


def test_the_recurrent_kernels_are_orthogonal_without_lapack_whose_bits_follow_the_processor():
    def init(key):
        return pn.GRU(70).init(key, np.zeros((1, 2, 3), "float32"))[0]["recurrent_kernel"]

    assert "lapack" not in jax.jit(init).lower(jax.random.key(0)).as_text()
    for gate in np.split(np.asarray(init(jax.random.key(0)), "float64"), 3, -1):
        np.testing.assert_allclose(gate.T @ gate, np.eye(70), atol=1e-6)
