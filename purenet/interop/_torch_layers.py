"""PyTorch's name and layout of each kind of leaf."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from purenet import layers
from purenet.core import near_paths
from purenet.interop._torch_files import Tensors
from purenet.layers.extend import Run

Shape = tuple[int, ...]

_NORMS = (layers.BatchNorm, layers.LayerNorm, layers.GroupNorm, layers.RMSNorm)
_NORM_NAMES = {"scale": "weight", "mean": "running_mean", "var": "running_var"}


class Source(Mapping[str, np.ndarray]):
    """A file's tensors. It notes which are read, and gathers problems so that all are told."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self.used: set[str] = set()
        self.problems: list[str] = []
        self.wanted_by = ""

    def __getitem__(self, name: str) -> np.ndarray:
        self.used.add(self._tensors[name].name)
        return self._tensors[name].array()

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def take(self, module: str, name: str, shape: Shape) -> np.ndarray:
        """The tensor, which must have this shape in the file; zeros after a problem."""
        name = f"{module}.{name}".strip(".")
        if name in self:
            return self._checked(repr(name), self[name], shape)
        self.problems.append(f"{name!r} is missing, for {self.wanted_by}{near_paths(name, self)}")
        return np.zeros(shape, np.float32)

    def as_named(self, name: Any, shape: Shape) -> np.ndarray:
        """A leaf that `names` gives itself: as a tensor's name, or as a function."""
        if isinstance(name, str):
            return self.take("", name, shape)
        return self._checked("the result of your function", np.asarray(name(self)), shape)

    def _checked(self, what: str, tensor: np.ndarray, shape: Shape) -> np.ndarray:
        if tensor.shape == shape:
            # Sums of two biases must not be rounded to 16 bits.
            return tensor.astype(np.float32) if tensor.itemsize < 4 else tensor
        self.problems.append(f"{what} has shape {tensor.shape}, but {self.wanted_by} needs {shape}")
        return np.zeros(shape, np.float32)


def convert(
    source: Source,
    runs: Mapping[str, Run],
    names: Mapping[str, Any],
    path: str,
    name: str,
    shape: Shape,
) -> np.ndarray:
    """The leaf `name` of the layer at `path`, in our layout and PyTorch's order of features."""
    layer, module = runs[path].layer, _module(names, path)
    above, _, child = path.rpartition("/")
    parent = runs[above].layer if path and above in runs else None
    if isinstance(layer, layers.LSTM | layers.GRU):
        suffix = ""
        if isinstance(parent, layers.LSTM | layers.GRU) and path not in names:  # Bidirectional.
            module, suffix = _module(names, above), "_reverse" * (child == "backward")
        return _recurrent(source, module, suffix, isinstance(layer, layers.GRU), name, shape)
    if isinstance(parent, layers.MultiHeadAttention):
        if path in names:
            return _projection(source, module, child, name, shape)
        return _attention(source, _module(names, above), child, name, shape)
    if isinstance(layer, layers.Dense) and name == "kernel":
        return source.take(module, "weight", shape[::-1]).T
    if isinstance(layer, layers.Conv) and name == "kernel":
        weight = source.take(module, "weight", (shape[-1], shape[-2], *shape[:-2]))
        return np.moveaxis(weight, (0, 1), (-1, -2))
    if isinstance(layer, layers.ConvTranspose) and name == "kernel":
        return _transposed_kernel(source, module, layer.groups, shape)
    if isinstance(layer, layers.Embed):
        return source.take(module, "weight", shape)
    if isinstance(layer, _NORMS):
        return source.take(module, _NORM_NAMES.get(name, name), shape)
    return source.take(module, name.replace("/", "."), shape)


def _module(names: Mapping[str, Any], path: str) -> str:
    """PyTorch's name for the layer at `path`."""
    if path in names or not path:
        return names.get(path, "")
    above, _, name = path.rpartition("/")
    return f"{_module(names, above)}.{name}".removeprefix(".")


def _transposed_kernel(source: Source, module: str, groups: int, shape: Shape) -> np.ndarray:
    """PyTorch's is (in, out // groups, *size), and flipped."""
    *size, ins, outs = shape
    weight = source.take(module, "weight", (ins * groups, outs // groups, *size))
    grouped = np.flip(weight, tuple(range(2, weight.ndim))).reshape(groups, ins, -1, *size)
    return np.moveaxis(grouped, (1, 0, 2), (-3, -2, -1)).reshape(shape)


def _recurrent(
    source: Source, module: str, suffix: str, is_gru: bool, name: str, shape: Shape
) -> np.ndarray:
    """The gates have PyTorch's order. "rnn.l1" names the second layer of the stack "rnn"."""
    level = re.fullmatch(r"(?:(.*)\.)?(l\d+)", module)
    is_cell = f"{module}.weight_ih".strip(".") in source  # Only a cell's names have no number.
    if level and not is_cell and f"{module}.weight_ih_l0" not in source:
        module, suffix = level[1] or "", f"_{level[2]}{suffix}"
    elif not is_cell:
        suffix = f"_l0{suffix}"
    if name.endswith("kernel"):
        side = "ih" if name == "kernel" else "hh"
        return source.take(module, f"weight_{side}{suffix}", shape[::-1]).T
    size = shape[0] * (3 if name == "recurrent_bias" else 1)
    first, second = (source.take(module, f"bias_{side}{suffix}", (size,)) for side in ("ih", "hh"))
    # The reset gate scales the candidate's second bias, so only that one cannot join the first.
    joined = 2 * size // 3 if is_gru else size
    if name == "recurrent_bias":
        return second[joined:]
    return first + np.pad(second[:joined], (0, size - joined))


def _attention(source: Source, module: str, child: str, name: str, shape: Shape) -> np.ndarray:
    """`nn.MultiheadAttention` stacks query, key and value, unless their inputs differ in size."""
    if child == "out":
        return _projection(source, f"{module}.out_proj", child, name, shape)
    third, width = ("query", "key", "value").index(child), math.prod(shape[-2:])
    rows = slice(third * width, (third + 1) * width)
    if name == "bias":
        return source.take(module, "in_proj_bias", (3 * width,))[rows].reshape(shape)
    if f"{module}.q_proj_weight".strip(".") in source:
        return source.take(module, f"{child[0]}_proj_weight", (width, shape[0])).T.reshape(shape)
    return source.take(module, "in_proj_weight", (3 * width, shape[0]))[rows].T.reshape(shape)


def _projection(source: Source, module: str, child: str, name: str, shape: Shape) -> np.ndarray:
    """From a Linear, which has the heads side by side."""
    if name == "bias":
        return source.take(module, name, (math.prod(shape),)).reshape(shape)
    split = 2 if child == "out" else 1
    flat = math.prod(shape[split:]), math.prod(shape[:split])
    return source.take(module, "weight", flat).T.reshape(shape)
