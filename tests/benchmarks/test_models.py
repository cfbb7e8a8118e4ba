import jax
import numpy as np
import pytest

import purenet as pn
from tests.layers.programs import params_for


@pytest.mark.slow
def test_purenet_and_transformers_train_as_many_weights_and_give_the_same_tokens(cheaply, tmp_path):
    model = pn.models.GPT2(vocab_size=50, n_positions=48, n_embd=8, n_layer=1, n_head=2)
    folder = tmp_path / "tiny"
    pn.models.save(folder, model, *model.init(jax.random.key(0), np.zeros((1, 2), int)))
    encoder = pn.models.Bert(50, 8, 1, 2, 8, model_type="distilbert")
    pn.models.save(tmp_path / "bert", encoder, params_for(encoder, encoder.example))
    models = f"--lora-model {folder} --generation-models {folder} --encoder {tmp_path / 'bert'}"
    tables = cheaply(f"--sections models {models} --batch-sizes 1")
    assert [row["measures"]["trained"] for row in tables["tiny, LoRA"].values()] == [[128]] * 3
    ours, theirs = (row["measures"]["checksum"] for row in tables["tiny, batch 1"].values())
    assert ours == theirs
    ours, theirs = (row["measures"]["trained"] for row in tables["bert, fine-tuning"].values())
    assert ours == theirs
    assert [row["status"] for row in tables["bert, inference"].values()] == ["ok", "ok"]
