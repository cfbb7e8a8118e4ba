import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import _budget, _command, _machine
from benchmarks.step.contenders import NAMES

ROOT = Path(__file__).parents[2]
LONG_SECTIONS = ("sprint", "lstm of", "checkpoints", "streaming", "sweep", "loading")


@pytest.fixture
def out_of_time(monkeypatch, tmp_path):
    """Runs the command with every deadline past. Returns its status and its tables by name."""

    def run(*flags, on_gpu):
        monkeypatch.setattr(_machine, "has_gpu", lambda: on_gpu)
        monkeypatch.setattr(_budget, "deadlines", lambda names, *_: [(n, 0) for n in names])
        status = _command.main([*flags, "--json", str(tmp_path / "results.json")])
        tables = json.loads((tmp_path / "results.json").read_text())["tables"]
        assert {row["status"] for table in tables for row in table["rows"]} == {"skipped"}
        return status, {table["name"]: [row["name"] for row in table["rows"]] for table in tables}

    return run


def test_a_cpu_times_only_the_step_by_default(out_of_time):
    names = ["purenet", "flax", "torch-nchw", "torch-channels-last", "torch-compile"]
    assert out_of_time(on_gpu=False) == (0, {"pooled": names, "wide": names})


def test_a_gpu_checks_first_lists_all_that_it_skips_and_fails_if_unchecked(out_of_time, capsys):
    status, tables = out_of_time(on_gpu=True)
    assert status == 1
    assert next(iter(tables)) == "recipe pooled"
    assert "avg_pool 2x2/2 3x56x56x64, bfloat16" in tables
    assert tables["wide"] == tables["wide, deterministic"] == NAMES
    pool = tables["max_pool 2x2/2 1024x28x28x64, forward+backward, alone"]
    assert pool == ["purenet", "pallas", "lax", "torch"]
    assert {"pooled at batch 32", "wide at batch 4096"} < set(tables)
    assert "entries were skipped" in capsys.readouterr().out
    assert not [name for name in tables if name.startswith(LONG_SECTIONS)]


@pytest.mark.slow
def test_all_adds_the_long_sections_and_those_that_cannot_write_their_files_say_so(out_of_time):
    flags = "--all --sweep-over seeds rates --sprint-data sample"
    _, tables = out_of_time(*flags.split(), on_gpu=False)
    sweeps = ["sweep-serial", "sweep-vectorized", "fit-new-optimizer"]
    assert {name: rows for name, rows in tables.items() if name.startswith(LONG_SECTIONS)} == {
        "sprint, training": ["purenet", "torch-channels-last", "torch-nchw"],
        "sprint, whole program": ["purenet", "purenet-cold", "torch"],
        "lstm of 96 units": ["purenet", "flax", "flax-scan", "flax-unrolled", "torch"],
        "checkpoints": ["with run_dir", "without"],
        "streaming speed": ["writing the files"],
        "streaming memory": ["writing the files"],
        "sweep of 8 seeds": [*sweeps, "fit-shared-optimizer"],
        "sweep of 8 rates": sweeps,
        "loading idx": ["writing the files"],
        "loading csv": ["writing the files"],
    }


@pytest.mark.parametrize(("flags", "rounds"), [([], ["7", "2"]), (["--rounds", "4"], ["4", "4"])])
def test_long_turns_get_fewer_rounds_unless_told(out_of_time, capsys, flags, rounds):
    out_of_time("--sections", "lstm", "sweep", *flags, on_gpu=False)
    assert re.findall(r"(\d+) rounds", capsys.readouterr().out) == rounds


def test_the_time_for_an_example_has_all_batch_sizes_in_one_contest(out_of_time):
    flags = "--sections examples --recipes wide --batch-sizes 64 8 64"
    assert out_of_time(*flags.split(), on_gpu=False) == (0, {"an example of wide": ["8", "64"]})


def test_ops_are_filtered_by_name_mode_and_pass(out_of_time):
    flags = "--sections ops --ops avg_pool --match padded --modes scan --passes forward"
    _, tables = out_of_time(*flags.split(), on_gpu=False)
    assert list(tables.items())[3:] == [
        ("avg_pool 3x3/1 padded 8x28x28x128, forward, scan", ["purenet", "lax"])
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--contenders torch-cuda-graph", "no GPU for torch-cuda-graph"),
        ("--match 9x9", "no case of"),
        ("--fold-inputs 1", "from 2 up"),
    ],
)
def test_flags_that_leave_nothing_to_time_are_refused(out_of_time, capsys, flags, message):
    with pytest.raises(SystemExit):
        out_of_time(*flags.split(), on_gpu=False)
    assert message in capsys.readouterr().err


def test_time_that_a_section_leaves_goes_to_the_later_ones():
    clock = iter([0, 5, 90]).__next__
    found = dict(_budget.deadlines({"a": 2, "b": 1, "c": 2}, _budget.end_of(100, 0), clock))
    assert found == pytest.approx({"a": 38, "b": 35, "c": 95})


@pytest.mark.slow
def test_the_command_runs_without_tfds_and_tyro(tmp_path, monkeypatch):
    for package in ("tensorflow_datasets", "tyro"):
        (tmp_path / f"{package}.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    flags = "--recipes pooled --contenders purenet flax --rounds 2 --steps 1 --json"
    command = [sys.executable, "-m", "benchmarks", *flags.split(), tmp_path / "results.json"]
    assert b"the speed of flax" in subprocess.check_output(command, cwd=ROOT)
    (step,) = json.loads((tmp_path / "results.json").read_text())["tables"]
    rounds = {row["name"]: len(row["milliseconds"]) for row in step["rows"]}
    assert rounds == {"purenet": 2, "flax": 2}
