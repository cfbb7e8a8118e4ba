"""The classifier that a finished run has left in its folder."""

import dataclasses
from pathlib import Path
from typing import Self

import numpy as np
from scipy import special

import purenet as pn
from experiments import mnist_lstm, mnist_mlp, recipes
from experiments._images import Profile
from purenet.program import StoredRun, UsageError, find_finished, warn

_RECIPES = {
    "mnist_cnn": recipes.CNN_RECIPES,
    "mnist_lstm": mnist_lstm.RECIPES,
    "mnist_mlp": mnist_mlp.RECIPES,
}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Trained:
    run: StoredRun
    profile: Profile
    model: pn.Layer
    weights: tuple[pn.Variables, pn.Variables]

    @classmethod
    def load(cls, folder: Path) -> Self:
        run = find_finished(folder.expanduser())
        if run.grid:
            raise UsageError(
                f"{run.folder} holds several runs; name one, such as {run.run_folders[0]}"
            )
        if "pictures" not in run.notes:
            raise UsageError(f"{run.folder} is a run of {run.experiment}, which takes no pictures")
        model = _classifier(run, profile := Profile.from_notes(run.notes))
        try:
            weights = pn.read_run(run.folder).weights()
        except (ValueError, OSError) as error:
            raise UsageError(f"cannot read the weights of {run.folder}: {error}") from None
        if not run.finished:
            warn(
                f"{run.folder} has not finished its further epochs, so the weights are those with "
                f"which it finished {run.flags['epochs']}."
            )
        return cls(run=run, profile=profile, model=model, weights=weights)

    def probabilities(self, images: np.ndarray) -> np.ndarray:
        """images: (count, *profile.shape), float32 in [0, 1] -> (count, classes)."""
        try:
            logits = pn.predict(self.model, self.weights[0], images, state=self.weights[1])
        except ValueError as error:
            raise UsageError(f"the run cannot answer: {error}") from None
        return special.softmax(logits.astype(np.float64), -1)


def _classifier(run: StoredRun, profile: Profile) -> pn.Layer:
    if run.experiment not in _RECIPES:
        raise UsageError(f"{run.folder} is a run of {run.experiment}, not of {', '.join(_RECIPES)}")
    if (recipe := _RECIPES[run.experiment].get(run.flags["recipe"])) is None:
        raise UsageError(f"{run.folder} is of a recipe that this version lacks; upgrade purenet")
    return recipe.fitted_to(profile).classifier
