"""`load_torch` and `save_torch`: a model's weights from and to PyTorch's `state_dict`."""

import fnmatch
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from purenet.core import (
    Variables,
    as_paths,
    check_patterns,
    check_seed,
    encode_tensors,
    is_under,
    key_from_seed,
    leaves_by_path,
    near_paths,
    shapes_of,
    write_atomically,
)
from purenet.interop._torch_axes import Shape
from purenet.interop._torch_files import ProblemsError, Tensors, printable_errors
from purenet.interop._torch_layers import Place, Places
from purenet.interop._torch_names import Names
from purenet.interop._torch_order import FeatureOrders
from purenet.interop._torch_settings import gelu_problems, setting_problems
from purenet.layers.extend import LayerLike, Trace, as_layer, is_adapter_scale, trace
from purenet.text import printable

Channels = Mapping[str, Literal["first", "last"]]
METADATA = {"format": "pt"}  # transformers asks for it.
_MOST_PROBLEMS = 20


@printable_errors()
def load_torch(
    path: str | os.PathLike[str] | Mapping[str, Any],
    model: LayerLike,
    x: Any,
    names: Names | None = None,
    *,
    ignore: str | Iterable[str] = (),
    fresh: str | Iterable[str] = (),
    seed: int = 0,
    dtype: DTypeLike | None = None,
    channels: Channels | None = None,
    tanh_gelu: bool = False,
) -> tuple[Variables, Variables]:
    """`(params, state)` for inputs shaped like x, from PyTorch's `state_dict`.

    Layouts are converted. One error lists whatever is missing, misshapen or unused, and whatever
    in the model would make its result differ from PyTorch's.

        params, state = pn.load_torch("net.safetensors", model, x, {"conv_0": "features.0"})

    Args:
        path: a safetensors file, the `.index.json` of its shards, the folder of either, or a dict
            of arrays or of PyTorch's tensors.
        names: our paths to PyTorch's names. A layer's path gives its module, and serves for the
            layers inside it too; a path that is left out is its own name, with dots. A leaf's
            path gives a tensor of its shape, or a function from the file's tensors to the leaf.
            The stars of a path fill those of the name, a tuple of paths names the parts of a
            fused module, and a name that ends in " (in, out)" has its matrices stored so.
        ignore: tensors or modules of the file that may stay unused; `*` matches anything.
        fresh: patterns of the paths that are not read, but get what `init` draws from `seed`.
        dtype: the type of the params that are read. State and fresh params stay float32.
        channels: for the path of a layer that flattens maps or shapes a vector into them, whether
            PyTorch's model has the channels "first" or "last" there. An error asks for it.
        tanh_gelu: whether PyTorch's model has gelu's tanh form wherever this one has it.
    """
    dtype, seed, fresh = _float_type(dtype), check_seed(seed), as_paths(fresh)
    traced, tensors = trace(model, x, every_path=True), Tensors(path)
    places = Places(traced, names or {}, tensors)
    check_patterns("fresh", fresh, places.leaves)
    drawn = {label for label in places.leaves if is_under(label, fresh)}
    if not any(is_adapter_scale(name.replace(".", "/")) for name in tensors):
        drawn |= set(filter(is_adapter_scale, places.leaves))  # Adapters then take the model's.
    computed = {
        label: np.asarray(function(tensors))
        for label, function in places.table.functions.items()
        if label not in drawn
    }
    orders, problems = _compared(traced, places, channels, tanh_gelu, {*computed, *drawn})
    for label, leaf in places.leaves.items():
        if label not in computed:
            is_shown = label not in drawn and len(problems) < _MOST_PROBLEMS
            misfits = list(_claim(tensors, places, label, tensors if is_shown else ()))
            problems += [] if label in drawn else misfits
        elif (shape := computed[label].shape) != leaf.shape:
            problems.append(
                f"the result of your function has shape {shape}, but {label} needs {leaf.shape}"
            )
    patterns = [f"{pattern}{end}" for pattern in as_paths(ignore) for end in ("", ".*")]
    problems += [
        f"{name!r} is unused; map a layer to it in names, or pass it in ignore"
        for name in tensors.unused()
        if not any(fnmatch.fnmatchcase(name, p) for p in (*patterns, "*num_batches_tracked"))
    ]
    _refuse(f"{tensors.label} does not fit the model", problems)

    values = _drawn(model, x, seed, drawn) if drawn else {}
    for numbers, stated in zip(traced.numbers, (dtype, None), strict=True):
        for label in (label for label in numbers if label not in drawn):
            leaf = places.leaves[label]
            value = np.empty(leaf.shape, leaf.dtype if stated is None else stated)
            if label in computed:
                _write(value, computed.pop(label), label)
            else:
                for index, place in places.of(label):
                    _write(_copy(value, index), _read(tensors, place), label)
                value = orders.reordered(numbers[label], value)
            # Waiting frees this copy before the next is made.
            values[label] = jax.block_until_ready(jax.device_put(value))
    return _shaped_like(traced.params, values), _shaped_like(traced.state, values)


