"""Holding a program against what purenet 0.1 and 0.2 stored of it. Nothing else needs this file.

Those releases stored a digest of each program, a digest of its floats, and in 0.2 a probe: sums
of what the program gives for made-up operands. A resume runs the first steps again, and needs
these only for what acts later, such as a boundary in a schedule. A report has no steps to run.
"""

import functools
import inspect
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

import purenet.data
from purenet import kernels, losses
from purenet.core import is_key, jaxprs, joined, key_from_seed, widened
from purenet.layers import Layer, LoRA, MultiHeadAttention
from purenet.runs import (
    Digest,
    callers,
    fingerprint,
    has_released_floats,
    last_environment,
    trace,
    tracers,
    with_gradient,
)
from purenet.train._start import frozen_paths
from purenet.train._update import only, without

_RETRACED: list[Callable[..., Any]] = [
    kernels.attention,
    MultiHeadAttention.forward,
    LoRA.forward,
    losses.CrossEntropy.__call__,
    losses.AUC.__call__,
    losses.ConfusionMatrix.__call__,
    losses.F1.__call__,
    losses.IoU.__call__,
]
"""Purenet 0.2.0 traced these to other ops, as it did fused dropout, `Resize` and augmentation."""
_AUGMENTATIONS = os.path.join(purenet.data.__path__[0], "")
_LARGEST = float(np.finfo(np.float32).max)
_PROBE_ROUNDING = 1e-3


def compare_with_release(
    manifest: Mapping[str, Any], name: str, as_released: Callable[[], Any] | None
) -> Literal["same", "changed", "unknown"]:
    """What a release's digests, if the manifest has them, say of the program `as_released()`."""
    was = Digest.parse(manifest["programs"][name])
    if was.operands or as_released is None:
        return "unknown"
    if was.program == Digest.parse(fingerprint(program := as_released())).program:
        return "same"
    then = last_environment(manifest)
    upgraded = {part for part, value in tracers().items() if then.get(part) != value}
    # Purenet 0.1, whose format is 1, noted whichever version pip had installed.
    is_of_second_release = then.get("purenet") == "0.2.0" and manifest["format_version"] > 1
    if name.startswith("optimizer"):  # Its trace does not depend on purenet's source.
        is_changed = not upgraded & {"jax", "optax"} or not has_released_floats(was, program)
    elif not is_of_second_release or upgraded - {"purenet_source"}:
        is_changed = False
    elif not _uses_retraced_code(program):
        is_changed = True
    else:  # A step's floats still hold the rates and lengths of its schedule.
        is_changed = name == "step" and not has_released_floats(was, program, _moved(program))
    return "changed" if is_changed else "unknown"


def _uses_retraced_code(program: Any) -> bool:
    retraced = {inspect.unwrap(function).__code__ for function in _RETRACED}
    for equation in jaxprs.equations(program):
        fused_dropout = getattr(getattr(equation.params.get("op"), "geometry", None), "drop", None)
        if fused_dropout is not None or equation.primitive.name == "purenet_resample":
            return True
        if _is_augmenting(equation) or not retraced.isdisjoint(callers(equation)):
            return True
    return False


def _is_augmenting(equation: jaxprs.Equation) -> bool:
    return any(code.co_filename.startswith(_AUGMENTATIONS) for code in callers(equation))


def _moved(program: Any) -> Iterator[Any]:
    """The floats that retraced code may have lost or gained since 0.2.0."""
    for equation in jaxprs.equations(program):
        if isinstance(scale := getattr(equation.params.get("op"), "scale", None), float):
            # Attention was no op yet, and gave a hidden key a huge negative logit.
            for number in (scale, 1 / (scale or 1), _LARGEST, 0.7 * _LARGEST):
                yield from (number, np.float32(number))
            yield np.finfo(np.float64).max
        elif equation.primitive.name == "lt" and _is_augmenting(equation):
            # MixUp and CutMix did not compare a label with the number of classes.
            yield getattr(equation.invars[1], "val", 0)


