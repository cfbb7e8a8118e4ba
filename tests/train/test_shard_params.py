"""`shard_params`. `python -m tests.train.test_shard_params` is one of a job's two processes."""

import errno
import functools
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import purenet as pn
from tests.train.problems import after_each_dispatch
from tests.train.program import finish

MODEL = pn.Sequential(
    [
        pn.Dense(64, use_bias=False, name="first"),
        pn.BatchNorm(),
        jax.nn.tanh,
        pn.Dropout(0.25),
        pn.Dense(4),
    ]
)
X = np.float32(np.sin(np.arange(27 * 8) ** 2).reshape(27, 8))
DATA, LOSS = (X, X[:, :3].argmax(1)), pn.losses.cross_entropy
LADDER = [optax.sgd(0.05, momentum=0.9), optax.sgd(0.01, momentum=0.5)]
FILE_SIZE = resource.RLIMIT_FSIZE


def mesh_of(count):
    return jax.make_mesh((count,), ("data",), devices=jax.devices("cpu")[:count])


def fit(devices=None, **options):
    """Three batches, a frozen layer, an average, and a turn after epoch 2."""
    options = {
        "batch_size": 8,
        "drop_remainder": True,
        "epochs": 3,
        "validation": (X[:8], DATA[1][:8]),
        "stop": pn.Stop(patience=1, min_improvement=9.0),
        "average": 0.5,
        "frozen": "first",
        **({"mesh": mesh_of(devices), "shard_params": True} if devices else {}),
    } | options
    return pn.fit(MODEL, LOSS, LADDER, DATA, **options)


def summary(result):
    how = {"state": result.state, "batch_size": 27}
    return {
        "losses": result.step_losses.tolist(),
        "validation": [record["validation_loss"] for record in result.history],
        "logits": pn.predict(MODEL, result.params, X, **how).tolist(),
        "loss": pn.evaluate(MODEL, result.params, DATA, metrics={"loss": LOSS}, **how)["loss"],
    }


def shares(tree):
    """Of the tree's bytes, on each device of this process."""
    leaves = jax.tree.leaves(tree)
    held = np.sum([[part.data.nbytes for part in a.addressable_shards] for a in leaves], 0)
    return (held / sum(a.nbytes for a in leaves)).tolist()


def assert_close(found, expected):
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=2e-5, err_msg=name)


@pytest.fixture(scope="module")
def alone():
    with jax.default_device(jax.devices("cpu")[0]):
        return fit()


def test_each_device_holds_a_quarter_and_they_train_what_one_would():
    model, data = pn.Dense(16), (X[:8], np.tile(X[:8], 2))
    options = {"batch_size": 4, "epochs": 2}
    whole, split = (
        pn.fit(model, pn.losses.squared_error, optax.adam(0.1), data, **options, **more)
        for more in ({}, {"mesh": mesh_of(4), "shard_params": True})
    )
    assert shares((split.params, split.opt_state)) == pytest.approx([0.25] * 4, abs=0.01)
    np.testing.assert_allclose(split.params["kernel"], whole.params["kernel"], atol=1e-5)
    with jax.set_mesh(mesh_of(4)):  # It has other axes than the run's own.
        outputs = pn.predict(model, split.params, X)
    np.testing.assert_allclose(outputs, model(whole.params, X), atol=1e-4)


@pytest.mark.parametrize(("dtype", "spec"), [("float32", ["data"]), ("bfloat16", [None, "data"])])
def test_a_split_array_has_the_digest_of_the_whole_one(dtype, spec, monkeypatch):
    monkeypatch.setattr("purenet.core._variables._BLOCK_BYTES", 80)
    whole = np.resize([1.5, -0.0, np.nan, -np.inf, 3], (20, 4)).astype(jax.numpy.dtype(dtype))
    split = jax.device_put(whole, jax.NamedSharding(mesh_of(4), jax.P(*spec)))
    assert pn.weights_sha256({"w": split}, {}) == pn.weights_sha256({"w": whole}, {})


def test_no_mesh_or_no_orbax_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    def fit_dense(**options):
        pn.fit(pn.Dense(3), LOSS, LADDER[0], DATA, batch_size=8, epochs=1, **options)

    with pytest.raises(ValueError, match=r"shard_params needs the devices.*mesh="):
        fit_dense(shard_params=True)
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    with pytest.raises(ModuleNotFoundError, match=r"purenet\[sharding\]"):
        fit_dense(shard_params=True, mesh=mesh_of(2), run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def fit_stored(folder, devices, epochs):
    """With 4 devices and 1 epoch, it made split-v3.zip."""
    model = pn.Sequential([pn.Dense(4, name="body"), pn.Dense(4, name="head")])
    x = np.float32(np.arange(16).reshape(4, 4) / 16)
    options = {"mesh": mesh_of(devices), "shard_params": True, "run_dir": folder, "resume": True}
    options = {"batch_size": 4, "epochs": epochs, "frozen": "body", **(options if folder else {})}
    return pn.fit(model, pn.losses.squared_error, LADDER[0], (x, x), **options)


@pytest.mark.slow
def test_a_stored_run_opens_resumes_and_names_a_lost_shard(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("split-v3.zip"), tmp_path)
    run = pn.read_run(tmp_path)
    assert pn.weights_sha256(*run.weights()) == run.manifest["result"]["weights_sha256"]
    next(tmp_path.glob("weights.*.orbax/d/*")).unlink()
    with pytest.raises(ValueError, match=r"shards beside .*weights\.safetensors is missing"):
        run.weights()
    with pytest.warns(UserWarning, match="devices was 4 and is 2"):
        fit_stored(tmp_path, 2, epochs=2)
    found, expected = pn.read_run(tmp_path).weights()[0], fit_stored(None, 1, epochs=2).params
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), found, expected)


