"""`jit` whose compiled programs are found by what they compute.

`jax.jit` finds a program by the identity of a function. So it compiles again for an equal closure,
and misses a change to a global or an attribute that the function reads. A `Program` traces anew,
which takes a small part of the time of compiling, and looks the trace up.
"""

import contextlib
import contextvars
import dataclasses
import functools
import gc
import hashlib
import itertools
import operator
import os
import pickle
import random
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from purenet.core._arrays import on_host, raw_bytes
from purenet.core._files import core_count
from purenet.core._portable import portable_jit
from purenet.core.jaxprs import Equation, bodies, equations, jaxpr_of, own_equations

_MOST_PROGRAMS = 64  # Each holds hundreds of memory maps, of which a process may have 65,530.
_FEW_PIECES = 32  # Up to here one program compiles sooner, since XLA shares it among the cores.
_CACHED = ("jit", "checkpoint", "remat2", "remat", "scan", "while", "cond", "shard_map")
_LIBRARIES = ("jax", "optax", "purenet")
_HOW_TO_DRAW = (
    "a compiled program would repeat the same noise at every step. Draw with jax.random: from "
    "scope.key() in a layer, and from the key that a step or an augmentation is given"
)
_shared: dict[Hashable, Any] = {}  # The program that was used longest ago is first.
_lock = threading.Lock()
_lowering = threading.RLock()  # Else a thread could take another's lowering before it is ready.
_defer = contextvars.ContextVar[Callable[..., None]]("defer", default=operator.call)
_numbers = itertools.count()
_cache_key: Any = jax.make_user_context(None)  # It is part of the key of every JAX cache.


def up_to_date(trace: Callable[..., Any], *arguments: Any) -> Any:
    """`trace(*arguments)`, with code under the user's own `jit`, `scan` or the like read anew.

    JAX keeps the first trace of such code. Hiding its caches is slow, so that is done only then.
    """
    traced = trace(*arguments)
    # A custom derivative has its function's trace kept only under JAX's `*3` flags.
    calls = (e for e in equations(traced) if e.primitive.name in _CACHED or "traced" in e.params)
    files = {body.debug_info.func_filename or "" for call in calls for body in bodies(call)}
    roots = tuple(sys.modules[n].__path__[0] + os.sep for n in _LIBRARIES if n in sys.modules)
    # No user can change what the libraries do, but `Layer.apply`, in _layer.py, runs users' code.
    if all(file.startswith(roots) and not file.endswith(f"{os.sep}_layer.py") for file in files):
        return traced
    return traced_anew(trace, *arguments)


