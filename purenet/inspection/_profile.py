"""A profiler trace whose ops carry layer paths.

On a CPU, JAX's trace names an op by its instruction alone, as `fusion.12`. The compiled program
says which layer each instruction came from, so the two are joined here.
"""

import codecs
import collections
import dataclasses
import gzip
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Set
from pathlib import Path
from typing import Any

import jax

from purenet.inspection import _text
from purenet.text import printable

_HEADER = ("Path", "Forward ms", "Backward ms", "Share")
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%?([\w.-]+) = .*? ([a-z][\w-]*)\((.*)$", re.MULTILINE)
_OP_NAME = re.compile(r'op_name="((?:[^"\\]|\\.)*)"')
_HOLDS_OTHERS = ("while", "call", "conditional")  # Their time is that of the ops inside them.
_UNNAMED = ("(XLA's own)", "forward")


@dataclasses.dataclass(frozen=True, repr=False)
class Profile:
    """A step's time by layer. Print it, or leave it as a notebook cell's value."""

    trace: Path
    """The trace with paths, for Perfetto or chrome://tracing."""
    seconds: dict[str, dict[str, float]]
    """`{path: {"forward": ..., "backward": ...}}` for one step, the costliest first."""

    def __repr__(self) -> str:
        trace = printable(f"Trace: {self.trace}", sys.stdout)
        return f"{_text.text_table(_HEADER, self._cells(), 3)}\n\n{trace}"

    def _repr_html_(self) -> str:
        return _text.html_table(_HEADER, self._cells(), 3, [f"Trace: {self.trace}"])

    def _cells(self) -> list[tuple[str, ...]]:
        total = sum(sum(parts.values()) for parts in self.seconds.values()) or 1
        return [
            (
                path,
                *(f"{1e3 * s:.3f}" for s in parts.values()),
                f"{sum(parts.values()) / total:.0%}",
            )
            for path, parts in self.seconds.items()
        ]


def record(
    step: Callable[[], Any],
    steps: int,
    folder: str | os.PathLike[str],
    program: str,
    paths: Set[str],
) -> Profile:
    """Traces `steps` calls into `folder`. `program` is the compiled step's text."""
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as scratch:
        with jax.profiler.trace(scratch, profiler_options=options):
            for number in range(steps):
                with jax.profiler.StepTraceAnnotation("step", step_num=number):
                    step()
        [found] = Path(scratch).glob("plugins/profile/*/*.trace.json.gz")
        trace = json.loads(gzip.decompress(found.read_bytes()))
        seconds = _label(trace["traceEvents"], program, paths, steps)
        found.write_bytes(gzip.compress(json.dumps(trace).encode()))
        # JAX names a run by its second, which two short ones can share.
        runs = folder / "plugins" / "profile"
        runs.mkdir(parents=True, exist_ok=True)
        run = tempfile.mkdtemp(prefix=f"{found.parent.name}_", dir=runs)
        shutil.copytree(found.parent, run, dirs_exist_ok=True)
    return Profile(Path(run, found.name), seconds)


def _label(
    events: list[dict[str, Any]], program: str, paths: Set[str], steps: int
) -> dict[str, dict[str, float]]:
    """Puts each op's path into its name and arguments, and returns the seconds by path."""
    instructions = {
        # A small loop is compiled into one op, whose insides the trace does not show.
        name: (opcode in _HOLDS_OTHERS and "xla_cpu_small_call" not in rest, _origin(rest, paths))
        for name, opcode, rest in _INSTRUCTION.findall(program)
    }
    # Inside a CUDA graph, an op goes by the name of its kernel.
    kernels = {re.sub(r"\W", "_", name): found for name, found in instructions.items()}
    seconds: dict[str, dict[str, float]] = collections.defaultdict(
        lambda: {"forward": 0.0, "backward": 0.0}
    )
    for event in events:
        if event.get("ph") == "X" and "hlo_op" in event.get("args", ()):
            found = instructions.get(event["args"]["hlo_op"]) or kernels.get(event["name"])
            holds_others, (path, direction) = found or (False, _UNNAMED)
            event["args"] |= {"layer": path, "pass": direction}
            event["name"] = f"{path}{' backward' * (direction == 'backward')}: {event['name']}"
            if not holds_others:
                seconds[path][direction] += event["dur"] / 1e6 / steps
    return dict(sorted(seconds.items(), key=lambda item: -sum(item[1].values())))


def _origin(instruction: str, paths: Set[str]) -> tuple[str, str]:
    """The path and pass in a name like `jit(f)/transpose(jvp(model))/block/while/body/cell/mul`."""
    found = _OP_NAME.search(instruction)
    if found is None:
        return _UNNAMED
    # The program escapes its strings as C does. Merged instructions list several names.
    name = codecs.decode(found[1], "unicode_escape").encode("latin-1").decode()
    name, path, in_model = re.split(r";(?=jit\()", name)[0], "", False
    for part in name.split("/")[1:-1]:
        while wrapped := re.fullmatch(r"(?:jvp|transpose|vmap)\((.*)\)", part):
            part = wrapped[1]
        if not in_model:
            in_model = part == "model"
        elif (inner := f"{path}/{part}".removeprefix("/")) in paths:
            path = inner
    if not path:
        path = "(model)" if in_model else "(loss)" if "jvp(" in name else "(optimizer)"
    return path, "backward" if "transpose(jvp(" in name else "forward"
