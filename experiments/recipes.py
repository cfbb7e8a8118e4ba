"""The convolutional networks, and how each is trained. It needs only JAX, optax and purenet."""

import dataclasses
from typing import TYPE_CHECKING

import jax

import purenet as pn
from experiments._muon import HEAD, Muon
from experiments._recipe import Recipe
from purenet.data import augment

if TYPE_CHECKING:
    from experiments._images import Profile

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


_NORMAL = jax.nn.initializers.normal(0.1)

POOLED_ORIGINAL = pn.Sequential(
    [
        pn.Conv(32, (3, 3), use_bias=False, kernel_init=_NORMAL),
        pn.Bias(axes=3),
        jax.nn.relu,
        pn.MaxPool((2, 2)),
        pn.Dropout(0.25),
        pn.Conv(64, (3, 3), use_bias=False, kernel_init=_NORMAL),
        pn.Bias(axes=3),
        jax.nn.relu,
        pn.MaxPool((2, 2)),
        pn.Dropout(0.25),
        pn.Flatten(),
        pn.Dense(10, kernel_init=jax.nn.initializers.glorot_uniform()),
        pn.Dropout(0.25),
    ]
)


SPRINT = pn.Sequential(
    [
        pn.Conv(8, (5, 5), padding="VALID"),
        jax.nn.relu,
        pn.MaxPool((2, 2)),
        pn.Conv(32, (3, 3), padding="VALID"),
        jax.nn.relu,
        pn.MaxPool((2, 2)),
        pn.Flatten(),
        pn.Dense(64),
        jax.nn.relu,
        pn.Dense(10, name=HEAD),
    ]
)


ACCURATE = pn.Sequential(
    [
        pn.Conv(32, (5, 5)),
        jax.nn.relu,
        pn.MaxPool((2, 2)),
        pn.BatchNorm(),
        pn.Conv(64, (3, 3), use_bias=False),
        pn.BatchNorm(),
        jax.nn.relu,
        pn.Conv(64, (3, 3), use_bias=False),
        pn.MaxPool((2, 2)),
        pn.BatchNorm(),
        jax.nn.relu,
        pn.Conv(128, (3, 3), padding="VALID", use_bias=False),
        pn.BatchNorm(),
        jax.nn.relu,
        pn.Conv(128, (3, 3), padding="VALID", use_bias=False),
        pn.BatchNorm(),
        jax.nn.relu,
        pn.Flatten(),
        pn.Dropout(0.2),
        pn.Dense(10, name=HEAD),
    ]
)

_SMALLEST_UNPADDED = 20  # The VALID convolutions would use up a smaller image.


def _normalizing(recipe: Recipe, profile: "Profile") -> Recipe:
    """Puts the images' normalization first, and pads every convolution of small images."""
    layers = recipe.model.layers
    if min(profile.shape[:2]) < _SMALLEST_UNPADDED:
        layers = [
            dataclasses.replace(layer, padding="SAME") if isinstance(layer, pn.Conv) else layer
            for layer in layers
        ]
    normalization = pn.data.Normalization(profile.mean, profile.deviation)
    return dataclasses.replace(recipe, model=pn.Sequential([normalization, *layers]))


RECIPES = {
    "pooled": Recipe(model=POOLED, batch_size=128, epochs=5),
    "wide": Recipe(model=WIDE, batch_size=32, epochs=2),
}
"""Those that the benchmarks rebuild in other libraries, and that run wholly on fused kernels."""

CNN_RECIPES = RECIPES | {
    "pooled-original": Recipe(model=POOLED_ORIGINAL, batch_size=128, epochs=5, drop_remainder=True),
    # 125 divides both of MNIST's splits, so no program is compiled for a short last batch.
    "sprint": Recipe(
        model=SPRINT,
        batch_size=125,
        epochs=1,
        learning_rate=0.05,
        optimizer=Muon(momentum=0.8, weight_decay=0.03, adam_rate=0.005),
        fixed_epochs=True,
        loss=pn.losses.CrossEntropy(label_smoothing=0.1),
        adapt=_normalizing,
    ),
    "accurate": Recipe(
        model=ACCURATE,
        batch_size=125,
        epochs=12,
        learning_rate=0.03,
        optimizer=Muon(momentum=0.9, weight_decay=0.03, adam_rate=0.003, last_share=0.05),
        fixed_epochs=True,
        loss=pn.losses.CrossEntropy(label_smoothing=0.1),
        augment=augment.Compose([augment.Rotate(12), augment.Scale(0.88, 1.12), augment.Shift(2)]),
        average=0.998,
        adapt=_normalizing,
    ),
}
"""All that `mnist_cnn --recipe` takes."""
