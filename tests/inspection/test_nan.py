import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purenet as pn
from tests.inspection.models import Scanned, Stacked

X = np.array([[0.0, 1.0]], "f")
IDENTITY = {"dense_0": {"kernel": np.eye(2, dtype="f"), "bias": np.zeros(2, "f")}}


def origin(*layers, x=X, params=IDENTITY, **options):
    return pn.first_nan(pn.Sequential([pn.Dense(2), *layers]), params, x, **options)


def less_one(x):
    return x - 1


class RootBetween(pn.Layer):
    def forward(self, scope, x):
        return scope.run("second", jnp.tanh, jnp.sqrt(scope.run("first", less_one, x)))


class Slope(pn.Layer):
    """One child runs under vmap and forward mode, and one under scan."""

    def forward(self, scope, x):
        child = pn.Sequential([jnp.tanh, jnp.linalg.norm])
        scope.pure("child", child, x)
        slope = jax.vmap(jax.jacfwd(lambda row: pn.Sequential([jnp.sin])({}, row)))(x)
        return slope.sum() + jax.lax.map(lambda value: child({}, value[None]), x[0])


def test_an_infinity_that_does_no_harm_is_not_reported():
    assert origin(lambda x: jnp.where(x > 0, x, -jnp.inf), jnp.exp) is None


@pytest.mark.parametrize(
    ("layers", "stage", "path"),
    [
        ([pn.Sequential([less_one, jnp.sqrt, jnp.tanh], name="a")], "forward", "a/sqrt_0"),
        ([RootBetween(name="own")], "forward", "own"),
        # The second step fails in the later layer, and the third would in the earlier.
        (
            [jnp.exp, Scanned(pn.Sequential([less_one, jnp.sqrt]), 3, name="loop")],
            "forward",
            "loop/cell/sqrt_0",
        ),
        ([jnp.tanh, lambda x: jnp.linalg.norm(x[:, :1]), jnp.tanh], "gradient", "lambda_0"),
        ([Slope()], "gradient", "slope_0/child/norm_0"),
    ],
)
def test_the_layer_that_makes_the_nan_is_named_and_not_those_that_pass_it_on(layers, stage, path):
    found = origin(*layers)
    assert (found.stage, found.path) == (stage, path)
    assert str(found).startswith("NaN first appears")


def test_a_nan_in_the_gradient_of_a_weight_alone_is_found():
    class Length(pn.Layer):
        def forward(self, scope, x):
            return x + jnp.linalg.norm(scope.param("weights", (2,), None))

    found = origin(Length(), params=IDENTITY | {"length_0": {"weights": np.zeros(2, "f")}})
    assert (found.stage, found.path) == ("gradient", "length_0")


def test_input_loss_and_weights_are_told_apart():
    assert origin(x=X * np.nan).stage == "input"
    assert origin(loss=pn.losses.cross_entropy, targets=np.array([7])).stage == "loss"
    spoiled = {"dense_0": IDENTITY["dense_0"] | {"bias": np.full(2, np.nan, "f")}}
    assert str(origin(params=spoiled)) == (
        "NaN first appears in the forward pass of dense_0. "
        "Already not finite in params: dense_0/bias."
    )


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, _, *, key: jnp.log(y - jax.random.uniform(key, y.shape)),
        lambda y, _, *, params: {"a": y, "b": pn.losses.OfBatch(0 / params["dense_0"]["bias"][0])},
        pn.losses.OfBatch(lambda y, _: jnp.log(-y.sum())),
        lambda y, _: pn.losses.Weighted(jnp.log(-y), y),
    ],
)
def test_a_loss_of_any_form_that_fit_takes_is_followed(loss):
    assert origin(loss=loss).stage == "loss"


def test_the_infinity_behind_a_nan_is_named():
    assert str(origin(jnp.log, jnp.sin)) == (
        "NaN first appears in the forward pass of sin_0. "
        "An infinity comes before it, in the forward pass of log_0."
    )


def test_an_index_out_of_range_is_named():
    params = {"embed_0": {"embedding": np.ones((3, 2), "f")}}
    found = pn.first_nan(pn.Sequential([pn.Embed(3, 2)]), params, np.int32([[1, 7]]))
    assert (found.stage, found.path) == ("forward", "embed_0")
    assert "indices must be from 0 to 2, got 7" in found.message


@pytest.mark.parametrize("names", [(None,) * 3, "abc"], ids=["equal", "named"])
@pytest.mark.parametrize("spoiled", [0, 2])
def test_a_nan_in_one_of_the_blocks_that_a_scan_stacks_is_put_on_the_layer_around(names, spoiled):
    stack = Stacked([pn.Sequential([pn.Dense(2)], name=name) for name in names], name="stack")
    blocks = {f"block_{n}": IDENTITY for n in range(3)}
    blocks[f"block_{spoiled}"] = jax.tree.map(lambda leaf: leaf * np.nan, IDENTITY)
    found = origin(stack, params=IDENTITY | {"stack": blocks})
    assert (found.stage, found.path) == ("forward", "stack")
    assert f"not finite in params: stack/block_{spoiled}/dense_0/bias" in found.message
