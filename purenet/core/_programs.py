"""`jit` whose compiled programs are found by what they compute.

`jax.jit` finds a program by the identity of a function. So it compiles again for an equal closure,
and misses a change to a global or an attribute that the function reads. A `Program` traces anew,
which takes a small part of the time of compiling, and looks the trace up.
"""

import dataclasses
import functools
import hashlib
import itertools
import os
import pickle
import random
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from purenet.core._portable import portable_jit
from purenet.core.jaxprs import Equation, bodies, equations, jaxpr_of, own_equations

_MOST_PROGRAMS = 64
"""Each holds megabytes and hundreds of memory maps, of which a process may have 65,530."""

_shared: dict[Hashable, Any] = {}  # The one that was used longest ago is first.
_lock = threading.Lock()
_numbers = itertools.count()
_cache_key: Any = jax.make_user_context(None)  # It is part of the key of every JAX cache.
_CACHED = ("jit", "checkpoint", "remat2", "remat", "scan", "while", "cond", "shard_map")
_LIBRARIES = ("jax", "optax", "purenet")


def up_to_date(trace: Callable[..., Any], *arguments: Any) -> Any:
    """`trace(*arguments)`, with code under the user's own `jit`, `scan` or the like read anew.

    JAX keeps the first trace of such code. Hiding its caches is slow, so that is done only then.
    """
    traced = trace(*arguments)
    # A custom derivative has its function's trace kept only under JAX's `*3` flags.
    calls = (e for e in equations(traced) if e.primitive.name in _CACHED or "traced" in e.params)
    origins = (body.debug_info.func_filename for call in calls for body in bodies(call))
    if all(_is_library_code(file or "") for file in origins):
        return traced
    return traced_anew(trace, *arguments)


