"""A cache for decoding, and the proof that a model gives the same outputs with it."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim, symbolic_shape
from jax.interpreters import partial_eval

from purenet.core import Variables, check_count, jaxprs, leaves_by_path, shapes_of, written
from purenet.layers import POSITION, ROOM_AXIS, DryRun, Layer, as_layer, dry_run
from purenet.text import printable

# These treat each step alone and alike, provided that the steps' axis comes out as it went in.
_STEPWISE = {
    *jaxprs.ELEMENTWISE,
    *jaxprs.REDUCTIONS,
    *("argmax", "argmin", "concatenate", "dot_general", "dynamic_slice", "optimization_barrier"),
    *("slice", "split", "squeeze", "stack", "tile", "transpose", "unstack"),
}
_PAST_ANY_END = 2**30  # Steps at this position give NaN.


class Layout(NamedTuple):
    """A model's cache with room for one step, by path, and the positions that the model has."""

    leaves: tuple[tuple[str, jax.ShapeDtypeStruct], ...]
    limit: float

    def added_to(self, state: Variables, length: int, zeros: Any = jnp.zeros) -> Variables:
        for path, leaf in self.leaves:
            names, shape = tuple(path.split("/")), list(leaf.shape)
            if names[-1] in ROOM_AXIS:
                shape[ROOM_AXIS[names[-1]]] = length
            state = written(state, names, zeros(shape, leaf.dtype))
        return state


def init_cache(
    model: Layer, params: Variables, x: Any, length: int, *, state: Variables | None = None
) -> Variables:
    """The model's state with an empty cache, which has room for sequences of `length` steps.

    Given that state, `apply` takes the next steps of the sequences, and returns the outputs that a
    pass over all steps has there. Steps past the cache's end raise, or under `jit` give NaN. The
    cache's leaves are `cache_position`, `cache_keys` and `cache_values`. Their batch is axis 0, or
    axis 1 under a `Repeat`.

        state = pn.models.init_cache(model, params, prompt, 64)
        logits, state = model.apply(params, state, prompt, train=False)

    Args:
        x: an input, (batch, steps, ...). Only its shape and dtype are read.

    Raises:
        ValueError: a layer looks along the steps in a way that the cache does not cover.
    """
    check_count("length", length)
    if np.ndim(x) < 2 or not hasattr(x, "dtype"):
        raise TypeError("x must be one array of shape (batch, steps, ...)")
    found = layout(as_layer(model), params, state or {}, shapes_of("x", x))
    if length > found.limit:
        raise ValueError(f"length is {length}, but the model has only {found.limit} positions")
    return found.added_to(state or {}, length)


def seek(state: Variables, positions: Any) -> Variables:
    """The state with its cache cut back to `positions` steps: a number, or one for each sequence.

    After a batch of prompts that are padded at their ends, pass their lengths. A position
    past the steps in the cache raises, or under `jit` makes its sequence NaN.
    """
    own = {path: leaf for path, leaf in leaves_by_path(state).items() if path.endswith(POSITION)}
    if not own:
        raise ValueError("this state has no cache; make one with pn.models.init_cache")
    positions, first = jnp.asarray(positions), next(iter(own.values()))
    batch = first.shape[-1:]
    if positions.shape not in ((), batch) or not jnp.issubdtype(positions.dtype, jnp.integer):
        raise ValueError(f"positions must be a whole number, or {batch[0]} of them")
    outside = (positions < 0) | (positions > first.reshape(-1, *batch)[0])
    if not isinstance(outside, jax.core.Tracer) and outside.any():
        raise ValueError(f"positions must be from 0 to the steps in the cache, got {positions}")
    positions = jnp.where(outside, _PAST_ANY_END, positions.astype(first.dtype))
    for path, leaf in own.items():
        state = written(state, tuple(path.split("/")), jnp.broadcast_to(positions, leaf.shape))
    return state


