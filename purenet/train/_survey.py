"""What a model's layers ask of its training, noted while its `init` is traced."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from purenet.core import Path, Variables, leaves_by_path
from purenet.layers import Layer, Remat, Repeat, Scope
from purenet.layers.extend import LoRA, as_layer
from purenet.train._frozen import check_something_trains, without
from purenet.train._stacks import treats_copies_apart


@dataclasses.dataclass
class Survey:
    """A model makes its layers only as it runs, so call `init` first, and then `check`."""

    model: Layer
    is_drawn: bool
    """Whether training would start from the weights that `init` draws."""
    layers: dict[Path, Layer] = dataclasses.field(default_factory=dict)

    def init(self, key: jax.Array, x: Any) -> tuple[Variables, Variables]:
        """The model's own. It refuses a pretrained layer before it draws any weight."""
        if type(self.model).init is not Layer.init:
            self._note({(): self.model})
            return self.model.init(key, x)
        return _Noting(self.model, lambda layers: self._note(layers)).init(key, x)

    def check(self, optimizers: Sequence[Any], params: Variables, frozen: tuple[str, ...]) -> None:
        """Refuses a start from which training would run, but not as it is meant."""
        check_something_trains(frozen, params)
        if axes := self._stacked_axes(without(frozen, params)):
            for optimizer in optimizers:
                if not treats_copies_apart(optimizer, params, axes):
                    raise ValueError(
                        f"Repeat stacks the weights of its copies, as in {next(iter(axes))!r}, and "
                        "the optimizer would take each stack for one weight: it goes by a leaf's "
                        "norm or shape, as LAMB, Muon and a mask by ndim do. Write the copies as "
                        "pn.Sequential([layer] * count), or use an elementwise optimizer such as "
                        "optax.adamw, with masks that go by name"
                    )

    def _note(self, layers: dict[Path, Layer]) -> None:
        self.layers = layers
        for path, layer in self._all():
            if self.is_drawn and getattr(layer, "needs_params", False):
                what = f"the layer {'/'.join(path)!r}" if path else "the model"
                raise ValueError(
                    f"{what} is from pn.models.load or pn.lora, and without params it would train "
                    "from random weights; pass the params that came with it, or those of "
                    "model.init(key, x) if you mean to train from scratch"
                )

    def _stacked_axes(self, trained: Variables) -> dict[str, int]:
        """The number of `Repeat`s around each trained weight that lies in one."""
        repeats = {path for path, layer in self._all() if isinstance(layer, Repeat)}
        axes = {}
        for name, leaf in leaves_by_path(trained).items():
            path = tuple(name.split("/"))
            count = sum(path[:depth] in repeats for depth in range(len(path)))
            if count and leaf is not None:
                axes[name] = count
        return axes

    def _all(self) -> Iterator[tuple[Path, Layer]]:
        """A wrapper shares its path with the layer in it."""
        for path, layer in self.layers.items():
            yield path, layer
            while isinstance(layer, Remat | LoRA):
                layer = layer.model if isinstance(layer, LoRA) else as_layer(layer.layer)
                yield path, layer


class _Noting(Layer):
    """Runs a model in its own place, and hands `note` the layers that it has run, by path."""

    model: Layer
    note: Callable[[dict[Path, Layer]], None]

    @property
    def kind(self) -> str:
        return self.model.name or self.model.kind

    def forward(self, scope: Scope, x: Any) -> Any:
        y = self.model.forward(scope, x)
        self.note({(): self.model, **scope._call.owners})
        return y