def traced_anew(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, with none of the traces that JAX has kept."""
    with _cache_key(next(_numbers)):
        return function(*arguments)


@dataclasses.dataclass(frozen=True)
class Compiled:
    """A compiled function of leaves, which is called with pytrees."""

    executable: jax.stages.Compiled
    results: Any

    def __call__(self, *arguments: Any) -> Any:
        return self.results.unflatten(self.executable(*jax.tree.leaves(arguments)))


def check_untraced(what: str, arguments: Any) -> None:
    """For a function that brings its results to the host, which no transform can follow."""
    # Under `jit` a constant is traced too, but not under `grad` or `vmap`.
    if is_transformed() and any(map(_is_tracer, jax.tree.leaves((arguments, jax.device_put(0))))):
        raise TypeError(
            f"{what} gives NumPy values, so it cannot run under jit, grad or vmap; call it "
            "outside them, or call the model itself there, as model.apply"
        )


class Program:
    """A compiled `function`. Make one for each job: it is traced once for each set of shapes."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Mapping[str, Any] = {},
        *,
        has_whole_sums: bool = False,
    ) -> None:
        """`options` go to the compiler, and `has_whole_sums` to `portable_jit`."""
        self.jitted = jax.jit(functools.partial(function))  # New to JAX, so it has no old trace.
        self._name = getattr(function, "func", function).__name__
        self._options, self._has_whole_sums = dict(options), has_whole_sums
        self._by_shapes: dict[Hashable, tuple[Any, Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        if jax.config.values["jax_disable_jit"] or is_transformed():
            return self.jitted(*arguments)
        shapes = structure, *((np.shape(a), getattr(a, "dtype", type(a))) for a in leaves)
        if shapes not in self._by_shapes:
            traced = up_to_date(self.jitted.trace, *arguments)
            self._by_shapes[shapes] = self._find(traced), traced.out_tree
        program, results = self._by_shapes[shapes]
        return results.unflatten(program(*leaves))

    def compile(self, traced: Any, *arguments: Any, donated: int = 0) -> Compiled:
        """Compiles now. `traced` is from `self.jitted`, for these arguments.

        The program overwrites the first `donated` leaves of its arguments.
        """
        lowered = self._find(traced, donated).lower(*jax.tree.leaves(arguments))
        return Compiled(lowered.compile(), traced.out_tree)

    def _find(self, traced: Any, donated: int = 0) -> Any:
        """A jitted function of the leaves. JAX itself keeps devices and its flags apart."""
        keys = _Keys()
        key = keys.of(traced.jaxpr), tuple(self._options.items()), donated, self._has_whole_sums
        with _lock:
            entry = _shared.pop(key, None)
            # A program may read its NumPy constants as it runs, and their owner may change them.
            if entry is None or any(_content(array) != was for array, was in entry[1]):
                function: Any = functools.partial(core.jaxpr_as_fun(traced.jaxpr))
                function.__name__ = self._name
                how: Any = {
                    "has_whole_sums": self._has_whole_sums,
                    "donate_argnums": range(donated),
                }
                entry = portable_jit(function, self._options, **how), keys.arrays
            _shared[key] = entry
            if len(_shared) > _MOST_PROGRAMS:
                del _shared[next(iter(_shared))]
            return entry[0]


class _Keys:
    """Keys that are equal only for programs that compute the same. In doubt, they differ."""

    def __init__(self) -> None:
        self.arrays: list[tuple[Any, Hashable]] = []
        """The constants that can be changed in place, each with its content."""
        self._seen: dict[int, Hashable] = {}  # jax.numpy's functions share their programs.

    def of(self, value: Any) -> Hashable:
        if hasattr(value, "eqns"):
            if id(value) not in self._seen:
                constants = tuple(map(self._constant, getattr(value, "consts", ())))
                self._seen[id(value)] = constants, self._equations(jaxpr_of(value))
            return self._seen[id(value)]
        if isinstance(value, tuple | list):
            return tuple(map(self.of, value))
        if isinstance(value, np.ndarray | jax.Array | float):
            return self._constant(value)
        return value if isinstance(value, Hashable) else object()

    def _constant(self, value: Any) -> Hashable:
        held = _content(value)
        if np.ndim(value) and not isinstance(value, jax.Array):
            self.arrays.append((value, held))
        return held

    def _equations(self, jaxpr: core.Jaxpr) -> Hashable:
        numbers: dict[Any, int] = {}

        def name(variable: Any) -> Hashable:
            if isinstance(variable, core.Literal):
                return variable.aval, self._constant(variable.val)
            return variable.aval, numbers.setdefault(variable, len(numbers))

        lines: list[Hashable] = [*map(name, [*jaxpr.constvars, *jaxpr.invars])]
        for equation in own_equations(jaxpr):
            params = equation.params
            # Their rules are new objects in every trace, and have been applied where needed.
            if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
                params = {"call_jaxpr": params["call_jaxpr"]}
            variables = map(name, [*equation.invars, *equation.outvars])
            settings = ((key, self.of(value)) for key, value in params.items())
            lines.append((equation.primitive, repr(equation.ctx), *variables, *settings))
        return (*lines, *map(name, jaxpr.outvars))


def _content(value: Any) -> Hashable:
    """Equal only for constants with the same bits."""
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value.dtype, _content(jax.random.key_data(value))
    array = np.asarray(value, order="C")
    raw = array.reshape(-1).view(np.uint8)
    return array.dtype, array.shape, hashlib.sha256(raw.data).digest()


def _is_library_code(file: str) -> bool:
    """Whether no user can change what it does. `Layer.apply`, in _layer.py, runs users' code."""
    roots = (sys.modules[name].__path__[0] + os.sep for name in _LIBRARIES if name in sys.modules)
    return file.startswith(tuple(roots)) and not file.endswith(f"{os.sep}_layer.py")


def is_transformed() -> bool:
    """Whether the caller runs under a transform of JAX's, such as `jit` or `vmap`."""
    state = core.get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(state != core.get_opaque_trace_state())


def _is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


_FEW_PIECES = 32  # Up to here one program compiles sooner, since XLA shares it among the cores.


def run_in_pieces(function: Callable[[jax.Array], Any], key: jax.Array) -> Any:
    """Runs `function(key)` as many short programs, cut wherever it folds a number into a key.

    XLA's time grows faster than a program's length. Pieces that differ only in their keys, as the
    initializers of like layers do, are compiled once. What the results do not need is left out.
    """
    program = Program(function)
    traced = up_to_date(program.jitted.trace, key)
    if is_transformed():
        return program.jitted(key)  # It is part of the caller's own transform.
    whole = jaxpr_of(traced)
    jaxpr, _ = partial_eval.dce_jaxpr(whole, [True] * len(whole.outvars), instantiate=True)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.jaxpr.consts, key], strict=True))
    pieces = [list(piece) for _, piece in itertools.groupby(jaxpr.eqns, _folds)]
    if len(pieces) <= _FEW_PIECES:
        return program(key)
    needed = {*_variables(jaxpr.outvars), *(v for piece in pieces for v in _inputs(piece))}
    origin = jaxpr.debug_info.with_unknown_names()
    for piece in pieces:
        inputs, outputs = _inputs(piece), [v for e in piece for v in e.outvars if v in needed]
        effects = set().union(*(equation.effects for equation in piece))
        part = core.Jaxpr([], inputs, outputs, piece, effects, origin)
        run: Any = functools.partial(jax.core.eval_jaxpr, part, [])
        run = run if _folds(piece[0]) else Program(run)
        values.update(zip(outputs, run(*(values[v] for v in inputs)), strict=True))
    leaves = (v.val if isinstance(v, core.Literal) else values[v] for v in jaxpr.outvars)
    return traced.out_tree.unflatten(map(jax.numpy.asarray, leaves))


