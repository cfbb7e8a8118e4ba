"""Which paths purenet's ops take. On a GPU, asking compiles and checks each chosen kernel."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import purenet as pn
from benchmarks.step._job import PICTURE_SHAPE
from experiments.recipes import RECIPES


def of_function(function: Callable[..., Any], *args: Any) -> dict[str, Any]:
    """Facts for `_report.Row`."""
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


def of_recipe(name: str, batch_size: int) -> dict[str, Any]:
    return of_model(RECIPES[name].model, batch_size)


def of_model(model: pn.Layer, batch_size: int) -> dict[str, Any]:
    """The same, for the ops of a training step."""
    key = jax.random.key(0)
    images = jax.ShapeDtypeStruct((batch_size, *PICTURE_SHAPE), np.float32)

    def total(params: Any, state: Any, images: jax.Array) -> jax.Array:
        return model.apply(params, state, images, train=True, key=key)[0].sum()

    return of_function(jax.value_and_grad(total), *jax.eval_shape(model.init, key, images), images)
