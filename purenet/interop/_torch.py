"""`load_torch` and `save_torch`: a model's weights from and to PyTorch's `state_dict`.

Both refuse a model that would give another result than PyTorch's with the same weights.
"""

import fnmatch
import functools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.typing import DTypeLike

from purenet import layers
from purenet.core import (
    Variables,
    as_paths,
    check_patterns,
    check_seed,
    encode_tensors,
    is_float,
    is_under,
    key_from_seed,
    leaf_name,
    leaves_by_path,
    near_paths,
    shapes_of,
    unmatched,
    write_atomically,
)
from purenet.interop._torch_files import ProblemsError, Tensors, printable_errors
from purenet.interop._torch_order import Channels, FeatureOrders
from purenet.interop._torch_places import Names, Place, Places
from purenet.kernels import transposed_padding, window_over
from purenet.layers import LayerLike, Run, Trace
from purenet.text import printable

METADATA = {"format": "pt"}  # transformers asks for it.
_MOST_PROBLEMS = 20
_GELU_CUBIC = 0.044715  # The factor of x ** 3 in gelu's tanh form.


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
    in the model would make its result differ from PyTorch's. A file is read one tensor at a time.

        params, state = pn.load_torch("net.safetensors", model, x, {"conv_0": "features.0"})

    Args:
        path: a safetensors file, the `.index.json` of its shards, the folder of either, or a dict
            of arrays or of PyTorch's tensors. A pickle is never read.
        x: an input, or its `jax.ShapeDtypeStruct`, with the channels last.
        names: our paths to PyTorch's names. A layer's path gives its module, and serves for the
            layers inside it too; a path that is left out is its own name, with dots. A leaf's
            path gives a tensor of its shape, or a function from the file's tensors to the leaf.
            The stars of a path fill those of the name, a tuple of paths names the parts of a
            fused module, and a name that ends in " (in, out)" has its matrices stored so.
        ignore: tensors or modules of the file that may stay unused; `*` matches anything.
        fresh: patterns of the paths that are not read, but get what `init` draws from `seed`.
        dtype: that of the params that are read. By default it is float32, as for all other leaves.
        channels: for the path of a layer that flattens maps or shapes a vector into them, whether
            PyTorch's model has the channels "first" or "last" there. An error asks for it where
            no layer states it, as after your own reshape or transpose. If PyTorch's model calls
            `permute` before it flattens, you must pass "last", since the weights do not show that
            call. A layer that reshapes maps several times takes a tuple, with a word for each.
        tanh_gelu: whether PyTorch's model has gelu's tanh form wherever this one has it.
    """
    dtype = None if dtype is None else layers.float_type("dtype", dtype)
    seed = check_seed(seed)
    fresh = as_paths(fresh)
    traced, tensors = layers.trace(model, x, every_path=True), Tensors(path)
    leaves = leaves_by_path(traced.params) | leaves_by_path(traced.state)
    check_patterns("fresh", fresh, leaves)
    drawn = {label for label in leaves if is_under(label, fresh)}
    if not any(layers.is_adapter_scale(name.replace(".", "/")) for name in tensors):
        drawn |= set(filter(layers.is_adapter_scale, leaves))  # Adapters then take the model's.
    places, orders, problems = _compared(traced, names, channels, tanh_gelu, drawn, tensors)
    computed = {
        label: np.asarray(function(tensors))
        for label, function in (names or {}).items()
        if callable(function) and label not in drawn
    }
    for label, leaf in leaves.items():
        if label in drawn:
            list(_claim(tensors, places, label, ()))  # Whatever the file has for it is not unused.
        elif label not in computed:
            near = tensors if len(problems) < _MOST_PROBLEMS else ()
            problems += _claim(tensors, places, label, near)
        elif (shape := computed[label].shape) != leaf.shape:
            problems.append(
                f"the result of your function has shape {shape}, but {label} needs {leaf.shape}"
            )
    patterns = [f"{pattern}{end}" for pattern in as_paths(ignore) for end in ("", ".*")]
    problems += [
        f"{name!r} is unused; map a layer to it in names, or pass it in ignore"
        for name in sorted(tensors.unused)
        if not any(fnmatch.fnmatchcase(name, p) for p in (*patterns, "*num_batches_tracked"))
    ]
    _refuse(f"{tensors.label} does not fit the model", problems)

    values = _drawn(model, x, seed, drawn) if drawn else {}

    def loaded(
        keys: tuple[Any, ...], leaf: jax.ShapeDtypeStruct, stated: DTypeLike | None = None
    ) -> jax.Array:
        if (label := leaf_name(keys)) in drawn:
            return values[label]
        value = np.empty(leaf.shape, leaf.dtype if stated is None else stated)
        if label in computed:
            _write(value, computed.pop(label), label)
        else:
            for index, place in places.of(label):
                _write(value[index], place.read(tensors), label)
            value = orders.reordered(label, value)
        # Waiting frees this copy before the next is made.
        return jax.block_until_ready(jax.device_put(value))

    params = jax.tree.map_with_path(functools.partial(loaded, stated=dtype), traced.params)
    return params, jax.tree.map_with_path(loaded, traced.state)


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
    A save that fails leaves an earlier file as it was. Layers that name the same tensor must still
    be equal. A recurrent layer has the names of `nn.LSTM` or `nn.GRU`, and its bias goes to
    `bias_ih`, with zeros in the part of `bias_hh` that is only added. `num_batches_tracked` is 0.

        pn.save_torch("net.safetensors", model, params, state, x, {"conv_0": "features.0"})

    Args:
        path: the file, or None to write none.
        names: as for `load_torch`, but a function has no inverse.
        dtype: the type in which params are stored; by default, the one that each has.
    """
    if not isinstance(path, str | os.PathLike | None):
        raise TypeError(f"save_torch takes the path first, or None; got {type(path).__name__}")
    dtype = None if dtype is None else layers.float_type("dtype", dtype)
    traced = layers.trace(model, x, every_path=True)
    places, orders, problems = _compared(traced, names, channels, tanh_gelu)
    problems += [
        f"names gives {label} as a function, which has no inverse; give its tensor or its module"
        for label, name in (names or {}).items()
        if callable(name)
    ]
    problems += _misfits("params", params, traced.params)
    problems += _misfits("state", state or {}, traced.state)
    _refuse("the model cannot be saved for PyTorch", problems)

    tensors: dict[str, np.ndarray] = {name: np.zeros((), np.int64) for name in places.counters()}
    owners: dict[tuple[str, int], str] = {}
    for tree, stated in ((params, dtype), (state or {}, None)):
        for label, leaf in leaves_by_path(tree).items():
            value = orders.reordered(label, np.asarray(leaf), inverse=True)
            own = value.dtype if stated is None else stated
            for index, place in places.of(label):
                for name in place.names:  # Of two biases, the first holds the sum.
                    tensor = tensors[name] if name in tensors else np.zeros(place.shape, own)
                    # The types differ if only one part of a fused tensor was trained.
                    tensors[name] = tensor.astype(jnp.promote_types(tensor.dtype, own), copy=False)
                owner = owners.get((place.name, place.start))
                _put(tensors[place.name], place, value[index], label, owner)
                owners[place.name, place.start] = label
    if path is not None:
        write_atomically(path, encode_tensors(tensors, METADATA))
    return tensors


