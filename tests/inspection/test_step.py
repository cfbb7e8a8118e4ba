import dataclasses
import gzip
import json

import jax
import numpy as np
import optax
import pytest

import purenet as pn
from tests.inspection.models import CNN, IMAGES, Scanned

LOOP = 'sch"ön (1)'
MODEL = pn.Sequential(
    [
        dataclasses.replace(CNN, name="cnn"),
        Scanned(pn.Sequential([jax.nn.tanh]), 3, name="small"),
        pn.Dense(64),
        Scanned(pn.Dense(64), 3, name=LOOP),
    ]
)
BATCH = np.ones(IMAGES.shape, "f"), np.zeros(2, "i")


@pytest.fixture(scope="module")
def step():
    return pn.compile_step(MODEL, pn.losses.cross_entropy, optax.sgd(0.1), BATCH)


def test_the_program_holds_paths_and_the_memory_holds_weights_and_batch(step):
    assert "stablehlo.dot_general" in step.stablehlo
    assert "/cnn/head/" in step.program
    weights, batch = 4 * (437 + 6 * 64 + 65 * 64), BATCH[0].nbytes + BATCH[1].nbytes
    assert step.memory["arguments"] == weights + batch + 4 + 8  # The step's number, and the key.
    assert step.memory["total"] > 2 * weights + batch
    assert "temporaries" in str(step)


def test_each_step_is_timed(step):
    timings = step.time(3)
    assert len(timings.seconds) == 3
    assert "median of 3" in str(timings)
    with pytest.raises(ValueError, match="steps must be at least 1"):
        step.time(0)


def test_the_ops_in_the_trace_carry_layer_paths(step, tmp_path):
    profile = step.profile(tmp_path, steps=2)
    events = json.loads(gzip.decompress(profile.trace.read_bytes()))["traceEvents"]
    ops = [event for event in events if "hlo_op" in event.get("args", ())]
    labels = {event["name"].partition(": ")[0] for event in ops}
    for path in ("cnn/conv_0", "cnn/head", f"{LOOP}/cell", "(loss)"):
        assert {path, f"{path} backward"} <= labels
    assert "(optimizer)" in labels
    head = sum(event["dur"] for event in ops if event["name"].startswith("cnn/head backward"))
    assert profile.seconds["cnn/head"]["backward"] == pytest.approx(head / 2e6)
    assert any(path.startswith("small") for path in profile.seconds)  # XLA may make it one op.
    assert "cnn/conv_0" in str(profile)
    assert list(profile.trace.parent.glob("*.xplane.pb"))


def test_shapes_alone_compile_but_do_not_run():
    shape = jax.ShapeDtypeStruct((2, 1), "float32")
    step = pn.compile_step(pn.Dense(1), pn.losses.squared_error, optax.sgd(0.1), (shape, shape))
    with pytest.raises(TypeError, match="compile it with arrays"):
        step.time()