@printable_errors()
def save_torch(
    path: str | os.PathLike[str] | None,
    model: LayerLike,
    params: Variables,
    state: Variables | None,
    x: Any,
    names: Names | None = None,
    *,
    dtype: DTypeLike | None = None,
    channels: Channels | None = None,
    tanh_gelu: bool = False,
) -> dict[str, np.ndarray]:
    """Writes PyTorch's `state_dict` to a safetensors file, and returns it as NumPy arrays.

    It is the inverse of `load_torch`, whose arguments it shares, and it refuses the same models.
    A save that fails leaves an earlier file as it was.

        pn.save_torch("net.safetensors", model, params, state, x, {"conv_0": "features.0"})

    Args:
        path: the file, or None to write none.
        names: as for `load_torch`, but a function has no inverse.
        dtype: the type in which params are stored; by default, the one that each has.
    """
    if not isinstance(path, str | os.PathLike | None):
        raise TypeError(f"save_torch takes the path first, or None; got {type(path).__name__}")
    dtype, traced = _float_type(dtype), trace(model, x, every_path=True)
    places = Places(traced, names or {})
    orders, problems = _compared(traced, places, channels, tanh_gelu, places.table.functions)
    problems += [
        f"names gives {label} as a function, which has no inverse; give its tensor or its module"
        for label in places.table.functions
    ]
    problems += _misfits("params", params, traced.params)
    problems += _misfits("state", state or {}, traced.state)
    _refuse("the model cannot be saved for PyTorch", problems)

    written = _Written({name: np.zeros((), np.int64) for name in places.counters()})
    for numbers, tree, stated in zip(traced.numbers, (params, state), (dtype, None), strict=True):
        for label, leaf in leaves_by_path(tree or {}).items():
            value = orders.reordered(numbers[label], np.asarray(leaf), inverse=True)
            for index, place in places.of(label):
                written.put(place, _copy(value, index), label, stated)
    if path is not None:
        write_atomically(path, encode_tensors(written.tensors, METADATA))
    return written.tensors


def _compared(
    traced: Trace,
    places: Places,
    channels: Channels | None,
    tanh_gelu: bool,
    any_order: Collection[str],
) -> tuple[FeatureOrders, list[str]]:
    """The order of features, and why PyTorch would give another result with the same weights."""
    for path, place in (channels or {}).items():
        if path not in places.layers:
            near = near_paths(str(path), places.layers)
            raise ValueError(f"channels has {path!r}, which is no layer's path{near}")
        if place not in ("first", "last"):
            raise ValueError(f'channels[{path!r}] must be "first" or "last", got {place!r}')
    orders = FeatureOrders(traced, places.shapes, channels or {}, any_order)
    places.on_maps = orders.on_maps
    settings = [problem for run in traced.runs for problem in setting_problems(run)]
    return orders, [*orders.problems, *settings, *([] if tanh_gelu else gelu_problems(traced))]


def _refuse(title: str, problems: list[str]) -> None:
    if problems := list(dict.fromkeys(problems)):
        more = len(problems) - _MOST_PROBLEMS
        lines = problems[:_MOST_PROBLEMS] + [f"... and {more} more"] * (more > 0)
        raise ProblemsError("\n  ".join(map(printable, [f"{title}:", *lines])))


def _claim(tensors: Tensors, places: Places, label: str, near: Iterable[str]) -> Iterator[str]:
    """Counts a leaf's tensors as used, and tells of those that are missing or misshapen.

    `near` has the names to suggest. Finding them is slow, so it is empty where no one will read it.
    """
    for _, place in places.of(label):
        for name in (place.name, *(place.second or ())[:1]):
            if name not in tensors:
                yield f"{name!r} is missing, for {label}{near_paths(name, near)}"
            elif (shape := tensors.claim(name)) != place.shape:
                is_turned = (
                    place.axis is not None and len(shape) == 2 and shape == place.shape[::-1]
                )
                hint = '; a name ends in " (in, out)" if its matrices are stored so' * is_turned
                yield f"{name!r} has shape {shape}, but {label} needs {place.shape}{hint}"


