"""Differentiate a network of elementwise layers, then fit one as a flat vector of parameters."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import purenet as pn
from experiments._printing import is_first_seed, record_printer
from purenet.program import UsageError, facts, say


def combined(op: str, *layers: Any) -> pn.Layer:
    """Gives one input to all the layers, and folds `op` over their outputs."""
    return pn.Sequential([pn.Branch(layers), pn.Combine(op)], name=op)


def same(x: jax.Array) -> jax.Array:
    return x


def unit(*functions: Any) -> pn.Layer:
    """A dense layer of 8 features, and then these functions."""
    return pn.Sequential([pn.Dense(8), *functions])


def at_least_one(x: jax.Array) -> jax.Array:
    """Keeps a divisor away from 0."""
    return 1 + x * x


QUOTIENT = combined("div", combined("add", same, same), same)
"""(a + a) / a."""

NETWORK = pn.Sequential(
    [
        combined(
            "add",
            combined("mul", unit(jax.nn.sigmoid), unit(jnp.tanh), unit(jnp.tanh)),
            combined("sub", unit(jnp.tanh), unit(jax.nn.sigmoid)),
            combined("div", unit(jnp.tanh), unit(at_least_one)),
            unit(at_least_one, jnp.reciprocal, jnp.negative),
        ),
        pn.Dense(1),
    ]
)


class Flat(pn.Layer):
    """A network whose parameters are all slices of one vector."""

    network: pn.Layer

    def forward(self, scope: pn.Scope, x: Any) -> Any:
        shapes, _ = jax.eval_shape(self.network.init, jax.random.key(0), x)
        zeros, unflatten = ravel_pytree(jax.tree.map(jnp.zeros_like, shapes))

        def start(key: jax.Array, shape: Any, dtype: Any) -> jax.Array:
            return ravel_pytree(self.network.init(key, x)[0])[0]

        return self.network(unflatten(scope.param("vector", zeros.shape, start)), x)


def surface(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and targets of sin(a) * cos(b) on a square grid of these points."""
    a, b = (axis.ravel() for axis in np.meshgrid(points, points))
    return np.stack([a, b], -1).astype("float32"), (np.sin(a) * np.cos(b)).astype("float32")


def quotient_table() -> str:
    a = np.arange(1, 9, dtype="float32")
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(lambda a: QUOTIENT({}, a))))(a)
    rows = zip(a, values.tolist(), gradients.tolist(), strict=True)
    lines = (f"{a:g}  {value:>11g}  {gradient:>13.6f}" for a, value, gradient in rows)
    return "\n".join(["a  (a + a) / a  gradient by a", *lines])


@dataclasses.dataclass(frozen=True)
class Settings:
    epochs: int = 100
    """Passes over the training set."""
    batch_size: int = 32
    """Examples a step."""

    def __post_init__(self) -> None:
        if min(self.epochs, self.batch_size) < 1:
            raise UsageError("--epochs and --batch-size must be at least 1")


def train(settings: Settings, **run: Any) -> pn.Outcome:
    model, points, rate = Flat(NETWORK), np.linspace(-2, 2, 16), 1e-2
    data, test = surface(points), surface((points[1:] + points[:-1]) / 2)
    source = "sin(a) * cos(b) on a grid over [-2, 2]; the test points lie between"
    if is_first_seed(run):
        examples = f"{len(data[1])} to train, {len(test[1])} to test"
        count = pn.summary(model, data[0]).parameters
        say(facts({"learning rate": rate, "data": source, "examples": examples}))
        say(f"\nA sum of a product, a difference, a quotient and a reciprocal: {count} parameters.")
        say("\nThe validation scores are the test set's; nothing is chosen by them.")
        say(f"\n{quotient_table()}\n")
    schedule = optax.exponential_decay(rate, 200, 0.5, end_value=rate / 100)
    result = pn.fit(
        model,
        pn.losses.squared_error,
        optax.rmsprop(schedule, decay=0.99, eps=1e-8, eps_in_sqrt=False),
        data,
        validation=test,
        progress=False,
        on_epoch=record_printer(20, settings.epochs),
        **dataclasses.asdict(settings),
        **run,
    )
    details: Any = {"learning_rate": rate, "data": source, "data_fallback": None}
    details |= {"train_examples": len(data[1]), "test_examples": len(test[1])}
    return pn.Outcome(
        result, test_scores={"loss": result.scores["validation_loss"]}, details=details
    )


if __name__ == "__main__":
    pn.experiment(train)
