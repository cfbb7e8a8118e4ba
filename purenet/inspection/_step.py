"""`compile_step`: the compiled training step, with its program, memory, timings and profile."""

import codecs
import dataclasses
import functools
import gzip
import json
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Set
from pathlib import Path
from typing import Any

import jax
import optax

from purenet import kernels
from purenet.core import check_count, for_device, key_from_seed
from purenet.inspection._summary import Table, rounded
from purenet.inspection._values import Listener
from purenet.layers import Layer, as_layer, watched_by
from purenet.train import Measure, TrainState, compiler_options, init_train_state, train_step

_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%?([\w.-]+) = .*? ([a-z][\w-]*)\((.*)$", re.MULTILINE)
_OP_NAME = re.compile(r'op_name="((?:[^"\\]|\\.)*)"')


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


@dataclasses.dataclass(frozen=True, repr=False)
class Profile(Table):
    """A step's time by layer. Print it, or leave it as a notebook cell's value."""

    trace: Path
    """The trace with paths, for Perfetto or chrome://tracing. JAX's own file lies next to it."""
    seconds: dict[str, dict[str, float]]
    """`{path: {"forward": ..., "backward": ...}}` for one step, the costliest first."""

    def _table(self) -> tuple[dict[str, Any], list[tuple[str, ...]], list[str]]:
        columns = {"Path": "left", "Forward ms": "right", "Backward ms": "right", "Share": "right"}
        total = sum(sum(parts.values()) for parts in self.seconds.values()) or 1
        rows = [
            (path, *(f"{1e3 * s:.3f}" for s in each.values()), f"{sum(each.values()) / total:.0%}")
            for path, each in self.seconds.items()
        ]
        return columns, rows, [f"Trace: {self.trace}"]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class CompiledStep:
    """`train_step`, compiled for one batch. `lowered` and `compiled` are JAX's own objects."""

    lowered: jax.stages.Lowered
    compiled: jax.stages.Compiled
    compile_seconds: float
    _arguments: tuple[TrainState, Any]
    _paths: Set[str]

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
        """Bytes on each device as XLA plans them, without donating the old train state.

        The keys are `arguments`, `outputs`, `temporaries`, `code` and `total`.
        """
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
        """Writes a trace of that many steps under `folder`, and adds up its ops by layer.

        An op that XLA fused from several layers counts for one of them. Work outside the layers
        shows as `(loss)`, `(optimizer)` and `(XLA's own)`. Ops can run side by side, so their sum
        can exceed the step's time. It is tested only on CPUs.
        """
        check_count("steps", steps)
        step, runs = self._warm_step(), Path(folder).expanduser() / "plugins" / "profile"
        runs.mkdir(parents=True, exist_ok=True)
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with tempfile.TemporaryDirectory(dir=runs) as scratch:
            with jax.profiler.trace(scratch, profiler_options=options):
                for number in range(steps):
                    with jax.profiler.StepTraceAnnotation("step", step_num=number):
                        step()
            [file] = Path(scratch).glob("plugins/profile/*/*.trace.json.gz")
            trace = json.loads(gzip.decompress(file.read_bytes()))
            seconds = _label(trace["traceEvents"], self.program, self._paths, steps)
            file.write_bytes(gzip.compress(json.dumps(trace).encode()))
            # JAX names a run by its second, which two short ones can share.
            run = file.parent.rename(runs / f"{file.parent.name}_{Path(scratch).name}")
        return Profile(run / file.name, seconds)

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
    loss: Measure,
    optimizer: optax.GradientTransformation,
    batch: tuple[Any, Any],
    *,
    train_state: TrainState | None = None,
    deterministic: bool = True,
    **options: Any,
) -> CompiledStep:
    """Compiles one `train_step` on `batch = (inputs, targets)`, to be looked at.

    `fit` runs many steps in each compiled call, so on a small model its steps are faster than this.

        step = pn.compile_step(model, loss, optimizer, (images[:128], labels[:128]))
        print(step, step.time(), step.profile("trace"), sep="\\n")

    Args:
        batch: arrays, or `ShapeDtypeStruct`s if the step need not run.
        train_state: by default, that of seed 0.
        deterministic: as in `fit`.
        **options: those of `train_step`.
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
    layers: set[str] = set()  # Their paths, for `profile`.
    listener = Listener(lambda path, _: layers.add(path), fuses=True)
    start = time.perf_counter()
    with watched_by(listener), kernels.determinism(deterministic):
        traced = step.trace(train_state, batch)
        lowered = traced.lower()
    flags = compiler_options(jax.default_backend(), deterministic=deterministic, jaxpr=traced.jaxpr)
    compiled = lowered.compile(flags or None)
    seconds = time.perf_counter() - start
    return CompiledStep(lowered, compiled, seconds, (train_state, batch), layers)


def _label(
    events: list[dict[str, Any]], program: str, paths: Set[str], steps: int
) -> dict[str, dict[str, float]]:
    """Puts each op's path into its name and arguments, and returns the seconds by path.

    JAX's trace names an op by its instruction alone, as `fusion.12`. The compiled `program` says
    which layer each instruction came from.
    """
    instructions = {name: (opcode, rest) for name, opcode, rest in _INSTRUCTION.findall(program)}
    # Inside a CUDA graph, an op goes by the name of its kernel.
    by_kernel = {re.sub(r"\W", "_", name): found for name, found in instructions.items()}
    seconds: dict[str, dict[str, float]] = {}
    for event in events:
        if event.get("ph") != "X" or "hlo_op" not in event.get("args", ()):
            continue
        found = instructions.get(event["args"]["hlo_op"]) or by_kernel.get(event["name"])
        opcode, rest = found or ("", "")
        path, direction = _origin(rest, paths)
        event["args"] |= {"layer": path, "pass": direction}
        event["name"] = f"{path}{' backward' if direction == 'backward' else ''}: {event['name']}"
        # A loop's time is that of the ops inside it, unless it is so small that XLA made it one op.
        if opcode not in ("while", "call", "conditional") or "xla_cpu_small_call" in rest:
            parts = seconds.setdefault(path, {"forward": 0.0, "backward": 0.0})
            parts[direction] += event["dur"] / 1e6 / steps
    return dict(sorted(seconds.items(), key=lambda item: -sum(item[1].values())))


def _origin(instruction: str, paths: Set[str]) -> tuple[str, str]:
    """The path and pass in a name like `jit(f)/transpose(jvp(model))/block/while/body/cell/mul`."""
    found = _OP_NAME.search(instruction)
    if found is None:
        return "(XLA's own)", "forward"
    # The program escapes its strings as C does. Merged instructions list several names.
    name = codecs.decode(found[1], "unicode_escape").encode("latin-1").decode()
    name = re.split(r";(?=jit\()", name)[0]
    path, in_model = "", False
    for part in name.split("/")[1:-1]:
        while wrapped := re.fullmatch(r"(?:jvp|transpose|vmap)\((.*)\)", part):
            part = wrapped[1]
        if not in_model:
            in_model = part == "model"
        elif (inner := f"{path}/{part}".removeprefix("/")) in paths:
            path = inner
    direction = "backward" if "transpose(jvp(" in name else "forward"
    if in_model:
        return path or "(model)", direction
    return "(loss)" if "jvp(" in name else "(optimizer)", direction
