"""The host's side of the device loop: it brings the batches, and calls it about once a second.

A feed has all the data on the device, or streams it in chunks. Both give the device loop an array
of examples and the row numbers of each batch, so it computes the same values whichever feeds it.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from purenet import kernels
from purenet.core import Arrays, Examples, Program, example_bytes, up_to_date
from purenet.kernels import checks_kernels
from purenet.train._device_loop import Constants, Rows, State, Step, compiler_options, run_steps
from purenet.train._devices import Devices
from purenet.train._plan import Plan, Span

# Long enough to hide the cost of a dispatch, short enough for the bar and for Ctrl-C.
_DISPATCH_SECONDS = 1.0
# On a CPU each dispatch gets its scratch memory anew from the system, which for a large batch costs
# half a step. So slow steps go several at a time.
_LEAST_STEPS, _LONGEST_SECONDS = 8, 4.0
# A larger state is donated, so that it exists once. A smaller one is not worth the first copy.
_MOST_KEPT_BYTES = 2**24
# Two chunks are alive at a time. An accelerator needs more steps to hide the cost of a dispatch.
_CPU_CHUNK_BYTES, _ACCELERATOR_CHUNK_BYTES = 2**23, 2**26
# Each dispatch costs as much as its chunk is long, since it makes a table of values for all of it.
_MOST_CHUNK_STEPS, _MOST_RESIDENT_STEPS = 256, 2**13


class Chunk(NamedTuple):
    """The batches `data[rows[n]]`, for each n from `start` to `stop`. All have `size` examples."""

    data: Rows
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
        room = _CPU_CHUNK_BYTES if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK_BYTES
        self._most_examples = room // max(1, example_bytes(examples))
        self._one = examples.shapes(1)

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
        return max(1, min(self._most_examples // block.shape[1], len(block), _MOST_CHUNK_STEPS))

    def _read(self, block: np.ndarray, batches: np.ndarray, dropped: threading.Event) -> Any:
        """Leaves of shape (capacity, this process's share, ...). Steps past the last never run."""
        share = self._devices.local_slice(block.shape[1])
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
            rows = Devices(self._devices.mesh).device_put(np.arange(capacity, dtype=np.int32))
            return Chunk(self._devices.shard_batch(data, size, axis=1), rows, 0, steps, size)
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


class Dispatcher:
    """One step's compiled programs, one for each size of batch. It keeps no state."""

    def __init__(
        self,
        plan: Plan,
        step: Step,
        state: State,
        constants: Constants,
        feed: Feed,
        loop: Callable[..., Any] = run_steps,
        note_kernels: Callable[..., None] | None = None,
    ) -> None:
        """Compiles. `note_kernels` gets a function that lists each op's path, and the programs."""
        options, started = plan.options, time.perf_counter()
        self._plan, self._feed, self._constants = plan, feed, constants
        self._inner_steps = step.inner_steps
        self._stride = options.steps_per_dispatch or step.inner_steps
        steps = functools.partial(loop, step)
        as_graph = options.cuda_graph and step.inner_steps > 1

        def run_loop(*arguments: Any) -> Any:
            with kernels.determinism(options.deterministic):
                return steps(*arguments)

        jitted = Program(run_loop).jitted
        state = plan.devices.device_put(state)
        leaves = jax.tree.leaves(state)
        is_compiled = not jax.config.values["jax_disable_jit"]
        is_large = sum(leaf.nbytes for leaf in leaves) > _MOST_KEPT_BYTES
        # A call that fails as a graph is made again, so it needs its arguments.
        self._donated = len(leaves) if is_large and is_compiled and not as_graph else 0
        zero = np.int32(0)
        by_size = {
            block.shape[-1]: (state, *feed.blank(block), zero, zero, constants)
            for block in plan.order.blocks(1)
        }

        def choices() -> list[kernels.Choice]:
            each = (kernels.explain(jitted, *arguments) for arguments in by_size.values())
            return list(dict.fromkeys(itertools.chain.from_iterable(each)))

        if checks_kernels():  # All at once, where the compiler would come upon one after another.
            choices()

        def build(traced: Any, arguments: tuple[Any, ...], cuda_graph: bool) -> Callable[..., Any]:
            flags = compiler_options(
                jax.default_backend(),
                deterministic=options.deterministic,
                cuda_graph=cuda_graph,
                jaxpr=traced.jaxpr,
            )
            program = Program(run_loop, flags, has_whole_sums=bool(plan.devices.replicas))
            return program.compile(traced, *arguments, donated=self._donated)

        # Under `jax.disable_jit`, a debugger can follow each op.
        self._programs: dict[int, Callable[..., Any]] = dict.fromkeys(by_size, steps)
        if is_compiled:
            for size, arguments in by_size.items():
                own = functools.partial(build, up_to_date(jitted.trace, *arguments), arguments)
                self._programs[size] = _graph_or_plain(own) if as_graph else own(False)
        self.compile_seconds = time.perf_counter() - started
        if note_kernels:
            note_kernels(choices, list(self._programs.values()))

    def dispatches(
        self, state: State, first: int, last: int, *, is_shared: bool = True
    ) -> Generator[tuple[State, np.ndarray], None, None]:
        """Trains from step `first` up to `last`. Yields the state and values: (steps, names).

        A dispatch may overwrite the state before it. So one that `is_shared` is first copied, leaf
        by leaf, and is freed on the way if it turns out that nobody holds it.
        """
        state, structure = jax.tree.flatten(self._plan.devices.device_put(state))
        for n in range(self._donated if is_shared else 0):
            state[n] = jax.block_until_ready(jax.device_put(state[n], may_alias=False))
        state = jax.tree.unflatten(structure, state)
        spans = self._plan.order.spans(first, last)
        with contextlib.closing(self._feed.chunks(spans)) as chunks:
            for data, rows, start, end, size in chunks:
                while start < end:
                    stop, started = min(start + self._stride, end), time.perf_counter()
                    bounds = np.int32(start), np.int32(stop)
                    state, values = jax.block_until_ready(
                        self._programs[size](state, data, rows, *bounds, self._constants)
                    )
                    self._note_pace(stop - start, time.perf_counter() - started)
                    yield state, np.asarray(values)[start:stop].astype(np.float64)
                    start = stop

    def _note_pace(self, steps: int, seconds: float) -> None:
        # A dispatch cut short by its chunk's end would understate the pace.
        if self._plan.options.steps_per_dispatch is None and steps == self._stride:
            rate = min(steps / max(seconds, 1e-6), 1e6)
            wanted = max(rate * _DISPATCH_SECONDS, min(_LEAST_STEPS, rate * _LONGEST_SECONDS))
            stride = max(1, int(wanted / self._inner_steps)) * self._inner_steps
            self._stride = int(self._plan.devices.all_gather(stride).min())


def _graph_or_plain(build: Callable[[bool], Callable[..., Any]]) -> Callable[..., Any]:
    """The program `build(True)`, with a CUDA graph, and from its first failure on `build(False)`.

    CUDA captures a graph only as the program runs, and not always in its first call. No argument is
    donated, so a call can be repeated. An error that the graph did not cause comes again.
    """
    graph: Callable[..., Any] | None = None
    plain, cause = functools.cache(lambda: build(False)), ""
    try:
        graph = build(True)
    except jax.errors.JaxRuntimeError as error:
        cause = repr(error)
        plain()

    def run(*arguments: Any) -> Any:
        nonlocal graph, cause
        if graph is not None:
            try:
                return jax.block_until_ready(graph(*arguments))
            except jax.errors.JaxRuntimeError as error:
                graph, cause = None, repr(error)
        results = jax.block_until_ready(plain()(*arguments))
        if cause:
            warnings.warn(
                f"The training steps failed as a CUDA graph ({cause[:200]}), so they go on without "
                "one. Pass cuda_graph=False to skip the attempt.",
                RuntimeWarning,
                stacklevel=2,
            )
            cause = ""
        return results

    return run
