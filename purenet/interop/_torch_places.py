"""Where each leaf lies among PyTorch's tensors: under which name, and in which layout.

A place is a NumPy view of a tensor. Loading reads through it and saving writes through it, so
each layout is written down once.
"""

import functools
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from purenet import layers
from purenet.core import leaves_by_path, near_paths
from purenet.interop._torch_order import Shape
from purenet.layers import Trace

Names = Mapping[Any, str | Callable[[Mapping[str, np.ndarray]], Any]]
_COPY = "#"  # In a name, the number of a copy in a `Repeat`.
_IN_OUT = " (in, out)"
_NORMS = (layers.BatchNorm, layers.LayerNorm, layers.GroupNorm, layers.RMSNorm)
_NORM_NAMES = {"scale": "weight", "mean": "running_mean", "var": "running_var"}
_RECURRENT = (layers.LSTM, layers.GRU)
_QKV = ("query", "key", "value")


class _Name(NamedTuple):
    """What PyTorch calls a layer or a leaf."""

    text: str
    in_out: bool = False  # Whether its matrices are stored as (inputs, outputs).
    stated: bool = False  # Whether it has an entry of its own.
    fused: tuple[str, ...] = ()  # The paths of the layers that are its parts, if it has parts.


class _Table:
    """The user's map of names, with its defaults. `repeats` has the paths of the `Repeat`s."""

    def __init__(
        self, names: Names, layers: Iterable[str], leaves: Collection[str], repeats: Collection[str]
    ) -> None:
        known, self._repeats = dict.fromkeys([*layers, *leaves]), repeats
        self._entries: list[tuple[re.Pattern[str], str, str, tuple[str, ...]]] = []
        for key, name in names.items():
            fused = key if isinstance(key, tuple) else ()
            for pattern in map(str, fused or [key]):
                regex = re.compile(re.escape(pattern)) if pattern in known else _regex(pattern)
                if not any(map(regex.fullmatch, known)):
                    raise ValueError(
                        f"names has {pattern!r}, which is no path of the model"
                        f"{near_paths(pattern, known)}; its keys are purenet's paths, and its "
                        "values PyTorch's names"
                    )
                if callable(name) and key in leaves:
                    continue
                if not isinstance(name, str):
                    raise TypeError(
                        f"names[{pattern!r}] must be PyTorch's name, or for one leaf a function, "
                        f"got {name!r}"
                    )
                if name.count("*") > pattern.count("*"):
                    raise ValueError(
                        f"names[{pattern!r}] is {name!r}, which has more stars than the path "
                        f"fills; write {_COPY} for the number of a copy in a Repeat"
                    )
                self._entries.append((regex, pattern, name, fused))
            if len({part.count("*") for part in fused}) > 1:
                raise ValueError(f"the parts of names[{key!r}] must have as many stars each")
        # A path comes before any pattern, and a longer pattern before a shorter.
        self._entries.sort(key=lambda entry: (entry[0].groups > 0, -len(entry[1])))

    def __getitem__(self, path: str) -> _Name:
        above, _, child = path.rpartition("/")
        outer = self[above] if path else _Name("")
        for regex, pattern, name, parts in self._entries:
            if found := regex.fullmatch(path):
                stars = [star.replace("/", ".") for star in found.groups()]
                if stars and pattern.startswith("*/") and name.startswith("*"):
                    stars[0] = self[found[1]].text
                text = _filled(name.removesuffix(_IN_OUT), "*", stars).removeprefix(".")
                fused = tuple(_filled(part, "*", found.groups()) for part in parts)
                return _Name(text, outer.in_out or name.endswith(_IN_OUT), True, fused)
        child = _COPY if path and above in self._repeats else child
        return _Name(f"{outer.text}.{child}".strip("."), outer.in_out)


def _regex(pattern: str) -> re.Pattern[str]:
    """A star at the end needs no slashes: what lies inside a layer takes on its name anyway."""
    text = "(.*)".join(map(re.escape, pattern.removesuffix("*").split("*")))
    return re.compile(f"{text}([^/]*)" if pattern.endswith("*") else text, re.DOTALL)


def _filled(text: str, blank: str, values: Iterable[object]) -> str:
    rest = iter(values)
    return re.sub(re.escape(blank), lambda _: str(next(rest, blank)), text)


