"""Signals in real processes: with forked workers, and under `jax.distributed`."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import purenet as pn

pytestmark = pytest.mark.slow

START = """
import multiprocessing, os, signal, sys, time
import jax
from tests.train.line import X, Y, fit_line
"""
FORKING = """
class Forking:
    def __len__(self):
        return 4

    def __getitem__(self, number):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.apply_async(time.sleep, (600,))  # Only SIGTERM ends this worker.
            return X[pool.apply(abs, (number,))], Y[number]

fit_line(data=Forking(), epochs=2, run_dir=sys.argv[1])
"""
DISTRIBUTED = """
address, process, when, folder = sys.argv[1:]
jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)

def terminate(now):
    if now and process == "1":
        os.kill(os.getpid(), signal.SIGTERM)

class Source:
    reads = 0

    def __len__(self):
        return 4

    def __getitem__(self, number):
        self.reads += 1
        terminate(when == "during" and self.reads == 100)
        return X[number], Y[number]

terminate(when == "before")
mesh = jax.make_mesh((2,), ("data",))
fit_line(data=Source(), epochs=10**9, mesh=mesh, run_dir=folder or None)
"""
AFTER = """
jax.distributed.initialize(sys.argv[1], 1, 0, coordinator_bind_address=sys.argv[1])
fit_line(epochs=2, on_epoch=lambda _: None)
os.kill(os.getpid(), signal.SIGTERM)  # JAX only notes it.
time.sleep(0.1)
"""


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def statuses(script, *arguments_of_each):
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"JAX_PLATFORMS": "cpu"}}
    processes = [
        subprocess.Popen([sys.executable, "-c", START + script, *map(str, arguments)], **options)
        for arguments in arguments_of_each
    ]
    try:
        return [process.wait(timeout=180) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_a_source_can_end_the_workers_that_it_forks(tmp_path):
    assert statuses(FORKING, [tmp_path]) == [0]
    assert pn.read_run(tmp_path).finished


def test_after_a_fit_sigterm_goes_to_jaxs_handler_again():
    assert statuses(AFTER, [free_address()]) == [0]


@pytest.mark.parametrize(("when", "with_folder"), [("before", True), ("during", False)])
def test_sigterm_to_one_of_two_processes_stops_both(when, with_folder, tmp_path):
    address, folder = free_address(), tmp_path if with_folder else ""
    first, second = statuses(DISTRIBUTED, *([address, n, when, folder] for n in (0, 1)))
    assert first == -signal.SIGTERM
    assert second in (-signal.SIGTERM, -signal.SIGABRT)  # JAX aborts once process 0 has gone.
    assert any(tmp_path.glob("checkpoints/*")) == with_folder
