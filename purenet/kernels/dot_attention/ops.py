"""The attention ops: `Attend`, its derivative `Tangent`, and that one's transpose `Gradient`.

Each takes query, key, value and the `given` arrays. The derivatives then take `Attend`'s three
results, which only save them work, and last the arrays in which they are linear.
"""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from purenet.kernels._op import Arrays, Form, Op, Shaped, Tangents, Target, generated, plain_jvp
from purenet.kernels._primitive import run
from purenet.kernels.dot_attention import blocks, cudnn, reference
from purenet.kernels.dot_attention.cudnn import Trial
from purenet.kernels.dot_attention.reference import Attended, Inputs

# With more queries and more keys than the first size, a call goes in blocks of the second.
CPU_LONGEST_WHOLE, CPU_BLOCK = 256, 256
GPU_LONGEST_WHOLE, GPU_BLOCK = 1024, 512
LEAST_LOGITS = 2**16  # For a generated kernel.


@dataclasses.dataclass(frozen=True)
class Attention(Op):
    """`given` names the optional `Inputs`. `of_bias` says that the bias is differentiated."""

    name: ClassVar[str]

    causal: bool
    scale: float
    given: tuple[str, ...]
    deterministic: bool | None
    of_bias: bool = False

    def __str__(self) -> str:
        details = [*["causal"] * self.causal, *self.given, f"scale {self.scale:.6g}"]
        return f"{self.name} ({', '.join(details)})"

    @property
    def named_by(self) -> slice:
        return slice(3 + len(self.given))

    @property
    def variant(self) -> str:
        return f"deterministic={self.deterministic}"

    def blocks(self, *arrays: jax.Array, size: int | None) -> Arrays:
        """The form in plain JAX that takes `size` steps at a time, or else all."""
        raise NotImplementedError

    def cudnn_form(self, target: Target, *arrays: Shaped) -> Form:
        raise NotImplementedError

    def native(self, *arrays: jax.Array) -> Arrays:
        raise NotImplementedError

    def generated_forms(self, target: Target, *arrays: Shaped) -> list[Form]:
        """A query is a lane of the kernel's vectors, so it needs a few of them."""
        sizes = *arrays[0].shape[:3], arrays[1].shape[1]
        is_known = all(isinstance(size, int) for size in sizes)
        if self.of_bias or not is_known or sizes[1] < 16 or math.prod(sizes) < LEAST_LOGITS:
            return []
        return [form for form in generated(target, arrays, self.native) if not form.refusal]

    def forms(self, target: Target, *arrays: Shaped) -> list[Form]:
        on_cpu = target.name == "cpu"
        longest, size = (CPU_LONGEST_WHOLE, CPU_BLOCK) if on_cpu else (GPU_LONGEST_WHOLE, GPU_BLOCK)
        is_long = all(isinstance(x.shape[1], int) and x.shape[1] > longest for x in arrays[:2])
        reason = f"blocks of up to {size} keep its memory linear in the length"
        in_blocks = Form("blocks", partial(self.blocks, size=size), reason, size, rival=not is_long)
        if on_cpu:
            whole = Form("cpu", partial(self.blocks, size=None), "the tuned path for a CPU")
            return [*self.generated_forms(target, *arrays), in_blocks, whole]
        return [self.cudnn_form(target, *arrays), in_blocks]

    def split_operands(self, *arrays: Shaped) -> tuple[bool, ...]:
        return tuple(array.shape[0] == arrays[0].shape[0] for array in arrays)

    def inputs(self, arrays: Sequence[Any]) -> Inputs:
        given = dict(zip(self.given, arrays[self.named_by][3:], strict=True))
        return Inputs(self.causal, self.scale, *arrays[:3], **given)

    def _as(self, kind: type["Attention"], of_bias: bool) -> "Attention":
        return kind(self.causal, self.scale, self.given, self.deterministic, of_bias)


class Attend(Attention):
    """-> the result and its statistics."""

    name = "attention"

    def reference(self, *arrays: jax.Array) -> Arrays:
        return tuple(reference.attend(self.inputs(arrays)))

    def blocks(self, *arrays: jax.Array, size: int | None) -> Arrays:
        return tuple(blocks.attend(self.inputs(arrays), size))

    def native(self, *arrays: jax.Array) -> Arrays:
        from purenet.kernels.dot_attention import native

        return tuple(native.attend(self.inputs(arrays)))

    def cudnn(self, *arrays: jax.Array) -> Arrays:
        return tuple(cudnn.attend(self.inputs(arrays)))

    def cudnn_form(self, target: Target, *arrays: Shaped) -> Form:
        refusal = cudnn.target_refusal(target) or cudnn.refusal(target, self.inputs(arrays))
        return Trial(self, GPU_BLOCK, backward=False).form(arrays, refusal)

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
        attended, bias = run(self, *primals), self.inputs(tangents).bias
        pairs = zip(primals[:3], tangents[:3], strict=True)
        linear = [jnp.zeros_like(x) if tangent is None else tangent for x, tangent in pairs]
        if bias is not None:  # So that every result of `Gradient` has the batch, and can be split.
            linear.append(_for_each_example(bias, primals[0]))
        [tangent] = run(self._as(Tangent, bias is not None), *primals, *attended, *linear)
        return attended, (tangent, None, None)


