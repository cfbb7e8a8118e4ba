"""The second gate: every kernel compiles for each card that it claims, within that card's means."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from experiments.recipes import RECIPES
from purenet.kernels._op import HAS_KERNELS
from purenet.kernels._settings import CARDS
from purenet.kernels._verdicts import cudnn_version
from tests.kernels.gpu.catalogue import IS_OLDER_JAX, compiled_for

CAN_COMPILE = HAS_KERNELS and importlib.util.find_spec("jax_cuda13_plugin") is not None
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not CAN_COMPILE and not os.environ.get("PURENET_REQUIRE_GATES"),
        reason="needs jax's CUDA plugin, which `make gates` installs",
    ),
]
# Whole steps and loops. The older jax gets one, for the options of its CUDA graph.
STEPS = ["pooled auto", "pooled lax", "wide lax", "odd batch", "like pooled"]
LOOPS = [f"{name} loop" for name in (*RECIPES, "sprint", "accurate")]
PROGRAMS = (
    ["pooled loop"]
    if IS_OLDER_JAX
    else [*STEPS, *LOOPS, "no graph", "vmap", "split batch", "embedding"]
)


def on(architecture, *values, kind="program"):
    """Parameters that keep to one worker, which then compiles for the card just once."""
    marks = pytest.mark.xdist_group(f"{architecture}-{kind}")
    return pytest.param(
        architecture, *values, marks=marks, id="-".join([architecture, *map(str, values)])
    )


@functools.cache
def reports(architecture, kind):
    wanted = [f"program {name}" for name in PROGRAMS] if kind == "program" else [kind]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "reports.json")
        finished = subprocess.run(
            [sys.executable, "-m", "tests.kernels.gpu.deviceless", architecture, output, *wanted],
            cwd=Path(__file__).parents[3],
            env={**os.environ, "JAX_PLATFORMS": "cpu"},
            capture_output=True,
            text=True,
        )
        return finished.stderr[-3000:] if finished.returncode else json.loads(output.read_text())


def report(architecture, name, kind="program"):
    if kind == "program" and name not in PROGRAMS:
        assert IS_OLDER_JAX
        pytest.skip("left to the newer jax")
    assert isinstance(reports(architecture, kind), dict), reports(architecture, kind)
    found = reports(architecture, kind)[f"{kind} {name}"]
    assert "error" not in found, found["error"]
    return found


def assert_fits(architecture, found):
    assert {name.removesuffix("a") for name in found["architectures"]} == {architecture}
    assert set(found["spills"]) == {0}
    assert found["shared_memory"] <= CARDS[architecture].shared_memory
    assert found["warnings"] == []


@pytest.mark.parametrize(
    ("architecture", "case"), [on(a, case, kind="case") for a in CARDS for case in compiled_for(a)]
)
def test_a_kernel_compiles_with_no_spills_inside_shared_memory(architecture, case):
    found = report(architecture, case, "case")
    assert_fits(architecture, found)
    assert (found["shared_memory"] > 0) == case.op.startswith("conv")


@pytest.mark.parametrize("architecture", [on("sm_90")])
def test_the_kernels_compile_under_vmap(architecture):
    found = report(architecture, "vmap")
    assert_fits(architecture, found)
    assert found["kernels"] == 3


@pytest.mark.parametrize("architecture", [on("sm_90")])
def test_auto_compiles_the_kernels_for_each_card_of_a_mesh(architecture):
    found = report(architecture, "split batch")
    assert_fits(architecture, found)
    assert found["kernels"] == 3
    collectives = [kind for kind in found["thunks"] if kind.startswith("kAll")]
    assert collectives
    assert all(kind.startswith("kAllReduce") for kind in collectives)


@pytest.mark.parametrize(
    ("architecture", "step"), [on("sm_90", n) for n in ("pooled auto", "odd batch")]
)
def test_a_recipe_s_step_has_no_spills_and_no_xla_convolution(architecture, step):
    found = report(architecture, step)
    assert_fits(architecture, found)
    assert set(found["architectures"]) == {"sm_90a"}
    assert found["thunks"].count("kCustomCall") == 5
    assert "kConvolution" not in found["thunks"]


@pytest.mark.parametrize(
    ("architecture", "step", "in_lax"),
    [on("sm_90", "pooled auto", "pooled lax"), on("sm_90", "odd batch", "wide lax")],
)
def test_a_recipe_s_step_has_fewer_launches_than_plain_lax(architecture, step, in_lax):
    ours, plain = report(architecture, step), report(architecture, in_lax)
    assert plain["thunks"].count("kConvolution") == 5
    assert ours["launch_count"] < plain["launch_count"]


@pytest.mark.parametrize("architecture", [on("sm_90")])
def test_a_loop_stays_outside_cuda_graphs_if_that_is_turned_off(architecture):
    assert "kWhile" in report(architecture, "no graph")["outermost_thunks"]


@pytest.mark.parametrize("architecture", [on("sm_90")])
def test_an_embedding_s_deterministic_gradient_sorts_only_the_tokens(architecture):
    found = report(architecture, "embedding")
    assert found["sorted"] == [4 * 32]
    assert list(found["launches"]) == ["ENTRY"]  # No loop.


@pytest.mark.parametrize(
    ("architecture", "step"), [on("sm_90", name) for name in ("pooled auto", "like pooled")]
)
def test_a_small_step_has_few_launches_in_a_short_chain(architecture, step):
    found = report(architecture, step)
    assert_fits(architecture, found)
    assert found["kernels"] == 5
    places = [place for _, place in found["launches"]["ENTRY"]]
    assert len(places) <= 26
    assert max(places) <= 11


@pytest.mark.parametrize(
    ("architecture", "recipe", "ours", "cudnn"),
    [*(on("sm_90", name, 5, 0) for name in (*RECIPES, "sprint")), on("sm_90", "accurate", 10, 6)],
)
def test_a_recipe_s_loop_is_one_cuda_graph_with_the_kernels_wherever_they_fit(
    architecture, recipe, ours, cudnn
):
    found = report(architecture, f"{recipe} loop")
    if f"{recipe} auto" not in PROGRAMS:  # Else ptxas has seen its kernels there, and is silent.
        assert_fits(architecture, found)
    assert found["outermost_thunks"] == ["kCommandBuffer"]
    assert "kWhile" in found["thunks"]
    assert found["kernels"] == ours
    assert found["thunks"].count("kConvolution") == 2 * cudnn  # In the inner loop and in the rest.


@pytest.mark.parametrize(
    ("architecture", "recipe"), [on("sm_90", name) for name in (*RECIPES, "sprint", "accurate")]
)
def test_a_step_is_the_same_kernels_inside_the_inner_loop_and_after_it(architecture, recipe):
    """Else the steps in a dispatch could show in the bits."""
    bodies = report(architecture, f"{recipe} loop")["launches"].values()
    inside, after = (
        sorted(kind for kind, _ in body if "f32" in kind) for body in sorted(bodies, key=len)[-2:]
    )
    assert len(inside) > 15
    assert inside == after


def test_the_cuda_plugin_has_the_function_that_tells_cudnn_s_version():
    assert callable(importlib.import_module("jax_cuda13_plugin._versions").cudnn_get_version)
    assert isinstance(cudnn_version(), int | None)
