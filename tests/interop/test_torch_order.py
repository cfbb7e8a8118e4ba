"""The oracle is PyTorch's computation, channels first, written in float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import purenet as pn
from tests.inspection.models import Stacked
from tests.layers.programs import quickly

X = np.arange(8.0).reshape(1, 2, 2, 2)  # As PyTorch holds it.
W = np.arange(16.0).reshape(2, 8)
V = np.random.default_rng(0).normal(size=(8, 8)) / 4
CONV = pn.Conv(2, (1, 1), use_bias=False, name="conv")
FLAT = [CONV, pn.Flatten()]
TENSORS = {"conv.weight": np.eye(2).reshape(2, 2, 1, 1), "fc.weight": W, "v.weight": V}


def dense(features=2, name="fc"):
    return pn.Dense(features, use_bias=False, name=name)


def channels_first(x):
    return jnp.moveaxis(x, -1, 1)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def close(ours, expected, atol=1e-4):
    np.testing.assert_allclose(np.ravel(ours), np.ravel(expected), 1e-5, atol)


@pytest.fixture
def output(tmp_path):
    """Loads the layers, and runs them on PyTorch's input with its channels moved last."""

    def run(layers, tensors=None, x=X, **options):
        model, x = pn.Sequential(layers), np.moveaxis(x, 1, -1).astype("f")
        tensors = {name: a.copy() for name, a in (TENSORS | (tensors or {})).items()}
        save_file(tensors, path := tmp_path / "net.safetensors")
        params, state = pn.load_torch(path, model, x, ignore="*", **options)
        with jax.default_matmul_precision("highest"):
            return quickly(lambda p, s, x: model(p, x, state=s))(params, state, x)

    return run


@pytest.mark.parametrize(
    "layers",
    [
        [*FLAT, pn.Reshape((1, 8))],
        [CONV, pn.Reshape((1, 1, 8))],
        [*FLAT, pn.Reshape((2, 2, 2)), pn.MaxPool((1, 1)), pn.Flatten()],
        [CONV, channels_first, pn.Flatten()],
        [CONV, pn.Reshape((1, 4, 2)), pn.Flatten()],
        [CONV, lambda x: x * jax.nn.softmax(x).sum(-1, keepdims=True), pn.Flatten()],
        [*FLAT, lambda x: jnp.concatenate([jnp.ones((1, 3)), x], 1)[:, 3:]],
        [*FLAT, lambda x: jnp.stack([x, -x], 1).max(1)],
        [*FLAT, pn.Branch([jax.nn.relu, jnp.zeros_like]), pn.Combine("add")],
        [CONV, lambda x: jnp.pad(x, ((0, 0), (1, 0), (0, 0), (0, 0)))[:, 1:], pn.Flatten()],
        [CONV, lambda x: x.reshape(1, 4, 2).reshape(x.shape), pn.AvgPool((1, 1)), pn.Flatten()],
    ],
)
def test_the_order_of_flattened_maps_is_followed_to_the_weights_that_read_them(layers, output):
    close(output([*layers, dense()]), [140, 364])


def test_an_lstm_and_attention_read_flattened_maps_in_pytorchs_order(output):
    gates = {"rnn.weight_ih_l0": np.eye(8)[[1] * 4], "rnn.weight_hh_l0": np.zeros((4, 1))}
    gates |= {f"rnn.bias_{side}_l0": np.zeros(4) for side in ("ih", "hh")}
    steps = [*FLAT, pn.Reshape((1, 8))]
    close(output([*steps, pn.LSTM(1, name="rnn")], gates), 0.3696)
    attention = pn.Residual(pn.MultiHeadAttention(2, use_bias=False, name="a"), name="r")
    tensors = {"r.a.in_proj_weight": np.tile(V, (3, 1)), "r.a.out_proj.weight": V.T}
    x = X.ravel()  # With one step, attention gives that step's value.
    close(output([*steps, attention, dense()], tensors), W @ (x + V.T @ V @ x))


def test_a_batch_norm_on_three_axes_has_its_channels_first(output):
    tensors = {f"norm.{name}": np.zeros(2) for name in ("bias", "running_mean")}
    tensors |= {"norm.weight": np.ones(2), "norm.running_var": np.full(2, 1 - 1e-5)}
    layers = [pn.BatchNorm(name="norm"), pn.Flatten(), dense()]
    close(output(layers, tensors, X.reshape(1, 2, 4)), [140, 364])


def test_a_resized_signal_has_its_channels_first(output):
    signal, weight = X.reshape(1, 2, 4), np.tile(W, 2)
    y = output([pn.Resize(scale=2), pn.Flatten(), dense()], {"fc.weight": weight}, signal)
    close(y, weight @ signal.repeat(2, -1).ravel())


