"""SHA-256 of arrays by name. The digest of weights is API: stored runs hold it."""

import hashlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from purenet.core._variables import Variables


def weights_sha256(params: Variables, state: Variables) -> str:
    """A digest that is equal for two sets of weights just when every bit is.

    It covers each leaf's path, type, shape and bytes, in the order of the keys.

        pn.weights_sha256(result.params, result.state)
    """
    return tree_sha256({"params": params, "state": state})


def tree_sha256(tree: Any) -> str:
    return arrays_sha256((leaf_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree))


def arrays_sha256(named: Iterable[tuple[str, Any]]) -> str:
    digest = hashlib.sha256()
    for name, leaf in named:
        array = on_host(leaf)
        digest.update(f"{name} {array.dtype} {list(array.shape)}\n".encode())
        digest.update(raw_bytes(array))
    return digest.hexdigest()


def leaf_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def on_host(leaf: Any) -> np.ndarray:
    """A NumPy array in row-major order. A typed key gives its bits."""
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf, order="C")


def raw_bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