class Place(NamedTuple):
    """The tensor `name`, of this `shape`, holds a leaf. `view` has its elements in their order."""

    name: str
    shape: Shape
    view: Callable[[np.ndarray], np.ndarray] = np.asarray
    axis: int | None = None  # That of the outputs, along which a fused tensor has its parts.
    start: int = 0  # Where on that axis the leaf's part begins.
    second: str = ""  # A recurrent layer's other bias,
    added: int = 0  # and how many of its values add to the leaf.

    @property
    def names(self) -> list[str]:
        return [self.name, self.second] if self.second else [self.name]

    def read(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        value = self.view(tensors[self.name])
        if self.second:
            value = value.astype(np.float64)  # The sum must not be rounded to 16 bits.
            value[: self.added] += tensors[self.second][: self.added].astype(np.float64)
        return value


class Places:
    """The places of a model's leaves, of which PyTorch has those `on_maps` with channels first.

    Where PyTorch has two forms of a layer, the names that are `stored` in the file decide.
    """

    def __init__(
        self, traced: Trace, names: Names, on_maps: Collection[str], stored: Collection[str]
    ) -> None:
        self._layers = {run.path: run.layer for run in reversed(traced.runs)}
        self.leaves = leaves_by_path(traced.params) | leaves_by_path(traced.state)
        repeats = {p: one for p, one in self._layers.items() if isinstance(one, layers.Repeat)}
        self._counts = {path: repeats[path].count for path in sorted(repeats)}
        self.shapes = {path: a.shape[len(self._copies(path)) :] for path, a in self.leaves.items()}
        self._table = _Table(names, self._layers, self.leaves, self._counts)
        self._on_maps, self._stored = on_maps, stored

    def of(self, label: str) -> Iterator[tuple[Any, Place]]:
        """The leaf's place; inside a `Repeat`, the index and the place of each copy."""
        name, counts = self._table[label], self._copies(label)
        if name.stated and _COPY not in name.text:
            yield ..., Place(name.text, self.leaves[label].shape)
            return
        place = Place(name.text, self.shapes[label]) if name.stated else self._place(label)
        for index in np.ndindex(counts):
            first, second = (_filled(text, _COPY, index) for text in (place.name, place.second))
            yield (*index, ...), place._replace(name=first, second=second)

    def counters(self) -> Iterator[str]:
        """The buffers that PyTorch's batch norms have beside their statistics."""
        for path, layer in self._layers.items():
            if isinstance(layer, layers.BatchNorm):
                for _, place in self.of(f"{path}/mean".removeprefix("/")):
                    if place.name.endswith("running_mean"):
                        yield place.name.removesuffix("running_mean") + "num_batches_tracked"

    def _copies(self, label: str) -> Shape:
        around = (path for path in self._counts if not path or label.startswith(f"{path}/"))
        return tuple(self._counts[path] for path in around)

    def _place(self, label: str) -> Place:
        path = label.rpartition("/")[0]
        while path not in self._layers:
            path = path.rpartition("/")[0]
        leaf, module = label.removeprefix(f"{path}/"), self._table[path]
        above, _, child = path.rpartition("/")
        if module.fused:
            return self._fused(module, module.fused, path, leaf)
        if module.stated or leaf not in ("kernel", "bias") or not self._is_projection(path):
            return self._alone(module, path, leaf)
        # `nn.MultiheadAttention` stacks query, key and value, unless their inputs differ in size.
        module = self._table[above]
        if child == "out":
            return self._alone(module._replace(text=_inside(module.text, "out_proj")), path, leaf)
        parts = [f"{above}/{name}".removeprefix("/") for name in _QKV]
        is_apart = _inside(module.text, "q_proj_weight") in self._stored
        input_sizes = (self.shapes[f"{part}/kernel"][0] for part in parts)
        if leaf == "kernel" and (is_apart or len(set(input_sizes)) > 1):
            place, name = self._alone(module, path, leaf), f"{child[0]}_proj_weight"
        else:
            place = self._fused(module, parts, path, leaf)
            name = "in_proj_weight" if leaf == "kernel" else "in_proj_bias"
        return place._replace(name=_inside(module.text, name))

    def _is_projection(self, path: str) -> bool:
        above, _, child = path.rpartition("/")
        parent = self._layers.get(above)
        return child in (*_QKV, "out") and isinstance(parent, layers.MultiHeadAttention)

    def _fused(self, module: _Name, paths: Sequence[str], path: str, leaf: str) -> Place:
        whole = all(f"{part}/{leaf}" in self.leaves for part in paths)
        parts = [self._alone(module, part, leaf) for part in paths] if whole else []
        forms = {(p.axis, *np.delete(p.shape, p.axis or 0)) for p in parts}
        if len(forms) != 1 or (axis := parts[0].axis) is None:
            raise ValueError(
                f"names has {tuple(paths)} as the parts of {module.text!r}, but they must be dense "
                f"layers, projections or convolutions with the same inputs, and each have a {leaf}"
            )
        own, sizes = parts[paths.index(path)], [part.shape[axis] for part in parts]
        start = sum(sizes[: paths.index(path)])
        part = (*[slice(None)] * axis, slice(start, start + own.shape[axis]))
        shape = (*own.shape[:axis], sum(sizes), *own.shape[axis + 1 :])
        return own._replace(shape=shape, view=lambda tensor: own.view(tensor[part]), start=start)

    def _alone(self, module: _Name, path: str, leaf: str) -> Place:
        """The place of a leaf whose layer is a whole module."""
        label = f"{path}/{leaf}".removeprefix("/")
        layer, shape = self._layers[path], self.shapes[label]
        weight, bias = _inside(module.text, "weight"), _inside(module.text, "bias")
        is_linear = isinstance(layer, layers.Dense) or self._is_projection(path)
        if isinstance(layer, _RECURRENT):
            return self._recurrent(module, path, leaf, shape)
        if leaf == "bias" and (is_linear or isinstance(layer, layers.Conv)):
            return Place(bias, (math.prod(shape),), axis=0)
        if leaf == "kernel" and is_linear:  # A Linear has the heads side by side.
            cut = -1 if path.rpartition("/")[2] == "out" else 1
            inputs, outputs = math.prod(shape[:cut]), math.prod(shape[cut:])
            if module.in_out:
                return Place(weight, (inputs, outputs), axis=1)
            return Place(weight, (outputs, inputs), np.transpose, axis=0)
        if leaf == "kernel" and isinstance(layer, layers.Conv):
            stored = (shape[-1], shape[-2], *shape[:-2])
            return Place(weight, stored, lambda w: np.moveaxis(w, (0, 1), (-1, -2)), axis=0)
        if leaf == "kernel" and isinstance(layer, layers.ConvTranspose):
            stored = (shape[-2] * layer.groups, shape[-1] // layer.groups, *shape[:-2])
            return Place(weight, stored, functools.partial(_from_transposed, layer.groups))
        if leaf == "embedding" and isinstance(layer, layers.Embed):
            return Place(weight, shape)
        name = _NORM_NAMES.get(leaf, leaf) if isinstance(layer, _NORMS) else leaf.replace("/", ".")
        name = _inside(module.text, name)
        if isinstance(layer, _NORMS) and label in self._on_maps and len(shape) > 1:
            return Place(name, (shape[-1], *shape[:-1]), lambda scale: np.moveaxis(scale, 0, -1))
        return Place(name, shape)

    def _recurrent(self, module: _Name, path: str, leaf: str, shape: Shape) -> Place:
        """The gates have PyTorch's order. "rnn.l1" names the second layer of the stack "rnn"."""
        (above, _, child), text, suffix = path.rpartition("/"), module.text, ""
        if path and isinstance(self._layers.get(above), _RECURRENT) and not module.stated:
            text, suffix = self._table[above].text, "_reverse" if child == "backward" else ""
        first = text.replace(_COPY, "0")
        level = re.fullmatch(rf"(?:(.*)\.)?(l(?:\d+|{_COPY}))", text)
        is_cell = _inside(first, "weight_ih") in self._stored  # Only a cell's names have no number.
        if level and not is_cell and _inside(first, "weight_ih_l0") not in self._stored:
            text, suffix = level[1] or "", f"_{level[2]}{suffix}"
        elif not is_cell:
            suffix = f"_l0{suffix}"
        if leaf.endswith("kernel"):
            side = "ih" if leaf == "kernel" else "hh"
            return Place(_inside(text, f"weight_{side}{suffix}"), shape[::-1], np.transpose)
        size = shape[0] * (3 if leaf == "recurrent_bias" else 1)
        # The reset gate scales the candidate's second bias, so only that one cannot join the first.
        joined = 2 * size // 3 if isinstance(self._layers[path], layers.GRU) else size
        second = _inside(text, f"bias_hh{suffix}")
        if leaf == "recurrent_bias":
            return Place(second, (size,), lambda bias: bias[joined:], start=joined)
        return Place(_inside(text, f"bias_ih{suffix}"), (size,), second=second, added=joined)


def _inside(module: str, name: str) -> str:
    return f"{module}.{name}".removeprefix(".")


def _from_transposed(groups: int, weight: np.ndarray) -> np.ndarray:
    """PyTorch's kernel is (in, out // groups, *size), and flipped."""
    grouped = weight.reshape(groups, -1, *weight.shape[1:])
    return np.moveaxis(np.flip(grouped, tuple(range(3, grouped.ndim))), (1, 0, 2), (-3, -2, -1))
