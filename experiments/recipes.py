"""The convolutional networks, and how each is trained. It needs only JAX, optax and purenet."""

import jax

import purenet as pn
from experiments._recipe import Recipe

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


RECIPES = {
    "pooled": Recipe(model=POOLED, batch_size=128, epochs=5),
    "wide": Recipe(model=WIDE, batch_size=32, epochs=2),
}
"""Those that the benchmarks rebuild in other libraries, and that run wholly on fused kernels."""

CNN_RECIPES = RECIPES | {
    "pooled-original": Recipe(model=POOLED_ORIGINAL, batch_size=128, epochs=5, drop_remainder=True),
}
"""All that `mnist_cnn --recipe` takes."""
