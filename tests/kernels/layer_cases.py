"""Layers at sizes that take the CPU's generated kernels, each beside its formula."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import purenet as pn
from purenet import kernels
from tests.kernels.cases import Case


@dataclasses.dataclass(frozen=True)
class LayerCase(Case):
    """`formula` takes x and the params in the order of their names, as `layer` does."""

    layer: Callable = None
    formula: Callable = None

    def function(self, module=kernels):
        return self.layer if module is kernels else self.formula

    def arrays(self):
        """Matrices are scaled as at `init`, or a cell's gates would all be shut."""
        x, *weights = super().arrays()
        return [x, *(w / 8 if w.ndim == 2 else w for w in weights)]


def layer_case(layer, shape, formula, inputs=lambda x: x):
    model = pn.Sequential(layer) if isinstance(layer, list) else layer
    params, state = jax.eval_shape(model.init, jax.random.key(0), inputs(np.zeros(shape, "f")))
    leaves, tree = jax.tree.flatten(params)

    def applied(x, *weights):
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), state)
        return model.apply(tree.unflatten(weights), zeros, inputs(x), train=True)[0]

    shapes = shape, *(leaf.shape for leaf in leaves)
    return LayerCase(type(layer).__name__, shapes, layer=applied, formula=formula)


def normalized(x, axes, epsilon):
    return (x - x.mean(axes, keepdims=True)) / jnp.sqrt(x.var(axes, keepdims=True) + epsilon)


def group_norm(x, bias, scale):
    groups = normalized(x.reshape(len(x), -1, 3, x.shape[-1] // 3), (1, 3), 1e-6)
    return groups.reshape(x.shape) * scale + bias


def gelu(x):
    return x / (1 + jnp.exp(-np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)))


def lstm(x, bias, kernel, recurrent):
    def step(carry, now):
        i, f, g, o = jnp.split(now @ kernel + carry[1] @ recurrent + bias, 4, -1)
        c = jax.nn.sigmoid(f) * carry[0] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (c, h), h

    zeros = jnp.zeros((len(x), len(recurrent)), x.dtype)
    return jax.lax.scan(step, (zeros, zeros), x.swapaxes(0, 1))[1].swapaxes(0, 1)


LENGTHS = np.arange(53) % 7 + 1


def gru_backwards(x, bias, kernel, recurrent_bias, recurrent):
    h, outputs = jnp.zeros((len(x), len(recurrent)), x.dtype), []
    for t in reversed(range(x.shape[1])):
        given, held = jnp.split(x[:, t] @ kernel + bias, 3, -1), jnp.split(h @ recurrent, 3, -1)
        r, z = (jax.nn.sigmoid(given[n] + held[n]) for n in range(2))
        new = (1 - z) * jnp.tanh(given[2] + r * (held[2] + recurrent_bias)) + z * h
        h = jnp.where(t < LENGTHS[:, None], new, 0)
        outputs.insert(0, h)
    return jnp.stack(outputs, 1)


LAYERS = {
    "dense": layer_case(pn.Dense(133), (3, 171, 301), lambda x, b, w: x @ w + b),
    "batch norm": layer_case(
        [pn.BatchNorm(), jax.nn.relu],
        (9, 17, 13, 37),
        lambda x, b, s: jax.nn.relu(normalized(x, (0, 1, 2), 1e-5) * s + b),
    ),
    "layer norm": layer_case(
        pn.LayerNorm(), (7, 133, 75), lambda x, b, s: normalized(x, -1, 1e-6) * s + b
    ),
    "gelu": layer_case([jax.nn.gelu], (333, 401), gelu),
    "lstm": layer_case(pn.LSTM(37), (29, 9, 11), lstm),
}
MORE_LAYERS = {
    "dense in panels": layer_case(pn.Dense(401, use_bias=False), (1111, 45), jnp.dot),
    "dense in parts": layer_case(pn.Dense(35), (700, 1300), lambda x, b, w: x @ w + b),
    "dense of few rows": layer_case(pn.Dense(811), (19, 1301), lambda x, b, w: x @ w + b),
    "narrow dense of few rows": layer_case(pn.Dense(101, use_bias=False), (17, 10403), jnp.dot),
    "dense head": layer_case(pn.Dense(11), (101, 2611), lambda x, b, w: x @ w + b),
    "deep dense": layer_case(pn.Dense(389), (193, 2900), lambda x, b, w: x @ w + b),
    "group norm": layer_case(pn.GroupNorm(3), (5, 21, 19, 39), group_norm),
    "rms norm": layer_case(
        pn.RMSNorm(axes=2),
        (700, 4, 32),
        lambda x, s: x / jnp.sqrt((x * x).mean((1, 2), keepdims=True) + 1e-6) * s,
    ),
    "exact gelu": layer_case(
        [functools.partial(jax.nn.gelu, approximate=False)],
        (2**17,),
        lambda x: x * jax.scipy.stats.norm.cdf(x),
    ),
    "silu": layer_case([jax.nn.silu], (2**17,), lambda x: x / (1 + jnp.exp(-x))),
    "gru": layer_case(pn.GRU(43, reverse=True), (53, 7, 50), gru_backwards, lambda x: (x, LENGTHS)),
}
