"""Params and state: nested dicts of arrays that are read, written, matched and hashed by path."""

import difflib
import fnmatch
import functools
import hashlib
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core._arrays import is_float, is_split, on_host, raw_bytes
from purenet.text import printable

Variables = dict[str, Any]
Path = tuple[str, ...]
_BLOCK_BYTES = 2**24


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


def leaf_name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def leaves_by_name(tree: Any) -> dict[str, Any]:
    """As `leaves_by_path`, for any pytree, and in the order in which JAX flattens it."""
    return {leaf_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def unmatched(
    have: Mapping[str, Any], need: Mapping[str, Any], form: Callable[[Any], object] = np.shape
) -> tuple[list[str], list[str], list[str]]:
    """The names that `have` lacks, those whose leaves differ in `form`, and those to spare."""
    missing = [name for name in need if name not in have]
    unlike = [name for name in need if name in have and form(have[name]) != form(need[name])]
    return missing, unlike, [name for name in have if name not in need]


def check_leaves(
    what: str, have: Mapping[str, Any], need: Mapping[str, Any], maker: str = "the model"
) -> None:
    """Refuses the leaves `have`, unless they have just the names and shapes that `maker` needs."""
    missing, unlike, spare = unmatched(have, need)
    if missing:
        raise ValueError(f"{what} has no {missing[0]!r}{near_paths(missing[0], have)}")
    if unlike:
        raise ValueError(
            f"{what} has {unlike[0]!r} of shape {np.shape(have[unlike[0]])}, "
            f"but {maker} needs {np.shape(need[unlike[0]])} for this input"
        )
    if spare:
        names = printable(", ".join(sorted(spare)))
        raise ValueError(f"{what} has leaves that {maker} does not: {names}")


class _Patterns(tuple[str, ...]):
    """Paths with an index, so that a look-up does not go through them all."""

    @functools.cached_property
    def _by_head(self) -> dict[str, list[str]]:
        """Lists each pattern under the deepest layer that it spells with no star."""
        index: dict[str, list[str]] = {}
        for pattern in self:
            head, star, _ = pattern.partition("*")
            index.setdefault(head.rpartition("/")[0] if star else head, []).append(pattern)
        return index

    def around(self, path: str) -> Iterator[str]:
        """The patterns whose part before any star is `path` or a layer around it."""
        return (pattern for head in _lineage(path) for pattern in self._by_head.get(head, ()))

    def matching(self, path: str) -> Iterator[str]:
        return (p for p in self.around(path) if "*" not in p or _spells(f"{p}/*", f"{path}/"))


def as_paths(paths: str | Iterable[str]) -> _Patterns:
    """One path or several, as a tuple. Call it once for patterns that many paths are tried on."""
    if isinstance(paths, _Patterns):
        return paths
    found = tuple(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else (paths,)
    if not all(isinstance(path, str) for path in found):
        raise TypeError(f"expected paths such as 'block/conv_0', got {paths!r}")
    return _Patterns(found)


def is_under(path: str, patterns: Iterable[str]) -> bool:
    """Whether `path`, or a layer around it, matches one of `patterns`.

    `*` stands for any characters, slashes too, and no other character is special. All lies
    inside the empty path.
    """
    return next(as_paths(patterns).matching(path), None) is not None


def _lineage(path: str) -> list[str]:
    """The empty path, the layers around `path` from the outermost on, and `path` itself."""
    names = path.split("/") if path else []
    return ["/".join(names[:count]) for count in range(len(names) + 1)]


def _spells(pattern: str, text: str) -> bool:
    if "*" not in pattern:
        return text == pattern
    return fnmatch.fnmatchcase(text, pattern.replace("[", "[[]").replace("?", "[?]"))


def seen_from(path: str, patterns: Iterable[str]) -> tuple[str, ...]:
    """What is left of `patterns` for the paths inside the layer at `path`."""
    patterns = as_paths(patterns)
    if is_under(path, patterns):
        return ("",)
    prefix = f"{path}/"
    inside = (pattern for pattern in patterns if pattern.startswith(prefix))
    return tuple(
        pattern[cut - 1 if pattern[cut - 1] == "*" else cut :]
        for pattern in dict.fromkeys((*patterns.around(path), *inside))
        for cut in range(1, len(pattern) + 1)
        if pattern[cut - 1] in "*/" and _spells(pattern[:cut], prefix)
    )


def near_paths(path: str, known: Iterable[str]) -> str:
    """A clause that lists the known paths which resemble `path`, or nothing."""
    near = difflib.get_close_matches(path, list(known), n=3, cutoff=0.4)
    return f" (nearest: {printable(', '.join(near))})" if near else ""


def check_patterns(what: str, patterns: Iterable[str], paths: Collection[str]) -> None:
    """Refuses a pattern of the argument `what` that none of `paths` lies under."""
    patterns = as_paths(patterns)
    matched = {pattern for path in paths for pattern in patterns.matching(path)}
    for pattern in patterns:
        if not pattern or pattern not in matched:
            known = {layer for path in paths for layer in _lineage(path)[1:]}
            hint = near_paths(pattern, sorted(known))
            if pattern and any(is_under(path, [f"*/{pattern}"]) for path in paths):
                hint = f"; a path starts at the model, so write {'*/' + pattern!r}"
            raise ValueError(f"{what} names {pattern!r}, but no weights have that path{hint}")


def joined(tree: Any, other: Any) -> Any:
    """Fills the Nones of `tree` with `other`'s leaves, as to join trained and frozen weights."""
    return jax.tree.map(
        lambda own, leaf: leaf if own is None else own, tree, other, is_leaf=lambda n: n is None
    )


def weights_to_keep(
    params: Variables, state: Variables, opt_state: Any, averaged: Any
) -> tuple[Variables, Variables]:
    """Returns the EMA `averaged` in the trained weights' dtypes, or without one those weights."""
    trained = to_evaluate(params, opt_state), state
    if averaged is None:
        return trained
    return jax.tree.map(
        lambda like, leaf: leaf.astype(like.dtype) if is_float(like) else leaf,
        trained,
        joined(averaged, trained),
    )


def to_evaluate(params: Variables, opt_state: Any) -> Variables:
    """`params`, unless a schedule-free optimizer trains them, whose result is another point.

    It goes by the names of the leaves, which a state that was loaded as dicts has too.
    """
    slots = leaves_by_name(opt_state)
    roots = [name.removesuffix("weight_sum") for name in slots if name.endswith("weight_sum")]

    def point(path: Any, y: jax.Array) -> jax.Array:
        for root in roots:
            z, b1 = slots.get(f"{root}z/{leaf_name(path)}"), slots.get(f"{root}b1")
            if z is not None and b1 is not None:  # A leaf that equals its z keeps its bits.
                return jnp.where(y.astype(z.dtype) == z, y, (y - (1 - b1) * z) / b1).astype(y.dtype)
        return y

    return jax.tree.map_with_path(point, params) if roots else params


def weights_sha256(params: Variables, state: Variables) -> str:
    """A digest that is equal for two sets of weights just when every bit is.

    It covers each leaf's path, type, shape and bytes, in the order of the keys. Of weights that
    are split over many processes, all must ask for it together.

        pn.weights_sha256(result.params, result.state)
    """
    return tree_sha256({"params": params, "state": state})


def tree_sha256(tree: Any) -> str:
    return arrays_sha256((leaf_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree))


def arrays_sha256(named: Iterable[tuple[str, Any]]) -> str:
    """This digest is API, since stored files hold it."""
    digest = hashlib.sha256()
    for name, leaf in named:
        array: Any = leaf if is_split(leaf) else on_host(leaf)
        digest.update(f"{name} {array.dtype} {list(array.shape)}\n".encode())
        for block in _blocks(array) if is_split(array) else [array]:
            digest.update(raw_bytes(block))
    return digest.hexdigest()


def _blocks(array: Any) -> Iterator[np.ndarray]:
    """Yields the bits some rows at a time, so that no device or host holds a large array whole."""
    count, own = len(array), array.sharding.mesh
    mesh = jax.sharding.Mesh(own.devices, own.axis_names)  # With automatic axes.
    array = jax.device_put(array, jax.NamedSharding(mesh, array.sharding.spec))
    size = math.ceil(count / math.ceil(array.nbytes / _BLOCK_BYTES))
    for start in range(0, count, size):
        rows = np.minimum(np.arange(start, start + size, dtype=np.int32), count - 1)
        with jax.set_mesh(mesh):
            block = _replicated_rows(array, rows, mesh)
        yield on_host(block)[: count - start]


@functools.partial(jax.jit, static_argnums=2)
def _replicated_rows(array: jax.Array, rows: jax.Array, mesh: Any) -> jax.Array:
    # The devices' parts are joined by a sum, which would turn a float's -0 into 0.
    bits = array.view(f"uint{8 * min(array.dtype.itemsize, 4)}")
    return jax.lax.with_sharding_constraint(bits[rows], jax.NamedSharding(mesh, jax.P()))
