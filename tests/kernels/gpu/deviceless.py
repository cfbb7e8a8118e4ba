"""Compiles for an NVIDIA card on a machine that has none, and reports what the compiler made.

It needs jax's CUDA plugin and ptxas. Mosaic GPU keeps to the first architecture that it sees, so
each gets a process:  python -m tests.kernels.gpu.deviceless sm_90 report.json [part of a name ...]
Whole steps and loops have names that start with "program", and single ops with "case".
"""

import contextlib
import ctypes
import dataclasses
import functools
import json
import math
import os
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core as mosaic

import purenet as pn
from experiments.recipes import CNN_RECIPES, RECIPES
from purenet.core import Keyring, take
from purenet.kernels import _explain
from purenet.kernels._op import Target
from purenet.kernels._settings import CARDS
from purenet.train._device_loop import INNER_STEPS, Step, compiler_options, run_steps
from purenet.train._devices import Devices
from purenet.train._step import Trainer
from tests.kernels import oracles
from tests.kernels.gpu.catalogue import compiled_for, in_every_form

ADAM = optax.adam(1e-3)
SORT = r"= \(?\w+\[([\d,]+)\].* sort\("


def devices_for(architecture, count=1):
    major, minor = divmod(int(architecture.removeprefix("sm_")), 10)
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    shared = CARDS[architecture].shared_memory
    # XLA reads the figures for speed and memory only in its cost models.
    description = f"""
        platform_name: "CUDA"
        device_description_str: "{architecture}"
        runtime_version {{ major: 13 }}
        dnn_version_info {{ major: 9 minor: 12 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
          runtime_version: "13.0.0" driver_version: "13.0.0" dnn_version: "9.12.0"
          shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared}
          shared_memory_per_core: {shared + 1024}
          registers_per_block_limit: 65536 registers_per_core_limit: 65536
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
          core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.7
          device_memory_size: {80 * 10**9} memory_bandwidth: {3 * 10**12}
          l2_cache_size: {50 * 10**6}
        }}"""
    cards = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=f"1x1x{count}"
    )
    return cards.devices


@contextlib.contextmanager
def c_output():
    """Yields a list that will hold what C code, such as ptxas, printed."""
    printed, stdout = [], os.dup(1)
    with tempfile.TemporaryFile("w+") as file:
        os.dup2(file.fileno(), 1)
        try:
            yield printed
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(stdout, 1)
            os.close(stdout)
            file.seek(0)
            printed.append(file.read())


def report(device, function, *args, options=None):
    """Compiles `function(*args)`, and returns its kernels' resources.

    With `options`, also the kinds of its thunks: launches, and the graphs and loops around them.
    """
    on_card = jax.NamedSharding(jax.sharding.Mesh([device], ("card",)), jax.P())

    def placed(array):
        sharding = getattr(array, "sharding", None) or on_card
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    args = jax.tree.map(placed, args)
    # Dynamic shared memory shows in no output of the compiler.
    with (
        mock.patch.object(mosaic, "_launch", wraps=mosaic._launch) as launch,
        mock.patch.object(mosaic, "_smem_tree_size", spy(mosaic._smem_tree_size, shared := [])),
        jax.default_device(device),
        c_output() as printed,
        tempfile.TemporaryDirectory() as dumps,
    ):
        lowered = jax.jit(lambda *args: function(*args)).lower(*args)
        compiled = lowered.compile(None if options is None else {**options, "xla_dump_to": dumps})
        thunks = "".join(path.read_text() for path in Path(dumps).glob("*after_thunk_passes.txt"))
    return {
        "kernels": launch.call_count,
        "shared_memory": max(shared, default=0),
        "architectures": re.findall(r"Compiling entry function .* for '(\w+)'", printed[0]),
        "spills": [int(n) for n in re.findall(r"(\d+) bytes spill", printed[0])],
        "registers": [int(n) for n in re.findall(r"Used (\d+) registers", printed[0])],
        "warnings": re.findall(r"Potential Performance Loss.*", printed[0]),
        "launches": launches(program := compiled.as_text()),
        "sorted": [math.prod(map(int, shape.split(","))) for shape in re.findall(SORT, program)],
        "scratch": compiled.memory_analysis().temp_size_in_bytes,
        "thunks": (kinds := re.findall(r"^ *\d+: (k[A-Z]\w+)", thunks, re.MULTILINE)),
        "launch_count": sum(kind not in ("kCommandBuffer", "kWhile") for kind in kinds),
        "outermost_thunks": re.findall(r"^\d+: (k[A-Z]\w+)", thunks, re.MULTILINE),
    }


