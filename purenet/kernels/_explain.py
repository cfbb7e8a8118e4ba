"""`explain` says which path each op of a function takes, and `tune` measures which is fastest.

Only `tune` lets timings decide a path, and it runs only when a user calls it.
"""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from purenet.core.jaxprs import Equation, equations, jaxpr_of, own_equations
from purenet.kernels import _primitive, _settings, _sharding
from purenet.kernels._check import Trial
from purenet.kernels._op import HAS_KERNELS, Arrays, Form, Function, Op, Shaped, Target
from purenet.kernels._primitive import primitive
from purenet.kernels._settings import Choice, Choices, Settings, card_named, default_device

ROUNDS = 5
LAUNCHES = 50  # In one dispatch, which alone takes longer than a small kernel.


class Call(NamedTuple):
    op: Op
    arrays: tuple[Shaped, ...]
    settings: Settings
    partitioned: bool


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
        found, program = _trace(function, args)

    def choice(equation: Equation, wait: bool) -> Choice:
        settings = equation.params["settings"]
        if card is None:
            target = Target.of(default_device().platform, settings)
        else:
            target = Target(card_named(card).architecture, card_named(card))
        if equation.primitive is _mark:
            return dataclasses.replace(equation.params["choice"], target=target.name)
        op, arrays, _, partitioned = _call(equation, program)
        form = _primitive.choose(op, arrays, target, settings, partitioned=partitioned, wait=wait)
        name = _primitive.describe(op, arrays)
        return Choice(name, target.name, form.path, form.reason, form.tile)

    for equation in found:  # So that the kernels are checked side by side.
        choice(equation, wait=False)
    return Choices(tuple(choice(equation, wait=True) for equation in found))


def checks_kernels() -> bool:
    """Whether an op that is compiled now may have to wait for its kernel's check."""
    settings = _settings.current()
    target = Target.of(default_device().platform, settings)
    return settings.implementation == "auto" and target.card is not None


def calls(function: Callable[..., Any], *args: Any) -> Iterator[Call]:
    """The ops whose results `function(*args)` needs, in order."""
    found, program = _trace(function, args)
    return (_call(equation, program) for equation in found if equation.primitive is primitive)


def trace_for_both(function: Any, *args: Any) -> Any:
    """`function.trace(*args)`, traced as `explain` traces it, so that JAX's cache serves both.

    It traces again if that program holds a mark, or an op whose refusal it would not raise.
    """
    if _settings.current().implementation != "pallas":
        with _settings.changed(explaining=True):
            traced = function.trace(*args)
        if all(
            equation.primitive is primitive
            and equation.params["settings"].implementation != "pallas"
            for equation in _ours(traced)
        ):
            return traced
    return function.trace(*args)


def _call(equation: Equation, program: _sharding.Program) -> Call:
    op, settings = equation.params["op"], equation.params["settings"]
    types = [variable.aval for variable in equation.invars]
    if not (mesh := _sharding.mesh_of(types)).empty:  # In `shard_map`, or under `jax.set_mesh`.
        program = program._replace(partitioned=_sharding.is_left_to_xla(mesh, mesh.manual_axes))
    arrays, shares = _sharding.place(op, types, settings, program)
    return Call(op, arrays, settings, program.partitioned and not shares)


def _trace(
    function: Callable[..., Any], args: Sequence[Any]
) -> tuple[list[Equation], _sharding.Program]:
    """The equations of the ops and marks that the results need, and the program around them."""
    with _settings.changed(explaining=True):
        jaxpr = jaxpr_of(jax.make_jaxpr(lambda *args: function(*args))(*args))
    needed, used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    shardings: dict[object, object] = {
        variable: getattr(leaf, "sharding", None)
        for variable, leaf in zip(jaxpr.invars, jax.tree.leaves(args), strict=True)
    }
    if isinstance(function, jax.stages.Wrapped):  # Its `in_shardings` place the arguments.
        for equation in own_equations(jaxpr):
            given = zip(equation.invars, equation.params.get("in_shardings", ()), strict=False)
            for variable, sharding in given:
                if isinstance(sharding, jax.NamedSharding) and variable in jaxpr.invars:
                    shardings[variable] = sharding
    return _ours(needed), _sharding.traced(jaxpr, list(shardings.values()), used)


def _ours(program: Any) -> list[Equation]:
    return [equation for equation in equations(program) if equation.primitive in (primitive, _mark)]


# A call that is computed as plain JAX leaves no op in the program. So in `explain`'s own trace its
# result passes through a mark: an identity that holds the `Choice`, and that derivatives inherit.
_mark = Primitive("purenet_plain")


