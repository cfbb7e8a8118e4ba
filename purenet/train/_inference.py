"""`evaluate` and `predict`. Both send one batch at a time to the device, so memory stays flat."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from purenet.layers import Layer
from purenet.layers._checks import check_count
from purenet.layers._layer import as_layer
from purenet.layers._variables import Variables
from purenet.train._compile import jitted
from purenet.train._devices import Devices
from purenet.train._examples import count_examples, slices
from purenet.train._measures import Measure, Measures, checked_targets, named_measures, per_example
from purenet.train._reading import Arrays, Examples, as_examples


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
    weights, examples = (params, state), as_examples("data", data)
    return mean_measures(
        model,
        weights,
        checked_targets("data", examples, model, weights, measures, batch_size),
        measures,
        batch_size=batch_size,
        deterministic=deterministic,
        devices=Devices(),
    )


def predict(
    model: Layer,
    params: Variables,
    inputs: Any,
    *,
    state: Variables | None = None,
    batch_size: int = 256,
    deterministic: bool = True,
) -> Any:
    """The model's outputs at inference, as NumPy arrays: logits stay logits."""
    check_count("batch_size", batch_size)
    model, count = as_layer(model), count_examples("inputs", inputs)
    params, state = jax.device_put((params, state))
    forward, outputs = jitted(_outputs, deterministic=deterministic), None
    for rows in slices(count, batch_size):
        batch = forward(model, params, state, Arrays(inputs, count).read(rows))
        if outputs is None:
            outputs = jax.tree.map(lambda a: np.empty((count, *a.shape[1:]), a.dtype), batch)
        for whole, part in zip(jax.tree.leaves(outputs), jax.tree.leaves(batch), strict=True):
            whole[rows] = part
    return outputs


def mean_measures(
    model: Layer,
    weights: tuple[Variables, Variables | None],
    examples: Examples,
    measures: Measures,
    *,
    batch_size: int,
    deterministic: bool,
    devices: Devices,
    fingerprints: tuple[str, ...] = (),
    between: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """`evaluate`, for arguments that have been checked. It calls `between` after each batch."""
    weights = devices.everywhere(weights)
    measure, totals = jitted(_measured, deterministic=deterministic), np.zeros(len(measures))
    for rows in slices(examples.count, batch_size):
        size = rows.stop - rows.start
        share = devices.share(size)
        batch = examples.read(slice(rows.start + share.start, rows.start + share.stop))
        values = measure(
            (model, measures, devices, fingerprints), *weights, devices.spread(batch, size, axis=0)
        )
        totals += [np.asarray(value).sum(dtype=np.float64) for value in values]
        between()
    return dict(zip(dict(measures), (totals / examples.count).tolist(), strict=True))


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
    static: tuple[Layer, Measures, Devices, Any],
    params: Variables,
    state: Variables | None,
    batch: Any,
) -> list[jax.Array]:
    (model, measures, devices, _), (inputs, targets) = static, batch
    with devices.sharing(batch):
        outputs, count = model(params, inputs, state=state), count_examples("data", batch)
    return devices.whole([per_example(name, f, outputs, targets, count) for name, f in measures])
