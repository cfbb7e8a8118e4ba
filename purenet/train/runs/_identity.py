"""What makes two runs the same run: settings, data and programs, each part apart."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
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

_DIGEST = re.compile(r"[0-9a-f-]{64,}")


def settings_and_data(plan: Plan, start: TrainState) -> dict[str, Any]:
    given = weights_sha256(start.params, start.state) if plan.start_is_given else None
    settings = {
        "seed": plan.seed,
        "batch_size": plan.batch_size,
        "epochs": plan.epochs,
        "shuffle": bool(plan.shuffle),
        "drop_remainder": bool(plan.drop_remainder),
        "frozen": sorted(plan.frozen),
        "average": None if plan.average is None else float(plan.average),
        "stop": plan.stop and dataclasses.asdict(plan.stop),
        "starting_weights": given,
        "kernels": kernels.current_implementation(),
        "deterministic": bool(plan.deterministic),
    }
    data = {"data": _data(plan.examples), "validation": plan.validation and _data(plan.validation)}
    return as_json({"settings": settings, "data": data})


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
            opaque = any(isinstance(v, dict) or _DIGEST.fullmatch(str(v)) for v in (was, now))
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


def fingerprints(plan: Plan, start: TrainState) -> dict[str, str]:
    inputs, targets = plan.examples.shapes(min(plan.batch_size, plan.examples.count))
    params, state, key = start.params, start.state, start.key
    programs = {}
    if plan.augment is not None:
        programs["augment"] = fingerprint(functools.partial(plan.augment), key, inputs)
        inputs = jax.eval_shape(plan.augment, key, inputs)

    def trained(params: Any, state: Any, key: Any, inputs: Any) -> Any:
        return plan.model.apply(params, state, inputs, train=True, key=key)

    def model(key: Any, inputs: Any) -> Any:  # With its initializers, which decide the start.
        params, state = plan.model.init(key, inputs)
        training = _with_gradient(trained, params, state, key, inputs)
        return training, plan.model(params, inputs, state=state)

    programs["model"] = fingerprint(model, key, inputs)
    with kernels.implementation("xla"):
        outputs, _ = jax.eval_shape(trained, params, state, key, inputs)
    (_, loss), *metrics = plan.measures
    programs["loss"] = fingerprint(functools.partial(_with_gradient, loss), outputs, targets)
    for name, metric in metrics:  # A new wrapper, or JAX would answer with an earlier trace.
        programs[f"metric {name}"] = fingerprint(functools.partial(metric), outputs, targets)
    for stage, optimizer in enumerate(plan.optimizers):
        label = f"optimizer {stage + 1}" if plan.is_ladder else "optimizer"
        programs[label] = fingerprint(functools.partial(_first_update, optimizer), params, params)
    return programs


def _with_gradient(function: Callable[..., Any], first: Any, *rest: Any) -> Any:
    """A derivative rule of the user's own shows only in the gradient."""

    def total(first: Any) -> tuple[jax.Array, Any]:
        outputs = function(first, *rest)
        return _total(outputs), outputs

    return jax.grad(total, has_aux=True, allow_int=True)(first)


def _total(tree: Any) -> jax.Array:
    floats = (a for a in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(a), jnp.floating))
    return sum((jnp.sum(a, dtype=jnp.float32) for a in floats), jnp.float32(0))


def _first_update(optimizer: Any, params: Any, gradients: Any) -> Any:
    # The true loss would put the model in this digest.
    return updated(optimizer, optimizer.init(params), params, gradients, _total(params), _total)
