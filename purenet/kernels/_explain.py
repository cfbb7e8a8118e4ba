"""`explain` says which path each op of a function takes, and `tune` measures which is fastest.

Only `tune` lets timings decide a path, and it runs only when a user calls it.
"""

import contextlib
import dataclasses
import itertools
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.interpreters import partial_eval

from purenet.core import jaxprs
from purenet.kernels import _primitive, _settings, _sharding
from purenet.kernels._check import Trial
from purenet.kernels._op import HAS_KERNELS, Arrays, Form, Function, Op, Shaped, Target
from purenet.kernels._settings import Choice, Choices, NoKernelError, Settings, card_named

ROUNDS = 5
LAUNCHES = 50  # In one dispatch, which alone takes longer than a small kernel.

_plain_calls = itertools.count()


class _OpCall(NamedTuple):
    op: Op
    placed: _sharding.Placement
    settings: Settings


@dataclasses.dataclass(frozen=True)
class _PlainCall(jaxprs.Note):
    choice: Choice


@contextlib.contextmanager
def listed_as(name: str, path: str, reason: str) -> Iterator[None]:
    """Has `explain` list the block: a call in plain JAX, which leaves no op in the program."""
    choice = Choice(name, Target.of(_settings.current()).name, path, reason)
    # The number tells equal calls apart. It stays out of the note, since notes are kept for good.
    with jaxprs.noted(_PlainCall(choice)), jax.named_scope(f"plain_call_{next(_plain_calls)}"):
        yield


def explain(function: Callable[..., Any], /, *args: Any, card: str | None = None) -> Choices:
    """Says which path each op in `function(*args)` takes, and why. The function is only traced.

    To see the backward pass too, explain the gradient. A call that the implementation "pallas"
    would raise for is listed as "refused".

        print(pn.kernels.explain(jax.grad(loss), params, batch, card="sm_90"))

    Args:
        function: anything that `jax.jit` accepts.
        args: its arguments, as arrays or `jax.ShapeDtypeStruct`s.
        card: an architecture such as "sm_90" to ask about, in place of the device at hand. The
            answer then lacks what only that card can tell: its checks and its tuned table.
    """
    with contextlib.nullcontext() if card is None else _settings.emulate(card):
        found = _traced_calls(function, args)

    named = None if card is None else Target(card_named(card).architecture, card_named(card))

    def choice(call: _OpCall | Choice, wait: bool) -> Choice:
        if isinstance(call, Choice):
            return dataclasses.replace(call, target=named.name) if named else call
        target = named or Target.of(call.settings)
        form = _primitive.choose(call.op, call.placed, target, call.settings, wait=wait)
        name = _primitive.describe(call.op, call.placed.arrays)
        return Choice(name, target.name, form.path, form.reason, form.tile)

    for call in found:  # So that the kernels are checked side by side.
        choice(call, wait=False)
    return Choices(tuple(choice(call, wait=True) for call in found))


def checks_kernels() -> bool:
    """Whether an op that is compiled now may have to wait for its kernel's check."""
    settings = _settings.current()
    return settings.implementation == "auto" and Target.of(settings).card is not None


def calls(function: Callable[..., Any], *args: Any) -> Iterator[tuple[Op, Sequence[Shaped]]]:
    """The ops whose results `function(*args)` needs, in order, each with its operands."""
    found = _traced_calls(function, args)
    return ((call.op, call.placed.arrays) for call in found if isinstance(call, _OpCall))


def _traced_calls(function: Callable[..., Any], args: Sequence[Any]) -> list[_OpCall | Choice]:
    """The calls that the results need, in order. One in plain JAX comes as its choice."""
    trace = jax.make_jaxpr(lambda *args: function(*args))
    try:  # Under the caller's own settings, JAX's cache serves a `jit` of the function too.
        jaxpr = jaxprs.jaxpr_of(trace(*args))
    except NoKernelError:
        with _settings.changed(explaining=True):
            jaxpr = jaxprs.jaxpr_of(trace(*args))
    needed, used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    program = _sharding.traced(jaxpr, args, used, isinstance(function, jax.stages.Wrapped))
    return list(_calls_in(needed, program, scope="", listed=set()))


