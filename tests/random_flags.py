"""JAX's global flags that change what its own generators draw, and must not change ours."""

import contextlib

import jax
import pytest

FLAGS = {
    "defaults": contextlib.nullcontext,
    "x64": lambda: jax.enable_x64(True),
    "old threefry": lambda: jax.threefry_partitionable(False),
    "rbg": lambda: jax.default_prng_impl("rbg"),
}


def for_each_flag(flags=FLAGS, *, slow=()):
    """Gives a test the argument `flag`, to use as `with flag():`."""
    cases = [
        pytest.param(flag, id=name, marks=[pytest.mark.slow] if name in slow else [])
        for name, flag in flags.items()
    ]
    return pytest.mark.parametrize("flag", cases)
