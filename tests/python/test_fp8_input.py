"""Checkpoints that were published in fp8, with PyTorch's own arithmetic as the judge."""

import json
import shutil

import pytest
import tb_prune
import torch
from conftest import BUILT_IN, FAMILIES, load
from safetensors.torch import load_file, save_file


def scheme(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "symmetric": True} | weights}
    group["input_activations"] = {
        "num_bits": 8,
        "type": "float",
        "symmetric": True,
        "strategy": "token",
        "dynamic": True,
    }
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


WHOLE = 1 << 20
# A config, the rows and columns that share a scale, and the ending of the scales' names. 48 divides no layer.
WAYS = {
    "blocks": ({"quant_method": "fp8", "weight_block_size": [48, 24]}, (48, 24), "_scale_inv"),
    "tensors": ({"quant_method": "fp8", "activation_scheme": "static"}, (WHOLE, WHOLE), "_scale_inv"),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, (1, WHOLE), "_scale"),
    "compressed-rows": (scheme(strategy="channel"), (1, WHOLE), "_scale"),
    "compressed-blocks": (scheme(strategy="block", block_structure=[16, 32]), (16, 32), "_scale"),
}


def publish(source, folder, way):
    """Writes a model in fp8, with its scales in a shard of their own, and gives the weights that this stands for."""
    config, (height, width), ending = WAYS[way]
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model.safetensors", "expected"))
    weights = {name: own.bfloat16() for name, own in load_file(source / "model.safetensors").items()}
    codes, scales, random = dict(weights), {}, torch.Generator().manual_seed(0)
    for name in [name for name in weights if "_proj" in name and weights[name].ndim > 1]:
        *stack, rows, cols = weights[name].shape
        own = (1 + torch.rand(*stack, -(-rows // height), -(-cols // width), generator=random)) / 256
        spread = own[..., torch.arange(rows) // height, :][..., torch.arange(cols) // width]
        codes[name] = (weights[name] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        weights[name] = (codes[name].float() * spread).bfloat16()
        scales[name + ending] = own.squeeze() if way == "tensors" else own
        if way == "tensors":
            scales[name.removesuffix("weight") + "activation_scale"] = torch.tensor(0.1)
    shards = {"a.safetensors": codes, "b.safetensors": scales}
    for file, tensors in shards.items():
        save_file(tensors, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: file for file, tensors in shards.items() for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    settings = json.loads((source / "config.json").read_text()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(settings))
    return weights


@pytest.mark.parametrize("way", WAYS)
def test_a_job_gives_what_it_gives_for_the_expanded_model(way, quick, tmp_path):
    weights = publish(BUILT_IN, tmp_path / "fp8", way)
    save_file(weights, shutil.copytree(BUILT_IN, tmp_path / "plain") / "model.safetensors", {"format": "pt"})
    reports = [
        tb_prune.quantize(tmp_path / own, **quick | {"output": tmp_path / f"{own}-out"}) for own in ("fp8", "plain")
    ]
    assert reports[0]["kl"] == reports[1]["kl"] > 0
    assert any("fp8" in own["message"] for own in reports[0]["fallbacks"])
    found, wanted = (load(tmp_path / f"{own}-out").state_dict() for own in ("fp8", "plain"))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("way", ["blocks", "tensors"])
def test_stacked_experts_are_expanded_exactly(way, tmp_path):
    FAMILIES.write(tmp_path / "stacked", *FAMILIES.CONFIGS["qwen3_moe-stacked"])
    weights = publish(tmp_path / "stacked", tmp_path / "fp8", way)
    tb_prune.convert(tmp_path / "fp8", tmp_path / "out")
    torch.testing.assert_close(load_file(tmp_path / "out/a.safetensors"), weights, rtol=0, atol=0)
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()


def test_scales_that_the_config_does_not_explain_are_refused(quick, tmp_path):
    publish(BUILT_IN, tmp_path / "fp8", "blocks")
    config = tmp_path / "fp8/config.json"
    config.write_text(config.read_text().replace("[48, 24]", "[128, 128]"))
    with pytest.raises(tb_prune.ModelError, match="does not read"):
        tb_prune.prune(tmp_path / "fp8", **quick)


def test_our_own_fp8_result_is_not_rounded_again(quick, tmp_path):
    tb_prune.quantize(weights="fp8", **quick)
    with pytest.raises(tb_prune.ModelError, match="rounded twice"):
        tb_prune.quantize(quick["output"], **quick | {"output": tmp_path / "again"})
