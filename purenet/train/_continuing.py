"""How a second `fit` goes on with the optimizer's state of a first one.

A schedule-free optimizer takes its gradients at `b1 * x + (1 - b1) * z`, while a result has the
evaluation weights x. So a result's `opt_state` has `b1 = 1`, which is true of those weights, and
the second fit goes back to the point of its own `b1`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from purenet.core import Variables, is_key, is_split, is_under, leaf_name, leaves_by_name, on_host
from purenet.layers import is_adapter_scale
from purenet.train._devices import Devices
from purenet.train._start import TrainState, conformed
from purenet.train._update import Optimizer, first_opt_state, holes, stripped, updated, without


def opt_state_for_result(opt_state: Any) -> Any:
    return _map_schedule_free(lambda own: own._replace(b1=jnp.ones_like(own.b1)), opt_state)


def continued(
    optimizer: Optimizer, start: TrainState, given: optax.OptState, devices: Devices, *, check: bool
) -> tuple[TrainState, Any]:
    """Gives `start` with that state, and also `given` in the optimizer's own layout and dtypes.

    A newly frozen weight loses its part of the state, and an unfrozen one starts it anew.
    """
    params = start.params
    scales = set(filter(is_adapter_scale, holes(start.opt_state)))
    lacking = holes(given) | (scales - leaves_by_name(given).keys())
    expected = jax.tree.map_with_path(
        lambda path, leaf: None if leaf_name(path) in lacking else leaf,
        jax.eval_shape(lambda params: first_opt_state(optimizer, params, ()), params),
    )
    given = conformed("opt_state", given, expected, devices)
    given = jax.tree.map(lambda a, own: a if is_key(a) else a.astype(own.dtype), given, expected)

    def at_own_point(state: Any, own: Any) -> Any:
        nonlocal params
        if state.b1 != 1:
            return state
        z = leaves_by_name(state.z)
        params = jax.tree.map_with_path(
            lambda path, x: _between(x, z.get(leaf_name(path), x), own.b1), params
        )
        return state._replace(b1=own.b1)

    opt_state = jax.tree.map(
        lambda own, leaf: own if own is None or leaf is None else leaf,
        start.opt_state,
        given,
        is_leaf=lambda node: node is None,
    )
    opt_state = _map_schedule_free(at_own_point, opt_state, start.opt_state)
    if check:
        _check_continuable(optimizer, start, leaves_by_name(opt_state), holes(given))
    return dataclasses.replace(start, params=params, opt_state=opt_state), given


def _check_continuable(
    optimizer: Optimizer, start: TrainState, found: dict[str, Any], lacking: set[str]
) -> None:
    """Refuses leaves that would overrule the optimizer's settings, or mislead it on a weight."""
    own = leaves_by_name(stripped(("",), start.params, start.opt_state))  # Counts and settings.
    changed = [name for name in own if not _equal(own[name], found[name])]
    if overruling := sorted(_hyperparameters(optimizer, start).intersection(changed)):
        name = overruling[0]
        raise ValueError(
            f"opt_state has {name!r} at {found[name]}, and that would overrule the optimizer's "
            f"{own[name]}; give both one value, as with optax.tree.set(opt_state, "
            f"{name.rpartition('/')[2]}=...), or leave opt_state out"
        )
    untouched = _untouched_in_flat_state(start, [(own[name], found[name]) for name in changed])
    unfrozen = sorted(lacking & found.keys())
    for name in changed:
        # A count in the same node, as in Adam, corrects these moments. A schedule's does not.
        node = name[: name.rfind("/") + 1]
        if weight := next((moment for moment in unfrozen if moment.startswith(node)), untouched):
            raise ValueError(
                f"opt_state has nothing on {weight!r}, as that weight was frozen, and new moments "
                f"under the old {name!r} would make steps of the wrong size; leave opt_state out "
                "when weights thaw, or keep them frozen"
            )


def _untouched_in_flat_state(start: TrainState, pairs: list[tuple[Any, Any]]) -> str | None:
    """Names a trained weight whose state is still its first. `optax.flatten` has no None for it."""
    weights = leaves_by_name(start.params)
    ends = np.cumsum([leaf.size for leaf in weights.values()], dtype=int)
    moved = [a != b for a, b in pairs if a.ndim == 1 and a.size in ends[-1:]]
    if moved and any(a.ndim == 0 for a, _ in pairs):
        for (name, leaf), end in zip(weights.items(), ends, strict=True):
            is_untouched = not any(mask[end - leaf.size : end].any() for mask in moved)
            if is_untouched and not is_under(name, start.frozen):
                return name
    return None


def _hyperparameters(optimizer: Optimizer, start: TrainState) -> set[str]:
    """The leaves of the optimizer's state that hold its hyperparameters. No step changes them."""
    names: set[str] = set()

    def step(params: Variables, opt_state: Any) -> None:
        gradients, zero = without(start.frozen, params), jnp.zeros(())
        _, next_state, _ = updated(
            optimizer, opt_state, params, gradients, zero, lambda _: zero, start.frozen
        )
        before, after = leaves_by_name(opt_state), leaves_by_name(next_state)
        names.update(name for name, leaf in after.items() if leaf is before.get(name))

    jax.eval_shape(step, start.params, start.opt_state)
    # A wrapper such as `MultiSteps` copies every leaf, which hides that it stays the same.
    injected = optax.InjectStatefulHyperparamsState
    for path, node in jax.tree.leaves_with_path(start.opt_state, lambda n: isinstance(n, injected)):
        if isinstance(node, injected):
            fixed = node.hyperparams.keys() - node.hyperparams_states.keys()
            names.update(f"{leaf_name(path)}/hyperparams/{name}".lstrip("/") for name in fixed)
    return names


def _between(x: jax.Array, z: Any, b1: jax.Array) -> jax.Array:
    return x if z is x else jnp.where(x == z, x, b1 * x + (1 - b1) * z).astype(x.dtype)


def _map_schedule_free(function: Callable[..., Any], opt_state: Any, *others: Any) -> Any:
    def is_one(node: Any) -> bool:
        return isinstance(node, optax.contrib.ScheduleFreeState)

    def mapped(node: Any, *rest: Any) -> Any:
        return function(node, *rest) if is_one(node) else node

    return jax.tree.map(mapped, opt_state, *others, is_leaf=is_one)


def _equal(one: Any, other: Any) -> bool:
    if is_key(one) or is_split(one) or is_split(other):
        return bool((one == other).all())
    return np.array_equal(on_host(one), on_host(other))
