"""Tunes purenet's GPU kernels for the card at hand."""

import argparse
import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from purenet import kernels
from purenet.kernels._explain import tuning_target
from purenet.kernels._primitive import table_of
from purenet.kernels._settings import CARDS

_fused = functools.partial(kernels.conv_relu_pool, window=(2, 2))
_stem = functools.partial(kernels.conv, strides=2, padding=3)
_pool = functools.partial(kernels.max_pool, window=(3, 3), strides=2, padding=1)
# name: (the op, the shape of one example, the shapes of the weights)
LAYERS: dict[str, tuple[Callable[..., jax.Array], tuple[int, ...], Sequence[tuple[int, ...]]]] = {
    "pooled-1": (_fused, (28, 28, 1), [(3, 3, 1, 32), (32,)]),
    "pooled-2": (_fused, (14, 14, 32), [(3, 3, 32, 64), (64,)]),
    "wide-1": (functools.partial(_fused, window=None), (28, 28, 1), [(3, 3, 1, 32), (32,)]),
    "wide-2": (_fused, (28, 28, 32), [(3, 3, 32, 64), (64,)]),
    "resnet-stem": (_stem, (224, 224, 3), [(7, 7, 3, 64)]),
    "resnet-pool": (_pool, (112, 112, 64), []),
    **{
        f"resnet-{n}": (kernels.conv, (size, size, width), [(3, 3, width, width)])
        for n, (size, width) in enumerate([(56, 64), (28, 128), (14, 256), (7, 512)], 1)
    },
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m purenet.kernels", description=__doc__)
    tune = parser.add_subparsers(dest="command", required=True).add_parser(
        "tune",
        help="time the kernels and XLA, and write a table of the winners",
        description='Times tile sizes and XLA, and writes a table that "auto" then follows. An '
        "entry serves one op at exact shapes: for your own model, call purenet.kernels.tune.",
    )
    tune.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    tune.add_argument("--batch-sizes", nargs="+", type=int, default=[32, 128], metavar="N")
    tune.add_argument("--dtypes", nargs="+", choices=["float32", "bfloat16"], default=["float32"])
    tune.add_argument("--emulate", choices=CARDS, help="on a CPU, time this card's interpreter")
    options = parser.parse_args(arguments)
    if min(options.batch_sizes) < 1:
        tune.error("--batch-sizes must be at least 1")

    with kernels.emulate(options.emulate) if options.emulate else contextlib.nullcontext():
        try:
            table = table_of(tuning_target())
        except RuntimeError as error:
            parser.exit(1, f"{error}\n")
        wanted = itertools.product(options.layers, options.batch_sizes, options.dtypes)
        for name, batch, dtype in wanted:
            op, example, weights = LAYERS[name]
            x = jax.ShapeDtypeStruct((batch, *example), dtype)
            arrays = [x, *(jax.ShapeDtypeStruct(shape, "float32") for shape in weights)]
            choices = kernels.tune(functools.partial(_every_use, op), *arrays)
            print(f"{name} at batch {batch}, {dtype}\n{choices}\n", flush=True)
    print(f'"auto" now follows {table}; delete it to go back to the rule.')


def _every_use(op: Callable[..., jax.Array], *arrays: jax.Array) -> Any:
    """Inference, and training's forward and backward pass: each has ops of its own."""
    y, pull_back = jax.vjp(op, *arrays)
    return op(*arrays), y, pull_back(y)


if __name__ == "__main__":
    main()
