import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import metrics as sklearn

import purenet as pn
from purenet.losses import AUC, F1, ConfusionMatrix, IoU
from tests.train.problems import IDENTITY

RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.integers(-3, 4, (40, 4)).astype(np.float32)  # With many ties.
ANSWERS = RANDOM.random((40, 4)) < [0.2, 0.5, 0.7, 0]
PAIRS = [(F1, sklearn.f1_score), (IoU, sklearn.jaccard_score)]


@pytest.mark.parametrize(("metric", "oracle"), PAIRS)
@pytest.mark.parametrize("average", ["macro", "micro", "weighted", None])
def test_averages_are_scikit_learns_with_classes_that_never_occur(metric, oracle, average):
    logits, labels = LOGITS - np.float32([0, 9, 0, 0]), np.arange(40) % 3 // 2 * 2
    options = {"average": average, "zero_division": 0}
    expected = oracle(labels, logits.argmax(1), labels=None if average else range(4), **options)
    for form in (labels, np.eye(4)[labels]):
        np.testing.assert_allclose(metric(average)(logits, form).result(), expected, 1e-12)
    found = metric(average, multilabel=True)(logits, ANSWERS).result()
    np.testing.assert_allclose(found, oracle(ANSWERS, logits > 0, **options), 1e-12)


@pytest.mark.parametrize(("metric", "oracle"), PAIRS)
def test_an_ignored_class_is_not_in_the_mean_though_it_is_guessed(metric, oracle):
    labels = np.arange(40) % 4
    truth, guesses = labels[labels > 0], LOGITS.argmax(1)[labels > 0]
    expected = oracle(truth, guesses, labels=[1, 2, 3], average="macro")
    assert metric(ignore_label=0)(LOGITS, labels).result() == pytest.approx(expected, 1e-12)


def test_several_labels_an_example_are_refused_with_the_option_for_them():
    with pytest.raises(ValueError, match="multilabel=True"):
        F1().check(LOGITS, ANSWERS)


@pytest.mark.parametrize("shape", [(40,), (40, 1), pytest.param((5, 8, 1), marks=pytest.mark.slow)])
def test_a_lone_logit_decides_between_two_classes(shape):
    logits, labels = LOGITS[:, 0].reshape(shape), ANSWERS[:, 1].astype(np.uint8)
    labels[::7] = 255
    truth, scores = labels[labels < 2], LOGITS[labels < 2, 0]
    labels = labels.reshape(shape[:-1] or shape)
    for metric, expected in {
        F1("binary", ignore_label=255): sklearn.f1_score(truth, scores > 0),
        IoU(ignore_label=255): sklearn.jaccard_score(truth, scores > 0, average="macro"),
        AUC(ignore_label=255): sklearn.roc_auc_score(truth, scores),
        ConfusionMatrix(ignore_label=255): sklearn.confusion_matrix(truth, scores > 0),
    }.items():
        metric.check(logits, labels)
        np.testing.assert_allclose(jax.jit(metric)(logits, labels).result(), expected, 1e-12)


def test_auc_keeps_confident_logits_apart_and_leaves_out_a_label_of_one_side():
    expected = sklearn.roc_auc_score(ANSWERS[:, 1], LOGITS[:, 1] - LOGITS[:, 0])
    assert AUC()(100 * LOGITS[:, :2], ANSWERS[:, 1]).result() == pytest.approx(expected, 1e-12)
    expected = sklearn.roc_auc_score(ANSWERS[:, :3], LOGITS[:, :3])
    assert AUC(multilabel=True)(LOGITS, ANSWERS).result() == pytest.approx(expected, 1e-12)
    with pytest.raises(ValueError, match="labels of two classes"):
        AUC()(LOGITS[:, 0], ANSWERS[:, 3]).result()


@pytest.mark.parametrize("kind", [F1, IoU, AUC, ConfusionMatrix])
def test_a_nan_logit_or_a_bad_label_gives_nan_unless_it_is_ignored(kind):
    metric, labels = kind(ignore_label=-1), np.arange(40) % 4
    broken = LOGITS.copy()
    broken[0, 2] = np.nan
    assert np.isnan(metric(broken, labels).result()).all()
    assert np.isnan(metric(LOGITS, labels + 1).result()).all()
    assert np.isfinite(metric(broken, labels - 1).result()).all()
    with pytest.raises(ValueError, match="example 3 has label 4"):
        metric.check(LOGITS, labels + 1)


def test_bad_options_and_probabilities_are_refused():
    with pytest.raises(ValueError, match="average must be one of"):
        F1("mean")
    with pytest.raises(TypeError, match="ignore_label must be a whole number"):
        IoU(ignore_label=0.5)
    with pytest.raises(ValueError, match="class 1 of two"):
        F1("binary")(LOGITS, np.arange(40) % 4)
    sigmoid = pn.Sequential([lambda x: 1 / (1 + jnp.exp(-x))])
    data = LOGITS[:, 0], ANSWERS[:, 0]
    with pytest.raises(ValueError, match="f1 takes logits"):
        pn.evaluate(sigmoid, {}, data, metrics={"f1": F1()})
    ranked = (pn.evaluate(m, {}, data, metrics={"auc": AUC()}) for m in (sigmoid, IDENTITY))
    assert next(ranked) == next(ranked)


def test_metrics_are_equal_only_with_the_same_kind_and_options():
    assert len({F1(), F1("macro"), F1("micro"), IoU(), AUC(), ConfusionMatrix()}) == 5
    assert repr(IoU()).startswith("IoU(")


@pytest.mark.parametrize("metric", [ConfusionMatrix(), F1(), IoU(), AUC()])
def test_a_batch_of_many_classes_costs_no_more_than_its_logits(metric):
    logits, labels = jax.ShapeDtypeStruct((8, 20_000), "float32"), np.zeros(8, np.int32)
    program = jax.make_jaxpr(metric)(logits, labels)
    assert max(v.aval.size for e in program.eqns for v in e.outvars) <= logits.size


def test_a_matrix_of_masks_costs_its_cells_and_not_the_pixels():
    logits = jax.ShapeDtypeStruct((2, 512, 512, 300), "float32")
    tally = jax.eval_shape(ConfusionMatrix(), logits, np.zeros(logits.shape[:-1], np.int32))
    assert sum(leaf.size for leaf in jax.tree.leaves(tally)) == 300**2 + 1


def test_many_classes_give_scikit_learns_matrix_and_area():
    random = np.random.default_rng(0)
    logits, labels = random.normal(size=(1000, 300)).astype(np.float32), np.arange(1000) % 7 * 40
    metrics = {"matrix": ConfusionMatrix(ignore_label=0), "auc": AUC(ignore_label=0)}
    found = pn.evaluate(IDENTITY, {}, (logits, labels), metrics=metrics, batch_size=500)
    logits, labels = logits[labels > 0].astype(np.float64), labels[labels > 0]
    expected = sklearn.confusion_matrix(labels, logits.argmax(1), labels=range(300))
    np.testing.assert_array_equal(found["matrix"], expected)
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    areas = [sklearn.roc_auc_score(labels == n, shares[:, n]) for n in set(labels)]
    assert found["auc"] == pytest.approx(np.mean(areas))
