"""`load_torch`: a model's weights from a safetensors file that PyTorch wrote."""

import fnmatch
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.interop._torch_layers import Source, convert
from purenet.interop._torch_order import feature_orders
from purenet.interop._torch_padding import padding_problem
from purenet.layers._layer import LayerLike
from purenet.layers._tracing import trace
from purenet.layers._variables import Variables, as_paths, leaves_by_path, near_paths, written

Names = Mapping[str, str | Callable[[Mapping[str, np.ndarray]], Any]]
_MOST_PROBLEMS = 20


def load_torch(
    path: str | os.PathLike[str],
    model: LayerLike,
    x: Any,
    names: Names | None = None,
    *,
    ignore: str | Iterable[str] = (),
) -> tuple[Variables, Variables]:
    """`(params, state)` for inputs shaped like x, from PyTorch's `state_dict` in safetensors.

    Layouts are converted. One error lists whatever is missing, misshapen or unused, and each
    padding that would shift the result.

        params, state = pn.load_torch("net.safetensors", model, x, {"conv_0": "features.0"})

    Args:
        names: our paths to PyTorch's names. A layer's path gives its module, and serves for the
            layers inside it too; a path that is left out is its own name, with dots. A leaf's
            path gives a tensor, taken as it is, or a function from the file's tensors to the leaf.
        ignore: tensors or modules of the file that may stay unused; `*` matches anything.
    """
    names, traced = dict(names or {}), trace(model, x)
    runs = {run.path: run for run in reversed(traced.runs)}
    _check_names(names, runs, leaves_by_path(traced.params) | leaves_by_path(traced.state))
    source, orders = Source(_read(path)), feature_orders(traced)
    loaded: list[Variables] = []
    for shapes in (traced.params, traced.state):
        tree: Variables = {}
        for owner, leaves in traced.variables_by_layer(shapes).items():
            for name, leaf in leaves.items():
                source.wanted_by = label = f"{owner}/{name}".removeprefix("/")
                if label in names:
                    value = source.as_named(names[label], leaf.shape)
                else:
                    value = convert(source, runs, names, owner, name, leaf.shape, orders)
                tree = written(tree, tuple(label.split("/")), jnp.asarray(value, leaf.dtype))
        loaded.append(jax.tree.map(lambda leaf: leaf, tree))  # In the order that init has.

    patterns = [f"{p}{end}" for p in as_paths(ignore) for end in ("", ".*")]
    unused = [
        f"{name!r} is unused; map a layer to it in names, or pass it in ignore"
        for name in sorted(source.keys() - source.used)
        if not any(fnmatch.fnmatchcase(name, p) for p in (*patterns, "*num_batches_tracked"))
    ]
    paddings = filter(None, map(padding_problem, traced.runs))
    if problems := list(dict.fromkeys([*paddings, *source.problems, *unused])):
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


def _read(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    import safetensors.numpy  # Late: importing purenet loads only jax, numpy and optax.

    try:
        return safetensors.numpy.load_file(os.path.expanduser(path))
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is not a whole safetensors file ({error}); a .pt or .pth file is never "
            "unpickled, so write one with safetensors.torch.save_file(net.state_dict(), path)"
        ) from None
