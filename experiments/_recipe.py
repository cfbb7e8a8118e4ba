"""`Recipe`: a network for images, and how it is trained."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import optax

import purenet as pn

if TYPE_CHECKING:
    from experiments._images import Profile


def _adam(recipe: "Recipe", steps_per_epoch: int) -> optax.GradientTransformation:
    return optax.adam(recipe.learning_rate)


def _unchanged(value: Any, *_: Any) -> Any:
    return value


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    model: pn.Sequential
    """Its last Dense layer gets one output a class."""
    batch_size: int
    epochs: int | None
    """None leaves it to `stop`."""
    learning_rate: float = 1e-3
    optimizer: Callable[["Recipe", int], Any] = _adam
    """From the recipe, after the flags, and the steps in an epoch: an optimizer or a ladder."""
    fixed_epochs: bool = False
    """Whether the optimizer's schedule spans the epochs, so that a resumed run must keep them."""
    loss: Callable[[Any, Any], jax.Array] = pn.losses.cross_entropy
    shuffle: bool = True
    drop_remainder: bool = False
    augment: Callable[[jax.Array, Any], Any] | None = None
    average: float | None = None
    """The decay of a moving average of the weights, which is then the result."""
    stop: pn.Stop | None = None
    validation_share: float | None = None
    """The last part of the training set, held out to validate. `stop` needs one, since nothing
    may be chosen by the test set."""
    inputs: Callable[[Any], Any] = _unchanged
    """From a batch of images, the model's inputs."""
    one_hot: bool = False
    """Whether the loss takes rows of zeros and a one, in place of class numbers."""
    logits: Callable[[jax.Array], jax.Array] = _unchanged
    """From the model's outputs, scores whose softmax is the probability of each class."""
    adapt: Callable[["Recipe", "Profile"], "Recipe"] = _unchanged
    """Changes whatever else depends on the data, such as a layer that normalizes it."""

    def __post_init__(self) -> None:
        if self.stop is not None and self.validation_share is None:
            raise ValueError("a recipe with stop needs a validation_share, such as 0.1")

    def fitted_to(self, profile: "Profile") -> "Recipe":
        """The recipe for these images. Layers follow their size and channels by themselves."""
        recipe = self.adapt(self, profile)
        layers: list[Any] = list(recipe.model.layers)
        last = max(index for index, layer in enumerate(layers) if isinstance(layer, pn.Dense))
        layers[last] = dataclasses.replace(layers[last], features=len(profile.classes))
        return dataclasses.replace(recipe, model=pn.Sequential(layers))

    @property
    def classifier(self) -> pn.Layer:
        """The model as a function from images to logits. It takes the model's weights."""
        return _Classifier(self.model, self.inputs, self.logits)


class _Classifier(pn.Layer):
    model: pn.Layer
    inputs: Callable[[Any], Any]
    logits: Callable[[jax.Array], jax.Array]

    def forward(self, scope: pn.Scope, x: Any) -> jax.Array:
        return self.logits(self.model.forward(scope, self.inputs(x)))
