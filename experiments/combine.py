"""Differentiate a network of elementwise layers, then fit one as a flat vector of parameters."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import purenet as pn
from experiments import _command, _runner
from experiments._job import Job
from experiments._options import RunOptions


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(RunOptions):
    pass


class Experiment(Job):
    name = "combine"
    epochs_a_line = 20

    def __init__(self, options: Options, earlier_notes: dict[str, Any]) -> None:
        points, rate = np.linspace(-2, 2, 16), 1e-2
        test = surface((points[1:] + points[:-1]) / 2)
        schedule = optax.exponential_decay(rate, 200, 0.5, end_value=rate / 100)
        super().__init__(
            options,
            model=Flat(NETWORK),
            loss=pn.losses.squared_error,
            optimizer=optax.rmsprop(schedule, decay=0.99, eps=1e-8, eps_in_sqrt=False),
            learning_rate=rate,
            data=surface(points),
            test=test,
            source="sin(a) * cos(b) on a grid over [-2, 2]; the test points lie between",
            batch_size=options.batch_size or 32,
            epochs=options.epochs or 100,
        )

    def summary(self) -> str:
        count = pn.summary(self.model, self.data[0]).parameters
        return f"A sum of a product, a difference, a quotient and a reciprocal: {count} parameters."

    def preface(self, seed: int) -> str:
        a = np.arange(1, 9, dtype="float32")
        values, gradients = jax.jit(jax.vmap(jax.value_and_grad(lambda a: QUOTIENT({}, a))))(a)
        rows = zip(a, values.tolist(), gradients.tolist(), strict=True)
        lines = (f"{a:g}  {value:>11g}  {gradient:>13.6f}" for a, value, gradient in rows)
        return "\n".join(["a  (a + a) / a  gradient by a", *lines])


def run(options: Options) -> Path:
    """Prints the table, fits the network, and returns the folder of the run."""
    return _runner.run(Experiment, options)


if __name__ == "__main__":
    _command.main(run, Options, name="experiments.combine", description=__doc__)
