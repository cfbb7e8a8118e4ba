"""Programs whose float32 bits are the same on any x86-64 processor, with any number of threads.

Our generated kernels fix the order of their own sums. XLA computes the rest in three ways:

- YNNPACK gets the matrix products and the large sums. One option makes it keep one order, and
  stops XLA from using a processor's own approximation of `rsqrt`. We sum one axis at a time.
- LLVM gets the small sums, and may reorder them as suits the processor. XLA allows that only where
  a sum's step is a single operation, so we write each step as `a - (-b)`.
- Eigen gets the tiniest matrix products. We write them as products of elements and a sum.

What falls to another library, such as LAPACK, `unportable_ops` finds in the compiled program.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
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
        return jax.tree.unflatten(structure, leaves)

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

    def visit(op: Any) -> Any:
        if op.name in _REWRITES and isinstance(op.results[0].type.element_type, ir.F32Type):
            found.append(op)
        return ir.WalkResult.ADVANCE

    found: list[Any] = []
    if has_whole_sums or getattr(context.module_context.axis_context, "num_devices", 1) == 1:
        context.module_context.module.operation.walk(visit)
    for op in found:
        with ir.InsertionPoint(op), op.location:
            _REWRITES[op.name](op)
    return [value]


_end = Primitive("purenet_end")
_end.def_impl(lambda value, **_: value)
_end.def_abstract_eval(lambda value, **_: value)
mlir.register_lowering(_end, lambda _, value, **__: [value])
mlir.register_lowering(_end, _order_sums, platform="cpu")


def _order_sum(total: Any) -> None:
    """LLVM gets a sum that is small or has padded windows, as a running sum has."""
    x, body = total.operands[0], total.regions[0].blocks[0]
    step, *after = body.operations
    if step.operation.name != "stablehlo.add" or set(step.operands) != set(body.arguments):
        return
    if len(after) > 1 or after[0].operands[0] != step.result:
        return  # It is another reduction, whose step only begins with an addition.
    is_padded = "padding" in total.attributes and np.any(total.attributes["padding"])
    if is_padded or math.prod(x.type.shape) < _LIBRARY_TERMS:
        with ir.InsertionPoint(step):
            a, b = step.operands
            step.result.replace_all_uses_with(stablehlo.subtract(a, stablehlo.negate(b)))
        step.erase()
    elif "dimensions" in total.attributes and len(axes := list(total.attributes["dimensions"])) > 1:
        # YNNPACK's order over several axes depends on the threads. XLA would merge two bare sums.
        longest = max(axes, key=x.type.shape.__getitem__)
        total.operands[0] = stablehlo.OptimizationBarrierOp([_sum(x, [longest])]).results[0]
        rest = [axis - (axis > longest) for axis in axes if axis != longest]
        total.attributes["dimensions"] = ir.DenseI64ArrayAttr.get(rest)
        _order_sum(total)
    elif _follows_a_transpose(x):
        # XLA would leave the end of this sum to LLVM, for its layout. `0 - (-x)` has the usual one.
        zeros = stablehlo.broadcast_in_dim(x.type, mlir.ir_constant(np.float32(0)), [])
        total.operands[0] = stablehlo.subtract(zeros, stablehlo.negate(x))


def _sum(x: Any, axes: Sequence[int]) -> Any:
    """Adds an ordered sum to the program."""
    shape = [size for axis, size in enumerate(x.type.shape) if axis not in axes]
    result, zero = ir.RankedTensorType.get(shape, ir.F32Type.get()), mlir.ir_constant(np.float32(0))
    total = stablehlo.ReduceOp([result], [x], [zero], list(axes))
    step = total.regions[0].blocks.append(zero.type, zero.type)
    with ir.InsertionPoint(step):
        stablehlo.return_([stablehlo.add(*step.arguments)])
    with ir.InsertionPoint(total):
        _order_sum(total.operation)
    return total.results[0]


def _follows_a_transpose(array: Any) -> bool:
    """Whether it comes from one by way of arrays of its own size, which hand their layout on."""
    size, waiting, seen = math.prod(array.type.shape), [array], set()
    while waiting:
        x = waiting.pop()
        if x in seen or isinstance(x.owner, ir.Block):
            continue
        seen.add(x)
        op = x.owner.operation
        if op.name == "stablehlo.transpose":
            return True
        if op.name not in ("stablehlo.dot_general", "stablehlo.custom_call", "stablehlo.while"):
            waiting += [y for y in op.operands if math.prod(getattr(y.type, "shape", ())) == size]
    return False


def _order_product(product: Any) -> None:
    """Rewrites one that is Eigen's, or is of two vectors, which XLA would make a plain sum."""
    axes = stablehlo.DotDimensionNumbers(product.attributes["dot_dimension_numbers"])
    (left, right), result = (x.type.shape for x in product.operands), product.results[0].type
    depths = [left[axis] for axis in axes.lhs_contracting_dimensions]
    batch, depth = math.prod(left[axis] for axis in axes.lhs_batching_dimensions), math.prod(depths)
    # An algorithm may round the operands, and would then round the finished sum below too.
    if not batch or depth < 2 or "algorithm" in product.attributes:
        return
    rows, columns = (math.prod(shape) // (batch * depth) for shape in (left, right))
    if (rows, columns) != (1, 1) and max(rows, depth, columns) >= _LIBRARY_SIDE:
        return
    as_batch = stablehlo.DotDimensionNumbers.get(
        [*axes.lhs_contracting_dimensions, *axes.lhs_batching_dimensions],
        [*axes.rhs_contracting_dimensions, *axes.rhs_batching_dimensions],
        [],
        [],
    )
    each = ir.RankedTensorType.get([*depths, *result.shape], result.element_type)
    terms = stablehlo.dot_general(each, product.operands[0], product.operands[1], as_batch)
    total = _sum(terms, range(len(depths)))
    # JAX still holds the product's result, so the product stays, as that of the sum with 1.
    product.operands[0], product.operands[1] = total, mlir.ir_constant(np.float32(1))
    product.attributes["dot_dimension_numbers"] = stablehlo.DotDimensionNumbers.get([], [], [], [])


_REWRITES = {
    "stablehlo.reduce": _order_sum,
    "stablehlo.reduce_window": _order_sum,
    "stablehlo.dot_general": _order_product,
}


# Reading a compiled program

_KINDS = r" (convolution|custom-call|fft|dot|reduce|reduce-window)\("
_PLAIN_SUM = re.compile(r"^(%\S+) .*\n.*\n.*\n +ROOT \S+ = (?:f32|c\d+)\[\] add\(", re.M)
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
            is_of_matrices = sum(int(side) > 1 for side in sides) > 1
            return not (is_of_matrices and re.search(r" = (f32|c\d+)\[", line))
        if kind.startswith("reduce"):
            return field(r"to_apply=(%[\w.-]+)", line) not in plain_sums
        return field(r'custom_call_target="(.*?)"', line).startswith(("purenet_", "TopK"))

    for computation in text.split("\n\n"):
        if computation.strip().partition(" ")[0] not in of_ynnpack:
            for line in computation.splitlines():
                if (kind := field(_KINDS, line)) and not is_portable(kind, line):
                    found.add(field(r'op_name="(?:[^"]*/)?([^"/]*)"', line) or kind)
    return sorted(found)
