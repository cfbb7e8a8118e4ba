"""Which examples each step gets. The order is API: golden files pin it."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from purenet.core import permutation


class Span(NamedTuple):
    """The batches `block[start:stop]`. A block is row numbers, as (steps, batch)."""

    block: np.ndarray
    start: int
    stop: int


@dataclasses.dataclass(kw_only=True)
class Order:
    """Epoch after epoch. A step's batch follows from its number alone, which counts from 0."""

    count: int
    batch_size: int
    seed: int
    shuffle: bool
    drop_remainder: bool

    def __post_init__(self) -> None:
        self._newest: tuple[int, list[np.ndarray]] = 0, []

    @property
    def steps_an_epoch(self) -> int:
        full, rest = divmod(self.count, self.batch_size)
        return full + bool(rest and not self.drop_remainder)

    def rows(self, epoch: int) -> np.ndarray:
        """The row numbers in this epoch's order. Epochs count from 1."""
        if not self.shuffle:
            return np.arange(self.count, dtype=np.int32)
        return permutation(self.count, f"order/{self.seed}/{epoch}").astype(np.int32)

    def blocks(self, epoch: int) -> list[np.ndarray]:
        """The full batches, then the short one if there is any."""
        rows, full = self.rows(epoch), self.count // self.batch_size * self.batch_size
        blocks = [rows[:full].reshape(-1, self.batch_size), rows[full:][None]]
        return [block for block in blocks[: 1 if self.drop_remainder else 2] if block.size]

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        while start < stop:
            before, place = divmod(start, self.steps_an_epoch)
            if self._newest[0] != before + 1:  # Many records may fall into one epoch.
                self._newest = before + 1, self.blocks(before + 1)
            full, *short = self._newest[1]
            block, first = (full, place) if place < len(full) else (short[0], 0)
            steps = min(len(block) - first, stop - start)
            yield Span(block, first, first + steps)
            start += steps

    def sizes(self, start: int, stop: int) -> np.ndarray:
        """The examples in the batch of each of these steps."""
        places = np.arange(start, stop) % self.steps_an_epoch
        return np.minimum(self.batch_size, self.count - places * self.batch_size)


class Endless(Order):
    """The order of `Batches`, which never repeats. An epoch is just `count` more examples."""

    def rows(self, epoch: int) -> np.ndarray:
        return np.arange((epoch - 1) * self.count, epoch * self.count)
