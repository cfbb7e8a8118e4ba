"""Dense; the mask of kernels for weight decay; and LoRA, which adapts kernels.

An adapted kernel acts as `kernel + alpha / rank * lora_a @ lora_b`.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet import core, kernels
from purenet.core import Initializer, Path, Variables, lecun_normal, read, wide_type
from purenet.kernels.routine import Kernels, Routine
from purenet.layers._call import MissingVariableError
from purenet.layers._inputs import check_shape, passes_lengths
from purenet.layers._layer import Layer, Scope
from purenet.layers._simple import Dropout, biased

# Within `LoRA`, an adapted kernel has this name. Code that knows nothing of adapters then misses
# its kernel, where it would else compute without them.
_ADAPTED = "adapted_kernel"
# The leaf `[alpha, rank, 2 * rank]`. `fit` freezes it, but a user's own loop may not. Decay, casts
# and averages keep both ratios, the second one exactly. Noise or a penalty under Adam spoils both.
_SCALE = "lora_scale"
_BESIDE_KERNEL = {"bias", "lora_a", "lora_b", _SCALE}
_PROJECTIONS = {"query", "key", "value", "out"}

adapter_dropout: Any = jax.make_user_context(0.0)  # It is part of the key of every JAX cache.
"""The share of their inputs that the adapters of the running `LoRA` drop in training."""


class Dense(Layer):
    """`x @ kernel + bias` over the last axis only: put `Flatten()` first for images.

    x: (..., inputs) -> (..., features). kernel: (inputs, features). bias: (features,).

    Args:
        features: the size of the output's last axis.
        use_bias: whether it has a bias.
        kernel_init: by default LeCun normal.
        bias_init: by default zeros.
    """

    features: int
    _: dataclasses.KW_ONLY
    use_bias: bool = True
    kernel_init: Initializer = dataclasses.field(default=lecun_normal, repr=False)
    bias_init: Initializer = dataclasses.field(default=jax.nn.initializers.zeros, repr=False)

    _passes_lengths = True

    def __post_init__(self) -> None:
        core.check_count("Dense's features", self.features)

    @passes_lengths
    def forward(self, scope: Scope, x: Any) -> jax.Array:
        check_shape(x, x.ndim > 0, "(..., inputs)", "use x[None]")
        bias_init = self.bias_init if self.use_bias else None
        return affine(scope, x, 1, (self.features,), self.kernel_init, bias_init)


def decay_mask(params: Any) -> Any:
    """True for the leaves that take weight decay: kernels, embeddings and LoRA's two factors.

    It goes by their names. The usual `ndim > 1` would also decay attention's biases, and every
    norm under a `Repeat`.

        optimizer = optax.adamw(2e-5, mask=pn.decay_mask)
    """
    endings = ("kernel", "embedding", "lora_a", "lora_b")
    return jax.tree.map_with_path(lambda path, _: core.leaf_name(path).endswith(endings), params)


def affine(
    scope: Scope,
    x: jax.Array,
    axes: int,
    outputs: tuple[int, ...],
    init: Initializer,
    bias_init: Initializer | None,
) -> jax.Array:
    """The last `axes` axes of x times the layer's kernel and any adapter, plus any bias."""

    def bias() -> jax.Array | None:  # It is read last, as the digests of stored runs have it.
        return scope.param("bias", outputs, bias_init) if bias_init else None

    inputs = x.shape[-axes:]
    first = scope._stored("params", "lora_a")
    if first is None:
        return _times(x, scope.param("kernel", inputs + outputs, init), axes, bias).astype(x.dtype)
    if scope._stored("params", _ADAPTED) is None:
        raise ValueError(
            "the params have an adapter here, which this model does not; use the model that "
            "pn.lora returned with them, or fold them in with pn.merge_lora"
        )
    rank = first.shape[-1]
    kernel = scope.param(_ADAPTED, inputs + outputs, init)
    first = scope.param("lora_a", (math.prod(inputs), rank), init).reshape(*inputs, rank)
    second = scope.param("lora_b", (rank, math.prod(outputs)), init).reshape(rank, *outputs)
    y = _times(x, kernel, axes)
    if scope.train and adapter_dropout.value:
        x = scope.run("lora_dropout", Dropout(adapter_dropout.value), x)
    low = _times(x, first, axes).astype(x.dtype)
    return biased(y + _times(low, second, 1), bias()).astype(x.dtype)


