"""`(x, lengths)` through layers and containers, against each sequence alone."""

import jax
import numpy as np
import pytest

import purenet as pn
from purenet.core import leaves_by_path
from tests.layers.programs import KEY, params_for, quickly

ROWS = [np.random.default_rng(n).normal(size=(n, 4)).astype("f") for n in (5, 2)]
PADDED = pn.data.pad(ROWS, np.nan)
ATTENTION = pn.Residual(pn.Sequential([pn.LayerNorm(), pn.MultiHeadAttention(2)]))
GATED = pn.Sequential([pn.RMSNorm(), pn.Branch([jax.nn.gelu, pn.Dense(4)]), pn.Combine("mul")])
SPLIT = [
    pn.Branch([jax.nn.gelu] * 2),
    pn.Parallel([pn.GroupNorm(1), jax.nn.relu]),
    pn.Combine("add"),
]
slow = pytest.mark.slow


@pytest.mark.parametrize(
    "layers",
    [
        [pn.Dense(4), jax.nn.gelu, pn.GroupNorm(2), jax.nn.relu, pn.Dropout(0.5), *SPLIT],
        pytest.param([pn.GRU(3, return_carry=True), lambda both: both[1]], marks=slow),
        pytest.param([pn.Remat(ATTENTION), pn.Residual(GATED), ATTENTION], marks=slow),
        pytest.param([pn.Repeat(pn.Sequential([pn.Residual(GATED), ATTENTION]), 2)], marks=slow),
        pytest.param([pn.GRU(3), pn.Dense(4), pn.Repeat(ATTENTION, 2)], marks=slow),
    ],
)
def test_padding_reaches_no_output_and_no_gradient(layers):
    model = pn.Sequential([*layers, pn.GlobalAvgPool(), pn.Dense(1)])
    last = quickly(jax.value_and_grad(lambda params, x: model(params, x)[-1, 0]))
    params = params_for(model, PADDED)
    found, expected = last(params, PADDED), last(params, ROWS[1][None])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)


def test_lengths_in_a_dict_reach_the_later_layers_too():
    model = pn.Sequential([pn.MultiHeadAttention(1), pn.GlobalAvgPool()])
    params, x = params_for(model, PADDED), {"x": PADDED[0], "lengths": PADDED[1]}
    found, alone = quickly(lambda: (model(params, x), model(params, ROWS[1][None])))()
    np.testing.assert_allclose(found[1], alone[0], atol=1e-5)


def test_batch_norm_takes_the_statistics_of_the_real_steps():
    norm, real = pn.BatchNorm(momentum=0), np.concatenate(ROWS)
    (y, _), state = quickly(lambda x: norm.apply(*norm.init(KEY, x), x, train=True))(PADDED)
    np.testing.assert_allclose(state["var"], real.var(0), rtol=1e-5)
    np.testing.assert_allclose(y[0], (ROWS[0] - real.mean(0)) / real.std(0), atol=1e-3)


@pytest.mark.parametrize("lengths", [[0, 0], [0, 1]])
def test_batch_norm_updates_nothing_from_one_real_step_or_none(lengths):
    state = {"mean": np.full(4, 3, "f"), "var": np.full(4, 2, "f")}
    params, x = {"scale": state["var"], "bias": state["var"]}, (PADDED[0], np.int32(lengths))
    after = quickly(lambda x: pn.BatchNorm().apply(params, state, x, train=True)[1])(x)
    jax.tree.map(np.testing.assert_array_equal, after, state)


def test_lengths_come_out_only_where_no_layer_has_read_them():
    def outputs(*layers, x=PADDED):
        model = pn.Sequential(layers)
        return jax.tree.map(np.shape, jax.eval_shape(model, params_for(model, x), x))

    assert outputs(pn.Embed(3, 4), pn.Dense(7), x=pn.data.pad([[1], [2, 1]])) == ((2, 2, 7), (2,))
    assert outputs(ATTENTION, pn.Conv(4, (3,)), pn.Dense(7)) == (2, 5, 7)
    with pytest.raises(TypeError, match=r"\(x, lengths\)\. This layer cannot leave padding out"):
        outputs(pn.Dense(4), pn.Conv(4, (3,)))


def test_a_pair_of_other_inputs_is_not_taken_for_lengths():
    join = pn.Sequential([pn.Parallel([pn.Dense(4), lambda y: y * 0.0]), lambda pair: pair[0]])
    model, x = pn.Sequential([join, pn.GlobalAvgPool()]), np.nan_to_num(PADDED[0])
    params = params_for(model, PADDED)
    np.testing.assert_array_equal(*(quickly(model)(params, (x, np.int32([1, n]))) for n in (1, 5)))


def test_pad_fills_rows_and_cuts_none():
    array, lengths = pn.data.pad([np.uint8([1, 2]), []], -100, 3)
    assert (array.tolist(), lengths.tolist()) == ([[1, 2, -100], [-100] * 3], [2, 0])
    with pytest.raises(ValueError, match="row 1 has 3 steps, but length is 2"):
        pn.data.pad([[1], [1, 2, 3]], length=2)


def test_only_kernels_and_embeddings_decay():
    model = pn.Sequential([pn.Embed(3, 4), pn.Repeat(ATTENTION, 2), pn.LSTM(2)])
    mask = leaves_by_path(pn.decay_mask(params_for(model, np.zeros((1, 2), int))))
    assert {(path.rpartition("/")[2], decays) for path, decays in mask.items()} == {
        *((name, True) for name in ("embedding", "kernel", "recurrent_kernel")),
        *((name, False) for name in ("bias", "scale")),
    }