def _compared(
    traced: Trace,
    names: Names | None,
    channels: Channels | None,
    tanh_gelu: bool,
    drawn: Collection[str] = (),
    stored: Collection[str] = (),
) -> tuple[Places, FeatureOrders, list[str]]:
    """How the leaves lie in PyTorch's tensors, and why PyTorch would give another result."""
    names = names or {}
    any_order = {*drawn, *(label for label, name in names.items() if callable(name))}
    orders = FeatureOrders(traced, channels or {}, any_order)
    places, problems = Places(traced, names, orders.on_maps, stored), orders.problems
    for path in sorted((orders.on_maps | orders.maybe_on_maps) - any_order):
        sizes = np.trim_zeros(np.subtract(places.shapes[path], 1), "f")
        if len(sizes) > 1 and len(set(sizes)) == 1:
            problems.append(
                f"{path} lies on maps, and its shape {places.shapes[path]} does not show whether "
                "PyTorch's has the channels first; give it in names as a function, such as "
                "`lambda tensors: np.moveaxis(tensors[name], 0, -1)`"
            )
    problems += [problem for run in traced.runs for problem in _setting_problems(run)]
    if not tanh_gelu:
        problems += _gelu_problems(traced)
    return places, orders, problems


def _refuse(title: str, problems: list[str]) -> None:
    problems = list(dict.fromkeys(problems))
    if len(problems) > _MOST_PROBLEMS:
        problems[_MOST_PROBLEMS:] = [f"... and {len(problems) - _MOST_PROBLEMS} more"]
    if problems:
        raise ProblemsError("\n  ".join(map(printable, [f"{title}:", *problems])))


def _claim(tensors: Tensors, places: Places, label: str, near: Iterable[str]) -> Iterator[str]:
    """Counts a leaf's tensors as used, and tells of those that are missing or misshapen.

    `near` has the names to suggest. Finding them is slow, so it is empty where no one will read it.
    """
    for _, place in places.of(label):
        for name in place.names:
            if name not in tensors:
                yield f"{name!r} is missing, for {label}{near_paths(name, near)}"
            elif (shape := tensors.claim(name).shape) != place.shape:
                problem = f"{name!r} has shape {shape}, but {label} needs {place.shape}"
                if place.axis is not None and len(shape) == 2 and shape == place.shape[::-1]:
                    problem += '; a name ends in " (in, out)" if its matrices are stored so'
                yield problem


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
        params, state = layers.as_layer(model).init(key, shapes_of("x", x))
        leaves = leaves_by_path(params) | leaves_by_path(state)
        return {label: leaves[label] for label in labels}

    with jax.threefry_partitionable(True):
        return jax.jit(draw)(key_from_seed(seed))


