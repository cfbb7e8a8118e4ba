"""The attention ops: `Attend`, its derivative `Tangent`, and that one's transpose `Gradient`.

Each takes query, key, value and the `given` arrays. The derivatives then take `Attend`'s three
results, which only save them work, and last the arrays in which they are linear.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from purenet.kernels._cards import Card
from purenet.kernels._op import Arrays, Op, Shaped, Tangents
from purenet.kernels._primitive import run
from purenet.kernels.dot_attention import blocks, cudnn, reference
from purenet.kernels.dot_attention.reference import Attended, Inputs
from purenet.kernels.dot_attention.trial import Trial

# With more queries and more keys than the first size, a call goes in blocks of the second.
CPU_LONGEST_WHOLE, CPU_BLOCK = 256, 256
GPU_LONGEST_WHOLE, GPU_BLOCK = 1024, 512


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
    def has_pallas_kernel(self) -> bool:
        return False

    @property
    def named_by(self) -> slice:
        return slice(3 + len(self.given))

    @property
    def variant(self) -> str:
        return f"deterministic={self.deterministic}"

    def cpu(self, *arrays: jax.Array) -> Arrays:
        return self.blocks(None, *arrays)

    def block(self, on_cpu: bool, *arrays: Shaped) -> int | None:
        longest, size = (CPU_LONGEST_WHOLE, CPU_BLOCK) if on_cpu else (GPU_LONGEST_WHOLE, GPU_BLOCK)
        lengths = [array.shape[1] for array in arrays[:2]]
        return size if all(isinstance(n, int) and n > longest for n in lengths) else None

    def cudnn_refusal(self, card: Card, *arrays: Shaped) -> str | None:
        if "dropout" in self.given:
            return "cuDNN would draw another mask for dropout"
        return cudnn.refusal(card, self.inputs(arrays))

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

    def blocks(self, size: int | None, *arrays: jax.Array) -> Arrays:
        return tuple(blocks.attend(self.inputs(arrays), size))

    def cudnn(self, *arrays: jax.Array) -> Arrays:
        return tuple(cudnn.attend(self.inputs(arrays)))

    def trial(self, *arrays: Shaped) -> tuple[Op, Sequence[Shaped]]:
        return Trial(self, GPU_BLOCK, backward=False), arrays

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
        live = [n for n, tangent in enumerate(tangents) if tangent is not None]

        def of_live(*arrays: jax.Array) -> Arrays:
            changed = dict(zip(live, arrays, strict=True))
            inputs, _, linear = self._parts([changed.get(n, x) for n, x in enumerate(primals)])
            return self._formula(inputs, *linear)

        return jax.jvp(of_live, [primals[n] for n in live], [tangents[n] for n in live])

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

    def reference(self, *arrays: jax.Array) -> Arrays:
        inputs, _, tangents = self._parts(arrays)
        return self._formula(inputs, *tangents)

    def blocks(self, size: int | None, *arrays: jax.Array) -> Arrays:
        inputs, attended, tangents = self._parts(arrays)
        return blocks.tangent(inputs, size, attended, *tangents)

    def cudnn_refusal(self, card: Card, *arrays: Shaped) -> str | None:
        return "cuDNN has no forward mode"

    def _formula(self, inputs: Inputs, *linear: jax.Array) -> Arrays:
        return (jax.jvp(*self._plain(inputs), linear)[1],)


class Gradient(Derivative):
    """The result's cotangent -> those of query, key, value and perhaps each example's bias."""

    name = "attention gradient"

    def reference(self, *arrays: jax.Array) -> Arrays:
        inputs, _, cotangent = self._cleared(arrays)
        return self._formula(inputs, cotangent)

    def blocks(self, size: int | None, *arrays: jax.Array) -> Arrays:
        inputs, attended, [cotangent] = self._parts(arrays)
        return blocks.gradient(inputs, size, attended, cotangent, self.of_bias)

    def cudnn(self, *arrays: jax.Array) -> Arrays:
        return cudnn.gradient(*self._cleared(arrays), bool(self.deterministic))

    def cudnn_refusal(self, card: Card, *arrays: Shaped) -> str | None:
        refusal = super().cudnn_refusal(card, *arrays)
        return refusal or cudnn.gradient_refusal(card, self.inputs(arrays), self.deterministic)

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

    def trial(self, *arrays: Shaped) -> tuple[Op, Sequence[Shaped]]:
        return Trial(self, GPU_BLOCK, backward=True), (*arrays[self.named_by], arrays[-1])


def _for_each_example(bias: jax.Array, query: jax.Array) -> jax.Array:
    """Unlike `broadcast_to`, this splits the batch between devices as the query's is split."""
    return bias * jnp.ones_like(query[:, :1, :1, :1], bias.dtype)
