"""Nested dicts of arrays, read and written by path."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from purenet.text import printable

Variables = dict[str, Any]
Path = tuple[str, ...]


@jax.tree_util.register_pytree_with_keys_class
class FrozenState(dict[str, Any]):
    """The state of a child from `Scope.pure`, which tells its `apply` what is frozen in it.

    The paths are part of the pytree's structure, so they pass through every JAX transform.
    """

    paths: tuple[str, ...]

    @classmethod
    def of(cls, state: Variables, paths: tuple[str, ...]) -> Variables:
        if not paths:
            return state
        marked = cls(state)
        marked.paths = paths
        return marked

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        names = tuple(sorted(self))
        return [(jax.tree_util.DictKey(name), self[name]) for name in names], (names, self.paths)

    @classmethod
    def tree_unflatten(cls, fixed: Any, values: Any) -> Variables:
        return cls.of(dict(zip(fixed[0], values, strict=True)), fixed[1])


def read(tree: Any, path: Path) -> Any:
    """The leaf or branch at `path`, or None."""
    for name in path:
        tree = tree.get(name) if isinstance(tree, Mapping) else None
    return tree


def written(tree: Mapping[str, Any], path: Path, value: Any) -> Variables:
    """A copy of `tree` with `value` at `path`: the caller's dicts are never changed."""
    name, rest = path[0], path[1:]
    return {**tree, name: written(tree.get(name, {}), rest, value) if rest else value}


def leaves_by_path(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"block/conv_0/kernel": array, ...}`."""
    leaves = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            leaves.update(leaves_by_path(value, f"{prefix}{name}/"))
        else:
            leaves[f"{prefix}{name}"] = value
    return leaves


def as_paths(paths: str | Iterable[str]) -> tuple[str, ...]:
    """One path or several, as a tuple."""
    found = tuple(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else (paths,)
    if not all(isinstance(path, str) for path in found):
        raise TypeError(f"expected paths such as 'block/conv_0', got {paths!r}")
    return found


def is_under(path: str, roots: Iterable[str]) -> bool:
    """Whether `path` is one of `roots`, or lies inside one. All lies inside the empty path."""
    return any(root in (path, "") or path.startswith(f"{root}/") for root in roots)


def seen_from(path: str, roots: Iterable[str]) -> tuple[str, ...]:
    """Those of `roots` that concern the layer at `path`, as paths inside that layer."""
    if is_under(path, roots):
        return ("",)
    return tuple(root.removeprefix(f"{path}/") for root in roots if root.startswith(f"{path}/"))


def near_paths(path: str, known: Iterable[str]) -> str:
    """A clause that lists the known paths which resemble `path`, or nothing."""
    near = difflib.get_close_matches(path, list(known), n=3, cutoff=0.4)
    return f" (nearest: {printable(', '.join(near))})" if near else ""


def check_frozen(frozen: tuple[str, ...], params: Variables, state: Variables) -> None:
    """Refuses a frozen path with no variable under it."""
    leaves = [*leaves_by_path(params), *leaves_by_path(state)] if frozen else []
    for path in frozen:
        if not path or not any(is_under(leaf, [path]) for leaf in leaves):
            parts = [leaf.split("/") for leaf in leaves]
            known = {"/".join(names[:n]) for names in parts for n in range(1, len(names) + 1)}
            raise ValueError(
                f"frozen names {path!r}, but no weights have that path"
                f"{near_paths(path, sorted(known))}"
            )
