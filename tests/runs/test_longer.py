"""A finished run that is given more epochs keeps its weights until it has finished those too."""

import shutil

import jax
import numpy as np
import pytest

import purenet as pn
from tests.train.problems import Interruption, fit_clock, interrupt_after

SCORES = (5, 4, 3, 2, 1, 0.5)


def fit(folder, epochs, **options):
    """The one weight counts the epochs. The loss of the fifth is NaN."""
    stop = pn.Stop(patience=9, every=3)
    return fit_clock(
        SCORES, stop, blows_up_at=4, epochs=epochs, run_dir=folder, resume=True, **options
    )


@pytest.fixture(scope="module")
def two_epochs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    fit(folder, 2)
    return folder


@pytest.fixture
def run(two_epochs, tmp_path):
    return shutil.copytree(two_epochs, tmp_path / "run")


def kept(folder):
    run = pn.read_run(folder)
    return run.weights()[0]["time"], run.finished_epochs, len(run.history), run.finished


def test_a_step_that_does_not_compile_costs_no_weights(run, two_epochs, monkeypatch):
    def refuse(*_, **__):
        raise Interruption

    monkeypatch.setattr(jax.stages.Lowered, "compile", refuse)
    with pytest.raises(Interruption):
        fit(run, 4)
    assert kept(run) == (2, 2, 2, False)
    assert pn.compare_runs(run, two_epochs, epochs=2).identical


def test_the_weights_outlast_further_epochs_that_end_badly_and_go_at_the_next_end(run, two_epochs):
    with pytest.raises(Interruption):
        fit(run, 4, on_epoch=interrupt_after(3))
    assert kept(run) == (2, 2, 3, False)
    with pytest.raises(pn.NonFiniteLossError):
        fit(run, 6)
    assert kept(run) == (2, 2, 4, False)
    assert "with which it finished 2 epochs" in pn.write_report(run, None, None).read_text("utf-8")

    # Only the shorter run has validated its second epoch.
    assert pn.compare_runs(run, two_epochs, epochs=2).identical
    assert pn.compare_runs(run, two_epochs, epochs=3).first_epoch == 2

    fit(run, 4)
    assert kept(run) == (4, 4, 4, True)


def test_a_run_that_has_never_finished_gives_its_best_weights_so_far(tmp_path):
    with pytest.raises(pn.NonFiniteLossError):
        fit(tmp_path, 6)
    assert kept(tmp_path) == (3, None, 4, False)


def test_a_run_that_is_cut_to_end_between_two_checks_is_validated_there(tmp_path):
    with pytest.raises(Interruption):
        fit(tmp_path, 4, on_epoch=interrupt_after(2))
    assert fit(tmp_path, 2, checkpoint_seconds=0).history[-1]["validation_loss"] == SCORES[1]


def test_a_lost_checkpoint_does_not_let_fewer_epochs_replace_the_weights(run):
    max((run / "checkpoints").iterdir()).unlink()
    with pytest.raises(pn.RunError, match="with 1 epochs, as the run has reached epoch 2; ask for"):
        fit(run, 1)
    assert kept(run) == (2, 2, 2, True)


@pytest.mark.parametrize("reader", ["event_accumulator", "plugin_event_accumulator"])
def test_a_tensorboard_reader_that_stays_open_shows_each_epoch_once(reader, tmp_path):
    events = pytest.importorskip(f"tensorboard.backend.event_processing.{reader}")

    def opened():
        return events.EventAccumulator(str(tmp_path / "tensorboard"))

    def shown(reader):
        if hasattr(reader.Reload(), "Scalars"):
            return [(event.step, event.value) for event in reader.Scalars("loss")]
        return [(event.step, *event.tensor_proto.float_val) for event in reader.Tensors("loss")]

    fit(tmp_path, 1, tensorboard=True)
    left_open = opened()
    assert shown(left_open) == [(1, 0)]
    fit(tmp_path, 2, tensorboard=True)
    assert shown(left_open) == [(1, 0), (2, -1)]
    fit(tmp_path, 3, tensorboard=True)
    max((tmp_path / "checkpoints").iterdir()).unlink()  # So the third epoch is trained twice.
    fit(tmp_path, 4, tensorboard=True)
    assert shown(left_open) == shown(opened()) == [(n, 1 - n) for n in np.arange(1, 5)]
