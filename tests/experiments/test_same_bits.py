"""The published digests. Where one differs on some processor, mend the op and keep the digest."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from purenet.runs import unportable_processor

ROOT = Path(__file__).parents[2]
IS_PINNED = (
    f"jax=={jax.__version__} ; python_full_version >=" in (ROOT / "constraints.txt").read_text()
)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not IS_PINNED, reason="the digests are those of the pinned jax"),
    pytest.mark.skipif(bool(unportable_processor()), reason="the digests need AVX2"),
]


def published(network):
    return re.search(rf"\| `{network}`.* \| `(\w+)` \|", (ROOT / "docs/runs.md").read_text())[1]


def output(code, threads, *under):
    """It compiles as users do, and anew: a cached program was made for other threads."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("JAX", "XLA"))}
    env |= {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": str(threads)}
    command = [*under, sys.executable, "-c", code]
    return subprocess.check_output(command, cwd=ROOT, env=env, text=True).strip()


def printed(network, threads, *under):
    code = (
        f"from purenet.kernels.native import bridge; bridge.MOST_THREADS = {threads}\n"
        f"from experiments.same_bits import digest; print(digest({network!r}))"
    )
    return output(code, threads, *under)


@pytest.mark.parametrize(("network", "threads"), [("layers", 13), ("transformer", 1), ("lstm", 13)])
def test_any_processor_and_number_of_threads_gives_the_published_digest(network, threads):
    assert printed(network, threads) == published(network)


def test_the_readme_has_the_same_digest():
    assert f"`{published('layers')}`" in (ROOT / "README.md").read_text()


@pytest.mark.skipif("PURENET_VALGRIND" not in os.environ, reason="it takes minutes")
def test_the_processor_that_valgrind_shows_gives_the_published_digest():
    assert shutil.which("valgrind"), "install valgrind"
    network = os.environ["PURENET_VALGRIND"]
    assert printed(network, 1, "valgrind", "-q", "--tool=none") == published(network)


def test_a_large_sum_over_several_axes_is_the_same_on_any_threads():
    code = (
        "import numpy as np; from purenet.core import portable_jit\n"
        "x = np.random.default_rng(0).standard_normal((8, 64, 64, 10), np.float32)\n"
        "print(portable_jit(lambda x: x.sum((0, 1, 2)))(x).tobytes())"
    )
    assert output(code, 1) == output(code, 13)
