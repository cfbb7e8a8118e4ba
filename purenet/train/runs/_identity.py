"""What makes two runs the same run: settings, data and programs, each part apart."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet import kernels
from purenet.train._digests import leaf_name, weights_sha256
from purenet.train._plan import Plan
from purenet.train._reading import Examples, examples_sha256
from purenet.train._step import TrainState, updated
from purenet.train.runs._fingerprint import fingerprint


def identity(plan: Plan, start: TrainState) -> dict[str, Any]:
    """The manifest's "settings", "data" and "programs"."""
    given = weights_sha256(start.params, start.state) if plan.start_is_given else None
    settings = {
        "seed": plan.seed,
        "batch_size": plan.batch_size,
        "epochs": plan.epochs,
        "shuffle": bool(plan.shuffle),
        "drop_remainder": bool(plan.drop_remainder),
        "frozen": sorted(plan.frozen),
        "stop": plan.stop and dataclasses.asdict(plan.stop),
        "starting_weights": given,
        "kernels": kernels.current_implementation(),
        "deterministic": bool(plan.deterministic),
    }
    data = {"data": _data(plan.examples), "validation": plan.validation and _data(plan.validation)}
    return as_json({"settings": settings, "data": data, "programs": _programs(plan, start)})


def as_json(value: Any) -> Any:
    """The value as it will be read back."""

    def plain(other: Any) -> Any:
        if isinstance(other, np.generic | np.ndarray | jax.Array):
            return other.tolist()
        if isinstance(other, Mapping):
            return dict(other)
        raise TypeError(f"notes must be numbers, text, lists and dicts, but they hold {other!r}")

    return json.loads(json.dumps(value, default=plain))


def differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """A clause for each entry that differs. Digests mean nothing to a reader, and are left out."""
    for name in {**old, **new}:
        was, now = old.get(name), new.get(name)
        if isinstance(was, dict) and isinstance(now, dict):
            yield from differences(was, now, f"{prefix}{name}'s ")
        elif was != now:
            opaque = any(isinstance(v, dict) or len(str(v)) == 64 for v in (was, now))
            change = "is new" if was is None else "is gone" if now is None else "changed"
            what = f"{prefix}{name}".replace("sha256", "content")
            yield f"the {what} {change}" if opaque else f"{what} was {was!r} and is {now!r}"


def _data(examples: Examples) -> dict[str, Any]:
    inputs, targets = examples.shapes(1)
    leaves = jax.tree.leaves_with_path({"inputs": inputs, "targets": targets})
    return {
        "examples": examples.count,
        **{leaf_name(path): f"{leaf.dtype}{list(leaf.shape[1:])}" for path, leaf in leaves},
        "sha256": examples_sha256(examples),
    }


def _programs(plan: Plan, start: TrainState) -> dict[str, str]:
    inputs, targets = plan.examples.shapes(min(plan.batch_size, plan.examples.count))
    params, state, key = start.params, start.state, start.key
    programs = {}
    if plan.augment is not None:
        programs["augment"] = fingerprint(lambda *a: plan.augment(*a), key, inputs)  # type: ignore[misc]
        inputs = jax.eval_shape(plan.augment, key, inputs)

    def trained(params: Any, state: Any, key: Any, inputs: Any) -> Any:
        return plan.model.apply(params, state, inputs, train=True, key=key)

    def model(key: Any, inputs: Any) -> Any:  # With its initializers, which decide the start.
        params, state = plan.model.init(key, inputs)
        return trained(params, state, key, inputs), plan.model(params, inputs, state=state)

    programs["model"] = fingerprint(model, key, inputs)
    with kernels.implementation("xla"):
        outputs, _ = jax.eval_shape(trained, params, state, key, inputs)
    for name, measure in plan.measures:
        label = "loss" if name == "loss" else f"metric {name}"
        programs[label] = fingerprint(functools.partial(measure), outputs, targets)
    for stage, optimizer in enumerate(plan.optimizers):
        label = f"optimizer {stage + 1}" if plan.is_ladder else "optimizer"
        programs[label] = fingerprint(functools.partial(_first_update, optimizer), params, params)
    return programs


def _first_update(optimizer: Any, params: Any, gradients: Any) -> Any:
    def stand_in(params: Any) -> jax.Array:  # The true loss would put the model in this digest.
        return sum((leaf.sum() for leaf in jax.tree.leaves(params)), jnp.float32(0))

    return updated(optimizer, optimizer.init(params), params, gradients, stand_in(params), stand_in)
