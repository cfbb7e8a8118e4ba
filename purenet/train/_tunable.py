"""Optimizers that carry their hyper-parameters in their state, so one program serves all values."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from purenet.train._update import check_optimizer, stages, updated


def tunable(make: Callable[..., Any], points: Sequence[Mapping[str, Any]]) -> list[Any]:
    """`make(**point)` for each point. Those that differ in floats alone share their `update`."""
    plain = [make(**point) for point in points]
    for made in plain:
        for optimizer in stages(made):
            check_optimizer(optimizer)
    # Whole numbers count too, beside a float: [0, 0.1] is a list of floats.
    floats = [
        name
        for name in points[0]
        if all(isinstance(point[name], int | float) for point in points)
        and any(isinstance(point[name], float) for point in points)
    ]
    if not floats:
        return plain
    rules: dict[tuple[Any, ...], _Rule] = {}

    def carrying(point: Mapping[str, Any], stage: int) -> optax.GradientTransformation:
        fixed = {name: value for name, value in point.items() if name not in floats}
        rule = rules.setdefault((stage, *map(id, fixed.values())), _Rule(make, fixed, stage))
        values = {name: float(point[name]) for name in floats}
        return optax.GradientTransformationExtraArgs(functools.partial(rule.init, values), rule)

    try:
        for point in points:
            given = {name: float(point[name]) for name in floats}
            jax.eval_shape(functools.partial(_try_out, make, point), given)
    except (jax.errors.JAXTypeError, TypeError):
        warnings.warn(
            f"make_optimizer needs {' or '.join(floats)} as a Python number, so each value is "
            "compiled apart; optax.scale(rate) after an optimizer of rate 1 compiles once",
            stacklevel=3,
        )
        return plain
    return [
        carrying(point, 0)
        if hasattr(made, "update")
        else [carrying(point, stage) for stage in range(len(made))]
        for point, made in zip(points, plain, strict=True)
    ]


@dataclasses.dataclass(frozen=True, eq=False)
class _Rule:
    """An `update` whose state is `(hyper-parameters, the optimizer's own state)`."""

    make: Callable[..., Any]
    fixed: Mapping[str, Any]
    stage: int

    def init(self, values: Mapping[str, float], params: Any) -> Any:
        arrays = {name: jnp.asarray(value, float) for name, value in values.items()}
        return arrays, jax.tree.map(jnp.asarray, self._made(values).init(params))

    def __call__(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        values, inner = state
        updates, new = self._made(values).update(updates, inner, params, **extra)
        # An array, unlike a Python float, would widen a state of bfloat16.
        return updates, (values, jax.tree.map(lambda a, b: a.astype(b.dtype), new, inner))

    def _made(self, values: Mapping[str, Any]) -> Any:
        return stages(self.make(**self.fixed, **values))[self.stage]


def _try_out(make: Callable[..., Any], point: Mapping[str, Any], traced: Mapping[str, Any]) -> None:
    """Takes a step with traced values. It raises if `make` needs them as Python numbers."""
    params = {"weight": jnp.ones((2, 2))}
    for optimizer in stages(make(**{**point, **traced})):
        # A schedule looks at its values only in a step. A mask may not suit these stand-ins.
        with contextlib.suppress(ValueError, KeyError):
            state = optimizer.init(params)
            updated(optimizer, state, params, params, jnp.ones(()), lambda p: p["weight"].sum())
