"""Train an LSTM that reads a picture row by row, and keep the run."""

import dataclasses
from typing import Any, Literal

import jax
import optax

import purenet as pn
from experiments._classification import ClassifierSettings, classify
from experiments._recipe import Recipe


def rows(images: jax.Array) -> jax.Array:
    """(batch, height, width, channels) -> (batch, time = height, width * channels)."""
    return images.reshape(*images.shape[:2], -1)


def last_step(outputs: jax.Array) -> jax.Array:
    return outputs[:, -1]


def rmsprop(recipe: Recipe, steps_per_epoch: int) -> optax.GradientTransformation:
    # The rate follows the step alone, so a finished run can be given more epochs.
    rate = optax.exponential_decay(
        recipe.learning_rate, 500, 0.5, end_value=recipe.learning_rate / 100
    )
    return optax.rmsprop(rate, decay=0.99, eps=1e-8, eps_in_sqrt=False)


MODEL = pn.Sequential([rows, pn.LSTM(96), last_step, pn.Dense(10)])

RECIPES = {
    "rows": Recipe(model=MODEL, batch_size=128, epochs=5, learning_rate=1e-2, optimizer=rmsprop),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(ClassifierSettings):
    recipe: Literal["rows"] = "rows"
    """rows: 96 units; RMSProp from a rate of 0.01, halved every 500 steps; batch 128, 5 epochs."""


def train(settings: Settings, **run: Any) -> pn.Outcome:
    return classify(RECIPES[settings.recipe], settings, **run)


if __name__ == "__main__":
    pn.experiment(train)
