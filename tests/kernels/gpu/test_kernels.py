"""The first gate: the kernels give the right values, with no race.

A CPU interprets them, and the interpreter raises at a race. A GPU runs them. The interpreter
cannot show tf32's rounding, layouts or alignment: it runs a plain matrix product in place of `mma`,
and finishes each `wgmma` at once.
"""

import contextlib
import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import purenet as pn
from experiments.recipes import CNN_RECIPES, RECIPES
from purenet.kernels import _explain, _primitive
from purenet.kernels._check import Trial, check
from purenet.kernels._op import Target
from purenet.kernels._settings import HOPPER, card_of
from purenet.kernels.convolution import ops
from purenet.kernels.convolution.plan import band_within
from tests.kernels.cases import ON_GPU, SLOW_ON_A_CPU, assert_matches_oracle, error, needs_kernels
from tests.kernels.gpu.catalogue import TILED, cases_for, conv, depthwise, fused

pytestmark = needs_kernels
QUICK = [("sm_90", conv(1, 3, 96, 1, 128).to("bfloat16"))]  # What `make test` interprets.


@contextlib.contextmanager
def kernels_for(architecture):
    if not ON_GPU:
        with pn.kernels.emulate(architecture):
            yield
        return
    card = card_of(jax.devices()[0])
    if card is None or card.has_wgmma != (architecture == "sm_90"):
        pytest.skip("these kernels are for another card")
    yield


@pytest.mark.parametrize(
    ("architecture", "case"),
    [
        pytest.param(a, case, marks=SLOW_ON_A_CPU * ((a, case) not in QUICK), id=f"{a}-{case}")
        for a in ("sm_90", "sm_80")
        for case in cases_for(a)
    ],
)
def test_a_kernel_and_its_gradient_match_the_oracle(architecture, case):
    with kernels_for(architecture):
        assert_matches_oracle(case, "pallas")


@pytest.mark.parametrize("case", [pytest.param(c, marks=SLOW_ON_A_CPU) for c in TILED], ids=str)
def test_every_other_tile_size_passes_the_check_on_a_card(case):
    arrays = [jax.ShapeDtypeStruct(shape, case.dtype) for shape in case.shapes]
    gradient = jax.grad(lambda *a: case.function()(*a).sum(), range(len(arrays)))
    target = Target("sm_90", HOPPER, jax.devices()[0])
    with kernels_for("sm_90"):
        for op, shapes, *_ in _explain.calls(gradient, *arrays):
            for form in op.forms(target, *shapes)[1:]:
                kernel = _primitive.runnable(op, form, target)
                assert check(op, shapes, kernel, target.device) is None


def interpreted_gradients(call):
    """Pairs of a kernel's result and the reference's, from the interpreter with nothing cached."""
    from purenet.kernels.mosaic.interpreter import interpret

    arrays = [jax.ShapeDtypeStruct(shape, call.dtype) for shape in call.shapes]
    gradient = jax.grad(lambda *a: call.function()(*a).sum(), range(1, len(arrays)))
    *_, (op, shapes) = _explain.calls(gradient, *arrays)
    card, operands = dataclasses.replace(HOPPER, interpreted=True), Trial(op).examples(*shapes)
    kernel = jax.jit(op.forms(Target("sm_90", card), *shapes)[0].function)
    return zip(interpret(kernel, *operands), jax.jit(op.reference)(*operands), strict=True)


@pytest.mark.slow
@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize(
    ("family", "call"),
    [
        ("resident", fused(19, 6, 8, 3, 8, (2, 2), dropout=0.25)),
        ("direct", fused(19, 6, 2, 3, 16, (2, 2), dropout=0.25)),
        ("depthwise", depthwise((11, 2, 5, 256), 3)),
    ],
    ids=str,
)
def test_a_block_adds_up_several_shares_of_a_gradient(family, call, monkeypatch):
    monkeypatch.setattr(f"purenet.kernels.convolution.gpu_{family}.BLOCKS", 4)
    for result, expected in interpreted_gradients(call):
        assert error(result, expected) <= 1e-5


@pytest.mark.slow
@pytest.mark.usefixtures("on_the_cpu")
def test_the_interpreter_sees_a_product_that_does_not_wait_for_its_band(monkeypatch):
    monkeypatch.setattr("purenet.kernels.mosaic.sync", lambda barrier: None)
    with pytest.raises(Exception, match="RACE DETECTED"):
        interpreted_gradients(conv(8, 2, 8, 3, 8))


def in_tf32(x):
    from purenet.kernels.mosaic import nearest_tf32

    return x + jax.lax.stop_gradient(nearest_tf32(x) - x)


