"""transformers: its classifier, its model with adapters written by hand, and its `generate`."""

from typing import Any

import torch
import transformers
from torch.utils._pytree import tree_map

from benchmarks import _torch_device
from benchmarks._machine import version_facts
from benchmarks._worker import Turns
from benchmarks.models._job import LEARNING_RATE, RANK, Job, check_loss, checksum


def add_adapters(model: Any) -> list[Any]:
    """Freezes the model, and returns new weights that adapt its values. GPT-2 has them last."""
    weights, width = [], model.config.hidden_size
    model.requires_grad_(False)
    for name, module in model.named_modules():
        if name.endswith((".c_attn", ".v_proj")):
            outputs = width if name.endswith(".c_attn") else module.out_features
            first = torch.randn(width, RANK, device=model.device) / width**0.5
            second = torch.zeros(RANK, outputs, device=model.device)
            weights += [first.requires_grad_(), second.requires_grad_()]

            def adapt(_: Any, inputs: Any, y: Any, first: Any = first, second: Any = second) -> Any:
                y[..., -second.shape[1] :] += inputs[0] @ first @ second
                return y

            module.register_forward_hook(adapt)
    return weights


def run(turns: Turns, **settings: Any) -> None:
    job = Job(**settings)
    device = _torch_device.prepare(turns, on_gpu=job.on_gpu)
    head = "SequenceClassification" if job.classifies else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(job.model, dtype="float32")
    tokens = job.tokens(model.to(device).config.vocab_size)
    inputs, targets = tree_map(lambda a: torch.tensor(a, device=device), job.examples(tokens))

    def report(**measures: float) -> None:
        _torch_device.wait(device)
        seconds, versions = turns.stop(), version_facts("torch", "transformers")
        turns.report(seconds, _torch_device.facts(device) | versions, **measures)

    turns.start()
    while job.work == "inference":
        with torch.inference_mode():
            model(**inputs)
        report()
    while not job.trains:
        found = model.generate(
            **inputs,
            attention_mask=torch.ones_like(inputs["input_ids"]),
            max_new_tokens=job.steps,
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
        )
        report(checksum=checksum(found.cpu().numpy()))

    weights = list(model.train().parameters()) if job.classifies else add_adapters(model.train())
    optimizer = torch.optim.Adam(weights, LEARNING_RATE, fused=True)
    model.config.use_cache = False
    while True:
        for rows in torch.arange(len(targets)).split(job.batch_size):
            logits = model(**{key: array[rows] for key, array in inputs.items()}).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, -2), targets[rows].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        check_loss(loss.item())
        report(trained=sum(weight.numel() for weight in weights), bytes=0)
