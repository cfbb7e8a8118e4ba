"""Bringing an epoch's batches to the device: all the data once, or a stream of chunks.

Both give the device loop an array of examples and the row numbers of each batch, so it runs the
same program on the same values whichever feeds it. A block is the row numbers of batches of one
size, as (steps, batch): an epoch has one of full batches, and perhaps one of the short last batch.
"""

import concurrent.futures
import dataclasses
import threading
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from purenet.core import Arrays, Examples, example_bytes
from purenet.train._devices import Devices

# Two chunks are alive at a time. An accelerator needs more steps to hide the cost of a dispatch.
_CPU_CHUNK_BYTES, _ACCELERATOR_CHUNK_BYTES = 2**23, 2**26
_MOST_CHUNK_STEPS = 256


class Chunk(NamedTuple):
    """The batches `data[rows[n]]`, for each n below `steps`. All have `size` examples."""

    data: Any
    rows: Any
    steps: int
    size: int


class Resident:
    """All the data lies on the device, and a chunk is a whole block."""

    def __init__(self, examples: Arrays) -> None:
        self._data = jax.block_until_ready(jax.device_put(examples.read(slice(None))))

    def blank(self, block: np.ndarray) -> Chunk:
        """A chunk of the shapes that `block` will give, to compile for."""
        return Chunk(self._data, block, 0, block.shape[1])

    def chunks(self, blocks: list[np.ndarray], done: int) -> Generator[Chunk, None, None]:
        """The batches of `blocks` but for the first `done`."""
        for block, first in _places(blocks, done):
            rows = jax.device_put(np.roll(block, -first, axis=0))
            yield Chunk(self._data, rows, len(block) - first, block.shape[1])


class Streamed:
    """A thread reads the next chunk while the device trains on this one."""

    def __init__(self, examples: Examples, devices: Devices) -> None:
        if isinstance(examples, Arrays):  # Else the thread would read rows through the device.
            tree = jax.tree.map(
                lambda a: np.asarray(a) if isinstance(a, jax.Array) else a, examples.tree
            )
            examples = dataclasses.replace(examples, tree=tree)
        self._examples, self._devices = examples, devices
        self._one, self._example_bytes = examples.shapes(1), example_bytes(examples)
        self._room = (
            _CPU_CHUNK_BYTES if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK_BYTES
        )

    def blank(self, block: np.ndarray) -> Chunk:
        return self._placed(self._read(block, block[:0], threading.Event()), block, 0)

    def chunks(self, blocks: list[np.ndarray], done: int) -> Generator[Chunk, None, None]:
        parts = [
            (block, block[start : start + self._capacity(block)])
            for block, first in _places(blocks, done)
            for start in range(first, len(block), self._capacity(block))
        ]
        dropped = threading.Event()
        with concurrent.futures.ThreadPoolExecutor(1, "purenet-prefetch") as thread:
            try:
                ahead = thread.submit(self._read, *parts[0], dropped) if parts else None
                for number, (block, batches) in enumerate(parts, 1):
                    assert ahead is not None
                    chunk = self._placed(ahead.result(), block, len(batches))
                    if number < len(parts):
                        ahead = thread.submit(self._read, *parts[number], dropped)
                    yield chunk
            finally:
                dropped.set()

    def _capacity(self, block: np.ndarray) -> int:
        """The steps that a chunk has room for."""
        step_bytes = max(1, self._example_bytes * block.shape[1])
        return max(1, min(self._room // step_bytes, len(block), _MOST_CHUNK_STEPS))

    def _read(self, block: np.ndarray, batches: np.ndarray, dropped: threading.Event) -> Any:
        """Leaves of shape (capacity, this process's share, ...). Steps past the last never run."""
        share = self._devices.share(block.shape[1])
        lead = self._capacity(block), share.stop - share.start
        ones, structure = jax.tree.flatten(self._one)
        chunk = [np.zeros((*lead, *one.shape[1:]), one.dtype) for one in ones]
        for step, rows in enumerate(batches):
            if dropped.is_set():
                break
            batch = jax.tree.leaves(self._examples.read(rows[share]))
            for whole, leaf in zip(chunk, batch, strict=True):
                whole[step] = leaf
        return jax.tree.unflatten(structure, chunk)

    def _placed(self, data: Any, block: np.ndarray, steps: int) -> Chunk:
        capacity, size = self._capacity(block), block.shape[1]
        if self._devices.mesh is not None:  # Whole batches are picked, so no row changes device.
            rows = self._devices.everywhere(np.arange(capacity, dtype=np.int32))
            return Chunk(self._devices.spread(data, size, axis=1), rows, steps, size)
        flat = jax.tree.map(lambda a: a.reshape(capacity * size, *a.shape[2:]), data)
        rows = np.arange(capacity * size, dtype=np.int32).reshape(capacity, size)
        return Chunk(jax.device_put(flat), jax.device_put(rows), steps, size)


Feed = Resident | Streamed


def feed_for(examples: Examples, devices: Devices, stream: bool | None) -> Feed:
    """`stream` is that of `fit`. A source, and any data on a mesh, is always streamed."""
    whole = fits_on_the_device(examples) if stream is None else not stream
    if whole and isinstance(examples, Arrays) and devices.mesh is None:
        return Resident(examples)
    return Streamed(examples, devices)


def fits_on_the_device(examples: Examples) -> bool:
    """Whether it is in memory, and would leave half of the device's memory to the model."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", np.inf)
    return examples.in_memory and example_bytes(examples) * examples.count <= limit / 2


def _places(blocks: list[np.ndarray], done: int) -> Iterator[tuple[np.ndarray, int]]:
    """Each block that has steps left, with the first of them."""
    for block in blocks:
        if done < len(block):
            yield block, max(done, 0)
        done -= len(block)
