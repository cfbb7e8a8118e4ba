"""GPT-2 and Llama, against transformers."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy

import purenet as pn
from tests.layers.programs import KEY, params_for, quickly
from tests.models.test_lora import as_if_trained

GPT2 = {"model_type": "gpt2", "vocab_size": 23, "n_positions": 40, "n_embd": 16}
GPT2 |= {"n_layer": 2, "n_head": 2}
LLAMA = {"model_type": "llama", "vocab_size": 23, "hidden_size": 16, "intermediate_size": 24}
LLAMA |= {"num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 40}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}  # Its pairs fall in each of the three bands.
GROUPED = LLAMA | {"num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": True}
CONFIGS = {
    "gpt2": GPT2 | {"n_ctx": 40, "summary_type": "cls_index"},
    "gpt2 with every option": GPT2
    | {"n_inner": 20, "activation_function": "gelu", "layer_norm_epsilon": 0.1}
    | {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}
    | {"reorder_and_upcast_attn": True, "tie_word_embeddings": False},
    "llama 3": GROUPED | {"rope_theta": 500.0, "rope_scaling": LLAMA3},
    "llama with every option": LLAMA
    | {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1, "hidden_act": "relu"}
    | {"rope_scaling": {"type": "linear", "factor": 2.0}, "attention_dropout": 0.1}
    | {"pretraining_tp": 2, "num_key_value_heads": 1},
}
TOKENS = np.random.default_rng(0).integers(0, 23, (2, 30))


def assert_logits(theirs, model, params, tokens):
    import torch

    with torch.no_grad():
        expected = theirs.eval()(torch.tensor(tokens)).logits.numpy()
    assert abs(quickly(model)(params, tokens) - expected).max() < 1e-4 * abs(expected).max()


def assert_greedy_tokens(theirs, model, params, prompt):
    import torch

    options = {"min_new_tokens": 20, "max_new_tokens": 20, "eos_token_id": None, "pad_token_id": 0}
    prompt = torch.tensor(prompt)
    mask = torch.ones_like(prompt)
    expected = theirs.generate(prompt, attention_mask=mask, do_sample=False, **options).numpy()
    np.testing.assert_array_equal(pn.generate(model, params, prompt, 20, stop=[]), expected)
    return expected


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_a_tiny_model_comes_from_transformers_and_goes_back_with_merged_adapters(name, tmp_path):
    import torch
    import transformers

    config, auto = json.dumps(CONFIGS[name]), transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    theirs = auto.from_config(transformers.AutoConfig.for_model(**json.loads(config)))
    for weights in theirs.parameters():
        torch.nn.init.normal_(weights, std=0.4)
    theirs.save_pretrained(tmp_path / "theirs")
    model, params, state = pn.models.load(tmp_path / "theirs")
    assert_logits(theirs, model, params, TOKENS)
    (tmp_path / "theirs/config.json").write_text(config)  # As transformers 4 wrote it.
    older = pn.models.load(tmp_path / "theirs")[0]
    for setting in ("rope_theta", "rope_scaling"):
        assert getattr(older, setting, None) == getattr(model, setting, None)
    if name == "llama 3":
        assert_greedy_tokens(theirs, model, params, TOKENS[:, :5])

    model, params = pn.lora(model, params, "*", rank=2, alpha=0.5)
    params = jax.tree.map(lambda leaf: leaf / 2, as_if_trained(params))
    pn.models.save(tmp_path / "ours", *pn.merge_lora(model, params), state)
    assert_logits(auto.from_pretrained(tmp_path / "ours"), model, params, TOKENS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_published_model_gives_transformers_logits_and_tokens(name, monkeypatch):
    import transformers

    monkeypatch.delenv("PURENET_OFFLINE", raising=False)
    model, params, _ = pn.models.load(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    prompt = [transformers.AutoTokenizer.from_pretrained(name).encode("A river runs down from")]
    assert_logits(theirs, model, params, assert_greedy_tokens(theirs, model, params, prompt))


@pytest.mark.parametrize(("family", "name"), [("GPT2", "gpt2"), ("Llama", "llama 3")])
@pytest.mark.slow
def test_a_family_comes_back_from_its_folder_and_has_a_cache_up_to_its_positions(
    family, name, tmp_path
):
    model = getattr(pn.models, family).from_config(CONFIGS[name])
    params = params_for(model, TOKENS)
    pn.models.save(tmp_path, model, params)
    again, loaded, _ = pn.models.load(tmp_path)
    assert again == model
    jax.tree.map(np.testing.assert_array_equal, loaded, params)
    with pytest.raises(ValueError, match="need 41 positions, but the model has 40"):
        pn.generate(model, params, TOKENS, steps=11)


@pytest.mark.parametrize(
    ("family", "config", "table"),
    [
        ("GPT2", GPT2 | {"n_layer": 1}, "transformer.wte.weight"),
        ("Llama", GROUPED | {"num_hidden_layers": 1}, "model.embed_tokens.weight"),
    ],
)
@pytest.mark.slow
def test_a_tied_table_may_be_stored_under_the_heads_name_alone(family, config, table, tmp_path):
    model = getattr(pn.models, family).from_config(config)
    params = params_for(model, TOKENS)
    pn.models.save(tmp_path, model, params)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop(table)
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    jax.tree.map(np.testing.assert_array_equal, pn.models.load(tmp_path)[1], params)


@pytest.mark.parametrize("heads", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_llama_with_one_head_of_keys_is_saved_and_loaded(heads, tmp_path):
    model = pn.models.Llama(5, 4, 4, 1, heads, num_key_value_heads=1)
    params = params_for(model, TOKENS)
    pn.models.save(tmp_path, model, params)
    stored = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    expected = params["block_0"]["attention"]["key"]["kernel"][:, 0].T
    np.testing.assert_array_equal(stored["model.layers.0.self_attn.k_proj.weight"], expected)
    jax.tree.map(np.testing.assert_array_equal, pn.models.load(tmp_path)[1], params)


def test_gpt2_refuses_more_steps_than_it_has_positions():
    with pytest.raises(ValueError, match="got 41 steps, but there are only 40 positions"):
        pn.models.GPT2.from_config(GPT2).init(KEY, np.zeros((1, 41), int))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (GPT2 | {"add_cross_attention": True}, "add_cross_attention"),
        (GPT2 | {"activation_function": "quick_gelu"}, "activation_function"),
        (LLAMA | {"sliding_window": 8}, "sliding_window"),
        (LLAMA | {"rope_interleaved": True}, "rope_interleaved"),
        (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        (LLAMA | {"rope_scaling": LLAMA3 | {"attention_factor": 2}}, "attention_factor"),
        (LLAMA | {"rope_parameters": {"rope_type": "yarn", "factor": 2}}, "yarn"),
        (LLAMA | {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        (LLAMA | {"quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(config, named, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=named):
        pn.models.load(tmp_path)
