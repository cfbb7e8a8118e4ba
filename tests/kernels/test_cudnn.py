"""The calls of cuDNN, with no card: their form against JAX's own, and our code around them."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn

import purenet as pn
from purenet import kernels
from purenet.kernels import _explain, _verdicts
from purenet.kernels._op import Target
from purenet.kernels._settings import HOPPER
from purenet.kernels.dot_attention import cudnn
from tests.kernels.cases import ON_GPU, assert_matches_oracle, case
from tests.kernels.test_check import Replay
from tests.kernels.transforms import gradients_by_example

SHAPES = (2, 6, 4, 8), (2, 6, 2, 8), (2, 6, 2, 8)


def target(monkeypatch, device):
    found = Target("sm_90", HOPPER, device)
    monkeypatch.setattr(Target, "of", lambda *_: found)
    jax.clear_caches()


def custom_calls(function, arrays):
    """Each call's name, config, and the rest: its layouts and types."""

    def both(*arrays):
        y, pull_back = jax.vjp(function, *arrays)
        return y, pull_back(y)

    text = jax.jit(both).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    pattern = r'@(__cudnn\S*)\(.*?\) \{(.*?)backend_config = "(.*?)", (.*)'
    return [
        (name, json.loads(config.replace("\\22", '"'))["cudnn_fmha_backend_config"], before + rest)
        for name, before, config, rest in re.findall(pattern, text)
    ]


def is_part(ours, theirs):
    if isinstance(ours, dict):
        return all(is_part(value, theirs[name]) for name, value in ours.items())
    return all(map(is_part, ours, theirs)) if isinstance(ours, list) else str(ours) == str(theirs)