def test_the_order_that_maps_need_is_followed_back_through_a_gate(output):
    gated = {"fc.weight": np.concatenate([np.eye(8), V])}
    y = output([*FLAT, dense(16), jax.nn.glu, pn.Reshape((2, 2, 2)), pn.MaxPool((1, 1))], gated)
    close(y, (X.ravel() * sigmoid(V @ X.ravel()))[[0, 4, 1, 5, 2, 6, 3, 7]])


def test_the_weights_of_your_own_layer_are_reordered_unless_a_function_gives_them(output):
    class Scale(pn.Layer):
        def forward(self, scope, x):
            return x * scope.param("gain", x.shape[-1:], jax.nn.initializers.ones)

    layers, tensors = [*FLAT, Scale(name="own"), dense()], {"own.gain": V[0], "gamma": V[1]}
    close(output(layers, tensors), W @ (V[0] * X.ravel()))
    close(output(layers, tensors, names={"own/gain": "gamma"}), W @ (V[1] * X.ravel()))
    ours = {"own/gain": lambda tensors: tensors["gamma"].reshape(2, 4).T.ravel()}
    close(output(layers, tensors, names=ours), W @ (V[1] * X.ravel()))


def test_blocks_that_a_scan_stacks_are_converted_and_reordered(output):
    stack = Stacked([dense(8)] * 2, name="s")
    tensors = {"s.block_0.weight": V, "s.block_1.weight": V.T}
    close(output([*FLAT, stack, dense()], tensors), W @ V.T @ V @ X.ravel())


@pytest.mark.parametrize(
    ("layers", "obstacle"),
    [
        ([jax.nn.glu, dense()], "glu_0"),
        ([pn.GroupNorm(2, epsilon=1e-5, use_scale=False, use_bias=False), dense()], "group_norm_0"),
        ([lambda x: x.cumsum(1), dense()], "lambda_0"),
        ([lambda x: x[:, ::-1], dense()], "lambda_0"),
        ([lambda x: x * np.arange(8), dense()], "lambda_0"),
        ([lambda x: jax.lax.while_loop(lambda x: x[0, 1] < 3, jnp.exp, x), dense()], "lambda_0"),
        ([pn.Reshape((8, 1)), pn.GRU(1), pn.Flatten(), dense()], "reshape_0"),
        ([lambda x: jax.lax.cond(x.sum() > 0, jnp.abs, jnp.sin, x), dense()], "lambda_0"),
        ([pn.Reshape((2, 4)), dense()], "reshape_0"),
        ([jnp.tanh], "the model's output"),
    ],
)
def test_what_depends_on_the_order_and_has_no_weights_to_reorder_is_refused(
    layers, obstacle, output
):
    with pytest.raises(ValueError, match=f"flatten_0 joins .*{obstacle} depends on .*moveaxis"):
        output([*FLAT, *layers])


def test_with_the_channels_moved_first_such_layers_give_pytorchs_values(output):
    flat = [CONV, channels_first, pn.Flatten()]
    close(output([*flat, jax.nn.glu, dense()], {"fc.weight": np.eye(2, 4)}), [0, 0.9933])
    norm = pn.GroupNorm(2, epsilon=1e-5, use_scale=False, use_bias=False)
    close(output([*flat, norm, dense()]), [8.9442, 8.9442])


def test_an_input_vector_that_is_shaped_into_maps_is_refused_until_it_is_shaped_as_there(output):
    with pytest.raises(ValueError, match=r"reshape_0 shapes .*the model's input depends"):
        output([pn.Reshape((2, 2, 2)), *FLAT, dense()], x=X.reshape(1, 8))
    maps = [pn.Reshape((2, 2, 2)), lambda x: jnp.moveaxis(x, 1, -1)]
    close(output([*maps, *FLAT, dense()], x=X.reshape(1, 8)), [140, 364])


def test_maps_that_are_flattened_in_one_layout_and_shaped_again_in_the_other_are_refused(output):
    layers = [*FLAT, pn.Reshape((2, 2, 2), name="it"), pn.MaxPool((1, 1))]
    with pytest.raises(ValueError, match=r"flatten_0 joins .* it depends on that order"):
        output(layers, channels={"it": "last"})


def test_a_pool_outside_a_layer_states_no_layout(output):
    layers = [CONV, lambda x: pn.kernels.max_pool(x, (1, 1)), pn.Flatten(), dense()]
    with pytest.raises(ValueError, match=r"flatten_0 joins .* pass channels="):
        output(layers)
    close(output(layers, channels={"flatten_0": "first"}), [140, 364])


