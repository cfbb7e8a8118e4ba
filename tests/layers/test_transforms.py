"""`Remat` and `Repeat`, against the same layers without them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import purenet as pn
from tests.layers.catalogue import normal
from tests.layers.programs import KEY, quickly, random_params, shapes_by_path

X = normal(6, 4)
BLOCK = pn.Sequential([pn.Dense(4), pn.BatchNorm(name="norm"), jnp.tanh], name="block")
STACK = pn.Repeat(BLOCK, 3, name="stack")
NOISY = pn.Sequential([pn.Dense(4), pn.Dropout(0.5), pn.BatchNorm()])


def variables(model, x=X):
    params, state = random_params(jax.eval_shape(model.init, KEY, x))
    return params, jax.tree.map(np.abs, state)


def trained(model, params, state, **options):
    """The gradients by params and input, the output and the new state."""

    def run(params, x):
        y, new = model.apply(params, state, x, train=True, key=KEY, **options)
        return (y * X).sum(), (y, new)

    return quickly(jax.grad(run, (0, 1), has_aux=True))(params, X)


def assert_same(got, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), got, expected)


def apart(tree):
    """STACK's variables as those of three blocks, each with a name of its own."""
    return {str(n): jax.tree.map(lambda a, n=n: a[n], tree["block"]) for n in range(3)}


def test_remat_changes_no_name_weight_draw_state_or_gradient():
    plain = pn.Sequential([NOISY, jnp.tanh, BLOCK])
    wrapped = pn.Sequential([pn.Remat(NOISY), pn.Remat(jnp.tanh), pn.Remat(pn.Remat(BLOCK))])
    params, state = wrapped.init(KEY, X)
    jax.tree.map(np.testing.assert_array_equal, (params, state), plain.init(KEY, X))
    got, expected = (trained(m, params, state, frozen="block/norm") for m in (wrapped, plain))
    assert_same(got, expected)
    assert got[1][1]["sequential_0"]["batch_norm_0"]["mean"].any()
    assert not got[1][1]["block"]["norm"]["mean"].any()


def test_a_shared_remat_draws_anew_each_time():
    class Twice(pn.Layer):
        layer: pn.Layer

        def forward(self, scope, x):
            return [scope.run("drop", self.layer, x) for _ in range(2)]

    got, expected = (
        quickly(functools.partial(Twice(layer).apply, train=True))({}, {}, X, key=KEY)
        for layer in (pn.Remat(pn.Dropout(0.5)), pn.Dropout(0.5))
    )
    assert_same(got, expected)


@pytest.mark.slow
@pytest.mark.parametrize("stack", [lambda block: pn.Sequential([block] * 8), None])
def test_remat_halves_the_memory_of_a_deep_networks_step(stack):
    block = pn.Residual(pn.Sequential([pn.Dense(32), jnp.tanh, pn.Dense(4)]))
    batch = jax.ShapeDtypeStruct((1024, 4), "float32"), jax.ShapeDtypeStruct((1024,), "int32")

    def peak(block):
        model, sgd = stack(block) if stack else pn.Repeat(block, 16), optax.sgd(0.1)
        start = jax.eval_shape(lambda: pn.init_train_state(model, sgd, batch[0], seed=0))
        step = pn.compile_step(model, pn.losses.cross_entropy, sgd, batch, train_state=start)
        return step.memory["total"]

    assert peak(pn.Remat(block)) < peak(block) / 2


@pytest.mark.parametrize("frozen", [pytest.param(False, marks=pytest.mark.slow), True])
def test_repeat_equals_its_blocks_in_turn(frozen):
    plain = pn.Sequential([pn.Sequential(BLOCK.layers, name=str(n)) for n in range(3)])
    params, state = variables(STACK)
    (by_params, by_x), (y, new) = trained(STACK, params, state, frozen=["block/norm"] * frozen)
    paths = ["0/norm", "1/norm", "2/norm"] * frozen
    expected = trained(plain, apart(params), apart(state), frozen=paths)
    assert_same(((apart(by_params), by_x), (y, apart(new))), expected)


