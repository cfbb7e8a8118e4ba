"""The host's side of the device loop: it compiles it, and calls it about once a second."""

import contextlib
import functools
import time
from collections.abc import Callable, Generator, Mapping
from typing import Any

import jax
import numpy as np

from purenet import kernels
from purenet.core import up_to_date
from purenet.kernels.extend import checks_kernels, trace_for_both
from purenet.train._compile import graph_or_plain, program
from purenet.train._device_loop import Step, run_steps
from purenet.train._feed import Feed
from purenet.train._plan import Plan

# Long enough to hide the cost of a dispatch, short enough for the bar and for Ctrl-C.
_DISPATCH_SECONDS = 1.0
# On a CPU each dispatch gets its scratch memory anew from the system, which for a large batch costs
# half a step. So slow steps go several at a time.
_LEAST_STEPS, _LONGEST_SECONDS = 8, 4.0
# A larger state is donated, so that it exists once. A smaller one is not worth the first copy.
MOST_KEPT_BYTES = 2**24


class Dispatcher:
    """One step's compiled programs, one for each size of batch."""

    def __init__(
        self,
        plan: Plan,
        step: Step,
        state: Any,
        frozen: Mapping[str, Any],
        feed: Feed,
        loop: Callable[..., Any] = run_steps,
    ) -> None:
        options, started = plan.options, time.perf_counter()
        self._plan, self._feed, self._inner_steps = plan, feed, step.inner_steps
        self._frozen = frozen
        self._stride = options.steps_per_dispatch or step.inner_steps
        steps, as_graph = functools.partial(loop, step), options.cuda_graph and step.inner_steps > 1

        def run_loop(*arguments: Any) -> Any:
            with kernels.determinism(options.deterministic):
                return steps(*arguments)

        whole = program(run_loop, deterministic=options.deterministic)
        self._jitted, state, zero = whole.jitted, plan.devices.placed(state), np.int32(0)
        leaves, is_compiled = jax.tree.leaves(state), not jax.config.values["jax_disable_jit"]
        is_large = sum(leaf.nbytes for leaf in leaves) > MOST_KEPT_BYTES
        # A call that fails as a graph is made again, so it needs its arguments.
        self._donated = len(leaves) if is_large and is_compiled and not as_graph else 0
        self._arguments = {
            block.shape[-1]: (state, *feed.blank(block), zero, zero, frozen)
            for block in plan.order.blocks(1)
        }
        if checks_kernels():  # All at once, where the compiler would come upon one after another.
            self.choices()
        explained = checks_kernels() or options.run_dir is not None
        trace = functools.partial(trace_for_both, whole.jitted) if explained else whole.jitted.trace

        def compiled(arguments: tuple[Any, ...]) -> Any:
            if not is_compiled:  # A debugger can then follow each op.
                return steps
            traced = up_to_date(trace, *arguments)

            def build(cuda_graph: bool) -> Callable[..., Any]:
                how = {"deterministic": options.deterministic, "cuda_graph": cuda_graph}
                own = program(run_loop, jaxpr=traced.jaxpr, **how)
                return own.compile(traced, *arguments, donated=self._donated)

            return graph_or_plain(build) if as_graph else build(False)

        self._programs = {size: compiled(given) for size, given in self._arguments.items()}
        self.compile_seconds = time.perf_counter() - started

    def forget_state(self) -> None:
        """Lets go of the state that it was compiled for. `choices` then no longer works."""
        self._arguments = {}

    def choices(self) -> list[kernels.Choice]:
        """The path that each op of the step takes."""
        explained = (kernels.explain(self._jitted, *given) for given in self._arguments.values())
        return list(dict.fromkeys(choice for choices in explained for choice in choices))

    def dispatches(
        self, state: Any, first: int, last: int, *, is_shared: bool = True
    ) -> Generator[tuple[Any, np.ndarray], None, None]:
        """Trains from step `first` up to `last`. Yields the state and values: (steps, names).

        A dispatch may overwrite the state before it. So one that `is_shared` is first copied, leaf
        by leaf, and is freed on the way if it turns out that nobody holds it.
        """
        state, structure = jax.tree.flatten(self._plan.devices.placed(state))
        for n in range(self._donated if is_shared else 0):
            state[n] = jax.block_until_ready(jax.device_put(state[n], may_alias=False))
        state, spans = jax.tree.unflatten(structure, state), self._plan.order.spans(first, last)
        with contextlib.closing(self._feed.chunks(spans)) as chunks:
            for data, rows, start, end, size in chunks:
                while start < end:
                    stop, started = min(start + self._stride, end), time.perf_counter()
                    bounds = np.int32(start), np.int32(stop)
                    state, values = jax.block_until_ready(
                        self._programs[size](state, data, rows, *bounds, self._frozen)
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
            self._stride = int(self._plan.devices.gathered(stride).min())
