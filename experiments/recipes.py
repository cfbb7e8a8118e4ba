"""The convolutional networks for MNIST, and how each is trained. It needs only JAX and purenet."""

import dataclasses

import jax

import purenet as pn

POOLED = pn.Sequential(
    [
        pn.Conv(32, (3, 3)),
        jax.nn.relu,
        pn.MaxPool((2, 2)),
        pn.Dropout(0.25),
        pn.Conv(64, (3, 3)),
        jax.nn.relu,
        pn.MaxPool((2, 2)),
        pn.Dropout(0.25),
        pn.Flatten(),
        pn.Dense(10),
    ]
)


WIDE = pn.Sequential(
    [
        pn.Conv(32, (3, 3)),
        jax.nn.relu,
        pn.Conv(64, (3, 3)),
        jax.nn.relu,
        pn.MaxPool((2, 2)),
        pn.Flatten(),
        pn.Dense(128),
        jax.nn.relu,
        pn.Dense(10),
    ]
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    model: pn.Sequential
    batch_size: int
    epochs: int
    learning_rate: float = 1e-3


RECIPES = {
    "pooled": Recipe(model=POOLED, batch_size=128, epochs=5),
    "wide": Recipe(model=WIDE, batch_size=32, epochs=2),
}