@pytest.mark.parametrize("deterministic", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_calls_are_those_of_jax_and_hold_the_determinism(monkeypatch, deterministic):
    target(monkeypatch, None)
    monkeypatch.setattr(jax_cudnn, "check_cudnn_version", lambda: 92400)
    for name in ("fwd", "bwd"):  # Its wrappers partition, for which they need a card.
        wrapper = getattr(jax_cudnn, f"_dot_product_attention_{name}_p_wrapper")
        monkeypatch.setattr(wrapper, "bind", wrapper.impl)
    lengths = np.array([6, 2], "int32") if deterministic else None
    arrays = [jax.ShapeDtypeStruct(s, "bfloat16" if deterministic else "float16") for s in SHAPES]

    def theirs(*arrays):
        kind = jax_cudnn.MaskType.PADDING_CAUSAL if deterministic else jax_cudnn.MaskType.NO_MASK
        return jax_cudnn.dot_product_attention(
            *arrays, q_seqlen=lengths, kv_seqlen=lengths, scale=0.5, mask_type=kind
        )

    @kernels.determinism(deterministic)
    def ours(*arrays):
        return kernels.attention(*arrays, causal=deterministic, lengths=lengths, scale=0.5)

    calls, wanted = custom_calls(ours, arrays), custom_calls(theirs, arrays)
    assert calls[1][1].pop("force_deterministic") is deterministic
    for (name, config, rest), other in zip(calls, wanted, strict=True):
        assert (name, rest) == other[::2]
        assert is_part(config, other[1])


def stand_in(name, types, *, legacy_backend_config, **_):
    """What cuDNN documents, with NaN wherever it promises nothing.

    It rounds the factors of each product, and has the fault of cuDNN 9.24 on Hopper.
    """
    config = json.loads(legacy_backend_config)["cudnn_fmha_backend_config"]
    kind = config["mask_type"]

    def rounded(x):
        precision = jnp.finfo(types[0].dtype)
        return jax.lax.reduce_precision(x, 8, precision.nmant)

    def call(query, key, value, *rest):
        rest = [x.astype("float32") if x.ndim > 1 else x for x in rest]
        group, steps = query.shape[2] // key.shape[2], [x.shape[1] for x in (query, key)]
        query, key, value = (x.astype("float32").swapaxes(1, 2) for x in (query, key, value))
        key, value = key.repeat(group, 1), value.repeat(group, 1)
        lengths = rest[-2:] if "PADDING" in kind else np.array(steps)[:, None]
        rows, columns = (
            np.arange(count)[:, None] < n[:, None, None, None]
            for count, n in zip(steps, lengths, strict=True)
        )
        sees = rows & columns.mT & (jnp.tri(*steps, dtype=bool) | ("CAUSAL" not in kind))
        logits = jnp.where(sees, config["fmha_scale"] * query @ key.mT, -jnp.inf)
        if name.endswith("Backward"):
            weights = jnp.exp(logits - rest[0][..., None])
            cotangent, result = (x.swapaxes(1, 2) for x in rest[1:3])
            change = weights * (cotangent @ value.mT - (cotangent * result).sum(-1, keepdims=True))
            change = rounded(change * config["fmha_scale"])
            shared = change.mT @ query, rounded(weights).mT @ cotangent
            shared = [x.reshape(len(x), -1, group, *x.shape[2:]).sum(2) for x in shared]
            overflows = (kind == "NO_MASK" and steps[1] % 128 == 64) & (rest[0][..., None] < -88.7)
            results = [jnp.where(rows & ~overflows, change @ key, jnp.nan)]
            results += [jnp.where(columns, x, jnp.nan) for x in shared]
        else:
            top = jnp.where(rows[..., 0], jax.nn.logsumexp(logits, -1), jnp.nan)
            results = [rounded(jax.nn.softmax(logits)) @ value, top]
        return [x.astype(t.dtype) for x, t in zip([*results, jnp.zeros(0)], types, strict=True)]

    return call


def trials(call):
    """The forward and the backward pass, each as its check sees it."""
    arrays = [jax.ShapeDtypeStruct(shape, call.dtype) for shape in call.shapes]
    gradient = jax.grad(lambda *a: call.function()(*a).sum())
    calls, hopper = _explain.calls(gradient, *arrays), Target("sm_90", HOPPER)
    return [op.forms(hopper, *operands)[0].trial[:2] for op, operands, *_ in calls]


def attention(batch, steps, heads, key_heads, size, **options):
    shapes = (batch, steps, heads, size), *[(batch, steps, key_heads, size)] * 2
    return case("attention", *shapes, **options).to("bfloat16")


@pytest.mark.slow
@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize(
    "call",
    [
        attention(1, 1025, 1, 1, 8, causal=True),
        attention(4, 200, 4, 2, 128, causal=True, lengths=(1, 2, 3, 4), scale=1.0),
        attention(2, 192, 2, 1, 64).to("float16"),
        attention(1, 2, 1, 1, 8, key_lengths=(1,)),
        attention(4096, 5, 1, 1, 8, causal=True),
    ],
    ids=str,
)
def test_cudnn_s_rounding_passes_the_check_and_a_few_wrong_values_do_not(monkeypatch, call):
    monkeypatch.setattr(jax.ffi, "ffi_call", stand_in)
    for trial, arrays in trials(call):
        right = jax.device_get(jax.jit(trial.cudnn)(*trial.examples(*arrays)))
        replay = Replay(trial, arrays)
        assert replay.check(right) is None
        for n, result in enumerate(right):
            step = result.shape[1] * 3 // 4
            one_step_off = result.copy()
            one_step_off[0, step] = result[0, step - 1]
            for wrong in (one_step_off, result[:, ::-1], np.ones_like(result)):
                assert replay.check([*right[:n], wrong, *right[n + 1 :]])


@pytest.mark.usefixtures("on_the_cpu")
def test_full_lengths_keep_a_row_of_low_logits_from_nan_and_the_check_has_such_a_row(monkeypatch):
    monkeypatch.setattr(jax.ffi, "ffi_call", stand_in)
    _, (trial, arrays) = trials(attention(1, 64, 1, 1, 8))

    def check():
        return _verdicts.check(trial, arrays, lambda *a: trial.cudnn(*a), jax.devices("cpu")[0])

    assert check() is None
    monkeypatch.setattr(cudnn, "KEY_TILE", 2**20)
    assert "error is nan" in check()


@pytest.mark.slow
@pytest.mark.usefixtures("on_the_cpu")
def test_a_cudnn_that_lets_a_hidden_nan_through_fails_the_check(monkeypatch):
    def adding_its_mask(*call, **options):
        def attend(query, key, value):
            result, *rest = stand_in(*call, **options)(query, key, value)
            return result + 0 * key.sum(), *rest

        return attend

    monkeypatch.setattr(jax.ffi, "ffi_call", adding_its_mask)
    (trial, arrays), _ = trials(attention(1, 6, 1, 1, 8, causal=True))
    assert "error is nan" in _verdicts.check(trial, arrays, trial.cudnn, jax.devices("cpu")[0])


@pytest.fixture
def card(monkeypatch, tmp_path, on_the_cpu):
    """A CPU that takes the path of a Hopper card, and checks it first."""
    target(monkeypatch, jax.devices("cpu")[0])
    monkeypatch.setattr(cudnn, "target_refusal", lambda _: None)
    monkeypatch.setenv("PURENET_CACHE", str(tmp_path))
    with kernels.determinism(True):
        yield
    jax.clear_caches()


PADDED = case("attention", *SHAPES, causal=True, lengths=(4, 6), key_lengths=(3, 0)).to("bfloat16")


def paths():
    arrays = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in SHAPES]
    return kernels.explain(jax.grad(lambda *a: PADDED.function()(*a).sum()), *arrays)