def _read(tensors: Tensors, place: Place) -> np.ndarray:
    value = place.view(tensors[place.name])
    if place.second:
        name, count = place.second
        value = value.astype(np.float64)  # The sum must not be rounded to 16 bits.
        value[:count] += tensors[name][:count].astype(np.float64)
    return value


def _copy(leaf: np.ndarray, index: Any) -> np.ndarray:
    """One copy's part of a `Repeat`'s leaf, as a view even where that is a scalar."""
    return leaf[*index, ...]


def _write(target: np.ndarray, value: np.ndarray, label: str) -> None:
    """Copies between a leaf and its view. The contiguous one takes the other's shape."""
    with np.errstate(over="ignore"):
        if target.flags.c_contiguous:
            target.reshape(value.shape)[...] = value
        else:
            target[...] = value.reshape(target.shape)
    if target.itemsize < 4 and np.isfinite(target).sum() < np.isfinite(value).sum():
        raise ValueError(f"{label} has values that are too large for {target.dtype}; widen dtype")


def _drawn(model: LayerLike, x: Any, seed: int, labels: Collection[str]) -> dict[str, jax.Array]:
    """These leaves of `init`. The compiler drops the draws of the others."""

    def draw(key: jax.Array) -> dict[str, jax.Array]:
        params, state = as_layer(model).init(key, shapes_of("x", x))
        leaves = leaves_by_path(params) | leaves_by_path(state)
        return {label: leaves[label] for label in labels}

    with jax.threefry_partitionable(True):
        return jax.jit(draw)(key_from_seed(seed))


def _shaped_like(tree: Variables, values: Mapping[str, jax.Array]) -> Variables:
    return jax.tree.map_with_path(
        lambda path, _: values[jax.tree_util.keystr(path, simple=True, separator="/")], tree
    )


def _float_type(dtype: DTypeLike | None) -> np.dtype | None:
    try:
        if dtype is None or jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
            return None if dtype is None else jnp.dtype(dtype)
    except TypeError:
        pass
    raise TypeError(f"dtype must be a float type, such as 'bfloat16' or 'float32', got {dtype!r}")


def _misfits(what: str, tree: Variables, shapes: Variables) -> Iterator[str]:
    if not isinstance(tree, Mapping):
        raise TypeError(f"{what} must be a dict, got {type(tree).__name__}")
    given, wanted = leaves_by_path(tree), leaves_by_path(shapes)
    for label in wanted | given:
        if label not in wanted:
            yield f"{what} has {label!r}, which is no leaf of this model"
        elif label not in given:
            yield f"{what} has no {label!r}"
        elif (shape := np.shape(given[label])) != wanted[label].shape:
            yield f"{label!r} has shape {shape}, but the model needs {wanted[label].shape}"


class _Written:
    """PyTorch's tensors, as they fill with leaves."""

    def __init__(self, tensors: dict[str, np.ndarray]) -> None:
        self.tensors = tensors
        self._owners: dict[tuple[str, int], str] = {}

    def put(self, place: Place, value: np.ndarray, label: str, dtype: np.dtype | None) -> None:
        dtype = value.dtype if dtype is None else dtype
        tensor = self._tensor(place.name, place.shape, dtype)
        if place.second:  # The first bias holds the sum.
            self._tensor(place.second[0], place.shape, dtype)
        owner = self._owners.get((place.name, place.start))
        if tensor.shape == place.shape:
            view = place.view(tensor)
            earlier = view.tobytes() if owner else None
            _write(view, value, label)
            if earlier is None or earlier == view.tobytes():
                self._owners[place.name, place.start] = label
                return
        raise ValueError(
            f"{owner or 'another leaf'} and {label} differ, but names has both as {place.name!r}; "
            "give each a name of its own"
        )

    def _tensor(self, name: str, shape: Shape, dtype: np.dtype) -> np.ndarray:
        if name not in self.tensors:
            self.tensors[name] = np.zeros(shape, dtype)
        elif self.tensors[name].dtype != dtype:  # As when one part of a fused tensor was trained.
            wider = jnp.promote_types(self.tensors[name].dtype, dtype)
            self.tensors[name] = self.tensors[name].astype(wider)
        return self.tensors[name]
