"""The op on which cuDNN's attention is checked, with its examples and its allowed error."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.kernels import _check
from purenet.kernels._op import Arrays, Form, Shaped
from purenet.kernels.dot_attention import blocks, cudnn
from purenet.kernels.dot_attention.reference import Attended

LOW_LOGIT = -100  # Below -88.7, `exp(0 - top)` overflows for a padded key that is left unmasked.
NEIGHBOURS = 16  # Steps whose results are taken to have errors of one size.
NOISE = 2**-6  # Of the largest of those results. A gradient rounds twice as often.
LOGARITHM_NOISE = 2**-7


@dataclasses.dataclass(frozen=True)
class Trial(_check.Trial):
    """The forward pass of `op`, and with a cotangent the backward one.

    Its reference goes in blocks of `size`, and on the card, since the matrix might fit nowhere.
    """

    on_host = False

    op: Any  # An `ops.Attend` or `ops.Gradient`.
    size: int
    backward: bool

    def form(self, arrays: Sequence[Shaped], refusal: str | None) -> Form:
        """The op's form on cuDNN, which is checked by this trial on `arrays`."""
        trial = self, arrays, self.cudnn
        return Form("cudnn", self.op.cudnn, "its fused kernel fits", refusal=refusal, trial=trial)

    @property
    def compiler_options(self) -> dict[str, Any]:
        return {"xla_gpu_deterministic_ops": True} if self.op.deterministic else {}

    def reference(self, *arrays: jax.Array) -> Arrays:
        attended = blocks.attend(self.op.inputs(arrays), self.size)
        if self.backward:
            return self.op.blocks(*arrays[:-1], *attended, arrays[-1], size=self.size)
        return self._comparable(attended)

    def cudnn(self, *arrays: jax.Array) -> Arrays:
        attended = cudnn.attend(self.op.inputs(arrays))
        if self.backward:
            return self.op.cudnn(*arrays[:-1], *attended, arrays[-1])
        return self._comparable(attended)

    def examples(self, *arrays: Shaped) -> tuple[np.ndarray, ...]:
        """Logits of about unit size, but for one low row, and lengths from all steps to none."""
        normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
        examples: list[Any] = [normal(array.shape) for array in arrays]
        query, key, scale = examples[0], examples[1], self.op.scale
        query /= max(1, abs(scale) * query.shape[3] ** 0.5)
        if scale:
            # All keys share their first feature, so a query's own shifts all its logits alike.
            row = 0, min(query.shape[1] // 2, NEIGHBOURS), 0
            key[0, :, 0, 0], query[row][0] = 1, np.clip(LOW_LOGIT / scale, -(2**15), 2**15)
            if self.backward:  # Else that query would drown the others in the keys' gradient.
                examples[-1][row] /= 2**10
        if last := self._spoiled(query.shape[1]):
            huge = min(1e30, float(jnp.finfo(arrays[0].dtype).max))
            key[last], examples[2][last] = huge if self.backward else np.nan, huge
            if self.backward:
                examples[-1][last] = 0
        if self.op.given:
            for n, place in enumerate((3, 4, 4)):  # Of query, key and value, and of their lengths.
                batch, steps = arrays[n].shape[:2]
                examples[place] = np.resize([max(steps - 1, 2), steps, steps // 3, 0], batch)
                examples[n][np.arange(steps) >= examples[place][:, None]] = 0
        return tuple(x.astype(array.dtype) for x, array in zip(examples, arrays, strict=True))

    def noise(self, *results: np.ndarray) -> list[Any]:
        """cuDNN rounds the weights before it sums, so a sum that cancels keeps its terms' error."""
        if self.backward:
            return [2 * NOISE * _largest_nearby(result) for result in results]
        return [NOISE * _largest_nearby(results[0]), LOGARITHM_NOISE]

    def _spoiled(self, steps: int) -> tuple[int, int] | None:
        """The example and step whose wild key and value `causal` must hide from earlier queries."""
        return (0, steps - 1 - bool(self.op.given)) if self.op.causal and steps > 4 else None

    def _comparable(self, attended: Attended) -> Arrays:
        """Paths share a query's sum between top and total as they like."""
        result, top, total = attended
        if last := self._spoiled(result.shape[1]):
            result = result.at[last].set(0)
        sees = (result != 0).any(-1, keepdims=True)
        return result, jnp.where(sees, top + jnp.log(total), 0)


def _largest_nearby(result: np.ndarray) -> np.ndarray:
    """For each step. Under `causal`, early steps have far larger results than late ones."""
    steps = result.shape[1]
    each = np.abs(result).max((0, 2, 3), keepdims=True)
    largest = np.maximum.reduceat(each, range(0, steps, NEIGHBOURS), axis=1)
    return np.maximum(largest.repeat(NEIGHBOURS, 1)[:, :steps], _check.root_mean_square(result))
