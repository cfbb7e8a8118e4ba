"""--resume, --replay, --seeds and --tensorboard, on the experiment that compiles fastest."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import filelock
import jax
import numpy as np
import pytest

import purenet as pn
from experiments import combine, mnist_mlp, predict
from purenet.program import UsageError, find_run
from tests.experiments.running import (
    command,
    files_in,
    interrupt_after,
    raising,
    result_in,
    skip_drawing,
    succeed,
    trained_in,
    write_colors,
)

pytestmark = pytest.mark.usefixtures("sealed")


@pytest.fixture(scope="module", autouse=True)
def _undrawn():
    with pytest.MonkeyPatch.context() as patch:
        skip_drawing(patch)
        yield


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return ["--data", write_colors(tmp_path_factory.mktemp("data") / "colors.npz"), "--epochs", 4]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, flags):
    folder = tmp_path_factory.mktemp("unbroken")
    succeed(mnist_mlp, *flags, "--seed", 7, "--out", folder)
    return folder


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")


def outcome(folder):
    return [result_in(folder)[key] for key in ("weights_sha256", "history", "test_accuracy")]


def test_the_command_that_ctrl_c_prints_ends_on_the_unbroken_run(flags, unbroken, tmp_path):
    folder = tmp_path / "it's $HOME; a run"
    with pytest.MonkeyPatch.context() as patch:
        interrupt_after(patch, 2)
        status, _, errors = command(mnist_mlp, *flags, "--seed", 7, "--out", folder)
    words = shlex.split(errors.partition("To go on: ")[2])
    assert status == 130
    assert words[:3] == ["python", "-m", "experiments.mnist_mlp"]
    assert not (folder / "result.json").exists()
    assert "is not finished" in command(mnist_mlp, "--replay", folder)[2]
    with pytest.raises(UsageError, match="is not finished"):
        trained_in(folder)

    (folder / "metrics.jsonl").write_text("{")  # As a power cut may leave it.
    assert "(resuming)" in succeed(mnist_mlp, *words[3:])
    assert outcome(folder) == outcome(unbroken)


@pytest.mark.slow
def test_a_finished_run_takes_more_epochs_from_another_folder(flags, unbroken, monkeypatch):
    shutil.copy(flags[1], "near.npz")
    succeed(mnist_mlp, "--data", "near.npz", "--seed", 7, "--epochs", 2, "--out", "run")
    monkeypatch.chdir("run")
    succeed(mnist_mlp, "--resume", "--out", ".", "--epochs", 4)
    assert outcome(Path()) == outcome(unbroken)
    assert find_run(Path()).flags["epochs"] == 4


@pytest.mark.parametrize(
    "failure",
    [
        pytest.param("a flag", marks=pytest.mark.slow),
        pytest.param("before the first step", marks=pytest.mark.slow),
        "after further epochs",
    ],
)
def test_a_finished_run_whose_further_epochs_fail_still_predicts_and_replays(failure, copy, flags):
    pictures = pn.data.load(flags[1]).train[0]
    before, more = trained_in(copy).probabilities(pictures), []
    with pytest.MonkeyPatch.context() as patch:
        if failure == "a flag":
            (copy / "tensorboard").write_text("in the way")
            more = ["--tensorboard"]
        elif failure == "before the first step":
            patch.setattr(jax.stages.Lowered, "compile", raising(KeyboardInterrupt()))
        else:
            interrupt_after(patch, 6)
        assert command(mnist_mlp, "--resume", "--out", copy, "--epochs", 8, *more)[0] in (1, 130)
    np.testing.assert_array_equal(trained_in(copy).probabilities(pictures), before)
    status, _, errors = command(predict, copy, flags[1])
    assert (status, "with which it finished 4" in errors) == (0, not more)
    assert ": identical" in succeed(mnist_mlp, "--replay", copy, "--out", "again")
    assert outcome(Path("again")) == outcome(copy)

    succeed(mnist_mlp, "--resume", "--out", copy)
    assert result_in(copy)["epochs"] == (4 if more else 8)


@pytest.mark.slow
def test_several_seeds_replay_as_they_finished_until_one_has_finished_more(flags):
    succeed(mnist_mlp, *flags, "--seeds", 6, 7, "--out", "sweep")
    with pytest.MonkeyPatch.context() as patch:
        interrupt_after(patch, 5)
        command(mnist_mlp, "--resume", "--out", "sweep", "--epochs", 6)
    assert succeed(mnist_mlp, "--replay", "sweep").count(": identical") == 2
    with pytest.MonkeyPatch.context() as patch:
        interrupt_after(patch, 5)
        command(mnist_mlp, "--resume", "--out", "sweep")
    assert "sweep/seed-6 is, and can be named alone" in command(mnist_mlp, "--replay", "sweep")[2]
    assert "after every epoch (4)" in succeed(mnist_mlp, "--replay", "sweep/seed-7")


def test_resuming_a_finished_run_with_all_its_flags_changes_no_result(flags, copy):
    before = (copy / "result.json").read_bytes()
    output = succeed(mnist_mlp, *flags, "--seed=7", "--batch-size=10000", "--out", copy, "--resume")
    assert result_in(copy)["weights_sha256"] in output
    assert (copy / "result.json").read_bytes() == before


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([], "add --resume"),
        (["--resume", "--seed", 100], "had --seed 7; leave off --seed"),  # The default, but typed.
        (["--resume", "--recipe=original"], "had --recipe scaled"),
        (["--resume", "--seeds", 7, 8], "had --seed 7; leave off --seeds"),
        (["--resume", "--train-examples", 9], "had no --train-examples"),
        (["--resume", "--data", "other.npz"], "changed"),
        (["--resume", "--epochs", 2], "epochs"),
    ],
)
def test_other_settings_are_refused_and_the_run_stays_as_it_was(more, message, copy):
    write_colors("other.npz", seed=1)
    before = files_in(copy)
    status, _, errors = command(mnist_mlp, "--out", copy, *more)
    assert status == 2
    assert message in errors
    assert files_in(copy) == before


def test_resume_without_out_takes_the_newest_run_that_agrees(unbroken, monkeypatch):
    for age, (name, changes) in enumerate(
        [
            ("foreign", None),
            ("replayed", {"replay_of": "elsewhere"}),
            ("lstm", {"experiment": "mnist_lstm"}),
            ("newer", {"flags": find_run(unbroken).flags | {"seed": 8}}),
            ("older", {}),
        ]
    ):
        path = shutil.copytree(unbroken, Path("runs", name)) / "manifest.json"
        manifest = json.loads(path.read_text())
        manifest["notes"] = {} if changes is None else manifest["notes"] | changes
        path.write_text(json.dumps(manifest))
        for file in path.parent.iterdir():
            os.utime(file, (100 - age, 100 - age))

    def found(*flags):
        output = command(mnist_mlp, "--resume", *flags)[1]
        return output.split()[1:3]

    monkeypatch.setattr(pn.data, "load", raising(KeyboardInterrupt()))
    monkeypatch.setattr(pn.data, "mnist", raising(KeyboardInterrupt()))
    assert found() == found("--epochs", 9) == ["runs/newer", "(resuming)"]
    assert found("--seed", 7) == ["runs/older", "(resuming)"]
    assert found("--seed", 9)[1] == "(new)"


def test_resume_with_nothing_to_resume_starts_and_says_so(flags, unbroken):
    status, _, errors = command(mnist_mlp, *flags, "--seed", 7, "--resume", "--tensorboard")
    folder = Path("runs/mnist_mlp-scaled-seed7-1")
    assert (status, "starts from the beginning" in errors) == (0, True)
    assert outcome(folder) == outcome(unbroken)
    assert list(folder.rglob("events.out.tfevents.*"))


def test_a_replay_needs_no_other_flag_and_leaves_the_run_untouched(copy, monkeypatch):
    before, pinned, pin = files_in(copy), [], pn.kernels.pin
    monkeypatch.setattr(pn.kernels, "pin", lambda choices: pinned.append(choices) or pin(choices))
    monkeypatch.chdir(copy)
    with pn.kernels.implementation("xla"):  # As PURENET_KERNELS=xla would.
        assert "replay of .: identical" in succeed(mnist_mlp, "--replay", ".")
    assert files_in(copy) == before
    assert pinned[0] == pn.read_run(copy).choices
    assert result_in(copy.parent / "mnist_mlp-scaled-seed7-replay-1")["kernels"] == "auto"


def test_a_replay_that_differs_names_the_epoch_and_exits_with_1(unbroken):
    other = write_colors("other.npz", seed=1)
    status, output, errors = command(mnist_mlp, "--replay", unbroken, "--data", other)
    assert status == 1
    assert "epoch 1" in output.partition("replay of")[2]
    assert "differs" in errors


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--replay", "copy", "--epochs", 9], "had --epochs 4"),
        (["--replay", "copy", "--out", "copy/inside"], "untouched"),
        (["--replay", "copy", "--resume"], "give only one"),
        (["--replay", "absent"], "no such folder"),
        (["--replay", "released"], "no manifest.json"),
        (["--resume", "--out", "released"], "never overwritten"),
        (["--out", "released"], "never overwritten"),
        (["--seeds", 3], "not a count"),
        (["--seeds", 3, 3], "different seeds"),
        (["--seeds", 1, 2**32], "must be from 0"),
        (["--seeds", 1, 2, "--seed", 100], "give only one"),
    ],
)
def test_what_cannot_be_done_is_refused_before_anything_is_written(words, message, copy, tmp_path):
    Path("released").mkdir()
    shutil.copy(Path(__file__).with_name("result_format_1.json"), "released/result.json")
    before = files_in(tmp_path)
    status, _, errors = command(mnist_mlp, *words)
    assert status == 2
    assert message in errors
    assert files_in(tmp_path) == before


def test_a_run_that_lost_its_manifest_resumes_as_the_message_says(flags, copy, unbroken):
    (copy / "manifest.json").write_text("{")
    assert "delete it, and resume" in command(mnist_mlp, "--resume", "--out", copy)[2]
    (copy / "manifest.json").unlink()
    succeed(mnist_mlp, *flags, "--seed", 7, "--resume", "--out", copy)
    assert pn.compare_runs(copy, unbroken).identical


def test_a_seed_that_blows_up_stops_no_other_and_stands_beside_the_mean(flags, monkeypatch):
    fit, blow_up = pn.fit, raising(pn.NonFiniteLossError("at step 3"))
    monkeypatch.setattr(pn, "fit", lambda *a, **k: (fit if k["seed"] else blow_up)(*a, **k))
    status, output, errors = command(mnist_mlp, *flags, "--seeds", 0, 1, "--out", "sweep")
    assert (status, "seed 0: at step 3" in errors, "\n1 of 2 " in output) == (1, True, True)
    result = result_in(Path("sweep"))
    assert "test_accuracy" not in result
    assert [member["error"] for member in result["members"]] == ["at step 3", None]


def test_a_run_of_format_1_still_opens_and_a_newer_one_is_refused():
    folder = shutil.copytree(Path(__file__).with_name("run_format_1"), Path("stored"))
    pictures, labels = pn.data.load(write_colors("new.npz", seed=1)).train
    assert (trained_in(folder).probabilities(pictures).argmax(1) == labels).all()
    assert "nothing at '/data/colors.npz'" in command(mnist_mlp, "--replay", folder)[2]

    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["notes"]["format_version"] = 2
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(pn.RunError, match="newer version"):
        trained_in(folder)


@pytest.mark.slow
def test_the_run_of_the_first_release_replays_within_rounding():
    stored = Path(__file__).with_name("run_format_1")
    command(mnist_mlp, "--replay", stored, "--data", write_colors("colors.npz"), "--out", "again")
    again, first = pn.read_run("again"), pn.read_run(stored)
    assert again.notes["pictures"]["mean"] == pytest.approx(first.notes["pictures"]["mean"])
    assert again.history[-1] == pytest.approx(first.history[-1], rel=1e-4)


def test_another_experiments_run_names_its_command(unbroken):
    assert "use python -m experiments.mnist_mlp" in command(combine, "--replay", unbroken)[2]


def test_tensorboard_without_its_extra_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "pip install tensorboard" in command(combine, "--tensorboard")[2]


def test_a_folder_in_use_is_refused(copy):
    with filelock.FileLock(copy / ".experiment.lock"):
        status, _, errors = command(mnist_mlp, "--resume", "--out", copy)
    assert status == 2
    assert "another run is writing" in errors


@pytest.mark.slow
def test_a_sweep_resumes_grows_and_replays_and_each_seed_is_its_solo_run(flags, unbroken):
    folder = Path("sweep")
    with pytest.MonkeyPatch.context() as patch:
        interrupt_after(patch, 2, times_to_let_pass=1)
        assert command(mnist_mlp, *flags, "--seeds", 6, 7, "--out", folder)[0] == 130
    assert "had --seeds 6 7" in command(mnist_mlp, "--resume", "--out", folder, "--seed", 6)[2]
    output = succeed(mnist_mlp, "--resume", "--out", folder, "--seeds", 6, 7, 8)
    assert outcome(folder / "seed-7") == outcome(unbroken)

    result = result_in(folder)
    losses = [result_in(folder / f"seed-{seed}")["test_loss"] for seed in (6, 7, 8)]
    reach = 4.302653 * np.std(losses, ddof=1) / np.sqrt(3)  # Student's t, from a table.
    assert result["test_loss"] == pytest.approx(np.mean(losses))
    assert result["test_loss_interval"] == pytest.approx(
        np.mean(losses) + np.array([-reach, reach])
    )
    assert [result[key] for key in ("seeds", "epochs", "batch_size")] == [[6, 7, 8], 4, 10_000]
    assert {"recipe", "learning_rate", "data", "data_fallback", "test_examples"} <= set(result)
    assert f"95% interval   {result['test_accuracy_interval'][0]:.2%} to" in output

    assert succeed(mnist_mlp, "--replay", folder).count(": identical") == 3
    assert succeed(mnist_mlp, "--replay", folder / "seed-8").count(": identical") == 1
    with pytest.raises(UsageError, match="name one, such as sweep/seed-6"):
        trained_in(folder)
