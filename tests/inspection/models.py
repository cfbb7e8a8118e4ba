"""Small models with each kind of wiring."""

import jax
import jax.numpy as jnp
import numpy as np

import purenet as pn

IMAGES = jax.ShapeDtypeStruct((2, 8, 8, 3), jnp.float32)
VECTORS = jax.ShapeDtypeStruct((2, 4), jnp.float32)

CNN = pn.Sequential(
    [pn.Conv(4, (3, 3)), jax.nn.relu, pn.MaxPool((2, 2)), pn.Flatten(), pn.Dense(5, name="head")]
)
RESIDUAL = pn.Sequential(
    [
        pn.Dense(4),
        pn.Residual(pn.Sequential([pn.Dense(4), pn.BatchNorm()], name="body"), name="block"),
        pn.Dropout(0.5),
    ]
)
TWO_INPUTS = pn.Sequential([pn.Parallel([pn.Dense(3), pn.Dense(3)]), pn.Combine("mul")])


class Twice(pn.Layer):
    inner: pn.Layer

    def forward(self, scope, x):
        return scope.run("inner", self.inner, scope.run("inner", self.inner, x))


class Scanned(pn.Layer):
    cell: pn.Layer
    times: int

    def forward(self, scope, x):
        params, _ = scope.pure("cell", self.cell, x)
        return jax.lax.scan(lambda x, _: (self.cell(params, x), None), x, length=self.times)[0]


class Stacked(pn.Layer):
    """One scan over the stacked params of its blocks."""

    blocks: tuple[pn.Layer, ...]

    def forward(self, scope, x):
        each = [scope.pure(f"block_{n}", block, x)[0] for n, block in enumerate(self.blocks)]
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *each)
        return jax.lax.scan(lambda x, params: (self.blocks[0](params, x), None), x, stacked)[0]


def drawn(model, x):
    """Weights and an input from NumPy, which spares the tests a compilation of init."""
    generator = np.random.default_rng(0)
    shapes = (*jax.eval_shape(model.init, jax.random.key(0), x), x)
    params, state, x = jax.tree.map(lambda a: generator.normal(size=a.shape).astype("f"), shapes)
    return params, jax.tree.map(np.abs, state), x
