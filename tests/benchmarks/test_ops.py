import dataclasses
import itertools
import math
import types

import jax
import numpy as np
import pytest

import purenet as pn
from benchmarks import _paths
from benchmarks._worker import Turns
from benchmarks.networks._purenet import build
from benchmarks.networks.catalogue import Job
from benchmarks.ops import _jax, cases, check
from benchmarks.ops.cases import Case
from benchmarks.ops.section import Limits

CATALOGUE = cases.catalogue(on_gpu=False, batch=None)
FOLD = Case(op="combine", label="small", shapes=[(2, 128)] * 2)


def shrunk(case):
    """The same window over a few pixels and channels."""
    if case.op == "combine":
        shapes = [tuple(min(size, 3) for size in shape) for shape in case.shapes]
    else:
        shapes = [(2, 8, 8, 3), (*case.shapes[-1 - (len(case.shapes) == 3)][:2], 3, 4), (4,)]
    return dataclasses.replace(case, shapes=shapes[: len(case.shapes)], backward=True)


SMALL = list(
    {repr(dataclasses.replace(shrunk(c), label="")): shrunk(c) for c in CATALOGUE}.values()
)
SMALL.append(Case(op="attention", label="small", shapes=[(2, 8, 3, 4)] * 3, backward=True))
each_case = pytest.mark.parametrize("case", SMALL, ids=lambda case: case.name)


def compute(form, case, arguments=None):
    with jax.default_matmul_precision("highest"):
        return jax.jit(_jax.program(form, case))(*arguments or _jax.arguments(case))


def assert_same(results, wanted):
    for result, expected in zip(results, wanted, strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-4, rtol=1e-4)


@each_case
def test_the_plain_form_computes_what_purenet_does(case):
    assert_same(compute(_jax.plain, case), compute(_jax.through_purenet, case))


@pytest.mark.slow
@each_case
def test_torch_computes_what_the_plain_form_does_in_channels_last(case):
    pytest.importorskip("torch")
    from benchmarks.ops import _torch

    theirs = [tensor.detach() for tensor in _torch.program(case, "cpu")()[:2]]
    order = (0, 2, 1, 3) if case.op == "attention" else (0, 2, 3, 1)
    theirs = [tensor.permute(order) if tensor.ndim == 4 else tensor for tensor in theirs]
    assert theirs[0].is_contiguous()
    assert_same(theirs, compute(_jax.plain, case)[:2])


@pytest.mark.parametrize("mode", cases.MODES[1:])
def test_each_member_of_a_scan_or_vmap_is_a_whole_op_on_arrays_of_its_own(mode):
    case = dataclasses.replace(SMALL[1], mode=mode)
    x, kernel, cotangent = _jax.arguments(case)
    results = compute(_jax.plain, case)
    last = [x[-1], kernel if mode == "vmap-shared" else kernel[-1], cotangent[-1]]
    assert_same([result[-1] for result in results], compute(_jax.plain, SMALL[1], last))
    assert not any(np.allclose(*result) for result in results)


def test_the_least_time_is_that_of_the_products_or_of_the_bytes():
    shapes = [(2, 8, 8, 3), (3, 3, 3, 4)]
    case = Case(op="conv", label="", shapes=shapes, stride=2, padding=1)
    products, elements = 2 * 4 * 4 * 4 * 27, 384 + 108 + 2 * 4 * 4 * 4
    assert Limits(math.inf, 1).least_time(case) == (2 * products, "matrix")
    assert Limits(1, 1e3).least_time(case) == (4 * elements, "copy")
    both = dataclasses.replace(case, backward=True, dtype="bfloat16")
    assert (both.flops, both.bytes_moved) == (6 * products, 2 * 2 * elements)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_turn_reports_one_application_and_only_a_gpu_queues_its_calls(on_gpu):
    pending, finished, reports, waits = [], [], [], itertools.count()

    def wait(_):
        next(waits)
        finished.extend(pending)
        pending.clear()

    def report(seconds, facts):
        reports.append(seconds)
        finished.clear()
        if len(reports) == 3:
            raise SystemExit

    turns = types.SimpleNamespace(stop=lambda: sum(finished), report=report)
    with pytest.raises(SystemExit):
        Turns.repeat(turns, lambda: pending.append(0.004), wait, {}, on_gpu=on_gpu, applications=2)
    assert reports == pytest.approx([0.004, 0.002, 0.002])
    assert (next(waits) == 3) == on_gpu


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need a newer jax")
def test_the_check_passes_a_sound_kernel():
    facts = check.examine(FOLD)
    assert facts["failed_checks"] == []
    assert facts["error"] < 1e-6


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_the_check_fails_a_kernel_with_a_wrong_gradient(monkeypatch, factor):
    def combine(op, a, b):
        wrong = factor if pn.kernels.current_implementation() == "pallas" else 1.0
        scale = jax.custom_jvp(lambda x: x)
        scale.defjvps(lambda tangent, *_: tangent * wrong)
        return a * scale(b)

    monkeypatch.setattr(pn.kernels, "combine", combine)
    [failure] = check.examine(FOLD)["failed_checks"]
    assert "over 1e-05" in failure


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need a newer jax")
def test_a_kernel_that_purenet_passes_over_is_reported(monkeypatch):
    monkeypatch.setattr("purenet.kernels._verdicts.start", lambda *_: None)
    monkeypatch.setattr("purenet.kernels._verdicts.failure", lambda *_: "it is broken")
    job = Job(network="pooled", width=32, batch_size=2, steps=1)
    with pn.kernels.emulate("sm_90"):
        failures = _paths.of_model(build(job), job.random_data()[0])["failed_checks"]
    assert failures
    assert all(failure.endswith("it is broken") for failure in failures)