def marked(result: Any, name: str, arrays: Sequence[Shaped], path: str, reason: str) -> Any:
    """The `result` of a call in plain JAX, which `explain` will list with this path and reason."""
    settings = _settings.current()
    if not settings.explaining:
        return result
    choice = Choice(_primitive.describe(name, arrays), "", path, reason)
    return jax.tree.map(lambda leaf: _mark.bind(leaf, choice=choice, settings=settings), result)


def _mark_derivative(kind: str, x: jax.Array, choice: Choice, settings: Settings) -> jax.Array:
    op, details = choice.op.split(" (", 1)
    choice = dataclasses.replace(choice, op=f"{op.split()[0]} {kind} ({details}")
    return _mark.bind(x, choice=choice, settings=settings)


_mark.def_impl(lambda x, **_: x)
_mark.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_mark, lambda context, x, **_: [x])
batching.defvectorized(_mark)
ad.primitive_jvps[_mark] = lambda primals, tangents, **params: (
    _mark.bind(*primals, **params),
    _mark_derivative("tangent", tangents[0], **params),
)
ad.primitive_transposes[_mark] = lambda cotangent, x, **params: [
    _mark_derivative("gradient", ad.instantiate_zeros(cotangent), **params)
]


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
    target = tuning_target()
    winners: dict[str, Choice] = {}
    for op, arrays, *_ in calls(function, *args):
        name = _primitive.describe(op, arrays)
        kernels = [f for f in op.forms(target, *arrays) if f.path == "pallas" and not f.refusal]
        if kernels and name not in winners:
            winners[name] = _fastest(op, arrays, kernels, target)

    import filelock  # Late: importing purenet loads only jax, numpy and optax.

    table = _primitive.table_of(target)
    table.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(table.with_suffix(".lock")):
        earlier = Choices.load(table) if table.exists() else Choices()
        Choices(tuple({**{c.op: c for c in earlier}, **winners}.values())).save(table)
    jax.clear_caches()  # Programs compiled so far follow the old table.
    return Choices(tuple(winners.values()))


def tuning_target() -> Target:
    target = Target.of(default_device().platform, _settings.current())
    if not HAS_KERNELS or target.card is None or target.device is None:
        raise RuntimeError(
            "Tuning needs jax 0.11.2 or newer and an NVIDIA card from sm_80 to sm_121, but this is "
            f"jax {jax.__version__} on {target.name}. If there is a card, install purenet[cuda]."
        )
    return target


@_settings.for_kernels()
def _fastest(op: Op, arrays: Sequence[Shaped], kernels: Sequence[Form], target: Target) -> Choice:
    """The winner among XLA (under the tile None) and each tile size that passes its check."""
    name = _primitive.describe(op, arrays)
    functions: dict[int | None, Function] = {None: op.reference}
    for form in kernels:
        if not _primitive.failure(op, arrays, form, target):
            functions[form.tile] = _primitive.runnable(op, form, target)
    operands = jax.device_put(Trial(op).examples(*arrays), target.device)
    launches = 1 if target.device.platform == "cpu" else LAUNCHES  # The interpreter is slow enough.
    seconds = _seconds(list(functions.values()), operands, launches)
    times = dict(zip(functions, seconds, strict=True))
    best = min(times, key=times.__getitem__)
    measured = ", ".join(
        f"{f'tile {t}' if t else 'XLA'} {s * 1e6:.1f} us" for t, s in times.items()
    )
    return Choice(name, target.name, "pallas" if best else "xla", f"measured {measured}", best)


def _seconds(functions: Sequence[Function], operands: Arrays, launches: int) -> list[float]:
    """The median time of each function, taken in turns."""

    def repeated(function: Function) -> Callable[..., Any]:
        def once(_: Any, carry: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
            inputs, _ = lax.optimization_barrier(carry)  # Else XLA would compute it just once.
            return inputs, function(*inputs)

        return jax.jit(lambda *a: lax.fori_loop(1, launches, once, (a, function(*a)))[1])

    programs = [repeated(function) for function in functions]
    samples: list[list[float]] = [[] for _ in programs]
    for _ in range(1 + ROUNDS):
        for program, seconds in zip(programs, samples, strict=True):
            started = time.perf_counter()
            jax.block_until_ready(program(*operands))
            seconds.append((time.perf_counter() - started) / launches)
    return [statistics.median(seconds[1:]) for seconds in samples]  # The first call compiles.
