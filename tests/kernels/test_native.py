"""The CPU's generated kernels: on other processors, at the arrays' ends, and beside threads."""

import concurrent.futures
import ctypes
import dataclasses
import functools
import mmap
import os
import subprocess
import sys
from pathlib import Path

import jax
import llvmlite.binding as llvm
import numpy as np
import optax
import pytest

import purenet as pn
from purenet import kernels
from purenet.kernels import native
from purenet.kernels.native import bridge, elementwise, processor
from purenet.kernels.native.loops import Kernel, Value
from purenet.kernels.native.processor import Processor
from tests.covers import covered
from tests.kernels.cases import assert_matches_oracle, case, error, value_and_gradient
from tests.kernels.layer_cases import LAYERS, MORE_LAYERS
from tests.kernels.transforms import EAGER, TRANSFORMS, together

pytestmark = pytest.mark.usefixtures("on_the_cpu")
SLOW = pytest.mark.slow


def fused(x, kernel, window, **options):
    return case("conv_relu_pool", x, kernel, kernel[-1:], window=window, **options)


# Odd sizes, which fill no vector, tile or box. Together they reach every kernel and branch.
CASES = {
    "direct": case("conv", (3, 7, 6, 13), (3, 2, 13, 37), strides=(2, 1), dilation=(1, 2)),
    "winograd": case("conv", (3, 11, 15, 43), (3, 3, 43, 50)),
    "winners": fused((3, 9, 7, 11), (3, 3, 11, 70), (2, 2), pool_padding="SAME", dropout=0.25),
    "depthwise": case("conv", (2, 9, 21), (4, 1, 21), groups=21, strides=3, padding=((5, 2),)),
    "max_pool": case("max_pool", (2, 5, 4, 5, 19), window=(3, 2, 3), strides=2, padding="SAME"),
}
MORE = {
    "groups": case("conv_transpose", (2, 3, 4, 3, 15), (2, 3, 2, 5, 27), groups=3, strides=2),
    "bands": fused((1, 67, 61, 2), (3, 3, 2, 19), (3, 3), pool_strides=2, pool_padding="SAME"),
    "panels": case("conv", (2, 3, 3, 301), (2, 2, 301, 141)),
    "winograd in bands": case("conv", (1, 61, 35, 40), (3, 3, 40, 41)),
    "winograd with its relu": fused((4, 8, 8, 40), (3, 3, 40, 48), None, dropout=0.5),
    "winners of a volume": fused((2, 4, 5, 6, 9), (2, 2, 2, 9, 7), (1, 2, 2), strides=(2, 1, 1)),
    "avg_pool": case("avg_pool", (2, 7, 5, 35), window=(3, 4), strides=(2, 1), padding="SAME"),
    "two channels": case("conv", (3, 9, 6, 2), (3, 4, 2, 21), strides=(2, 1), dilation=(2, 1)),
    "wide depthwise": case("conv", (2, 7, 9, 19), (5, 5, 1, 19), groups=19),
    "attention": case("attention", (2, 131, 4, 11), *[(2, 131, 2, 11)] * 2, causal=True),
    "attention to padding": case(
        "attention",
        (3, 53, 3, 37),
        *[(3, 197, 3, 37)] * 2,
        lengths=(53, 0, 20),
        key_lengths=(100, 197, 0),
        mask=(3, 1, 53, 197),
    ),
    **MORE_LAYERS,
}
CASES |= LAYERS
CALLS = [
    pytest.param(call, id=name, marks=[SLOW] * (name in MORE))
    for name, call in (CASES | MORE).items()
]
WIDTHS = [pytest.param((16, 32), id="512 bits"), pytest.param((4, 16), id="128 bits")]
WIDTHS.append(pytest.param((8, 16), id="256 bits", marks=SLOW))


