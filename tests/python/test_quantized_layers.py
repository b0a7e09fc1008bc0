"""Quantized layers on our kernels, inside transformers."""

import copy

import pytest
import tb_prune
import torch
from conftest import BUILT_IN, STORIES, TOKENIZER
from transformers import AutoModelForCausalLM

IDS = torch.tensor(TOKENIZER.encode(STORIES).ids[:320]).view(5, 64)


def quantized_layers(model):
    return [module for module in model.modules() if isinstance(module, tb_prune.QuantizedLinear)]


@pytest.mark.parametrize(
    "weights, sparsity, format",
    [
        ("int4", None, "hf"),
        ("int3", None, "packed"),
        ("iq4", None, "gguf"),
        ("int8", None, "hf"),
        ("fp8", None, "hf"),
        ("int4", "2:4", "packed"),
        ("fp8", "2:4", "packed"),
    ],
)
def test_a_result_runs_from_its_codes_and_saves_the_same_weights(weights, sparsity, format, device, quick, tmp_path):
    job = quick | {"weights": weights, "format": format, "effort": "fast", "device": device}
    job["output"] = tmp_path / ("out.gguf" if format == "gguf" else "out")
    tb_prune.prune(sparsity=sparsity, **job) if sparsity else tb_prune.quantize(**job)
    tb_prune.convert(job["output"], tmp_path / "plain", format="hf", dtype="bf16")
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", dtype=torch.float32).to(device)
    model = copy.deepcopy(plain)
    # 64 does not divide the inputs of down_proj.
    assert len(tb_prune.sparsify(model, quantized=job["output"])) == len(quantized_layers(model)) == 24
    assert all(("2:4" in repr(layer)) == (bool(sparsity) and device == "cuda") for layer in quantized_layers(model))
    assert len(quantized_layers(tb_prune.from_pretrained(job["output"]))) == 24
    for ids in (IDS[:1, :1], IDS[:1, :20], IDS):
        wanted, found = (own(ids.to(device)).logits for own in (plain, copy.deepcopy(model)))
        # Hopper rounds so many tokens to fp8 too.
        assert (found - wanted).norm() < (0.06 if weights == "fp8" and ids is IDS else 0.02) * wanted.norm()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0, check_device=False)
    model.load_state_dict(plain.state_dict())


def test_other_weights_are_refused(quick):
    tb_prune.quantize(effort="fast", **quick)
    dense = AutoModelForCausalLM.from_pretrained(BUILT_IN)
    with pytest.raises(tb_prune.UsageError, match="other weights"):
        tb_prune.sparsify(dense, quantized=quick["output"])
    with pytest.raises(RuntimeError, match="before sparsify"):
        tb_prune.from_pretrained(quick["output"]).load_state_dict(dense.state_dict())
