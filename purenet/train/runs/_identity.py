"""What makes two runs the same run: settings, data and programs, each part apart."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from purenet import kernels
from purenet.core import (
    Examples,
    example_bytes,
    key_from_seed,
    leaf_name,
    on_host,
    raw_bytes,
    slices,
    weights_sha256,
)
from purenet.layers import Layer
from purenet.text import printable
from purenet.train._average import widened
from purenet.train._contracts import total
from purenet.train._plan import Plan
from purenet.train._update import updated
from purenet.train.runs import _probes
from purenet.train.runs._fingerprint import fingerprint

_DIGEST_BYTES = 2**23
_DIGEST = re.compile(r"[0-9a-f-]{64,}")


def settings_and_data(plan: Plan) -> dict[str, Any]:
    given = weights_sha256(*plan.start) if plan.start_is_given else None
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
            what = printable(f"{prefix}{name}").replace("sha256", "content")
            yield f"the {what} {change}" if opaque else f"{what} was {was!r} and is {now!r}"


def _data(examples: Examples) -> dict[str, Any]:
    inputs, targets = examples.shapes(1)
    leaves = jax.tree.leaves_with_path({"inputs": inputs, "targets": targets})
    return {
        "examples": examples.count,
        **{leaf_name(path): f"{leaf.dtype}{list(leaf.shape[1:])}" for path, leaf in leaves},
        "sha256": _examples_sha256(examples),
    }


def _examples_sha256(examples: Examples) -> str:
    """A digest of the values that the device gets: equal for arrays and a source of their rows."""
    shapes = jax.tree.leaves_with_path(examples.shapes(examples.count))
    digests = [hashlib.sha256(f"{leaf_name(p)} {s.dtype} {s.shape}".encode()) for p, s in shapes]
    for rows in slices(examples.count, max(1, _DIGEST_BYTES // max(1, example_bytes(examples)))):
        for digest, leaf in zip(digests, jax.tree.leaves(examples.read(rows)), strict=True):
            digest.update(raw_bytes(on_host(leaf)))
    return hashlib.sha256(b"".join(digest.digest() for digest in digests)).hexdigest()


class Programs:
    """A run's model, loss, metrics, optimizers and augmentation, under the manifest's names."""

    def __init__(self, plan: Plan) -> None:
        (params, state), key = plan.start, key_from_seed(0)
        raw, targets = plan.examples.shapes(plan.rows)
        inputs = raw
        self.digests: dict[str, str] = {}
        self._probes: dict[str, Callable[[], np.ndarray]] = {}

        def add(
            name: str, digest: str, probe: Callable[..., Any], *given: Any, **named: Any
        ) -> None:
            self.digests[name] = digest
            self._probes[name] = functools.partial(probe, *given, **named)

        # New wrappers, here and below, or JAX would answer with an earlier trace.
        if plan.augment is not None:
            augment = functools.partial(plan.augment)
            add("augment", fingerprint(augment, key, raw), _probes.of_augment, augment, raw)
            inputs = jax.eval_shape(augment, key, raw)

        def trained(params: Any, state: Any, key: Any, inputs: Any) -> Any:
            return plan.model.apply(params, state, inputs, train=True, key=key)

        def model(key: Any, inputs: Any) -> Any:  # With its initializers, which decide the start.
            params, state = plan.model.init(key, inputs)
            training = _with_gradient(trained, params, state, key, inputs)
            return training, plan.model.apply(params, state, inputs, train=False, key=key)[0]

        def model_probe() -> np.ndarray:
            weights = _as_float32(plan.start)
            training = _probes.of_training(plan.model, weights, inputs, plan.frozen)
            return np.vstack([_probes.of_inference(plan.model, weights, raw), training])

        add("model", fingerprint(model, key, inputs), model_probe)
        with kernels.implementation("xla"):
            outputs, _ = jax.eval_shape(trained, params, state, key, inputs)
        for name, measure in plan.measures:
            is_loss = name == "loss"
            traced = functools.partial(_with_gradient, measure) if is_loss else measure
            add(
                name if is_loss else f"metric {name}",
                fingerprint(functools.partial(traced), outputs, targets),
                _probes.of_measure,
                *(measure, outputs, plan.examples, plan.rows),
                gradient=is_loss,
            )
        for stage, optimizer in enumerate(plan.optimizers):
            add(
                f"optimizer {stage + 1}" if plan.is_ladder else "optimizer",
                fingerprint(functools.partial(_first_update, optimizer), params, params),
                _probes.of_optimizer,
                *(optimizer, _as_float32(params)),
            )

    @functools.cached_property
    def probes(self) -> dict[str, Any]:
        """As the manifest holds them. A program that refuses made-up values has none."""
        values = {}
        for name, probe in self._probes.items():
            with contextlib.suppress(Exception):
                values[name] = _probes.as_text(probe())
        return {"version": _probes.VERSION, "values": values}


def stored_probe(manifest: Mapping[str, Any], name: str) -> np.ndarray | None:
    probes = manifest.get("probes", {"version": None})
    text = probes["values"].get(name) if probes["version"] == _probes.VERSION else None
    return None if text is None else _probes.from_text(text)


def is_another_model(manifest: Mapping[str, Any], model: Layer, weights: Any, inputs: Any) -> bool:
    """Whether `model` computes something else than the run's. `inputs` gives their structure."""
    if (stored := stored_probe(manifest, "model")) is None:
        return False
    data = manifest["data"]["data"]
    rows = min(manifest["settings"]["batch_size"], data["examples"])

    def as_trained(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
        dtype, bracket, sizes = data.get(leaf_name(path), "").partition("[")
        if not bracket:
            return jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), leaf.dtype)
        return jax.ShapeDtypeStruct((rows, *json.loads(bracket + sizes)), jax.numpy.dtype(dtype))

    shapes = jax.tree.map_with_path(as_trained, {"inputs": inputs})["inputs"]
    found = _probes.of_inference(model, _as_float32(weights), shapes)
    return not _probes.agree(stored[:1], found, _probes.ROUNDING)


def _as_float32(tree: Any) -> Any:
    return jax.eval_shape(lambda tree: jax.tree.map(widened, tree), tree)


def _with_gradient(function: Callable[..., Any], first: Any, *rest: Any) -> Any:
    """A derivative rule of the user's own shows only in the gradient."""

    def summed(first: Any) -> tuple[jax.Array, Any]:
        outputs = function(first, *rest)
        return total(outputs), outputs

    return jax.grad(summed, has_aux=True, allow_int=True)(first)


def _first_update(optimizer: Any, params: Any, gradients: Any) -> Any:
    # The true loss would put the model in this digest.
    return updated(optimizer, optimizer.init(params), params, gradients, total(params), total)