def traced_anew(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, with none of the traces that JAX has kept."""
    with _cache_key(next(_numbers)):
        return function(*arguments)


def check_untraced(what: str, arguments: Any) -> None:
    """Refuses a transform around a function that brings its results to the host."""
    # Under `jit` a constant is traced too, but not under `grad` or `vmap`.
    values = jax.tree.leaves((arguments, jax.device_put(0))) if is_transformed() else []
    if any(isinstance(value, jax.core.Tracer) for value in values):
        raise TypeError(
            f"{what} gives NumPy values, so it cannot run under jit, grad or vmap; call it "
            "outside them, or call the model itself there, as model.apply"
        )


def is_transformed() -> bool:
    """Whether the caller runs under a transform of JAX's, such as `jit` or `vmap`."""
    state = core.get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(state != core.get_opaque_trace_state())


def before_compiling(task: Callable[[], None]) -> None:
    """Runs a lowering rule's task: in a thread if `Program.compile` will wait for it, else now."""
    _defer.get()(task)


@contextlib.contextmanager
def _deferring() -> Iterator[None]:
    """Gives the tasks of `before_compiling` to a thread, and waits for them at the end.

    Meanwhile the interpreter switches threads sooner, since a task needs it back after each of its
    many calls to LLVM. It also collects no garbage, which would take a third of the lowering.
    """
    tasks: list[Future[None]] = []
    with _lowering, contextlib.ExitStack() as stack:
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        stack.callback(gc.enable if gc.isenabled() else gc.disable)
        sys.setswitchinterval(2e-4)
        gc.disable()
        thread = stack.enter_context(ThreadPoolExecutor(1, "purenet-compile"))
        stack.callback(_defer.reset, _defer.set(lambda task: tasks.append(thread.submit(task))))
        yield
    for task in tasks:
        task.result()


@dataclasses.dataclass(frozen=True)
class Compiled:
    """A function of leaves, which is called with pytrees and gives the pytree `results`."""

    executable: Any
    results: Any

    def __call__(self, *arguments: Any) -> Any:
        return self.results.unflatten(self.executable(*jax.tree.leaves(arguments)))


@dataclasses.dataclass(eq=False)
class Program:
    """A compiled `function`. Make one for each job: it is traced once for each set of shapes."""

    function: Callable[..., Any]
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # For the compiler.
    has_whole_sums: bool = False  # As `portable_jit` takes it.

    def __post_init__(self) -> None:
        self.jitted = jax.jit(functools.partial(self.function))  # New to JAX, with no old trace.
        self._by_shapes: dict[Hashable, Compiled] = {}

    def __call__(self, *arguments: Any) -> Any:
        if jax.config.values["jax_disable_jit"] or is_transformed():
            return self.jitted(*arguments)
        leaves, structure = jax.tree.flatten(arguments)
        shapes = structure, *((np.shape(a), getattr(a, "dtype", type(a))) for a in leaves)
        if shapes not in self._by_shapes:
            traced = up_to_date(self.jitted.trace, *arguments)
            self._by_shapes[shapes] = Compiled(self._find(traced), traced.out_tree)
        return self._by_shapes[shapes](*leaves)

    def compile(self, traced: Any, *arguments: Any, donated: int = 0) -> Compiled:
        """Compiles a trace of `self.jitted`, which may overwrite its first `donated` leaves."""
        with _deferring():
            lowered = self._find(traced, donated).lower(*jax.tree.leaves(arguments))
        return Compiled(lowered.compile(), traced.out_tree)

    def _find(self, traced: Any, donated: int = 0) -> Any:
        """A jitted function of the leaves. JAX itself keeps devices and its flags apart."""
        parts = _parts(traced.jaxpr, {})
        how: Any = {"has_whole_sums": self.has_whole_sums, "donate_argnums": range(donated)}
        key = *parts, *self.options.items(), *how.items()
        with _lock:
            program, constants = _shared.pop(key, (None, ()))
            if program is None or any(constant.has_changed() for constant in constants):
                function: Any = functools.partial(core.jaxpr_as_fun(traced.jaxpr))
                function.__name__ = getattr(self.function, "func", self.function).__name__
                program = portable_jit(function, self.options, **how)
                constants = [part for part in parts if isinstance(part, _Constant)]
            _shared[key] = program, constants
            if len(_shared) > _MOST_PROGRAMS:
                del _shared[next(iter(_shared))]
        return program


@dataclasses.dataclass
class _Constant:
    """A number or an array in a program. It equals those with the same bits."""

    value: Any

    @functools.cached_property
    def bits(self) -> Hashable:
        if isinstance(self.value, jax.core.Tracer):
            return None
        array = on_host(self.value)
        return array.dtype, array.shape, hashlib.sha256(raw_bytes(array)).digest()

    def has_changed(self) -> bool:
        """A program may read its NumPy constants as it runs, and their owner may change them."""
        is_mutable = np.ndim(self.value) > 0 and not isinstance(self.value, jax.Array)
        return is_mutable and self.bits != _Constant(self.value).bits

    def __eq__(self, other: Any) -> bool:
        return type(other) is _Constant and (self.value is other.value or self.bits == other.bits)

    def __hash__(self) -> int:
        return hash(self.bits)


def _parts(value: Any, seen: dict[int, list[Hashable]]) -> list[Hashable]:
    """A program or a setting as a list, equal only if both compute the same. In doubt it is not."""
    if hasattr(value, "eqns"):
        if id(value) not in seen:  # jax.numpy's functions share their programs.
            seen[id(value)] = list(_program_parts(value, seen))
        return seen[id(value)]
    if isinstance(value, tuple | list):
        return [len(value), *(part for inner in value for part in _parts(inner, seen))]
    if isinstance(value, np.ndarray | jax.Array | float):
        return [_Constant(value)]
    return [value if isinstance(value, Hashable) else object()]


def _program_parts(program: Any, seen: dict[int, list[Hashable]]) -> Iterator[Hashable]:
    jaxpr = jaxpr_of(program)
    numbers: dict[Any, int] = {}  # Variables go by the order in which they first appear.

    def named(*variables: Any) -> Iterator[Hashable]:
        yield len(variables)
        for v in variables:
            is_literal = isinstance(v, core.Literal)
            yield v.aval
            yield _Constant(v.val) if is_literal else numbers.setdefault(v, len(numbers))

    yield len(jaxpr.eqns)
    yield from map(_Constant, getattr(program, "consts", ()))
    yield from named(*jaxpr.constvars, *jaxpr.invars)
    for equation in own_equations(jaxpr):
        yield from (equation.primitive, repr(equation.ctx))
        yield from named(*equation.invars, *equation.outvars)
        # Their rules are new objects in every trace, and have been applied where needed.
        has_rules = equation.primitive.name in ("custom_jvp_call", "custom_vjp_call")
        for name in ["call_jaxpr"] if has_rules else equation.params:
            yield from (name, *_parts(equation.params[name], seen))
    yield from named(*jaxpr.outvars)


def run_in_pieces(function: Callable[[jax.Array], Any], key: jax.Array) -> Any:
    """Runs `function(key)` as many short programs, cut wherever it folds a number into a key.

    XLA's time grows faster than a program's length. Pieces that differ only in their keys, as the
    initializers of like layers do, are compiled once. What the results do not need is left out.
    """
    program = Program(function)
    traced = up_to_date(program.jitted.trace, key)
    if is_transformed() or jax.config.values["jax_disable_jit"]:
        return program.jitted(key)  # Part of the caller's own transform, or run op by op.
    whole = jaxpr_of(traced)
    jaxpr, _ = partial_eval.dce_jaxpr(whole, [True] * len(whole.outvars), instantiate=True)
    pieces = [list(piece) for _, piece in itertools.groupby(jaxpr.eqns, _folds)]
    if len(pieces) <= _FEW_PIECES:
        return program(key)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.jaxpr.consts, key], strict=True))
    needed = {v for v in jaxpr.outvars if isinstance(v, core.Var)}.union(*map(_inputs, pieces))
    origin = jaxpr.debug_info.with_unknown_names()
    # Shapes alone would stand for other arguments than those on a mesh or on a chosen device.
    compiles_ahead = jax.sharding.get_abstract_mesh().empty and not getattr(key, "committed", False)
    parts, compiled = [], set()
    with _compiling_threads() as threads:
        for piece in pieces:
            inputs, outputs = _inputs(piece), [v for e in piece for v in e.outvars if v in needed]
            effects = set().union(*(equation.effects for equation in piece))
            part = core.Jaxpr([], inputs, outputs, piece, effects, origin)
            run: Any = functools.partial(jax.core.eval_jaxpr, part, [])
            if not _folds(piece[0]):
                shapes, program = [v.aval for v in inputs], Program(run)
                run = program._find(program.jitted.trace(*shapes))
                if compiles_ahead and run not in compiled:
                    # JAX keeps the program for the call below, which also raises any error again.
                    threads.submit(run.lower(*shapes).compile)
                    compiled.add(run)
            parts.append((run, inputs, outputs))
    for run, inputs, outputs in parts:
        values.update(zip(outputs, run(*(values[v] for v in inputs)), strict=True))
    leaves = (v.val if isinstance(v, core.Literal) else values[v] for v in jaxpr.outvars)
    return traced.out_tree.unflatten(map(jax.numpy.asarray, leaves))


