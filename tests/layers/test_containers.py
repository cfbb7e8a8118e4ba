import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purenet as pn
from tests.layers.programs import params_for, quickly

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).normal(size=(2, 7, 6, 2)).astype(np.float32)
CONV = pn.Conv(4, (3, 3), bias_init=jax.nn.initializers.normal(1.0))
ODD_CONV = pn.Conv(4, (2, 3), strides=(2, 1), padding=2, dilation=(1, 2), groups=2, use_bias=False)
POOL, ODD_POOL = pn.MaxPool((2, 2)), pn.MaxPool((3, 2), strides=(1, 2), padding="SAME")


class NegatedConv(pn.Conv):
    def forward(self, scope, x):
        return -super().forward(scope, x)


@pytest.fixture
def fused_windows(monkeypatch):
    """The pool window of each call to the fused op."""
    windows, real = [], pn.kernels.conv_relu_pool

    def spy(x, kernel, bias, window, **options):
        windows.append(window)
        return real(x, kernel, bias, window, **options)

    monkeypatch.setattr(pn.kernels, "conv_relu_pool", spy)
    return windows


@pytest.mark.parametrize(
    ("layers", "windows"),
    [
        ([CONV, jax.nn.relu, POOL], [(2, 2)]),
        ([ODD_CONV, ODD_POOL, jax.nn.relu], [(3, 2)]),
        pytest.param(
            [ODD_CONV, jax.nn.relu, CONV, jax.nn.relu, pn.AvgPool((2, 2))],
            [None, None],
            marks=pytest.mark.slow,
        ),
        ([CONV, jnp.tanh, POOL], []),
        ([NegatedConv(4, (3, 3)), jax.nn.relu, POOL], []),
    ],
)
def test_fusion_changes_neither_outputs_nor_gradients(layers, windows, fused_windows):
    model = pn.Sequential(layers)
    params = params_for(model, IMAGES)

    def one_by_one(params, x):
        for name, layer in model.children.items():
            x = layer(params.get(name, {}), x)
        return x

    def results(function):
        score = jax.value_and_grad(lambda *a: jnp.square(function(*a)).mean(), argnums=(0, 1))
        with jax.default_matmul_precision("highest"):
            return jax.tree.leaves(quickly(score)(params, IMAGES))

    for got, expected in zip(results(model), results(one_by_one), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5, rtol=1e-5)
    assert fused_windows == windows


@pytest.mark.parametrize(
    "layers",
    [[CONV, jax.nn.relu], pytest.param([CONV, ODD_POOL, jax.nn.relu], marks=pytest.mark.slow)],
)
def test_a_dropout_joins_the_fused_op_and_keeps_its_masks(layers):
    def model_of(layers):
        return pn.Sequential([pn.Sequential([*layers, pn.Dropout(0.3), pn.Dropout(0.5)])])

    model = model_of(layers)
    params = params_for(model, IMAGES)

    def results(model):
        def outputs(params, x):
            return model.apply(params, {}, x, train=True, key=KEY)[0]

        def both(*arguments):
            y, pull_back = jax.vjp(outputs, *arguments)
            return y, pull_back(y)

        with jax.default_matmul_precision("highest"):
            scales = str(jax.make_jaxpr(outputs)(params, IMAGES)).count("1.42")
            return scales, jax.tree.leaves(quickly(both)(params, IMAGES))

    (unfused, got), (apart, expected) = results(model), results(model_of([*layers, jnp.positive]))
    assert (unfused, apart) == (0, 1)
    np.testing.assert_array_equal(got[0] == 0, expected[0] == 0)
    for result, wanted in zip(got, expected, strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-4, rtol=1e-5)
    with pytest.raises(ValueError, match="sequential_0/dropout_0: this layer needs randomness"):
        model.apply(params, {}, IMAGES, train=True)


def test_a_window_that_is_too_large_is_blamed_on_the_pool():
    model = pn.Sequential([CONV, jax.nn.relu, pn.MaxPool((3, 3))])
    small = IMAGES[:, :2, :2]
    with pytest.raises(ValueError, match=r"^max_pool_0: .*3.*"):
        model.init(KEY, small)
    with pytest.raises(ValueError, match=r"^conv_0: .*fused with max_pool_0"):
        model(params_for(model, IMAGES), small)


