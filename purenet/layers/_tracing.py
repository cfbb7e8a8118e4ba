"""A model's inference pass: checked for compiling, or as a flat list of JAX operations."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, Literal

from purenet import core
from purenet.core import Path, Variables, jaxprs, leaves_by_path
from purenet.layers._call import Watcher, watched_by
from purenet.layers._layer import Layer, LayerLike, apply_and_track, as_layer
from purenet.text import printable

_MOST_NAMES = 8


def infer(
    model: Layer, params: Variables, state: Variables | None, x: Any, key: jax.Array | None = None
) -> tuple[Any, Variables]:
    """`apply` at inference, to be compiled. It refuses spare leaves, and noise from no key."""
    if type(model).apply is not Layer.apply:  # Training goes through the model's own too.
        return model.apply(params, state, x, train=False, key=key)
    arguments = model, params, state, x, False, key
    y, after, used = core.without_global_draws("the model", apply_and_track, *arguments)
    if spare := _paths({"params": params, "state": state}) - used:
        # Only `init` knows the leaves that are read in training alone, or under a transform.
        try:
            made = jax.eval_shape(lambda: model.init(jax.random.key(0), x))
        except Exception:
            return y, after  # The model trains on other inputs than these.
        spare -= _paths({"params": made[0], "state": made[1]})
    if spare:
        part = min(spare)[0]
        names = ["/".join(path[1:]) for path in sorted(spare) if path[0] == part]
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        listed = printable(", ".join(names[:_MOST_NAMES])) + more
        raise ValueError(
            f"{part} has leaves that the model does not: {listed}; pass the model that they "
            "belong to, or remove them"
        )
    return y, after


def _paths(tree: Any, path: Path = ()) -> set[Path]:
    if not isinstance(tree, Mapping):
        return {path} if jax.tree.leaves(tree) else set()
    return {found for name, part in tree.items() for found in _paths(part, (*path, str(name)))}


@dataclasses.dataclass(eq=False)
class Run:
    """One call of a layer's `forward`. `inputs` and `outputs` are pytrees of shapes."""

    path: str
    layer: Layer
    inputs: Any
    outputs: Any = None
    has_children: bool = False


@dataclasses.dataclass(frozen=True)
class Operation:
    """One JAX equation. Values are numbered, and keep their number in and out of loops and jits."""

    equation: jaxprs.Equation
    run: Run
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    mark: tuple[str, int] | None  # On an array that goes "in" or "out" of a layer, with its place.
    times: int  # The product of the lengths of the scans around it.
    uncertain: bool  # Whether a while loop or a conditional decides how often it runs.


@dataclasses.dataclass
class Trace:
    """A model's operations, which `trace` lists."""

    params: Variables
    state: Variables
    runs: list[Run]  # The model's own is first.
    operations: list[Operation]
    loops: list[Operation]  # The scans and while loops themselves; `operations` has their bodies.
    inputs: list[int]  # The numbers of the input's leaves.
    outputs: list[int]
    numbers: list[dict[str, int]]  # Those of the params and of the state, each by path.

    def variables_by_layer(self, tree: Variables) -> dict[str, dict[str, Any]]:
        """`{layer's path: {name: leaf}}`, each leaf under the innermost layer that holds it."""
        owned: dict[str, dict[str, Any]] = {run.path: {} for run in self.runs}
        for path, leaf in leaves_by_path(tree).items():
            owner = path.rpartition("/")[0]
            while owner not in owned:
                owner = owner.rpartition("/")[0]
            owned[owner][path.removeprefix(f"{owner}/")] = leaf
        return owned