class Derivative(Attention):
    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
        """In plain JAX. `_formula` computes `Attend`'s results anew, and so their tangents too."""

        def formula(*arrays: jax.Array) -> Arrays:
            inputs, _, linear = self._parts(arrays)
            return self._formula(inputs, *linear)

        return plain_jvp(formula, primals, tangents)

    def transpose(self, cotangents: Arrays, operands: Tangents) -> Tangents:
        known: Any = operands[: self.named_by.stop + 3]
        other = self._as(Gradient if isinstance(self, Tangent) else Tangent, self.of_bias)
        pairs = zip(operands[len(known) :], run(other, *known, *cotangents), strict=True)
        return [*[None] * len(known), *(result if x is None else None for x, result in pairs)]

    def _formula(self, inputs: Inputs, *linear: jax.Array) -> Arrays:
        """JAX's own derivative of the reference."""
        raise NotImplementedError

    def _parts(self, arrays: Sequence[jax.Array]) -> tuple[Inputs, Attended, Arrays]:
        rest = tuple(arrays[self.named_by.stop :])
        return self.inputs(arrays), Attended(*rest[:3]), rest[3:]

    def _plain(self, inputs: Inputs) -> tuple[Any, Arrays]:
        """The result as a function of the arrays that are differentiated, and those arrays."""

        def result(*arrays: jax.Array) -> jax.Array:
            names = "query", "key", "value", "bias"
            changed: dict[str, Any] = dict(zip(names, arrays, strict=False))
            return reference.attend(inputs._replace(**changed)).result

        arrays = inputs.query, inputs.key, inputs.value
        if self.of_bias:
            return result, (*arrays, _for_each_example(inputs.bias, inputs.query))
        return result, arrays


class Tangent(Derivative):
    """The tangents of query, key, value and perhaps each example's bias -> that of the result."""

    name = "attention tangent"

    def generated_forms(self, target: Target, *arrays: Shaped) -> list[Form]:
        return []

    def reference(self, *arrays: jax.Array) -> Arrays:
        inputs, _, tangents = self._parts(arrays)
        return self._formula(inputs, *tangents)

    def blocks(self, *arrays: jax.Array, size: int | None) -> Arrays:
        inputs, attended, tangents = self._parts(arrays)
        return blocks.tangent(inputs, size, attended, *tangents)

    def cudnn_form(self, target: Target, *arrays: Shaped) -> Form:
        refusal = cudnn.target_refusal(target) or "cuDNN has no forward mode"
        return Form("cudnn", self.reference, refusal=refusal)

    def _formula(self, inputs: Inputs, *linear: jax.Array) -> Arrays:
        return (jax.jvp(*self._plain(inputs), linear)[1],)


class Gradient(Derivative):
    """The result's cotangent -> those of query, key, value and perhaps each example's bias."""

    name = "attention gradient"

    def reference(self, *arrays: jax.Array) -> Arrays:
        inputs, _, cotangent = self._cleared(arrays)
        return self._formula(inputs, cotangent)

    def blocks(self, *arrays: jax.Array, size: int | None) -> Arrays:
        inputs, attended, [cotangent] = self._parts(arrays)
        return blocks.gradient(inputs, size, attended, cotangent, self.of_bias)

    def native(self, *arrays: jax.Array) -> Arrays:
        from purenet.kernels.dot_attention import native

        inputs, attended, [cotangent] = self._parts(arrays)
        return native.gradient(inputs, attended, cotangent)

    def cudnn(self, *arrays: jax.Array) -> Arrays:
        return cudnn.gradient(*self._cleared(arrays), bool(self.deterministic))

    def cudnn_form(self, target: Target, *arrays: Shaped) -> Form:
        inputs = self.inputs(arrays)
        refusal = cudnn.target_refusal(target) or cudnn.refusal(target, inputs)
        refusal = refusal or cudnn.gradient_refusal(target, inputs, self.deterministic)
        trial = Trial(self, GPU_BLOCK, backward=True)
        return trial.form((*arrays[self.named_by], arrays[-1]), refusal)

    def _formula(self, inputs: Inputs, *linear: jax.Array) -> Arrays:
        function, primals = self._plain(inputs)
        return jax.vjp(function, *primals)[1](*linear)

    def _cleared(self, arrays: Arrays) -> tuple[Inputs, Attended, jax.Array]:
        """The operands, less each NaN and infinity that would only be multiplied by zeros.

        A query whose cotangent is zero gets weights of 0, since its logits may have overflowed. Any
        other whose result is NaN passes that on. `blocks` does the same in its tiles.
        """
        inputs, (result, top, total), [cotangent] = self._parts(arrays)
        counts = (cotangent != 0).any(-1, keepdims=True)
        query, key = (
            reference.finite(jnp.where(counts, inputs.query, 0)),
            reference.finite(inputs.key),
        )
        attended = Attended(
            jnp.where(counts, result, 0),
            jnp.where(counts, top, jnp.finfo(top.dtype).max),
            jnp.where(counts, total, 1),
        )
        cotangent = jnp.where(jnp.isnan(attended.top + attended.total), jnp.nan, cotangent)
        return inputs._replace(query=query, key=key), attended, cotangent


def _for_each_example(bias: jax.Array, query: jax.Array) -> jax.Array:
    """Unlike `broadcast_to`, this splits the batch between devices as the query's is split."""
    return bias * jnp.ones_like(query[:, :1, :1, :1], bias.dtype)
