import socket

import jax
import numpy as np
import pytest

import purenet as pn
from tests.train.problems import SGD, fit_small, output_as_loss, stripes
from tests.train.program import finish, start, summary, train_with_sgd


def mesh_of(count):
    return jax.make_mesh((count,), ("data",), devices=jax.devices("cpu")[:count])


@pytest.fixture(scope="module")
def alone():
    with jax.default_device(jax.devices("cpu")[0]):
        return summary(train_with_sgd())


def assert_close(found, expected):
    for name in ("weights", "step_losses"):
        np.testing.assert_allclose(found[name], expected[name], atol=2e-5)
    for record, other in zip(found["history"], expected["history"], strict=True):
        assert record == pytest.approx(other, abs=2e-5)


@pytest.mark.slow
def test_two_devices_match_one_with_batch_norm_dropout_and_an_odd_last_batch(alone, tmp_path):
    mesh = mesh_of(2)
    with jax.set_mesh(mesh):
        result = train_with_sgd(mesh=mesh, run_dir=tmp_path)
    assert_close(summary(result), alone)
    assert all(leaf.sharding.num_devices == 1 for leaf in jax.tree.leaves(result.params))
    choices = pn.read_run(tmp_path).choices
    assert {choice.path for choice in choices} == {"cpu"}
    assert any("float32[4,4,4,1]" in choice.op for choice in choices)  # Half a batch on each.


def test_a_run_resumes_on_another_number_of_devices(tmp_path):
    options = {"run_dir": tmp_path, "resume": True}
    fit_small(mesh=mesh_of(2), epochs=1, **options)
    with pytest.warns(UserWarning, match="devices was 2 and is 1"):
        fit_small(epochs=2, **options)
    with pytest.warns(UserWarning, match="devices was 1 and is 2"):
        result = fit_small(mesh=mesh_of(2), **options)
    assert_close(summary(result), summary(fit_small()))


def test_data_that_is_already_sharded_is_taken_as_it_is():
    data = jax.device_put(stripes(56), jax.NamedSharding(mesh_of(4), jax.P("data")))
    assert_close(summary(fit_small(data=data)), summary(fit_small()))


def test_without_a_mesh_weights_stay_on_the_automatic_axes_that_hold_them():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "model")
    kernel = jax.device_put(np.ones((2, 4), "f"), jax.NamedSharding(mesh, jax.P(None, "model")))
    model, data = pn.Dense(4, use_bias=False), (np.ones((2, 2), "f"), None)
    options = {"params": {"kernel": kernel}, "batch_size": 2, "epochs": 2}
    result = pn.fit(model, output_as_loss, SGD, data, **options)
    assert result.params["kernel"].sharding == kernel.sharding


def test_a_batch_that_does_not_divide_is_refused():
    with pytest.raises(ValueError, match=r"8 does not divide among the mesh's 3.*such as 9"):
        train_with_sgd(mesh=mesh_of(3))
    with pytest.raises(TypeError, match="mesh must be a mesh"):
        train_with_sgd(mesh=jax.devices())


def start_pair(folder, *flags_of_second):
    """The second gets a folder of its own, to show that it needs none."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    first = start(folder / "run", "--port", port, "--process", 0)
    return first, start(folder / "unused", "--port", port, "--process", 1, *flags_of_second)


@pytest.mark.slow
def test_two_processes_match_one_device_and_resume_after_one_is_killed(alone, tmp_path):
    """The compilation cache is on, so the second start could load what the first has compiled."""
    first, second = start_pair(tmp_path, "--die-after-epoch", 1)
    try:
        second.communicate(timeout=600)
    finally:
        for process in (first, second):  # As a scheduler does with the rest of a job.
            process.kill()
            process.communicate()
    assert len(pn.read_run(tmp_path / "run").history) == 1

    pair = start_pair(tmp_path)
    try:
        results = [finish(process) for process in pair]
    finally:
        pair[1].kill()
    assert results[0] == results[1]
    assert_close(results[0], alone)
    assert results[0]["reads"] == 2 * (24 // 2 + 3)  # Half of each full batch, for two epochs.
    assert pn.read_run(tmp_path / "run").manifest["environment"]["processes"] == 2
    assert not (tmp_path / "unused").exists()