def layout(model: Layer, params: Variables, state: Variables, x: Any) -> Layout:
    """Traces the model for any number of steps, and reads from the trace whether they interact.

    It raises `ValueError` if they may, or if the model cannot be traced so.
    """
    [steps] = symbolic_shape("steps")
    trial = DryRun((x.shape[0], steps))

    def positions_after(params: Variables, state: Variables, x: Any) -> Any:
        state = Layout(leaves, math.inf).added_to(state, 1)
        y, state = model.apply(params, state, x, train=False)
        return [leaves_by_path(state)[path] for path in positions], y

    def with_steps(steps: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((x.shape[0], steps, *x.shape[2:]), x.dtype)

    try:
        with dry_run(trial), jaxprs.analysing():
            made = jax.eval_shape(lambda x: model.init(jax.random.key(0), x)[1], with_steps(1))
            ours = (POSITION, *ROOM_AXIS)
            leaves = tuple(item for item in leaves_by_path(made).items() if item[0].endswith(ours))
            positions = {path: leaf.size for path, leaf in leaves if path.endswith(POSITION)}
            program = jax.make_jaxpr(positions_after)(params, state, with_steps(steps))
    except Exception as error:  # Code that needs the number of steps fails in any way.
        raise ValueError(f"the model cannot use a cache: {error}") from error
    traced = jaxprs.jaxpr_of(program)
    for equation, scope, *_ in jaxprs.walk(traced):
        if not _is_stepwise(equation):
            where = f"{printable(scope) or 'its own forward'} (with {equation.primitive.name})"
            raise ValueError(
                f"the model cannot use a cache: {where} looks along the steps or counts them, "
                "which only causal attention and scope.positions may do"
            )
    wanted = [number < len(positions) for number in range(len(traced.outvars))]
    kept = _advances(partial_eval.dce_jaxpr(traced, wanted)[0])
    if not _advances(traced) == kept == sum(positions.values()):
        raise ValueError(
            "the model cannot use a cache: a layer that needs one runs more than once in a pass, "
            "or its new state is dropped"
        )
    return Layout(leaves, min(trial.limits, default=math.inf))


def _is_stepwise(equation: jaxprs.Equation) -> bool:
    """Whether its result at one step depends neither on another step, nor on their number."""
    name, params = equation.primitive.name, equation.params
    operands, results = _shapes(equation.invars), _shapes(equation.outvars)
    if not any(map(_symbols, [*operands, *results])):
        return not _symbols(jax.tree.leaves(params))
    if name in jaxprs.CALLS or (name == "scan" and not is_symbolic_dim(params["length"])):
        return True  # Their bodies decide.
    if any(_symbols(shape) != ["steps"] for shape in results):
        return False
    if "op" in params:  # One of purenet's kernels.
        return getattr(params["op"], "elementwise", False)
    if name == "broadcast_in_dim":
        return True
    if name == "gather":  # It takes the steps whole, or looks up each step in a table without them.
        return not _symbols(operands[0]) or bool(_symbols(params["slice_sizes"]))
    if name == "reshape":
        return params["dimensions"] is None and _outer(operands[0]) == _outer(results[0])
    return name in _STEPWISE and any(map(_symbols, operands))


def _shapes(variables: Any) -> list[tuple[Any, ...]]:
    return [getattr(variable.aval, "shape", ()) for variable in variables]


def _symbols(sizes: Any) -> list[str]:
    return [str(size) for size in sizes if is_symbolic_dim(size)]


def _outer(shape: tuple[Any, ...]) -> int:
    """The product of the sizes before the steps."""
    return math.prod(shape[: list(map(is_symbolic_dim, shape)).index(True)])


def _advances(program: Any) -> float:
    """How many times a program moves a sequence's position in a layer. NaN if that may vary."""
    return sum(
        math.nan if uncertain else times * math.prod(*_shapes(equation.outvars))
        for equation, _, times, uncertain in jaxprs.walk(program)
        if equation.primitive.name == "name" and equation.params["name"] == POSITION
    )