def _times(
    x: jax.Array, kernel: jax.Array, axes: int, bias: Callable[[], jax.Array | None] = lambda: None
) -> jax.Array:
    kernel, wide = kernel.astype(x.dtype), wide_type(x)
    # `load_torch` and the cache follow the axes through a trace under "xla". A reshape hides them.
    if kernels.current_implementation() == "xla":
        return biased(jnp.tensordot(x, kernel, axes, preferred_element_type=wide), bias())
    # As matrices: for a product over more axes, XLA's backward pass copies an operand transposed.
    rows, columns = x.shape[:-axes], kernel.shape[axes:]
    inputs = math.prod(kernel.shape[:axes])
    # On a mesh the rows keep their axes, since any of them may be split.
    mesh = jax.typeof(x).sharding.mesh
    joined = (math.prod(rows),) if mesh.empty or mesh.are_all_axes_manual else rows
    x, kernel = x.reshape(*joined, inputs), kernel.reshape(inputs, math.prod(columns))
    if not _Product().applies(x, kernel):
        y = jnp.dot(x, kernel, preferred_element_type=wide)
        return biased(y.reshape(*rows, *columns), bias())
    shift = [] if (values := bias()) is None else [values.ravel()]
    return _Product()(x.reshape(-1, inputs), kernel, *shift)[0].reshape(*rows, *columns)


class _Product(Routine):
    """Matrices x and kernel, and perhaps a bias -> `x @ kernel + bias` in x's dtype."""

    name = "dense"

    def plain(
        self, x: jax.Array, kernel: jax.Array, bias: jax.Array | None = None
    ) -> tuple[jax.Array]:
        y = jnp.dot(x, kernel, preferred_element_type=wide_type(x))
        return (biased(y, bias).astype(x.dtype),)

    def is_large(self, x: jax.Array, kernel: jax.Array) -> bool:
        """Under 192 rows XLA is as fast, unless its time goes into reading a large operand."""
        rows = x.size // len(kernel)
        if 8 <= kernel.shape[1] < 32:  # As in a classifier's head.
            return rows >= 8 and len(kernel) >= 32 and x.size >= 2**18
        is_faster = rows >= 192 or (8 <= rows < 64 and kernel.size >= 2**20)
        return is_faster and min(kernel.shape) >= 32 and rows * kernel.size >= 2**24

    def kernels(self) -> Kernels:
        from purenet.kernels.native.dense import Dense

        return Dense()


class LoRA(Layer):
    """A model with adapters, as `pn.lora` returns it. Its layers keep their paths."""

    model: Layer
    patterns: tuple[str, ...]
    _: dataclasses.KW_ONLY
    rank: int
    alpha: float
    dropout: float = 0.0

    needs_params = True  # Adapters are meant for given weights, so `fit` must not draw its own.

    def __post_init__(self) -> None:
        core.check_count("LoRA's rank", self.rank)
        if not core.is_real(self.alpha) or not 0 < self.alpha < math.inf:
            raise ValueError(f"LoRA's alpha must be a number above 0, got {self.alpha!r}")
        object.__setattr__(self, "dropout", core.check_share("LoRA's dropout", self.dropout))
        object.__setattr__(self, "name", self.name or self.model.name)

    @property
    def kind(self) -> str:
        return self.model.kind

    def forward(self, scope: Scope, x: Any) -> Any:
        call, root = scope._call, ("params", *scope._path)
        outer = call.variables["params"]
        params = read(call.variables, root) or {}
        if call.creating and not params:
            y = self.model.forward(scope, x)
            assert call.key is not None
            key = core.fold_names(call.key, *scope._path)
            call.store({root: self.added(read(call.variables, root) or {}, key)})
            return y
        for path, own in self._adapted(params).items():
            own[_ADAPTED] = own.pop("kernel")
            call.store({(*root, *path): own})
            call.used.update((*root, *path, name) for name in ("kernel", _SCALE))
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
            call.store({("params",): outer})

    def added(self, params: Variables, key: jax.Array) -> Variables:
        """The model's params with new adapters, which change no output yet."""
        leaves, matrices = core.leaves_by_path(params), dict(_matrices(params))
        if any(path.rpartition("/")[2] == "lora_a" for path in leaves):
            raise ValueError("these params have adapters already; fold them in with pn.merge_lora")
        try:
            core.check_patterns("lora", self.patterns, leaves)
        except ValueError as error:
            # Those who come from PyTorch write its names, or only the last part of a path.
            ends = sorted({re.sub(".*/", "*/", "/".join(path)) for path in matrices})
            fix = f"a pattern spells a whole path, and adapters fit {ends}"
            raise ValueError(f"{error}; {fix}") from None
        for pattern in self.patterns:
            if not _chosen(matrices, [pattern]):
                raise ValueError(
                    f"lora names {pattern!r}, which holds no Dense and no projection of attention; "
                    "only these take adapters"
                )
        for path in _chosen(matrices, self.patterns):
            *stack, inputs, outputs = matrices[path]
            shape = (inputs, math.prod(stack) * self.rank)
            first = lecun_normal(core.fold_names(key, *path, "lora_a"), shape)
            first = jnp.moveaxis(first.reshape(inputs, *stack, self.rank), 0, -2)
            second = jnp.zeros((*stack, self.rank, outputs), jnp.float32)
            scale = np.full((*stack, 3), [self.alpha, self.rank, 2 * self.rank], np.float32)
            adapter = {"lora_a": first, "lora_b": second, _SCALE: jnp.asarray(scale)}
            params = _put(params, path, {**read(params, path), **adapter})
        return params

    def factors(self, params: Variables) -> list[tuple[Path, Any, Any]]:
        """Each adapter's path, and two factors whose product its kernel gains."""
        return [(path, own["lora_a"], own["lora_b"]) for path, own in self._adapted(params).items()]

    def merged(self, params: Variables) -> Variables:
        """Returns params for the model alone, with the adapters folded into its kernels."""
        for path, own in self._adapted(params).items():
            change = jnp.matmul(own.pop("lora_a"), own.pop("lora_b"), precision="highest")
            # The sum stays wide: bfloat16 would round a small change away.
            own["kernel"] = change.reshape(jnp.shape(own["kernel"])) + own["kernel"]
            params = _put(params, path, own)
        return params

    def _adapted(self, params: Variables) -> dict[Path, Variables]:
        """A copy of each adapted layer's params, with the scale folded into `lora_b`."""
        paths = _chosen(dict(_matrices(params)), self.patterns)
        layers = {path: dict(read(params, path)) for path in paths}
        if not layers or not all({"lora_a", "lora_b"} <= own.keys() for own in layers.values()):
            raise ValueError(
                f"the params lack the adapters for {', '.join(self.patterns)}; pass those that "
                "pn.lora returned, or that fit made of them"
            )
        for own in layers.values():
            if (rank := jnp.shape(own["lora_a"])[-1]) != self.rank:
                raise ValueError(
                    f"the params have adapters of rank {rank}, but the model has rank "
                    f"{self.rank}; give pn.lora the rank that they were trained with"
                )
            own["lora_b"] = self._scaled(own["lora_b"], own.pop(_SCALE, None))
        return layers

    def _scaled(self, second: Any, scale: Any) -> jax.Array:
        """`lora_b` times its own scale, or times the model's if that is absent or spoiled."""
        if scale is None:
            return jnp.asarray(second) * (self.alpha / self.rank)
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


