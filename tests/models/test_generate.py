"""The cache and `generate`, against passes over all the tokens."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purenet as pn
from tests.layers.programs import KEY, params_for, quickly

VOCABULARY, WIDTH = 11, 12
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, (3, WIDTH), np.int32)
LENGTHS = np.int32([4, 1, 3])
CAUSAL = pn.MultiHeadAttention(2, causal=True)
slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:generate runs over all tokens")


def language_model(*layers):
    return pn.Sequential([pn.Embed(VOCABULARY, 8), *layers, pn.Dense(VOCABULARY)])


def block(attention):
    gated = [pn.Branch([jax.nn.gelu, pn.Dense(8)]), pn.Combine("mul")]
    return pn.Residual(pn.Sequential([pn.LayerNorm(), attention, *gated]))


OWN = language_model(
    pn.Bias(axes=2),
    pn.Repeat(block(pn.MultiHeadAttention(2, causal=True, rotary=10, num_kv_heads=1)), 2),
)
SMALL = language_model(pn.Residual(CAUSAL))


class Waves(pn.Layer):
    def forward(self, scope, x):
        return x + jnp.sin(scope.positions(x, limit=WIDTH)[..., None] * jnp.arange(8.0)[None, None])


class Table(pn.Layer):
    def forward(self, scope, x):
        return x + scope.param("table", (WIDTH, 8), jax.nn.initializers.ones)[None, : x.shape[1]]


class Twice(pn.Layer):
    def forward(self, scope, x):
        return scope.run("shared", CAUSAL, x + scope.run("shared", CAUSAL, x))


class Forgetful(pn.Layer):
    def forward(self, scope, x):
        params, state = scope.pure("inner", CAUSAL, x)
        return CAUSAL(params, x, state=state)


def windowed(x):
    return {"x": x, "mask": ~jnp.tri(x.shape[1], k=-2, dtype=bool)[None]}


CACHED = {
    "own positions": [Waves(), pn.Residual(CAUSAL)],
    "remat": [pn.Remat(block(CAUSAL))],
    "log2": [lambda x: jnp.log2(1 + x * x), CAUSAL],
    "no look at other steps": [lambda x: x[..., :4] * jax.nn.softmax(x[..., 4:]), pn.RMSNorm()],
}
UNCACHED = {
    "lstm": [pn.LSTM(8), CAUSAL],
    "causal convolution": [pn.Conv(8, (3,), padding=[(2, 0)])],
    "slice of a table": [Table(), CAUSAL],
    "arange": [lambda x: x + jnp.sin(jnp.arange(x.shape[1]))[None, :, None]],
    "numpy's arange": [lambda x: x + np.sin(np.arange(x.shape[1]))[None, :, None]],
    "fixed length": [pn.Bias(axes=2), lambda x: x.cumsum(1)],
    "shift": [lambda x: x + jax.lax.pad(x, 0.0, [(0, 0, 0), (1, -1, 0), (0, 0, 0)])],
    "first step": [lambda x: x + x[:, :1]],
    "shared attention": [Twice()],
    "dropped state": [Forgetful()],
    "mask": [windowed, CAUSAL],
}
NOT_CAUSAL = {
    "attention": [pn.MultiHeadAttention(2)],
    "convolution": [pn.Conv(8, (3,))],
    "mean": [lambda x: x - x.mean(1, keepdims=True)],
    "number of steps": [lambda x: x / x.shape[1]],
    "reshape": [lambda x: x.reshape(len(x), 8, -1).swapaxes(1, 2)],
}


def assert_greedy(model, params, tokens, lengths, steps):
    """Each new token is the likeliest after those before it."""
    padded = np.pad(tokens, ((0, 0), (0, WIDTH - tokens.shape[1])))
    likeliest = np.asarray(quickly(model)(params, padded)).argmax(-1)
    for row, length in enumerate(lengths):
        new = likeliest[row, length - 1 : length - 1 + steps]
        assert np.array_equal(padded[row], np.r_[TOKENS[row, :length], new, [0] * 12][:WIDTH])


@pytest.mark.slow
def test_decoding_with_the_cache_gives_the_logits_of_the_full_pass():
    params, rows = params_for(OWN, TOKENS), np.arange(3)[:, None]
    whole = np.asarray(quickly(OWN)(params, TOKENS))
    step = quickly(lambda state, tokens: OWN.apply(params, state, tokens, train=False))
    first, state = step(pn.models.init_cache(OWN, params, TOKENS, 9), TOKENS[:, :4])
    np.testing.assert_allclose(first, whole[:, :4], atol=1e-4)
    where = LENGTHS[:, None] + np.arange(4)
    second, state = step(pn.models.seek(state, LENGTHS), TOKENS[rows, where])
    np.testing.assert_allclose(second, whole[rows, where], atol=1e-4)
    third, _ = step(state, TOKENS[rows, where + 4])  # Some of these lie past the cache's end.
    expected = np.where(where[..., None] + 4 < 9, whole[rows, where + 4], np.nan)
    np.testing.assert_allclose(third, expected, atol=1e-4)


def test_padded_prompts_get_their_own_tokens_up_to_the_last_position():
    params = params_for(OWN, TOKENS)
    prompt = np.where(np.arange(6) < LENGTHS[:, None], TOKENS[:, :6], -100)
    tokens = pn.generate(OWN, params, prompt, steps=8, lengths=LENGTHS)
    assert tokens.shape == (3, 14)
    assert_greedy(OWN, params, tokens[:, :WIDTH], LENGTHS, 8)
    with pytest.raises(ValueError, match="need 13 positions, but the model has 12"):
        pn.generate(OWN, params, prompt, steps=9, lengths=LENGTHS)


@pytest.mark.parametrize("name", CACHED | UNCACHED | NOT_CAUSAL)
def test_only_a_model_whose_steps_meet_in_the_cache_gets_one(name):
    model = language_model(*(CACHED | UNCACHED | NOT_CAUSAL)[name])
    params, _ = jax.eval_shape(model.init, KEY, TOKENS)
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), params)
    if name in CACHED:
        state = jax.eval_shape(lambda: pn.models.init_cache(model, params, TOKENS, 5))
        assert bool(state) == (name != "no look at other steps")
    else:
        with pytest.raises(ValueError, match="the model cannot use a cache"):
            pn.models.init_cache(model, params, TOKENS, 5)


@slow
@pytest.mark.parametrize(
    "name", ["own positions", "no look at other steps", "lstm", "fixed length", "slice of a table"]
)
def test_any_causal_model_gets_the_right_tokens(name):
    model = language_model(*(CACHED | UNCACHED)[name])
    params = params_for(model, TOKENS)
    with warnings.catch_warnings(record=True, action="always") as said:
        tokens = pn.generate(model, params, TOKENS[:, :4], steps=5, lengths=LENGTHS)
    assert any("cannot use a cache: " in str(w.message) for w in said) == (name in UNCACHED)
    assert_greedy(model, params, tokens, LENGTHS, 5)


@pytest.mark.parametrize(
    "name",
    ["mean", pytest.param("attention", marks=slow), pytest.param("number of steps", marks=slow)],
)
def test_a_model_that_is_not_causal_is_refused(name):
    model = language_model(*NOT_CAUSAL[name])
    with pytest.raises(ValueError, match="generate needs a causal model"):
        pn.generate(model, params_for(model, TOKENS), TOKENS[:, :4], steps=2)


@slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it counts the bytes of a CPU's program")
@pytest.mark.parametrize(("batch", "shared"), [(1, 4), (3, 2)])
def test_a_step_of_decoding_makes_no_copy_of_the_cache(batch, shared):
    layer = pn.MultiHeadAttention(4, causal=True, rotary=10, num_kv_heads=shared)
    x = np.ones((batch, 1, 256), np.float32)
    params = params_for(layer, x)
    state = pn.models.init_cache(layer, params, x, 1000)
    step = jax.jit(lambda *arguments: layer.apply(*arguments, train=False), donate_argnums=1)
    memory = step.lower(params, state, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < state["cache_keys"].nbytes / 2


@slow
def test_a_long_prompt_is_read_in_chunks():
    model = language_model(pn.Residual(dataclasses.replace(CAUSAL, rotary=10)))
    prompt = np.random.default_rng(0).integers(0, VOCABULARY, (2, 1100))
    params = params_for(model, prompt)
    tokens = pn.generate(model, params, prompt, steps=8)
    likeliest = quickly(model)(params, tokens).argmax(-1)
    np.testing.assert_array_equal(tokens[:, 1100:], likeliest[:, 1099:-1])


def test_samples_follow_the_softmax_of_the_likeliest_and_compile_once(caplog):
    model, shares = pn.Embed(4, 4), np.array([0.1, 0.4, 0.2, 0.3])
    params, prompt = {"embedding": np.tile(np.log(shares), (4, 1))}, np.zeros((50, 1), int)

    def draw(**options):
        return pn.generate(pn.Embed(4, 4), params, prompt, steps=100, top_k=3, **options)[:, 1:]

    first = draw()
    with jax.log_compiles():
        again, other, cold = draw(), draw(seed=1), draw(temperature=0.5, lengths=[1] * 50)
    assert not caplog.records
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert len(np.unique(first, axis=0)) == 50
    for tokens, weights in ((first, shares), (cold, shares**2)):
        weights = weights * [0, 1, 1, 1]
        found = np.bincount(tokens.ravel()) / tokens.size
        np.testing.assert_allclose(found, weights / weights.sum(), atol=0.02)
    assert (pn.generate(model, params, prompt, steps=2)[:, 1:] == 1).all()


@pytest.mark.parametrize(
    "wrapper", [lambda f: f, pytest.param(jax.jit, marks=slow)], ids=["plain", "under its own jit"]
)
def test_a_global_that_changes_between_two_calls_takes_effect(wrapper, caplog):
    favourite = {"token": 1}
    model = pn.Sequential(
        [wrapper(lambda tokens: jax.nn.one_hot(0 * tokens + favourite["token"], 4))]
    )
    assert pn.generate(model, {}, [[0]], steps=2).tolist() == [[0, 1, 1]]
    with jax.log_compiles():
        pn.generate(model, {}, [[0]], steps=2)
    assert "Compiling" not in caplog.text
    favourite["token"] = 3
    assert pn.generate(model, {}, [[0]], steps=2).tolist() == [[0, 3, 3]]


@pytest.mark.parametrize("model", [OWN, language_model(*UNCACHED["fixed length"])])
def test_a_leaf_that_the_model_lacks_is_refused(model):
    params = params_for(model, TOKENS) | {"spare": {"kernel": np.ones(2, "f")}}
    with pytest.raises(ValueError, match="leaves that the model does not: spare/kernel"):
        pn.generate(model, params, [[1, 2]], steps=2)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1, 2], {}, r"prompt\[None\] makes a batch"),
        ("words", {}, "a tokenizer's numbers"),
        ([[1, 2], [3]], {"lengths": [2, 1]}, "bring their own lengths"),
        ([[1, 2], []], {}, "lengths must be from 1"),
        ([[1, 2]], {"top_p": 0}, "top_p must be above 0"),
        ([[1, 2]], {"stop": "</s>"}, "stop must be tokens' numbers"),
        ([[1, -1]], {}, "holds -1, which is no token"),
        ([[1, 2]], {"lengths": [0]}, "lengths must be from 1 to the 2 tokens"),
        ([[1, 2]], {"lengths": [1, 2]}, "lengths must be 1 whole numbers"),
        ([[1, 2]], {"temperature": -1}, "temperature must be a number from 0"),
        ([[1, 2]], {"steps": 10**12}, "generate makes at most 16777216; take fewer steps"),
        ([[1, 2]], {"top_k": 0}, "top_k must be at least 1"),
    ],
)
def test_bad_arguments_are_refused(prompt, options, message):
    with pytest.raises(ValueError, match=message):
        pn.generate(SMALL, params_for(SMALL, TOKENS), prompt, **{"steps": 2} | options)


@slow
def test_unknown_tokens_nan_and_outputs_that_are_no_logits_are_refused():
    params = params_for(SMALL, TOKENS)
    with pytest.raises(ValueError, match="the token 11, but the model's are from 0 to 10"):
        pn.generate(SMALL, params, [[11, 2]], steps=2)
    with pytest.raises(TypeError, match="generate needs logits"):
        pn.generate(pn.Sequential([*SMALL.layers, pn.Flatten()]), params, [[1, 2]], steps=2)
    params["dense_0"]["bias"][3] = np.nan
    with pytest.raises(ValueError, match="the model gives NaN"):
        pn.generate(SMALL, params, [[1, 2]], steps=2)


def test_a_model_that_takes_fewer_tokens_is_told_how_many_it_got():
    model = language_model(lambda x: x + np.ones((1, 2, 8), "f"))
    params = params_for(model, TOKENS[:1, :2])
    with pytest.raises(TypeError, match="ran the model on 7 tokens: the prompt and the steps"):
        pn.generate(model, params, TOKENS[:1, :2], 5)


def test_a_language_model_without_its_head_is_refused():
    model = pn.models.Llama(VOCABULARY, 8, 8, 1, 2, classes=0)  # Its features look like logits.
    with pytest.raises(TypeError, match="with classes=0 the model has no head"):
        pn.generate(model, {}, [[1, 2]], steps=2)


@slow
def test_a_cache_refuses_what_it_cannot_hold():
    params = params_for(OWN, TOKENS)
    with pytest.raises(ValueError, match="length is 13, but the model has only 12 positions"):
        pn.models.init_cache(OWN, params, TOKENS, 13)
    state = pn.models.init_cache(SMALL, params_for(SMALL, TOKENS), TOKENS, 4)
    with pytest.raises(ValueError, match="from 0 to the steps in the cache"):
        pn.models.seek(state, 1)
    with pytest.raises(ValueError, match="this state has no cache"):
        pn.models.seek({}, 0)


COUNTER, UPWARDS = pn.Embed(9, 9), {"embedding": np.roll(np.eye(9, dtype="f"), 1, 1)}


@pytest.mark.parametrize(
    "prompt",
    [
        [[1, 2], [4]],
        pn.data.pad([[1, 2], [4]]),
        {"input_ids": np.array([[1, 2], [8, 4]]), "attention_mask": np.array([[1, 1], [0, 1]])},
    ],
    ids=["lists", "pair", "padded in front"],
)
def test_rows_end_at_their_end_tokens_and_stream_until_all_have(prompt):
    seen = []
    expected = [[1, 2, 3, 4, 5, 6, 0, 0], [4, 5, 6, 0, 0, 0, 0, 0]]
    for on_token in (None, seen.append):
        assert (
            pn.generate(COUNTER, UPWARDS, prompt, 6, stop=6, on_token=on_token).tolist() == expected
        )
    assert np.array(seen).T.tolist() == [[3, 4, 5, 6], [5, 6, 0, 0]]


def test_top_p_draws_from_the_fewest_tokens_that_reach_it():
    shares = np.array([0.1, 0.4, 0.2, 0.3])
    params, prompt = {"embedding": np.tile(np.log(shares), (4, 1))}, np.zeros((50, 1), int)
    for top_p, kept in {0.01: [0, 1, 0, 0], 0.69: [0, 1, 0, 1], 0.71: [0, 1, 1, 1], 1: 1}.items():
        tokens = pn.generate(pn.Embed(4, 4), params, prompt, steps=100, top_p=top_p)[:, 1:]
        found = np.bincount(tokens.ravel(), minlength=4) / tokens.size
        np.testing.assert_allclose(found, shares * kept / (shares * kept).sum(), atol=0.02)


@pytest.mark.parametrize(("largest", "temperature"), [(np.inf, 1.0), (1.0, 1e-50)])
def test_top_p_takes_a_token_that_is_certain(largest, temperature):
    params, prompt = {"embedding": np.tile([0, 0, largest, 0], (4, 1))}, np.zeros((50, 1), int)
    tokens = pn.generate(pn.Embed(4, 4), params, prompt, 100, top_p=0.5, temperature=temperature)
    assert (tokens[:, 1:] == 2).all()


@slow
def test_ten_turns_of_a_chat_compile_at_most_three_times_and_stream_the_same_tokens(caplog):
    model = pn.models.Llama(VOCABULARY, 8, 8, 1, 2, max_position_embeddings=8192)
    params, chat, seen = jax.device_put(params_for(model, TOKENS)), [], []
    pn.generate(COUNTER, UPWARDS, [[1]], 1)  # A process's first program comes with a probe.
    with jax.log_compiles():
        for turn in range(10):
            chat += [turn] * (20 + 30 * turn)
            options = {"steps": 40 + turn, "top_p": 0.9, "seed": turn}
            whole = pn.generate(model, params, [chat], **options)[0].tolist()
            pn.generate(model, params, [chat], on_token=seen.extend, **options)
            assert seen[-options["steps"] :] == whole[len(chat) :]
            chat = whole
    assert len(chat) > 1024
    assert 1 <= caplog.text.count("Compiling ") <= 3
