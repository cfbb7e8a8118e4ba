"""The JAX contenders: purenet under one of its implementations, and the plain form."""

import re
from typing import Any

import jax

import purenet as pn
from benchmarks import _paths
from benchmarks._machine import jax_facts
from benchmarks._worker import Turns
from benchmarks.ops import _forms, _repeat
from benchmarks.ops._case import Case


def run(turns: Turns, *, kernels: str | None, on_gpu: bool, **settings: Any) -> None:
    """`kernels` is purenet's implementation, or None for the plain form."""
    case = Case(**settings)
    program = _forms.program(_forms.through_purenet if kernels else _forms.plain, case)
    arguments = jax.block_until_ready(jax.device_put(_forms.arguments(case)))
    turns.start()
    with pn.kernels.implementation(kernels or "auto"):
        try:
            compiled = jax.jit(program).lower(*arguments).compile()
        except pn.kernels.NoKernelError as error:
            turns.decline("unfit", str(error))
        facts = jax_facts("purenet") | {"instructions": count_instructions(compiled)}
        if kernels:
            facts |= _paths.of_function(program, *arguments)
        _repeat.take_turns(
            turns,
            lambda: compiled(*arguments),
            jax.block_until_ready,
            facts,
            on_gpu=on_gpu,
            applications=1 if case.mode == "alone" else _forms.STACK,
        )


def count_instructions(compiled: Any) -> int:
    """After fusion, so work that the compiler repeats counts each time. A kernel counts as one."""
    return len(re.findall(r"(?m)^\s+(?:ROOT )?\S+ = ", compiled.as_text()))
