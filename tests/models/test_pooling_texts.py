"""Layers behind a text model, with a tokenizer's dict."""

import jax
import numpy as np

import purenet as pn
from tests.layers.programs import params_for


def test_a_pool_behind_an_encoder_leaves_the_padding_out_or_gives_no_number():
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    encoder = pn.models.Bert(vocab_size=9, num_hidden_layers=1, **sizes)
    model = pn.Sequential([encoder, pn.GlobalAvgPool()])
    tokens, mask = np.int32([[3, 4, 5, 6], [6, 3, 4, 5]]), np.int32([[1, 1, 1, 0], [0, 1, 1, 1]])
    params = params_for(model, tokens)
    inputs, forward = {"input_ids": tokens, "attention_mask": mask}, jax.jit(model)
    found = forward(params, inputs)
    np.testing.assert_allclose(found[:1], forward(params, tokens[:1, :3]), atol=1e-5)
    assert np.isnan(found[1]).all()
