"""What a seed draws: keys, orders, dropout masks and initial weights.

All of it is API, and golden files pin it. Every key is Threefry and is made by `fold_in` alone,
which none of JAX's global flags changes.
"""

import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from purenet.core._arrays import check_seed, wide
from purenet.core.jaxprs import is_analysed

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


def permutation(count: int, name: str) -> np.ndarray:
    """An order of `range(count)` that depends on its arguments alone, on any NumPy or JAX.

    It sorts the outputs of SplitMix64, which are all different, so no tie is left to the sort.
    """
    digest = hashlib.sha256(name.encode()).digest()
    start = np.uint64(int.from_bytes(digest[:8], "big"))
    bits = start + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.argsort(bits ^ (bits >> np.uint64(31)))


LEVELS = 2**16


@dataclasses.dataclass(frozen=True)
class Drop:
    """Drops the elements whose hash is among the lowest `levels` of 2**16."""

    levels: int

    @classmethod
    def at(cls, rate: float) -> "Drop":
        return cls(min(round(float(rate) * LEVELS), LEVELS - 1))

    @property
    def scale(self) -> float:
        return LEVELS / (LEVELS - self.levels)

    def scaled(self, x: jax.Array) -> jax.Array:
        return (x.astype(wide(x.dtype)) * self.scale).astype(x.dtype)

    def keeps(self, index: Any, key_words: Sequence[Any]) -> Any:
        """Whether the elements with these flat indices stay.

        Four multiplications an element, against Threefry's twenty rounds. Being elementwise on
        uint32, they give the same bits on every device and sharding, in a kernel too. A round is
        Chris Wellons's public-domain "lowbias32" finaliser.
        """
        bits = index
        for word in key_words:
            bits ^= word
            bits = (bits ^ (bits >> 16)) * np.uint32(0x7FEB352D)
            bits = (bits ^ (bits >> 15)) * np.uint32(0x846CA68B)
            bits ^= bits >> 16
        return bits >> 16 >= self.levels

    def mask(self, draws: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Which elements of an array of `shape` stay, given its `draws_for`."""
        first, *words = (draws[:, n : n + 1] for n in range(3))
        within = lax.iota(jnp.uint32, math.prod(shape[1:]))[None]
        return self.keeps(first + within, words).reshape(shape)


def draws_for(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """For each example, the flat index of its first element and the key's two words: (batch, 3).

    So an op that gets only some examples, as on one of many devices, still has their masks.
    """
    rows, column = (lax.broadcasted_iota(jnp.uint32, (shape[0], 3), axis) for axis in (0, 1))
    first = rows * jnp.asarray(math.prod(shape[1:]), jnp.uint32)
    # In this form XLA derives the keys of all layers in one launch.
    return jnp.where(column == 0, first, jnp.pad(jax.random.key_data(key), (1, 0))[None])


Initializer = Callable[[jax.Array, Any, Any], Any]
"""`init(key, shape, dtype) -> array`, as in `jax.nn.initializers`."""

_MASS = math.erf(math.sqrt(2))  # Of a standard normal within two deviations.
_DEVIATION = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / _MASS)  # Of that part.


def lecun_normal(key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
    """A normal cut at two deviations and scaled to variance 1 / fan-in, as Flax's default is."""
    fan_in = max(math.prod(shape[:-1]), 1)
    scale = math.sqrt(2 / fan_in) / _DEVIATION
    # A flat draw has the same values, and compiles in a third of the time. A huge one keeps its
    # axes, along which a mesh may split it. So does the trace by which a stored run is recognised.
    drawn = (math.prod(shape),) if math.prod(shape) <= 2**22 and not is_analysed() else shape
    return (jax.lax.erf_inv(_uniform(key, drawn) * _MASS) * scale).astype(dtype).reshape(shape)


def embedding_normal(key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
    """A normal of variance 1 / features, as Flax's default for embeddings is."""
    return (jax.lax.erf_inv(_uniform(key, shape)) * math.sqrt(2 / shape[-1])).astype(dtype)


def orthogonal(key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
    """A square orthogonal matrix, each as likely as any other."""
    normal = jax.lax.erf_inv(_uniform(key, shape))
    if not is_analysed():
        return _gram_schmidt(normal.T).T.astype(dtype)
    q, r = jnp.linalg.qr(normal)  # The plain form, by which a stored run is recognised.
    return jnp.where(jnp.diagonal(r)[None] < 0, -q, q).astype(dtype)


@jax.jit
def _gram_schmidt(rows: jax.Array) -> jax.Array:
    """Makes the rows orthonormal, from the first on. LAPACK's QR has other bits on each processor.

    It takes them in blocks, so that most of the work is matrix products, and each block twice,
    since the second pass removes what rounding left of the earlier rows.
    """
    count, size = len(rows), 32
    dot = functools.partial(jnp.matmul, precision="highest")
    blocks = jnp.pad(rows, [(0, -count % size), (0, 0)]).reshape(-1, size, rows.shape[1])

    def add_row(done: jax.Array, numbered: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        number, row = numbered
        for _ in range(2):
            row -= dot(dot(done, row), done)
        length = jnp.sqrt(jnp.sum(row * row))
        return done.at[number].set(row / jnp.where(length > 0, length, 1)), None

    def add_block(turn: jax.Array, both: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        (done, last), number, is_second = both, turn // 2, turn % 2 == 1
        block, earlier = jnp.where(is_second, last, blocks[number]), lax.collapse(done, 0, 2)
        block -= dot(dot(block, earlier.T), earlier)
        block, _ = lax.scan(add_row, jnp.zeros_like(block), (jnp.arange(size), block))
        return done.at[number].set(jnp.where(is_second, block, 0)), block

    done, _ = lax.fori_loop(0, 2 * len(blocks), add_block, (jnp.zeros_like(blocks), blocks[0]))
    return lax.collapse(done, 0, 2)[:count]


def _uniform(key: jax.Array, shape: Sequence[int]) -> jax.Array:
    """The odd multiples of 2**-24 in (-1, 1): symmetric, and exact in float32.

    It starts from raw bits because JAX has flags that change how bits become floats, and a seed
    must keep its weights when their defaults move.
    """
    bits = jax.random.bits(key, tuple(shape), jnp.uint32)
    return (((bits >> 7) | 1).astype(jnp.int32) - 2**24).astype(jnp.float32) * 2.0**-24
