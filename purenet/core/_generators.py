"""Random numbers that come from no key. Tracing draws them once, and every step gets the same.

Nothing here seeds or restores a generator, and what another thread draws is never blamed.
"""

import itertools
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from purenet.core._programs import content, traced_anew, up_to_date
from purenet.core.jaxprs import jaxpr_of

_WAY_ON = (
    "a compiled program would repeat the same noise at every step. Draw with jax.random: from "
    "scope.key() in a layer, and from the key that a step or an augmentation is given"
)


def without_global_draws(what: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, unless it draws from NumPy's or Python's global generator."""
    before = _numpy_state(), random.getstate()
    result = function(*arguments)
    has_moved = before != (_numpy_state(), random.getstate())
    if has_moved and (owner := _generator_of(lambda: traced_anew(function, *arguments))):
        raise ValueError(f"{what} draws from {owner}'s global generator, so {_WAY_ON}")
    return result


def check_no_draws(what: str, trace: Callable[[], Any], first: Any) -> None:
    """Traces again, which also shows any other generator. `first` is what `trace` gave before."""
    second = without_global_draws(what, up_to_date, trace)
    # The first may differ only because JAX kept an older trace of the user's own `jit`.
    if _differ(first, second) and _differ(second, up_to_date(trace)):
        raise ValueError(
            f"{what} has other numbers each time it is traced, as from a generator of NumPy's or "
            f"Python's, a counter or a clock, so {_WAY_ON}"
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
        if a is b or isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
            return True
        return a is not None and b is not None and content(a) == content(b)

    programs = (p if hasattr(p, "eqns") else p.jaxpr for p in (first, second))
    return not all(itertools.starmap(are_alike, itertools.zip_longest(*map(_numbers, programs))))


def _numbers(value: Any) -> Iterator[Any]:
    """A program's constants and numeric settings, between the names of its primitives."""
    if hasattr(value, "eqns"):
        yield from getattr(value, "consts", ())
        for equation in jaxpr_of(value).eqns:
            yield equation.primitive.name
            yield from _numbers((*equation.invars, *equation.params.values()))
        yield from _numbers(jaxpr_of(value).outvars)
    elif isinstance(value, core.Literal):
        yield value.val
    elif isinstance(value, tuple | list):
        for part in value:
            yield from _numbers(part)
    elif isinstance(value, int | float | np.number | np.ndarray):
        yield value
