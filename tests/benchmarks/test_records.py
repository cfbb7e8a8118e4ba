"""The sections `sprint`, `parts`, `imports`, `refit` and `init`."""

import pytest

import purenet as pn
from benchmarks.step import contenders, parts


def test_the_floors_count_the_products_and_floats_of_pooled():
    work = parts.least_work(contenders.make_job("pooled", steps=1, kernels="auto", batch_size=2))
    first, second, dense = 2 * 784 * 9 * 32, 2 * 196 * 9 * 32 * 64, 2 * 3136 * 10
    products = [first, first, second, 2 * second, dense, 2 * dense, 0]
    assert [part.flops for part in work.values()] == [2 * count for count in products]
    assert work["conv_1 forward"].floats == 2 * 196 * 32 + 9 * 32 * 64 + 2 * 49 * 64


def test_sprint_without_mnist_says_so_and_names_the_way_out(command, monkeypatch, capsys):
    def unavailable():
        raise pn.data.DataUnavailableError("no network")

    monkeypatch.setattr(pn.data, "mnist", unavailable)
    assert command("--sections sprint")["sprint"]["MNIST"]["status"] == "missing"
    assert "--sprint-data sample" in capsys.readouterr().out


@pytest.mark.slow
def test_every_part_with_a_floor_is_in_the_profile_and_imports_start_fresh(command):
    tables = command("--sections parts imports refit init --recipes pooled")
    measures = tables["parts of pooled"]["purenet"]["measures"]
    for part in parts.least_work(contenders.make_job("pooled", steps=1, kernels="auto")):
        assert measures[part][0] > 0
    for section in ("imports", "refit", "init"):
        assert {row["status"] for row in tables[section].values()} == {"ok"}


@pytest.mark.slow
def test_sprint_learns_the_sample_and_runs_as_a_program(command):
    tables = command("--sections sprint --sprint-data sample")
    assert tables["sprint, training"]["purenet"]["measures"]["accuracy"][0] > 0.96
    assert tables["sprint, whole program"]["purenet-cold"]["status"] == "ok"
