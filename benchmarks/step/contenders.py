"""Who takes part, and the job that they get, which is read off the experiment's own recipe."""

import argparse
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
_ENTRIES: dict[str, tuple[str, dict[str, Any]]] = {  # name: (library, options)
    "purenet": ("purenet", {}),
    "purenet-no-graph": ("purenet", {"cuda_graph": False}),
    "flax": ("flax", {}),
    "flax-scan": ("flax", {"scanned": True}),
    "flax-cuda-graph": ("flax", {"scanned": True, "cuda_graph": True}),
    "torch-nchw": ("torch", {"channels_last": False}),
    "torch-channels-last": ("torch", {"channels_last": True}),
    "torch-compile": ("torch", {"channels_last": True, "mode": "default"}),
    "torch-cuda-graph": ("torch", {"channels_last": True, "mode": "reduce-overhead"}),
}
NAMES = list(_ENTRIES)
GPU_ONLY = {"purenet-no-graph", "flax-cuda-graph", "torch-cuda-graph"}
_SCANNED_STEPS_ON_A_CPU = 2  # Each takes over a second, and XLA would unroll a loop of one.


def select(wanted: Collection[str], job: Job) -> list[Contender]:
    """`wanted` holds names of contenders, and "torch" for all of its forms."""
    chosen = []
    for name, (library, options) in _ENTRIES.items():
        is_wanted = name in wanted or (library == "torch" and library in wanted)
        if not is_wanted or (name in GPU_ONLY and not job.on_gpu):
            continue
        is_slow = options.get("scanned") and not job.on_gpu
        steps = _SCANNED_STEPS_ON_A_CPU if is_slow else job.steps
        settings = dataclasses.asdict(job) | options | {"steps": steps}
        module = f"benchmarks.step._{library}"
        chosen.append(
            Contender(name=name, library=library, module=module, settings=settings, repeats=steps)
        )
    return chosen


def job_for(options: argparse.Namespace, recipe: str, **settings: Any) -> Job:
    return make_job(recipe, kernels=options.kernels, on_gpu=options.on_gpu, **settings)


def make_job(
    name: str,
    *,
    steps: int,
    kernels: str,
    on_gpu: bool = False,
    deterministic: bool = False,
    batch_size: int | None = None,
) -> Job:
    recipe = RECIPES[name]
    layers = describe(recipe.model)
    return Job(
        recipe=name,
        kernels=kernels,
        on_gpu=on_gpu,
        deterministic=deterministic,
        batch_size=batch_size or recipe.batch_size,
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
