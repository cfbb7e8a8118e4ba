"""`compile_step`: the compiled training step, with its program, memory, timings and trace."""

import dataclasses
import functools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import optax

from purenet import kernels
from purenet.core import check_count, for_device, key_from_seed
from purenet.inspection._profile import Profile, record
from purenet.inspection._text import rounded
from purenet.layers import Layer
from purenet.layers.extend import Watcher, as_layer, watched_by
from purenet.train import TrainState, init_train_state, train_step
from purenet.train.extend import compiler_options


@dataclasses.dataclass(frozen=True, repr=False)
class Timings:
    """The wall time of each step, dispatch and the wait for its result included."""

    seconds: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __repr__(self) -> str:
        low, middle, high = (1e3 * s for s in (min(self.seconds), self.median, max(self.seconds)))
        return f"{middle:,.3f} ms a step (median of {len(self.seconds)}; {low:,.3f} to {high:,.3f})"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class CompiledStep:
    """`train_step`, compiled for one batch. `lowered` and `compiled` are JAX's own objects."""

    lowered: jax.stages.Lowered
    compiled: jax.stages.Compiled
    compile_seconds: float
    _arguments: tuple[TrainState, Any]
    _paths: frozenset[str]

    @property
    def stablehlo(self) -> str:
        """The program that XLA was given."""
        return self.lowered.as_text()

    @property
    def program(self) -> str:
        """The program that XLA made of it. Each instruction's `op_name` holds a layer's path."""
        return self.compiled.as_text() or ""

    @property
    def memory(self) -> dict[str, int]:
        """Bytes on each device, as XLA plans them. The old train state is not donated."""
        plan: Any = self.compiled.memory_analysis()
        parts = {
            "arguments": plan.argument_size_in_bytes,
            "outputs": plan.output_size_in_bytes,
            "temporaries": plan.temp_size_in_bytes,
            "code": plan.generated_code_size_in_bytes,
        }
        return parts | {"total": sum(parts.values())}

    def time(self, steps: int = 20) -> Timings:
        """Times that many steps after one to warm up. Each starts from the same train state."""
        check_count("steps", steps)
        step, seconds = self._warm_step(), []
        for _ in range(steps):
            start = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - start)
        return Timings(tuple(seconds))

    def profile(self, folder: str | os.PathLike[str], steps: int = 3) -> Profile:
        """Writes a trace of that many steps under `folder`, and adds up its ops by layer."""
        check_count("steps", steps)
        return record(self._warm_step(), steps, folder, self.program, self._paths)

    def __repr__(self) -> str:
        lines = [f"  {part:<12}{rounded(size, 'B'):>8}" for part, size in self.memory.items()]
        return "\n".join([f"Compiled in {self.compile_seconds:.2f} s. Memory a device:", *lines])

    def _warm_step(self) -> Callable[[], Any]:
        if any(isinstance(a, jax.ShapeDtypeStruct) for a in jax.tree.leaves(self._arguments)):
            raise TypeError("this step has shapes but no values to run on; compile it with arrays")
        arguments = jax.device_put(self._arguments, self.compiled.input_shardings[0])

        def step() -> Any:
            return jax.block_until_ready(self.compiled(*arguments))

        step()
        return step


def compile_step(
    model: Layer,
    loss: Callable[[Any, Any], Any],
    optimizer: optax.GradientTransformation,
    batch: tuple[Any, Any],
    *,
    train_state: TrainState | None = None,
    deterministic: bool = True,
    **options: Any,
) -> CompiledStep:
    """Compiles one `train_step` on `batch = (inputs, targets)`, to be looked at.

    `train_state` is by default that of seed 0. `deterministic` is that of `fit`, and the other
    options go to `train_step`.

        step = pn.compile_step(model, loss, optimizer, (images[:128], labels[:128]))
        print(step, step.time(), step.profile("trace"), sep="\\n")
    """
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise TypeError(f"batch must be a pair (inputs, targets), got {type(batch).__name__}")
    batch = for_device("batch", batch)
    if train_state is None:
        paths = {name: options[name] for name in ("frozen", "trainable") if name in options}
        params, state = as_layer(model).init(key_from_seed(0), batch[0])
        train_state = init_train_state(
            model, optimizer, batch[0], seed=0, params=params, state=state, **paths
        )
    step = jax.jit(functools.partial(train_step, model, loss, optimizer, **options))
    start = time.perf_counter()
    with watched_by(lister := _Lister()), kernels.determinism(deterministic):
        traced = step.trace(train_state, batch)
        lowered = traced.lower()
    wanted = compiler_options(
        jax.default_backend(), deterministic=deterministic, jaxpr=traced.jaxpr
    )
    return CompiledStep(
        lowered=lowered,
        compiled=lowered.compile(wanted or None),
        compile_seconds=time.perf_counter() - start,
        _arguments=(train_state, batch),
        _paths=frozenset(lister.paths),
    )


class _Lister(Watcher):
    """Collects the layers' paths while the step is traced, for `profile`."""

    fuses = True

    def __init__(self) -> None:
        super().__init__()
        self.paths: set[str] = set()

    def around(self, path: str, layer: Layer, forward: Callable[[Any], Any], x: Any) -> Any:
        self.paths.add(path)
        return forward(x)
