import numpy as np
import optax
import pytest

import purenet as pn
from tests.train.problems import (
    ONE,
    TEN,
    Interruption,
    fit_clock,
    fit_losses,
    interrupt_after,
    output_as_loss,
)

NAN = float("nan")
SCORES = (0.5, 0.3, 0.4, 0.45, 0.5, 0.2, 0.19, 0.18)


def outcome(result):
    assert result.params["time"] == result.best_epoch
    return len(result.history), result.best_epoch, result.reason


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"patience": 2}, (4, 2, "plateau")),
        ({"patience": 4}, (8, 8, "epochs")),
        ({"patience": 2, "min_epochs": 5}, (5, 2, "plateau")),
        ({"patience": 2, "min_epochs": 6, "min_improvement": 0.05}, (8, 8, "plateau")),
        ({"patience": 1, "min_improvement": 0.25}, (2, 2, "plateau")),
        ({"target": 0.25}, (6, 6, "target")),
        ({"target": 0.35, "min_epochs": 3}, (3, 2, "target")),
        ({"patience": 2, "every": 2}, (4, 2, "plateau")),
        ({"patience": 3, "mode": "max"}, (4, 1, "plateau")),
        ({"target": 0.5, "mode": "max"}, (1, 1, "target")),
    ],
)
def test_it_fires_as_told_and_gives_the_best_epoch(rule, expected):
    assert outcome(fit_clock(SCORES, pn.Stop(**rule))) == expected


def test_it_can_end_a_run_that_has_no_last_epoch(capsys):
    result = fit_clock(SCORES, pn.Stop(patience=2), epochs=None, progress=True)
    assert outcome(result) == (4, 2, "plateau")
    assert "\nepoch 4  " in capsys.readouterr().out


def test_the_patience_survives_an_interruption(tmp_path):
    with pytest.raises(Interruption):
        fit_clock(SCORES, pn.Stop(patience=2), run_dir=tmp_path, on_epoch=interrupt_after(3))
    assert pn.read_run(tmp_path).weights()[0]["time"] == 2
    result = fit_clock(SCORES, pn.Stop(patience=2), run_dir=tmp_path, resume=True)
    assert outcome(result) == (4, 2, "plateau")


def test_a_validation_score_of_nan_raises_and_the_best_weights_stay_on_disk(tmp_path):
    with pytest.raises(pn.NonFiniteLossError, match="the validation loss is nan"):
        fit_clock((0.5, 0.3, NAN), pn.Stop(), run_dir=tmp_path)
    run = pn.read_run(tmp_path)
    assert (len(run.history), run.weights()[0]["time"]) == (2, 2)


def test_a_training_metric_of_nan_is_stored_as_text(tmp_path):
    fit_losses([1], batch_size=1, metrics={"odd": lambda y, _: y * NAN}, run_dir=tmp_path)
    assert np.isnan(pn.read_run(tmp_path).history[0]["odd"])
    assert '"odd": "NaN"' in (tmp_path / "metrics.jsonl").read_text()


def test_a_last_epoch_between_checks_competes_but_leaves_no_mark_on_a_longer_run(tmp_path):
    stop = pn.Stop(every=5)
    short = fit_clock(SCORES, stop, epochs=2, run_dir=tmp_path)
    assert outcome(short) == (2, 2, "epochs")
    longer = fit_clock(SCORES, stop, epochs=5, run_dir=tmp_path, resume=True)
    assert outcome(longer) == (5, 5, "epochs")
    assert longer.history == fit_clock(SCORES, stop, epochs=5).history
    assert ["validation_loss" in record for record in longer.history] == [False] * 4 + [True]


def test_a_run_cut_down_to_the_epochs_that_it_has_validates_the_last(tmp_path):
    with pytest.raises(Interruption):
        fit_clock(SCORES, pn.Stop(every=5), run_dir=tmp_path, on_epoch=interrupt_after(2))
    result = fit_clock(SCORES, pn.Stop(every=5), epochs=2, run_dir=tmp_path, resume=True)
    assert outcome(result) == (2, 2, "epochs")


def test_a_ladder_goes_back_to_the_best_weights_with_a_fresh_optimizer():
    # With a count left over from the first stage, the second would take steps of 100.
    first, second = optax.sgd(lambda _: 1.0), optax.sgd(lambda n: 4.0 + 96 * (n > 2))
    times = []
    result = fit_clock(
        (0.5, 0.3, 0.4, 0.4, 9, 0.1, *[9] * 9),
        pn.Stop(patience=2),
        [first, second],
        on_epoch=lambda end: times.append(float(end.train_state.params["time"])),
    )
    assert times == [1, 2, 3, 4, 6, 10, 14]
    assert [record["stage"] for record in result.history] == [0] * 4 + [1] * 3
    assert result.turns == [{"stage": 1, "epoch": 5, "reason": "plateau"}]
    assert (result.params["time"], result.best_epoch, result.reason) == (6, 5, "plateau")


def test_a_non_finite_loss_repeats_its_epoch_with_the_next_optimizer(capsys):
    scores = (0.5, 0.3, *[9] * 8)
    stop = pn.Stop(every=2)  # So the first epoch's weights do not become the best.
    result = fit_clock(scores, stop, [TEN, ONE], blows_up_at=10, epochs=3, progress=True)
    assert [(r["epoch"], r["step"], r["stage"]) for r in result.history] == [
        (1, 1, 0),
        (2, 2, 1),
        (3, 3, 1),
    ]
    assert (result.params["time"], len(result.step_losses)) == (2, 3)
    said = "the loss is nan at step 2, in epoch 2: on with optimizer 2 of 2, from the starting"
    assert said in capsys.readouterr().out


def test_with_no_optimizer_left_it_raises_and_the_last_good_checkpoint_stays(tmp_path):
    ladder = [ONE, optax.sgd(lambda count: 1 / (1 - count))]  # Its second step is infinite.
    with pytest.raises(pn.NonFiniteLossError, match="at step 8, in epoch 8"):
        fit_clock(SCORES, pn.Stop(patience=3), ladder, run_dir=tmp_path)
    newest = max((tmp_path / "checkpoints").iterdir())
    assert pn.load(newest)["train_state"]["params"]["time"] == 3


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"metric": "accuracy"}, 'needs mode="max" if a higher accuracy is better'),
        ({"mode": "up"}, "got 'up'"),
        ({"patience": 0}, "patience must be at least 1"),
        ({"every": 0}, "every must be at least 1"),
        ({"min_epochs": -1}, "min_epochs must be 0 or more"),
        ({"min_improvement": -1}, "min_improvement must be 0 or more"),
        ({"target": NAN}, "target must be a finite number"),
    ],
)
def test_a_bad_rule_is_refused(rule, message):
    with pytest.raises(ValueError, match=message):
        pn.Stop(**rule)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stop": None, "optimizer": [ONE, TEN]}, "is a ladder, which needs a rule"),
        ({"optimizer": []}, "the ladder is empty"),
        ({"optimizer": [ONE, 0.1]}, "must be one optax optimizer"),
        ({"optimizer": [ONE], "metrics": {"stage": output_as_loss}}, "cannot be named 'stage'"),
        ({"stop": 3}, "stop must be a rule"),
        ({"validation": None}, "pass validation="),
        (
            {"stop": pn.Stop(metric="top", mode="max")},
            r"watches 'top', but the scores are \['loss'",
        ),
        ({"stop": pn.Stop(), "epochs": None}, "unless stop has a patience or a target"),
    ],
)
def test_a_rule_that_cannot_work_is_refused(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_clock(SCORES, **{"stop": pn.Stop(patience=1)} | change)
