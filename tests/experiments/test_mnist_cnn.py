import functools
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import purenet as pn
from experiments import mnist_cnn, recipes
from tests.experiments import running
from tests.experiments.running import raising, result_in, trained_in

ROOT = Path(__file__).parents[2]
SMALL = ["--train-examples", "10", "--test-examples", "5", "--batch-size", "5", "--epochs", "2"]

pytestmark = pytest.mark.usefixtures("sealed")
command = functools.partial(running.command, mnist_cnn)


def write_idx_folder(folder, side):
    folder.mkdir()
    for split in ("train", "t10k"):
        header = struct.pack(">4i", 0x803, 2, side, side)
        (folder / f"{split}-images-idx3-ubyte").write_bytes(header + bytes(range(2 * side * side)))
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i2B", 0x801, 2, 0, 9))
    return folder


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A small run of `pooled`: its folder and its output."""
    folder = tmp_path_factory.mktemp("first")
    status, output, errors = command(*SMALL, "--data", "sample", "--out", folder)
    assert status == 0, errors
    return folder, output


def test_it_prints_summary_epochs_predictions_and_accuracy(first):
    folder, output = first
    result, rows = result_in(folder), [line.split() for line in output.splitlines()]
    assert any(row[:1] == ["conv_1"] and "18,496" in row for row in rows)
    assert "50,186" in output
    assert f"epoch 2/2  {result['epoch_seconds'][1]:.1f} s" in output
    assert f"test accuracy  {result['test_accuracy']:.2%} on 5 examples\n" in output
    for index, guess in enumerate(result["predictions"]):
        row = [str(index), guess["label"], guess["predicted"], f"{guess['confidence']:.2%}"]
        assert row in [row[:4] for row in rows]
    assert "\x1b" not in output


def test_the_accuracy_is_that_of_the_predictions_on_the_test_digits(first):
    result = result_in(first[0])
    guesses = result["predictions"]
    assert [guess["label"] for guess in guesses] == list("72104")
    assert result["test_accuracy"] == np.mean([g["label"] == g["predicted"] for g in guesses])


def test_result_json_keeps_every_key_and_type_of_its_format_version(first):
    sample = json.loads(Path(__file__).with_name("result_format_1.json").read_text())
    result = result_in(first[0])
    assert result["format_version"] == sample["format_version"]
    types = {path: type(value) for path, value in jax.tree.leaves_with_path(result)}
    for path, value in jax.tree.leaves_with_path(sample):
        assert types[path] is type(value), path
    assert result["data_fallback"] is None


def test_the_picture_shows_both_curves(first):
    with Image.open(first[0] / "curves.png") as picture:
        pixels = np.asarray(picture.convert("RGB"))
    for panel in np.array_split(pixels[: len(pixels) * 8 // 10], 2, axis=1):  # Above the legend.
        for color in ((0x00, 0x72, 0xB2), (0xD5, 0x5E, 0x00)):
            assert (panel == color).all(-1).sum() > 100


def test_the_run_is_kept_with_its_report_and_predicts_as_it_did(first):
    trained, result = trained_in(first[0]), result_in(first[0])
    probabilities = trained.probabilities(pn.data.mnist_sample().test[0][:5])
    assert probabilities.max(1).tolist() == [g["confidence"] for g in result["predictions"]]
    assert pn.weights_sha256(*trained.weights) == result["weights_sha256"]
    assert trained.profile.mnist_form
    assert "mnist_cnn pooled, seed 0" in (first[0] / "report.html").read_text()


def test_a_seed_trains_as_it_did_in_the_first_release(first):
    sample = json.loads(Path(__file__).with_name("result_format_1.json").read_text())
    assert result_in(first[0])["history"][0] == pytest.approx(sample["history"][0], rel=1e-5)


@pytest.mark.slow
def test_a_new_process_repeats_the_weights(first, tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "experiments.mnist_cnn", "--replay", first[0]],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    again, before = (
        result_in(tmp_path / "runs/mnist_cnn-pooled-seed0-replay-1"),
        result_in(first[0]),
    )
    assert again["weights_sha256"] == before["weights_sha256"]
    assert again["history"] == before["history"]


@pytest.mark.usefixtures("undrawn")
@pytest.mark.slow
def test_without_mnist_it_falls_back_loudly_and_another_seed_gives_other_weights(first, tmp_path):
    earlier = tmp_path / "runs/mnist_cnn-pooled-seed1-1"
    earlier.mkdir(parents=True)
    status, output, errors = command(*SMALL, "--seed", 1)
    result = result_in(tmp_path / "runs/mnist_cnn-pooled-seed1-2")
    assert status == 0
    assert "WARNING: training on the bundled SAMPLE" in errors
    assert "not of full MNIST" in output
    assert (result["data_fallback"], "sample" in result["data"]) == ("no network", True)
    assert result["weights_sha256"] != result_in(first[0])["weights_sha256"]
    assert list(earlier.iterdir()) == []
    # A run that fell back stays on the sample, and goes on saying so.
    assert "not of full MNIST" in running.succeed(mnist_cnn, "--resume")
    assert pn.read_run("runs/mnist_cnn-pooled-seed1-2").notes["flags"]["data"] == "sample"


@pytest.mark.usefixtures("undrawn")
@pytest.mark.slow
def test_wide_runs_on_a_folder_of_idx_files_with_the_chosen_kernels(tmp_path):
    folder = write_idx_folder(tmp_path / "[red] $x$", side=4)
    status, output, errors = command("--recipe=wide", "--data", folder, "--kernels=xla", "--out=o")
    assert status == 0, errors
    result = result_in(tmp_path / "o")
    assert str(folder) in output
    assert [result[key] for key in ("kernels", "batch_size", "epochs")] == ["xla", 32, 2]
    assert len(result["predictions"]) == 2


def test_wide_has_its_published_size():
    image = jax.ShapeDtypeStruct((1, 28, 28, 1), np.float32)
    params, _ = jax.eval_shape(recipes.WIDE.init, jax.random.key(0), image)
    expected = 10 * 32 + (9 * 32 + 1) * 64 + (14 * 14 * 64 + 1) * 128 + 129 * 10
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == expected


def test_an_earlier_run_is_refused_before_training(first):
    before = (first[0] / "result.json").read_bytes()
    status, output, errors = command(*SMALL, "--out", first[0])
    assert (status, output) == (2, "")
    assert "never overwritten" in errors
    assert (first[0] / "result.json").read_bytes() == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seed", "-1"], "--seed must be from 0 to 4294967295"),
        (["--seed", 2**32], "--seed must be from 0 to 4294967295"),
        (["--epochs", "0"], "--epochs must be at least 1"),
        (["--test-examples", "-5"], "--test-examples must be at least 1"),
        (["--batch-size", "many"], "--batch-size"),
        (["--recipe", "deep"], "pooled"),
        (["--data", "mnits"], "--data must be mnist, sample or a folder"),
        (["--data", "mnist"], "no network"),
        (["--data", "empty"], "empty"),
        (["--data", "tiny"], "does not fit pictures of shape (2, 2, 1): max_pool_1"),
        (["--out", "file"], "it is a file; choose another with --out"),
        (["--out", "file/below"], "choose another with --out"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_no_run(flags, message, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "empty").mkdir()
    write_idx_folder(tmp_path / "tiny", side=2)
    status, _, errors = command(*flags)
    assert status == 2
    assert message in errors
    assert list(tmp_path.glob("runs/*")) == []


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(KeyboardInterrupt(), 130, "interrupted"), (pn.NonFiniteLossError("at step 3"), 1, "step 3")],
)
def test_a_run_that_stops_says_why(monkeypatch, error, status, message):
    monkeypatch.setattr(pn, "fit", raising(error))
    got, _, errors = command("--data", "sample")
    assert got == status
    assert message in errors


def test_pallas_on_a_cpu_warns_and_an_op_that_no_kernel_fits_is_a_usage_error(monkeypatch):
    x = np.ones(4, np.float16)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(pn.data, "mnist", lambda: jax.jit(pn.Combine("add"))({}, (x, x)))
    status, _, errors = command("--kernels", "pallas")
    assert (status, "interpreter" in errors, "Use --kernels auto.\n" in errors) == (2, True, True)


def test_help_lists_every_flag():
    status, output, _ = command("--help")
    assert status == 0
    for name in [*mnist_cnn.Settings.__dataclass_fields__, "seeds", "resume", "replay", "out"]:
        assert "--" + name.replace("_", "-") in output
