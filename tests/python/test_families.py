"""Every family through every method and format, with transformers as the judge of what comes out."""

import json
import re

import pytest
import tb_prune
import torch
from conftest import BUILT_IN, FOLDERS, STORIES, TOKENIZER, assert_greedy, each_family, load
from safetensors.torch import load_file

TEXT = json.loads((BUILT_IN / "stories.jsonl").read_text().splitlines()[0])["text"]


@each_family
def test_every_method_and_effort_gives_a_model_that_transformers_runs_alike(folder, device, quick, tmp_path):
    settings, divergences = quick | {"device": device, "force": True, "samples": 32}, {}
    # Where a norm takes each sum, the first steps of tuning do harm.
    epochs = 6 if folder.name == "opt-350m" else 2
    for way in ("magnitude", "ehap", "wanda", "sparsegpt", "admm", "max"):
        more = {"effort": way, "epochs": epochs, "distill_tokens": 2048} if way == "max" else {"method": way}
        report = tb_prune.prune(folder, **settings | more)
        assert tb_prune.verify(quick["output"])["ok"] and not report["layers_left_dense"]
        divergences[way] = [stage["kl_divergence"] for stage in report["stages"] if stage["kept"]][-1]
    assert divergences["max"] < divergences["admm"] < divergences["magnitude"], divergences

    dense, pruned = load(folder), load(quick["output"])
    assert load_file(folder / "model.safetensors").keys() == load_file(quick["output"] / "model.safetensors").keys()
    for (name, weight), original in zip(pruned.named_parameters(), dense.parameters(), strict=True):
        is_in_block = (".layers." in name or ".h." in name) and not re.search("vision|audio", name)
        stays = name.endswith(("gate.weight", "router.weight")) or re.search(
            r"conv1d|in_proj_(a|b|ba)\.|router|per_layer", name
        )
        if weight.ndim > 1 and is_in_block and not stays:
            assert ((weight.mT if ".c_" in name else weight).reshape(-1, 4) != 0).sum(1).max() == 2, name
        elif weight.ndim > 1:
            assert torch.equal(weight, original), name

    # Many windows, so that one token with a router's near-tie does not decide the mean.
    (tmp_path / "text.txt").write_text(STORIES)
    ids = torch.tensor(TOKENIZER.encode(STORIES).ids[: 24 * 48]).view(24, 48)
    if "gemma" in folder.name:
        ids[:, 0] = 0  # Its windows open with the start token.
    theirs = torch.nn.functional.cross_entropy(pruned(ids).logits[:, :-1].mT, ids[:, 1:]).exp().item()
    ours = tb_prune.evaluate(quick["output"], tmp_path / "text.txt", seq_len=48, windows=24, device=device)
    assert ours["perplexity"] == pytest.approx(theirs, rel=0.01)

    for format in ("packed", "tb"):
        tb_prune.convert(quick["output"], tmp_path / format, format=format)
        assert tb_prune.verify(tmp_path / format)["ok"]
        written = tb_prune.generate(tmp_path / format, "Once upon", max_tokens=50, device=device)
        assert written["sparse_layers"] > 0
        assert_greedy(pruned, written, "Once upon")
        tb_prune.convert(tmp_path / format, tmp_path / "back", force=True)
        torch.testing.assert_close(load(tmp_path / "back").state_dict(), pruned.state_dict(), rtol=0, atol=0)


@each_family
def test_own_text_needs_no_file_and_repeats(folder, device, tmp_path):
    settings = {"samples": 4, "seq_len": 48, "effort": "balanced", "epochs": 1, "device": device}
    assert all(tb_prune.prune(folder, output=tmp_path / name, **settings)["own_text"] for name in "ab")
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()


@pytest.mark.parametrize("folder", [own for own in FOLDERS if "mixtral" in own.name], ids=lambda own: own.name)
def test_an_expert_without_tokens_is_pruned_and_reported(folder, quick):
    report = tb_prune.prune(folder, effort="fast", **quick | {"samples": 1, "seq_len": 2})
    said = [own["message"] for own in report["fallbacks"] if "experts" in own["subject"]]
    assert any("saw no token" in line for line in said) and any("saw only" in line for line in said)
    assert tb_prune.verify(quick["output"])["ok"]


def test_sparsify_swaps_a_transformers_models_layers(device, quick):
    tb_prune.prune(**quick)
    model, ids = load(quick["output"]).to(device), torch.tensor([TOKENIZER.encode(TEXT).ids], device=device)
    wanted = model(ids).logits
    # 64 does not divide the inputs of down_proj.
    assert len(tb_prune.sparsify(model)) == 24 and type(model.lm_head) is torch.nn.Linear
    assert (model(ids).logits - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize("format", ["hf", "packed", "tb"])
def test_any_result_loads_and_is_saved_with_all_its_layers(format, quick, tmp_path):
    tb_prune.prune(**quick)
    tb_prune.convert(quick["output"], tmp_path / "stored", format=format)
    model = tb_prune.from_pretrained(tmp_path / "stored")
    assert sum(isinstance(module, tb_prune.SparseLinear) for module in model.modules()) == 24
    model.save_pretrained(tmp_path / "saved")
    wanted = load(quick["output"]).state_dict()
    torch.testing.assert_close(load(tmp_path / "saved").state_dict(), wanted, rtol=0, atol=0, check_dtype=False)


def test_a_sparse_layer_loads_dense_state_and_that_of_version_0_3():
    def layer(seed):
        linear = torch.nn.Linear(192, 5).bfloat16()
        scores = torch.rand(5, 192, generator=torch.Generator().manual_seed(seed))
        linear.weight.data *= tb_prune.nm_mask(scores)
        return linear, tb_prune.SparseLinear(linear)

    linear, source = layer(0)
    for state in (linear.state_dict(), {"values": source.values, "indices": source.indices, "bias": linear.bias}):
        target = layer(1)[1]
        target.load_state_dict(state)
        torch.testing.assert_close(target.state_dict(), linear.state_dict(), rtol=0, atol=0)
    for state in (torch.nn.Linear(192, 5).state_dict(), {"bias": linear.bias}):
        with pytest.raises(RuntimeError, match="weight"):
            source.load_state_dict(state)
