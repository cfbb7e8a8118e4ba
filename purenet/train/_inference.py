"""`evaluate` and `predict`. Both send one batch at a time to the device, so memory stays flat."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from purenet.core import (
    Examples,
    Program,
    Variables,
    as_examples,
    as_inputs,
    check_count,
    count_examples,
    for_device,
    slices,
)
from purenet.layers import Layer
from purenet.layers.extend import as_layer
from purenet.train._compile import program
from purenet.train._contracts import Forward
from purenet.train._devices import Devices, examples_off_mesh
from purenet.train._measures import Measure, Measures, checked_targets, named_measures, per_example

Weights = tuple[Variables, Variables | None]


def evaluate(
    model: Layer,
    params: Variables,
    data: Any,
    *,
    metrics: Mapping[str, Measure],
    state: Variables | None = None,
    batch_size: int = 256,
    deterministic: bool = True,
) -> dict[str, float]:
    """The mean of each metric over `data`, which is as in `fit`, at inference. A loss is a metric.

    pn.evaluate(model, params, data.test, metrics={"accuracy": pn.losses.accuracy})
    """
    model, measures = as_layer(model), named_measures(metrics)
    if not measures:
        raise ValueError("metrics is empty; pass one such as {'accuracy': pn.losses.accuracy}")
    check_count("batch_size", batch_size)
    weights, examples = _weights(params, state), examples_off_mesh(as_examples("data", data))
    examples = checked_for_inference(examples, model, weights, measures, batch_size)
    scorer = Scorer(model, measures, Devices(), batch_size=batch_size, deterministic=deterministic)
    return scorer.means(weights, examples)


def predict(
    model: Layer,
    params: Variables,
    inputs: Any,
    *,
    state: Variables | None = None,
    batch_size: int = 256,
    deterministic: bool = True,
) -> Any:
    """The model's outputs at inference, as NumPy arrays: logits stay logits.

    `inputs` is a pytree of arrays, or a source as in `fit`, whose items may lack their targets.

    Raises:
        ValueError: an output is NaN, which would pass for class 0 in an `argmax`.
    """
    check_count("batch_size", batch_size)
    model, weights, outputs = as_layer(model), _weights(params, state), None
    examples = examples_off_mesh(as_inputs("inputs", inputs))
    forward = program(functools.partial(_outputs, model), deterministic=deterministic)
    for rows in slices(examples.count, batch_size):
        batch = examples.read(rows)
        found = jax.device_get(forward(*weights, batch))
        if (row := _first_nan(found)) is not None:
            _raise_the_cause(model, weights, batch, rows.start + row)
            raise ValueError(
                f"the model gives NaN for example {rows.start + row}; look for NaN or huge values "
                "in its inputs and in the weights; pn.first_nan names the layer"
            )
        if outputs is None:
            outputs = jax.tree.map(
                lambda a: np.empty((examples.count, *a.shape[1:]), a.dtype), found
            )
        for whole, part in zip(jax.tree.leaves(outputs), jax.tree.leaves(found), strict=True):
            whole[rows] = part
    return outputs


def checked_for_inference(
    examples: Examples, model: Layer, weights: Any, measures: Measures, batch_size: int
) -> Examples:
    rows = min(batch_size, examples.count)
    forward = Forward(lambda w, x: model(w[0], x, state=w[1]), weights, examples.shapes(rows), rows)
    examples = checked_targets(examples, measures, forward.outputs, rows)
    forward.check_measures(measures)
    return examples


class Scorer:
    """`evaluate`, for arguments that have been checked. It traces the model only once."""

    def __init__(
        self,
        model: Layer,
        measures: Measures,
        devices: Devices,
        *,
        batch_size: int,
        deterministic: bool,
    ) -> None:
        self._model, self._names = model, list(dict(measures))
        self._devices, self._batch_size = devices, batch_size
        measured = functools.partial(_measured, model, measures, devices)
        self._program: Program = program(measured, deterministic=deterministic)

    def means(
        self, weights: Weights, examples: Examples, between: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        """It calls `between` after each batch."""
        devices, totals = self._devices, np.zeros(len(self._names))
        placed = devices.everywhere(weights)
        for rows in slices(examples.count, self._batch_size):
            size = rows.stop - rows.start
            share = devices.share(size)
            batch = examples.read(slice(rows.start + share.start, rows.start + share.stop))
            values = jax.device_get(self._program(*placed, devices.spread(batch, size, axis=0)))
            if not np.isnan(totals).any() and (row := _first_nan(values)) is not None:
                inputs = examples.read(rows)[0]
                _raise_the_cause(self._model, devices.here(weights), inputs, rows.start + row)
            totals += [value.sum(dtype=np.float64) for value in values]
            between()
        return dict(zip(self._names, (totals / examples.count).tolist(), strict=True))


def _weights(params: Variables, state: Variables | None) -> Weights:
    return jax.device_put((for_device("params", params), for_device("state", state)))


def _first_nan(outputs: Any) -> int | None:
    rows = [
        np.flatnonzero((a != a).reshape(len(a), -1).any(1))
        for a in jax.tree.leaves(outputs)
        if a.size
    ]
    return min((int(found[0]) for found in rows if found.size), default=None)


def _raise_the_cause(model: Layer, weights: Weights, inputs: Any, row: int) -> None:
    """Outside `jit`, a layer raises for an index or a length that is out of range."""
    try:
        model(weights[0], inputs, state=weights[1])
    except ValueError as error:
        error.args = (f"{error} (example {row} is the first to give NaN)",)
        raise


def _outputs(model: Layer, params: Variables, state: Variables | None, inputs: Any) -> Any:
    outputs, count = model(params, inputs, state=state), count_examples("inputs", inputs)
    for leaf in jax.tree.leaves(outputs):
        if np.shape(leaf)[:1] != (count,):
            raise ValueError(
                f"predict needs outputs with the batch ({count}) first, got shape "
                f"{np.shape(leaf)}; call the model itself for other outputs"
            )
    return outputs


def _measured(
    model: Layer,
    measures: Measures,
    devices: Devices,
    params: Variables,
    state: Variables | None,
    batch: Any,
) -> list[jax.Array]:
    inputs, targets = batch
    with devices.sharing(batch):
        outputs, count = model(params, inputs, state=state), count_examples("data", batch)
    return devices.whole([per_example(name, f, outputs, targets, count) for name, f in measures])
