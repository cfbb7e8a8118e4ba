"""Train DeepNet's example: one dense layer behind a gate, on a ladder of learning rates."""

import dataclasses
import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

import purenet as pn
from experiments._classification import ClassifierSettings, classify
from experiments._images import Profile
from experiments._recipe import Recipe


class Gate(pn.Layer):
    """Multiplies the first of two flat inputs by its own row sum. The second is unused."""

    scale: float = 1.0

    def forward(self, scope: pn.Scope, x: Any) -> jax.Array:
        first, _ = x
        return pn.kernels.combine("mul", first, self.scale * first.sum(-1, keepdims=True))


def two_flat_inputs(images: Any) -> tuple[Any, Any]:
    flat = images.reshape(len(images), -1)
    return flat, flat


def ladder(recipe: Recipe, steps_per_epoch: int) -> list[optax.GradientTransformation]:
    """Plain gradient descent at the recipe's rate, then at a tenth and a hundredth of it."""
    return [optax.sgd(recipe.learning_rate / divisor) for divisor in (1, 10, 100)]


def log_of_positive_part(outputs: jax.Array) -> jax.Array:
    """Squared error makes outputs estimate probabilities. Softplus keeps the order below 0."""
    return jnp.log(jax.nn.softplus(50 * outputs))


def to_unit_interval(outputs: jax.Array) -> jax.Array:
    return (outputs + 1) / 2


def scale_to_data(recipe: Recipe, profile: Profile) -> Recipe:
    """Gives a typical gated image a length of 3, which tanh bears, and sets a rate to suit."""
    size, classes = math.prod(profile.shape), len(profile.classes)
    mean, deviation = np.array(profile.mean), np.array(profile.deviation)
    row_sum, length = size * mean.mean(), math.sqrt(size * (mean**2 + deviation**2).mean())
    gate = Gate(scale=3 / float(row_sum * length or 1))
    return dataclasses.replace(
        recipe,
        # One-hot targets then lie at the two ends of tanh, so that it can fit both.
        model=pn.Sequential([gate, pn.Dense(10), jnp.tanh, to_unit_interval]),
        # The loss is a mean over the classes, and with few of them it is also more curved.
        learning_rate=classes * min(classes / 10, 1.0),
    )


_FOUR_TIMES_GLOROT = jax.nn.initializers.variance_scaling(4**2, "fan_avg", "uniform")

ORIGINAL = Recipe(
    model=pn.Sequential([Gate(), pn.Dense(10, kernel_init=_FOUR_TIMES_GLOROT), jnp.tanh]),
    inputs=two_flat_inputs,
    loss=pn.losses.squared_error,
    one_hot=True,
    logits=log_of_positive_part,
    optimizer=ladder,
    learning_rate=1e-3,
    batch_size=10_000,
    shuffle=False,
    validation_share=0.1,
    stop=pn.Stop(patience=100, min_improvement=1e-7, min_epochs=100, every=10),
    epochs=None,
)

RECIPES = {
    "scaled": dataclasses.replace(ORIGINAL, adapt=scale_to_data, epochs=150),
    "original": ORIGINAL,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(ClassifierSettings):
    recipe: Literal["scaled", "original"] = "scaled"
    """scaled: the gate, the outputs and the rates are scaled so that it learns; 150 epochs at most.
    original: as DeepNet has it. It saturates, and creeps on for long unless given --epochs."""


def first_gradient(recipe: Recipe, data: Any, seed: int) -> str:
    """The first batch's loss at the starting weights, and its gradient by both inputs."""
    batch = jax.tree.map(lambda part: part[: recipe.batch_size], data)
    params = pn.init_train_state(recipe.model, optax.identity(), batch[0], seed=seed).params

    def losses(inputs: Any, targets: Any) -> jax.Array:
        return recipe.loss(recipe.model(params, inputs), targets)

    ten = jax.tree.map(lambda part: part[:10], batch)
    first, second = jax.jit(jax.grad(lambda *pair: losses(*pair).sum()))(*ten)
    lines = [
        f"first loss     {np.mean(jax.jit(losses)(*batch)):.6f}, with seed {seed}\n",
        "The gradient of each example's loss by its inputs:",
        f"example  first input: norm  second: norm  the {first.shape[1]} values of the first",
    ]
    norm = np.linalg.norm
    show = functools.partial(
        np.array2string, threshold=4, edgeitems=2, formatter={"float_kind": "{: .2e}".format}
    )
    for index, (used, unused) in enumerate(zip(*jax.device_get((first, second)), strict=True)):
        lines.append(f"{index:>7}  {norm(used):>17.3e}  {norm(unused):>12g}  {show(used)}")
    return "\n".join(lines)


def train(settings: Settings, **run: Any) -> pn.Outcome:
    recipe = RECIPES[settings.recipe]
    return classify(recipe, settings, epochs_a_line=10, preface=first_gradient, **run)


if __name__ == "__main__":
    pn.experiment(train, seed=100)