def trace(model: LayerLike, x: Any, *, fused: bool = False, every_path: bool = False) -> Trace:
    """Traces the model on inputs shaped like x. Nothing is computed or allocated.

    `fused` and `every_path` are `Watcher`'s `fuses` and `every_path`.
    """
    if isinstance(x, tuple | list) and x and all(type(size) is int for size in x):
        raise TypeError(
            f"x must be an input, not its shape; write jax.ShapeDtypeStruct({tuple(x)}, 'float32')"
        )
    layer = as_layer(model)
    x = core.shapes_of("x", x)
    recorder = _Recorder(fused, every_path)
    params, state = jax.eval_shape(lambda x: layer.init(jax.random.key(0), x), x)

    def infer(x: Any, params: Variables, state: Variables) -> Any:
        return layer.apply(params, state, x, train=False, key=jax.random.key(0))[0]

    with watched_by(recorder), core.analysing():
        jaxpr = jaxprs.jaxpr_of(jax.make_jaxpr(infer)(x, params, state))
    given = [next(recorder.numbers) for _ in jaxpr.invars]
    outputs = recorder.read(jaxpr, given, recorder.runs[0], times=1, uncertain=False)
    seen = {operation.run for operation in recorder.operations}  # scan may trace its body twice.
    runs = [run for run in recorder.runs if run in seen or not run.path]
    ends, *variables = jax.tree.unflatten(jax.tree.structure((x, params, state)), given)
    inputs, numbers = jax.tree.leaves(ends), list(map(leaves_by_path, variables))
    return Trace(params, state, runs, recorder.operations, recorder.loops, inputs, outputs, numbers)


class _Recorder(Watcher):
    """Marks each layer's run in the program as it is traced, and then reads the marks."""

    def __init__(self, fuses: bool, every_path: bool) -> None:
        super().__init__()
        self.fuses, self.every_path = fuses, every_path
        self.numbers = itertools.count()
        self.runs: list[Run] = []
        self.operations: list[Operation] = []
        self.loops: list[Operation] = []

    def around(self, path: str, layer: Layer, forward: Callable[[Any], Any], x: Any) -> Any:
        run, number = Run(path, layer, jax.tree.map(_shape, x)), len(self.runs)
        self.runs.append(run)
        with jax.named_scope(f"purenet#{number}"):
            y = _marked("out", forward(_marked("in", x)))
        run.outputs = jax.tree.map(_shape, y)
        run.has_children = self.runs[-1] is not run
        return y

    def read(
        self, jaxpr: Jaxpr, given: list[int], outer: Run, times: int, uncertain: bool
    ) -> list[int]:
        """Lists the operations of a jaxpr, and returns the numbers of its results."""
        known = dict(zip(jaxpr.invars, given, strict=True))

        def number(variable: Any) -> int:
            new = next(self.numbers)
            return new if isinstance(variable, Literal) else known.setdefault(variable, new)

        for equation in jaxprs.own_equations(jaxpr):
            owners = re.findall(r"purenet#(\d+)", str(equation.source_info.name_stack))
            run = self.runs[int(owners[-1])] if owners else outer
            inputs, name = [number(v) for v in equation.invars], equation.primitive.name
            repeats = times * (equation.params["length"] if name == "scan" else 1)
            may_skip = uncertain or name in ("while", "cond")
            # What a body does not take comes first: a branch's index, or other programs' constants.
            ends = [
                self.read(body, inputs[len(inputs) - len(body.invars) :], run, repeats, may_skip)
                for body in _bodies(equation)
            ]
            if len(ends) == 1:
                known.update(zip(equation.outvars, ends[0], strict=True))
            elif ends:  # The branches of a conditional meet again.
                inputs = [inputs[0], *itertools.chain(*ends)]
            found = re.fullmatch(r"purenet#(in|out)#(\d+)", str(equation.params.get("name")))
            mark = (found[1], int(found[2])) if found else None
            outputs = tuple(map(number, equation.outvars))
            operation = Operation(equation, run, tuple(inputs), outputs, mark, times, uncertain)
            if name in ("scan", "while"):
                self.loops.append(operation)
            elif len(ends) != 1:
                self.operations.append(operation)
        return list(map(number, jaxpr.outvars))


def _shape(leaf: Any) -> Any:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if hasattr(leaf, "shape") else leaf


def _marked(side: str, tree: Any) -> Any:
    places = itertools.count()

    def mark(leaf: Any) -> Any:
        is_array = isinstance(leaf, jax.Array)
        return checkpoint_name(leaf, f"purenet#{side}#{next(places)}") if is_array else leaf

    return jax.tree.map(mark, tree)


def _bodies(equation: jaxprs.Equation) -> list[Jaxpr]:
    """The programs that a call, a loop or a conditional runs, without a loop's condition."""
    if equation.primitive.name == "while":
        return [jaxprs.jaxpr_of(equation.params["body_jaxpr"])]
    has_bodies = equation.primitive.name in (*jaxprs.CALLS, "cond", "scan", "shard_map")
    return jaxprs.bodies(equation) if has_bodies else []
