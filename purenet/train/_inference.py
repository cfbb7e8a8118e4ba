"""`evaluate` and `predict`. Both send one batch at a time to the device, so memory stays flat."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from purenet.core import (
    Examples,
    Program,
    Variables,
    as_examples,
    as_inputs,
    away_from_other_meshes,
    check_count,
    check_precision,
    check_untraced,
    count_examples,
    fold_names,
    for_device,
    key_from_seed,
    slices,
    traced_anew,
)
from purenet.layers import Layer, as_layer, infer
from purenet.losses import slicing
from purenet.train._checks import Forward, check_some_label_counts, checked_targets
from purenet.train._device_loop import program
from purenet.train._devices import Devices, examples_off_mesh
from purenet.train._measures import (
    Measure,
    Measured,
    Measures,
    bound,
    measured,
    named_measures,
    set_scores,
    with_stand_ins,
)

_Pair = tuple[Variables, Variables | None]
"""The params and the state."""
Draws = tuple[jax.Array, Any] | None
"""The seed's key, and the number of the batch's first example."""


def evaluate(
    model: Layer,
    params: Variables,
    data: Any,
    *,
    metrics: Mapping[str, Measure],
    state: Variables | None = None,
    batch_size: int = 256,
    seed: int | None = None,
    deterministic: bool = True,
) -> dict[str, Any]:
    """Each metric over all of `data`, at inference: a float, or an array as a confusion matrix is.

        pn.evaluate(model, params, data.test, metrics={"accuracy": pn.losses.accuracy})

    Args:
        data: `(inputs, targets)`, or a source of such pairs as in `fit`.
        metrics: functions `f(outputs, targets)` by name. A loss is a metric too. One may take
            `params`, and with `seed` a `key`, which is another for each batch.
        params, state, batch_size, seed, deterministic: as in `predict`.
    """
    check_untraced("evaluate", (params, state, data))
    model, measures = as_layer(model), named_measures(metrics)
    if not measures:
        raise ValueError("metrics is empty; pass one such as {'accuracy': pn.losses.accuracy}")
    check_count("batch_size", batch_size)
    weights, examples = _weights(params, state), examples_off_mesh(as_examples("data", data))
    scorer = Scorer(model, measures, Devices.holding(weights), batch_size, seed, deterministic)
    with away_from_other_meshes(weights):
        return scorer.scores(weights, scorer.checked(weights, examples)[0])


def predict(
    model: Layer,
    params: Variables,
    inputs: Any,
    *,
    state: Variables | None = None,
    batch_size: int = 256,
    seed: int | None = None,
    deterministic: bool = True,
) -> Any:
    """The model's outputs at inference, as NumPy arrays: logits stay logits.

    Args:
        params: the weights. A leaf that the model lacks is refused.
        inputs: a pytree of arrays, or a source as in `fit`, whose items may lack their targets.
        state: the model's state, such as BatchNorm's statistics, if it has any.
        batch_size: how many examples go to the device at once.
        seed: for a model that draws at inference. Each batch has a key of its own, so the draws
            follow from the seed and `batch_size`.
        deterministic: on a GPU, compile with XLA's determinism option.

    Raises:
        ValueError: an output is NaN, which would pass for class 0 in an `argmax`.
    """
    check_count("batch_size", batch_size)
    check_untraced("predict", (params, state, inputs))
    model, weights, outputs = as_layer(model), _weights(params, state), None
    examples = examples_off_mesh(as_inputs("inputs", inputs))
    devices = Devices.holding(weights)
    forward = program(functools.partial(_outputs, model, devices), deterministic=deterministic)
    key = None if seed is None else key_from_seed(seed)
    with away_from_other_meshes(weights):
        use = functools.partial(_inferred, model, weights, draws=_draws(key, slice(0, 0)))
        check_precision(examples, use, min(batch_size, examples.count))
        for rows in slices(examples.count, batch_size):
            batch, draws = examples.read(rows), _draws(key, rows)
            found = jax.device_get(forward(weights, batch, draws))
            if (row := _first_nan(found)) is not None:
                where = f"example {rows.start + row}"
                _raise_the_cause(model, weights, batch, draws, where)
                raise ValueError(
                    f"the model gives NaN for {where}; look for NaN or huge values in its inputs "
                    "and in the weights; pn.first_nan names the layer"
                )
            if outputs is None:
                outputs = jax.tree.map(
                    lambda a: np.empty((examples.count, *a.shape[1:]), a.dtype), found
                )
            for whole, part in zip(jax.tree.leaves(outputs), jax.tree.leaves(found), strict=True):
                whole[rows] = part
    return outputs


class Scorer:
    """`evaluate`, for many calls. It traces the model only once."""

    def __init__(
        self,
        model: Layer,
        measures: Measures,
        devices: Devices,
        batch_size: int,
        seed: int | None,
        deterministic: bool,
    ) -> None:
        self._model, self._measures = model, measures
        self._devices, self._batch_size = devices, batch_size
        self._key = None if seed is None else key_from_seed(seed)
        function = functools.partial(_measured, model, measures, devices)
        self._program: Program = program(function, deterministic=deterministic)

    def checked(self, weights: _Pair, examples: Examples) -> tuple[Examples, Measured]:
        """The examples to score, and the shapes of what the measures give."""
        rows, draws = min(self._batch_size, examples.count), _draws(self._key, slice(0, 0))
        outputs = functools.partial(_inferred, self._model, draws=draws)
        forward = Forward(outputs, weights, examples.shapes(rows), rows)
        measures = with_stand_ins(self._measures, weights[0])
        examples = checked_targets(examples, measures, forward.outputs, rows)
        shapes = forward.check_measures(measures)
        use = functools.partial(_measured, self._model, self._measures, Devices(), weights)
        check_precision(examples, lambda batch: use(batch, draws), rows)
        check_some_label_counts(examples, measures, shapes, forward.outputs, rows)
        return examples, shapes

    def scores(
        self, weights: _Pair, examples: Examples, between: Callable[[], None] = lambda: None
    ) -> dict[str, Any]:
        """It calls `between` after each batch."""
        devices = self._devices
        placed, key = devices.device_put((weights, self._key))

        def batches() -> Iterator[Measured]:
            has_nan = False
            for rows in slices(examples.count, self._batch_size):
                size = rows.stop - rows.start
                share = devices.local_slice(size)
                batch = examples.read(slice(rows.start + share.start, rows.start + share.stop))
                batch = devices.shard_batch(batch, size, axis=0)
                found = jax.device_get(self._program(placed, batch, _draws(key, rows)))
                if not has_nan and (row := _first_nan(found.means)) is not None:
                    has_nan, inputs, draws = True, examples.read(rows)[0], _draws(self._key, rows)
                    where = f"in {examples.what}, example {rows.start + row}"
                    local = devices.to_default_device(weights)
                    _raise_the_cause(self._model, local, inputs, draws, where)
                yield found
                between()

        return set_scores(examples.what, dict(self._measures), batches())


def _draws(key: jax.Array | None, rows: slice) -> Draws:
    return None if key is None else (key, np.uint32(rows.start))


def _batch_key(draws: Draws) -> jax.Array | None:
    if draws is None:
        return None
    return jax.random.fold_in(fold_names(draws[0], "/inference"), draws[1])


def _inferred(model: Layer, weights: _Pair, inputs: Any, draws: Draws) -> Any:
    if draws is not None:
        return infer(model, *weights, inputs, _batch_key(draws))[0]
    try:
        return infer(model, *weights, inputs)[0]
    except ValueError as error:
        if _runs_with_a_seed(model, weights, inputs):
            raise ValueError("the model draws at inference; pass seed=, such as seed=0") from error
        raise


def _runs_with_a_seed(model: Layer, weights: _Pair, inputs: Any) -> bool:
    try:
        traced_anew(_inferred, model, weights, inputs, _draws(key_from_seed(0), slice(0, 0)))
    except ValueError:
        return False
    return True


def _weights(params: Variables, state: Variables | None) -> _Pair:
    weights = for_device("params", params), for_device("state", state)
    return Devices.holding(weights).device_put(weights)


def _first_nan(outputs: Any) -> int | None:
    rows = [
        np.flatnonzero((a != a).reshape(len(a), -1).any(1))
        for a in jax.tree.leaves(outputs)
        if a.size
    ]
    return min((int(found[0]) for found in rows if found.size), default=None)


def _raise_the_cause(model: Layer, weights: _Pair, inputs: Any, draws: Draws, where: str) -> None:
    """Outside `jit`, a layer raises for an index or a length that is out of range."""
    try:
        _inferred(model, weights, inputs, draws)
    except ValueError as error:
        error.args = (f"{error} ({where} is the first to give NaN)",)
        raise


def _outputs(model: Layer, devices: Devices, weights: _Pair, inputs: Any, draws: Draws) -> Any:
    outputs, count = _inferred(model, weights, inputs, draws), count_examples("inputs", inputs)
    for leaf in jax.tree.leaves(outputs):
        if np.shape(leaf)[:1] != (count,):
            raise ValueError(
                f"predict needs outputs with the batch ({count}) first, got shape "
                f"{np.shape(leaf)}; call the model itself for other outputs"
            )
    return devices.constrain_replicated(outputs)


@slicing()
def _measured(
    model: Layer, measures: Measures, devices: Devices, weights: _Pair, batch: Any, draws: Draws
) -> Measured:
    inputs, targets = batch
    with devices.batch_axis(batch):
        outputs, count = _inferred(model, weights, inputs, draws), count_examples("data", batch)
    measures = bound(measures, weights[0], _batch_key(draws))
    return devices.constrain_replicated(measured(measures, outputs, targets, count))
