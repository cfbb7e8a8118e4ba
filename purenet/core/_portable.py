"""Programs whose float32 bits are the same on any x86-64 processor, with any number of threads.

Our generated kernels fix the order of their own sums. XLA computes the rest in three ways:

- YNNPACK gets the matrix products and the large sums. One option makes it keep one order, and
  stops XLA from using a processor's own approximation of `rsqrt`.
- LLVM gets the small sums, and may reorder them as suits the processor. XLA allows that only where
  a sum's step is a single operation, so we write each step as `a - (-b)`.
- Eigen gets the tiniest matrix products. We write them as products of elements and a sum.

What falls to another library, such as LAPACK, `unportable_ops` finds in the compiled program.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

_OPTIONS = {"xla_cpu_enable_platform_dependent_math": False}
# YNNPACK gets a sum of so many terms in all, and a product with a side of this length.
_LIBRARY_TERMS, _LIBRARY_SIDE = 4096, 8


def portable_jit(
    function: Callable[..., Any],
    options: Mapping[str, Any] = {},
    *,
    has_whole_sums: bool = False,
    **how: Any,
) -> Any:
    """`jax.jit(function, **how)` with the compiler's `options`. No transform may surround it.

    XLA can split only a plain sum between devices. So a program for several devices gets ordered
    sums only if it `has_whole_sums`: none of them runs along an axis that XLA shards.
    """

    @functools.wraps(function)
    def ordered(*arguments: Any, **keywords: Any) -> Any:
        leaves, structure = jax.tree.flatten(function(*arguments, **keywords))
        if leaves:
            leaves[0] = _end.bind(leaves[0], has_whole_sums=has_whole_sums)
        return structure.unflatten(leaves)

    return jax.jit(ordered, compiler_options={**accepted(_OPTIONS), **options}, **how)


def accepted(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the compiler knows. XLA renames and drops its options between versions."""
    return dict(option for option in options.items() if _is_accepted(*option))


@functools.cache
def _is_accepted(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


# Ordering the sums


def _order_sums(context: Any, value: Any, *, has_whole_sums: bool) -> list[Any]:
    """Lowers a program's last equation, and rewrites all that was lowered before it."""
    if has_whole_sums or getattr(context.module_context.axis_context, "num_devices", 1) == 1:
        module = context.module_context.module
        for product in filter(_is_tiny, _float32_ops(module, "dot_general")):
            _replace_by_sum(product)
        for total in filter(_is_llvms, _float32_ops(module, "reduce", "reduce_window")):
            step = total.regions[0].blocks[0].operations[0]
            if step.operation.name == "stablehlo.add":
                with ir.InsertionPoint(step), step.location:
                    a, b = step.operands
                    step.result.replace_all_uses_with(stablehlo.subtract(a, stablehlo.negate(b)))
                step.erase()
    return [value]


_end = Primitive("purenet_end")
_end.def_impl(lambda value, **_: value)
_end.def_abstract_eval(lambda value, **_: value)
mlir.register_lowering(_end, lambda _, value, **__: [value])
mlir.register_lowering(_end, _order_sums, platform="cpu")


def _float32_ops(module: Any, *kinds: str) -> list[Any]:
    names, found = {f"stablehlo.{kind}" for kind in kinds}, []

    def visit(op: Any) -> Any:
        if op.name in names and isinstance(op.results[0].type.element_type, ir.F32Type):
            found.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def _is_llvms(total: Any) -> bool:
    """Whether a sum is small, or is over padded windows, as a running sum is."""
    is_padded = "padding" in total.attributes and np.any(total.attributes["padding"])
    return bool(is_padded) or math.prod(total.operands[0].type.shape) < _LIBRARY_TERMS


def _axes(product: Any) -> Any:
    return stablehlo.DotDimensionNumbers(product.attributes["dot_dimension_numbers"])


def _is_tiny(product: Any) -> bool:
    """Whether a product is Eigen's, or is of two vectors, which XLA turns into a plain sum."""
    axes, (left, right) = _axes(product), (operand.type.shape for operand in product.operands)
    batch = math.prod(left[axis] for axis in axes.lhs_batching_dimensions)
    depth = math.prod(left[axis] for axis in axes.lhs_contracting_dimensions)
    if not batch or depth < 2:
        return False
    rows, columns = (math.prod(shape) // (batch * depth) for shape in (left, right))
    return rows == columns == 1 or max(rows, depth, columns) < _LIBRARY_SIDE


def _replace_by_sum(product: Any) -> None:
    """Makes the contracted axes batch axes, which leaves products of elements, and sums them."""
    axes, result = _axes(product), product.results[0].type
    kept = stablehlo.DotDimensionNumbers.get(
        [*axes.lhs_contracting_dimensions, *axes.lhs_batching_dimensions],
        [*axes.rhs_contracting_dimensions, *axes.rhs_batching_dimensions],
        [],
        [],
    )
    depth = [product.operands[0].type.shape[axis] for axis in axes.lhs_contracting_dimensions]
    with ir.InsertionPoint(product), product.location:
        each = ir.RankedTensorType.get([*depth, *result.shape], result.element_type)
        terms = stablehlo.dot_general(each, *product.operands, kept)
        zero = mlir.ir_constant(np.float32(0))
        total = stablehlo.ReduceOp([result], [terms], [zero], list(range(len(depth))))
        step = total.regions[0].blocks.append(zero.type, zero.type)
        with ir.InsertionPoint(step):
            stablehlo.return_([stablehlo.add(*step.arguments)])
        # JAX still holds the product's result, so the product stays, as that of the sum with 1.
        product.operands[0], product.operands[1] = total.results[0], mlir.ir_constant(np.float32(1))
    product.attributes["dot_dimension_numbers"] = stablehlo.DotDimensionNumbers.get([], [], [], [])


# Reading a compiled program

_KINDS = r" (convolution|custom-call|fft|dot|reduce|reduce-window)\("
_PLAIN_SUM = re.compile(r"^(%\S+) .*\n.*\n.*\n +ROOT \S+ = f32\[\] add\(", re.M)
_DTYPES = {"bf16[": "bfloat16", "f16[": "float16", "f64[": "float64"}


def unportable_ops(text: str) -> list[str]:
    """What in a CPU's compiled program may give other bits with other cores or processors."""
    found = {name for mark, name in _DTYPES.items() if re.search(rf"\b{re.escape(mark)}", text)}
    of_ynnpack = set(re.findall(r"calls=(%[\w.-]+).*__ynn_fusion", text))
    plain_sums = set(_PLAIN_SUM.findall(text))

    def field(pattern: str, line: str) -> str:
        return match[1] if (match := re.search(pattern, line)) else ""

    def is_portable(kind: str, line: str) -> bool:
        if kind == "dot":  # XLA's own loops multiply a matrix by a vector.
            batch = re.findall(r"\d+", field(r"lhs_batch_dims=\{(.*?)\}", line))
            sides = re.findall(r"\d+", field(r"= \w+\[(.*?)\]", line))[len(batch) :]
            return " = f32[" not in line or sum(int(side) > 1 for side in sides) < 2
        if kind.startswith("reduce"):
            return field(r"to_apply=(%[\w.-]+)", line) not in plain_sums
        return field(r'custom_call_target="(.*?)"', line).startswith(("purenet_", "TopK"))

    for computation in text.split("\n\n"):
        if computation.strip().partition(" ")[0] not in of_ynnpack:
            for line in computation.splitlines():
                if (kind := field(_KINDS, line)) and not is_portable(kind, line):
                    found.add(field(r'op_name="(?:[^"]*/)?([^"/]*)"', line) or kind)
    return sorted(found)
