"""A recipe in terms that every library can read, so that all of them do the same work."""

import dataclasses
import math
from typing import Any

import numpy as np

PICTURE_SHAPE = (28, 28, 1)
CLASS_COUNT = 10
RMSPROP_DECAY, RMSPROP_EPSILON = 0.99, 1e-8  # Epsilon is outside the root.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """The mean cross-entropy, in float32 (with tf32 products on a GPU, as JAX has them)."""

    recipe: str
    kernels: str
    on_gpu: bool
    deterministic: bool  # Only on a GPU does it change anything.
    batch_size: int
    learning_rate: float
    steps: int
    parameter_count: int
    # Each has a "kind": conv (inputs, outputs, size; SAME), dense (inputs, outputs),
    # max_pool (size), dropout (rate), relu, flatten, or lstm (inputs, outputs), which reads a
    # picture row by row and gives its last output.
    layers: list[dict[str, Any]]
    optimizer: str = "adam"  # Or "rmsprop".

    @property
    def arithmetic(self) -> str:
        if not self.on_gpu:
            return "float32"
        return f"float32 with tf32 products, determinism {'on' if self.deterministic else 'off'}"

    def random_data(self, count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """By default, enough for its steps."""
        random = np.random.default_rng(0)
        count = count or self.steps * self.batch_size
        images = random.random((count, *PICTURE_SHAPE), np.float32)
        return images, random.integers(0, CLASS_COUNT, count, np.int32)

    def optax_optimizer(self) -> Any:
        import optax  # PyTorch's workers must not pay for JAX.

        if self.optimizer == "adam":
            return optax.adam(self.learning_rate)
        return optax.rmsprop(self.learning_rate, RMSPROP_DECAY, RMSPROP_EPSILON, eps_in_sqrt=False)

    def check(self, *, parameter_count: int, loss: float) -> None:
        """A time counts only for the right network, and only while it computes numbers."""
        if parameter_count != self.parameter_count:
            raise ValueError(f"it has {parameter_count:,} parameters, not {self.parameter_count:,}")
        if not math.isfinite(loss):
            raise ValueError(f"its loss is {loss}")
