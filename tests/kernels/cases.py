"""A call of an op, and the comparison of any path with the float64 oracle."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purenet import kernels
from purenet.kernels._op import HAS_KERNELS
from tests.kernels import oracles

ON_GPU = jax.default_backend() == "gpu"
needs_kernels = pytest.mark.skipif(not HAS_KERNELS, reason="the kernels need jax 0.11.2")
SLOW_ON_A_CPU = [pytest.mark.slow] * (not ON_GPU)  # There the kernels are interpreted.
PALLAS = pytest.param("pallas", marks=[needs_kernels, *SLOW_ON_A_CPU])
PATHS = ["xla", "auto", PALLAS]


@dataclasses.dataclass(frozen=True)
class Case:
    op: str
    shapes: tuple
    options: tuple = ()
    dtype: str = "float32"

    def __str__(self):
        shapes = ["x".join(map(str, shape)) or "scalar" for shape in self.shapes]
        shapes = shapes if len(shapes) < 5 else [f"{len(shapes)}of{shapes[0]}"]
        options = [f"{name}={getattr(value, '__name__', value)}" for name, value in self.options]
        return "-".join([self.op, *shapes, *options, self.dtype]).replace(" ", "")

    def to(self, dtype):
        return dataclasses.replace(self, dtype=dtype)

    def function(self, module=kernels):
        function, options = getattr(module, self.op), dict(self.options)
        if self.op == "combine":
            return lambda *arrays: function(options["op"], *arrays)
        if "mask" in options:
            options["mask"] = np.random.default_rng(0).random(options["mask"]) < 0.7
        if self.op == "attention":
            return lambda *a: function(
                *a[:3], **dict(zip(["bias"], a[3:], strict=False)), **options
            )
        if "dropout" in options:
            options["dropout"] = options["dropout"], jax.random.key(7)
        return lambda *arrays: function(*arrays, **options)

    def arrays(self):
        """Values that the case's type holds exactly, in float64."""
        random = np.random.default_rng(0)
        step = dict(self.options).get("op")
        if self.op in ("max_pool", "conv_relu_pool") or step in ("max", "min"):
            # Full of ties, and so coarse that no rounding can move a winner.
            return [random.integers(-2, 3, shape) / 2 for shape in self.shapes]
        if self.op == "combine":
            arrays = [random.uniform(0.7, 1.3, shape) for shape in self.shapes]
        else:
            arrays = [random.normal(size=shape) for shape in self.shapes]
        return [np.asarray(a).astype(jnp.dtype(self.dtype)).astype(np.float64) for a in arrays]

    @property
    def tolerance(self):
        if self.dtype == "float32" and ON_GPU and self.op.startswith(("conv", "attention")):
            return 2e-3
        return {"float64": 1e-12, "float32": 1e-5, "bfloat16": 2e-2, "float16": 2e-3}[self.dtype]


def case(op, /, *shapes, **options):
    return Case(op, shapes, tuple(options.items()))


def weights(y):
    """A fixed cotangent of one sign, exact in every type."""
    return (np.arange(y.size).reshape(y.shape) * 7 % 13 / 8 + 0.5).astype(y.dtype)


def value_and_gradient(function, *arrays):
    def both(*arrays):
        y, pull_back = jax.vjp(function, *arrays)
        return y, pull_back(weights(y))

    return jax.jit(both)(*arrays)


def error(result, expected):
    """The norm of the difference over the norm of `expected`."""
    result, expected = np.asarray(result, np.float64), np.asarray(expected, np.float64)
    assert result.shape == expected.shape
    return np.linalg.norm(result - expected) / (np.linalg.norm(expected) or 1)


@functools.lru_cache(maxsize=16)
def _oracle(case, transform):
    """One program serves all of a case's paths and types, and runs too briefly to be optimised."""
    function = functools.partial(transform, case.function(oracles))
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def assert_matches_oracle(case, path, transform=value_and_gradient):
    with jax.enable_x64(True):
        expected = jax.device_get(_oracle(case.to("float64"), transform)(*case.arrays()))
    with jax.enable_x64(case.dtype == "float64"), kernels.implementation(path):
        arrays = (jax.device_put(array.astype(jnp.dtype(case.dtype))) for array in case.arrays())
        results = jax.device_get(transform(case.function(), *arrays))
    pairs = zip(jax.tree.leaves_with_path(results), jax.tree.leaves(expected), strict=True)
    for (where, result), wanted in pairs:
        assert result.dtype.name == case.dtype
        assert error(result, wanted) <= case.tolerance, (
            f"result {jax.tree_util.keystr(where)} of {case}"
        )