def results(call, arrays=None):
    """Of a new trace, with values that round."""
    random = np.random.default_rng(1)
    arrays = arrays or [random.normal(size=shape).astype("float32") for shape in call.shapes]
    return jax.tree.leaves(jax.device_get(value_and_gradient(call.function(), *arrays)))


def recorded(call, monkeypatch):
    """The kernels of the call and its gradient, each as (body, tasks, results, operands)."""
    launches, launch = [], bridge.launch

    def recording(body, tasks, types, *operands):
        launches.append((body, tasks, types, [jax.typeof(operand) for operand in operands]))
        return launch(body, tasks, types, *operands)

    monkeypatch.setattr(bridge, "launch", recording)
    found = results(call)
    assert launches
    return found, launches


def use_width(width, monkeypatch):
    """LLVM splits or joins the vectors to fit this processor's."""
    other = dataclasses.replace(processor.host(), lanes=width[0], registers=width[1])
    monkeypatch.setattr(processor, "host", lambda: other)


def written(body, types, operands):
    k = Kernel(processor.host())
    return k, k.finished(body, [array.dtype for array in (*operands, *types)])


@pytest.mark.parametrize("call", CALLS)
def test_a_kernel_matches_the_oracle(call):
    assert_matches_oracle(call, "auto")


@SLOW
@pytest.mark.parametrize("name", ["winograd", "winners", "attention", *LAYERS, "gru"])
def test_a_kernel_for_larger_shapes_works_under_every_transform(name):
    transforms = together(*(transform for transform in TRANSFORMS if transform not in EAGER))
    assert_matches_oracle((CASES | MORE)[name], "auto", transforms)


@covered(1, call=CALLS, width=WIDTHS)
def test_neither_the_vectors_nor_the_threads_show_in_the_bits(call, width, monkeypatch):
    expected = results(call)
    use_width(width, monkeypatch)
    monkeypatch.setattr(bridge, "MOST_THREADS", 1 if width[0] == 4 else 13)
    for found, wanted in zip(recorded(call, monkeypatch)[0], expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


@SLOW
@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "", 16, 32), "%zmm"),
        (Processor("x86_64-unknown-linux-gnu", "haswell", "", 8, 16), "%ymm"),
        (Processor("x86_64-unknown-linux-gnu", "nehalem", "", 4, 16), "%xmm"),
        (Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "", 4, 32), ".4s"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_every_kernel_compiles_to_another_processors_vectors(target, instruction, monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    compiled = []

    def compile_only(body, tasks, types, *operands):
        module, machine = bridge.optimized(written(body, types, operands)[1], target)
        compiled.append(machine.emit_assembly(module))
        return tuple(jax.numpy.zeros(kind.shape, kind.dtype) for kind in types)

    monkeypatch.setattr(processor, "host", lambda: target)
    monkeypatch.setattr(bridge, "launch", compile_only)
    for call in [*CASES.values(), *(MORE[name] for name in ("avg_pool", "attention", "gru"))]:
        shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in call.shapes]
        jax.jit(lambda *a, call=call: value_and_gradient(call.function(), *a)).lower(*shapes)
    assert len(compiled) == 43
    assert all(instruction in assembly for assembly in compiled)


def in_software(total, a, b):
    """What the instruction does, for a processor that lacks it."""
    k = total.k
    for half in (lambda bits: bits & -(2**16), lambda bits: bits << 16):
        total = total.plus_product(*(k.from_bits(half(k.as_integers(v))) for v in (a, b)))
    return total


@SLOW
@pytest.mark.parametrize(
    "call",
    [
        fused((3, 9, 7, 12), (3, 3, 12, 20), (2, 2)),
        fused((3, 9, 7, 12), (3, 3, 6, 20), None, groups=2),
        *(MORE[name] for name in ("panels", "groups", "two channels", "dense of few rows")),
        CASES["dense"],
    ],
    ids=str,
)
def test_bfloat16_is_right_where_the_processor_multiplies_pairs(call, monkeypatch):
    plus = Value.plus_pair_products if processor.host().multiplies_pairs else in_software
    used = []
    monkeypatch.setattr(Value, "plus_pair_products", lambda *a: used.append(1) or plus(*a))
    monkeypatch.setattr(Processor, "multiplies_pairs", True)
    monkeypatch.setattr(Processor, "has_matrix_unit", False)
    assert_matches_oracle(call.to("bfloat16"), "auto")
    assert used


