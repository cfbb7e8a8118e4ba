"""`load` and `save` on tiny models: their files and their refusals."""

import dataclasses
import errno
import functools
import json
import os
import shutil
import traceback
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import purenet as pn
from tests.layers.programs import KEY, random_params

pytestmark = pytest.mark.usefixtures("shared_traces")
VIT = pn.models.ViT(3, 4, 1, 2, 6, image_size=4, patch_size=2)
RESNET = pn.models.ResNet(3, True, (1,), (4,), cardinality=2, base_width=32)


@functools.cache
def weights_of(model):
    return random_params(jax.eval_shape(model.init, KEY, model.example))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit(folder, name="config.json", **settings):
    earlier = json.loads((folder / name).read_text()) if (folder / name).exists() else {}
    (folder / name).write_text(json.dumps(earlier | settings))


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    edit(folder, "model.safetensors.index.json", weight_map=files)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    for name, model in {"vit": VIT, "resnet": RESNET}.items():
        pn.models.save(root / name, model, *weights_of(model))
    return root


@pytest.fixture
def vit(originals, tmp_path):
    return shutil.copytree(originals / "vit", tmp_path / "vit")


@pytest.fixture
def resnet(originals, tmp_path):
    return shutil.copytree(originals / "resnet", tmp_path / "resnet")


def test_a_saved_model_loads_as_it_was_also_from_shards(vit, resnet):
    shard(vit)
    for folder, model in ((vit, VIT), (resnet, RESNET)):
        loaded, *weights = pn.models.load(folder)
        assert loaded == model
        jax.tree.map(np.testing.assert_array_equal, tuple(weights), weights_of(model))


@pytest.mark.slow
def test_a_new_head_leaves_the_rest_and_its_names_are_saved(resnet):
    model, params, state = pn.models.load(resnet, classes=["cat", "dog"], dtype="bfloat16")
    assert params["head"]["kernel"].shape == (16, 2)
    assert params["head"]["kernel"].std() > 0.1
    assert params["conv1"]["kernel"].dtype == "bfloat16"
    assert np.array_equal(params["conv1"]["kernel"], weights_of(RESNET)[0]["conv1"]["kernel"])
    pn.models.save(resnet, model, params, state)
    config = json.loads((resnet / "config.json").read_text())
    assert (config["num_classes"], config["label_names"]) == (2, ["cat", "dog"])


