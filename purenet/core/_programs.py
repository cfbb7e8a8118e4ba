"""`jit` whose compiled programs are found by what they compute.

`jax.jit` finds a program by the identity of a function. So it compiles again for an equal closure,
and misses a change to a global or an attribute that the function reads. A `Program` traces anew,
which takes a small part of the time of compiling, and looks the trace up.
"""

import functools
import hashlib
import itertools
import os
import sys
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend import core

from purenet.core.jaxprs import equations, jaxpr_of

_MOST_PROGRAMS = 64
"""Each holds megabytes and hundreds of memory maps, of which a process may have 65,530."""

_shared: dict[Hashable, Any] = {}  # The one that was used longest ago is first.
_lock = threading.Lock()
_numbers = itertools.count()
_cache_key: Any = jax.make_user_context(None)  # It is part of the key of every JAX cache.
_KEEP_TRACES = ("jit", "checkpoint", "remat2", "remat", "scan", "while", "cond", "shard_map")
_LIBRARIES = ("jax", "optax", "purenet")


def up_to_date(trace: Callable[..., Any], *arguments: Any) -> Any:
    """`trace(*arguments)`, with code under the user's own `jit`, `scan` or the like read anew.

    JAX keeps the first trace of such code. Hiding its caches is slow, so that is done only then.
    """
    traced = trace(*arguments)
    calls = (e for e in equations(traced) if e.primitive.name in _KEEP_TRACES)
    bodies = (body for call in calls for body in core.jaxprs_in_params(call.params))
    if all(_is_a_librarys(body.debug_info.func_filename or "") for body in bodies):
        return traced
    return traced_anew(trace, *arguments)


def traced_anew(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, with none of the traces that JAX has kept."""
    with _cache_key(next(_numbers)):
        return function(*arguments)


class Program:
    """`function`, compiled. Make one for each job: it is traced once for each set of shapes."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any] = {}) -> None:
        """`options` go to the compiler."""
        self.jitted = jax.jit(functools.partial(function))  # New to JAX, so it has no old trace.
        self._name = getattr(function, "func", function).__name__
        self._options = dict(options)
        self._by_shapes: dict[Hashable, tuple[Any, Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self.jitted(*arguments)
        shapes = structure, *((np.shape(a), getattr(a, "dtype", type(a))) for a in leaves)
        if shapes not in self._by_shapes:
            traced = up_to_date(self.jitted.trace, *arguments)
            if len(traced.jaxpr.in_avals) > len(leaves) or _any_traced(leaves):
                return self.jitted(*arguments)  # It is part of the caller's own transform.
            self._by_shapes[shapes] = self._find(traced), traced.out_tree
        program, results = self._by_shapes[shapes]
        return results.unflatten(program(*leaves))

    def compile(self, traced: Any, *arguments: Any, donated: int = 0) -> Callable[..., Any]:
        """Compiles now. `traced` is from `self.jitted`, for these arguments.

        The program overwrites the first `donated` leaves of its arguments.
        """
        program = self._find(traced, donated).lower(*jax.tree.leaves(arguments)).compile()
        results = traced.out_tree
        return lambda *arguments: results.unflatten(program(*jax.tree.leaves(arguments)))

    def _find(self, traced: Any, donated: int = 0) -> Any:
        """A jitted function of the leaves. JAX itself keeps devices and its flags apart."""
        keys = _Keys()
        key = keys.of(traced.jaxpr), tuple(self._options.items()), donated
        with _lock:
            entry = _shared.pop(key, None)
            # A program may read its NumPy constants as it runs, and their owner may change them.
            if entry is None or any(content(array) != was for array, was in entry[1]):
                function: Any = functools.partial(core.jaxpr_as_fun(traced.jaxpr))
                function.__name__ = self._name
                how: Any = {"compiler_options": self._options or None}
                entry = jax.jit(function, donate_argnums=range(donated), **how), keys.arrays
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
        held = content(value)
        if np.ndim(value) and not isinstance(value, jax.Array):
            self.arrays.append((value, held))
        return held

    def _equations(self, jaxpr: Any) -> Hashable:
        numbers: dict[Any, int] = {}

        def name(variable: Any) -> Hashable:
            if isinstance(variable, core.Literal):
                return variable.aval, self._constant(variable.val)
            return variable.aval, numbers.setdefault(variable, len(numbers))

        lines: list[Hashable] = [*map(name, [*jaxpr.constvars, *jaxpr.invars])]
        for equation in jaxpr.eqns:
            params = equation.params
            # Their rules are new objects in every trace, and have been applied where needed.
            if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
                params = {"call_jaxpr": params["call_jaxpr"]}
            variables = map(name, [*equation.invars, *equation.outvars])
            settings = ((key, self.of(value)) for key, value in params.items())
            lines.append((equation.primitive, repr(equation.ctx), *variables, *settings))
        return (*lines, *map(name, jaxpr.outvars))


def content(value: Any) -> Hashable:
    """Equal only for constants with the same bits."""
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value.dtype, content(jax.random.key_data(value))
    array = np.asarray(value, order="C")
    raw = array.reshape(-1).view(np.uint8)
    return array.dtype, array.shape, hashlib.sha256(raw.data).digest()


def _is_a_librarys(file: str) -> bool:
    """`Layer.apply` runs the user's code."""
    roots = (sys.modules[name].__path__[0] + os.sep for name in _LIBRARIES if name in sys.modules)
    return file.startswith(tuple(roots)) and not file.endswith(f"{os.sep}_layer.py")


def _any_traced(leaves: list[Any]) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
