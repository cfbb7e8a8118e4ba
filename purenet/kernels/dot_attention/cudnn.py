"""cuDNN's fused attention, through XLA's custom calls for it, and the trial that checks it.

JAX's own wrapper keeps its backward pass inside a `custom_vjp` and rounds the statistics that it
hands out, so the two passes could not be separate ops. This path has not run on a card: tests
compare its calls with the wrapper's, and run the code around them on a stand-in. To compile it with
no card present, use jax 0.11.2; 0.12.1 needs the driver.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.kernels import _check
from purenet.kernels._op import Arrays, Form, Shaped, Target
from purenet.kernels.dot_attention import blocks
from purenet.kernels.dot_attention.reference import Attended, Inputs, finite

# The deterministic gradient holds the whole matrix in its workspace, on Hopper before cuDNN 9.25.
LONGEST_DETERMINISTIC = 2048
DETERMINISTIC_ARCHITECTURES = ("sm_90", "sm_100", "sm_103")
# On Hopper before cuDNN 9.26, the gradient leaves the empty half of its last tile of keys unmasked,
# and a row of logits below -88 then gives NaN. With lengths it masks them (cudnn-frontend PR 628).
KEY_TILE = 128

# XLA reads the operands' layouts from a description of each product: the batch axes and the summed
# axis of its left and right factor, which is a sequence or the matrix.
_SEQUENCE, _MATRIX = (0, 2), (0, 1)
_OVER_SIZE = (_SEQUENCE, 3), (_SEQUENCE, 3)
_OVER_QUERIES = (_MATRIX, 2), (_SEQUENCE, 1)
_OVER_KEYS = (_MATRIX, 3), (_SEQUENCE, 1)
_FORWARD = {"bmm1": _OVER_SIZE, "bmm2": _OVER_KEYS}
_BACKWARD = {
    "bmm1_grad_gemm1": _OVER_QUERIES,
    "bmm1_grad_gemm2": _OVER_KEYS,
    "bmm2_grad_gemm1": _OVER_QUERIES,
    "bmm2_grad_gemm2": _OVER_SIZE,
}


# The trial's examples, and the error that it allows.
LOW_LOGIT = -100  # Below -88.7, `exp(0 - top)` overflows for a padded key that is left unmasked.
NEIGHBOURS = 16  # Steps whose results are taken to have errors of one size.
NOISE = 2**-6  # Of the largest of those results. A gradient rounds twice as often.
LOGARITHM_NOISE = 2**-7


def target_refusal(target: Target) -> str | None:
    if target.exported:
        return "an exported program cannot call cuDNN"
    if target.card is None or (target.device is not None and target.device.platform == "cpu"):
        return "cuDNN needs an NVIDIA card from sm_80 to sm_121"
    return None


def _refusal(target: Target, inputs: Inputs) -> str | None:
    query, key = inputs.query, inputs.key
    if inputs.dropout is not None:
        return "cuDNN would draw another mask for dropout"
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"cuDNN takes bfloat16 and float16, not {jnp.dtype(query.dtype).name}"
    if inputs.mask is not None or inputs.bias is not None:
        return "cuDNN is given causal and lengths, but no mask or bias"
    largest = 256 if target.name == "sm_90" else 128
    if query.shape[3] % 8 or query.shape[3] > largest:
        return f"cuDNN takes heads whose size is a multiple of 8, up to {largest}"
    sizes = [math.prod(x.shape) for x in (query, key)]
    if not all(isinstance(size, int) and size < 2**31 for size in sizes):
        return "cuDNN takes arrays of a known size, under 2**31 elements"
    if 1 in (query.shape[1], key.shape[1]):
        return "one query or one key leaves cuDNN nothing to save"
    return None


def _gradient_refusal(target: Target, inputs: Inputs, deterministic: bool | None) -> str | None:
    """What the gradient needs beyond the forward pass."""
    if deterministic is None:
        return "cuDNN's gradient needs kernels.determinism to say how the program is compiled"
    if deterministic and target.name not in DETERMINISTIC_ARCHITECTURES:
        return "cuDNN's gradient may not be deterministic on this card"
    if deterministic and min(inputs.query.shape[1], inputs.key.shape[1]) > LONGEST_DETERMINISTIC:
        return "cuDNN's deterministic gradient may hold the whole matrix"
    return None


def attend(inputs: Inputs) -> Attended:
    batch, queries, heads, _ = inputs.query.shape
    statistics = jax.ShapeDtypeStruct((batch, heads, queries), "float32")
    config = _config(inputs, _FORWARD)
    result, top = _call("fmhaSoftmax", config, inputs, [], [inputs.query, statistics])
    top = _zeroed(top.mT[..., None], inputs.lengths, inputs.key_lengths)
    return Attended(_zeroed(result, inputs.lengths, inputs.key_lengths), top, jnp.ones_like(top))


def gradient(
    inputs: Inputs, attended: Attended, cotangent: jax.Array, deterministic: bool
) -> Arrays:
    """cuDNN gets no NaN or infinity that it would only multiply by zeros.

    A query whose cotangent is zero gets weights of 0, since its logits may have overflowed. Any
    other whose result is NaN passes that on.
    """
    counts = (cotangent != 0).any(-1, keepdims=True)
    query, key = finite(jnp.where(counts, inputs.query, 0)), finite(inputs.key)
    idle = 0.0, float(jnp.finfo(attended.top.dtype).max), 1.0
    result, top, total = (jnp.where(counts, *pair) for pair in zip(attended, idle, strict=True))
    cotangent = jnp.where(jnp.isnan(top + total), jnp.nan, cotangent)
    inputs = inputs._replace(query=query, key=key)

    (batch, queries, *_), keys = query.shape, key.shape[1]
    if keys % KEY_TILE == KEY_TILE // 2 and not inputs.causal and inputs.lengths is None:
        full = [jnp.full(batch, steps, "int32") for steps in (queries, keys)]
        inputs = inputs._replace(lengths=full[0], key_lengths=full[1])
    # XLA writes its determinism option into only the first of several equal calls, and then finds
    # no compiled graph for the others. So each call must hold the option's value from the start.
    config = _config(inputs, _BACKWARD) | {"force_deterministic": deterministic}
    lengths = inputs.lengths, inputs.key_lengths
    statistics = _zeroed(top + jnp.log(total), *lengths)[..., 0].mT
    saved = [statistics, _zeroed(cotangent, *lengths), result]
    like = [inputs.query, inputs.key, inputs.value]
    query, *others = _call("fmhaSoftmaxBackward", config, inputs, saved, like)
    return _zeroed(query, *lengths), *(_zeroed(x, *lengths[::-1]) for x in others)


def _zeroed(x: jax.Array, lengths: Any, other_lengths: Any) -> jax.Array:
    """Zeros past the lengths, where cuDNN may write nothing, and where the other side is empty."""
    if lengths is None:
        return x
    real = jnp.arange(x.shape[1])[None] < jnp.where(other_lengths > 0, lengths, 0)[:, None]
    return jnp.where(jnp.expand_dims(real, range(2, x.ndim)), x, 0)


def _call(
    name: str, config: dict[str, Any], inputs: Inputs, saved: Sequence[Any], like: Sequence[Any]
) -> Arrays:
    """XLA wants a sequence among the results shaped with its heads first, whatever its layout."""
    shapes = [
        (a.shape[0], a.shape[2], a.shape[1], a.shape[3]) if a.ndim == 4 else a.shape for a in like
    ]
    types = [jax.ShapeDtypeStruct(shape, a.dtype) for shape, a in zip(shapes, like, strict=True)]
    types.append(jax.ShapeDtypeStruct((0,), "uint8"))  # The workspace, which XLA sizes.
    lengths = [jnp.maximum(n, 1) for n in (inputs.lengths, inputs.key_lengths) if n is not None]
    *results, _ = jax.ffi.ffi_call(
        f"__cudnn${name}",
        types,
        output_layouts=[(0, 2, 1, 3) if t.ndim == 4 else None for t in types],
        custom_call_api_version=2,
        legacy_backend_config=json.dumps({"cudnn_fmha_backend_config": config}),
    )(inputs.query, inputs.key, inputs.value, *saved, *lengths)
    return tuple(x.swapaxes(1, 2) if x.ndim == 4 else x for x in results)


def _config(inputs: Inputs, products: dict[str, Any]) -> dict[str, Any]:
    batch, queries, heads, _ = inputs.query.shape
    masks = {"PADDING": inputs.lengths is not None, "CAUSAL": inputs.causal}
    config = {
        "fmha_scale": inputs.scale,
        "mask_type": "_".join(name for name, applies in masks.items() if applies) or "NO_MASK",
        "is_flash_attention": True,
        "max_seg_per_batch": 1,
        "intermediate_tensor_shape": {
            "element_type": "BF16" if inputs.query.dtype == jnp.bfloat16 else "F16",
            "dimensions": [batch, heads, queries, inputs.key.shape[1]],
            "layout": {"minor_to_major": [3, 2, 1, 0]},
            "is_dynamic_dimension": [False] * 4,
        },
    }
    for product, factors in products.items():
        config[f"{product}_dot_dimension_numbers"] = {
            f"{side}_{kind}_dimensions": axes
            for side, (batch_axes, summed) in zip(("lhs", "rhs"), factors, strict=True)
            for kind, axes in (("batch", batch_axes), ("contracting", [summed]))
        }
    return config


@dataclasses.dataclass(frozen=True)
class Trial(_check.Trial):
    """The forward pass of `op`, and with a cotangent the backward one.

    Its reference goes in blocks of `size`, and on the card, since the matrix might fit nowhere.
    """

    on_host = False

    op: Any  # An `ops.Attend` or `ops.Gradient`.
    size: int
    backward: bool

    def form(self, target: Target, arrays: Sequence[Shaped]) -> Form:
        """The op's form on cuDNN, which this trial checks."""
        inputs, operands = self.op.inputs(arrays), arrays[self.op.named_by]
        refusal = target_refusal(target) or _refusal(target, inputs)
        if self.backward:
            refusal = refusal or _gradient_refusal(target, inputs, self.op.deterministic)
            operands = *operands, arrays[-1]
        trial = self, operands, self.cudnn
        return Form("cudnn", self._call, "its fused kernel fits", refusal=refusal, trial=trial)

    def _call(self, *arrays: jax.Array) -> Arrays:
        if not self.backward:
            return tuple(attend(self.op.inputs(arrays)))
        inputs, attended, cotangent = self.op.parts(arrays)
        return gradient(inputs, attended, cotangent, bool(self.op.deterministic))

    @property
    def compiler_options(self) -> dict[str, Any]:
        return {"xla_gpu_deterministic_ops": True} if self.op.deterministic else {}

    def reference(self, *arrays: jax.Array) -> Arrays:
        attended = blocks.attend(self.op.inputs(arrays), self.size)
        if self.backward:
            return self.op.blocks(*arrays[:-1], *attended, arrays[-1], size=self.size)
        return self._comparable(attended)

    def cudnn(self, *arrays: jax.Array) -> Arrays:
        attended = attend(self.op.inputs(arrays))
        if self.backward:
            return self._call(*arrays[:-1], *attended, arrays[-1])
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
        """The result and each query's log-sum-exp, which paths split differently into two."""
        result, top, total = attended
        if last := self._spoiled(result.shape[1]):
            result = result.at[last].set(0)
        sees = (result != 0).any(-1, keepdims=True)
        return result, jnp.where(sees, top + jnp.log(total), 0)


def _largest_nearby(result: np.ndarray) -> np.ndarray:
    """The largest magnitude near each step. Under `causal`, early steps' are far larger."""
    steps = result.shape[1]
    each = np.abs(result).max((0, 2, 3), keepdims=True)
    largest = np.maximum.reduceat(each, range(0, steps, NEIGHBOURS), axis=1)
    return np.maximum(largest.repeat(NEIGHBOURS, 1)[:, :steps], _check.root_mean_square(result))
