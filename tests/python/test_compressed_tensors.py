"""Quantized folders, with transformers and compressed-tensors as the judges."""

import json
import re

import pytest
import tb_prune
import torch
from conftest import BUILT_IN, FOLDERS, STORIES, TOKENIZER, assert_greedy, each_family, load
from safetensors.torch import load_file

IDS = torch.tensor(TOKENIZER.encode(STORIES).ids[: 24 * 48]).view(24, 48)


def assert_judged_alike(folder, tmp_path, device="cpu"):
    """transformers finds our perplexity, and unless it quantizes activations too, the logits of our expanded copy."""
    (tmp_path / "text.txt").write_text(STORIES)
    config, ids = (folder / "config.json").read_text(), IDS.clone()
    if "gemma" in config:
        ids[:, 0] = 0  # Its windows open with the start token.
    logits = load(folder)(ids).logits.float()
    theirs = torch.nn.functional.cross_entropy(logits[:, :-1].mT, ids[:, 1:]).exp().item()
    ours = tb_prune.evaluate(folder, tmp_path / "text.txt", seq_len=48, windows=24, device=device)
    assert ours["perplexity"] == pytest.approx(theirs, rel=0.01)
    if "float-quantized" not in config:
        own_type = "bf16" if "bfloat16" in config else "f32"
        tb_prune.convert(folder, tmp_path / "plain", format="hf", dtype=own_type, force=True)
        torch.testing.assert_close(logits, load(tmp_path / "plain")(ids).logits.float())


@each_family
def test_every_family_is_quantized_at_every_effort(folder, device, quick, tmp_path):
    settings = quick | {"device": device, "samples": 32, "effort": "max", "epochs": 2, "distill_tokens": 2048}
    nearest = tb_prune.quantize(folder, method="rtn", format="packed", **quick | {"device": device, "samples": 32})
    report = tb_prune.quantize(folder, format="packed", force=True, **settings)
    assert [stage["name"] for stage in report["stages"]] == ["quantize", "tune-quantized", "distil"]
    assert report["kl"] <= report["stages"][0]["kl_divergence"] < nearest["kl"]
    assert tb_prune.verify(quick["output"])["ok"]
    assert bool(report["layers_left_dense"]) == (folder.name == "mixtral-narrow")

    if folder.name in ("gpt2", "granitemoe", "mixtral-narrow") or "stacked" in folder.name:
        why = "random weights" if folder.name == "mixtral-narrow" else "only linear layers"
        with pytest.raises(tb_prune.UsageError, match=why):
            tb_prune.convert(quick["output"], tmp_path / "hf", format="hf")
        tb_prune.convert(quick["output"], tmp_path / "hf", format="hf", dtype="f32")
        assert_judged_alike(tmp_path / "hf", tmp_path, device)
        return
    tb_prune.quantize(folder, **quick | {"device": device, "output": tmp_path / "hf", "effort": "fast"})
    assert_judged_alike(tmp_path / "hf", tmp_path, device)


@pytest.mark.parametrize("weights", ["int3", "int4", "int8", "fp8"])
@pytest.mark.parametrize("sparsity", ["none", "2:4"])
def test_every_type_loads_with_and_without_a_mask(weights, sparsity, quick, tmp_path):
    tb_prune.prune(weights=weights, sparsity=sparsity, **quick)
    assert_judged_alike(quick["output"], tmp_path)


@pytest.mark.parametrize("weights", ["int3", "int4", "iq4", "int8", "fp8"])
def test_greedy_decoding_of_every_type_gives_the_tokens_of_transformers(weights, device, quick, tmp_path):
    tb_prune.quantize(weights=weights, method="rtn", format="packed", **quick)
    tb_prune.convert(quick["output"], tmp_path / "plain", format="hf", dtype="f32")
    written = tb_prune.generate(quick["output"], "It was", max_tokens=50, device=device)
    assert written["quantized_layers"] > 0 and len(written["token_ids"]) > 20
    assert_greedy(load(tmp_path / "plain"), written, "It was")


def test_the_scheme_is_one_that_compressed_tensors_writes_itself(quick, tmp_path):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    tb_prune.quantize(**quick)
    scheme = json.loads((quick["output"] / "config.json").read_text())["quantization_config"]
    model = load(BUILT_IN)
    apply_quantization_config(model, QuantizationConfig(**scheme | {"quantization_status": "frozen"}))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.data = module.weight.unflatten(1, (-1, 32)).abs().amax(2) / 7
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(theirs := tmp_path / "theirs")
    compressor.update_config(theirs)
    (theirs / "tokenizer.json").write_bytes((BUILT_IN / "tokenizer.json").read_bytes())
    layout = [
        {name: (tensor.dtype, tensor.shape) for name, tensor in load_file(folder / "model.safetensors").items()}
        for folder in (theirs, quick["output"])
    ]
    assert layout[0] == layout[1]
    assert_judged_alike(theirs, tmp_path)


@pytest.mark.parametrize("folder", [own for own in FOLDERS if own.name in ("mixtral", "qwen3_moe")], ids=str)
def test_every_matrix_that_stays_a_float_is_ignored(folder, quick):
    tb_prune.quantize(folder, method="rtn", exclude="*.1.self_attn.o_proj", **quick)
    ignored = json.loads((quick["output"] / "config.json").read_text())["quantization_config"]["ignore"]
    floats = [name for name, own in load_file(quick["output"] / "model.safetensors").items() if own.ndim == 2]
    floats = [name.removesuffix(".weight") for name in floats if name.endswith(".weight")]
    assert sum(bool(re.search(r"\.gate$", name)) for name in floats) == 2
    assert set(floats) <= set(ignored)


def test_an_f16_model_keeps_its_type_and_loses_no_scale(quick, tmp_path):
    source = tmp_path / "source"
    load(BUILT_IN).half().save_pretrained(source)
    (source / "tokenizer.json").write_bytes((BUILT_IN / "tokenizer.json").read_bytes())
    tb_prune.quantize(source, **quick)
    stored = load_file(quick["output"] / "model.safetensors")
    scales = torch.cat([own.flatten() for name, own in stored.items() if name.endswith("weight_scale")])
    assert scales.dtype == torch.float16 and torch.equal(scales.bfloat16().half(), scales) and (scales < 0).any()


@pytest.mark.parametrize("name", ["out", "out.gguf"])
def test_from_pretrained_loads_a_result_that_transformers_cannot(name, quick, tmp_path):
    storage = {"output": tmp_path / name, "format": "packed" if name == "out" else None}
    tb_prune.quantize(weights="iq4", **quick | storage)
    logits, wanted = tb_prune.from_pretrained(tmp_path / name)(IDS).logits.float(), load(BUILT_IN)(IDS).logits.float()
    assert 0 < (logits - wanted).norm() < 0.1 * wanted.norm()
