"""Random keys from seeds and names. What these functions return is API: golden files pin it.

Every key is Threefry and is made by `fold_in` alone, which none of JAX's global flags changes.
"""

import contextlib
import contextvars
import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from purenet.core._checks import check_seed

_THREEFRY = "threefry2x32"
_in_use: contextvars.ContextVar["Keyring | None"] = contextvars.ContextVar("keyring", default=None)


@dataclasses.dataclass(frozen=True)
class Keyring:
    """A key, with the keys of some of its paths derived beforehand."""

    key: jax.Array
    ready: Mapping[tuple[str, ...], jax.Array] = dataclasses.field(default_factory=dict)
    missed: set[tuple[str, ...]] = dataclasses.field(default_factory=set)
    """The paths that were asked for while it was in use, and were not ready."""

    @contextlib.contextmanager
    def in_use(self) -> Iterator[jax.Array]:
        """Gives the key, whose paths `fold_names` now looks up first."""
        token = _in_use.set(self)
        try:
            yield self.key
        finally:
            _in_use.reset(token)


def key_from_seed(seed: int) -> jax.Array:
    """What `jax.random.key(seed)` gives under JAX's default flags."""
    return jax.random.wrap_key_data(jnp.array([0, check_seed(seed)], jnp.uint32), impl=_THREEFRY)


def as_threefry(key: Any) -> jax.Array:
    """A typed Threefry key from any single JAX key, typed or raw."""
    dtype = getattr(key, "dtype", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        if key.shape != ():
            raise ValueError(f"key must be one key, got {key.shape} of them; use jax.vmap for many")
    elif dtype == jnp.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key, impl=_THREEFRY if key.shape == (2,) else None)
    else:
        got = repr(key) if dtype is None else f"an array of {dtype} with shape {key.shape}"
        raise TypeError(f"key must be a JAX key, such as jax.random.key(0), got {got}")
    if jax.random.key_impl(key) == _THREEFRY:
        return key
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl=_THREEFRY)


def fold_names(key: jax.Array, *names: str) -> jax.Array:
    """The key of a path. It depends on no other path, and on no order of calls."""
    if (ring := _in_use.get()) and key is ring.key:
        if names in ring.ready:
            return ring.ready[names]
        ring.missed.add(names)
    for name in names:
        word = int.from_bytes(hashlib.sha256(name.encode()).digest()[:4], "big")
        key = jax.random.fold_in(key, jnp.uint32(word))
    return key
