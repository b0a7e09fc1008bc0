import copy

import pytest
import tb_prune
import torch
from tb_prune._convolution import as_rows, convolve
from torch import nn

CONVOLUTIONS = [
    {"kernel_size": 3, "padding": 1},
    {"kernel_size": (2, 3), "stride": (2, 1), "padding": (0, 2), "dilation": (1, 2)},
    {"kernel_size": 3, "groups": 2, "stride": 2, "bias": False},
    {"kernel_size": 4, "padding": "same", "padding_mode": "reflect"},
]


def smooth(device, *shape):
    """Neighbouring channels are alike, as a trained network's are."""
    return torch.randn(*shape, device=device).cumsum(1) / shape[1] ** 0.5


def error_of(pruned, dense, inputs):
    with torch.no_grad():
        return ((pruned(inputs) - dense(inputs)).norm() / dense(inputs).norm()).item() ** 2


@pytest.mark.parametrize("settings", CONVOLUTIONS)
def test_im2col_and_its_adjoint_match_pytorch(device, settings):
    layer, images = nn.Conv2d(8, 6, **settings), torch.randn(2, 8, 9, 7, requires_grad=True)
    theirs = layer(images)
    wanted = theirs, *torch.autograd.grad(theirs.square().sum(), images)
    ours = convolve(layer.to(device), as_rows(layer.weight), images.to(device)).cpu()
    torch.testing.assert_close((ours, *torch.autograd.grad(ours.square().sum(), images)), wanted)


@pytest.mark.parametrize("settings", CONVOLUTIONS)
def test_a_convolution_is_pruned_along_its_channels_with_the_reported_error(device, settings):
    dense, images = nn.Conv2d(8, 6, **settings | {"bias": False}, device=device), smooth(device, 16, 8, 9, 7)
    pruned = copy.deepcopy(dense)
    report = tb_prune.prune_module(pruned, images.split(5))
    assert ((pruned.weight.movedim(1, -1).reshape(-1, 4) != 0).sum(1) == 2).all()
    assert report.pruned[""] == pytest.approx(error_of(pruned, dense, images), rel=0.15)


def test_calibration_halves_the_error_of_magnitude_and_tuning_lowers_it_further(device):
    def block():
        return nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1))

    dense = nn.Sequential(block(), block(), nn.Flatten(), nn.Linear(8 * 36, 10, bias=False)).to(device).eval()
    batches, held_out, errors = [smooth(device, 32, 8, 6, 6) for _ in range(12)], smooth(device, 256, 8, 6, 6), []
    for settings in ({"method": "magnitude"}, {"epochs": 0}, {}):
        pruned = copy.deepcopy(dense).train()
        report = tb_prune.prune_module(pruned, iter(batches), **settings)
        assert pruned.training and torch.equal(pruned[0][1].running_mean, dense[0][1].running_mean)
        errors.append(error_of(pruned.eval(), dense, held_out))
    assert list(report.pruned) == ["0.0", "0.3", "1.0", "1.3", "3"] and list(report.tuned) == ["0", "1", ""]
    assert errors[2] < errors[1] < errors[0] / 2
    assert all((pruned.get_submodule(name).weight == 0).float().mean() == 0.5 for name in report.pruned)


def test_a_block_is_judged_by_its_layers_own_code():
    class Negated(nn.Conv2d):
        def forward(self, images):
            return -super().forward(images)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Sequential(nn.Conv2d(8, 8, 3), Negated(8, 8, 3)), nn.Flatten())
    before, after = tb_prune.prune_module(model, smooth("cpu", 128, 8, 6, 6).split(16)).tuned["0"]
    assert before < 0.1 < after