def _calls_in(
    jaxpr: Any, program: _sharding.Program, scope: str, listed: set[tuple[str, str]]
) -> Iterator[_OpCall | Choice]:
    """A plain call spans many equations, so `listed` holds the numbers and names of those met."""
    for equation in jaxprs.own_equations(jaxpr):
        own_scope = f"{scope}/{equation.source_info.name_stack}"
        for note in jaxprs.notes_on(equation):
            if isinstance(note, _PlainCall):
                number = re.findall(r"plain_call_(\d+)", own_scope.partition(repr(note))[2])[0]
                name = note.choice.op
                if "transpose(" in own_scope:
                    name = name.replace(" (", " gradient (", 1)
                if (number, name) not in listed:
                    listed.add((number, name))
                    yield dataclasses.replace(note.choice, op=name)
        if equation.primitive is _primitive.primitive:
            op = equation.params["op"]
            settings = dataclasses.replace(equation.params["settings"], explaining=True)
            types = [variable.aval for variable in equation.invars]
            yield _OpCall(op, _sharding.place(op, types, settings, program), settings)
        for body in jaxprs.bodies(equation):  # Calls of one `jit` share a body, with its numbers.
            yield from _calls_in(body, program, own_scope, set(listed))


def tune(function: Callable[..., Any], /, *args: Any) -> Choices:
    """Measures the ops in `function(*args)` on this card, and has "auto" use the fastest paths.

    That changes the bits of later runs on this machine; `pin` repeats earlier choices. The winners
    are returned, and are added to the table that `python -m purenet.kernels tune` writes.

        pn.kernels.tune(jax.grad(loss), params, batch)

    Args:
        function: anything that `jax.jit` accepts. Each of its ops is timed on XLA and with each
            tile size. An entry serves that op at exactly those shapes.
        args: its arguments, as arrays or `jax.ShapeDtypeStruct`s.
    """
    import filelock  # Late: importing purenet loads only jax, numpy and optax.

    target = tuning_target()
    winners: dict[str, Choice] = {}
    for op, arrays in calls(function, *args):
        name = _primitive.describe(op, arrays)
        kernels = [f for f in op.forms(target, *arrays) if f.path == "pallas" and not f.refusal]
        if kernels and name not in winners:
            winners[name] = _fastest(name, target, _times(op, arrays, kernels, target))

    table = _primitive.table_of(target)
    table.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(table.with_suffix(".lock")):
        earlier = Choices.load(table) if table.exists() else Choices()
        Choices(tuple({**{c.op: c for c in earlier}, **winners}.values())).save(table)
    jax.clear_caches()  # Programs compiled so far follow the old table.
    return Choices(tuple(winners.values()))


def tuning_target() -> Target:
    target = Target.of(_settings.current())
    if not HAS_KERNELS or target.card is None or target.device is None:
        raise RuntimeError(
            "Tuning needs jax 0.11.2 or newer and an NVIDIA card from sm_80 to sm_121, but this is "
            f"jax {jax.__version__} on {target.name}. If there is a card, install purenet[cuda]."
        )
    return target


def _fastest(name: str, target: Target, times: dict[int | None, float]) -> Choice:
    best = min(times, key=times.__getitem__)
    labels = {tile: f"tile {tile}" if tile else "XLA" for tile in times}
    measured = ", ".join(f"{labels[tile]} {times[tile] * 1e6:.1f} us" for tile in times)
    return Choice(name, target.name, "pallas" if best else "xla", f"measured {measured}", best)


@_settings.for_kernels()
def _times(
    op: Op, arrays: Sequence[Shaped], kernels: Sequence[Form], target: Target
) -> dict[int | None, float]:
    """The seconds of XLA, under the tile None, and of each tile size that passes its check."""
    functions: dict[int | None, Function] = {None: op.reference}
    for form in kernels:
        if not _primitive.failure(op, arrays, form, target):
            functions[form.tile] = _primitive.runnable(op, form, target)
    operands = jax.device_put(Trial(op).examples(*arrays), target.device)
    launches = 1 if target.device.platform == "cpu" else LAUNCHES  # The interpreter is slow enough.
    return dict(zip(functions, _seconds(list(functions.values()), operands, launches), strict=True))


def _seconds(functions: Sequence[Function], operands: Arrays, launches: int) -> list[float]:
    """The median time of each function, taken in turns."""

    def repeated(function: Function) -> Callable[..., Any]:
        def once(_: Any, carry: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
            inputs, _ = lax.optimization_barrier(carry)  # Else XLA would compute it just once.
            return inputs, function(*inputs)

        return jax.jit(lambda *a: lax.fori_loop(1, launches, once, (a, function(*a)))[1])

    samples: dict[Any, list[float]] = {repeated(function): [] for function in functions}
    for _ in range(1 + ROUNDS):  # The first round compiles.
        for program, seconds in samples.items():
            started = time.perf_counter()
            jax.block_until_ready(program(*operands))
            seconds.append((time.perf_counter() - started) / launches)
    return [statistics.median(seconds[1:]) for seconds in samples.values()]
