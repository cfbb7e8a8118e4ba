"""The attention ops: `Attend`, its derivative `Tangent`, and that one's transpose `Gradient`.

Each takes query, key, value and the `given` arrays. The derivatives then take `Attend`'s three
results, which only save them work, and last the arrays in which they are linear.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from purenet.kernels._op import Arrays, Form, Op, Shaped, Tangents, Target, generated, plain_jvp
from purenet.kernels._primitive import Linear, run
from purenet.kernels.dot_attention import blocks, cudnn, reference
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

    def inputs(self, arrays: Sequence[Any]) -> Inputs:
        given = dict(zip(self.given, arrays[self.named_by][3:], strict=True))
        return Inputs(self.causal, self.scale, *arrays[:3], **given)

    def parts(self, arrays: Arrays) -> tuple[Any, ...]:
        """The operands as each path's function takes them: the `Inputs` first."""
        return (self.inputs(arrays),)

    def blocks(self, *arrays: jax.Array, size: int | None) -> Arrays:
        """The form in plain JAX that takes `size` steps at a time, or else all."""
        raise NotImplementedError

    def native(self, *arrays: jax.Array) -> Arrays:
        from purenet.kernels.dot_attention import native

        kernel: Any = native.attend if isinstance(self, Attend) else native.gradient
        return tuple(kernel(*self.parts(arrays)))

    def forms(self, target: Target, *arrays: Shaped) -> list[Form]:
        on_cpu = target.name == "cpu"
        longest, size = (CPU_LONGEST_WHOLE, CPU_BLOCK) if on_cpu else (GPU_LONGEST_WHOLE, GPU_BLOCK)
        is_long = all(isinstance(x.shape[1], int) and x.shape[1] > longest for x in arrays[:2])
        reason = f"blocks of up to {size} keep its memory linear in the length"
        in_blocks = Form("blocks", partial(self.blocks, size=size), reason, size, rival=not is_long)
        if not on_cpu:
            if isinstance(self, Tangent):
                refusal = cudnn.target_refusal(target) or "cuDNN has no forward mode"
                return [Form("cudnn", self.reference, refusal=refusal), in_blocks]
            trial = cudnn.Trial(self, GPU_BLOCK, backward=isinstance(self, Gradient))
            return [trial.form(target, arrays), in_blocks]
        kernels = generated(target, arrays, self.native) if self._has_kernel(arrays) else []
        whole = Form("cpu", partial(self.blocks, size=None), "the tuned path for a CPU")
        return [*(form for form in kernels if not form.refusal), in_blocks, whole]

    def split_operands(self, *arrays: Shaped) -> tuple[bool, ...]:
        return tuple(array.shape[0] == arrays[0].shape[0] for array in arrays)

    def _has_kernel(self, arrays: Sequence[Shaped]) -> bool:
        """A query is a lane of the generated kernel's vectors, so it needs a few of them."""
        sizes = *arrays[0].shape[:3], arrays[1].shape[1]
        if self.of_bias or isinstance(self, Tangent) or not all(isinstance(n, int) for n in sizes):
            return False
        return sizes[1] >= 16 and math.prod(sizes) >= LEAST_LOGITS


class Attend(Attention):
    """-> the result and its statistics."""

    name = "attention"

    def reference(self, *arrays: jax.Array) -> Arrays:
        return tuple(reference.attend(self.inputs(arrays)))

    def blocks(self, *arrays: jax.Array, size: int | None) -> Arrays:
        return tuple(blocks.attend(self.inputs(arrays), size))

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
        attended, bias = run(self, *primals), self.inputs(tangents).bias
        pairs = zip(primals[:3], tangents[:3], strict=True)
        linear = [jnp.zeros_like(x) if tangent is None else tangent for x, tangent in pairs]
        if bias is not None:  # So that every result of `Gradient` has the batch, and can be split.
            linear.append(_for_each_example(bias, primals[0]))
        op = Tangent(self.causal, self.scale, self.given, self.deterministic, bias is not None)
        return attended, (*run(op, *primals, *attended, *linear), None, None)


