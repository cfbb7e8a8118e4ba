"""Random orders from names. They are API: golden tests pin them."""

import hashlib

import numpy as np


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