def launches(program):
    """The fusions and custom calls of the entry and of each loop, as (type, place in chain)."""
    found = {}
    for name in ["ENTRY", *re.findall(r"body=(%[\w.-]+)", program)]:
        lines = re.search(rf"^{re.escape(name)} .*?\n(.*?)^}}", program, re.DOTALL | re.MULTILINE)[
            1
        ]
        places, found[name] = {}, []
        pattern = r"(%[\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)"
        for result, kind, operation, rest in re.findall(pattern, lines):
            is_launch = operation in ("fusion", "custom-call")
            before = (places.get(operand, 0) for operand in re.findall(r"%[\w.-]+", rest))
            places[result] = max(before, default=0) + is_launch
            found[name] += [(kind, places[result])] * is_launch
    return found


def spy(function, results):
    def recording(*args, **kwargs):
        results.append(function(*args, **kwargs))
        return results[-1]

    return recording


def every_kernel(device, architecture, case):
    """The kernels of the case's value and derivatives, in one program."""
    function, card = case.function(), CARDS[architecture]
    arrays = [jax.ShapeDtypeStruct(shape, case.dtype) for shape in case.shapes]
    tiles = None if in_every_form(case) else 1

    def uses(*arrays):
        y, pull_back = jax.vjp(function, *arrays)
        if tiles and case.op != "combine":  # Each function that is folded has its own tangent.
            return y, pull_back(y)
        moving = arrays if case.op == "combine" else arrays[:1]  # The weights add no other kernel.
        tangent = jax.jvp(lambda *some: function(*some, *arrays[len(some) :]), moving, moving)
        return y, function(*arrays), pull_back(y), tangent

    calls = dict.fromkeys(_explain.calls(uses, *arrays))

    def launches(operands):
        return [
            form.function(*these)
            for (op, shapes), these in zip(calls, operands, strict=True)
            for form in op.forms(Target(architecture, card), *shapes)[:tiles]
        ]

    return report(device, launches, [shapes for _, shapes in calls])


class LaxConv(pn.Layer):
    features: int

    def forward(self, scope, x):
        zeros = jax.nn.initializers.zeros
        kernel = scope.param("kernel", (3, 3, x.shape[-1], self.features), zeros)
        return oracles.conv(x, kernel) + scope.param("bias", (self.features,), zeros)


def in_plain_lax(layer):
    if isinstance(layer, pn.MaxPool):
        window = (1, 2, 2, 1)
        return lambda x: jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, window, "VALID")
    return LaxConv(layer.features) if isinstance(layer, pn.Conv) else layer


def options_of_fit(**wishes):
    options = compiler_options("gpu", **wishes)
    if wishes["deterministic"] and jax.__version_info__ < (0, 12):
        options["xla_gpu_enable_triton_gemm"] = False  # Else this XLA asks cuBLAS for a device.
    return options


def start(model, optimizer, *shape):
    x = jax.ShapeDtypeStruct(shape, "float32")
    state = jax.eval_shape(lambda: pn.init_train_state(model, optimizer, x, seed=0))
    return state, (x, jax.ShapeDtypeStruct(shape[:1], "int32"))


def whole_step(device, recipe, path, batch=None, deterministic=True, picture=(28, 28, 1)):
    model = recipe.model
    if path == "lax":
        model, path = pn.Sequential(list(map(in_plain_lax, model.layers))), "xla"
    step = functools.partial(pn.train_step, model, pn.losses.cross_entropy, ADAM)
    arguments = start(model, ADAM, batch or recipe.batch_size, *picture)
    with pn.kernels.implementation(path):
        return report(device, step, *arguments, options=options_of_fit(deterministic=deterministic))


def whole_loop(device, recipe, cuda_graph=True):
    """As `mnist_cnn` trains it."""
    optimizer = recipe.optimizer(recipe, 100)
    rows, bound = np.zeros((100, recipe.batch_size), "int32"), np.int32(0)
    arguments = *start(recipe.model, optimizer, rows.size, 28, 28, 1), rows, bound, bound
    keys = Keyring(jax.random.key(0))
    trainer = Trainer(
        model=recipe.model,
        measures=(("loss", recipe.loss),),
        optimizer=optimizer,
        augment=recipe.augment,
    )
    batch = jax.eval_shape(take, arguments[1], rows[0])
    state = jax.tree.map(lambda a: jax.numpy.zeros(a.shape, a.dtype), arguments[0])
    assert trainer.forward(state, batch, keys).outputs.shape
    step = Step(
        function=lambda state, constants, batch, keys: trainer.step(state, batch, keys),
        names=("loss",),
        losses=("loss",),
        inner_steps=INNER_STEPS,
        key_paths=tuple(sorted(keys.missed)),
        devices=Devices(),
    )
    options = options_of_fit(deterministic=True, cuda_graph=cuda_graph)
    return report(
        device, functools.partial(run_steps, step, constants={}), *arguments, options=options
    )


