"""Ways to run tiny layers without long compilations."""

import jax
import numpy as np

KEY = jax.random.key(0)


def quickly(function):
    """`jax.jit` with little optimization, which would take far longer than these programs run."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def random_params(shapes):
    """No zero biases or unit scales, which hide mistakes. Every float type holds them exactly."""
    random = np.random.default_rng(1)
    return jax.tree.map(lambda a: np.float32(random.integers(-96, 97, a.shape) / 128), shapes)


def params_for(layer, x):
    return random_params(jax.eval_shape(layer.init, KEY, x)[0])


def shapes_by_path(params, state):
    leaves = jax.tree.leaves_with_path({"params": params, "state": state})
    return [
        f"{jax.tree_util.keystr(path, simple=True, separator='/')} {leaf.shape}"
        for path, leaf in leaves
    ]