class Mlp(nn.Sequential):
    """It works in place, and its outputs are awkward."""

    def __init__(self):
        super().__init__(nn.Linear(16, 32), nn.ReLU(True), nn.Linear(32, 32), nn.ReLU(True), nn.Linear(32, 8, False))

    def forward(self, inputs):
        out = super().forward(inputs)
        return {"out": out, "more": (out.sum(), out.argmax(1), out.masked_fill(inputs[:, :8] > 0, -torch.inf))}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tuning_all_layers_together_lowers_the_error_and_changes_only_kept_weights(device, dtype):
    dense, inputs = Mlp().to(device, dtype), smooth(device, 4608, 16).to(dtype)
    untuned, tuned = copy.deepcopy(dense), copy.deepcopy(dense)
    parameters, batches, held_out = list(tuned.parameters()), inputs[512:].split(64), inputs[:512]
    tb_prune.prune_module(untuned, batches, epochs=0)
    before, after = tb_prune.prune_module(tuned, batches).tuned[""]
    errors = [(own(held_out)["out"] - dense(held_out)["out"]).float().norm() for own in (untuned, tuned)]
    assert after < before and errors[1] < 0.9 * errors[0]
    for own, same, (name, other) in zip(tuned.parameters(), parameters, untuned.named_parameters(), strict=True):
        assert own is same and own.grad is None and torch.equal(own == 0, other == 0)
        assert torch.equal(own, other) == name.endswith("bias")


@pytest.mark.parametrize("fault", ["no gradients", "harm"])
def test_a_tuning_that_fails_or_harms_leaves_the_solved_weights(fault, monkeypatch):
    torch.manual_seed(0)
    untuned, batches = Mlp(), smooth("cpu", 256, 16).split(32)
    tuned, forward = copy.deepcopy(untuned), None
    tb_prune.prune_module(untuned, batches, epochs=0)
    if fault == "harm":
        monkeypatch.setattr("tb_prune._distilling.LINEAR_RATE", 100)
    else:
        forward = torch.no_grad()(lambda module, batch: module(batch))
    report = tb_prune.prune_module(tuned, batches, forward=forward)
    assert report.tuned[""][1] > report.tuned[""][0] if fault == "harm" else "not tuned" in report.fallbacks[0][1]
    torch.testing.assert_close(tuned.state_dict(), untuned.state_dict(), rtol=0, atol=0)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.first, self.unused, self.kept = (nn.Linear(8, 8) for _ in range(4))
        self.table, self.tied, self.odd = nn.Embedding(6, 8), nn.Linear(8, 6), nn.Linear(6, 4)
        self.tied.weight = self.table.weight

    def forward(self, ids, scale=1):
        return {"out": self.odd(self.tied(self.kept(self.last(self.first(input=self.table(ids)))))) * scale}


def test_layers_go_in_the_order_of_their_calls_and_the_rest_are_explained():
    model, ids = Awkward(), torch.randint(6, (40,))
    report = tb_prune.prune_module(model, [ids, (ids, 2), {"ids": ids}], exclude="kept")
    assert list(report.pruned) == ["first", "last"]
    reasons = {"unused": "never called", "kept": "excluded", "tied": "shared", "odd": "does not divide"}
    assert report.skipped.keys() == reasons.keys() and all(reasons[name] in report.skipped[name] for name in reasons)
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())


@pytest.mark.parametrize("passes", [4, 12])
def test_a_module_that_is_interrupted_in_pruning_or_tuning_is_as_it_was(passes):
    model, calls = Awkward(), iter(range(passes))
    before = copy.deepcopy(model.state_dict())

    def forward(module, ids):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        module(ids)

    with pytest.raises(KeyboardInterrupt):
        tb_prune.prune_module(model, [torch.randint(6, (40,))] * 2, forward=forward)
    assert all(isinstance(own, nn.Parameter) for own in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "word"),
    [({"sparsity": "half"}, "N:M"), ({"method": "best"}, "admm"), ({"exclude": "x"}, "matches no"), ({}, "one batch")],
)
def test_bad_settings_are_named(settings, word):
    with pytest.raises(tb_prune.UsageError, match=word):
        tb_prune.prune_module(Awkward(), [torch.zeros(4, dtype=int)] if settings else [], **settings)


def test_a_channel_that_is_almost_silent_in_calibration_gets_no_huge_weight(device):
    layer, inputs = nn.Linear(16, 32).to(device), torch.randn(512, 16, device=device)
    # A faint copy of a channel could stand in for it, at a thousand times its weight.
    inputs[:, ::4] = 1e-3 * inputs[:, 5::4].repeat(1, 2)[:, :4]
    largest = layer.weight.abs().max().item()
    tb_prune.prune_module(layer, [inputs])
    assert layer.weight.abs().max() < 3 * largest
