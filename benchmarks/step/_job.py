"""A recipe in terms that every library can read, so that all of them do the same work."""

import dataclasses
import math
from typing import Any

import numpy as np

PICTURE_SHAPE = (28, 28, 1)
CLASS_COUNT = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """Adam on the mean cross-entropy, in float32 (with tf32 products on a GPU, as JAX has them)."""

    recipe: str
    kernels: str
    on_gpu: bool
    deterministic: bool  # Only on a GPU does it change anything.
    batch_size: int
    learning_rate: float
    steps: int
    parameter_count: int
    # Each has a "kind": conv (inputs, outputs, size; SAME), dense (inputs, outputs),
    # max_pool (size), dropout (rate), relu or flatten.
    layers: list[dict[str, Any]]

    def random_data(self) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(0)
        count = self.steps * self.batch_size
        images = random.random((count, *PICTURE_SHAPE), np.float32)
        return images, random.integers(0, CLASS_COUNT, count, np.int32)

    def check(self, *, parameter_count: int, loss: float) -> None:
        """A time counts only for the right network, and only while it computes numbers."""
        if parameter_count != self.parameter_count:
            raise ValueError(f"it has {parameter_count:,} parameters, not {self.parameter_count:,}")
        if not math.isfinite(loss):
            raise ValueError(f"its loss is {loss}")
