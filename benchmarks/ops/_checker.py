"""The worker that checks kernels: by purenet's own verdicts, and against the reference."""

import contextlib
import dataclasses
from typing import Any

import jax
import numpy as np

import purenet as pn
from benchmarks import _paths
from benchmarks._machine import jax_facts
from benchmarks._worker import Turns
from benchmarks.ops import _forms
from benchmarks.ops._case import Case


def run(turns: Turns, *, recipe: str | None = None, **settings: Any) -> None:
    turns.start()
    with pn.kernels.implementation("auto"):
        facts = _paths.of_recipe(recipe, **settings) if recipe else examine(Case(**settings))
    while True:
        turns.report(turns.stop(), jax_facts("purenet") | facts)


def examine(case: Case) -> dict[str, Any]:
    """Facts for `_report.Row`. Where a gradient has no kernel, the forward pass may have one."""
    arguments = _forms.arguments(case)
    if case.op == "conv_relu_pool":
        # Whole numbers round nowhere, so both paths choose the same winners.
        arguments = [np.rint(array) for array in arguments]
    both = dataclasses.replace(case, backward=True)
    facts = _paths.of_function(_forms.program(_forms.through_purenet, both), *arguments)
    for attempt in (both, dataclasses.replace(case, backward=False)):
        try:
            results = _compute(attempt, "pallas", arguments)
        except pn.kernels.NoKernelError:
            continue
        distance = float(np.max(list(map(_distance, results, _reference(attempt, arguments)))))
        if not distance <= (allowed := tolerance(case)):
            facts["failed_checks"].append(
                f'{case.name}: "pallas" is {distance:.1e} from "xla", over {allowed:.0e}'
            )
        return facts | {"error": distance}
    return facts


def tolerance(case: Case) -> float:
    if case.dtype == "bfloat16":
        return 2e-2
    return 2e-3 if case.has_weights and jax.default_backend() == "gpu" else 1e-5  # For tf32.


def _reference(case: Case, arguments: list[np.ndarray]) -> list[np.ndarray]:
    device = jax.devices()[0]
    if case.op == "conv_relu_pool":
        with contextlib.suppress(RuntimeError):  # cuDNN's transforms would break the ties.
            device = jax.devices("cpu")[0]
    with jax.default_device(device), jax.default_matmul_precision("highest"):
        return _compute(case, "xla", [array.astype(np.float32, copy=False) for array in arguments])


def _compute(case: Case, implementation: str, arguments: list[np.ndarray]) -> list[np.ndarray]:
    with pn.kernels.implementation(implementation):
        return jax.device_get(jax.jit(_forms.program(_forms.through_purenet, case))(*arguments))


def _distance(result: np.ndarray, wanted: np.ndarray) -> float:
    difference = result.astype(np.float32, copy=False) - wanted
    error, norm = (np.square(array).sum(dtype=np.float64) for array in (difference, wanted))
    return float(np.sqrt(error / (norm or 1)))