@contextlib.contextmanager
def _compiling_threads() -> Iterator[ThreadPoolExecutor]:
    """Waits for all tasks at the end. After Ctrl-C or an error, it drops those not yet begun."""
    threads = ThreadPoolExecutor(core_count(), "purenet-compile")
    try:
        yield threads
        threads.shutdown()
    finally:
        threads.shutdown(cancel_futures=True)


def _folds(equation: Equation) -> bool:
    return equation.primitive.name == "random_fold_in"


def _inputs(piece: Sequence[Equation]) -> list[Any]:
    made = {variable for equation in piece for variable in equation.outvars}
    read = (v for equation in piece for v in equation.invars if isinstance(v, core.Var))
    return [variable for variable in dict.fromkeys(read) if variable not in made]


def check_no_draws(what: str, trace: Callable[[], Any], first: Any) -> None:
    """Traces again, which shows a generator of any kind. `first` is what `trace` gave before."""

    def numbers(traced: Any) -> list[Hashable]:
        """Leaves out the other parts, such as callbacks, which may be new in each trace."""
        parts = _parts(traced if hasattr(traced, "eqns") else traced.jaxpr, {})
        return [p for p in parts if isinstance(p, _Constant | int | np.number | core.Primitive)]

    second = numbers(without_global_draws(what, up_to_date, trace))
    # The first may differ only because JAX kept an older trace of the user's own `jit`.
    if second != numbers(first) and second != numbers(up_to_date(trace)):
        raise ValueError(
            f"{what} has other numbers each time it is traced, as from a generator of NumPy's or "
            f"Python's, a counter or a clock, so {_HOW_TO_DRAW}"
        )


def without_global_draws(what: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, unless it draws from NumPy's or Python's global generator.

    Nothing here seeds or restores a generator, and what another thread draws is never blamed.
    """
    before = _generator_states()
    result = function(*arguments)
    if before != _generator_states() and (owners := _moved_generators(function, arguments)):
        raise ValueError(f"{what} draws from {owners[0]}'s global generator, so {_HOW_TO_DRAW}")
    return result


def _generator_states() -> dict[str, Any]:
    numpys = np.random.get_state(legacy=False)  # noqa: NPY002
    return {"NumPy": pickle.dumps(numpys), "Python": random.getstate()}


def _moved_generators(function: Callable[..., Any], arguments: Any) -> list[str]:
    """Calls the function again, and tells whose global generators this very thread has moved."""
    # A profiler sees Python's draws. NumPy's are hidden, but its lock keeps other threads waiting.
    pythons = random.random.__self__  # type: ignore[attr-defined]
    lock: Any = np.random.get_bit_generator().lock
    is_ours = {"NumPy": isinstance(lock, type(threading.RLock())), "Python": False}

    def note(frame: Any, event: str, called: Any) -> None:
        is_inside = frame.f_globals is vars(random) and frame.f_locals.get("self") is pythons
        is_ours["Python"] |= is_inside or getattr(called, "__self__", None) is pythons

    with lock if is_ours["NumPy"] else threading.Lock():
        before = _generator_states()
        if sys.getprofile() is None:
            sys.setprofile(note)
        try:
            traced_anew(function, *arguments)
        finally:
            if sys.getprofile() is note:
                sys.setprofile(None)
        moved = [owner for owner, state in _generator_states().items() if state != before[owner]]
    return [owner for owner in moved if is_ours[owner] or threading.active_count() == 1]
