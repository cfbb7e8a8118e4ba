"""Small models with each kind of wiring."""

import jax
import jax.numpy as jnp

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
