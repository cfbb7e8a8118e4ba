import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purenet as pn

KEY = jax.random.key(0)
X = np.ones((2, 3), np.float32)


class Scale(pn.Layer):
    start: float = 1.0

    def forward(self, scope, x):
        return x * scope.param("scale", x.shape[-1:], jax.nn.initializers.constant(self.start))


class Times(pn.Layer):
    factor: object

    def __post_init__(self):
        pass  # Never calls super(), as users will not.

    def forward(self, scope, x):
        return x * self.factor


def test_a_layer_of_ones_own_needs_only_fields_and_forward():
    params, state = Scale(3).init(KEY, X)
    assert state == {}
    assert params["scale"].dtype == jnp.float32
    np.testing.assert_array_equal(Scale(3)(params, X), 3 * X)


def test_jit_tells_layers_apart_by_their_fields_and_shares_programs_between_equals():
    traced = []

    @jax.jit
    def run(layer, x):
        traced.append(layer)
        return layer({}, x)

    assert [float(run(Times(factor), 1.0)) for factor in (2, 3, 2)] == [2, 3, 2]
    assert traced == [Times(2), Times(3)]


def test_layers_are_frozen_and_can_be_replaced_and_pickled():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Scale().start = 2
    assert dataclasses.replace(pn.Dense(3), name="head") == pn.Dense(3, name="head")
    model = pn.Sequential([pn.Conv(2, (3,)), pn.Dense(3)])
    assert pickle.loads(pickle.dumps(model)) == model


def test_lists_become_tuples_so_later_changes_to_them_do_nothing():
    sizes = [1, [2]]
    layer = Times(sizes)
    sizes.append(3)
    assert layer == Times((1, (2,)))


def test_an_array_is_refused_as_a_field():
    with pytest.raises(TypeError, match=r"Times\.factor must be hashable"):
        Times(X)


def test_a_constructor_of_ones_own_is_refused():
    with pytest.raises(TypeError, match="annotated fields"):

        class Hidden(pn.Layer):
            def __init__(self):
                pass


def test_init_reads_only_shapes_and_never_runs_the_model():
    huge = jax.ShapeDtypeStruct((2**24, 2**16, 3), jnp.float32)
    from_shape, _ = pn.Dense(2).init(KEY, huge)
    from_array, _ = pn.Dense(2).init(KEY, X * np.nan)
    np.testing.assert_array_equal(from_shape["kernel"], from_array["kernel"])


def test_init_under_vmap_makes_an_ensemble():
    keys = jax.random.split(KEY, 3)
    members, _ = jax.vmap(lambda key: pn.Dense(2).init(key, X))(keys)
    alone, _ = pn.Dense(2).init(keys[1], X)
    np.testing.assert_allclose(members["kernel"][1], alone["kernel"], rtol=1e-6)


def test_kinds_are_class_and_function_names_in_snake_case():
    class MLPBlock(Scale):
        pass

    layers = [MLPBlock(), pn.BatchNorm(), jnp.tanh, functools.partial(jax.nn.gelu), lambda x: x]
    names = ["mlp_block_0", "batch_norm_0", "tanh_0", "gelu_0", "lambda_0"]
    assert list(pn.Sequential(layers).children) == names


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: pn.Dense(0), "features must be at least 1"),
        (lambda: pn.Dense(2.0), "features must be a whole number"),
        (lambda: pn.Dense(2, name="a/b"), "without '/'"),
        (lambda: pn.Conv(2, 5), r"write \(5, 5\) for images"),
        (lambda: pn.Conv(3, (3, 3), groups=2), "multiple of groups"),
        (lambda: pn.MaxPool(2), r"write \(2, 2\) for images"),
        (lambda: pn.AvgPool((2, 0)), "at least 1"),
        (lambda: pn.BatchNorm(momentum=9), r"momentum must be in \[0, 1\]"),
        (lambda: pn.BatchNorm(epsilon=-1), "epsilon"),
        (lambda: pn.Sequential([pn.Flatten]), r"write Flatten\(\.\.\.\)"),
        (lambda: pn.Sequential(pn.Flatten()), "takes a list of layers"),
        (lambda: pn.Sequential(["relu"]), "a layer or a function"),
        (lambda: pn.Residual([pn.Flatten()]), "wrap a list in Sequential"),
        (lambda: pn.Dense(2).init(0, X), r"jax\.random\.key\(0\)"),
        (lambda: pn.Dense(2).init(jax.random.split(KEY), X), "must be one key"),
        (lambda: pn.Dense(2)(pn.Dense(2).init(KEY, X), X), "unpack both parts"),
        (lambda: pn.Dense(2).init(KEY, (X, X)), "dense: expected one array, got a tuple"),
        (lambda: pn.Conv(2, (3, 3)).init(KEY, X[None]), r"conv: .* x\[\.\.\., None\]"),
        (lambda: pn.Conv(2, (3,), groups=2).init(KEY, X[None]), "conv: .* got 3"),
        (lambda: pn.BatchNorm().init(KEY, X[0]), r"x\[:, None\]"),
        (lambda: jax.jit(Times(1).apply)({}, {}, X, train=True), "static_argnames"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