def test_each_copy_draws_its_own_weights_and_masks_and_they_are_pinned():
    model = pn.Repeat(pn.Sequential([pn.Dense(1), pn.Dropout(0.5)]), 3)
    params, _ = model.init(KEY, X[:, :1])
    kernels = params["sequential_0"]["dense_0"]["kernel"].ravel()
    np.testing.assert_allclose(kernels, [0.1138654, 0.1613387, 0.8645261], rtol=1e-5)
    apply = quickly(functools.partial(model.apply, train=True))
    assert np.flatnonzero(apply(params, {}, np.ones((32, 1)), key=KEY)[0]).tolist() == [
        16,
        22,
        26,
        28,
    ]


def test_each_copy_draws_its_own_masks_also_when_nested():
    model, ones = pn.Repeat(pn.Repeat(pn.Remat(pn.Dropout(0.5)), 2), 2), np.ones(4096, np.float32)
    y, _ = quickly(functools.partial(model.apply, train=True))({}, {}, ones, key=KEY)
    assert np.mean(y > 0) == pytest.approx(1 / 16, abs=0.015)
    with pytest.raises(ValueError, match=r"^repeat_0/dropout_0: this layer needs randomness"):
        model.apply({}, {}, ones, train=True)


def test_nested_repeats_stack_twice():
    assert shapes_by_path(*variables(pn.Repeat(pn.Repeat(pn.Bias(), 2), 3))) == [
        "params/repeat_0/bias_0/bias (3, 2, 4)"
    ]


def test_the_programs_of_init_and_gradient_do_not_grow_with_the_count():
    def lines(count):
        model = pn.Repeat(NOISY, count)
        gradient = jax.grad(lambda *v: model.apply(*v, X, train=True, key=KEY)[0].sum())
        programs = jax.make_jaxpr(model.init)(KEY, X), jax.make_jaxpr(gradient)(*variables(model))
        return [str(program).count(" = ") for program in programs]

    assert lines(2) == lines(48)


def test_repeat_carries_any_pytree():
    model = pn.Repeat(pn.Parallel([pn.Bias(), lambda n: n + 1]), 3)
    params = {"parallel_0": {"bias_0": {"bias": np.float32([[1], [10], [100]])}}}
    assert model(params, (np.zeros((1, 1)), 0)) == (111, 3)


@pytest.mark.parametrize("wrap", [pn.Remat, lambda layer: pn.Repeat(layer, 2)])
def test_under_a_transform_of_the_users_they_may_read_but_not_draw(wrap):
    class Mapped(pn.Layer):
        def forward(self, scope, x):
            return jax.lax.map(lambda row: scope.run("inner", wrap(pn.Dropout(0.5)), row), x)

    np.testing.assert_array_equal(Mapped().apply({}, {}, X, train=False, key=KEY)[0], X)
    with pytest.raises(RuntimeError, match="drawing a key inside a JAX transform"):
        Mapped().apply({}, {}, X, train=True, key=KEY)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: pn.Repeat(BLOCK, 0), "Repeat's count must be at least 1"),
        (lambda: pn.Repeat(2, BLOCK), r"first argument, got 2; write Repeat\(layer, 2\)"),
        (lambda: pn.Repeat([BLOCK], 2), "one layer; wrap a list in Sequential"),
        (lambda: pn.Remat(pn.Dense), r"got the class; write Dense\(...\)"),
        (
            lambda: pn.Repeat(pn.Dense(5), 2).init(KEY, X),
            r"^repeat: .* dense_0 takes float32\[6, 4\] and returns float32\[6, 5\]",
        ),
        (
            lambda: pn.Repeat(pn.Cast("bfloat16"), 2).init(KEY, X),
            r"returns bfloat16\[6, 4\]; put what changes the shape or type before Repeat",
        ),
        (
            lambda: pn.Repeat(BLOCK, 2)(variables(STACK)[0], X),
            r"'block/dense_0/bias' has shape \(3, 4\), but needs a first axis of 2",
        ),
        (lambda: STACK(variables(STACK)[0], X), "^block/norm: state has no 'block/norm/mean'"),
        (
            lambda: pn.Sequential([pn.Remat(BLOCK)])({}, X),
            "^block/dense_0: params has no 'block/dense_0/kernel'",
        ),
    ],
)
def test_mistakes_name_the_layer_and_the_cause(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
