"""Which examples each step of an epoch gets. The order is API: golden files pin it."""

import hashlib

import numpy as np


def shuffled(count: int, *, seed: int, epoch: int) -> np.ndarray:
    """A permutation that depends on its arguments alone, on any version of NumPy or JAX.

    It sorts the outputs of SplitMix64, which are all different, so no tie is left to the sort.
    """
    digest = hashlib.sha256(f"order/{seed}/{epoch}".encode()).digest()
    start = np.uint64(int.from_bytes(digest[:8], "big"))
    bits = start + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.argsort(bits ^ (bits >> np.uint64(31)))


def in_blocks(order: np.ndarray, batch_size: int, *, drop_remainder: bool) -> list[np.ndarray]:
    """Row numbers as (steps, batch) arrays: the full batches, then the short one if any."""
    order = order.astype(np.int32)
    full = len(order) // batch_size * batch_size
    blocks = [order[:full].reshape(-1, batch_size)]
    if not drop_remainder:
        blocks.append(order[full:][None])
    return [block for block in blocks if block.size]
