"""Low-rank adapters (LoRA): a kernel acts as `kernel + alpha / rank * lora_a @ lora_b`."""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import (
    Initializer,
    Path,
    Variables,
    check_count,
    check_patterns,
    check_share,
    fold_names,
    is_real,
    is_under,
    leaves_by_path,
    lecun_normal,
    read,
    written,
)
from purenet.layers._call import MissingVariableError
from purenet.layers._layer import Layer, Scope

# Within `LoRA`, an adapted kernel has this name. Code that knows nothing of adapters then misses
# its kernel, where it would else compute without them.
_ADAPTED = "adapted_kernel"
_ATTENTION = {"query", "key", "value", "out"}
# The leaf `[alpha, rank, 2 * rank]`. `fit` freezes it, but a user's own loop may not. Decay, casts
# and averages keep both ratios, the second one exactly. Noise or a penalty under Adam spoils both.
_SCALE = "lora_scale"
_BESIDE_KERNEL = {"bias", "lora_a", "lora_b", _SCALE}

adapter_dropout: Any = jax.make_user_context(0.0)  # It is part of the key of every JAX cache.
"""The share of their inputs that the adapters of the running `LoRA` drop in training."""


def is_adapter_scale(path: str) -> bool:
    """Whether the leaf at `path` is an adapter's scale, which never trains and may be absent."""
    return path.rpartition("/")[2] == _SCALE


def without_adapter_scales(params: Mapping[str, Any]) -> Variables:
    """The params as purenet 0.2.0 had them."""
    return {
        name: without_adapter_scales(value) if isinstance(value, Mapping) else value
        for name, value in params.items()
        if name != _SCALE
    }


class LoRA(Layer):
    """A model with adapters, as `pn.lora` returns it. Its layers keep their paths."""

    model: Layer
    patterns: tuple[str, ...]
    _: dataclasses.KW_ONLY
    rank: int
    alpha: float
    dropout: float = 0.0

    def __post_init__(self) -> None:
        check_count("LoRA's rank", self.rank)
        if not is_real(self.alpha) or not 0 < self.alpha < math.inf:
            raise ValueError(f"LoRA's alpha must be a number above 0, got {self.alpha!r}")
        object.__setattr__(self, "dropout", check_share("LoRA's dropout", self.dropout))
        object.__setattr__(self, "name", self.name or self.model.name)

    @property
    def kind(self) -> str:
        return self.model.kind

    @property
    def needs_params(self) -> bool:
        """Adapters are meant for given weights, so `fit` must not draw its own."""
        return True

    def forward(self, scope: Scope, x: Any) -> Any:
        call, path = scope._call, scope._path
        outer = call.variables["params"]
        if call.creating and not read(outer, path):
            y = self.model.forward(scope, x)
            assert call.key is not None
            made = read(call.variables["params"], path) or {}
            made = self.added(made, fold_names(call.key, *path))
            call.variables["params"] = _put(call.variables["params"], path, made)
            return y
        inner = read(outer, path) or {}
        for place, own in self._adapted(inner):
            kernel, scaled = own.pop("kernel"), self._scaled(own["lora_b"], own.pop(_SCALE, None))
            inner = _put(inner, place, {**own, _ADAPTED: kernel, "lora_b": scaled})
            call.used.update(("params", *path, *place, name) for name in ("kernel", _SCALE))
        call.variables["params"] = _put(outer, path, inner)
        try:
            with adapter_dropout(self.dropout):
                return self.model.forward(scope, x)
        except (MissingVariableError, KeyError) as error:
            if error.args == ("kernel",) or getattr(error, "name", None) == "kernel":
                error.add_note(
                    "Only Dense and attention can use an adapter. If another layer reads this "
                    "kernel, give pn.lora patterns that leave it out."
                )
            raise
        finally:
            call.variables["params"] = outer

    def added(self, params: Variables, key: jax.Array) -> Variables:
        """The model's params with new adapters, which change no output yet."""
        leaves = leaves_by_path(params)
        if any(path.rpartition("/")[2] == "lora_a" for path in leaves):
            raise ValueError("these params have adapters already; fold them in with pn.merge_lora")
        matrices = list(_matrices(params))
        try:
            check_patterns("lora", self.patterns, leaves)
        except ValueError as error:
            # Those who come from PyTorch write its names, or only the last part of a path.
            ends = sorted({re.sub(".*/", "*/", "/".join(matrix.path)) for matrix in matrices})
            raise ValueError(
                f"{error}; a pattern spells a whole path, and adapters fit {ends}"
            ) from None
        for pattern in self.patterns:
            if not any(matrix.is_under([pattern]) for matrix in matrices):
                raise ValueError(
                    f"lora names {pattern!r}, which holds no Dense and no projection of attention; "
                    "only these take adapters"
                )
        for path, stack, inputs, outputs in (m for m in matrices if m.is_under(self.patterns)):
            shape = (inputs, math.prod(stack) * self.rank)
            first = lecun_normal(fold_names(key, *path, "lora_a"), shape)
            first = jnp.moveaxis(first.reshape(inputs, *stack, self.rank), 0, -2)
            second = jnp.zeros((*stack, self.rank, outputs), jnp.float32)
            scale = np.full((*stack, 3), [self.alpha, self.rank, 2 * self.rank], np.float32)
            adapter = {"lora_a": first, "lora_b": second, _SCALE: jnp.asarray(scale)}
            params = _put(params, path, {**read(params, path), **adapter})
        return params

    def factors(self, params: Variables) -> Iterator[tuple[Path, Any, Any]]:
        """Each adapter's path, and two factors whose product its kernel gains."""
        for path, own in self._adapted(params):
            yield path, own["lora_a"], self._scaled(own["lora_b"], own.get(_SCALE))

    def merged(self, params: Variables) -> Variables:
        """Returns params for the model alone, with the adapters folded into its kernels."""
        for path, own in self._adapted(params):
            first, second = (jnp.asarray(own.pop(name)) for name in ("lora_a", "lora_b"))
            second = self._scaled(second, own.pop(_SCALE, None))
            change = jnp.matmul(first, second, precision="highest")
            # The sum stays wide: bfloat16 would round a small change away.
            own["kernel"] = change.reshape(jnp.shape(own["kernel"])) + own["kernel"]
            params = _put(params, path, own)
        return params

    def _scaled(self, second: Any, scale: Any) -> Any:
        """`lora_b` times its own scale, or times the model's if that is absent or spoiled."""
        if scale is None:
            return second * (self.alpha / self.rank)
        if jnp.shape(scale) != (shape := (*jnp.shape(second)[:-2], 3)):
            raise ValueError(
                f"{_SCALE} must hold [alpha, rank, 2 * rank] in shape {shape}, "
                f"got {jnp.shape(scale)}"
            )
        scale = jax.lax.stop_gradient(jnp.asarray(scale, jnp.float32))
        alpha, rank, twice = jnp.split(scale, 3, -1)
        is_intact = (twice == 2 * rank) & (rank != 0)
        ratio = jnp.where(is_intact, alpha, self.alpha) / jnp.where(is_intact, rank, self.rank)
        return (second * ratio[..., None]).astype(jnp.result_type(second))

    def _adapted(self, params: Variables) -> list[tuple[Path, Variables]]:
        """The path of each adapted layer, and a copy of its dict."""
        paths = [matrix.path for matrix in _matrices(params) if matrix.is_under(self.patterns)]
        layers = [(path, dict(read(params, path))) for path in paths]
        if not layers or not all({"lora_a", "lora_b"} <= own.keys() for _, own in layers):
            raise ValueError(
                f"the params lack the adapters for {', '.join(self.patterns)}; pass those that "
                "pn.lora returned, or that fit made of them"
            )
        if other := {jnp.shape(own["lora_a"])[-1] for _, own in layers} - {self.rank}:
            raise ValueError(
                f"the params have adapters of rank {min(other)}, but the model has rank "
                f"{self.rank}; give pn.lora the rank that they were trained with"
            )
        return layers


