"""SHA-256 of arrays by name. The digest of weights is API: stored runs hold it."""

import contextlib
import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np

from purenet.core._variables import Variables, leaf_name

_BLOCK_BYTES = 2**24
_T = TypeVar("_T")


def weights_sha256(params: Variables, state: Variables) -> str:
    """A digest that is equal for two sets of weights just when every bit is.

    It covers each leaf's path, type, shape and bytes, in the order of the keys. Of weights that
    are split over many processes, all must ask for it together.

        pn.weights_sha256(result.params, result.state)
    """
    return tree_sha256({"params": params, "state": state})


def tree_sha256(tree: Any) -> str:
    return arrays_sha256((leaf_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree))


def arrays_sha256(named: Iterable[tuple[str, Any]]) -> str:
    digest = hashlib.sha256()
    for name, leaf in named:
        array: Any = leaf if is_split(leaf) else on_host(leaf)
        digest.update(f"{name} {array.dtype} {list(array.shape)}\n".encode())
        for block in _blocks(array) if is_split(array) else [array]:
            digest.update(raw_bytes(block))
    return digest.hexdigest()


def in_background(function: Callable[[], _T], *, now: bool = False) -> Future[_T]:
    """Calls it in a thread, or `now` in this one. Python goes on while a thread hashes."""
    if now:
        future: Future[_T] = Future()
        future.set_result(function())
        return future
    thread = ThreadPoolExecutor(1, "purenet-digest")
    future = thread.submit(function)
    thread.shutdown(wait=False)
    return future


def is_split(leaf: Any) -> bool:
    """Whether it is an array of numbers of which each device of a mesh holds only a part."""
    on_mesh = isinstance(leaf, jax.Array) and isinstance(leaf.sharding, jax.NamedSharding)
    return on_mesh and leaf.size > 0 and not (leaf.is_fully_replicated or is_key(leaf))


def _blocks(array: Any) -> Iterator[np.ndarray]:
    """Yields the bits some rows at a time, so that no device or host holds a large array whole."""
    count, own = len(array), array.sharding.mesh
    mesh = jax.sharding.Mesh(own.devices, own.axis_names)  # With automatic axes.
    array = jax.device_put(array, jax.NamedSharding(mesh, array.sharding.spec))
    size = math.ceil(count / math.ceil(array.nbytes / _BLOCK_BYTES))
    for start in range(0, count, size):
        rows = np.minimum(np.arange(start, start + size, dtype=np.int32), count - 1)
        with jax.set_mesh(mesh):
            block = _replicated_rows(array, rows, mesh)
        yield on_host(block)[: count - start]


@functools.partial(jax.jit, static_argnums=2)
def _replicated_rows(array: jax.Array, rows: jax.Array, mesh: Any) -> jax.Array:
    # The devices' parts are joined by a sum, which would turn a float's -0 into 0.
    bits = array.view(f"uint{8 * min(array.dtype.itemsize, 4)}")
    return jax.lax.with_sharding_constraint(bits[rows], jax.NamedSharding(mesh, jax.P()))


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def on_host(leaf: Any) -> np.ndarray:
    """A NumPy array in row-major order. A typed key gives its bits."""
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf, order="C")


def raw_bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def away_from_other_meshes(tree: Any) -> contextlib.AbstractContextManager[Any]:
    """Weights that `fit` has split are on its mesh, and JAX refuses them under the caller's."""
    meshes = {a.sharding.mesh.abstract_mesh for a in jax.tree.leaves(tree) if is_split(a)}
    is_other = meshes and jax.sharding.get_abstract_mesh() not in meshes
    return jax.set_mesh(None) if is_other else contextlib.nullcontext()