def _folds(equation: Equation) -> bool:
    return equation.primitive.name == "random_fold_in"


def _inputs(piece: Sequence[Equation]) -> list[Any]:
    made = {variable for equation in piece for variable in equation.outvars}
    read = (variable for equation in piece for variable in _variables(equation.invars))
    return [variable for variable in dict.fromkeys(read) if variable not in made]


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


_HOW_TO_DRAW = (
    "a compiled program would repeat the same noise at every step. Draw with jax.random: from "
    "scope.key() in a layer, and from the key that a step or an augmentation is given"
)


def without_global_draws(what: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, unless it draws from NumPy's or Python's global generator.

    Tracing would draw once, and every step would get the same numbers. Nothing here seeds or
    restores a generator, and what another thread draws is never blamed.
    """
    before = _numpy_state(), random.getstate()
    result = function(*arguments)
    has_moved = before != (_numpy_state(), random.getstate())
    if has_moved and (owner := _generator_of(lambda: traced_anew(function, *arguments))):
        raise ValueError(f"{what} draws from {owner}'s global generator, so {_HOW_TO_DRAW}")
    return result


def check_no_draws(what: str, trace: Callable[[], Any], first: Any) -> None:
    """Traces again, which also shows any other generator. `first` is what `trace` gave before."""
    second = without_global_draws(what, up_to_date, trace)
    # The first may differ only because JAX kept an older trace of the user's own `jit`.
    if _differ(first, second) and _differ(second, up_to_date(trace)):
        raise ValueError(
            f"{what} has other numbers each time it is traced, as from a generator of NumPy's or "
            f"Python's, a counter or a clock, so {_HOW_TO_DRAW}"
        )


def _numpy_state() -> bytes:
    return pickle.dumps(np.random.get_state(legacy=False))  # noqa: NPY002


def _generator_of(call: Callable[[], Any]) -> str | None:
    """Whose global generator this thread moves in the call."""
    pythons = random.random.__self__  # type: ignore[attr-defined]
    calls, before = list[str](), random.getstate()

    def note(frame: Any, event: str, function: Any) -> None:
        is_inside = frame.f_globals is vars(random) and frame.f_locals.get("self") is pythons
        if is_inside or getattr(function, "__self__", None) is pythons:
            calls.append(event)

    # NumPy's calls are hidden from a profiler, but its lock keeps other threads waiting.
    lock: Any = np.random.get_bit_generator().lock
    is_reentrant = isinstance(lock, type(threading.RLock()))
    is_free = sys.getprofile() is None
    with lock if is_reentrant else threading.Lock():
        state = _numpy_state()
        if is_free:
            sys.setprofile(note)
        try:
            call()
        finally:
            if is_free:
                sys.setprofile(None)
        is_alone = threading.active_count() == 1
        if (is_reentrant or is_alone) and state != _numpy_state():
            return "NumPy"
    return "Python" if (calls or is_alone) and before != random.getstate() else None


def _differ(first: Any, second: Any) -> bool:
    def are_alike(a: Any, b: Any) -> bool:
        if a is b or _is_tracer(a) or _is_tracer(b):
            return True
        return a is not None and b is not None and _content(a) == _content(b)

    programs = (p if hasattr(p, "eqns") else p.jaxpr for p in (first, second))
    return not all(itertools.starmap(are_alike, itertools.zip_longest(*map(_numbers_in, programs))))


def _numbers_in(value: Any) -> Iterator[Any]:
    """A program's constants and numeric settings, between the names of its primitives."""
    if hasattr(value, "eqns"):
        yield from getattr(value, "consts", ())
        for equation in own_equations(value):
            yield equation.primitive.name
            yield from _numbers_in((*equation.invars, *equation.params.values()))
        yield from _numbers_in(jaxpr_of(value).outvars)
    elif isinstance(value, core.Literal):
        yield value.val
    elif isinstance(value, tuple | list):
        for part in value:
            yield from _numbers_in(part)
    elif isinstance(value, int | float | np.number | np.ndarray):
        yield value
