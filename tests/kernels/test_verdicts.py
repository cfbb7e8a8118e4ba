"""What is kept of a check, also of one that never ends. Stand-ins on a CPU play the kernels."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import types
import warnings
from pathlib import Path

import jax
import pytest

from purenet import kernels
from purenet.kernels import _check, _primitive, _verdicts
from tests.kernels.cases import needs_kernels
from tests.kernels.stand_in import pools

pytestmark = needs_kernels
HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def checked(on_the_cpu, tmp_path, monkeypatch):
    """The numbers of the pools whose kernels this process has checked. They are right."""
    numbers = []

    def kernel(op, x):
        numbers.append(len(x) - 16)
        return op.reference(x)

    monkeypatch.setenv("PURENET_CACHE", str(tmp_path))
    monkeypatch.setattr(_primitive, "runnable", lambda op, *_: lambda x: kernel(op, x))
    with kernels.emulate("sm_90"):
        yield numbers


def next_run(count=1):
    """The paths that a new process would take, and all that it warns of."""
    _verdicts._known.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        paths = [choice.path for choice in pools(count)]
    return paths, " ".join(str(warning.message) for warning in caught)


@contextlib.contextmanager
def process(*behaviours):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONFAULTHANDLER": ""}
    command = [sys.executable, "-m", "tests.kernels.stand_in", *behaviours]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=HERE.parents[1], env=environment, **pipes) as running:
        try:
            yield running
        finally:
            running.kill()


def abort(*behaviours):
    with process(*behaviours) as running:
        assert running.wait(300) == -signal.SIGABRT, running.stderr.read()


def stop_a_hang(number):
    with process("hang") as running:
        assert running.stdout.readline() == "hanging\n", running.stderr.read()
        running.send_signal(number)
        assert running.wait(120) == -number
        return running.stderr.read()


def test_after_an_abort_every_run_takes_xla_and_says_why(checked):
    abort("abort")
    for _ in range(2):
        paths, warning = next_run()
        assert paths == ["xla"]
        assert "max_pool" in warning
        assert "crashed the process: Fatal Python error: Aborted" in warning
    assert not checked


@pytest.mark.slow
def test_checks_beside_an_abort_are_made_again_one_at_a_time():
    abort("beside", "abort", "beside", "beside")
    assert next_run(4)[0] == ["xla"] * 4
    abort("right", "abort", "right", "right")
    paths, warning = next_run(4)
    assert paths == ["pallas", "xla", "pallas", "pallas"]
    assert "crashed the process" in warning


def test_ctrl_c_ends_a_hang_and_names_it_and_only_the_next_run_takes_xla():
    assert "checking its kernel for max_pool" in stop_a_hang(signal.SIGINT)
    paths, warning = next_run()
    assert paths == ["xla"]
    assert "an earlier process ended during the check" in warning
    assert next_run() == (["pallas"], "")


@pytest.mark.slow
@pytest.mark.parametrize(("second", "path"), [(signal.SIGKILL, "xla"), (signal.SIGINT, "pallas")])
def test_a_check_has_failed_if_its_process_dies_again_but_not_after_ctrl_c(second, path):
    for number in (signal.SIGKILL, second):
        stop_a_hang(number)
        assert next_run()[0] == ["xla"]
    assert next_run()[0] == [path]


@pytest.mark.slow
def test_the_check_of_a_process_that_lives_is_neither_blamed_nor_waited_for():
    with process("hang") as running:
        assert running.stdout.readline() == "hanging\n"
        assert next_run() == (["pallas"], "")


def test_a_hang_that_nobody_stops_raises_and_later_runs_take_xla(monkeypatch, tmp_path):
    released = threading.Event()
    monkeypatch.setitem(_verdicts.LONGEST_SECONDS, "compile", 0.1)
    monkeypatch.setattr(_primitive, "runnable", lambda *_: lambda x: released.wait() and ())
    try:
        with pytest.raises(RuntimeError, match=r"max_pool .* hangs .* Start the program again"):
            next_run()
        [hanging] = _verdicts._known.values()
        shutil.copytree(tmp_path / "kernels", tmp_path / "at exit" / "kernels")
    finally:
        released.set()
    hanging.result(60)
    monkeypatch.setenv("PURENET_CACHE", str(tmp_path / "at exit"))
    for _ in range(2):
        paths, warning = next_run()
        assert paths == ["xla"]
        assert "did not compile within 0.1 s" in warning


def test_a_kernel_that_spoils_the_card_is_blamed_and_the_next_one_is_not(monkeypatch):
    spoiled = []

    def use_the_card(spoil=False):
        spoiled.extend([True] if spoil else [])
        if spoiled:
            raise jax.errors.JaxRuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")

    def kernel(op, *_):
        return lambda x: jax.pure_callback(
            lambda: use_the_card(spoil=True), jax.eval_shape(op.reference, x)
        )

    with monkeypatch.context() as patch:
        patch.setattr(_check, "_probe", lambda _: use_the_card())
        patch.setattr(_primitive, "runnable", kernel)
        assert next_run()[0] == ["xla"]
        with pytest.raises(jax.errors.JaxRuntimeError, match="ILLEGAL_ADDRESS"):
            next_run(2)
    paths, warning = next_run(2)
    assert paths == ["xla", "pallas"]
    assert "ILLEGAL_ADDRESS" in warning


def test_a_full_card_is_not_held_against_the_kernel(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_verdicts, "check", lambda *_: "RESOURCE_EXHAUSTED: out of memory")
        assert next_run()[0] == ["xla"]
    assert next_run() == (["pallas"], "")


def test_a_kernel_is_checked_once_for_each_version_of_cudnn(monkeypatch, checked):
    for version, checks in [(92400, 1), (92400, 1), (92600, 2), (92400, 2)]:
        plugin = types.SimpleNamespace(cudnn_get_version=lambda version=version: version)
        monkeypatch.setitem(sys.modules, "jax_cuda13_plugin._versions", plugin)
        assert next_run() == (["pallas"], "")
        assert len(checked) == checks


@pytest.mark.parametrize(
    ("stored", "checks"),
    [
        ((HERE / "verdict-v1.json").read_text(), 1),
        ((HERE / "verdict-v1-passed.json").read_text(), 1),
        ((HERE / "verdict-v2.json").read_text(), 0),
        ("{", 1),
    ],
    ids=["a failure of version 1", "a pass of version 1", "a pass of version 2", "damaged"],
)
def test_a_stored_verdict_counts_unless_it_is_old_or_damaged(tmp_path, checked, stored, checks):
    next_run()
    [verdict] = tmp_path.glob("kernels/verdicts/*.json")
    verdict.write_text(stored)
    checked.clear()
    for _ in range(2):
        assert next_run()[0] == ["pallas"]
        assert len(checked) == checks


def test_a_cache_that_cannot_be_written_only_costs_the_check_again(tmp_path, checked):
    (tmp_path / "kernels").write_text("in the way")
    assert next_run() == next_run() == (["pallas"], "")
    assert len(checked) == 2
