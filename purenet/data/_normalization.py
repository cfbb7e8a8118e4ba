"""Giving each channel a mean of 0 and a standard deviation of 1."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import Examples, as_inputs, for_device, slices

_VALUES_AT_ONCE = 2**20


@dataclasses.dataclass(frozen=True)
class Normalization:
    """`(x - mean) / deviation` for each channel of the last axis. Fit it on training data only.

    As a model's first layer it reaches every input that the model gets. Its numbers are
    settings, not weights: `pn.save` does not store them, and its `repr` makes it again.

        model = pn.Sequential([pn.data.Normalization.fit(images), pn.Conv(32, (3, 3)), ...])

    Args:
        mean: One number a channel.
        deviation: The standard deviation of each channel, above 0.
    """

    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def __post_init__(self) -> None:
        for name in ("mean", "deviation"):
            values = np.atleast_1d(np.asarray(getattr(self, name), np.float64))
            if values.ndim != 1 or not values.size or not np.isfinite(values).all():
                raise ValueError(f"{name} must be one finite number a channel, got {values}")
            object.__setattr__(self, name, tuple(values.tolist()))
        if len(self.mean) != len(self.deviation):
            raise ValueError(
                f"mean has {len(self.mean)} channels, but deviation {len(self.deviation)}"
            )
        if min(self.deviation) <= 0:
            raise ValueError(f"deviation must be above 0, got {self.deviation}")

    @classmethod
    def fit(cls, inputs: Any) -> "Normalization":
        """Measures inputs of shape (examples, ..., channels). A constant channel gets deviation 1.

        Sums are float64, a few megabytes at a time, so a memory map or a source may be of any size.
        It refuses NaN, and a channel so far from zero that float32 would lose its differences.
        """
        if isinstance(inputs, tuple | Mapping):
            raise TypeError(
                f"Normalization.fit takes one array of inputs, such as data.train[0], or a source, "
                f"such as a lazy data.train, got {type(inputs).__name__}"
            )
        inputs = as_inputs("inputs", inputs)
        first = inputs.values(slice(1))
        shape = (inputs.count, *np.shape(first)[1:])
        if len(shape) < 2 or 0 in shape or not hasattr(first, "shape"):
            raise ValueError(
                f"Normalization.fit needs inputs of shape (examples, ..., channels), none of them "
                f"0, got {shape}; use x[..., None] for one channel"
            )
        count = math.prod(shape[:-1])
        # Measured from the first value, a constant channel has no spread at all, not just little.
        origin = next(_channels(inputs, shape))[:, :1]
        with np.errstate(invalid="ignore"):
            offset = sum((part - origin).sum(1) for part in _channels(inputs, shape)) / count
        if (bad := np.flatnonzero(~np.isfinite(offset))).size:
            raise ValueError(f"channel {bad[0]} holds NaN or infinity; mend or drop those examples")
        mean = origin[:, 0] + offset
        squares = (np.square(part - mean[:, None]).sum(1) for part in _channels(inputs, shape))
        deviation = np.sqrt(sum(squares) / count)
        if not np.can_cast(first.dtype, jax.dtypes.canonicalize_dtype(float)):
            gaps = np.spacing(np.abs(mean).astype(np.float32))
            # Rounding would add an error of more than a hundredth of the deviation.
            if (bad := np.flatnonzero((deviation > 0) & (deviation < 30 * gaps))).size:
                raise ValueError(
                    f"channel {bad[0]} varies by {deviation[bad[0]]:.3g} around "
                    f"{mean[bad[0]]:.10g}, where JAX's float32 has steps of {gaps[bad[0]]:.3g}; "
                    "subtract an offset from it first"
                )
        return cls(tuple(mean), tuple(np.where(deviation > 0, deviation, 1)))

    def __call__(self, x: Any) -> jax.Array:
        x, mean, deviation = self._operands(x)
        return ((x - mean) / deviation).astype(x.dtype)

    def inverse(self, x: Any) -> jax.Array:
        """Returns to the original units, as for a model that was trained on normalized targets."""
        x, mean, deviation = self._operands(x)
        return (x * deviation + mean).astype(x.dtype)

    def _operands(self, x: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        x = jnp.asarray(for_device("the input", x))
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(
                f"Normalization expects floating-point input, got {x.dtype}; "
                "convert it with x.astype('float32')"
            )
        if x.shape[-1:] != (len(self.mean),):
            raise ValueError(
                f"Normalization expects a last axis of {len(self.mean)}, one entry a channel, "
                f"got shape {x.shape}; fit it on inputs like these"
            )
        wide = jnp.promote_types(x.dtype, jnp.float32)
        return x, jnp.asarray(self.mean, wide), jnp.asarray(self.deviation, wide)


def _channels(inputs: Examples, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Yields float64 (channels, values): NumPy sums a last axis fastest, and pairwise."""
    for rows in slices(inputs.count, max(_VALUES_AT_ONCE // math.prod(shape[1:]), 1)):
        part = np.asarray(inputs.values(rows)).reshape(-1, shape[-1])
        yield np.ascontiguousarray(part.T, np.float64)
