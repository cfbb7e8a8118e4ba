"""What the catalogue does not show of embeddings, norms, biases, global pools and conversions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purenet as pn
from tests.layers.catalogue import IMAGES, LENGTHS, REAL, STEPS, normal
from tests.layers.programs import KEY, quickly

TABLE = {"embedding": np.arange(300, dtype=np.float32)[:, None]}


@pytest.mark.parametrize("index", [-1, 300, 2**32 + 1])
def test_an_index_out_of_range_raises(index):
    with pytest.raises(ValueError, match=f"from 0 to 299, got {index}"):
        pn.Embed(300, 1)(TABLE, np.array([0, index]))


def test_under_jit_an_index_out_of_range_gives_nan_and_narrow_ones_do_not_wrap():
    embed = quickly(pn.Embed(300, 1))
    np.testing.assert_array_equal(embed(TABLE, np.int32([-1, 299, 300])).T, [[np.nan, 299, np.nan]])
    np.testing.assert_array_equal(embed(TABLE, np.uint8([255])), [[255]])


def test_embed_keeps_a_batch_split_on_an_explicit_mesh_axis():
    mesh = jax.make_mesh((jax.device_count(),), ("batch",), (jax.sharding.AxisType.Explicit,))
    indices = np.arange(2 * jax.device_count()).reshape(-1, 2)
    with jax.set_mesh(mesh):
        split, embed = jax.device_put(indices, jax.P("batch")), pn.Embed(300, 1)
        y = quickly(embed)(TABLE, split)
        gradient = quickly(jax.grad(lambda table, x: embed(table, x).sum()))(TABLE, split)
    np.testing.assert_array_equal(np.flatnonzero(gradient["embedding"]), indices.ravel())
    assert y.sharding.spec[0] == "batch"
    np.testing.assert_array_equal(y, indices[..., None])


@pytest.mark.parametrize(
    ("layer", "params", "x"),
    [
        (pn.Embed(300, 1, dtype=jnp.bfloat16), TABLE, np.zeros(1001, np.int32)),
        (pn.Bias(), {"bias": np.float32([0])}, np.zeros((1001, 1), jnp.bfloat16)),
    ],
)
def test_the_gradients_of_many_bfloat16_uses_are_summed_in_float32(layer, params, x):
    (gradient,) = quickly(jax.grad(lambda params: layer(params, x).sum()))(params).values()
    assert np.sum(gradient) == 1001


@pytest.mark.parametrize("kind", [pn.LayerNorm, lambda **options: pn.GroupNorm(1, **options)])
def test_norms_keep_their_precision_far_from_zero(kind):
    layer = kind(epsilon=1e-5, use_scale=False, use_bias=False)
    y = quickly(layer)({}, np.float32([[10000, 10001, 10002]]))
    np.testing.assert_allclose(y, [[-1.2247357, 0, 1.2247357]], atol=1e-6)


def test_a_bias_can_differ_at_every_position():
    bias = normal(6, 5, 4, seed=1)
    np.testing.assert_array_equal(quickly(pn.Bias(axes=3))({"bias": bias}, IMAGES), IMAGES + bias)


def test_a_global_pool_leaves_padding_out():
    x, lengths = np.where(REAL[..., None], STEPS, np.nan), np.int32([5, 2, 0])
    expected = [STEPS[0].mean(0), STEPS[1, :2].mean(0), np.zeros(4)]
    np.testing.assert_allclose(quickly(pn.GlobalAvgPool())({}, (x, lengths)), expected, atol=1e-6)


def test_reshape_keeps_the_batch_even_when_it_is_empty():
    np.testing.assert_array_equal(pn.Reshape([2, -1])({}, IMAGES), IMAGES.reshape(3, 2, 60))
    assert pn.Reshape((-1, 4))({}, IMAGES[:0]).shape == (0, 30, 4)


def test_cast_leaves_lengths_and_masks_and_is_equal_however_its_type_is_spelled():
    cast = jax.eval_shape(pn.Cast("bfloat16"), {}, (STEPS, LENGTHS, REAL))
    assert [part.dtype for part in cast] == [jnp.bfloat16, jnp.int32, bool]
    assert len({pn.Cast("bfloat16"), pn.Cast(jnp.bfloat16), pn.Cast(cast[0].dtype)}) == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: pn.Embed(3, 2).init(KEY, STEPS), "indices must be integers, got float32"),
        (lambda: pn.Embed(3, 2, dtype="int8"), "must be a float type"),
        (lambda: pn.Cast("bf16"), "such as 'bfloat16'"),
        (lambda: pn.Bias(axes=-1), "the number of last axes"),
        (lambda: pn.Bias(axes=3).init(KEY, STEPS), "expects a batch axis"),
        (lambda: pn.Reshape(4), "takes a tuple"),
        (lambda: pn.Reshape((-1, -1)), "only one size"),
        (lambda: pn.Reshape((3, 20)).init(KEY, STEPS), "20 values an example.*leave the batch out"),
        (lambda: pn.Reshape((3, -1)).init(KEY, STEPS), r"do not fill \(3, -1\)"),
        (lambda: pn.GlobalAvgPool().init(KEY, STEPS[0]), r"got \(5, 4\)"),
        (lambda: pn.GroupNorm().init(KEY, IMAGES), r"multiple of num_groups \(32\)"),
        (lambda: pn.GroupNorm(group_size=3).init(KEY, IMAGES), r"multiple of group_size \(3\)"),
        (lambda: pn.GroupNorm(2, group_size=2), "not both"),
        (lambda: pn.RMSNorm(epsilon=-1), "RMSNorm's epsilon"),
        (lambda: pn.ConvTranspose(2, 3), "ConvTranspose's kernel_size must be a tuple"),
        (lambda: pn.LSTM(2, reverse=True, bidirectional=True), "leave reverse out"),
    ],
)
def test_mistakes_are_refused_with_their_cause(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
