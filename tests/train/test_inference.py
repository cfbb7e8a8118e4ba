import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purenet as pn
from tests.train.problems import IDENTITY, METRICS, SMALL, output_as_loss, stripes

LOSSES = np.float32([1, 1, 1, 1, 36])


@pytest.mark.parametrize("batch_size", [2, 4, 5, 9])
def test_every_example_counts_once_at_any_batch_size(batch_size):
    metrics = {"loss": output_as_loss}
    scores = pn.evaluate(IDENTITY, {}, (LOSSES, None), metrics=metrics, batch_size=batch_size)
    assert scores == {"loss": 8}
    assert pn.predict(IDENTITY, {}, LOSSES, batch_size=batch_size).tolist() == LOSSES.tolist()


def test_predict_is_the_model_at_inference():
    images, _ = stripes(6)
    params, state = SMALL.init(jax.random.key(0), images)
    got = pn.predict(SMALL, params, images, state=state, batch_size=3)
    assert isinstance(got, np.ndarray)
    np.testing.assert_allclose(got, jax.jit(SMALL)(params, images, state=state), 2e-3, 1e-5)


def test_predict_keeps_the_structure_and_types_of_outputs():
    def model(x):
        return {"narrow": x.astype(jnp.bfloat16), "large": (x > 1,)}

    got = pn.predict(model, {}, LOSSES, batch_size=2)
    assert got["narrow"].dtype == jnp.bfloat16
    assert got["large"][0].tolist() == [False] * 4 + [True]


def test_the_model_never_sees_more_than_a_batch():
    sizes, many = set(), np.ones(1000, np.float32)

    def model(x):
        sizes.add(len(x))
        return x

    pn.evaluate(model, {}, (many, None), metrics={"loss": output_as_loss})
    pn.predict(model, {}, many)
    assert sizes == {256, 232}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pn.predict(jnp.sum, {}, LOSSES), r"the batch \(5\) first"),
        (lambda: pn.predict(IDENTITY, {}, LOSSES[:0]), "inputs has no examples"),
        (lambda: pn.predict(IDENTITY, {}, LOSSES, batch_size=-1), "at least 1"),
        (lambda: pn.evaluate(IDENTITY, {}, (LOSSES, None), metrics={}), "metrics is empty"),
        (
            lambda: pn.evaluate(IDENTITY, {}, (np.eye(3), np.array([0, 1, 3])), metrics=METRICS),
            "data does not suit accuracy: .* example 2 has label 3",
        ),
    ],
)
def test_a_bad_call_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


class WithTrainingHead(pn.Layer):
    def forward(self, scope, x):
        y = scope.run("main", pn.Dense(1), x)
        return y + scope.run("auxiliary", pn.Dense(1), x) if scope.train else y


ROWS = np.ones((2, 1), np.float32)
ENTRY_POINTS = {
    "predict": lambda model, params, state: pn.predict(model, params, ROWS, state=state),
    "seeded": lambda model, params, state: pn.predict(model, params, ROWS, state=state, seed=0),
    "evaluate": lambda model, params, state: pn.evaluate(
        model, params, (ROWS, ROWS), state=state, metrics={"loss": pn.losses.squared_error}
    ),
}


@pytest.mark.parametrize("call", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
@pytest.mark.parametrize("model", [pn.Dense(1), pn.Remat(pn.Dense(1))], ids=["plain", "remat"])
def test_a_leaf_that_the_model_lacks_is_refused(call, model):
    params = {"kernel": ROWS[:1], "bias": ROWS[0]}
    with pytest.raises(ValueError, match="params has leaves that the model does not: old/kernel"):
        call(model, params | {"old": {"kernel": params["kernel"]}}, None)
    with pytest.raises(ValueError, match="state has leaves that the model does not: mean; pass"):
        call(model, params, {"mean": ROWS[0]})
    call(model, params | {"empty": {}}, {})


def test_leaves_that_only_training_reads_are_the_models():
    dense = {"kernel": ROWS[:1], "bias": ROWS[0]}
    params = {"main": dense, "auxiliary": dense}
    assert pn.predict(WithTrainingHead(), params, ROWS).tolist() == [[2], [2]]
    with pytest.raises(ValueError, match="does not: main/kernel"):
        pn.predict(WithTrainingHead(), params | {"main/kernel": ROWS[:1]}, ROWS)


def test_predict_goes_through_a_models_own_apply():
    class Doubled(pn.Layer):
        def apply(self, params, state, x, **options):
            return 2 * x, state

    assert pn.predict(Doubled(), {}, np.ones((1, 1), np.float32)).item() == 2


def test_a_sources_pair_is_an_input_and_its_target_also_for_sequences():
    x, numbers = np.arange(6, dtype=np.float32).reshape(2, 3, 1), np.int32([1, 2])
    model, items = pn.GlobalAvgPool(), list(zip(x, numbers, strict=True)) * 2
    assert pn.predict(model, {}, items).ravel().tolist() == [1, 4] * 2
    with_lengths = [(item, None) for item in items]
    assert pn.predict(model, {}, with_lengths).ravel().tolist() == [0, 3.5] * 2
