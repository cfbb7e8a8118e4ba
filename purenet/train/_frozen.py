"""Holding some weights as they are."""

from typing import Any

import jax

from purenet.layers._variables import Variables, is_under, leaves_by_path, near_paths
from purenet.train._digests import leaf_name


def check_frozen(frozen: tuple[str, ...], params: Variables, state: Variables) -> None:
    leaves = [*leaves_by_path(params), *leaves_by_path(state)]
    for path in frozen:
        if not any(is_under(leaf, [path]) for leaf in leaves):
            parts = [leaf.split("/") for leaf in leaves]
            known = {"/".join(names[:n]) for names in parts for n in range(1, len(names) + 1)}
            raise ValueError(
                f"frozen names {path!r}, but no weights have that path"
                f"{near_paths(path, sorted(known))}"
            )


def held(frozen: tuple[str, ...], old: Variables, new: Variables) -> Any:
    """`new`, but with `old`'s leaves under the frozen paths."""
    if not frozen:
        return new
    return jax.tree.map_with_path(
        lambda path, old, new: old if is_under(leaf_name(path), frozen) else new, old, new
    )