@SLOW
def test_pairs_compile_to_the_dot_instruction():
    def dot(k, x):
        x.store(0, x.load(0).plus_pair_products(x.load(16), x.load(32)))

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = Processor("x86_64-unknown-linux-gnu", "znver4", "+avx512bf16", 16, 32)
    module, machine = bridge.optimized(Kernel(target).finished(dot, [np.float32]), target)
    assert target.multiplies_pairs
    assert "vdpbf16ps" in machine.emit_assembly(module)


def between_guards(size, *, at_the_end):
    """So many bytes, beside a page that ends the process if it is touched."""
    page = mmap.PAGESIZE
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for start in (0, page + room):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    return memory[page + (room - size) * at_the_end :][:size]


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
@covered(1, call=CALLS, width=WIDTHS)
def test_a_kernel_fills_its_results_and_touches_nothing_else(call, width, monkeypatch):
    use_width(width, monkeypatch)
    random = np.random.default_rng(0)
    for body, tasks, types, operands in recorded(call, monkeypatch)[1]:
        k, text = written(body, types, operands)
        engine = llvm.create_mcjit_compiler(*bridge.optimized(text, k.processor))
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 2)
        task = signature(engine.get_function_address("task"))
        # The winners are -1, 0 or 1. An operand of int32 holds a flag, lengths or dropout's draws.
        values = [random.integers(-1, 2, a.shape).astype(a.dtype) for a in operands]
        for at_the_end in (False, True):
            sizes = [a.size * a.dtype.itemsize for a in (*operands, *types)] + [k.scratch_bytes]
            *arrays, scratch = (between_guards(size, at_the_end=at_the_end) for size in sizes)
            for array in (*arrays, scratch):
                array[:] = 0xFE  # As a float about -1e38, and as a winner -2.
            for array, value in zip(arrays, values, strict=False):
                array.view(value.dtype)[:] = value.ravel()
                if at_the_end and value.dtype != np.int8 and array is arrays[0]:
                    array[: len(array) // 8 * 4] = 0  # Winograd's guard then takes the other way.
                if value.dtype == np.int32:
                    array.view(np.int32)[:] = 53 if value.ndim else 0
            addresses = np.array([array.ctypes.data for array in arrays])
            for number in range(tasks):
                task(addresses.ctypes.data, scratch.ctypes.data, number, number - 1)
            for array, kind in zip(arrays[len(operands) :], types, strict=True):
                assert (array != 0xFE).reshape(kind.size, -1).any(1).all()


def paths_and_results(call):
    arrays = [np.float32(array) for array in call.arrays()]
    choices = kernels.explain(lambda *a: value_and_gradient(call.function(), *a), *arrays)
    return {(choice.path, choice.reason) for choice in choices}, results(call, arrays)


def test_where_no_code_may_be_generated_xla_takes_over_with_one_warning(monkeypatch, request):
    def forbidden():
        raise OSError("cannot allocate executable memory")

    paths, expected = paths_and_results(CASES["winners"])
    assert paths == {("cpu", "a generated kernel")}
    monkeypatch.setattr(llvm, "check_jit_execution", forbidden)
    monkeypatch.setattr(bridge, "launch", None)
    request.addfinalizer(native.refusal.cache_clear)
    native.refusal.cache_clear()
    with pytest.warns(UserWarning, match="cannot allocate executable memory") as caught:
        paths, found = paths_and_results(CASES["winners"])
    assert len(caught) == 1
    assert paths == {("cpu", "XLA's ops, since this process cannot run generated code")}
    assert max(map(error, found, expected)) <= 1e-5


def test_an_exported_program_holds_no_kernel():
    call = CASES["direct"]
    arrays = [np.float32(array) for array in call.arrays()]
    exported = jax.export.export(jax.jit(lambda *a: value_and_gradient(call.function(), *a)))(
        *arrays
    )
    assert "purenet_" not in exported.mlir_module()
    found = jax.tree.leaves(exported.call(*arrays))
    assert max(map(error, found, results(call, arrays))) <= 1e-5


def trained(seed=0):
    fused_block = [pn.Conv(40, (3, 3)), jax.nn.relu, pn.MaxPool((2, 2))]
    model = pn.Sequential([*fused_block, pn.Conv(40, (3, 3)), pn.GlobalAvgPool()])
    images = np.random.default_rng(0).normal(size=(64, 16, 16, 6)).astype("float32")
    data, loss = (images, np.arange(64) % 3), pn.losses.cross_entropy
    result = pn.fit(model, loss, optax.sgd(0.1), data, batch_size=32, steps=20, seed=seed)
    return pn.weights_sha256(result.params, result.state)


@SLOW
def test_eight_threads_train_at_once_to_the_bits_of_one():
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        digests = list(pool.map(trained, [0, 1] * 4, timeout=300))
    assert digests == [trained(0), trained(1)] * 4


PROGRAM = """
import multiprocessing, os, sys
if sys.argv[1] == "one core":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax
from tests.kernels.test_native import CASES, results
import hashlib

hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
for name in ("winograd", "winners"):
    print(hashlib.sha256(b"".join(a.tobytes() for a in results(CASES[name]))).hexdigest())
    with multiprocessing.get_context("fork").Pool(1) as workers:
        assert workers.apply(abs, [-1]) == 1
print(any(hits))
"""


@SLOW
@pytest.mark.skipif(sys.platform != "linux", reason="chooses its cores")
def test_a_cached_program_runs_in_a_new_process_on_any_threads_and_beside_a_fork(tmp_path):
    def run(how, **more):
        more |= {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PLATFORMS": "cpu"}
        command, root = [sys.executable, "-c", PROGRAM, how], Path(__file__).parents[2]
        output = subprocess.check_output(command, cwd=root, env=os.environ | more, timeout=300)
        return output.decode().split()

    *digests, was_cached = run("first")
    assert was_cached == "False"
    assert run("more", PJRT_NPROC="13") == [*digests, "True"]
    assert run("one core")[:-1] == digests


@pytest.mark.parametrize("options", [{}, {"approximate": False}], ids=["tanh", "exact"])
def test_gelus_kernel_is_right_far_from_zero_and_for_what_is_no_number(options):
    gelu = functools.partial(jax.nn.gelu, **options)
    x = np.linspace(-12, 12, 2**17, dtype="float32")
    x[:7] = np.nan, np.inf, -np.inf, 1e10, -1e10, 0, 1e-20
    model = pn.Sequential([gelu])
    assert (
        "purenet_elementwise" in jax.jit(jax.grad(lambda x: model({}, x).sum())).lower(x).as_text()
    )
    found = value_and_gradient(lambda x: model({}, x), x)
    with jax.enable_x64(True):
        expected = value_and_gradient(gelu, x.astype("float64"))
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(found[1][0][3:], expected[1][0][3:], rtol=1e-6, atol=1e-5)


def test_a_formula_that_jax_traces_to_an_unknown_op_runs_on_xla_and_says_so(monkeypatch):
    monkeypatch.delitem(elementwise._RULES, "logistic")
    x = np.linspace(-12, 12, 2**17 + 1, dtype="float32")
    with pytest.warns(UserWarning, match=r"traces activation to an op .*\(logistic\)"):
        found = pn.Sequential([jax.nn.silu])({}, jax.device_put(x))
    np.testing.assert_allclose(found, x / (1 + np.exp(-x)), rtol=1e-6, atol=1e-6)
