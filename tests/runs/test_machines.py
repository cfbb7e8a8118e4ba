"""A run that moves to another machine is warned only of what can change its bits."""

import warnings

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import purenet as pn
from purenet.runs import _identity

pytestmark = pytest.mark.skipif(bool(_identity.unportable_processor()), reason="it needs AVX2")

DATA = np.linspace(0, 1, 64, dtype=np.float32).reshape(8, 8), np.zeros((8, 8), np.float32)
OWN_OPS = {"fft": lambda x: jnp.fft.fft(x).real, "bfloat16": pn.Cast(jnp.bfloat16)}


def train(folder, *layers, epochs=1):
    model, loss = pn.Sequential([*layers, pn.Dense(8)]), pn.losses.squared_error
    options = {"batch_size": 8, "run_dir": folder, "resume": True, "progress": False}
    return pn.fit(model, loss, optax.sgd(0.1), DATA, epochs=epochs, **options)


def move(monkeypatch):
    monkeypatch.setattr(_identity, "core_count", lambda: 1000)
    monkeypatch.setattr(_identity, "_cpu_info", {"model name": "Other", "flags": "avx2 fma"}.get)


def test_other_cores_and_another_processor_are_no_difference(tmp_path, monkeypatch):
    train(tmp_path / "moved")
    move(monkeypatch)
    with warnings.catch_warnings(action="error"):
        train(tmp_path / "moved", epochs=2)
    train(tmp_path / "whole", epochs=2)
    assert pn.read_run(tmp_path / "moved").manifest["resumes"][0]["environment"]["cores"] == 1000
    assert pn.compare_runs(tmp_path / "moved", tmp_path / "whole").differences == []


@pytest.mark.parametrize("name", OWN_OPS)
def test_an_op_outside_the_promise_is_named_when_the_machine_changes(name, tmp_path, monkeypatch):
    train(tmp_path / "first", OWN_OPS[name])
    move(monkeypatch)
    train(tmp_path / "second", OWN_OPS[name])
    assert f"because of {name}" in str(pn.compare_runs(tmp_path / "first", tmp_path / "second"))
    with pytest.warns(UserWarning, match=f"cores was .* and is 1000; .* because of {name}"):
        train(tmp_path / "first", OWN_OPS[name], epochs=2)


def test_a_processor_without_avx2_is_warned_of(tmp_path, monkeypatch):
    train(tmp_path)
    monkeypatch.setattr(_identity, "_cpu_info", {"model name": "Old", "flags": "sse2"}.get)
    with pytest.warns(UserWarning, match=r"processor was .* not known to have AVX2"):
        train(tmp_path, epochs=2)


def test_a_new_version_is_named_and_the_cores_are_not(tmp_path, monkeypatch):
    train(tmp_path)
    move(monkeypatch)
    monkeypatch.setattr(_identity.jaxlib.version, "__version__", "99")
    with pytest.warns(UserWarning, match=r"^jaxlib was \S+ and is '99': the run resumes"):
        train(tmp_path, epochs=2)
