"""The sections `checkpoints` and `sweep`."""

import types

import pytest

from benchmarks._contest import Outcome
from benchmarks._report import summarize
from benchmarks.runs import _kept_fit, checkpoints, loop
from purenet.runs import Folder, RunWriter
from purenet.train import _dispatch


def test_the_share_counts_the_opening_once_and_each_epoch_five_times():
    measures = {
        "train_seconds": [40.04],  # Two epochs, so the recipe's five take 100 s.
        "compile_seconds": [6],
        "steps": [1000],
        "opening_seconds": [1],
        "choices_seconds": [0.3],
        "in_epoch_seconds": [0.04],
        "epoch_end_seconds": [0.2],
        "closing_seconds": [0.1],
    }
    kept = Outcome(name="kept", library="purenet", turn_seconds=[50], measures=measures)
    failed = Outcome(name="plain", library="purenet", status="failed", problem="why")
    text = " ".join(checkpoints.render(summarize("", "", [kept, failed]), epochs=2).split())
    assert "| kept | 50.00 | 40.04 | 6.00 | 3.96 |" in text
    assert "metrics | 100.0 | 5 | 0.500 | 0.50% |" in text
    assert "| all | - | - | 2.000 | 2.00% |" in text
    assert "40.0 ms a step" in text
    assert "plain failed: why" in text


@pytest.mark.slow
def test_each_piece_of_work_for_the_folder_is_on_the_clock_in_its_own_part(cheaply, monkeypatch):
    clock = types.SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(_kept_fit, "time", clock)

    def takes(seconds, owner, name):
        real = getattr(owner, name)

        def slowed(*arguments):
            clock.now += seconds
            return real(*arguments)

        monkeypatch.setattr(owner, name, slowed)

    takes(2000, RunWriter, "__init__")
    takes(100, _dispatch.Dispatcher, "choices")
    takes(10, Folder, "add_checkpoint")
    takes(2, RunWriter, "finish")
    flags = "--sections checkpoints --checkpoint-examples 256 128 --checkpoint-epochs 3"
    kept, plain = (row["measures"] for row in cheaply(flags)["checkpoints"].values())
    parts = ["opening", "choices", "in_epoch", "epoch_end", "closing"]
    assert [kept[f"{part}_seconds"] for part in parts] == [[2000], [100], [0], [30], [2]]
    assert clock.now == 2132
    assert kept["steps"] == plain["steps"] == [6]


@pytest.mark.slow
def test_a_sweep_and_the_calls_of_fit_train_the_same_members(cheaply):
    tables = cheaply("--sections sweep --sweep-over seeds rates --sweep-members 3 --sweep-steps 2")
    losses = []
    for rows in tables.values():
        first, *others = (row["measures"] for row in rows.values())
        losses.append(first["loss"])
        for other in others:
            assert other["steps"] == first["steps"] == [6]
            assert other["loss"] == pytest.approx(first["loss"], rel=1e-5)
    assert losses[0] != pytest.approx(losses[1], rel=1e-3)


@pytest.mark.slow
def test_train_loop_and_the_scan_do_the_same_work_and_a_history_has_both_ends(cheaply, monkeypatch):
    monkeypatch.setattr(loop, "_STEPS", {"dense": 3})
    monkeypatch.setattr(loop, "_LATE", 110)
    tables = cheaply("--sections loop history")
    ours, scan = (row["measures"]["loss"] for row in tables["loop, dense"].values())
    assert ours == pytest.approx(scan, rel=0.1)
    [early], [late], [growth] = tables["history"]["with run_dir"]["measures"].values()
    assert growth == late / early


@pytest.mark.slow
def test_each_contender_of_the_memory_section_trains(cheaply):
    rows = cheaply("--sections memory --memory-width 4")["memory"]
    assert [row["status"] for row in rows.values()] == ["ok"] * 3