def like_pooled(device):
    """Other channels, a batch that no tile divides, and pictures that are not square."""
    features, recipe = iter([16, 48]), RECIPES["pooled"]
    layers = [
        pn.Conv(next(features), (3, 3)) if isinstance(layer, pn.Conv) else layer
        for layer in recipe.model.layers
    ]
    recipe = dataclasses.replace(recipe, model=pn.Sequential(layers))
    return whole_step(device, recipe, "auto", batch=100, picture=(24, 40, 3))


PROGRAMS = {
    f"{name} {path}": functools.partial(whole_step, recipe=recipe, path=path)
    for name, recipe in RECIPES.items()
    for path in ("auto", "lax")
}
PROGRAMS |= {
    f"{name} loop": functools.partial(whole_loop, recipe=CNN_RECIPES[name])
    for name in (*RECIPES, "sprint", "accurate")
}
PROGRAMS["odd batch"] = functools.partial(whole_step, recipe=RECIPES["wide"], path="auto", batch=97)
LINEAR = dataclasses.replace(RECIPES["pooled"], model=pn.Sequential([pn.Flatten(), pn.Dense(10)]))
PROGRAMS["no graph"] = functools.partial(whole_loop, recipe=LINEAR, cuda_graph=False)


def mapped_weights(device):
    def loss(x, kernel, bias):
        return pn.kernels.conv_relu_pool(x, kernel, bias, (2, 2)).sum()

    arrays = [np.ones(shape, "float32") for shape in [(16, 4, 4, 8), (3, 3, 3, 8, 8), (3, 8)]]
    with pn.kernels.implementation("pallas"):
        return report(device, jax.vmap(jax.grad(loss, (0, 1)), (None, 0, 0)), *arrays)


def split_batch(device):
    """A gradient on two cards, whose mesh has an automatic axis."""
    mesh = jax.sharding.Mesh(devices_for("sm_90", 2), ("cards",))
    x, kernel = (
        jax.ShapeDtypeStruct(shape, "float32", sharding=jax.NamedSharding(mesh, spec))
        for shape, spec in [((32, 4, 4, 8), jax.P("cards")), ((3, 3, 8, 8), jax.P())]
    )
    gradient = jax.grad(lambda *a: pn.kernels.conv_relu_pool(*a, None, (2, 2)).sum(), (0, 1))
    return report(mesh.devices[0], gradient, x, kernel, options={})


def embedding(device):
    def loss(table, tokens):
        return (pn.Embed(*table.shape)({"embedding": table}, tokens) ** 2).sum()

    arrays = jax.ShapeDtypeStruct((500, 64), "float32"), jax.ShapeDtypeStruct((4, 32), "int32")
    return report(device, jax.grad(loss), *arrays, options=options_of_fit(deterministic=True))


PROGRAMS["embedding"] = embedding
PROGRAMS.update({"like pooled": like_pooled, "vmap": mapped_weights, "split batch": split_batch})


def main(architecture, output, *wanted):
    jax.config.update("jax_enable_compilation_cache", False)  # Only the compiler itself reports.
    jax.config.update("jax_disable_most_optimizations", False)
    os.environ["MOSAIC_GPU_DUMP_PTXAS"] = "1"
    [device] = devices_for(architecture)
    jobs = {
        f"case {case}": functools.partial(every_kernel, architecture=architecture, case=case)
        for case in compiled_for(architecture)
    }
    if architecture == "sm_90":
        jobs |= {f"program {name}": job for name, job in PROGRAMS.items()}
    reports = {}
    for name, job in jobs.items():
        if not wanted or any(part in name for part in wanted):
            try:
                reports[name] = job(device)
            except Exception as error:
                reports[name] = {"error": f"{type(error).__name__}: {error}"}
    Path(output).write_text(json.dumps(reports))


if __name__ == "__main__":
    main(*sys.argv[1:])
