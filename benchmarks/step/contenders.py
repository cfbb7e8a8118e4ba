"""Who takes part, and the job that they get, which is read off the experiment's own recipe."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import jax

import purenet as pn
from benchmarks._contest import Contender
from benchmarks.step._job import PICTURE_SHAPE, Job
from experiments.recipes import RECIPES

RECIPE_NAMES = ["pooled", "wide"]
_ENTRIES: dict[str, tuple[str, dict[str, bool]]] = {  # name: (library, options)
    "purenet": ("purenet", {}),
    "flax": ("flax", {}),
    "torch-nchw": ("torch", {"channels_last": False, "compiled": False}),
    "torch-channels-last": ("torch", {"channels_last": True, "compiled": False}),
    "torch-compile": ("torch", {"channels_last": True, "compiled": True}),
}
NAMES = list(_ENTRIES)


def select(wanted: Collection[str], job: Job) -> list[Contender]:
    """`wanted` holds names of contenders or of libraries."""
    return [
        Contender(
            name=name,
            library=library,
            module=f"benchmarks.step._{library}",
            settings=dataclasses.asdict(job) | options,
        )
        for name, (library, options) in _ENTRIES.items()
        if name in wanted or library in wanted
    ]


def make_job(name: str, *, steps: int, kernels: str) -> Job:
    recipe = RECIPES[name]
    layers = describe(recipe.model)
    return Job(
        recipe=name,
        kernels=kernels,
        batch_size=recipe.batch_size,
        learning_rate=recipe.learning_rate,
        steps=steps,
        parameter_count=sum(
            (math.prod(layer.get("size", ())) * layer["inputs"] + 1) * layer["outputs"]
            for layer in layers
            if "outputs" in layer
        ),
        layers=layers,
    )


def describe(model: pn.Sequential) -> list[dict[str, Any]]:
    """Refuses any layer or option that the peers would not reproduce."""
    *extent, channels = PICTURE_SHAPE
    layers: list[dict[str, Any]] = []
    for layer in model.layers:
        match layer:
            case pn.Conv(strides=1, padding="SAME", dilation=1, groups=1, use_bias=True):
                sizes = {"inputs": channels, "outputs": layer.features, "size": layer.kernel_size}
                layers.append({"kind": "conv", **sizes})
                channels = layer.features
            case pn.Dense(use_bias=True) if not extent:
                layers.append({"kind": "dense", "inputs": channels, "outputs": layer.features})
                channels = layer.features
            case pn.MaxPool(strides=None, padding="VALID"):
                layers.append({"kind": "max_pool", "size": layer.window})
                extent = [size // step for size, step in zip(extent, layer.window, strict=True)]
            case pn.Dropout():
                layers.append({"kind": "dropout", "rate": layer.rate})
            case pn.Flatten():
                layers.append({"kind": "flatten"})
                extent, channels = [], math.prod(extent) * channels
            case jax.nn.relu:
                layers.append({"kind": "relu"})
            case _:
                raise ValueError(f"the peers have no counterpart of {layer}")
    return layers
