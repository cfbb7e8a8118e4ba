"""The parts from which the CPU's kernels are built. They load llvmlite, so ops import them late.

`loops` writes a kernel, `bridge` compiles it and lets XLA call it, and `walk` has the loops of a
sliding window. A kernel's tiles follow from the `processor`, but the order of its sums follows from
the shapes alone. A sum across lanes always has the same 32, so no vector's width shows in the bits.
"""

import functools
import warnings


@functools.cache
def refusal() -> str | None:
    """Why this process cannot run generated code, if it cannot. That is said once."""
    try:
        import llvmlite.binding as llvm

        llvm.check_jit_execution()
    except (ImportError, OSError) as error:
        warnings.warn(
            f"purenet cannot generate its CPU kernels ({error}), so convolutions and pools run on "
            "XLA's ops, which are slower. It needs llvmlite, and memory that may hold code.",
            stacklevel=2,
        )
        return "this process cannot run generated code"
    return None