def is_adapter_scale(path: str) -> bool:
    """Whether the leaf at `path` is an adapter's scale, which never trains and may be absent."""
    return path.rpartition("/")[2] == _SCALE


def without_adapter_scales(params: Any) -> Any:
    """The params as purenet 0.2.0 had them."""
    if not isinstance(params, Mapping):
        return params
    return {name: without_adapter_scales(part) for name, part in params.items() if name != _SCALE}


def _matrices(tree: Mapping[str, Any], path: Path = ()) -> Iterator[tuple[Path, tuple[int, ...]]]:
    """The path of each Dense and projection of attention, with (*Repeat's axes, inputs, outputs).

    A model makes its layers only as it runs on an input, so they are known here by their shapes.
    """
    shape, bias = _kernel_shape(tree), tree.get("bias")
    query, out = _kernel_shape(tree.get("query")), _kernel_shape(tree.get("out"))
    has_heads = len(query) == len(out) > 2 and query[-2:] == out[-3:-1]
    if len(shape) > 1:
        # A convolution has axes in its kernel that its bias lacks. Without one, it has two or more.
        is_dense = len(shape) < 4 if bias is None else jnp.shape(bias) == shape[:-2] + shape[-1:]
        if is_dense:
            yield path, shape
    elif has_heads and tree.keys() - {"query_norm", "key_norm"} == _PROJECTIONS:
        for name in filter(_PROJECTIONS.__contains__, tree):
            *stack, a, b, c = jnp.shape(tree[name]["kernel"])
            yield (*path, name), (*stack, a * b, c) if name == "out" else (*stack, a, b * c)
    else:
        for name, child in tree.items():
            if isinstance(child, Mapping):
                yield from _matrices(child, (*path, name))


def _kernel_shape(tree: Any) -> tuple[int, ...]:
    """It is empty unless the tree holds a kernel, and at most a bias and an adapter beside it."""
    is_plain = isinstance(tree, Mapping) and set(tree) - _BESIDE_KERNEL == {"kernel"}
    return getattr(tree["kernel"], "shape", ()) if is_plain else ()


def _chosen(paths: Iterable[Path], patterns: Iterable[str]) -> list[Path]:
    return [path for path in paths if core.is_under("/".join((*path, "kernel")), patterns)]


def _put(tree: Variables, path: Path, branch: Variables) -> Variables:
    return core.written(tree, path, branch) if path else branch