@pytest.mark.parametrize(
    ("own", "twin"),
    [
        (lambda x: x.repeat(2, 1)[:, ::2], X),
        (lambda x: x.swapaxes(1, 2), X.swapaxes(2, 3)),
        (lambda x: x[..., ::-1], X[:, ::-1]),
        (lambda x: x.cumsum(1), X.cumsum(2)),
        (lambda x: x.reshape(1, 2, 1, 2, 2), X),
    ],
)
def test_maps_that_pass_through_your_own_code_must_be_stated(own, twin, output):
    layers = [CONV, own, pn.Flatten(), dense()]
    with pytest.raises(ValueError, match=r"""pass channels=\{'flatten_0': "first"\} or"""):
        output(layers)
    close(output(layers, channels={"flatten_0": "first"}), W @ twin.ravel())


def test_a_layer_that_flattens_twice_takes_a_word_for_each(output):
    class Two(pn.Layer):
        def forward(self, scope, x):
            maps = {"fc": x[:, ::-1], "v": x.swapaxes(1, 2)}
            return sum(scope.run(n, dense(), a.reshape(1, 8)) for n, a in maps.items())

    load = functools.partial(output, [CONV, Two(name="it")], {"v.weight": V[:2]}, names={"it": ""})
    with pytest.raises(ValueError, match=r"2 times.*\('first', 'first'\)"):
        load(channels={"it": "first"})
    expected = W @ X[:, :, ::-1].ravel() + V[:2] @ LAST.swapaxes(1, 2).ravel()
    close(load(channels={"it": ("first", "last")}), expected)


def test_heads_that_a_layer_splits_and_joins_again_need_no_statement(output):
    def heads(x):
        return x.reshape(1, 2, 2, 2).swapaxes(1, 2).cumsum(2).swapaxes(1, 2).reshape(1, 2, 4)

    layers = [
        CONV,
        pn.Reshape((4, 2)),
        lambda x: jnp.dstack([x[:, :2]] * 2),
        heads,
        lambda x: x[:, 1],
    ]
    expected = W[:, :4] @ np.tile(LAST[0, 0].sum(0), 2)
    close(output([*layers, dense()], {"fc.weight": W[:, :4]}), expected)


def test_the_rows_of_an_embedding_are_shaped_into_maps_in_pytorchs_order():
    model = pn.Sequential([pn.Embed(2, 8, name="e"), pn.Reshape((2, 2, 2)), pn.MaxPool((1, 1))])
    params, _ = pn.load_torch({"e.weight": W}, model, np.zeros(1, int))
    close(params["e"]["embedding"], W.reshape(2, 2, 4).swapaxes(1, 2))


def test_one_layer_that_reads_two_orders_is_refused(output):
    class Shared(pn.Layer):
        def forward(self, scope, x):
            return [scope.run("fc", dense(), a.reshape(1, 8)) for a in (x, jnp.arange(8.0))]

    with pytest.raises(ValueError, match="depends on that order"):
        output([CONV, Shared()], names={"shared_0/fc": "fc"})


LAST = X.transpose(0, 2, 3, 1)


@pytest.mark.parametrize(
    ("layers", "first", "last"),
    [
        ([CONV, dense(name="same"), pn.Flatten(name="it")], X.reshape(1, 8), LAST.reshape(1, 8)),
        ([CONV, pn.Reshape((4, 2)), pn.Flatten(name="it")], X.reshape(1, 8), LAST.reshape(1, 8)),
        (
            [CONV, pn.Reshape((2, 4), name="it")],
            X[0].swapaxes(0, 1).reshape(2, 4),
            LAST.reshape(2, 4),
        ),
    ],
    ids=["dense on maps", "patches", "rows as steps"],
)
def test_where_pytorch_may_have_either_layout_it_must_be_stated(layers, first, last, output):
    weight = W[:, : first.shape[1]]
    layers, tensors = [*layers, dense()], {"same.weight": np.eye(2), "fc.weight": weight}
    with pytest.raises(ValueError, match=r"""it joins .* pass channels=\{'it': "first"\} or"""):
        output(layers, tensors)
    close(output(layers, tensors, channels={"it": "first"}), first @ weight.T)
    close(output(layers, tensors, channels={"it": "last"}), last @ weight.T)
    close(output(layers, tensors, names={"fc/kernel": lambda _: weight.T}), last @ weight.T)