@pytest.mark.slow
@pytest.mark.usefixtures("card")
def test_a_cudnn_that_is_right_passes_its_check_and_gives_the_values(monkeypatch):
    monkeypatch.setattr(jax.ffi, "ffi_call", stand_in)
    assert [choice.path for choice in paths()] == ["cudnn"] * 2
    assert_matches_oracle(PADDED.to("float16"), "auto", gradients_by_example)


@pytest.mark.slow
@pytest.mark.usefixtures("card", "small_blocks")
def test_the_gradient_in_blocks_follows_cudnn_s_forward_pass(monkeypatch):
    monkeypatch.setattr(jax.ffi, "ffi_call", stand_in)
    with kernels._settings.changed(deterministic=None):
        assert [choice.path for choice in paths()] == ["cudnn", "blocks"]
        assert_matches_oracle(PADDED, "auto")


@pytest.mark.slow
@pytest.mark.usefixtures("card")
@pytest.mark.parametrize("fault", ["absent", "wrong"])
def test_a_cudnn_that_fails_is_passed_over_with_a_warning(monkeypatch, fault):
    def misscaled(*call, **options):
        return lambda query, *rest: stand_in(*call, **options)(2 * query, *rest)

    if fault == "wrong":  # Else the CPU's compiler refuses the call.
        monkeypatch.setattr(jax.ffi, "ffi_call", misscaled)
    monkeypatch.setattr(_verdicts, "_known", {})
    with pytest.warns(RuntimeWarning, match="failed its check"):
        assert [choice.path for choice in paths()] == ["xla"] * 2
    assert_matches_oracle(PADDED, "auto")


@pytest.mark.slow
@pytest.mark.usefixtures("card")
def test_fit_says_how_it_compiles_so_that_its_gradient_takes_cudnn(monkeypatch, tmp_path):
    monkeypatch.setattr(jax.ffi, "ffi_call", stand_in)
    model = pn.Sequential([pn.Dense(8), lambda x: attend(x.astype("bfloat16")).sum((1, 2))])

    def attend(x):
        return PADDED.function()(x, x, x).astype("float32")

    data = np.ones(SHAPES[1], "float32"), np.arange(2)
    how = {"batch_size": 2, "epochs": 1, "progress": False, "run_dir": tmp_path / "run"}
    with kernels._settings.changed(deterministic=None):
        pn.fit(model, pn.losses.cross_entropy, optax.sgd(0.1), data, **how)
    assert [choice.path for choice in pn.read_run(tmp_path / "run").choices] == ["cudnn"] * 2


def test_an_exported_program_does_without_cudnn(monkeypatch):
    target(monkeypatch, None)
    arrays = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in SHAPES]
    exported = jax.export.export(jax.jit(kernels.attention), platforms=["cuda"])(*arrays)
    assert "fmha" not in exported.mlir_module()


@pytest.mark.skipif(not ON_GPU, reason="needs a card")
@pytest.mark.parametrize("deterministic", [True, False])
def test_on_a_card_equal_layers_run_and_repeat_their_bits(deterministic):
    x = jax.random.normal(jax.random.key(0), (4, 512, 4, 64), "bfloat16")

    @jax.grad
    def gradient(x):
        for _ in range(3):
            x += kernels.attention(x, x / 8, x, causal=True)
        return (x.astype("float32") ** 2).sum()

    step = jax.jit(gradient, compiler_options={"xla_gpu_deterministic_ops": deterministic})
    with kernels.determinism(deterministic):
        assert kernels.explain(gradient, x)[0].path == "cudnn"
        first, second = step(x), step(x)
    with kernels.implementation("xla"):
        expected = jax.jit(gradient)(x.astype("float32"))
    assert jnp.linalg.norm(first - expected) <= 2e-2 * jnp.linalg.norm(expected)
    assert not deterministic or (first == second).all()
