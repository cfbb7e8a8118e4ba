"""What stands between the step and optax: its many signatures, its wrappers, and frozen weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from purenet.core import Variables, is_under, leaf_name

Objective = Callable[[Variables], jax.Array]


def check_optimizer(optimizer: Any) -> None:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be one optax optimizer, such as optax.adam(1e-3), got {optimizer!r}"
        )


def stages(given: Any) -> Sequence[Any]:
    """A ladder as it is, or one optimizer in a list. An optax optimizer is a tuple too."""
    return given if isinstance(given, list | tuple) and not hasattr(given, "update") else [given]


def first_opt_state(
    optimizer: optax.GradientTransformation, params: Variables, frozen: tuple[str, ...]
) -> Any:
    opt_state = optimizer.init(params)
    if frozen:  # Some measure the starting weights as a whole.
        seen = optimizer.init(held(frozen, jax.tree.map(_zeros, params), params))
        opt_state = _held_throughout(frozen, params, opt_state, seen)
    return jax.tree.map(jnp.asarray, opt_state)


def updated(
    optimizer: optax.GradientTransformation,
    opt_state: Any,
    params: Variables,
    gradients: Variables,
    value: jax.Array,
    objective: Objective,
    frozen: tuple[str, ...] = (),
) -> tuple[Variables, Any]:
    """The next params and optimizer state.

    The optimizer sees zeros for a frozen weight and for what it keeps about one. So neither can
    reach the other weights, as through a decay and then a global norm.
    """
    seen = given = params, opt_state
    if frozen:
        seen = _held_throughout(frozen, params, jax.tree.map(_zeros, given), given)
    updates, opt_state = updates_of(optimizer, seen[1], seen[0], gradients, value, objective)
    results = optax.apply_updates(params, updates), opt_state
    return _held_throughout(frozen, params, given, results) if frozen else results


def updates_of(
    optimizer: optax.GradientTransformation,
    opt_state: Any,
    params: Variables,
    gradients: Variables,
    value: jax.Array,
    objective: Objective,
) -> tuple[Variables, Any]:
    """`optimizer.update`, with whatever it takes of what line searches, plateaus and SAM need."""
    if _holds(opt_state, optax.LookaheadState):
        raise TypeError(
            "optax.lookahead trains a pair of fast and slow weights, and a model has one set; "
            "use average= for slow weights, or write a step of your own"
        )
    # JAX's gradient of a complex weight is the conjugate of the way uphill.
    gradients = jax.tree.map(lambda g: g.conj() if jnp.iscomplexobj(g) else g, gradients)
    extras = {"value": value, "grad": gradients, "value_fn": objective}
    if _holds(opt_state, optax.contrib.SAMState):
        extras["grad_fn"] = lambda params, _: jax.grad(objective)(params)
    while True:
        try:
            updates, opt_state = optimizer.update(gradients, opt_state, params, **extras)
            break
        except TypeError as error:  # A wrapper's signature does not tell what is inside it.
            unwanted = [n for n in extras if f"unexpected keyword argument {n!r}" in str(error)]
            if not unwanted:
                raise
            del extras[unwanted[0]]
    jax.tree.map_with_path(_check_shape, params, updates)
    return updates, opt_state


def held(frozen: tuple[str, ...], old: Variables, new: Variables) -> Any:
    """`new`, but with `old`'s leaves under the frozen paths."""
    if not frozen:
        return new
    return jax.tree.map_with_path(
        lambda path, old, new: old if is_under(leaf_name(path), frozen) else new, old, new
    )


def _held_throughout(frozen: tuple[str, ...], params: Variables, old: Any, new: Any) -> Any:
    """`held`, for each part of the trees that is laid out as `params` is."""

    def is_like_params(node: Any) -> bool:
        return isinstance(node, Mapping) and node.keys() == params.keys()

    return jax.tree.map(
        lambda old, new: held(frozen, old, new) if is_like_params(old) else new,
        old,
        new,
        is_leaf=is_like_params,
    )


def _check_shape(path: Any, weight: jax.Array, update: Any) -> None:
    if jnp.shape(update) != weight.shape:
        raise ValueError(
            f"the optimizer's update of {leaf_name(path)!r} has shape {jnp.shape(update)}, but the "
            f"weight has {weight.shape}; one that needs a gradient for each example, such as "
            "optax.contrib.dpsgd, needs a step of your own"
        )


def _holds(opt_state: Any, kind: type) -> bool:
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, kind))
    return any(isinstance(node, kind) for node in nodes)


def _zeros(leaf: Any) -> Any:
    return jnp.zeros_like(leaf) if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact) else leaf
