"""Times each kernel's tile sizes and XLA on the card at hand, and keeps the winners in its table.

This is the only place where a clock has a say, and it runs only when a user asks.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from purenet.kernels import _dispatch, _explain, _settings
from purenet.kernels._cards import default_device
from purenet.kernels._check import Trial
from purenet.kernels._choices import Choice, Choices
from purenet.kernels._op import HAS_KERNELS, Arrays, Form, Op, Shaped, Target

ROUNDS = 5
LAUNCHES = 50  # In one dispatch, which alone takes longer than a small kernel.


def tune(function: Callable[..., Any], /, *args: Any) -> Choices:
    """Measures the ops in `function(*args)` on this card, and has "auto" use the fastest paths.

    That changes the bits of later runs on this machine; `pin` repeats earlier choices. The winners
    are returned, and are added to the table that `python -m purenet.kernels tune` writes.

        pn.kernels.tune(jax.grad(loss), params, batch)
    """
    target = tuning_target()
    winners: dict[str, Choice] = {}
    for op, arrays, *_ in _explain.calls(function, *args):
        name = _dispatch.describe(op, arrays)
        kernels = [f for f in op.forms(target, *arrays) if f.path == "pallas" and not f.refusal]
        if kernels and name not in winners:
            winners[name] = _fastest(op, arrays, kernels, target)

    import filelock  # Late: importing purenet loads only jax, numpy and optax.

    table = _dispatch.table_of(target)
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
    name = _dispatch.describe(op, arrays)
    functions: dict[int | None, Callable[..., Arrays]] = {None: op.reference}
    for form in kernels:
        if not _dispatch.failure(op, arrays, form, target):
            functions[form.tile] = _dispatch.runnable(op, form, target)
    operands = jax.device_put(Trial(op).examples(*arrays), target.device)
    launches = 1 if target.device.platform == "cpu" else LAUNCHES  # The interpreter is slow enough.
    seconds = _seconds(list(functions.values()), operands, launches)
    times = dict(zip(functions, seconds, strict=True))
    best = min(times, key=times.__getitem__)
    measured = ", ".join(
        f"{f'tile {t}' if t else 'XLA'} {s * 1e6:.1f} us" for t, s in times.items()
    )
    return Choice(name, target.name, "pallas" if best else "xla", f"measured {measured}", best)


def _seconds(
    functions: Sequence[Callable[..., Arrays]], operands: Arrays, launches: int
) -> list[float]:
    """The median time of each function, taken in turns."""

    def repeated(function: Callable[..., Arrays]) -> Callable[..., Any]:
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
