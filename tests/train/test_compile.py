import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import purenet as pn
from experiments.recipes import CNN_RECIPES
from purenet.train import compiler_options
from purenet.train._device_loop import inner_steps
from tests.train.problems import bits, unroll_as_on_a_gpu

LINE, SGD = pn.Dense(1), optax.sgd(0.1)


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_step_that_recomputes_keeps_xlas_own_scheduler(recomputes):
    function = jax.checkpoint(jax.numpy.sin) if recomputes else jax.numpy.sin
    jaxpr = jax.make_jaxpr(jax.grad(function))(1.0)
    options = compiler_options("cpu", deterministic=True, jaxpr=jaxpr)
    assert ("xla_cpu_scheduler_type" in options) != recomputes


def test_the_determinism_option_is_for_gpus_and_xla_knows_it():
    assert compiler_options("cpu", deterministic=True, cuda_graph=True) == {}
    assert compiler_options("gpu", deterministic=False) == {}
    options = compiler_options("gpu", deterministic=True)
    assert options == {"xla_gpu_deterministic_ops": True}
    assert jax.jit(lambda x: -x, compiler_options=options)(1) == -1


@pytest.mark.slow
def test_the_options_that_xla_rejects_are_left_out():
    program = """
import jax, purenet.train
def compile(lowered, options):
    if "xla_disable_hlo_passes" not in options:
        raise jax.errors.JaxRuntimeError("No such compile option")
jax.stages.Lowered.compile = compile
print(*purenet.train.compiler_options("gpu", deterministic=False, cuda_graph=True))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == ["xla_disable_hlo_passes"]


def failing_in_a_graph(monkeypatch, calls, *, also_without=False):
    """The first program, with a graph, fails after so many calls, or with None as it compiles."""
    compile_whole, programs, made = jax.stages.Lowered.compile, [], []

    def fail():
        raise jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED")

    def compile_failing(lowered, *options):
        compiled = compile_whole(lowered, *options)
        if options or (programs and not also_without):  # With options, XLA is asked about one.
            return compiled
        programs.append(compiled)
        if calls is None:
            fail()
        return lambda *a: made.append(1) or (compiled(*a) if len(made) <= calls else fail())

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_failing)


def fit_a_line(**options):
    data = np.linspace(-1, 1, 24, dtype="float32").reshape(12, 2), np.ones((12, 1), "float32")
    return pn.fit(LINE, pn.losses.squared_error, SGD, data, batch_size=2, epochs=3, **options)


@pytest.mark.parametrize("calls", [None, 0, 1], ids=["compiling", "first call", "second call"])
def test_fit_goes_on_without_a_graph_that_cuda_cannot_capture(monkeypatch, calls):
    unroll_as_on_a_gpu(monkeypatch)
    expected = bits(fit_a_line(cuda_graph=False))
    failing_in_a_graph(monkeypatch, calls)
    with pytest.warns(RuntimeWarning, match="CAPTURE_UNSUPPORTED.* without one") as caught:
        assert bits(fit_a_line()) == expected
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_an_error_that_comes_without_the_graph_too_is_raised(monkeypatch):
    unroll_as_on_a_gpu(monkeypatch)
    failing_in_a_graph(monkeypatch, 0, also_without=True)
    with pytest.raises(jax.errors.JaxRuntimeError, match="CAPTURE_UNSUPPORTED"):
        fit_a_line()


def inner_steps_on_a_gpu(forward):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        return inner_steps(forward)


def forward_pass(model, *shape):
    x, key = jax.ShapeDtypeStruct(shape, "float32"), jax.random.key(0)
    weights = jax.eval_shape(model.init, key, x)
    return jax.make_jaxpr(lambda *a: model.apply(*a, train=True, key=key))(*weights, x)


@pytest.mark.parametrize("recipe", CNN_RECIPES.values(), ids=CNN_RECIPES)
def test_a_gpu_unrolls_the_steps_of_each_recipe(recipe):
    forward = forward_pass(recipe.model, recipe.batch_size, 28, 28, 1)
    assert inner_steps_on_a_gpu(forward) == 16
    assert jax.default_backend() == "gpu" or inner_steps(forward) == 1


def halved_until_small(x):
    return jax.lax.while_loop(lambda x: jnp.abs(x).max() > 1, lambda x: x / 2, x)


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ([pn.Conv(64, (3, 3)), pn.BatchNorm()], (64, 224, 224, 3)),
        ([pn.Dense(16384)], (2, 16384)),
        ([pn.LSTM(4)], (2, 500, 4)),
        ([halved_until_small], (2, 4)),
    ],
    ids=["large maps", "large weights", "a long scan", "a loop of unknown length"],
)
def test_a_large_step_is_not_unrolled(layers, shape):
    assert inner_steps_on_a_gpu(forward_pass(pn.Sequential(layers), *shape)) == 1