@pytest.mark.parametrize("shape", [(2, 2, 6), (2, 4, 3), (2, 2, 2, 3)])
@pytest.mark.parametrize("before", [[], FLAT], ids=["alone", "after maps"])
def test_an_output_that_only_its_rank_makes_maps_must_be_stated(before, shape, output):
    weight, x = np.arange(192.0).reshape(24, 8), X if before else X.reshape(1, 8)
    layers, y = [*before, dense(24), pn.Reshape(shape, name="it")], weight @ X.ravel()
    load = functools.partial(output, layers, {"fc.weight": weight}, x)
    with pytest.raises(ValueError, match=r"it shapes .* pass channels="):
        load()
    close(load(channels={"it": "last"}), y)
    close(load(channels={"it": "first"}), y.reshape(shape[-1], -1).T)


@pytest.mark.parametrize("shape", [(1, 3, 2, 4), (1, 4, 2, 3), (1, 6, 2, 2), (1, 3, 2, 2, 2)])
def test_an_input_that_only_its_rank_makes_maps_must_be_stated(shape, output):
    x, weight = np.arange(24.0).reshape(shape), np.tile(W, 3)
    load = functools.partial(output, [pn.Flatten(name="it"), dense()], {"fc.weight": weight}, x)
    with pytest.raises(ValueError, match=r"it joins .* pass channels="):
        load()
    close(load(channels={"it": "last"}), weight @ np.moveaxis(x, 1, -1).ravel())
    close(load(channels={"it": "first"}), weight @ x.ravel())


def test_an_input_with_three_coordinates_is_not_taken_for_an_image(output):
    joints = np.arange(12.0).reshape(1, 2, 2, 3)  # PyTorch holds it so too.
    layers, tensors = [pn.Flatten(), dense(1)], {"fc.weight": joints.reshape(1, 12)}
    load = functools.partial(output, layers, tensors, np.moveaxis(joints, -1, 1))
    with pytest.raises(ValueError, match=r"flatten_0 joins .* pass channels="):
        load()
    close(load(channels={"flatten_0": "last"}), 506)


def test_an_output_with_the_shape_of_the_models_maps_must_be_stated(output):
    layers, y = [*FLAT, dense(8, "v"), pn.Reshape((2, 2, 2), name="it")], V @ X.ravel()
    with pytest.raises(ValueError, match=r"it shapes .* pass channels="):
        output(layers)
    close(output(layers, channels={"it": "first"}), y.reshape(2, 4).T)


def test_an_autoencoder_of_one_channel_needs_no_statement(output):
    layers = [pn.Flatten(), dense(8, "v"), pn.Reshape((2, 4, 1))]
    close(output(layers, x=X.reshape(1, 1, 2, 4)), V @ X.ravel())


def test_a_decoder_needs_no_statement_with_one_channel_or_a_convolution(output):
    load, y = functools.partial(output, x=X.reshape(1, 8)), V @ X.ravel()
    close(load([dense(8, "v"), pn.Reshape((2, 4, 1))]), y)
    up = pn.ConvTranspose(2, (1, 1), use_bias=False, name="conv")
    close(
        load([dense(8, "v"), pn.Reshape((2, 2, 2)), pn.Residual(up, name="r")], names={"r": ""}),
        2 * y.reshape(2, 4).T,
    )


def test_a_statement_overrides_the_layers(output):
    close(output([*FLAT, dense()], channels={"flatten_0": "last"}), [126, 350])
    layers, signals = [pn.Flatten(), dense()], X.reshape(1, 2, 4)
    close(output(layers, x=signals), [126, 350])
    close(output(layers, x=signals, channels={"flatten_0": "first"}), [140, 364])


@pytest.mark.parametrize(
    ("channels", "message"),
    [
        ({"flatten": "last"}, "no layer's path .nearest: flatten_0"),
        ({"flatten_0": True}, 'must be "first" or "last"'),
        ({"conv": "first"}, "reshapes maps 0 times"),
        ({"lambda_0": "last"}, "reshapes maps 2 times"),
    ],
)
def test_a_statement_that_names_no_single_reshape_is_refused(channels, message, output):
    layers = [CONV, lambda x: x.reshape(1, 8).reshape(x.shape), pn.MaxPool((1, 1)), pn.Flatten()]
    with pytest.raises(ValueError, match=message):
        output([*layers, dense()], channels=channels)


def test_a_weight_over_maps_whose_shape_fits_both_layouts_must_be_given_by_a_function(output):
    layers, tensors = [CONV, pn.Bias(3, name="b"), pn.Flatten(), dense()], {"b.bias": X[0]}
    with pytest.raises(ValueError, match=r"b/bias lies on maps.*as a function"):
        output(layers, tensors)
    names = {"b/bias": lambda tensors: np.moveaxis(tensors["b.bias"], 0, -1)}
    close(output(layers, tensors, names=names), [280, 728])
