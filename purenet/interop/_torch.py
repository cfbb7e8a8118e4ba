"""`load_torch`: a model's weights from the safetensors files that PyTorch wrote."""

import fnmatch
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import Variables, as_paths, leaves_by_path, near_paths, written
from purenet.interop._torch_files import read_tensors
from purenet.interop._torch_layers import Source, convert
from purenet.interop._torch_order import FeatureOrders
from purenet.interop._torch_settings import gelu_problems, setting_problems
from purenet.layers.extend import LayerLike, trace

Names = Mapping[str, str | Callable[[Mapping[str, np.ndarray]], Any]]
_MOST_PROBLEMS = 20


def load_torch(
    path: str | os.PathLike[str],
    model: LayerLike,
    x: Any,
    names: Names | None = None,
    *,
    ignore: str | Iterable[str] = (),
    channels: Mapping[str, Literal["first", "last"]] | None = None,
    tanh_gelu: bool = False,
) -> tuple[Variables, Variables]:
    """`(params, state)` for inputs shaped like x, from PyTorch's `state_dict` in safetensors.

    Layouts are converted. One error lists whatever is missing, misshapen or unused, and whatever
    in the model would make its result differ from PyTorch's.

        params, state = pn.load_torch("net.safetensors", model, x, {"conv_0": "features.0"})

    Args:
        path: a safetensors file, the `.index.json` of its shards, or the folder of either.
        names: our paths to PyTorch's names. A layer's path gives its module, and serves for the
            layers inside it too; a path that is left out is its own name, with dots. A leaf's
            path gives a tensor of its shape, or a function from the file's tensors to the leaf.
        ignore: tensors or modules of the file that may stay unused; `*` matches anything.
        channels: for the path of a layer that flattens maps or shapes a vector into them, whether
            PyTorch's model has the channels "first" or "last" there. An error asks for it.
        tanh_gelu: whether PyTorch's model has gelu's tanh form wherever this one has it.
    """
    names, channels = dict(names or {}), dict(channels or {})
    traced = trace(model, x, every_path=True)
    runs = {run.path: run for run in reversed(traced.runs)}
    _check_names(names, runs, leaves_by_path(traced.params) | leaves_by_path(traced.state))
    _check_channels(channels, runs)
    tensors = read_tensors(path)
    source = Source(tensors)
    orders = FeatureOrders(traced, channels, {label for label in names if callable(names[label])})
    loaded: list[Variables] = []
    for shapes, numbers in zip((traced.params, traced.state), traced.numbers, strict=True):
        tree: Variables = {}
        for owner, leaves in traced.variables_by_layer(shapes).items():
            for name, leaf in leaves.items():
                source.wanted_by = label = f"{owner}/{name}".removeprefix("/")
                if label in names:
                    value = source.as_named(names[label], leaf.shape)
                else:
                    value = convert(source, runs, names, owner, name, leaf.shape)
                if not callable(names.get(label)):
                    value = orders.reordered(numbers[label], value)
                tree = written(tree, tuple(label.split("/")), jnp.asarray(value, leaf.dtype))
        loaded.append(jax.tree.map(lambda leaf: leaf, tree))  # In the order that init has.

    patterns = [f"{p}{end}" for p in as_paths(ignore) for end in ("", ".*")]
    unused = [
        f"{name!r} is unused; map a layer to it in names, or pass it in ignore"
        for name in sorted({tensor.name for tensor in tensors.values()} - source.used)
        if not any(fnmatch.fnmatchcase(name, p) for p in (*patterns, "*num_batches_tracked"))
    ]
    settings = [problem for run in traced.runs for problem in setting_problems(run)]
    settings += [] if tanh_gelu else gelu_problems(traced)
    if problems := list(dict.fromkeys([*orders.problems, *settings, *source.problems, *unused])):
        more = len(problems) - _MOST_PROBLEMS
        lines = problems[:_MOST_PROBLEMS] + [f"... and {more} more"] * (more > 0)
        raise ValueError("\n  ".join([f"{path} does not fit the model:", *lines]))
    return loaded[0], loaded[1]


def _check_names(names: Names, layers: Iterable[str], leaves: Iterable[str]) -> None:
    known = [*layers, *leaves]
    for path, name in names.items():
        if path not in known:
            raise ValueError(
                f"names has {path!r}, which is no path of the model{near_paths(str(path), known)}; "
                "its keys are purenet's paths, and its values PyTorch's names"
            )
        if not isinstance(name, str) and not (callable(name) and path in leaves):
            raise TypeError(
                f"names[{path!r}] must be PyTorch's name, or for a leaf a function, got {name!r}"
            )


def _check_channels(channels: Mapping[str, str], layers: Collection[str]) -> None:
    for path, place in channels.items():
        if path not in layers:
            raise ValueError(
                f"channels has {path!r}, which is no layer's path{near_paths(str(path), layers)}"
            )
        if place not in ("first", "last"):
            raise ValueError(f'channels[{path!r}] must be "first" or "last", got {place!r}')
