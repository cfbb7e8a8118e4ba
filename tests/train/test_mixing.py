"""What `MixUp` and `CutMix` take the targets for in training."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import purenet as pn
from purenet.data.augment import Compose, CutMix, Flip, MixUp

IMAGES = np.zeros((4, 2, 2, 1), np.float32)
LOGITS = np.float32([0, 1, 2])
SURPRISES = np.log(np.exp(LOGITS).sum()) - LOGITS
IGNORING = pn.losses.CrossEntropy(ignore_label=255)
STILL = optax.sgd(0.0)


def model(images):
    return jnp.broadcast_to(LOGITS, (len(images), 3))


def pinball(outputs, targets):
    error, quantiles = targets.reshape(-1, 1) - outputs, np.float32([[0.1, 0.5, 0.9]])
    return jnp.maximum(quantiles * error, (quantiles - 1) * error)


def wrapped(loss):
    return lambda outputs, targets: loss(outputs, targets)


def fitted_loss(loss, data, mix):
    return pn.fit(model, loss, STILL, data, batch_size=4, epochs=1, augment=mix).history[0]["loss"]


def step_loss(loss, targets, mix):
    def step(targets):
        start = pn.init_train_state(model, STILL, IMAGES, seed=0)
        return pn.train_step(model, loss, STILL, start, (IMAGES, targets), augment=mix)[1]["loss"]

    return float(jax.jit(step)(targets))


@pytest.mark.parametrize(
    ("mix", "shape", "value"),
    [(MixUp(), (4, 1), 7.5), pytest.param(CutMix(), (4,), 2.0, marks=pytest.mark.slow)],
)
def test_float_targets_stay_values_beside_three_quantiles(mix, shape, value):
    expected = np.mean([0.1 * value, 0.5 * (value - 1), 0.9 * (value - 2)])
    assert fitted_loss(pinball, (IMAGES, np.full(shape, value)), mix) == pytest.approx(expected)


@pytest.mark.parametrize(
    "loss",
    [wrapped(pn.losses.cross_entropy), optax.softmax_cross_entropy, wrapped(IGNORING)],
    ids=["wrapped", "of rows only", "ignoring another"],
)
@pytest.mark.parametrize(
    ("mix", "labels"),
    [
        (MixUp(), np.int32([0, 1, 3, 2])),
        (Compose([Flip(), CutMix(num_classes=3)]), np.int8([0, 1, -1, 2])),
        (MixUp(), np.float32([[0], [1], [1.5], [2]])),
    ],
    ids=["3", "-1", "1.5"],
)
def test_a_label_that_names_no_class_is_refused_under_any_loss(loss, mix, labels):
    with pytest.raises(ValueError, match=rf"0 to 2, but example 2 has label {labels.flat[2]};"):
        fitted_loss(loss, (IMAGES, labels), mix)


@pytest.mark.slow
def test_a_source_is_refused_where_its_bad_label_is_read():
    source = [(IMAGES[0], label) for label in (0, 1, 2, 0, 1, 2, 0, 3)]
    with pytest.raises(ValueError, match=r"has label 3.*this example is data\[7\]"):
        fitted_loss(wrapped(pn.losses.cross_entropy), source, MixUp())


def test_float_class_numbers_are_classes_and_a_wrapped_loss_may_ignore_some():
    data = IMAGES, np.float32([1, 255, 1, 255])
    assert fitted_loss(wrapped(IGNORING), data, MixUp()) == pytest.approx(SURPRISES[1])


def test_a_compiled_step_of_your_own_gives_nan_for_such_a_label():
    assert np.isnan(step_loss(IGNORING, np.int32([0, 255, 3, 2]), MixUp()))


@pytest.mark.slow
def test_labels_whose_values_are_known_are_checked_in_a_step_and_under_jit():
    start, key = pn.init_train_state(model, STILL, IMAGES, seed=0), jax.random.key(0)
    with pytest.raises(ValueError, match="example 2 has label 3"):
        pn.train_step(
            model, IGNORING, STILL, start, (IMAGES, np.int32([0, 1, 3, 2])), augment=MixUp()
        )
    labels = jnp.asarray(np.int32([-100, -100, 1, 2]))
    assert jax.eval_shape(lambda: MixUp(num_classes=3)(key, IMAGES, labels))[1].shape == (4, 3)


def poisson(outputs, counts):
    return jnp.exp(outputs) - counts * outputs


@pytest.mark.parametrize(
    "loss",
    [
        pinball,
        poisson,
        lambda outputs, counts: -jax.scipy.stats.poisson.logpmf(counts, jax.nn.softplus(outputs)),
        lambda outputs, counts: jnp.square(jnp.log1p(counts) - outputs),
        lambda outputs, counts: poisson(jax.nn.logsumexp(outputs, -1, keepdims=True), counts),
    ],
    ids=["pinball", "Poisson", "logpmf", "of logarithms", "of summed rates"],
)
def test_integers_that_the_loss_takes_for_values_are_refused(loss):
    with pytest.raises(ValueError, match="convert them to float32"):
        fitted_loss(loss, (IMAGES, np.int32([[0], [1], [2], [2]])), MixUp())


@pytest.mark.slow
def test_counts_as_floats_stay_values_under_a_poisson_loss():
    found = fitted_loss(poisson, (IMAGES, np.full((4, 1), 2.0)), MixUp())
    assert found == pytest.approx(np.mean(np.exp(LOGITS) - 2 * LOGITS))


@pytest.mark.parametrize("labels", [np.int32([[1]] * 4), np.float32([1] * 3), np.int32([1])])
@pytest.mark.parametrize(
    "loss",
    [
        lambda outputs, rows: rows * (jax.nn.logsumexp(outputs, -1, keepdims=True) - outputs),
        lambda outputs, rows: jnp.square(jax.nn.softmax(outputs) - rows),
    ],
    ids=["cross-entropy", "Brier"],
)
def test_a_loss_of_your_own_gets_rows_though_the_labels_would_broadcast(loss, labels):
    def step(batch):
        start = pn.init_train_state(model, STILL, IMAGES, seed=0)
        return pn.train_step(model, noting, STILL, start, batch, augment=MixUp())

    def noting(outputs, rows):
        shapes.append(rows.shape)
        return loss(outputs, rows)

    shapes = []
    jax.eval_shape(step, (IMAGES[: len(labels)], labels))
    assert (len(labels), 3) in shapes


def test_outside_training_only_a_negative_label_stands_for_none():
    mix, key = MixUp(num_classes=3), jax.random.key(0)
    rows = jax.jit(mix)(key, IMAGES, np.int32([-100, -100, 1, 3]))[1]
    assert rows[1].tolist() == [0, 0, 0]
    assert np.isnan(rows).all(1).tolist() == [True, False, False, True]
