"""The sections `sprint` and `startup`."""

import pytest

import purenet as pn


def test_sprint_without_mnist_says_so_and_names_the_way_out(command, monkeypatch, capsys):
    def unavailable():
        raise pn.data.DataUnavailableError("no network")

    monkeypatch.setattr(pn.data, "mnist", unavailable)
    assert command("--sections sprint")["sprint"]["MNIST"]["status"] == "missing"
    assert "--sprint-data sample" in capsys.readouterr().out


@pytest.mark.slow
def test_a_warm_start_finds_the_programs_that_a_cold_one_compiles(command):
    tables = command("--sections startup --startup-network decoder --network-width 2")
    assert {row["status"] for rows in tables.values() for row in rows.values()} == {"ok"}
    fits = tables["Fit of pooled, one step and validation"]
    assert fits["warm"]["median_milliseconds"] < fits["cold"]["median_milliseconds"]


@pytest.mark.slow
def test_sprint_learns_the_sample_and_runs_as_a_program(command):
    tables = command("--sections sprint --sprint-data sample")
    assert tables["sprint, training"]["purenet"]["measures"]["accuracy"][0] > 0.96
    assert tables["sprint, whole program"]["purenet-cold"]["status"] == "ok"
