"""Encoders, Llama's kin, DINOv2 and peft's adapters, against transformers and peft."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import purenet as pn
from purenet.core import is_under, leaf_name, leaves_by_path
from tests.layers.programs import KEY, params_for, quickly
from tests.models.test_folders import edit
from tests.models.test_lora import as_if_trained

slow = pytest.mark.slow
SIZES = {"vocab_size": 23, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"max_position_embeddings": 12, "num_labels": 3, "pad_token_id": 1}
WIDE = {"intermediate_size": 8}
OWN = {
    "distilbert": {"hidden_dim": 8},
    "gpt2": {},
    "dinov2": {"image_size": 12, "patch_size": 2},
    **{kind: WIDE | {"num_key_value_heads": 1, "head_dim": 4} for kind in ("qwen3", "mistral")},
    "qwen2": WIDE | {"num_key_value_heads": 1, "tie_word_embeddings": True},
}
MASK = np.array(
    [[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0], [1, 0, 1, 1, 0, 0]]
)  # The last has a hole.
INPUTS = {"input_ids": np.where(MASK, np.arange(18).reshape(3, 6) + 2, 1), "attention_mask": MASK}
TINY = pn.models.Bert(23, 8, 1, 2, 8, max_position_embeddings=6, classes=3)


def auto(head):
    import transformers

    return getattr(transformers, f"AutoModel{head}")


def tiny(kind, head, folder, seed=0, **settings):
    import torch
    import transformers

    sizes = SIZES | OWN.get(kind, WIDE) | settings
    if kind == "dinov2":
        del sizes["vocab_size"], sizes["max_position_embeddings"]
    torch.manual_seed(seed)
    theirs = auto(head).from_config(transformers.AutoConfig.for_model(kind, **sizes))
    for weights in theirs.parameters():
        torch.nn.init.normal_(weights, std=0.4)
    theirs.save_pretrained(folder)
    return theirs


def outputs_of(theirs, inputs):
    import torch

    with torch.no_grad():
        if isinstance(inputs, dict):
            return theirs.eval()(**{key: torch.tensor(a) for key, a in inputs.items()})[0].numpy()
        found = theirs.eval()(torch.tensor(inputs).permute(0, 3, 1, 2))[0].numpy()
    return found[:, 0] if found.ndim == 3 else found


def assert_close(found, expected):
    assert abs(np.asarray(found) - expected).max() < 1e-4 * abs(expected).max()


def there_and_back(source, head, inputs, folder):
    model, params, state = pn.models.load(source)
    found = quickly(model)(params, inputs)
    assert_close(found, outputs_of(auto(head).from_pretrained(source), inputs))
    pn.models.save(folder, model, params, state)
    again, report = auto(head).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    assert_close(found, outputs_of(again, inputs))
    return model, params, np.asarray(found)


@slow
@pytest.mark.parametrize(
    ("kind", "head"),
    [
        ("bert", "ForSequenceClassification"),
        ("bert", "ForTokenClassification"),
        ("distilbert", "ForSequenceClassification"),
        ("roberta", "ForMaskedLM"),
        ("xlm-roberta", "ForSequenceClassification"),
        ("gpt2", "ForSequenceClassification"),
        ("qwen2", "ForCausalLM"),
        ("qwen3", "ForCausalLM"),
        ("mistral", "ForSequenceClassification"),
    ],
)
def test_a_tiny_text_model_goes_there_and_back_and_takes_padding_in_front(kind, head, tmp_path):
    tiny(kind, head, tmp_path / "theirs")
    types = {"token_type_ids": MASK * [0, 0, 1, 1, 1, 1]} if kind == "bert" else {}
    model, params, found = there_and_back(tmp_path / "theirs", head, INPUTS | types, tmp_path / "a")
    assert pn.models.load(tmp_path / "a")[0] == model
    assert json.loads((tmp_path / "a" / "config.json").read_text())["pad_token_id"] == 1
    in_front = {key: np.roll(a, 2, 1) for key, a in (INPUTS | types).items()}
    shifted = np.asarray(quickly(model)(params, in_front))
    if found.ndim == 3:
        shifted, found = shifted[:, 2:5], found[:, :3]
    assert_close(shifted[1], found[1])


@slow
def test_a_tiny_dinov2_classifies_images_of_another_size(tmp_path):
    tiny("dinov2", "ForImageClassification", tmp_path / "theirs")
    images = np.random.default_rng(0).normal(size=(2, 8, 18, 3)).astype("f")
    there_and_back(tmp_path / "theirs", "ForImageClassification", images, tmp_path / "ours")


@slow
@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("distilbert/distilbert-base-uncased", "ForMaskedLM"),
        ("google-bert/bert-base-uncased", "ForMaskedLM"),
        ("sentence-transformers/all-MiniLM-L6-v2", ""),
        ("facebook/dinov2-small", ""),
    ],
)
def test_a_published_encoder_goes_there_and_back(name, head, tmp_path, monkeypatch):
    import transformers

    monkeypatch.delenv("PURENET_OFFLINE", raising=False)
    if "dinov2" in name:
        images = np.random.default_rng(0).normal(size=(2, 224, 224, 3)).astype("f")
        options = there_and_back(name, head, images, tmp_path)[0].preprocessing
        assert (options["size"], options["crop"]) == ((224, 224), 224 / 256)
    else:
        texts = ["Paris is the [MASK] of France.", "Hello."]
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        there_and_back(
            name, head, dict(tokenizer(texts, padding=True, return_tensors="np")), tmp_path
        )
    (tmp_path / "model.safetensors").unlink()  # pytest keeps its folders.


@slow
def test_greedy_rows_end_as_those_of_transformers(tmp_path):
    import torch

    theirs = tiny("qwen3", "ForCausalLM", tmp_path, max_position_embeddings=40).eval()
    prompts, ended = [[2, 3, 4, 5], [6], [7, 8]], []

    def continued(prompt):
        return theirs.generate(torch.tensor([prompt]), max_new_tokens=12)[0].tolist()

    theirs.generation_config.eos_token_id = [continued(prompts[0])[6], continued(prompts[1])[8]]
    theirs.save_pretrained(tmp_path)
    model, params, _ = pn.models.load(tmp_path)
    for row, prompt in zip(pn.generate(model, params, prompts, 12), prompts, strict=True):
        expected = continued(prompt)
        assert row.tolist() == expected + [0] * (16 - len(expected))
        ended.append(len(expected) < len(prompt) + 12)
    assert all(ended[:2])


@slow
@pytest.mark.parametrize(
    ("kind", "head", "patterns", "options"),
    [
        ("gpt2", "ForCausalLM", ["*/query", "*/value", "*/out"], {"use_rslora": True}),
        ("qwen3", "ForCausalLM", "block_*", {"rank_pattern": {"v_proj": 3}}),
        ("distilbert", "ForSequenceClassification", "*", {"task_type": "SEQ_CLS"}),
        ("roberta", "ForSequenceClassification", "*/value", {"task_type": "SEQ_CLS"}),
        ("bert", "", "*/value", {}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_peft_opens_our_adapter_and_we_open_pefts(kind, head, patterns, options, tmp_path):
    import peft

    base = tmp_path / "base"
    tiny(kind, "" if "task_type" in options else head, base)
    classes = 3 if "task_type" in options else None
    model, params, _ = pn.models.load(base, classes=classes)
    model, adapted = pn.lora(model, params, patterns, rank=2, alpha=3, dropout=0.1)
    params = jax.tree.map_with_path(
        lambda path, old, new: new if path[-1].key == "lora_b" else old,
        adapted,
        as_if_trained(adapted),
    )
    pn.models.save_adapter(tmp_path / "ours", model, params)
    found = quickly(model)(params, INPUTS)
    theirs = peft.PeftModel.from_pretrained(auto(head).from_pretrained(base), tmp_path / "ours")
    assert_close(found, outputs_of(theirs, INPUTS))
    again, params, _ = pn.models.load(base, adapter=tmp_path / "ours")
    assert again.dropout == 0.1
    assert_close(quickly(again)(params, INPUTS), found)

    targets = ["q_lin", "lin2", "query"] if classes else "all-linear"
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **options)
    theirs = peft.get_peft_model(auto(head).from_pretrained(base), config)
    theirs.save_pretrained(tmp_path / "theirs")
    model, params, _ = pn.models.load(base, adapter=tmp_path / "theirs")
    assert_close(quickly(model)(params, INPUTS), outputs_of(theirs, INPUTS))


def moved(params, patterns):
    """As if the leaves under the patterns had been trained, each in its last value alone."""

    def move(path, leaf):
        leaf = np.array(leaf)
        leaf.flat[-1] += is_under(leaf_name(path), patterns)
        return leaf

    return jax.tree.map_with_path(move, params)


def tensors_in(adapter):
    stored = load_file(adapter / "adapter_model.safetensors")
    return {name.removeprefix("base_model.model.") for name in stored if ".lora_" not in name}


@slow
@pytest.mark.parametrize(
    ("kind", "head", "trained"),
    [
        ("gpt2", "ForCausalLM", ["*/bias", "tokens", "block_1"]),
        ("qwen3", "", ["norm", "*/query_norm", "tokens"]),
        ("bert", "ForMaskedLM", ["head", "tokens", "transform", "*/value/bias"]),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_peft_opens_the_weights_that_were_trained_beside_an_adapter(kind, head, trained, tmp_path):
    import peft

    tiny(kind, head, base := tmp_path / "base")
    model, params, _ = pn.models.load(base, classes=None if head else 0)
    model, params = pn.lora(model, params, "*/value", rank=2)
    params = jax.tree.map_with_path(
        lambda path, old, new: new if is_under(leaf_name(path), [*trained, "*/lora_b"]) else old,
        params,
        as_if_trained(params),
    )
    pn.models.save_adapter(tmp_path / "ours", model, params)
    theirs = peft.PeftModel.from_pretrained(auto(head).from_pretrained(base), tmp_path / "ours")
    expected = outputs_of(theirs, INPUTS)
    assert_close(quickly(model)(params, INPUTS), expected)
    model, params, _ = pn.models.load(base, adapter=tmp_path / "ours")
    assert_close(quickly(model)(params, INPUTS), expected)


@slow
@pytest.mark.parametrize(
    ("kind", "modules"),
    [("qwen3", ["lm_head"]), ("qwen2", ["lm_head", "norm"]), ("qwen2", ["embed_tokens"])],
    ids=["own head", "tied head", "tied table"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pefts_modules_to_save_come_here_and_go_back(kind, modules, tmp_path):
    import peft

    def opened():
        return auto("ForCausalLM").from_pretrained(base)

    tiny(kind, "ForCausalLM", base := tmp_path / "base", num_hidden_layers=1)
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=modules)
    theirs = peft.get_peft_model(opened(), config)
    for weights in (weights for weights in theirs.parameters() if weights.requires_grad):
        weights.data.normal_(std=0.4)
    theirs.save_pretrained(tmp_path / "theirs")
    model, params, _ = pn.models.load(base, adapter=tmp_path / "theirs")
    assert_close(quickly(model)(params, INPUTS), expected := outputs_of(theirs, INPUTS))
    pn.models.save_adapter(ours := tmp_path / "ours", model, params)
    assert_close(outputs_of(peft.PeftModel.from_pretrained(opened(), ours), INPUTS), expected)
    jax.tree.map(np.testing.assert_array_equal, pn.models.load(base, adapter=ours)[1], params)


@slow
def test_an_adapter_holds_just_the_weights_that_are_not_the_bases(tmp_path):
    built, base, adapter = pn.models.Llama(300, 8, 8, 1, 2), tmp_path / "base", tmp_path / "adapter"
    pn.models.save(base, built, params := params_for(built, MASK))
    loaded = pn.models.load(base)[0]
    for model, before, after in [(built, [], ["tokens"]), (loaded, ["tokens"], [])]:
        model, adapted = pn.lora(model, moved(params, before), "*/value")
        pn.models.save_adapter(adapter, model, adapted := moved(adapted, after))
        assert tensors_in(adapter) == {"model.embed_tokens.weight"}
        again = pn.models.load(base, adapter=adapter, dtype="float16")[1]
        np.testing.assert_array_equal(again["tokens"]["embedding"], adapted["tokens"]["embedding"])
    model, adapted = pn.lora(loaded, params, "*/value")
    pn.models.save_adapter(adapter, model, jax.tree.map(lambda a: a.astype("bfloat16"), adapted))
    assert not tensors_in(adapter)
    shutil.rmtree(base)
    pn.models.save_adapter(adapter, model, adapted)
    assert len(tensors_in(adapter)) == len(leaves_by_path(params))


@slow
def test_an_adapter_keeps_what_was_trained_after_its_base_was_overwritten(tmp_path):
    model, base, copy = pn.models.GPT2(600, 4, 2, 1, 1), tmp_path / "base", tmp_path / "copy"
    pn.models.save(base, model, params_for(model, MASK[:, :1]))
    shutil.copytree(base, copy)
    model, params = pn.lora(*pn.models.load(base)[:2], "*/value", rank=1)
    params = moved(params, ["tokens"])
    pn.models.save(base, *pn.merge_lora(model, params))
    pn.models.save_adapter(tmp_path / "adapter", model, params)
    for source in (base, copy):
        merged = pn.merge_lora(*pn.models.load(source, adapter=tmp_path / "adapter")[:2])[1]
        jax.tree.map(np.testing.assert_array_equal, merged, pn.merge_lora(model, params)[1])


@slow
def test_an_adapter_leaves_out_a_table_that_its_base_stores_as_the_head(tmp_path):
    model, file = pn.models.GPT2(600, 4, 2, 1, 1), tmp_path / "model.safetensors"
    pn.models.save(tmp_path, model, params_for(model, MASK[:, :1]))
    tensors = load_file(file)
    tensors["lm_head.weight"] = tensors.pop("transformer.wte.weight")
    save_file(tensors, file)
    model, params = pn.lora(*pn.models.load(tmp_path)[:2], "*/value", rank=1)
    pn.models.save_adapter(tmp_path / "adapter", model, params)
    assert not tensors_in(tmp_path / "adapter")


@slow
def test_an_adapters_patterns_hold_on_a_base_without_its_head(tmp_path):
    model = pn.models.GPT2(4, 4, 2, 1, 1)
    pn.models.save(tmp_path / "base", model, params := params_for(model, MASK[:, :1]))
    pn.models.save_adapter(tmp_path, *pn.lora(model, params, "*/value", rank=1))
    edit(tmp_path, "adapter_config.json", alpha_pattern={"transformer.h.0.attn.c_attn": 5})
    params = pn.models.load(tmp_path / "base", adapter=tmp_path, classes=0)[1]
    assert params["block_0"]["attention"]["value"]["lora_scale"].tolist() == [5, 1, 2]


@slow
def test_a_causal_classifier_reads_the_last_token_that_is_not_the_padding_token(tmp_path):
    theirs = tiny("qwen2", "ForSequenceClassification", tmp_path, num_hidden_layers=1)
    model, params, _ = pn.models.load(tmp_path)
    for inputs in ({"input_ids": INPUTS["input_ids"]}, INPUTS | {"attention_mask": MASK | 1}):
        assert_close(quickly(model)(params, inputs), outputs_of(theirs, inputs))


@slow
@pytest.mark.parametrize(("classes", "shape"), [(0, (3, 6, 8)), (2, (3, 2))])
def test_an_adapter_brings_its_kind_of_head_to_a_tagger(classes, shape, tmp_path):
    tagger = dataclasses.replace(TINY, per_token=True)
    pn.models.save(tmp_path / "tagger", tagger, params_for(tagger, MASK))
    params = pn.models.load(tmp_path / "tagger", classes=0)[1]
    model = dataclasses.replace(TINY, classes=classes)
    params = params_for(model, MASK) | params
    pn.models.save_adapter(tmp_path / "adapter", *pn.lora(model, params, "*/value"))
    model, params, _ = pn.models.load(tmp_path / "tagger", adapter=tmp_path / "adapter")
    assert jax.eval_shape(model, params, MASK).shape == shape


@slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_whose_head_read_a_lost_pooler_is_refused(tmp_path):
    import peft

    tiny("bert", "ForMaskedLM", tmp_path / "base")
    theirs = auto("ForSequenceClassification").from_pretrained(tmp_path / "base")
    theirs = peft.get_peft_model(theirs, peft.LoraConfig(task_type="SEQ_CLS"))
    theirs.save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"pooler\.dense\.weight that neither"):
        pn.models.load(tmp_path / "base", adapter=tmp_path / "adapter")


@slow
def test_an_adapter_of_another_base_or_kind_is_refused(tmp_path):
    def base(name, *sizes, factor=1):
        model = pn.models.Llama(23, *sizes, 2)
        params = jax.tree.map(lambda a: a * factor, params_for(model, MASK))
        pn.models.save(tmp_path / name, model, params)
        return model, params

    adapter = tmp_path / "adapter"
    pn.models.save_adapter(adapter, *pn.lora(*base("own", 8, 8, 2), "*/value"))
    for name, sizes in {"wider": (12, 8, 2), "shallower": (8, 8, 1), "tuned": (8, 8, 2)}.items():
        base(name, *sizes, factor=2)
        with pytest.raises(ValueError, match="another base"):
            pn.models.load(tmp_path / name, adapter=adapter)
    pn.models.load(tmp_path / "tuned", adapter=adapter, ignore_settings="base_model_name_or_path")
    config = json.loads((adapter / "adapter_config.json").read_text())
    for key, value in {"use_dora": True, "peft_type": "IA3", "init_lora_weights": "pissa"}.items():
        (adapter / "adapter_config.json").write_text(json.dumps(config | {key: value}))
        with pytest.raises(ValueError, match=f"does not implement {key}"):
            pn.models.load(tmp_path / "own", adapter=adapter)


def test_dropout_reaches_only_the_adapters_input_and_only_in_training():
    model, params = pn.lora(
        pn.Dense(1), {"kernel": np.ones((1, 1)), "bias": np.zeros(1)}, "*", rank=1, dropout=0.5
    )
    params |= {"lora_a": np.ones((1, 1), "f"), "lora_b": np.full((1, 1), 10, "f")}
    x = np.ones((64, 1), "f")
    dropped = quickly(lambda p: model.apply(p, {}, x, train=True, key=KEY)[0])(params)
    assert set(np.ravel(dropped)) == {1, 21}
    assert set(np.ravel(quickly(model)(params, x))) == {11}


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (np.zeros((1, 7), int), "got 7 steps, but there are only 6 positions"),
        (INPUTS | {"input_ids": MASK * 23}, "from 0 to 22, got 23"),
        (INPUTS | {"attention_mask": MASK * 2}, "attention_mask must be 1 for a token"),
        (INPUTS | {"position_ids": MASK}, "leave the others out"),
        ({"input_ids": [[1, 2], [3]]}, r"padding=True.*pn\.data\.pad"),
    ],
)
@slow
def test_bad_text_is_refused(inputs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TINY(params_for(TINY, MASK), inputs)


def test_a_text_longer_than_the_sliding_window_is_refused():
    model = pn.models.Llama(23, 8, 8, 1, 2, sliding_window=5, model_type="mistral")
    with pytest.raises(ValueError, match="sliding_window=5 is not implemented"):
        model.init(KEY, MASK)


@slow
@pytest.mark.parametrize(
    ("model", "named"),
    [
        (dataclasses.replace(TINY, model_type="distilbert", layer_norm_eps=0.1), "layer_norm_eps"),
        (pn.models.Llama(7, 4, 4, 1, 2, mlp_bias=True, model_type="qwen2"), "mlp_bias"),
        (pn.models.Llama(7, 4, 4, 1, 2, attention_bias=True, model_type="mistral"), "attention"),
    ],
)
def test_a_setting_that_the_config_cannot_hold_is_not_saved(model, named, tmp_path):
    with pytest.raises(ValueError, match=f"always has {named}"):
        pn.models.save(tmp_path, model, params_for(model, MASK))


@slow
def test_a_model_computes_in_bfloat16_and_trains_float32(tmp_path):
    pn.models.save(tmp_path, TINY, params_for(TINY, MASK))
    model, params, _ = pn.models.load(tmp_path, compute="bfloat16")
    found = quickly(model)(params, INPUTS)
    assert found.dtype == "bfloat16"
    np.testing.assert_allclose(found.astype("f"), quickly(TINY)(params, INPUTS), atol=0.05)
    optimizer = optax.adamw(1e-2, mask=pn.decay_mask)
    data, options = (INPUTS, np.arange(3)), {"params": params, "batch_size": 3, "steps": 2}
    result = pn.fit(model, pn.losses.cross_entropy, optimizer, data, **options)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(result.params)} == {"float32"}


def step_of(model, loss, **options):
    optimizer = optax.sgd(1.0)

    def step(params, batch):
        state = pn.init_train_state(model, optimizer, batch[0], seed=0, params=params)
        after, values = pn.train_step(model, loss, optimizer, state, batch, **options)
        return after.params, values

    return jax.jit(step)


@slow
@pytest.mark.parametrize("tied", [True, False])
def test_the_loss_of_2048_tokens_in_a_vocabulary_of_150000_adds_under_300_mb(tied):
    model = pn.models.Llama(150_000, 64, 64, 1, 2, tie_word_embeddings=tied)
    tokens = jax.ShapeDtypeStruct((4, 512), "int32")
    loss = pn.losses.cross_entropy if tied else pn.losses.CrossEntropy(ignore_label=-100)
    step = step_of(model, loss, metrics={"accuracy": pn.losses.accuracy})
    program = step.lower(jax.eval_shape(model.init, KEY, tokens)[0], (tokens, tokens)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 300e6  # The logits alone are 1,229 MB.


@slow
@pytest.mark.parametrize(
    "model",
    [pn.models.Llama(50_000, 4, 4, 1, 2), pn.models.Bert(50_000, 4, 1, 2, 4, classes=None)],
    ids=["llama", "bert"],
)
def test_a_loss_in_slices_has_the_value_and_gradient_of_the_whole(model):
    tokens = np.random.default_rng(0).integers(0, 50_000, (2, 173))
    batch, params = (tokens, np.where(tokens % 3, tokens[::-1], -100)), params_for(model, tokens)
    loss = pn.losses.CrossEntropy(ignore_label=-100)
    sliced, whole = (step_of(model, f) for f in (loss, lambda logits, y: loss(logits + 0, y)))
    assert "while" in sliced.lower(params, batch).as_text()
    found, expected = sliced(params, batch), whole(params, batch)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)


@slow
@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_a_qwen_keeps_its_sliding_window_or_its_lack_of_one_when_saved(kind, tmp_path):
    model = pn.models.Llama(7, 4, 4, 1, 2, head_dim=2, model_type=kind)
    params = params_for(model, MASK)
    for window in (8, None):
        pn.models.save(tmp_path, dataclasses.replace(model, sliding_window=window), params)
        model = pn.models.load(tmp_path)[0]
        assert model.sliding_window == window
