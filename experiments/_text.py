"""What an experiment prints before and after training."""

import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

import purenet as pn
from experiments._command import UsageError
from experiments._record import CURVES_FILE, RESULT_FILE


def heading(settings: dict[str, Any], data: pn.data.Dataset) -> str:
    lines = {name.replace("_", " "): value for name, value in settings.items()}
    lines["data"] = data.source
    lines["examples"] = f"{len(data.train[1]):,} to train, {len(data.test[1]):,} to test"
    return "\n".join(f"{name:<15}{value}" for name, value in lines.items())


def summary(model: pn.Sequential, inputs: np.ndarray) -> str:
    """A table of the layers, with the shape of one example after each."""
    x = jax.ShapeDtypeStruct((1, *inputs.shape[1:]), inputs.dtype)
    try:
        params, state = jax.eval_shape(model.init, jax.random.key(0), x)
    except ValueError as error:
        raise UsageError(
            f"the model does not fit pictures of shape {inputs.shape[1:]}: {error}"
        ) from None
    rows = [("layer", "output", "parameters"), ("input", _shape(x), "")]
    with pn.kernels.implementation("xla"):  # Shapes are the same for all kernels.
        for name, layer in model.children.items():
            own = params.get(name, {})
            x = jax.eval_shape(layer, own, x, state=state.get(name))
            rows.append((name, _shape(x), _count(own) if own else ""))
    rows.append(("total", "", _count(params)))
    return "\n".join(f"{name:<15}{shape:<15}{count:>10}".rstrip() for name, shape, count in rows)


def title(record: dict[str, Any]) -> str:
    return (
        f"{record['recipe']}, seed {record['seed']}, trained on {record['train_examples']:,} "
        f"examples: {record['test_accuracy']:.2%} right on {record['test_examples']:,} test "
        f"examples\n{record['data']}"
    )


def outcome(record: dict[str, Any], folder: Path) -> str:
    lines = ["test image  label  predicted  confidence"]
    for index, guess in enumerate(record["predictions"]):
        mark = "" if guess["predicted"] == guess["label"] else "  wrong"
        lines.append(
            f"{index:>10}  {guess['label']:>5}  {guess['predicted']:>9}  "
            f"{guess['confidence']:>10.2%}{mark}"
        )
    caveat = " of the bundled SAMPLE, not of full MNIST" if record["data_fallback"] else ""
    totals = {
        "test accuracy": (
            f"{record['test_accuracy']:.2%} on {record['test_examples']:,} examples{caveat}"
        ),
        "training": f"{record['train_seconds']:.1f} s",
        "compiling": f"{record['compile_seconds']:.1f} s",
        "weights sha256": record["weights_sha256"],
        "result": folder / RESULT_FILE,
        "curves": folder / CURVES_FILE,
    }
    return "\n".join([*lines, "", *(f"{name:<15}{value}" for name, value in totals.items())])


def _shape(x: jax.ShapeDtypeStruct) -> str:
    return " x ".join(map(str, x.shape[1:]))


def _count(params: Any) -> str:
    return f"{sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params)):,}"
