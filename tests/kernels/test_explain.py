"""`explain` lists the calls that no op computes, and the ones that would raise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purenet import kernels
from purenet.kernels import combine
from tests.kernels.cases import needs_kernels

pytestmark = pytest.mark.usefixtures("on_the_cpu")
A = np.ones((2, 2), "float32")


def product(x):
    return combine(jnp.matmul, x, x)


@pytest.mark.parametrize(
    ("function", "reason", "under_pallas"),
    [
        (product, "not elementwise", "refused"),
        (lambda x: combine(lambda a, b: a + b @ A[0], x, x), "not elementwise", "refused"),
        (lambda x: combine(lambda a, b: a + x.sum() * b, x, x), "closes over an array", "refused"),
        (lambda x: combine("add", x.astype("int32"), 1), "floats, not int32", "refused"),
        (lambda x: combine("add", 1.0, 2.0), "Python numbers", "xla"),
    ],
)
def test_a_combine_in_plain_jax_is_listed_with_its_reason(function, reason, under_pallas):
    [choice] = kernels.explain(function, A)
    assert (choice.path, choice.op.split()[0]) == ("xla", "combine")
    assert reason in choice.reason
    with kernels.implementation("pallas"):
        [choice] = kernels.explain(function, A)
    assert choice.path == under_pallas
    assert reason in choice.reason


def test_it_is_listed_under_transforms_and_in_a_jit_that_has_already_run():
    jitted = jax.jit(lambda x: jax.lax.map(jax.vmap(jax.checkpoint(product)), x).sum())
    x = np.ones((1, 3, 2, 2), "float32")
    assert jitted(x) == 24
    names = [choice.op for choice in kernels.explain(jax.value_and_grad(jitted), x)]
    assert names == [
        f"combine {kind}(matmul; as plain JAX) of float32[2,2] float32[2,2]"
        for kind in ("", "gradient ")
    ]
    assert "purenet" not in str(jax.make_jaxpr(jitted)(x))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_equal_calls_in_a_row_are_each_listed_once(wrap):
    once = wrap(lambda x: combine(lambda a, b: kernels.max_pool(a, (1,)) @ b + 1, x, x))
    choices = kernels.explain(lambda x: once(once(x)), A[None])
    assert [choice.op.split()[0] for choice in choices] == ["combine", "max_pool"] * 2


def test_a_plain_call_is_listed_under_the_settings_of_its_own_block():
    def emulated(x):
        with kernels.emulate("sm_80"):
            return product(x)

    assert [choice.target for choice in kernels.explain(emulated, A)] == ["sm_80"]
    assert [choice.target for choice in kernels.explain(emulated, A, card="sm_90")] == ["sm_90"]


def test_listing_a_sum_of_python_numbers_does_not_widen_what_it_meets():
    def scaled(x):
        return combine("mul", x, combine("add", 1.0, 2.0))

    assert "to bfloat16" in kernels.explain(scaled, A.astype(jnp.bfloat16))[1].op


@needs_kernels
def test_a_refusal_is_listed_beside_the_other_ops_and_can_be_stored(tmp_path):
    @jax.jit
    def network(x):
        return kernels.max_pool(kernels.conv(x, jnp.ones((1, 1, 1, 2)), groups=2), (2, 2))

    x = np.ones((1, 2, 2, 2), "float32")
    with kernels.implementation("pallas"):
        choices = kernels.explain(network, x)
        with pytest.raises(ValueError, match="No Pallas kernel fits conv"):
            network(x)
    assert [choice.path for choice in choices] == ["refused", "pallas"]
    assert "multiples of 8" in choices[0].reason
    choices.save(tmp_path / "choices.json")
    with kernels.pin(tmp_path / "choices.json"):
        assert [c.path for c in kernels.explain(network, x, card="sm_90")] == ["xla", "pallas"]