@pytest.mark.slow
def test_a_run_whose_path_has_brackets_can_be_read(tmp_path):
    folder = tmp_path / "widths=[4,4]" / "run"
    result = fit_stored(folder, 4, epochs=1)
    jax.tree.map(np.testing.assert_array_equal, pn.read_run(folder).weights()[0], result.params)


def fit_wide(folder, epochs=1):
    x, how = np.ones((2, 128), np.float32), {"mesh": mesh_of(2), "shard_params": True}
    options = {"batch_size": 2, "epochs": epochs, "run_dir": folder, "resume": True} | how
    return pn.fit(wide(jax.nn.tanh), pn.losses.squared_error, LADDER[0], (x, x), **options)


def wide(activation):
    return pn.Sequential([pn.Dense(128, kernel_init=jax.nn.initializers.ones), activation])


@pytest.fixture(scope="module")
def split_run(tmp_path_factory):
    fit_wide(folder := tmp_path_factory.mktemp("run"))
    return folder


def test_load_refuses_split_weights_and_names_read_run(split_run):
    for path in (split_run / "weights.safetensors", *split_run.glob("checkpoints/*.safetensors")):
        with pytest.raises(ValueError, match=r"shard_params=True.*pn\.read_run"):
            pn.load(path)


def test_a_report_of_split_weights_refuses_another_model(split_run, monkeypatch):
    monkeypatch.setattr("purenet.train._report.run_page", lambda *_: b"page")
    data = np.ones((2, 128), np.float32), np.arange(2)
    assert pn.write_report(split_run, wide(jax.nn.tanh), data).read_bytes() == b"page"
    with pytest.raises(pn.RunError, match="computes something else"):
        pn.write_report(split_run, wide(jax.nn.relu), data)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # TensorStore's.
def test_a_disk_that_refuses_the_shards_is_a_quiet_os_error(split_run, tmp_path, caplog):
    folder, limits = shutil.copytree(split_run, tmp_path / "run"), resource.getrlimit(FILE_SIZE)
    with pytest.MonkeyPatch.context() as patch:
        # Only from the step on, since the tests' cache of programs has larger files.
        after_each_dispatch(patch, lambda _: resource.setrlimit(FILE_SIZE, (30_000, limits[1])))
        try:
            with pytest.raises(OSError, match=r"checkpoints.*orbax") as caught:
                fit_wide(folder, epochs=2)
        finally:
            resource.setrlimit(FILE_SIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    assert len(list(folder.glob("checkpoints/*.safetensors"))) == 1
    assert len(fit_wide(folder, epochs=2).history) == 2


def run_pair(folder, dies_after):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [
        subprocess.Popen(
            [sys.executable, "-m", __name__, *map(str, (folder, port, number, dies_after))],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for number in (0, 1)
    ]


@pytest.mark.slow
def test_two_processes_match_one_device_and_a_killed_run_resumes_on_other_devices(alone, tmp_path):
    folder = tmp_path / "run"
    pair = run_pair(folder, dies_after=1)
    try:
        errors = pair[1].communicate(timeout=600)[1]
    finally:
        for process in pair:  # As a scheduler does with the rest of a job.
            process.kill()
            process.communicate()
    assert pair[1].returncode == -signal.SIGKILL, errors
    assert len(pn.read_run(folder).history) == 1
    fewer = shutil.copytree(folder, tmp_path / "fewer")

    pair = run_pair(folder, dies_after=0)
    try:
        first, second = map(finish, pair)
    finally:
        pair[1].kill()
    assert first == second
    assert_close(first, expected := summary(alone))
    assert first["shares"] == pytest.approx([0.25] * 2, abs=0.01)
    run = pn.read_run(folder)
    assert first["digest"] == run.manifest["result"]["weights_sha256"]
    assert first["digest"] == pn.weights_sha256(*run.weights())
    assert len(list(folder.rglob("*.orbax"))) == 4  # Two checkpoints, the frozen and final weights.

    with pytest.warns(UserWarning, match="devices was 4 and is 2"):
        result = fit(2, run_dir=fewer, resume=True)
    assert_close(summary(result), expected)
    assert shares(result.params) == pytest.approx([0.5] * 2, abs=0.01)

    newest = max((folder / "checkpoints").glob("*.orbax"))
    shard = max(filter(Path.is_file, newest.rglob("*")), key=lambda file: file.stat().st_size)
    shard.write_bytes(shard.read_bytes()[::-1])
    with pytest.warns(UserWarning, match="is damaged, and is passed over|devices was 4") as caught:
        result = fit(run_dir=folder, resume=True)
    assert len(caught) == 2
    assert_close(summary(result), expected)
    assert not list(folder.glob("weights.*.orbax"))


def main(folder, port, number, dies_after):
    def on_epoch(end):
        if (end.record["epoch"], 1) == (int(dies_after), int(number)):
            os.kill(os.getpid(), signal.SIGKILL)

    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_enable_compilation_cache", False)  # A cached collective can hang.
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(number), coordinator_bind_address=address)
    result = fit(4, run_dir=folder, resume=True, on_epoch=on_epoch)
    found = {
        "shares": shares((result.params, result.opt_state)),
        "digest": pn.weights_sha256(result.params, result.state),
    }
    print(json.dumps(summary(result) | found))


if __name__ == "__main__":
    main(*sys.argv[1:])
