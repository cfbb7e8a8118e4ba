"""Bringing batches to the device: all the data once, or a stream of chunks.

Both give the device loop an array of examples and the row numbers of each batch, so it runs the
same program on the same values whichever feeds it.
"""

import concurrent.futures
import dataclasses
import threading
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from purenet.core import Arrays, Examples, example_bytes
from purenet.train._devices import Devices
from purenet.train._order import Span

# Two chunks are alive at a time. An accelerator needs more steps to hide the cost of a dispatch.
_CPU_CHUNK_BYTES, _ACCELERATOR_CHUNK_BYTES = 2**23, 2**26
# Each dispatch costs as much as its chunk is long, since it makes a table of values for all of it.
_MOST_CHUNK_STEPS, _MOST_RESIDENT_STEPS = 256, 2**13


class Chunk(NamedTuple):
    """The batches `data[rows[n]]`, for each n from `start` to `stop`. All have `size` examples."""

    data: Any
    rows: Any
    start: int
    stop: int
    size: int


class Resident:
    """All the data lies on the device, and a chunk is a block or a long part of one."""

    def __init__(self, examples: Arrays) -> None:
        self._data = jax.block_until_ready(jax.device_put(examples.read(slice(None))))

    def blank(self, block: np.ndarray) -> tuple[Any, Any]:
        """Data and rows of the shapes that `block` will give, to compile for."""
        return self._data, block[:_MOST_RESIDENT_STEPS]

    def chunks(self, spans: Iterable[Span]) -> Generator[Chunk, None, None]:
        for block, start, stop in spans:
            length = min(len(block), _MOST_RESIDENT_STEPS)
            for begin in range(start, stop, length):
                first = min(begin, len(block) - length)  # Every chunk has the same shape.
                rows, end = jax.device_put(block[first : first + length]), min(begin + length, stop)
                yield Chunk(self._data, rows, begin - first, end - first, block.shape[-1])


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

    def blank(self, block: np.ndarray) -> tuple[Any, Any]:
        return self._placed(self._read(block, block[:0], threading.Event()), block, 0)[:2]

    def chunks(self, spans: Iterable[Span]) -> Generator[Chunk, None, None]:
        parts = (
            (block, block[first : min(first + self._capacity(block), stop)])
            for block, start, stop in spans
            for first in range(start, stop, self._capacity(block))
        )
        dropped = threading.Event()
        with concurrent.futures.ThreadPoolExecutor(1, "purenet-prefetch") as thread:
            reads = ((thread.submit(self._read, *part, dropped), *part) for part in parts)
            try:
                ahead = next(reads, None)
                while ahead:
                    chunk = self._placed(ahead[0].result(), ahead[1], len(ahead[2]))
                    ahead = next(reads, None)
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
            return Chunk(self._devices.spread(data, size, axis=1), rows, 0, steps, size)
        flat = jax.tree.map(lambda a: a.reshape(capacity * size, *a.shape[2:]), data)
        rows = np.arange(capacity * size, dtype=np.int32).reshape(capacity, size)
        return Chunk(jax.device_put(flat), jax.device_put(rows), 0, steps, size)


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