def step_on_real_digits(recipe, *, coarse, side=28):
    """The loss and the gradients, as a function that follows the settings at each call.

    Where tf32 rounds a product, a few windows get another winner and a few ReLUs another sign,
    which moves the gradient by more than the rounding does. A `coarse` model leaves the forward
    pass nothing to round, so it has the same winners on every path.
    """
    model = CNN_RECIPES[recipe].model
    images, labels = (part[:13] for part in pn.data.mnist_sample().train)
    middle = slice(14 - side // 2, 14 + side // 2)
    batch = images[:, middle, middle], labels
    params, state = model.init(jax.random.key(0), batch[0])
    if coarse:
        before = [[in_tf32] * isinstance(layer, pn.Conv | pn.Dense) for layer in model.layers]
        pairs = zip(before, model.layers, strict=True)
        model = pn.Sequential([layer for first, last in pairs for layer in (*first, last)])
        params = jax.tree.map(in_tf32, params)
    # Momentum starts as the gradient, free of the weights' rounding.
    optimizer = optax.sgd(0.1, momentum=0.9)
    start = pn.init_train_state(model, optimizer, batch[0], seed=0, params=params, state=state)

    def step():
        function = functools.partial(pn.train_step, model, pn.losses.cross_entropy, optimizer)
        after, values = jax.jit(function)(start, batch)
        leaves = jax.tree.leaves(after.opt_state)
        return values["loss"], *([jnp.concatenate([*map(jnp.ravel, leaves)])] if coarse else leaves)

    return step


# The sides of the digits' middles that the interpreter gets. `accurate` needs whole digits, and
# its kinds of layer are in the catalogue.
SIDES = {"pooled": 8, "wide": 4, "sprint": 12}
STEPS = dict.fromkeys([*SIDES, "accurate"], 28) if ON_GPU else SIDES


@pytest.mark.parametrize("recipe", [pytest.param(name, marks=SLOW_ON_A_CPU) for name in STEPS])
def test_a_training_step_on_real_digits_matches_the_reference(recipe, monkeypatch):
    monkeypatch.setattr("purenet.kernels._verdicts.failure", lambda *_: None)  # No way out to XLA.
    step = step_on_real_digits(recipe, coarse=ON_GPU, side=STEPS[recipe])
    with kernels_for("sm_90"), pn.kernels.implementation("auto"):
        results = step()
    with pn.kernels.implementation("xla"), jax.default_matmul_precision("highest"):
        expected = step()
    assert max(map(error, results, expected)) <= (2e-3 if ON_GPU else 1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("on_the_cpu")
def test_with_the_same_winners_tf32_keeps_a_step_within_a_card_s_tolerance(monkeypatch):
    def rounding(op, first, second, *rest):
        is_direct = first.shape[-1] == 1
        return op.reference(
            *((first, second) if is_direct else map(in_tf32, (first, second))), *rest
        )

    def distance(coarse):
        step = step_on_real_digits("pooled", coarse=coarse)
        with pn.kernels.implementation("xla"):
            expected = step()
        return error(*(np.concatenate([*map(np.ravel, each[1:])]) for each in (step(), expected)))

    for op in (ops.ConvReluPool, ops.InputGradient, ops.WeightGradients):
        monkeypatch.setattr(op, "native", rounding)
    jax.clear_caches()
    try:
        assert distance(coarse=True) < 5e-4 < 2e-3 < distance(coarse=False)
    finally:
        jax.clear_caches()


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_gpu_trains_to_the_same_bits_twice(recipe):
    def weights():
        jax.clear_caches()
        arguments = pn.losses.cross_entropy, optax.adam(1e-3), pn.data.mnist_sample().train
        result = pn.fit(RECIPES[recipe].model, *arguments, batch_size=96, epochs=1)
        return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(result.params)]

    assert weights() == weights()


@pytest.mark.parametrize("callbacks", ["JAX's", pytest.param("quicker", marks=pytest.mark.slow)])
def test_the_interpreter_raises_at_a_race_and_works_afterwards(callbacks):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from purenet.kernels.mosaic.interpreter import interpret

    def copy(threads):
        def body(x, y):
            y[...] = x[...]

        kernel = plgpu.kernel(
            body,
            out_type=jax.ShapeDtypeStruct((128,), "float32"),
            num_threads=threads,
            thread_name="t",
        )
        return interpret(jax.jit(kernel), np.ones(128, "float32"))

    with pytest.raises(Exception, match="RACE DETECTED"):
        copy(threads=2)
    assert copy(threads=1).sum() == 128


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_band_fits_hopper_s_shared_memory(dtype):
    channels = range(8, 65, 8)
    for sizes in itertools.product([(3, 3), (5, 5)], [1, 9, 16, 999], channels, channels):
        assert band_within(HOPPER.shared_memory, dtype, *sizes).bytes <= HOPPER.shared_memory


def test_float32_is_rounded_to_the_nearest_tf32():
    from purenet.kernels.mosaic import nearest_tf32

    values = np.random.default_rng(0).uniform(1, 2, 1000).astype("float32")
    np.testing.assert_array_equal(nearest_tf32(-values), -np.floor(values * 1024 + 0.5) / 1024)
    special = np.array([0x7FFFFFFF, 0x7F800000, 0], "int32").view("float32")
    np.testing.assert_array_equal(nearest_tf32(special), [np.nan, np.inf, 0])


@pytest.mark.slow
def test_the_fused_gradient_never_makes_an_array_of_the_full_size():
    x, kernel = (jax.ShapeDtypeStruct(s, "float32") for s in [(32, 6, 6, 8), (3, 3, 8, 24)])
    gradient = jax.grad(lambda *a: pn.kernels.conv_relu_pool(*a, None, (2, 2)).sum(), (0, 1))
    calls = list(_explain.calls(gradient, x, kernel))
    assert len(calls) == 3
    for op, arrays, *_ in calls:
        assert "f32[32,6,6,24]" in str(jax.make_jaxpr(op.reference)(*arrays))
        for form in op.forms(Target("sm_90", HOPPER), *arrays):
            assert "[32,6,6,24]" not in str(jax.make_jaxpr(form.function)(*arrays))