class Derivative(Attention, Linear):
    """Its reference is JAX's derivative of `Attend`'s, and so are its own derivatives.

    In those a weight or a cotangent of 0 would not cancel a NaN. So the inputs are `_cleared`,
    and only what depends on a `spoiled` query, one whose weights are NaN, is made NaN again.
    """

    @property
    def linear(self) -> slice:
        return slice(self.named_by.stop + 3, None)

    def parts(self, arrays: Arrays) -> tuple[Any, ...]:
        attended = Attended(*arrays[self.named_by.stop : self.linear.start])
        return self.inputs(arrays), attended, *arrays[self.linear]

    def _differentiated(self, inputs: Inputs) -> list[jax.Array]:
        bias = [_for_each_example(inputs.bias, inputs.query)] if self.of_bias else []
        return [inputs.query, inputs.key, inputs.value, *bias]


class Tangent(Derivative):
    """The tangents of query, key, value and perhaps each example's bias -> that of the result."""

    name = "attention tangent"

    def reference(
        self, *arrays: jax.Array, attend: Callable[[Inputs], Attended] = reference.attend
    ) -> Arrays:
        inputs, (result, top, total), query, key, value, *bias = self.parts(arrays)
        # A finite value may have a tangent that is not, as the square root of 0 has.
        tangents = [query, *reference.quarantined(key, value), *bias]
        spoiled = ~jnp.isfinite(top + total)
        _, tangent = jax.jvp(
            lambda *arrays: attend(_cleared(_with(inputs, *arrays), spoiled)).result,
            self._differentiated(inputs),
            tangents,
        )
        return (jnp.where(spoiled, result, tangent),)  # There the result and its tangent are NaN.

    def blocks(self, *arrays: jax.Array, size: int | None) -> Arrays:
        return self.reference(*arrays, attend=partial(blocks.attend, block=size))


class Gradient(Derivative, transposes=Tangent):
    """The result's cotangent -> those of query, key, value and perhaps each example's bias."""

    name = "attention gradient"

    def reference(self, *arrays: jax.Array, skips_idle: bool = True) -> Arrays:
        """It skips a query whose cotangent is zero, for its logits may overflow only here."""
        inputs, (_, top, total), cotangent = self.parts(arrays)
        spoiled, counts = ~jnp.isfinite(top + total), (cotangent != 0).any(-1, keepdims=True)
        cleared = _cleared(inputs, spoiled | ~counts if skips_idle else spoiled)
        _, pull_back = jax.vjp(
            lambda *arrays: reference.attend(_with(cleared, *arrays)).result,
            *self._differentiated(cleared),
        )
        factor = jnp.where(spoiled & counts, jnp.nan, 1).astype(cotangent.dtype)
        return pull_back(cotangent * factor)

    def blocks(self, *arrays: jax.Array, size: int | None) -> Arrays:
        inputs, attended, cotangent = self.parts(arrays)
        return blocks.gradient(inputs, size, attended, cotangent, self.of_bias)

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
        """A cotangent of zero may have a tangent, as it does at a minimum of the loss."""
        return plain_jvp(partial(self.reference, skips_idle=False), primals, tangents)


def _with(inputs: Inputs, query: Any, key: Any, value: Any, bias: Any = None) -> Inputs:
    bias = inputs.bias if bias is None else bias
    return inputs._replace(query=query, key=key, value=value, bias=bias)


def _cleared(inputs: Inputs, queries: jax.Array) -> Inputs:
    """With zeros for these queries, and for whatever else would make a logit NaN."""
    query, key = map(reference.finite, (jnp.where(queries, 0, inputs.query), inputs.key))
    bias = None if inputs.bias is None else jnp.where(inputs.bias < jnp.inf, inputs.bias, 0)
    return _with(inputs, query, key, inputs.value, bias)


def _for_each_example(bias: jax.Array, query: jax.Array) -> jax.Array:
    """Repeats the bias over the batch. Unlike `broadcast_to`, it keeps the query's sharding."""
    return bias * jnp.ones_like(query[:, :1, :1, :1], bias.dtype)
