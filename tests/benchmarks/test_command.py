import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import _command, _contest, _machine

ROOT = Path(__file__).parents[2]


@pytest.fixture
def out_of_time(monkeypatch, tmp_path):
    """Runs the command with every deadline past. Returns its status and its tables by name."""

    def run(*flags, on_gpu):
        monkeypatch.setattr(_machine, "has_gpu", lambda: on_gpu)
        monkeypatch.setattr(_contest, "deadlines", lambda names, *_: [(n, 0) for n in names])
        status = _command.main([*flags, "--json", str(tmp_path / "results.json")])
        tables = json.loads((tmp_path / "results.json").read_text())["tables"]
        assert {row["status"] for table in tables for row in table["rows"]} == {"skipped"}
        return status, {table["name"]: [row["name"] for row in table["rows"]] for table in tables}

    return run


def test_a_cpu_times_only_the_step_by_default(out_of_time):
    names = ["purenet", "flax", "torch-nchw", "torch-channels-last", "torch-compile"]
    assert out_of_time(on_gpu=False) == (0, {"pooled, batch 128": names, "wide, batch 32": names})


def test_a_gpu_checks_first_lists_all_that_it_skips_and_fails_if_unchecked(out_of_time, capsys):
    status, tables = out_of_time(on_gpu=True)
    assert status == 1
    assert next(iter(tables)) == "recipe pooled"
    assert "avg_pool 2x2/2 3x56x56x64, bfloat16" in tables
    graphs = {"purenet-no-graph", "flax-scan", "flax-cuda-graph", "torch-cuda-graph"}
    assert graphs < set(tables["wide, batch 32, deterministic"])
    pool = tables["max_pool 2x2/2 1024x28x28x64, forward+backward, alone"]
    assert pool == ["purenet", "pallas", "lax", "torch"]
    assert {"pooled, batch 32", "wide, batch 4096"} < set(tables)
    assert "combine max of 80 4096x1024, forward+backward, alone" in tables
    assert "entries were skipped" in capsys.readouterr().out


@pytest.mark.slow
def test_all_runs_the_six_sections(out_of_time):
    _, tables = out_of_time("--all", "--sprint-data", "sample", on_gpu=False)
    assert tables["First step of resnet18"] == ["purenet", "flax"]
    assert set(tables) > {
        "wide, batch 32",
        "dense-100m, batch 32, float32",
        "attention causal 1x1024x4x64, forward, alone",
        "sprint, whole program",
        "distilgpt2, LoRA",
    }


@pytest.mark.parametrize(("flags", "rounds"), [([], ["3"] * 3), (["--rounds", "4"], ["4"] * 3)])
def test_a_section_has_its_own_rounds_unless_told(out_of_time, capsys, flags, rounds):
    out_of_time("--sections", "models", *flags, on_gpu=False)
    assert re.findall(r"(\d+) rounds", capsys.readouterr().out) == rounds


def test_networks_take_a_batch_size_and_only_the_layouts_that_differ(out_of_time):
    flags = "--sections networks --networks lstm decoder --network-batch 1 --contenders torch"
    assert out_of_time(*flags.split(), on_gpu=False)[1] == {
        "lstm, batch 1, float32": ["purenet", "torch-nchw"],
        "decoder, batch 1, float32": ["purenet", "torch-nchw", "torch-channels-last"],
    }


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


@pytest.mark.slow
def test_the_command_runs_without_tfds_and_tyro(tmp_path, monkeypatch):
    for package in ("tensorflow_datasets", "tyro"):
        (tmp_path / f"{package}.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    flags = "--recipes pooled --contenders purenet flax --rounds 2 --steps 1 --json"
    command = [sys.executable, "-m", "benchmarks", *flags.split(), tmp_path / "results.json"]
    assert b"| flax " in subprocess.check_output(command, cwd=ROOT)
    (step,) = json.loads((tmp_path / "results.json").read_text())["tables"]
    rounds = {row["name"]: len(row["milliseconds"]) for row in step["rows"]}
    assert rounds == {"purenet": 2, "flax": 2}
