"""The classifier that a finished run has left in its folder."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np

import purenet as pn
from experiments import _earlier, mnist_cnn, mnist_lstm, mnist_mlp
from experiments._classification import Classification, softmax
from experiments._command import UsageError, warn
from experiments._recipe import Profile

_EXPERIMENTS: list[type[Classification]] = [
    mnist_cnn.Experiment,
    mnist_lstm.Experiment,
    mnist_mlp.Experiment,
]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Trained:
    classes: tuple[str, ...]
    picture_shape: tuple[int, int, int]
    """Height, width and channels."""
    data: str
    """A description of what it was trained on."""
    mnist_form: bool
    """Whether the training pictures were light, centred figures on black, 28 x 28 x 1."""
    model: pn.Layer = dataclasses.field(repr=False)
    """From pictures to logits."""
    params: Any = dataclasses.field(repr=False)
    state: Any = dataclasses.field(repr=False)

    def probabilities(self, pictures: np.ndarray) -> np.ndarray:
        """pictures: (count, *picture_shape), float32 in [0, 1] -> (count, classes)."""
        if pictures.shape[1:] != self.picture_shape:
            raise UsageError(
                f"this run takes pictures of shape {self.picture_shape}, not {pictures.shape[1:]}"
            )
        try:
            return softmax(pn.predict(self.model, self.params, pictures, state=self.state))
        except ValueError as error:
            raise UsageError(f"the run cannot answer: {error}") from None


def load(run_folder: str | os.PathLike[str]) -> Trained:
    """Raises UsageError unless the folder holds a finished run of an experiment on pictures."""
    earlier = _earlier.read_finished(Path(run_folder).expanduser())
    if earlier.flags.get("seeds"):
        raise UsageError(
            f"{earlier.folder} holds a run for each of several seeds; "
            f"name one, such as {earlier.run_folders[0]}"
        )
    recipes = next((job.recipes for job in _EXPERIMENTS if job.name == earlier.experiment), None)
    if recipes is None:
        raise UsageError(
            f"{earlier.folder} is a run of {earlier.experiment}, which takes no pictures"
        )
    if (recipe := recipes.get(earlier.flags["recipe"])) is None:
        raise UsageError(
            f"{earlier.folder} is a run of the recipe {earlier.flags['recipe']!r}, which this "
            "version does not have; upgrade purenet"
        )
    stored: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in earlier.notes["pictures"].items()
        if name in Profile.__dataclass_fields__
    }
    profile = Profile(**stored)
    try:
        params, state = pn.read_run(earlier.folder).weights()
    except (ValueError, OSError) as error:
        raise UsageError(f"cannot read the weights of {earlier.folder}: {error}") from None
    if not earlier.finished:
        warn(
            f"{earlier.folder} has not finished its further epochs, so the weights are those with "
            f"which it finished {earlier.flags['epochs']}."
        )
    return Trained(
        classes=profile.classes,
        picture_shape=profile.shape,
        data=earlier.notes["data"],
        mnist_form=profile.mnist_form,
        model=recipe.fitted_to(profile).classifier,
        params=params,
        state=state,
    )