def _misfits(what: str, tree: Variables, shapes: Variables) -> Iterator[str]:
    if not isinstance(tree, Mapping):
        raise TypeError(f"{what} must be a dict, got {type(tree).__name__}")
    given, wanted = leaves_by_path(tree), leaves_by_path(shapes)
    missing, unlike, spare = unmatched(given, wanted)
    yield from (f"{what} has no {label!r}" for label in missing)
    yield from (f"{what} has {label!r}, which is no leaf of this model" for label in spare)
    for label in unlike:
        shape = np.shape(given[label])
        yield f"{label!r} has shape {shape}, but the model needs {wanted[label].shape}"


def _put(
    tensor: np.ndarray, place: Place, value: np.ndarray, label: str, owner: str | None
) -> None:
    """Writes a leaf into its tensor. `owner` is the leaf that has filled this place, if any has."""
    if tensor.shape == place.shape:
        earlier = place.view(tensor).tobytes() if owner else None
        _write(place.view(tensor), value, label)
        if not owner or earlier == place.view(tensor).tobytes():
            return
    raise ValueError(
        f"{owner or 'another leaf'} and {label} differ, but names has both as {place.name!r}; "
        "give each a name of its own"
    )


def _setting_problems(run: Run) -> Iterator[str]:
    """The settings whose default here is not PyTorch's. The file holds none, so the user must."""
    layer, where = run.layer, run.path or run.layer.kind
    if isinstance(getattr(layer, "epsilon", None), layers.Unstated):
        theirs = "1.1920929e-7" if isinstance(layer, layers.RMSNorm) else "1e-5"
        yield (
            f"{where} leaves epsilon at 1e-6, where PyTorch's default is {theirs}; "
            f"write epsilon={theirs}, or the value that the network was trained with"
        )
    if isinstance(layer, layers.Conv | layers.ConvTranspose | layers.MaxPool | layers.AvgPool):
        yield from _padding_problems(layer, where, run.inputs.shape[1:-1])


def _padding_problems(
    layer: layers.Conv | layers.ConvTranspose | layers.MaxPool | layers.AvgPool,
    where: str,
    spatial: tuple[int, ...],
) -> Iterator[str]:
    """Where PyTorch's layer would pad otherwise, or count its padding otherwise."""
    is_same = str(layer.padding).upper() == "SAME"
    if not (is_same or isinstance(layer, layers.AvgPool)):
        return
    size = layer.window if isinstance(layer, layers.MaxPool | layers.AvgPool) else layer.kernel_size
    window = window_over(where, spatial, size, layer.strides or size, layer.padding, layer.dilation)
    ours = window.padding
    axes = list(zip(window.reach, window.strides, strict=True))
    if isinstance(layer, layers.ConvTranspose):
        # PyTorch pads both ends alike, and its output_padding adds to the end only.
        ours = tuple(transposed_padding("SAME", *axis) for axis in axes)
        theirs = tuple((min(pair), max(pair)) for pair in ours)
        differs = ours != theirs
    else:
        # With a stride, "SAME" depends on the input's size, and PyTorch's padding does not.
        theirs = tuple(
            pair if step == 1 else (extent // 2 if extent % 2 else max(extent - step, 0) // 2,) * 2
            for (extent, step), pair in zip(axes, ours, strict=True)
        )
        differs = is_same and any(extent > 1 and step > 1 for extent, step in axes)
    if differs:
        yield (
            f'{where} pads {ours} with "SAME" at this stride, where PyTorch pads {theirs} as a '
            f"rule, and alike for inputs of every size; write padding={theirs}, or the padding "
            "that the network was trained with"
        )
    if isinstance(layer, layers.AvgPool) and layer.count_padding is None and np.any(ours):
        yield (
            f"{where} leaves its padding out of the mean, where PyTorch's default counts it; "
            "write count_padding=True, or False if the network was trained so"
        )


def _gelu_problems(traced: Trace) -> Iterator[str]:
    """The tanh form is JAX's default, so its operations do not show that the user chose it."""
    with_tanh = {op.run for op in traced.operations if op.equation.primitive.name == "tanh"}
    for op in traced.operations:
        function = op.run.layer.function if isinstance(op.run.layer, layers.Function) else None
        is_stated = getattr(function, "keywords", {}).get("approximate")
        if op.run in with_tanh and not is_stated and _has_cubic(op.equation):
            yield (
                f"{op.run.path or op.run.layer.kind} approximates gelu with tanh, where PyTorch's "
                "default is exact; give jax.nn.gelu approximate=False, or pass tanh_gelu=True to "
                "load_torch if the network was trained so"
            )


def _has_cubic(equation: Any) -> bool:
    """Whether it multiplies by gelu's constant, as the operands' type rounds it."""
    factors = equation.invars if equation.primitive.name == "mul" else ()
    literals: list[Any] = [f for f in factors if isinstance(f, core.Literal) and is_float(f.aval)]
    rounded = (np.asarray([f.val, _GELU_CUBIC], f.aval.dtype) for f in literals if not f.aval.shape)
    return any(factor == cubic for factor, cubic in rounded)
