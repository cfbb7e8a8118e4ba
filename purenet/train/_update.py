"""The optimizer's update: optax's many signatures and wrappers, and the weights that stay frozen.

`frozen` is a tuple of paths. It splits a tree into two of the same layout, `without` and `only`,
of which each has None where the other has a leaf. `joined` puts them together again.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from purenet.core import Variables, is_under, joined, leaf_name

Optimizer: TypeAlias = optax.GradientTransformation
Frozen = tuple[str, ...]
Objective = Callable[[Variables], jax.Array]


def without(frozen: Frozen, tree: Any) -> Any:
    """`tree`, with None under the frozen paths."""
    if not frozen:
        return tree
    return jax.tree.map_with_path(lambda p, a: None if is_under(leaf_name(p), frozen) else a, tree)


def only(frozen: Frozen, tree: Any) -> Any:
    """`tree`, with None everywhere else."""
    return jax.tree.map_with_path(lambda p, a: a if is_under(leaf_name(p), frozen) else None, tree)


def holes(tree: Any) -> set[str]:
    """The paths at which `tree` has None."""
    found = jax.tree.leaves_with_path(tree, lambda node: node is None)
    return {leaf_name(path) for path, leaf in found if leaf is None}


def check_optimizer(optimizer: Any) -> None:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be one optax optimizer, such as optax.adam(1e-3), got {optimizer!r}"
        )


def stages(given: Any) -> Sequence[Any]:
    """A ladder as it is, or one optimizer in a list. An optax optimizer is a tuple too."""
    return given if isinstance(given, list | tuple) and not hasattr(given, "update") else [given]


def first_opt_state(optimizer: Optimizer, params: Variables, frozen: Frozen) -> Any:
    """The state has None in the place of all that it would keep about a frozen weight."""
    if not frozen:
        return jax.tree.map(jnp.asarray, optimizer.init(params))
    seen = joined(without(frozen, params), _stand_ins(optimizer, params, frozen))
    return jax.tree.map(jnp.asarray, stripped(frozen, params, optimizer.init(seen)))


def updated(
    optimizer: Optimizer,
    opt_state: Any,
    params: Variables,
    gradients: Variables,
    value: jax.Array,
    objective: Objective,
    frozen: Frozen = (),
) -> tuple[Variables, Any, Variables]:
    """Gives the next params and optimizer state, and the updates.

    `gradients`, `objective` and the updates lack the frozen weights. The optimizer gets whatever it
    takes of what line searches, plateaus and SAM need.
    """
    if _holds(opt_state, optax.LookaheadState):
        raise TypeError(
            "optax.lookahead trains a pair of fast and slow weights, and a model has one set; "
            "use average= for slow weights, or write a step of your own"
        )
    trained = seen = without(frozen, params)
    whole = opt_state
    if frozen:
        zeros = _stand_ins(optimizer, params, frozen)
        seen, gradients = joined(trained, zeros), joined(gradients, zeros)
        whole = _held(frozen, params, jax.tree.map(_zeros, optimizer.init(seen)), opt_state)
    # JAX's gradient of a complex weight is the conjugate of the way uphill.
    gradients = jax.tree.map(lambda g: g.conj() if jnp.iscomplexobj(g) else g, gradients)

    def loss(params: Variables) -> jax.Array:
        return objective(without(frozen, params))

    extras = {"value": value, "grad": gradients, "value_fn": loss}
    if _holds(opt_state, optax.contrib.SAMState):
        extras["grad_fn"] = lambda params, _: jax.grad(loss)(params)
    updates, after = _update(optimizer, gradients, whole, seen, **extras)
    updates = without(frozen, updates)
    jax.tree.map_with_path(_check_shape, trained, updates)
    after = _held(frozen, params, opt_state, after) if frozen else after
    return joined(optax.apply_updates(trained, updates), params), after, updates


def _update(optimizer: Optimizer, *operands: Any, **extras: Any) -> Any:
    while True:
        try:
            return optimizer.update(*operands, **extras)
        except TypeError as error:  # A wrapper's signature does not tell what is inside it.
            unwanted = [n for n in extras if f"unexpected keyword argument {n!r}" in str(error)]
            if not unwanted:
                raise
            del extras[unwanted[0]]


def _stand_ins(optimizer: Optimizer, params: Variables, frozen: Frozen) -> Variables:
    """What the optimizer sees of each frozen weight: a single zero, with the weight's axes.

    So masks and labels that are laid out as the params still fit, and a frozen weight cannot reach
    the others, as through a decay and then a global norm. The zero has a trained weight's dtype,
    since some optimizers keep their sums in the narrowest dtype that they see.
    """

    def kept(seen: Variables) -> list[Any]:
        opt_state = stripped(frozen, params, jax.eval_shape(optimizer.init, seen))
        return [leaf.shape for leaf in jax.tree.leaves(opt_state)]

    weights = only(frozen, params)
    dtype = next((a.dtype for a in jax.tree.leaves(without(frozen, params))), jnp.float32)
    single = jax.tree.map(lambda a: jnp.zeros((1,) * a.ndim, dtype), weights)
    with contextlib.suppress(TypeError, ValueError):
        if kept(joined(single, params)) == kept(params):
            return single
    # It needs their shapes, as `optax.flatten` does.
    return jax.tree.map(lambda a: jnp.zeros_like(a, dtype), weights)


def stripped(frozen: Frozen, params: Variables, opt_state: Any) -> Any:
    """`opt_state`, with None in the place of what it keeps about the frozen weights."""
    return _held(frozen, params, jax.tree.map(lambda _: None, opt_state), opt_state)


def _held(frozen: Frozen, params: Variables, old: Any, new: Any) -> Any:
    """The optimizer state `new`, but with what `old` keeps about the frozen weights."""
    marks = jax.tree.map_with_path(lambda path, _: is_under(leaf_name(path), frozen), params)
    layout: Any = jax.tree.structure(marks)

    def is_like_params(node: Any) -> bool:
        with contextlib.suppress(ValueError):
            return isinstance(node, Mapping) and bool(layout.flatten_up_to(node))
        return False

    def part(new: Any, old: Any) -> Any:
        if not is_like_params(new):
            return new
        return jax.tree.map(lambda is_frozen, new, old: old if is_frozen else new, marks, new, old)

    return jax.tree.map(part, new, old, is_leaf=is_like_params)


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
