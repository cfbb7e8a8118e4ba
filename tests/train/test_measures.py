"""Ignored labels, losses in parts and metrics of the whole set, in training and in evaluation."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import metrics as sklearn

import purenet as pn
from tests.train.problems import IDENTITY, SGD, Interruption, bits, interrupt_after

LOSS = pn.losses.CrossEntropy(ignore_label=-100)
ACCURACY = pn.losses.Accuracy(ignore_label=-100)
STILL = optax.sgd(0.0)
WHOLE_SET = {
    "f1": pn.losses.F1(ignore_label=-100),
    "iou": pn.losses.IoU(ignore_label=-100),
    "auc": pn.losses.AUC(ignore_label=-100),
    "matrix": pn.losses.ConfusionMatrix(ignore_label=-100),
}


def tokens():
    """Logits with ties, and labels of which the first four sequences have none that counts."""
    random = np.random.default_rng(0)
    logits = random.integers(-2, 3, (11, 5, 3)).astype(np.float32)
    labels = random.integers(0, 3, (11, 5))
    labels[random.random((11, 5)) < np.linspace(0, 0.8, 11)[:, None]] = -100
    labels[:4] = -100
    return logits, labels


def expected():
    logits, labels = tokens()
    logits, labels = logits[labels >= 0].astype(np.float64), labels[labels >= 0]
    odds = np.exp(logits - logits.max(1, keepdims=True))
    shares, guesses = odds / odds.sum(1, keepdims=True), logits.argmax(1)
    return {
        "loss": sklearn.log_loss(labels, shares),
        "accuracy": sklearn.accuracy_score(labels, guesses),
        "f1": sklearn.f1_score(labels, guesses, average="macro"),
        "iou": sklearn.jaccard_score(labels, guesses, average="macro"),
        "auc": sklearn.roc_auc_score(labels, shares, multi_class="ovr"),
        "matrix": sklearn.confusion_matrix(labels, guesses),
    }


def assert_scores(found, prefix=""):
    for name, value in expected().items():
        rtol = 1e-6 if name == "loss" else 1e-12
        np.testing.assert_allclose(found[prefix + name], value, rtol, err_msg=name)


def in_parts(logits, labels):
    return {"tokens": LOSS(logits, labels), "size": 0.1 * jnp.square(logits)}


@pytest.mark.parametrize("batch_size", [pytest.param(1, marks=pytest.mark.slow), 4, 11])
def test_evaluate_gives_scikit_learns_scores_at_any_batch_size(batch_size):
    data = list(zip(*tokens(), strict=True)) if batch_size == 4 else tokens()  # Or a source.
    metrics = {"loss": LOSS, **WHOLE_SET, "accuracy": ACCURACY}
    found = pn.evaluate(IDENTITY, {}, data, metrics=metrics, batch_size=batch_size)
    assert list(found) == list(metrics)
    assert_scores(found)


@pytest.mark.slow
def test_the_history_is_over_the_labels_that_count_on_two_devices():
    result = pn.fit(
        *(pn.Bias(), LOSS, STILL, tokens()),
        batch_size=4,
        epochs=1,
        shuffle=False,
        validation=tokens(),
        metrics={"accuracy": ACCURACY, **WHOLE_SET},
        mesh=jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2]),
    )
    (record,) = result.history
    assert_scores(record, "validation_")
    assert [name for name in record if "validation" not in name][2:] == ["loss", "accuracy"]
    for name in ("loss", "accuracy"):
        assert record[name] == pytest.approx(expected()[name], rel=1e-6)
    assert result.step_losses[0] == 0
    assert not result.params["bias"].any()  # A NaN gradient would show, even at a rate of 0.


@pytest.mark.slow
def test_a_run_with_parts_and_a_matrix_is_kept_shown_and_resumed(tmp_path, capsys):
    def run(folder, loss=in_parts, f1=WHOLE_SET["f1"], **options):
        return pn.fit(
            *(pn.Bias(), loss, SGD, tokens()),
            batch_size=11,
            epochs=2,
            validation=tokens(),
            metrics={"f1": f1, "matrix": WHOLE_SET["matrix"]},
            stop=pn.Stop(metric="f1", mode="max"),
            run_dir=folder,
            **options,
        )

    whole = run(None, progress=True)
    shown = capsys.readouterr().out
    assert all(name in shown for name in (" tokens ", "validation_size", "validation_f1"))
    assert "matrix" not in shown
    first = whole.history[0]
    assert list(first)[2:5] == ["loss", "tokens", "size"]
    assert first["tokens"] == pytest.approx(expected()["loss"], rel=1e-6)
    assert first["size"] == pytest.approx(0.1 * np.square(tokens()[0]).mean(), rel=1e-6)
    assert first["loss"] == pytest.approx(whole.step_losses[0], rel=1e-6)
    assert first["validation_loss"] == first["validation_tokens"] + first["validation_size"]
    assert "validation_matrix" not in whole.scores

    with pytest.raises(Interruption):
        run(tmp_path, on_epoch=interrupt_after(1), tensorboard=True)
    with pytest.raises(pn.RunError, match="the score of f1 changed"):
        run(tmp_path, f1=pn.losses.F1("micro", ignore_label=-100), resume=True)
    assert bits(run(tmp_path, resume=True, tensorboard=True)) == bits(whole)
    assert pn.read_run(tmp_path).history == whole.history == json.loads(json.dumps(whole.history))
    assert "The last validation_matrix" in pn.write_report(tmp_path).read_text()


@pytest.mark.slow
def test_a_sweep_under_vmap_has_the_numbers_in_its_table():
    sweep = pn.sweep(
        *(pn.Bias(), LOSS, lambda: STILL, tokens()),
        seeds=[0, 1],
        vectorize=True,
        batch_size=11,
        micro_batch_size=4,
        epochs=1,
        validation=tokens(),
        metrics={"accuracy": ACCURACY, **WHOLE_SET},
    )
    assert_scores(sweep.members[1].result.history[0], "validation_")
    assert sweep.table[0].scores["loss"].mean == pytest.approx(expected()["loss"], rel=1e-6)
    assert "validation_f1" in str(sweep)
    assert "matrix" not in str(sweep)


def test_users_metrics_of_the_whole_set_add_their_sums_in_64_bits_and_join_their_rows():
    def median(outputs, targets):
        return pn.losses.Tally(lambda a: np.median(a), rows={"a": outputs})

    def large(outputs, targets):
        return pn.losses.Tally(lambda total: total, sums={"total": len(outputs) * 2**29})

    values, metrics = np.float32([9, 1, 7, 2, 3]), {"median": median, "large": large}
    found = pn.evaluate(IDENTITY, {}, (values, None), metrics=metrics, batch_size=2)
    assert found == {"median": 3, "large": 5 * 2**29}


def unsummed(logits, labels):
    return pn.losses.Tally(np.sum, sums={"a": labels})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": WHOLE_SET["f1"]}, "loss is a metric of the whole set"),
        ({"loss": pn.losses.cross_entropy}, "has label -100.*ignore_label="),
        ({"loss": lambda *a: LOSS(*a) + 1}, "return the terms as a dict"),
        ({"loss": lambda *a: {"a": LOSS(*a).mean()}}, "part 'a' of loss must return a value for"),
        ({"loss": lambda *a: {"loss": LOSS(*a)}}, "part named 'loss'"),
        ({"loss": lambda *a: {"epoch": LOSS(*a)}}, "cannot be named 'epoch'"),
        ({"loss": lambda *a: {"a": WHOLE_SET["f1"](*a)}}, "part 'a' of loss is a Tally"),
        ({"loss": in_parts, "metrics": {"size": ACCURACY}}, "part named 'size'"),
        ({"metrics": {"own": unsummed}}, "own has a value for each example among its Tally's sums"),
        ({"metrics": WHOLE_SET, "stop": pn.Stop(metric="matrix", mode="max")}, r"shape \(3, 3\)"),
        ({"micro_batch_size": 0}, "micro_batch_size"),
    ],
)
def test_a_mistake_is_refused_before_the_first_step(options, message, monkeypatch):
    monkeypatch.setattr(jax, "block_until_ready", None)
    options = {"loss": LOSS, "batch_size": 4, "epochs": 1, "validation": tokens()} | options
    with pytest.raises((TypeError, ValueError), match=message):
        pn.fit(pn.Bias(), optimizer=SGD, data=tokens(), **options)


NONE_COUNTS = jax.tree.map(lambda a: a[:4], tokens())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": NONE_COUNTS}, "data has no label that counts for loss"),
        ({"data": list(zip(*NONE_COUNTS, strict=True)) * 2}, "data has no label"),
        ({"data": lambda step: NONE_COUNTS, "steps": 3, "epochs": None}, "data has no label"),
        ({"data": NONE_COUNTS, "loss": in_parts}, "data has no .* the part 'tokens' of loss"),
        ({"validation": NONE_COUNTS, "loss": in_parts}, "validation has no .* part 'tokens'"),
    ],
)
def test_a_mean_in_which_no_label_counts_is_refused_before_training(options, message, monkeypatch):
    monkeypatch.setattr(jax, "block_until_ready", None)
    options = {"loss": LOSS, "data": tokens(), "batch_size": 4, "epochs": 1} | options
    with pytest.raises(ValueError, match=message):
        pn.fit(IDENTITY, optimizer=SGD, **options)


def none_is_confident(logits, labels):
    return {"sure": pn.losses.Weighted(logits, logits > 9), "size": jnp.square(logits)}


@pytest.mark.parametrize(
    "metric", [ACCURACY, in_parts, none_is_confident, *WHOLE_SET.values()], ids=lambda _: ""
)
def test_a_set_with_no_label_that_counts_has_no_score(metric):
    with pytest.raises(ValueError, match=r"no label (that )?counts.*ignore_label"):
        pn.evaluate(IDENTITY, {}, NONE_COUNTS, metrics={"score": metric})


def test_yes_or_no_labels_have_a_score_unless_all_are_ignored():
    logits, metric = NONE_COUNTS[0], pn.losses.F1(multilabel=True, ignore_label=-100)
    tally = jax.jit(metric)
    assert tally(logits, np.zeros_like(logits)).result() == 0
    with pytest.raises(ValueError, match="no label counts"):
        tally(logits, np.full_like(logits, -100)).result()


def test_weights_that_depend_on_the_outputs_may_all_be_0_in_training():
    result = pn.fit(IDENTITY, none_is_confident, SGD, NONE_COUNTS, batch_size=4, epochs=1)
    assert result.history[0]["sure"] == 0


def test_a_record_in_which_no_label_counts_has_no_score(tmp_path):
    data = np.zeros((2, 3), np.float32), np.array([-100, 0])
    options = {"batch_size": 1, "steps": 2, "validate_every": 1, "shuffle": False}
    result = pn.fit(IDENTITY, LOSS, SGD, data, run_dir=tmp_path, **options)
    for history in (result.history, pn.read_run(tmp_path).history):
        np.testing.assert_allclose([r["loss"] for r in history], [np.nan, np.log(3)], rtol=1e-6)
    first = pn.fit(IDENTITY, in_parts, SGD, (data[0] + 1, data[1]), **options).history[0]
    np.testing.assert_allclose(
        [first[n] for n in ("loss", "tokens", "size")], [0.1, np.nan, 0.1], rtol=1e-6
    )


@pytest.mark.slow
def test_a_metric_of_the_whole_set_needs_a_set():
    state = pn.init_train_state(IDENTITY, SGD, tokens()[0], seed=0)
    with pytest.raises(ValueError, match="f1 is a metric of the whole set"):
        jax.eval_shape(
            lambda: pn.train_step(IDENTITY, LOSS, SGD, state, tokens(), metrics=WHOLE_SET)
        )
    with pytest.warns(UserWarning, match="f1, iou, auc, matrix will not be in the history"):
        pn.fit(IDENTITY, LOSS, SGD, tokens(), batch_size=4, epochs=1, metrics=WHOLE_SET)


class Noise(pn.Layer):
    def forward(self, scope, x):
        return x + jax.random.normal(scope.key(), x.shape)


def test_a_seed_decides_the_draws_at_inference():
    zeros, loss = np.zeros((8, 1), np.float32), pn.losses.squared_error
    first, again, other = (pn.predict(Noise(), {}, zeros, seed=n, batch_size=4) for n in (3, 3, 4))
    np.testing.assert_array_equal(first, again)
    assert len(np.unique([first, other])) == 16
    data = zeros, zeros
    found = pn.evaluate(Noise(), {}, data, metrics={"loss": loss}, seed=3, batch_size=4)["loss"]
    assert found == pytest.approx(np.square(first).mean())
    result = pn.fit(Noise(), loss, SGD, data, batch_size=4, epochs=2, seed=3, validation=data)
    assert [record["validation_loss"] for record in result.history] == [found, found]
    with pytest.raises(ValueError, match="draws at inference; pass seed="):
        pn.predict(Noise(), {}, zeros)
    with pytest.raises(ValueError, match="draws at inference; pass seed="):
        pn.evaluate(Noise(), {}, data, metrics={"loss": loss})
