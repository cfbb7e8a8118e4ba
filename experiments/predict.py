"""Give the class and the confidence of a finished run for your pictures, or for a CSV of pixels."""

from typing import Any

import purenet as pn
from experiments import mnist_lstm, mnist_mlp, recipes
from purenet.program import UsageError, predicting
from purenet.program.pictures import Profile

_RECIPES = {
    "mnist_cnn": recipes.CNN_RECIPES,
    "mnist_lstm": mnist_lstm.RECIPES,
    "mnist_mlp": mnist_mlp.RECIPES,
}


def classifier(run: Any, profile: Profile) -> pn.Layer:
    if run.experiment not in _RECIPES:
        raise UsageError(f"{run.folder} is a run of {run.experiment}, not of {', '.join(_RECIPES)}")
    if (recipe := _RECIPES[run.experiment].get(run.flags["recipe"])) is None:
        raise UsageError(f"{run.folder} is of a recipe that this version lacks; upgrade purenet")
    return recipe.fitted_to(profile).classifier


if __name__ == "__main__":
    predicting.command(classifier)