def kernel_and_adapter(
    scope: Scope, shape: tuple[int, ...], init: Initializer, axes: int
) -> list[jax.Array]:
    """The layer's kernel, whose first `axes` axes are its inputs, and any adapter's two factors."""
    if (first := scope._stored("params", "lora_a")) is None:
        return [scope.param("kernel", shape, init)]
    if scope._stored("params", _ADAPTED) is None:
        raise ValueError(
            "the params have an adapter here, which this model does not; use the model that "
            "pn.lora returned with them, or fold them in with pn.merge_lora"
        )
    inputs, rank, outputs = shape[:axes], first.shape[-1], shape[axes:]
    return [
        scope.param(_ADAPTED, shape, init),
        scope.param("lora_a", (math.prod(inputs), rank), init).reshape(*inputs, rank),
        scope.param("lora_b", (rank, math.prod(outputs)), init).reshape(rank, *outputs),
    ]


class _Matrix(NamedTuple):
    path: Path  # Of its layer.
    stack: tuple[int, ...]  # The axes that `Repeat` adds.
    inputs: int
    outputs: int

    def is_under(self, patterns: Iterable[str]) -> bool:
        return is_under("/".join((*self.path, "kernel")), patterns)


def _matrices(tree: Mapping[str, Any], path: Path = ()) -> Iterator[_Matrix]:
    """The kernel of each Dense and of each projection of attention.

    A model makes its layers only as it runs on an input, so they are known here by their shapes.
    """
    if (shape := _kernel_shape(tree)) is not None:
        bias = tree.get("bias")
        # A convolution has axes in its kernel that its bias lacks. Without one, it has two or more.
        if len(shape) in (2, 3) if bias is None else jnp.shape(bias) == shape[:-2] + shape[-1:]:
            yield _Matrix(path, shape[:-2], shape[-2], shape[-1])
    elif _is_attention(tree):
        for name in filter(_ATTENTION.__contains__, tree):
            *stack, a, b, c = jnp.shape(tree[name]["kernel"])
            inputs, outputs = (a * b, c) if name == "out" else (a, b * c)
            yield _Matrix((*path, name), tuple(stack), inputs, outputs)
    else:
        for name, child in tree.items():
            if isinstance(child, Mapping):
                yield from _matrices(child, (*path, name))


def _kernel_shape(tree: Any) -> tuple[int, ...] | None:
    names = set(tree) - _BESIDE_KERNEL if isinstance(tree, Mapping) else ()
    is_plain = names == {"kernel"} and not isinstance(tree["kernel"], Mapping)
    return jnp.shape(tree["kernel"]) if is_plain and jnp.ndim(tree["kernel"]) > 1 else None


def _is_attention(tree: Mapping[str, Any]) -> bool:
    if tree.keys() - {"query_norm", "key_norm"} != _ATTENTION:
        return False
    query, out = (_kernel_shape(tree[name]) or () for name in ("query", "out"))
    return len(query) == len(out) > 2 and query[-2:] == out[-3:-1]


def _put(tree: Variables, path: Path, branch: Variables) -> Variables:
    return written(tree, path, branch) if path else branch
