"""Whether an optimizer trains a stack of weights as it would train the copies in a list.

The optimizer is only traced, so the answer covers late steps and rare branches too. It is traced
once with stacks and once with a single copy in the place of each. Both traces must do the same
arithmetic. A value that was reduced over the copies must also join those of the other weights
before it is used, as in a global norm.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from purenet.core import Variables, is_float, leaf_name
from purenet.core.jaxprs import Equation, bodies, flow
from purenet.train._update import updated

# A stack gets a length that divides no other axis, so that it shows in every shape.
_LENGTHS = (101, 103, 107, 109, 113, 127)
_LAYOUT = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "convert_element_type", "copy"}
_JOINING = {"add", "max", "min", "and", "or", "concatenate", "stack"}


def treats_copies_apart(optimizer: Any, params: Variables, axes: Mapping[str, int]) -> bool:
    """`axes` has the number of leading axes that count copies, by the path of each stack."""
    sizes = {size for leaf in jax.tree.leaves(params) for size in leaf.shape if size}
    length = min(_LENGTHS, key=lambda length: sum(size % length == 0 for size in sizes))

    def shapes(*, is_stacked: bool) -> Variables:
        def shape(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
            count = axes.get(leaf_name(path), 0)
            copies = [length if size > 1 else 1 for size in leaf.shape[:count] if is_stacked]
            # JAX writes a constant of rank 0 into its traces in another way than others.
            return jax.ShapeDtypeStruct((*copies, *(leaf.shape[count:] or (1,))), jnp.float32)

        return jax.tree.map_with_path(shape, params)

    try:
        stacked, single = (_trace(optimizer, shapes(is_stacked=s)) for s in (True, False))
    except Exception:  # It is written for the stacks as they are, or fails in the step too.
        return True
    if _terms(stacked, length) != _terms(single, length):
        return False
    return "one stack" not in flow(stacked, [], lambda *given: _extent(length, *given))


def _trace(optimizer: Any, params: Variables) -> Any:
    def objective(params: Variables) -> jax.Array:
        return sum((leaf.sum() for leaf in jax.tree.leaves(params)), jnp.float32(0))

    def second_updates(params: Variables, gradients: Variables, value: jax.Array) -> Any:
        """The second step's updates also show what the first step has only stored."""
        given = params, gradients, value, objective
        _, opt_state, _ = updated(optimizer, optimizer.init(params), *given)
        return updated(optimizer, opt_state, *given)[2]

    return jax.make_jaxpr(second_updates)(params, params, np.float32(0))


def _terms(program: Any, length: int) -> set[int]:
    """Hashes each expression that the program computes from its arguments, whatever the ranks."""
    terms = set()

    def term(equation: Equation, operands: list[Any]) -> Any:
        name = equation.primitive.name
        if bodies(equation) or not any(operands):
            return None
        if name in _LAYOUT:
            return operands[0]
        size = None
        if _reduces(equation):
            size = _copy_size(equation.outvars[0], length)
            if name != "dot_general" and size == _copy_size(equation.invars[0], length):
                return operands[0]
        # Whole numbers are left out, since a slice takes an index for each axis.
        literals = (v for v in equation.invars if isinstance(v, core.Literal))
        numbers = [str(v.val) for v in literals if is_float(v.aval)]
        terms.add(found := hash((name, size, *filter(None, operands), *numbers)))
        return found

    flow(program, range(1, len(program.in_avals) + 1), term)
    return terms


def _extent(length: int, equation: Equation, operands: list[Any]) -> str | None:
    """Says what a value sums up: "one stack", as a leaf's norm does, or "others" too."""
    if bodies(equation) or not equation.outvars:
        return None
    name, result = equation.primitive.name, equation.outvars[0]
    first = equation.invars[0] if equation.invars else None
    starts_a_sum = name == "add" and isinstance(first, core.Literal) and not np.any(first.val)
    starts_a_sum |= _reduces(equation) and _size(first) == 1  # That of a list of one leaf.
    is_small = _size(result) <= len(operands)
    if is_small and (starts_a_sum or (name in _JOINING and all(operands))):
        return "others"
    largest = max(equation.invars, key=_size, default=result)
    shrinks = _size(result) < _size(largest)
    if "one stack" in operands or (shrinks and _copies(result, length) < _copies(largest, length)):
        return "one stack"
    return "others" if is_small and (_reduces(equation) or any(operands)) else None


def _reduces(equation: Equation) -> bool:
    return bool(equation.primitive.name.startswith(("reduce_", "dot_general")))


def _size(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))


def _copies(variable: Any, length: int) -> int:
    copies, size = 1, _size(variable)
    while size and size % (copies * length) == 0:
        copies *= length
    return copies


def _copy_size(variable: Any, length: int) -> int:
    return _size(variable) // _copies(variable, length)
