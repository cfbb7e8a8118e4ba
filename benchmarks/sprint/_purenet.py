"""The experiment's own recipe, with a whole call of `fit` in each turn."""

import itertools

import jax

import purenet as pn
from benchmarks._machine import jax_facts
from benchmarks._worker import Turns
from benchmarks.sprint import _digits
from experiments._images import Profile
from experiments.recipes import CNN_RECIPES


def run(turns: Turns, *, file: str, kernels: str) -> None:
    train, test = _digits.read(file)
    recipe = CNN_RECIPES["sprint"].fitted_to(Profile.of(train[0], "0123456789"))
    optimizer = recipe.optimizer(recipe, -(-len(train[1]) // recipe.batch_size))
    on_device, metrics = jax.device_put(train), {"accuracy": pn.losses.accuracy}
    turns.start()
    with pn.kernels.implementation(kernels):
        for turn in itertools.count():
            result = pn.fit(
                recipe.model,
                recipe.loss,
                optimizer,
                on_device,
                batch_size=recipe.batch_size,
                epochs=recipe.epochs,
                seed=_digits.seed_of(turn),
                progress=False,
            )
            seconds = turns.stop()
            scores = pn.evaluate(recipe.model, result.params, test, metrics=metrics)
            turns.report(seconds, jax_facts("purenet"), **scores)