def test_a_model_without_a_head_asks_for_classes(vit):
    tensors = load_file(vit / "model.safetensors")
    body = {name[4:]: tensor for name, tensor in tensors.items() if name.startswith("vit.")}
    save_file(body | {"pooler.dense.bias": np.ones(4, "f")}, vit / "model.safetensors")
    edit(vit, architectures=["ViTModel"])
    with pytest.raises(ValueError, match=r"has no head.*pass classes="):
        pn.models.load(vit)
    model, params, _ = pn.models.load(vit, classes=0)
    assert jax.eval_shape(model, params, model.example).shape == (1, 4)


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("vit", {"model_type": "t5"}, "model_type='t5'"),
        ("vit", {"architectures": ["ViTForMaskedImageModeling"]}, "ViTForMaskedImageModeling"),
        ("vit", {"hidden_act": "quick_gelu"}, "hidden_act='quick_gelu'"),
        ("vit", {"auto_map": {"AutoModel": "code.Net"}, "new": 1}, "auto_map=.*, new=1"),
        ("vit", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("vit", {"num_hidden_layers": "1"}, "num_hidden_layers"),
        ("resnet", {"architecture": "seresnet50"}, "'seresnet50'"),
        ("resnet", {"architecture": "resnet50_gn"}, "'resnet50_gn'"),
        ("resnet", {"model_args": {"layers": 2}}, "layers must be a tuple"),
        ("resnet", {"global_pool": "max"}, "global_pool"),
        ("resnet", {"model_args": {"output_stride": 8}}, "output_stride=8"),
        ("resnet", {"pretrained_cfg": {"label_offset": 1}}, "label_offset=1"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(family, settings, named, request):
    edit(folder := request.getfixturevalue(family), **settings)
    with pytest.raises(ValueError, match=f"config.json of .*{named}"):
        pn.models.load(folder)


def test_a_setting_that_the_user_vouches_for_is_passed_over_and_handed_on(vit, tmp_path):
    edit(vit, trained_by="me")
    edit(vit, "preprocessor_config.json", size=4, resample=3, image_mean=[0, 0.5, 1])
    pn.models.save(tmp_path / "new", *pn.models.load(vit, ignore_settings="trained_*"))
    for name in ("config.json", "preprocessor_config.json"):
        old, new = (json.loads((folder / name).read_text()) for folder in (vit, tmp_path / "new"))
        assert old == new


@pytest.mark.slow
def test_preprocessing_is_the_publishers_or_is_refused(vit):
    with pytest.raises(ValueError, match=r"came without a preprocessor_config\.json"):
        _ = VIT.preprocessing
    edit(vit, "preprocessor_config.json", size=4, resample=3, image_mean=[0, 0.5, 1])
    options = pn.models.load(vit)[0].preprocessing
    assert (options["size"], options["interpolation"]) == ((4, 4), "bicubic")
    assert options["normalization"] == pn.data.Normalization((0, 0.5, 1), (0.5, 0.5, 0.5))
    edit(vit, "preprocessor_config.json", do_center_crop=True)
    with pytest.raises(ValueError, match="do_center_crop=True"):
        _ = pn.models.load(vit)[0].preprocessing


def test_missing_and_damaged_files_are_named(vit):
    def assert_refused(error, message):
        with pytest.raises(error, match=message):
            pn.models.load(vit)

    shard(vit)
    (vit / "part-1.safetensors").write_bytes((vit / "part-1.safetensors").read_bytes()[:-1])
    assert_refused(ValueError, r"part-1\.safetensors is not a whole safetensors file")
    (vit / "part-1.safetensors").unlink()
    assert_refused(FileNotFoundError, r"has no shard 'part-1\.safetensors'")
    edit(vit, "model.safetensors.index.json", weight_map={"a": "../vit/part-0.safetensors"})
    assert_refused(ValueError, "outside its folder")
    (vit / "model.safetensors.index.json").rename(vit / "pytorch_model.bin")
    assert_refused(FileNotFoundError, "never unpickled")
    (vit / "config.json").write_text('{"model_type": ')
    assert_refused(ValueError, r"config\.json is not whole JSON")
    (vit / "config.json").unlink()
    assert_refused(FileNotFoundError, r"has no config\.json")
    shutil.rmtree(vit)
    assert_refused(FileNotFoundError, "neither a folder nor a name")


@pytest.mark.parametrize("classes", [-1, 10**9, 2.0, True, "cats", [], ["a", "a"]])
def test_classes_are_a_count_or_different_names(classes, vit):
    with pytest.raises(ValueError, match="classes must be"):
        pn.models.load(vit, classes=classes)


def test_a_save_replaces_the_earlier_model_and_no_other_file(vit, tmp_path):
    shard(vit)
    own = {"tokenizer.json": b"{}", "mine.safetensors": b"mine"}
    for name, content in own.items():
        (vit / name).write_bytes(content)
    blob = (vit / "config.json").rename(tmp_path / "blob")  # As in the hub's cache.
    (vit / "config.json").symlink_to(blob)
    pn.models.save(vit, RESNET, *weights_of(RESNET))
    assert contents(vit).keys() == {*own, "config.json", "model.safetensors"}
    assert own.items() < contents(vit).items()
    assert json.loads(blob.read_text())["model_type"] == "vit"
    assert pn.models.load(vit)[0] == RESNET


def with_settings(folder, settings):
    """The model of a folder, with these as its preprocessor's."""
    edit(folder, "preprocessor_config.json", **settings)
    return pn.models.load(folder)


def test_a_model_brings_its_own_settings_to_the_folder_of_another(vit, tmp_path):
    folder = tmp_path / "shared"
    for mean in (0.25, 0.75):
        pn.models.save(folder, *with_settings(vit, {"image_mean": mean}))
        assert json.loads((folder / "preprocessor_config.json").read_text()) == {"image_mean": mean}
    pn.models.save(folder, VIT, *weights_of(VIT))
    assert contents(folder).keys() == {"config.json", "model.safetensors"}


@pytest.mark.slow
def test_a_language_model_brings_its_own_end_token(tmp_path):
    model = pn.models.GPT2(4, 4, 2, 1, 1)
    pn.models.save(source := tmp_path / "source", model, *weights_of(model))
    for token in (1, 2):
        edit(source, "generation_config.json", eos_token_id=token)
        pn.models.save(tmp_path, *pn.models.load(source))
        assert (
            json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"] == token
        )


def test_settings_that_the_user_put_beside_a_model_stay_as_it_is_saved_again(vit, tmp_path):
    loaded = with_settings(vit, {"image_mean": 0.25})
    (folder := tmp_path / "own").mkdir()
    edit(folder, "preprocessor_config.json", image_mean=0.5)
    for _ in range(2):
        pn.models.save(folder, *loaded)
        assert json.loads((folder / "preprocessor_config.json").read_text()) == {"image_mean": 0.5}


def test_a_save_that_is_killed_leaves_one_whole_model_or_a_refusal(vit, tmp_path, monkeypatch):
    """The folder is copied before each rename, as a kill there would leave it."""
    edit(vit, "preprocessor_config.json", image_mean=0.25)
    other = dataclasses.replace(VIT, hidden_act="relu")  # Its weights have the same shapes.
    weights, copies = jax.tree.map(np.negative, weights_of(VIT)), []

    def rename(path, target, replace=Path.replace):
        copies.append(shutil.copytree(vit, tmp_path / str(len(copies))))
        return replace(path, target)

    earlier = contents(vit)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", rename)
        pn.models.save(vit, other, *weights)
    assert earlier.items() < contents(copies[0]).items()
    assert len(copies) > 2
    for folder in copies[1:]:
        with pytest.raises(FileNotFoundError, match="a save to this folder was cut off"):
            pn.models.load(folder)
    for folder in (copies[1], copies[-1]):
        pn.models.save(folder, other, *weights)
        assert contents(folder) == contents(vit)


@pytest.mark.parametrize("failing", ["writing", "model.safetensors", "config.json"])
def test_a_save_that_fails_leaves_the_folder_as_it_was(failing, vit, monkeypatch):
    failures = [OSError(errno.ENOSPC, "No space left on device")]

    def flush(descriptor):
        if failing == "writing":
            raise failures.pop()

    def rename(path, target, replace=Path.replace):
        if target.name == failing and failures:
            raise failures.pop()
        return replace(path, target)

    monkeypatch.setattr(os, "fsync", flush)
    monkeypatch.setattr(Path, "replace", rename)
    earlier = contents(vit)
    with pytest.raises(OSError, match=r"was not saved, and an earlier model is whole: .*No space"):
        pn.models.save(vit, dataclasses.replace(VIT, hidden_act="relu"), *weights_of(VIT))
    assert contents(vit) == earlier


def test_an_adapter_of_pefts_in_the_folder_is_refused(vit):
    edit(vit, "adapter_config.json", peft_type="LORA")
    save_file({"lora_A.weight": np.ones(1, "f")}, vit / "adapter_model.safetensors")
    with pytest.raises(FileExistsError, match=r"adapter of peft's.*save to another folder"):
        pn.models.save(vit, VIT, *weights_of(VIT))
    with pytest.raises(ValueError, match=r"adapter of peft's.*merge_and_unload"):
        pn.load_torch(vit, VIT, VIT.example, VIT.names, ignore="lora_A")
    for _ in ("beside a model", "alone"):
        with pytest.raises(ValueError, match=r"adapter of peft's.*merge_and_unload"):
            pn.models.load(vit)
        (vit / "config.json").unlink(missing_ok=True)


def test_a_loaded_model_is_not_fitted_from_random_weights(vit):
    model = dataclasses.replace(pn.models.load(vit)[0], hidden_dropout_prob=0.1)
    data = np.zeros((2, 4, 4, 3), "f"), np.arange(2)
    with pytest.raises(ValueError, match="from random weights; pass the params"):
        pn.fit(model, pn.losses.cross_entropy, optax.sgd(0.1), data, batch_size=2, steps=1)
    assert not VIT.needs_params


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "gpt2", "n_layer": 10**9}, "n_layer"),
        ({"model_type": "gpt2", "n_inner": 10**30}, "n_inner"),
        ({"model_type": "llama", "head_dim": 10**9}, "head_dim"),
        ({"model_type": "llama", "hidden_size": 2**24}, "hidden_size // num_attention_heads"),
        ({"model_type": "llama", "num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"model_type": "llama", "rope_theta": float("inf")}, "rope_theta"),
        ({"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 1e300}}, "factor"),
        ({"model_type": "vit", "num_labels": 10**9}, "classes"),
        ({"model_type": "vit", "image_size": [4, 10**9]}, "image_size"),
        ({"model_type": "vit", "patch_size": 0}, "patch_size"),
        ({"architecture": "resnet18", "model_args": {"layers": [1, 1, 1, 10**9]}}, "layers"),
        ({"architecture": "resnet18", "model_args": {"layers": [9000] * 4}}, "number of blocks"),
        ({"architecture": "resnext50_1000000000x4d"}, "cardinality"),
    ],
)
def test_an_absurd_size_is_refused_before_the_weights_are_read(config, named, tmp_path):
    edit(tmp_path, **config)
    with pytest.raises(ValueError, match=f"{named} must be"):
        pn.models.load(tmp_path)


def test_more_blocks_than_tensors_are_refused_without_a_trace(vit):
    edit(vit, num_hidden_layers=9000)
    with pytest.raises(ValueError, match="describes 9000 blocks, but the weights have only 24"):
        pn.models.load(vit)


def test_control_characters_in_errors_are_spelled_out(vit, tmp_path):
    def assert_spelled_out(call, *arguments):
        with pytest.raises((OSError, ValueError)) as raised:
            call(*arguments)
        assert r"a\x1b[2J\nb" in str(raised.value)
        assert "\x1b" not in "".join(traceback.format_exception(raised.value))

    (folder := tmp_path / "a\x1b[2J\nb").mkdir()
    assert_spelled_out(pn.models.load, folder)
    assert_spelled_out(pn.load_torch, folder, VIT, VIT.example)
    save_file({"a": np.ones(1, "f")}, folder / "model.safetensors")
    assert_spelled_out(pn.load_torch, folder, pn.Dense(1), VIT.example)
    edit(folder, rate=0.1)
    assert_spelled_out(pn.models.save, folder, VIT, *weights_of(VIT))
    edit(vit, **{folder.name: 1})
    assert_spelled_out(pn.models.load, vit)


@pytest.mark.parametrize("channels", [1, 2])
def test_a_resnet_with_other_channels_gets_the_mean_of_timms_means(channels):
    normalization = pn.models.ResNet(in_chans=channels).preprocessing["normalization"]
    np.testing.assert_allclose(normalization.mean, np.full(channels, 0.449), strict=True)
    np.testing.assert_allclose(normalization.deviation, np.full(channels, 0.226), strict=True)


def test_what_would_not_open_or_would_be_lost_is_not_saved(tmp_path):
    params, state = weights_of(RESNET)
    adapted = params | {"head": params["head"] | {"lora_a": np.ones((16, 1))}}
    with pytest.raises(ValueError, match="merge_lora"):
        pn.models.save(tmp_path, RESNET, adapted, state)
    with pytest.raises(ValueError, match="state has no 'bn1/mean'"):
        pn.models.save(tmp_path, RESNET, params)
    with pytest.raises(TypeError, match=r"use pn\.save_torch"):
        pn.models.save(tmp_path, pn.Sequential([RESNET]), params, state)
    edit(tmp_path, learning_rate=0.1)
    with pytest.raises(FileExistsError, match="describes no model"):
        pn.models.save(tmp_path, RESNET, params, state)
    assert contents(tmp_path) == {"config.json": b'{"learning_rate": 0.1}'}


@pytest.mark.parametrize("model", [VIT, RESNET], ids=["vit", "resnet"])
def test_an_image_model_with_classes_none_has_no_head(model):
    assert dataclasses.replace(model, classes=None) == dataclasses.replace(model, classes=0)


def test_a_model_in_the_place_of_the_folder_is_answered_with_the_order():
    for save in (pn.models.save, pn.models.save_adapter):
        with pytest.raises(TypeError, match=rf"folder comes first, as in {save.__name__}\(folder"):
            save(VIT, {}, "folder")
    with pytest.raises(TypeError, match="a model's name or folder, got ViT"):
        pn.models.load(VIT)


def test_weights_that_the_config_does_not_describe_are_answered_with_a_way_on(vit):
    save_file(load_file(vit / "model.safetensors") | {"a": np.ones(1)}, vit / "model.safetensors")
    with pytest.raises(ValueError, match=r"'a' is unused.*\n.*config\.json.*use pn\.load_torch"):
        pn.models.load(vit)