def test_children_are_counted_by_kind_among_the_unnamed():
    model = pn.Sequential([pn.Dense(1), pn.Dense(1, name="a"), jax.nn.relu, pn.Dense(1)])
    assert list(model.children) == ["dense_0", "a", "relu_0", "dense_1"]


@pytest.mark.parametrize("first", [pn.Dense(1, name="dense_0"), pn.Flatten(name="dense_0")])
def test_a_name_used_twice_is_refused(first):
    with pytest.raises(ValueError, match="both named 'dense_0'"):
        pn.Sequential([first, pn.Dense(1)])


def test_adding_a_dropout_or_a_named_layer_leaves_the_other_weights():
    before, _ = pn.Sequential([pn.Dense(2), pn.Dense(2)]).init(KEY, IMAGES)
    layers = [pn.Dense(2, name="new"), pn.Dense(2), pn.Dropout(0.5), pn.Dense(2)]
    after, _ = pn.Sequential(layers).init(KEY, IMAGES)
    assert set(after) == {"new", "dense_0", "dense_1"}
    for name in before:
        np.testing.assert_array_equal(before[name]["kernel"], after[name]["kernel"])
    assert not np.array_equal(after["dense_0"]["kernel"], after["dense_1"]["kernel"])


def test_branch_copies_an_input_and_parallel_keeps_inputs_apart():
    split = pn.Branch(function for function in (jnp.negative, jnp.square))
    assert split({}, 3.0) == (-3, 9)
    assert pn.Sequential([split, pn.Parallel([jnp.abs, jnp.negative])])({}, 3.0) == (3, -9)


def test_parallel_and_combine_refuse_to_take_an_arrays_rows_for_inputs():
    for layer in (pn.Parallel([jnp.abs, jnp.abs]), pn.Combine("add")):
        with pytest.raises(TypeError, match="expected a tuple of inputs, got one array"):
            layer({}, IMAGES)
    with pytest.raises(ValueError, match="expected 2 inputs, one a layer, got 1"):
        pn.Parallel([jnp.abs, jnp.abs])({}, (IMAGES,))


def test_residual_adds_the_input_or_its_shortcut():
    assert pn.Residual(jnp.square)({}, 3.0) == 12
    assert pn.Residual(jnp.square, shortcut=jnp.negative)({}, 3.0) == 6


def test_residual_never_broadcasts():
    with pytest.raises(ValueError, match=r"\(2, 7, 6, 1\).*\(2, 7, 6, 2\); pass shortcut="):
        pn.Residual(pn.Dense(1)).init(KEY, IMAGES)


@pytest.mark.parametrize(
    ("op", "inputs", "value", "gradient"),
    [
        ("mul", [2, 3, 5, 7], 210, [105, 70, 42, 30]),
        ("mul", [3, 0, 5], 0, [0, 15, 0]),
        ("sub", [5, 2, 1], 2, [1, -1, -1]),
        ("div", [0, 3], 0, [1 / 3, 0]),
        ("max", [2, 2, 2], 2, [1, 0, 0]),
        (jnp.hypot, [3, 4], 5, [0.6, 0.8]),
    ],
)
def test_combine_folds_from_the_left(op, inputs, value, gradient):
    fold = jax.jit(jax.value_and_grad(lambda x: pn.Combine(op)({}, tuple(x))))
    got, got_gradient = fold(np.array(inputs, np.float32))
    np.testing.assert_allclose([got, *got_gradient], [value, *gradient], rtol=1e-6)


def test_an_input_times_its_row_sum_and_an_unused_input_get_their_gradients():
    branch = pn.Branch([lambda x: x["used"], lambda x: x["used"].sum(-1, keepdims=True)])
    model = pn.Sequential([branch, pn.Combine("mul")])
    x = {"used": jnp.array([[1.0, 2, 3]]), "unused": jnp.ones((1, 3))}
    gradient = jax.grad(lambda x: model({}, x)[0, 0])(x)
    np.testing.assert_array_equal(gradient["used"], [[7, 1, 1]])
    np.testing.assert_array_equal(gradient["unused"], [[0, 0, 0]])
