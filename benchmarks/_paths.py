"""Which paths purenet's ops take. On a GPU, asking compiles and checks each chosen kernel."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import purenet as pn


def of_function(function: Callable[..., Any], *args: Any) -> dict[str, Any]:
    """Facts for `_contest.Row`."""
    choices = pn.kernels.explain(function, *args)
    counts = collections.Counter(choice.path for choice in choices)
    return {
        "paths": ", ".join(f"{count} {path}" for path, count in sorted(counts.items())),
        "failed_checks": [
            f"{choice.op}: {choice.reason}"
            for choice in choices
            if "the kernel failed its check" in choice.reason
        ],
    }


def of_model(model: pn.Layer, inputs: np.ndarray) -> dict[str, Any]:
    """The same, for the ops of a training step on a batch of `inputs`."""
    key = jax.random.key(0)

    def total(params: Any, state: Any, inputs: jax.Array) -> jax.Array:
        return model.apply(params, state, inputs, train=True, key=key)[0].sum()

    return of_function(jax.value_and_grad(total), *jax.eval_shape(model.init, key, inputs), inputs)