def model_as_released(model: Layer, inputs: Any) -> Any:
    """The model's initializers, gradient and inference, as one program."""

    def whole(key: Any, inputs: Any) -> Any:
        params, state = model.init(key, inputs)
        training = with_gradient(functools.partial(model.apply, train=True, key=key))
        trained = training(params, state, inputs)
        return trained, model.apply(params, state, inputs, train=False, key=key)[0]

    return trace(whole, key_from_seed(0), inputs)[0]


def differs_from_released_model(
    manifest: Mapping[str, Any], model: Layer, weights: Any, inputs: Any
) -> bool:
    """Whether `model` is known to differ from the run's. `inputs` are the shapes of its batch."""
    if "augment" not in manifest["programs"]:  # The digest would be of the augmented inputs.
        as_released = functools.partial(model_as_released, model, inputs)
        if (verdict := compare_with_release(manifest, "model", as_released)) != "unknown":
            return verdict == "changed"
    probes, settings = manifest.get("probes", {"values": {}}), manifest["settings"]
    if not (text := probes["values"].get("model")):  # Version 0.1 and `shard_params` have none.
        return False
    frozen: tuple[str, ...] = ()
    if probes["version"] > 1:
        frozen = frozen_paths(settings["frozen"], settings.get("trainable"), *weights)
    size, *sums = map(float, text.split()[:4])
    found = _probe(model, weights, frozen, inputs)
    return not np.allclose(found, sums, 0, _PROBE_ROUNDING * size, equal_nan=True)


def _probe(model: Layer, weights: Any, frozen: tuple[str, ...], inputs: Any) -> list[float]:
    """Three weighted sums of the outputs, for made-up inputs and trained weights."""

    def weight(noise: np.ndarray) -> np.ndarray:
        if noise.ndim < 2:
            return 0.25 + 0.5 * noise
        return math.sqrt(3 / max(math.prod(noise.shape[:-1]), 1)) * noise

    def outputs(weights: Any, x: Any) -> Any:
        return model.apply(weights[0], weights[1], x, train=False, key=key_from_seed(0))[0]

    trained = tuple(without(frozen, tree) for tree in weights)
    params, state = jax.eval_shape(lambda tree: jax.tree.map(widened, tree), trained)
    made_up = _made_up(params, 2, weight), _made_up(state, 1, lambda noise: 0.5 + 0.25 * noise)
    weights = joined(made_up, tuple(only(frozen, tree) for tree in weights))
    with kernels.implementation("xla"), jax.default_matmul_precision("highest"):
        found = jax.jit(outputs)(weights, _made_up(inputs, 1, lambda noise: 0.5 + 0.5 * noise))
    leaves = (np.ravel(leaf) for leaf in jax.tree.leaves(found) if not is_key(leaf))
    values = np.concatenate([(leaf.real + leaf.imag).astype(float) for leaf in leaves])
    values = np.nan_to_num(values, posinf=0, neginf=0)
    return [float(values @ _noise(0, values.size, seed)) for seed in (1001, 1002, 1003)]


def _made_up(shapes: Any, seed: int, spread: Callable[[np.ndarray], np.ndarray]) -> Any:
    """The leaves take one stream of noise in turn. Integers are 0 or 1, as any index may be."""
    end = 0

    def made_up(like: Any) -> Any:
        nonlocal end
        start, end = end, end + like.size
        if is_key(like):
            return jnp.broadcast_to(key_from_seed(0), like.shape)
        values = spread(_noise(start, end, seed).reshape(like.shape))
        is_inexact = jnp.issubdtype(like.dtype, jnp.inexact)
        return (values if is_inexact else values > 0.3).astype(like.dtype)

    return jax.tree.map(made_up, shapes)


def _noise(start: int, end: int, seed: int) -> np.ndarray:
    """A part of a stream of numbers in [-1, 1)."""
    bits = np.arange(start, end, dtype=np.uint32) + np.uint32(seed * 0x9E3779B9 % 2**32)
    for _ in range(2):
        bits = (bits ^ (bits >> 15)) * np.uint32(0x2C1B3C6D)
    return (bits >> 8).astype(np.float32) / 2**23 - 1
