import jax
import numpy as np
import optax
import pytest

import purenet as pn
from tests.train.problems import IDENTITY, SGD, output_as_loss

MODEL = pn.Sequential([pn.Sequential([pn.Dense(3), pn.BatchNorm()], name="body"), pn.Dense(1)])
X = np.random.default_rng(0).normal(3, 1, (8, 2)).astype(np.float32)
DATA = X, X[:, :1]


def fit(optimizer=SGD, **options):
    return pn.fit(
        MODEL, pn.losses.squared_error, optimizer, DATA, batch_size=8, epochs=2, **options
    )


def test_frozen_weights_and_statistics_stay_even_under_weight_decay():
    params, state = MODEL.init(jax.random.key(0), X)
    result = fit(optax.adamw(0.1, weight_decay=0.5), frozen=["body", "dense_0/kernel"])
    kept = jax.tree.map(np.array_equal, (result.params, result.state), (params, state))
    assert not kept[0]["dense_0"].pop("bias")
    assert jax.tree.all(kept)
    # So the frozen BatchNorm has normalized by its running statistics, as at inference.
    at_inference = np.square(pn.predict(MODEL, params, X, state=state) - DATA[1]).mean()
    assert result.step_losses[0] == pytest.approx(float(at_inference), rel=1e-5)


@pytest.mark.parametrize("path", ["body/dense", "bod"])
def test_a_path_that_matches_nothing_is_refused_with_the_near_ones(path):
    with pytest.raises(ValueError, match=rf"frozen names '{path}'.*nearest: body"):
        fit(frozen=path)


def noise(key, inputs):
    return inputs + jax.random.uniform(key)


def test_augmentation_is_a_function_of_seed_and_step_and_spares_validation():
    def draws(**options):
        data = np.zeros(4, np.float32), None
        options = {"batch_size": 1, "epochs": 2, "validation": data} | options
        result = pn.fit(IDENTITY, output_as_loss, SGD, data, augment=noise, **options)
        assert result.history[-1]["validation_loss"] == 0
        return result.step_losses.tolist()

    assert len({*draws(), *draws(seed=1)}) == 16
    assert draws() == draws(shuffle=False, steps_per_dispatch=3)


def fit_cropped(loss):
    augment = pn.data.augment
    crop = augment.Compose([augment.RandomResizedCrop(2)], targets="mask", mask_fill=255)
    model = pn.Sequential([pn.Flatten(), pn.Dense(12), pn.Reshape((2, 2, 3))])
    data = np.zeros((5, 4, 4, 1), np.float32), np.ones((5, 4, 4), np.uint8)
    return pn.fit(model, loss, optax.sgd(0.1), data, batch_size=5, epochs=1, augment=crop)


@pytest.mark.slow
def test_a_model_is_made_for_cropped_images_and_the_masks_fill_is_checked():
    result = fit_cropped(pn.losses.CrossEntropy(ignore_label=255))
    assert result.history[0]["loss"] == pytest.approx(np.log(3))
    with pytest.raises(ValueError, match=r"mask_fill does not suit loss.*label 255"):
        fit_cropped(pn.losses.cross_entropy)
