"""Which weights are frozen, and trees with None in their place.

Between steps, `fit` keeps the frozen weights apart from its state. So nothing that copies, saves or
digests a state touches them.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from purenet.core import (
    Variables,
    as_paths,
    check_patterns,
    is_under,
    joined,
    leaf_name,
    leaves_by_path,
)
from purenet.layers.extend import is_adapter_scale

Patterns = str | Iterable[str]


def frozen_paths(
    frozen: Patterns, trainable: Patterns | None, params: Variables, state: Variables
) -> tuple[str, ...]:
    """The layers and leaves that `fit`'s two arguments freeze, as plain paths.

    An adapter's scale is a setting that travels with the weights, so it is always frozen.
    """
    frozen, weights, statistics = as_paths(frozen), leaves_by_path(params), leaves_by_path(state)
    leaves = [*weights, *statistics]
    check_patterns("frozen", frozen, leaves)
    plain = tuple(path for path in frozen if "*" not in path)
    if trainable is None and plain == frozen:
        return as_paths([*plain, *filter(is_adapter_scale, weights)])
    moving = {path for path in leaves if not (is_under(path, frozen) or is_adapter_scale(path))}
    if trainable is not None:
        check_patterns("trainable", trainable := as_paths(trainable), leaves)
        named = {path for path in moving if is_under(path, trainable)}
        if not named:
            cause = "frozen covers all that it names" if trainable else "it is empty"
            raise ValueError(f"trainable leaves nothing to train, as {cause}")
        # A layer that trains goes by its batch's statistics, so its running ones must follow.
        layers, training = _around(weights), _around(named & weights.keys())
        moving = named | {
            path
            for path in moving & statistics.keys()
            if max(_around([path]) & layers, key=len, default=None) in training
        }
    opened = _around(moving) | moving | {""}
    whole = (min((_around([p]) | {p}) - opened, key=len) for p in leaves if p not in moving)
    return as_paths(dict.fromkeys([*plain, *whole]))


def check_something_trains(frozen: tuple[str, ...], params: Variables) -> None:
    if (paths := leaves_by_path(params)) and all(is_under(path, frozen) for path in paths):
        raise ValueError(
            "frozen and trainable leave nothing to train, as all the params are frozen; let one "
            f"train, such as {next(iter(paths))!r}. Statistics, such as BatchNorm's, are no params"
        )


def without(frozen: tuple[str, ...], tree: Any) -> Any:
    """`tree`, with None under the frozen paths."""
    if not frozen:
        return tree
    return jax.tree.map_with_path(lambda p, a: None if is_under(leaf_name(p), frozen) else a, tree)


def only(frozen: tuple[str, ...], tree: Any) -> Any:
    """`tree`, with None everywhere else."""
    return jax.tree.map_with_path(lambda p, a: a if is_under(leaf_name(p), frozen) else None, tree)


def holes(tree: Any) -> set[str]:
    """The paths at which it has None."""
    found = jax.tree.leaves_with_path(tree, _is_none)
    return {leaf_name(path) for path, leaf in found if leaf is None}


def with_frozen(state: Any, weights: Mapping[str, Any]) -> Any:
    """`weights` has the frozen part of some of the state's fields."""
    fields = {name: joined(getattr(state, name), tree) for name, tree in weights.items()}
    return dataclasses.replace(state, **fields)


def without_frozen(state: Any, weights: Mapping[str, Any]) -> Any:
    fields = jax.tree.map(
        lambda frozen, leaf: leaf if frozen is None else None,
        dict(weights),
        {name: getattr(state, name) for name in weights},
        is_leaf=_is_none,
    )
    return dataclasses.replace(state, **fields)


def _around(paths: Iterable[str]) -> set[str]:
    """The layers that they lie in, with the model itself as the empty path."""
    parts = (path.split("/") for path in paths)
    return {"/".join(names[:count]) for names in parts for count in range(len(names))}


def _is_none(node: Any) -> bool:
    return node is None
