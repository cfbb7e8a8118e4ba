"""What all losses share: their two operands, their options, and results other than an array."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import for_device, is_real, wide_type

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Term:
    """A term of a loss that has a mean of its own. So it can be scaled, but not added to."""

    __array_priority__ = 100  # Or a NumPy factor would turn it into a plain array.

    def _mapped(self, function: Callable[[Any], Any]) -> Any:
        raise NotImplementedError

    def __mul__(self, factor: Any) -> Self:
        return self._mapped(lambda values: values * factor)

    __rmul__ = __mul__

    def __neg__(self) -> Self:
        return self * -1

    def __truediv__(self, divisor: Any) -> Self:
        return self._mapped(lambda values: values / divisor)

    def __add__(self, other: Any) -> NoReturn:
        raise TypeError(
            "an OfBatch, or a loss with ignored labels or weights, has a mean of its own, so "
            "nothing can be added to it; return the terms as a dict, such as "
            "{'labels': first, 'penalty': second}"
        )

    __radd__ = __sub__ = __rsub__ = __add__


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Weighted(_Term):
    """Values whose mean is `sum(values * weights) / sum(weights)`, in a batch and in a whole set.

    Both have one shape, with the batch first. A weight is a boolean or a number of 0 or more, and
    gets no gradient. A value of weight 0 is left out, even NaN. It can be multiplied and divided,
    but not added to: return several as a dict.

        def token_loss(logits, targets):
            labels, real = targets
            return pn.losses.Weighted(pn.losses.cross_entropy(logits, labels), real)
    """

    values: Any
    weights: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the values."""
        return np.shape(self.values)

    def sum(self, axis: Any = None) -> jax.Array:
        """Of the values times their weights."""
        weights = self._wide_weights()
        return (jnp.where(weights == 0, 0, self.values) * weights).sum(axis)

    def weight(self, axis: Any = None) -> jax.Array:
        """The sum of the weights."""
        return self._wide_weights().sum(axis)

    def mean(self, axis: Any = None) -> jax.Array:
        """0 where nothing has a weight."""
        weight = self.weight(axis)
        return self.sum(axis) / jnp.where(weight == 0, 1, weight)

    def _mapped(self, function: Callable[[Any], Any]) -> "Weighted":
        return Weighted(function(self.values), self.weights)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.sum(()), dtype)

    def _wide_weights(self) -> jax.Array:
        if np.shape(self.weights) != self.shape:
            raise ValueError(
                f"Weighted needs a weight for each value, but the values have shape {self.shape} "
                f"and the weights {np.shape(self.weights)}; use jnp.broadcast_to"
            )
        weights = jnp.asarray(self.weights).astype(wide_type(jnp.asarray(self.values)))
        return jax.lax.stop_gradient(jnp.where(weights < 0, jnp.nan, weights))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class OfBatch(_Term):
    """A loss or metric that is one number for the whole batch, as a contrastive loss is.

        pn.fit(model, pn.losses.OfBatch(info_nce), optimizer, data, batch_size=256, epochs=10)

        def loss(logits, labels, *, params):
            penalty = pn.losses.OfBatch(1e-4 * optax.tree.norm(params, squared=True))
            return {"labels": pn.losses.cross_entropy(logits, labels), "penalty": penalty}

    The score of a set is the mean over its batches, each weighed by its size. So it may depend on
    the batch size. `fit` refuses it with `micro_batch_size` and `replicas`, which split the batch.
    It can be multiplied and divided, but not added to: return several terms as a dict.

    Args:
        term: a function `f(outputs, targets)` that returns one number, or a dict of such parts. It
            may take `key` and `params` as any loss. Within a loss, it may be the number itself.
    """

    term: Any

    def __call__(self, outputs: Any, targets: Any, **more: Any) -> Any:
        if not callable(self.term):
            raise TypeError(
                "as a loss or a metric, OfBatch needs a function f(outputs, targets), got "
                f"{self.term!r:.80}; only within a loss may it hold the number itself"
            )
        found = self.term(outputs, targets, **more)
        if isinstance(found, Mapping):
            return {name: OfBatch(part) for name, part in found.items()}
        return OfBatch(found)

    def mean(self) -> jax.Array:
        """The number, for a step of your own."""
        return jnp.asarray(self.term)

    def _mapped(self, function: Callable[[Any], Any]) -> "OfBatch":
        if not callable(term := self.term):
            return OfBatch(function(term))

        @functools.wraps(term)  # Its signature says whether it takes `key` and `params`.
        def mapped(*operands: Any, **more: Any) -> Any:
            return jax.tree.map(function, term(*operands, **more))

        return OfBatch(mapped)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Tally:
    """One batch's share of a metric of the whole set.

    `evaluate` adds up the batches' `sums` in 64 bits, and joins their `rows`, which have the batch
    first. It then calls `score` once, with all of them by name as NumPy arrays. `score` is any
    Python, and returns a number or an array.

        def matthews(logits, labels):
            rows = {"y_true": labels, "y_pred": logits.argmax(-1)}
            return pn.losses.Tally(sklearn.metrics.matthews_corrcoef, rows=rows)
    """

    score: Callable[..., Any] = dataclasses.field(metadata={"static": True})
    _: dataclasses.KW_ONLY
    sums: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    rows: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def result(self) -> float | np.ndarray:
        """The score of these examples alone."""
        given = self.score(**jax.device_get({**self.sums, **self.rows}))
        if (score := np.asarray(given)).dtype.kind not in "biuf":
            raise TypeError(f"a Tally's score must be a number or an array, got {given!r:.80}")
        return score if score.ndim else float(score)


def checked_by(check: Callable[[Any, Any], None]) -> Callable[[_Function], _Function]:
    """Gives a loss its `check` attribute."""

    def attach(function: _Function) -> _Function:
        function.check = check  # type: ignore[attr-defined]
        return function

    return attach


def shape_of(what: str, value: object) -> tuple[int, ...]:
    if not hasattr(value, "shape"):
        raise TypeError(
            f"{what} must be one array, got {type(value).__name__}; "
            "for several, write a loss that picks or adds them"
        )
    return tuple(value.shape)


def widened(value: Any) -> jax.Array:
    """As float32, or float64 where it is that already. Integers then cannot wrap around."""
    array = jnp.asarray(for_device("an operand", value))
    return array if array.dtype == jnp.float64 else array.astype(jnp.float32)


def nan_unless(valid: jax.Array, values: jax.Array) -> jax.Array:
    """NaN where a target is not valid. No gradient comes back from there, so it can be masked."""
    return jnp.where(valid, values, jnp.nan)


def weighted_surprise(weights: jax.Array, log_probabilities: jax.Array) -> jax.Array:
    """`-weights * log_probabilities`, where an impossible outcome of no weight gives 0, not NaN."""
    ruled_out = (weights == 0) & jnp.isneginf(log_probabilities)
    return -weights * jnp.where(ruled_out, 0, log_probabilities)


def class_factors(what: str, values: Any) -> tuple[float, ...]:
    """Weights as plain numbers, so that equal options make equal, hashable losses."""
    if np.ndim(values) != 1 or not len(values):
        raise TypeError(f"{what} must be a list with a number for each class, got {values!r}")
    for index, value in enumerate(each := np.asarray(values).tolist()):
        if not is_real(value):
            raise TypeError(f"each of {what} must be a number, got {value!r}")
        if not 0 <= value < math.inf:
            raise ValueError(
                f"{what} must be finite and >= 0, but number {index} is {float(value)}"
            )
    return tuple(map(float, each))
