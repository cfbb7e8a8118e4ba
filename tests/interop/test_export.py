import importlib.util
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest

import purenet as pn
from tests.inspection.models import drawn

# Every op of pn.kernels, state, a scan, two inputs, and an input that is never read.
IMAGES = pn.Sequential(
    [
        pn.Conv(2, (3, 3)),
        jax.nn.relu,
        pn.MaxPool((2, 2)),
        pn.ConvTranspose(2, (2, 2), strides=2),
        pn.Conv(2, (3, 3), strides=2),
        pn.BatchNorm(),
        pn.Branch([pn.AvgPool((2, 2)), pn.MaxPool((2, 2))]),
        pn.Combine("mul"),
        pn.Flatten(),
    ]
)
SEQUENCES = pn.Sequential([pn.LSTM(2), pn.MultiHeadAttention(1), pn.GlobalAvgPool()])
MODEL = pn.Sequential(
    [
        lambda x: (x["images"], x["steps"]),
        pn.Parallel([IMAGES, SEQUENCES]),
        lambda y: {"both": [y[0], y[1]], "total": (y[0].sum(),)},
    ]
)

JAX_AND_ITS_REQUIREMENTS = ("jax", "jaxlib", "numpy", "scipy", "ml_dtypes", "opt_einsum")
PROGRAM = """
import sys
sys.path += ["packages", "model.zip"]
import numpy as np
from purenet_exported import load

np.save("y.npy", load("model.zip").call(dict(np.load("x.npz")))["both"])
"""


def shapes(batch):
    sizes = {"images": (4, 4, 1), "steps": (3, 2), "a_spare": ()}
    return {name: jax.ShapeDtypeStruct((batch, *size), "f") for name, size in sizes.items()}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A model exported at batch 1, an input of batch 3, and the model's own output for it."""
    path = tmp_path_factory.mktemp("export") / "model.zip"
    params, state, x = drawn(MODEL, shapes(3))
    pn.export(MODEL, params, shapes(1), path, state=state)
    return path, x, jax.jit(MODEL)(params, x, state=state)


@pytest.mark.slow
def test_the_file_runs_at_another_batch_size_in_a_process_with_only_jax(stored):
    path, x, expected = stored
    np.savez(path.parent / "x.npz", **x)
    (packages := path.parent / "packages").mkdir()
    for name in JAX_AND_ITS_REQUIREMENTS:
        if spec := importlib.util.find_spec(name):  # Not every jax needs them all.
            (packages / name).symlink_to(Path(spec.origin).parent)
    command = [sys.executable, "-I", "-S", "-c", PROGRAM]  # With no site-packages.
    done = subprocess.run(command, cwd=path.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(np.load(path.parent / "y.npy"), expected["both"], 1e-4, 1e-5)


def test_a_loaded_model_keeps_its_structure_and_refuses_other_shapes_and_gradients(stored):
    path, x, expected = stored
    loaded = pn.load_exported(path)
    assert jax.tree.structure(jax.eval_shape(loaded.call, x)) == jax.tree.structure(expected)
    assert "stablehlo.convolution" in loaded.mlir_module()
    assert b"_layer.py" not in loaded.mlir_module_serialized  # No path of this machine.
    assert not loaded.has_vjp()
    with pytest.raises(ValueError, match="Shape mismatch"):
        jax.eval_shape(loaded.call, x | {"images": x["images"][:, 1:]})


def test_a_file_of_version_1_still_runs():
    """It holds Dense(1) with kernel [[2], [3]] and bias [1], exported under jax 0.10.2."""
    loaded = pn.load_exported(Path(__file__).parent / "files" / "export-v1.zip")
    assert loaded.call(np.array([[1, 0], [1, 1]], "f")).tolist() == [[3], [6]]


def test_a_cut_file_and_a_newer_one_are_refused(stored, tmp_path):
    path = tmp_path / "model.zip"
    path.write_bytes(stored[0].read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.zip is damaged"):
        pn.load_exported(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("signature.json", json.dumps({"format": "purenet export", "version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        pn.load_exported(path)


def test_a_program_that_this_jax_cannot_read_is_refused_with_both_versions(stored, tmp_path):
    with zipfile.ZipFile(stored[0]) as archive:
        signature, program = (
            json.loads(archive.read("signature.json")),
            archive.read("model.mlirbc"),
        )
    with zipfile.ZipFile(path := tmp_path / "model.zip", "w") as archive:
        archive.writestr("signature.json", json.dumps(signature | {"jax": "9.0.1"}))
        archive.writestr("model.mlirbc", program.replace(b"vhlo", b"whlo"))  # An unknown dialect.
    with pytest.raises(ValueError, match=rf"with jax 9\.0\.1, and jax {jax.__version__} cannot"):
        pn.load_exported(path)


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "model.zip").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        pn.export(jax.nn.relu, {}, np.ones(1, "f"), path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"model.zip": b"old"}


def test_a_model_that_needs_the_batch_size_as_a_number_is_told_so():
    with pytest.raises(Exception, match=r"(?s)lambda_0.*batch size is a symbol"):
        pn.export(pn.Sequential([lambda x: x * int(x.shape[0])]), {}, np.ones(2, "f"))
    with pytest.raises(ValueError, match="must share their first axis"):
        pn.export(pn.Combine("add"), {}, (np.ones((2, 3), "f"), np.ones(3, "f")))


def test_a_leaf_that_the_model_lacks_is_refused():
    params = {"kernel": np.ones((2, 1), "f"), "bias": np.ones(1, "f")}
    with pytest.raises(ValueError, match="leaves that the model does not: bias"):
        pn.export(pn.Dense(1, use_bias=False), params, np.ones((1, 2), "f"))
