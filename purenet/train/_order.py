"""Which examples each step of an epoch gets. The order is API: golden files pin it."""

import numpy as np

from purenet.core import permutation


def shuffled(count: int, *, seed: int, epoch: int) -> np.ndarray:
    """The row numbers in this epoch's order."""
    return permutation(count, f"order/{seed}/{epoch}")


def in_blocks(order: np.ndarray, batch_size: int, *, drop_remainder: bool) -> list[np.ndarray]:
    """Row numbers as (steps, batch) arrays: the full batches, then the short one if any."""
    order = order.astype(np.int32)
    full = len(order) // batch_size * batch_size
    blocks = [order[:full].reshape(-1, batch_size)]
    if not drop_remainder:
        blocks.append(order[full:][None])
    return [block for block in blocks if block.size]
