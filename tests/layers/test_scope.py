import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.nn.initializers import ones, zeros

import purenet as pn

KEY = jax.random.key(0)
X = np.arange(6, dtype=np.float32).reshape(2, 3) / 6


class Inline(pn.Layer):
    body: object

    def forward(self, scope, x):
        return self.body(scope, x)


class Counter(pn.Layer):
    def forward(self, scope, x):
        scope.update("count", scope.state("count", (), zeros, dtype=jnp.int32) + 1)
        return x


def test_the_same_name_shares_weights():
    model = Inline(lambda s, x: s.run("tied", pn.Dense(3), s.run("tied", pn.Dense(3), x)))
    params, _ = model.init(KEY, X)
    kernel = np.asarray(params["tied"]["kernel"], np.float64)
    assert list(params) == ["tied"]
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(model(params, X), X @ kernel @ kernel, atol=1e-6)


def test_two_different_layers_cannot_share_weights():
    other = pn.Dense(3, use_bias=False)
    model = Inline(lambda s, x: s.run("tied", other, s.run("tied", pn.Dense(3), x)))
    with pytest.raises(ValueError, match="two different layers are both named 'tied'"):
        model.init(KEY, X)


def test_updates_add_up_in_a_new_state_and_init_makes_none():
    model = Inline(lambda s, x: s.run("a", Counter(), s.run("a", Counter(), x)))
    params, state = model.init(KEY, X)
    _, after = model.apply(params, state, X, train=True)
    assert (state, after) == ({"a": {"count": 0}}, {"a": {"count": 2}})
    assert after["a"]["count"].dtype == jnp.int32


def test_every_draw_gets_a_key_of_its_own():
    two = Inline(lambda scope, x: [scope.key(), scope.key()])
    keys, _ = pn.Branch([two, two]).apply({}, {}, X, train=True, key=KEY)
    assert len({tuple(jax.random.key_data(key).tolist()) for key in jax.tree.leaves(keys)}) == 4


@pytest.mark.parametrize("child", [pn.Dense(3), Counter()])
def test_pure_lets_a_child_run_under_scan(child):
    def scanned(scope, x):
        params, state = scope.pure("cell", child, x)

        def step(carry, _):
            return child.apply(params, carry[1], carry[0], train=scope.train), None

        (x, state), _ = jax.lax.scan(step, (x, state), length=2)
        scope.update("cell", state)
        return x

    unrolled = Inline(lambda s, x: s.run("cell", child, s.run("cell", child, x)))
    got, expected = (m.apply(*m.init(KEY, X), X, train=True) for m in (Inline(scanned), unrolled))
    np.testing.assert_allclose(got[0], expected[0], atol=1e-6)
    assert got[1] == expected[1]


@pytest.mark.parametrize(
    "change",
    [lambda s: s.key(), lambda s: s.param("new", (), ones), lambda s: s.update("old", 1.0)],
)
@pytest.mark.parametrize("transform", [jax.vmap, jax.jit, jax.checkpoint, jax.jacrev])
def test_changing_a_scope_inside_a_transform_raises(change, transform):
    def body(scope, x):
        scope.state("old", (), zeros)
        return transform(lambda x: (change(scope), x)[1])(x)

    with pytest.raises(RuntimeError, match=r"inline_0: .* inside a JAX transform"):
        pn.Sequential([Inline(body)]).init(KEY, X)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda s, x: s.update("absent", 1.0), "no state 'absent'"),
        (lambda s, x: (s.state("a", (3,), zeros), s.update("a", x)), r"\(3,\).*\(2, 3\)"),
        (lambda s, x: s.param("a", (3,), lambda *_: jnp.ones(2)), r"gave \(2,\), not \(3,\)"),
        (lambda s, x: (s.run("a", pn.Dense(1), x), s.param("a", (), ones)), "names both"),
    ],
)
def test_an_authors_mistake_is_refused(body, message):
    with pytest.raises(ValueError, match=message):
        Inline(body).init(KEY, X)


NESTED = pn.Sequential(
    [pn.Sequential([pn.Dense(2), pn.BatchNorm(), pn.Dropout(0.5)], name="block")]
)


def test_errors_name_the_layers_path_once():
    params, state = NESTED.init(KEY, X)
    with pytest.raises(ValueError, match=r"^block/dense_0: '.*' has shape \(3, 2\).*\(2, 2\)"):
        NESTED(params, X[:, :2], state=state)
    with pytest.raises(ValueError, match=r"^block/batch_norm_0: state has no"):
        NESTED(params, X)
    with pytest.raises(ValueError, match=r"^block/dropout_0: .* pass key="):
        NESTED.apply(params, state, X, train=True)


def test_a_renamed_leaf_is_refused_with_the_near_paths():
    params, state = copy.deepcopy(NESTED.init(KEY, X))
    params["block"]["dense_0"]["kernal"] = params["block"]["dense_0"].pop("kernel")
    with pytest.raises(ValueError, match=r"dense_0/kernel' \(nearest: block/dense_0/kernal"):
        NESTED(params, X, state=state)


def test_an_error_of_any_kind_keeps_its_type_and_gains_the_path():
    with pytest.raises(KeyError, match="in the layer lambda_0"):
        pn.Sequential([lambda x: x["absent"]])({}, {"present": X})


def test_a_child_that_is_called_as_in_pytorch_is_sent_to_the_scope():
    class Parent(pn.Layer):
        def forward(self, scope, x):
            return pn.Dense(3)(x)

    with pytest.raises(TypeError, match=r'scope\.run\("name", layer, x\)'):
        Parent().init(jax.random.key(0), np.ones((1, 2), np.float32))


def test_a_forward_with_two_inputs_is_told_to_take_a_tuple():
    class Timed(pn.Layer):
        def forward(self, scope, x, t):
            return x + t

    with pytest.raises(TypeError, match=r"one input.* pass a tuple"):
        Timed().init(jax.random.key(0), np.ones((1, 2), np.float32))
    with pytest.raises(TypeError, match=r"one input.* pass a tuple"):
        pn.fit(
            Timed(), pn.losses.cross_entropy, optax.sgd(1), (X, np.arange(2)), batch_size=2, steps=1
        )
