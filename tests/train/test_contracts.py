"""A step gives the right weights, or refuses by name."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import purenet as pn
from purenet.data.augment import Compose, Cutout, Flip, Shift
from tests.train.line import LINE, PARAMS, SGD, X, Y, fit_line, followed_by, weight
from tests.train.problems import IDENTITY, output_as_loss

KEY = jax.random.key(0)
LABELS = np.int32([0, 1, 0, 1])


def in_bfloat16(tree):
    return jax.tree.map(lambda a: jnp.asarray(a, jnp.bfloat16), tree)


def test_params_without_their_state_are_refused():
    params, _ = pn.BatchNorm().init(KEY, X)
    with pytest.raises(ValueError, match=r"'mean' would start anew; pass the state"):
        fit_line(model=pn.BatchNorm(), params=params)


def test_narrow_params_train_in_float32():
    result = fit_line(optax.adam(1e-3), params=in_bfloat16(PARAMS), epochs=100)
    assert weight(result) == pytest.approx(0.9017, abs=1e-4)
    assert weight(fit_line(params={"kernel": np.ones((1, 1), int)})) == pytest.approx(0.8)


def test_narrow_state_follows_in_float32_and_a_frozen_layer_keeps_its_type():
    model = pn.Sequential([pn.BatchNorm(), pn.Bias()])
    params, state = in_bfloat16(model.init(KEY, X))
    options = {"params": params, "state": state, "epochs": 100, "frozen": "bias_0"}
    result = fit_line(model=model, data=(100 * X, Y), **options)
    assert result.state["batch_norm_0"]["mean"].item() == pytest.approx(100 - 100 * 0.9**100)
    assert result.params["bias_0"]["bias"].dtype == jnp.bfloat16


@pytest.mark.parametrize(
    "options",
    [
        followed_by(pn.Cast("float16")),
        {"model": pn.Sequential([pn.Cast("float16"), LINE]), "params": None},
        {"data": (X.astype(np.float16), Y)},
    ],
)
def test_a_gradient_through_float16_is_refused(options):
    with pytest.raises(TypeError, match=r"passes through float16.*bfloat16"):
        fit_line(**options)


def test_float16_that_no_gradient_passes_through_is_fine():
    def rounded(x):
        return x + jax.lax.stop_gradient(x.astype("float16").astype("float32") - x)

    model = pn.Sequential([pn.Cast("float32"), LINE, rounded])
    result = fit_line(model=model, params={"dense_0": PARAMS}, data=(X.astype(np.float16), Y))
    assert weight(result) == pytest.approx(0.8)


def test_a_complex_weight_goes_downhill():
    class Size(pn.Layer):
        def forward(self, scope, x):
            return x * jnp.abs(scope.param("w", (), jax.nn.initializers.ones))

    result = fit_line(model=Size(), params={"w": np.complex64(1 + 1j)})
    assert result.params["w"].item() == pytest.approx(0.8 + 0.8j)


class Beside(pn.Layer):
    """The line, and a weight that it does not use."""

    def forward(self, scope, x):
        scope.param("other", (), jax.nn.initializers.zeros)
        return LINE.forward(scope, x)


DECAY_THEN_CLIP = optax.chain(optax.add_decayed_weights(0.1), optax.clip_by_global_norm(1), SGD)


@pytest.mark.parametrize(
    "optimizer",
    [
        DECAY_THEN_CLIP,
        optax.chain(optax.adamw(0.1, weight_decay=0.1), optax.clip_by_global_norm(0.05)),
        pytest.param(optax.contrib.dog(), marks=pytest.mark.slow),
        optax.contrib.schedule_free_adamw(0.1, weight_decay=0.1),
        pytest.param(
            optax.contrib.schedule_free_sgd(0.1, state_dtype=jnp.bfloat16), marks=pytest.mark.slow
        ),
        pytest.param(optax.lbfgs(), marks=pytest.mark.slow),
    ],
)
def test_frozen_weights_steer_nothing(optimizer):
    params = PARAMS | {"other": np.float32(100.1)}
    result = fit_line(optimizer, model=Beside(), params=params, frozen="other", epochs=3)
    assert result.params["other"] == np.float32(100.1)
    assert weight(result) == pytest.approx(weight(fit_line(optimizer, epochs=3)), abs=1e-6)
    assert optimizer is not DECAY_THEN_CLIP or weight(result) == pytest.approx(0.7)


class Remat(pn.Layer):
    cell: pn.Layer

    def forward(self, scope, x):
        params, state = scope.pure("cell", self.cell, x)
        train = scope.train and not scope.frozen
        y, state = jax.checkpoint(lambda *given: self.cell.apply(*given, train=train))(
            params, state, x
        )
        scope.update("cell", state)
        return y


CELL = pn.Sequential([pn.BatchNorm(name="norm"), pn.Bias()])


@pytest.mark.parametrize(
    ("model", "frozen", "loss"),
    [
        (Remat(CELL), "cell/norm", 5),
        (pn.Sequential([Remat(CELL, name="outer"), pn.Bias()]), "outer/cell", 5),
        pytest.param(Remat(Remat(CELL)), "cell/cell/norm", 5, marks=pytest.mark.slow),
        (Remat(CELL), "cell/bias_0", 1),
    ],
)
def test_a_child_under_a_transform_knows_what_is_frozen(model, frozen, loss):
    data = np.float32([[1], [3]]), Y[:2]
    result = fit_line(model=model, data=data, params=None, frozen=frozen)
    assert result.history[0]["loss"] == pytest.approx(loss, rel=1e-4)
    assert jax.tree.structure(result.state) == jax.tree.structure(model.init(KEY, X)[1])


def test_an_update_of_another_shape_is_refused():
    dpsgd = optax.contrib.dpsgd(0.1, 1e9, 0, 0)  # No clipping and no noise.
    data, params = (np.float32([[1, 0]]), Y[:1]), {"kernel": np.ones((2, 1))}
    with pytest.raises(ValueError, match=r"update of 'kernel' has shape \(1,\).*dpsgd"):
        fit_line(dpsgd, data, params=params)


def by_optax_alone(optimizer, steps, extras):
    def step(w, state):
        updates, state = optimizer.update(2 * w, state, w, **extras(w))
        return optax.apply_updates(w, updates), state

    w, step = np.float32(1), jax.jit(step)
    state = jax.jit(optimizer.init)(w)
    for _ in range(steps):
        w, state = step(w, state)
    return w.item()


UPHILL = optax.chain(optax.contrib.normalize(), optax.sgd(0.05))
PLATEAU = optax.chain(SGD, optax.contrib.reduce_on_plateau(patience=1, rtol=0.9))


@pytest.mark.parametrize(
    ("optimizer", "extras"),
    [
        (optax.contrib.sam(SGD, UPHILL), lambda w: {}),
        (optax.chain(optax.clip(9), optax.contrib.sam(SGD, UPHILL)), lambda w: {}),
        (
            optax.contrib.sam(SGD, UPHILL, opaque_mode=True),
            lambda w: {"grad_fn": lambda w, _: 2 * w},
        ),
        (optax.MultiSteps(PLATEAU, 2), lambda w: {"value": w**2}),
        (optax.MultiSteps(optax.adam(0.1), 2), lambda w: {}),
    ],
)
def test_optaxs_wrappers_give_what_they_give_alone(optimizer, extras):
    expected = by_optax_alone(optimizer, 6, extras)
    assert weight(fit_line(optimizer, epochs=6)) == pytest.approx(expected, rel=1e-5)


def test_a_schedule_free_optimizer_gives_its_evaluation_weights(tmp_path):
    def look(end):
        seen.append(pn.read_run(tmp_path).weights()[0]["kernel"].item())

    seen, options = [], {"validation": (X, Y), "run_dir": tmp_path, "on_epoch": look}
    result = fit_line(optax.contrib.schedule_free(SGD, 0.1), epochs=3, **options)
    assert weight(result) == seen[-1] == pytest.approx(0.6459, abs=1e-4)
    assert result.history[-1]["validation_loss"] == pytest.approx(0.4171, abs=1e-4)


def test_lookahead_is_refused():
    with pytest.raises(TypeError, match=r"optax\.lookahead.*average="):
        fit_line(optax.lookahead(SGD, 2, 0.5))


ZEROS = {"dense_0": {"kernel": np.zeros((1, 2)), "bias": np.zeros(2)}}
TAKES_LOGITS = "takes logits, but the model ends in a softmax"


def classifier(last):
    return pn.Sequential([pn.Dense(2), last])


def by_hand(x):
    return jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("last", "loss", "targets"),
    [
        (jax.nn.softmax, pn.losses.cross_entropy, LABELS),
        (jax.nn.sigmoid, pn.losses.CrossEntropy(label_smoothing=0.1), LABELS),
        (by_hand, optax.softmax_cross_entropy_with_integer_labels, LABELS),
        (jax.nn.softmax, lambda y, t: 2 * pn.losses.cross_entropy(y, t), LABELS),
        (lambda x: jax.nn.sigmoid(x)[:, 0], pn.losses.binary_cross_entropy, LABELS),
        (lambda x: 1 / (1 + jnp.exp(-x)), optax.sigmoid_binary_cross_entropy, np.eye(4, 2)),
        (lambda x: (jax.nn.softmax(x) + jax.nn.softmax(-x)) / 2, pn.losses.cross_entropy, LABELS),
        (lambda x: jnp.hstack([jax.nn.sigmoid(x)] * 2) + 1e-8, pn.losses.cross_entropy, LABELS),
        (pn.Sequential([jax.nn.softmax, pn.Dropout(0.1)]), pn.losses.cross_entropy, LABELS),
        (jax.nn.sigmoid, pn.losses.binary_accuracy, np.eye(4, 2)),
    ],
)
def test_probabilities_in_place_of_logits_are_refused(last, loss, targets):
    model, data = classifier(last), (X, targets)
    with pytest.raises(ValueError, match=TAKES_LOGITS):
        fit_line(model=model, loss=loss, data=data, params=ZEROS)


def test_evaluate_and_train_step_refuse_probabilities_too():
    model, loss, data = classifier(jax.nn.softmax), pn.losses.cross_entropy, (X, LABELS)
    start = pn.init_train_state(model, SGD, X, seed=0, params=ZEROS)
    with pytest.raises(ValueError, match=TAKES_LOGITS):
        pn.evaluate(model, ZEROS, data, metrics={"loss": loss})
    with pytest.raises(ValueError, match=TAKES_LOGITS):
        jax.eval_shape(lambda: pn.train_step(model, loss, SGD, start, data))


@pytest.mark.parametrize(
    ("last", "loss"),
    [
        (jax.nn.log_softmax, pn.losses.cross_entropy),
        (jax.nn.silu, pn.losses.cross_entropy),
        (lambda x: 30 * jax.nn.sigmoid(x), pn.losses.cross_entropy),
        (jax.nn.softmax, lambda y, t: pn.losses.cross_entropy(jnp.log(y), t)),
        (jax.nn.softmax, pn.losses.accuracy),
        (lambda x: (x, jax.nn.sigmoid(x)), lambda y, t: pn.losses.cross_entropy(y[0], t)),
    ],
)
def test_other_uses_of_a_softmax_or_a_sigmoid_are_fine(last, loss):
    score = pn.evaluate(classifier(last), ZEROS, (X, LABELS), metrics={"score": loss})["score"]
    assert score == pytest.approx(0.5 if loss is pn.losses.accuracy else np.log(2))


COUNTING = np.float32([1, 2, 3, 4])


@pytest.mark.parametrize("batch_size", [1, 2, 4])
@pytest.mark.parametrize(
    ("measure", "inputs"),
    [
        (lambda y, t: jax.nn.one_hot(t.astype(int) - 1, 4).T @ y, np.eye(4)),
        (lambda y, t: (y - t) ** 2, COUNTING[:, None]),
        (lambda y, t: ((y - t) ** 2).mean(-1), COUNTING[:, None]),
        (lambda y, t: ((y - t[:, None]) * t).mean(-1), COUNTING[:, None]),
    ],
    ids=["confusion matrix", "broadcast", "broadcast and mean", "weights"],
)
def test_a_measure_that_mixes_examples_is_refused_at_any_batch_size(measure, inputs, batch_size):
    data, message = (inputs, COUNTING), "must return a value for each example"
    with pytest.raises(ValueError, match=message):
        pn.evaluate(IDENTITY, {}, data, metrics={"m": measure}, batch_size=batch_size)
    with pytest.raises(ValueError, match=message):
        fit_line(model=IDENTITY, params=None, data=data, loss=measure, batch_size=batch_size)


def test_a_loss_that_takes_the_features_for_the_batch_is_refused():
    with pytest.raises(ValueError, match="takes another axis of that size for the batch"):
        pn.evaluate(IDENTITY, {}, (np.eye(4), COUNTING), metrics={"m": lambda y, t: y - t})


@pytest.mark.parametrize(
    ("model", "loss"),
    [
        (IDENTITY, lambda y, t: (y @ y.T).diagonal()),
        (IDENTITY, lambda y, t: ((y[:, 0, None] - y[None, :, 0]) * 0 + 1).mean(1)),
        (pn.Sequential([jnp.transpose]), lambda y, t: y.sum(0)),
        (pn.Sequential([lambda x: (x, jnp.ones(4))]), lambda y, t: y[0] @ y[1]),
        (pn.Sequential([lambda x: x.sum(1).reshape(4)]), lambda y, t: y * np.ones(4)),
        (IDENTITY, lambda y, t: y.sum(1) * np.ones(4)),
        (
            pn.Sequential([lambda x: (x[:, :3], jnp.ones((4, 3)))]),
            lambda y, t: 1 + 0 * y[0] @ y[1].T,
        ),
    ],
    ids=[
        "products",
        "pairs",
        "batch last",
        "an output without the batch",
        "one size",
        "weights",
        "codes",
    ],
)
def test_a_loss_may_look_at_the_whole_batch(model, loss):
    assert pn.evaluate(model, {}, (np.eye(4), COUNTING), metrics={"m": loss}) == {"m": 1}


@pytest.mark.parametrize(
    ("loss", "targets", "first"),
    [
        (pn.losses.cross_entropy, [0, -100], [-0.5, 0.5]),
        (pn.losses.CrossEntropy(), [0, -100], [-0.5, 0.5]),
        (pn.losses.CrossEntropy(label_smoothing=0.2), [0, -100], [-0.4, 0.4]),
        (pn.losses.cross_entropy, [[1, 0], [np.nan, np.nan]], [-0.5, 0.5]),
        (pn.losses.binary_cross_entropy, [[1, 0], [np.nan, -100]], [-0.25, 0.25]),
        (pn.losses.squared_error, [[1, 0], [np.nan, np.nan]], [-1, 0]),
        (pn.losses.huber_error, [[0.5, 0], [np.nan, np.nan]], [-0.25, 0]),
    ],
)
def test_a_masked_target_has_no_gradient(loss, targets, first):
    def masked(outputs):
        values = loss(outputs, np.array(targets))
        return jnp.where(jnp.array([True, False]), values, 0).sum(), values

    gradient, values = jax.jit(jax.grad(masked, has_aux=True))(np.zeros((2, 2), np.float32))
    np.testing.assert_allclose(gradient, [first, [0, 0]], rtol=1e-6)
    assert np.isnan(values).tolist() == [False, True]


@pytest.mark.parametrize("optimizer", [SGD, [SGD, SGD]])
def test_a_non_finite_validation_score_raises(optimizer):
    validation = np.float32([[1], [np.nan]]), Y[:2]
    with pytest.raises(pn.NonFiniteLossError, match="the validation loss is nan"):
        fit_line(optimizer, validation=validation, stop=pn.Stop(patience=3), epochs=None)


def test_an_infinite_weight_or_statistic_raises_unless_it_started_so():
    with pytest.raises(pn.NonFiniteLossError, match="'kernel' holds infinity"):
        fit_line(optax.sgd(1e38), (2 * X, Y))
    with pytest.raises(pn.NonFiniteLossError, match="'var' holds infinity"):
        fit_line(model=Tracked(), params=None, data=(1e30 * X, Y))
    result = fit_line(model=Beside(), params=PARAMS | {"other": -np.inf})
    assert (weight(result), result.params["other"]) == (pytest.approx(0.8), -np.inf)


class Tracked(pn.Layer):
    def forward(self, scope, x):
        scope.update("var", scope.state("var", (), jax.nn.initializers.ones) + (x**2).mean())
        return 0 * x


def test_predict_never_returns_nan_and_names_an_index_out_of_range():
    model, params = pn.Embed(5, 2), {"embedding": np.ones((5, 2))}
    tokens, message = np.int32([0, 1, 2, 7]), r"from 0 to 4, got 7.*example 3"
    with pytest.raises(ValueError, match=message):
        pn.predict(model, params, tokens, batch_size=2)
    with pytest.raises(ValueError, match=message):
        pn.evaluate(model, params, (tokens, None), metrics={"m": output_as_loss})
    with pytest.raises(ValueError, match="gives NaN for example 1"):
        pn.predict(LINE, PARAMS, np.float32([[1], [np.nan]]))


PICTURES = np.ones((4, 4, 6, 1), np.float32)


def fit_augmented(augment, targets):
    options = {"model": IDENTITY, "params": None, "loss": output_as_loss}
    return fit_line(data=(PICTURES, targets), augment=augment, **options)


@pytest.mark.parametrize(
    ("augment", "targets"),
    [
        (Flip(), PICTURES),
        (Shift(1), PICTURES[..., 0]),
        (Shift(1), PICTURES[:, 1:-1, 1:-1]),
        (lambda key, x: Compose([Cutout(1), Flip()])(key, x), {"mask": PICTURES[:, ::2, ::2]}),
    ],
)
def test_moving_pictures_without_their_masks_is_refused(augment, targets):
    with pytest.raises(ValueError, match=r"moves the 4x6 pictures.*would stay behind"):
        fit_augmented(augment, targets)


@pytest.mark.slow
def test_pictures_may_be_blanked_beside_masks_and_moved_beside_labels():
    assert fit_augmented(Cutout(1), PICTURES).history[0]["loss"] == pytest.approx(23 / 24)
    assert fit_augmented(Flip(), np.eye(4)).history[0]["loss"] == 1


@pytest.mark.parametrize("with_folder", [False, True])
def test_a_layer_may_draw_at_inference_too(with_folder, tmp_path):
    class Noise(pn.Layer):
        def forward(self, scope, x):
            return x + 0 * jax.random.normal(scope.key(), x.shape)

    result = fit_line(**followed_by(Noise()), run_dir=tmp_path if with_folder else None)
    assert weight(result) == pytest.approx(0.8)


def test_batch_norm_with_one_value_in_every_batch_is_refused():
    with pytest.raises(ValueError, match=r"BatchNorm gets a single value.*raise batch_size"):
        fit_line(model=pn.BatchNorm(), params=None, batch_size=1)
