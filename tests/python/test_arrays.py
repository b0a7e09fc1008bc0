import numpy as np
import pytest
import tb_prune
import torch


def test_masks_and_scores_match_numpy():
    rng = np.random.default_rng(0)
    weights, gradients = rng.normal(size=(6, 16)), rng.normal(size=(5, 6, 16))
    for kept, group in [(2, 4), (3, 8)]:
        ranks = np.argsort(np.argsort(-abs(weights).reshape(-1, group))).reshape(weights.shape)
        assert (tb_prune.nm_mask(weights, f"{kept}:{group}") == (ranks < kept)).all()
    fisher = tb_prune.fisher_diagonal(gradients)
    np.testing.assert_allclose(fisher, (gradients**2).mean(0), rtol=1e-5)
    scores = tb_prune.fisher_scores(weights, fisher, 0.1)
    np.testing.assert_allclose(scores, weights**2 * (fisher + 0.1 * fisher.mean()), rtol=1e-5)


def test_a_layer_is_pruned_with_the_error_that_is_reported(device):
    inputs = torch.randn(512, 64, device=device) @ torch.randn(64, 64, device=device)
    weights, errors = torch.randn(64, 24, device=device).T, {}
    for method in ("magnitude", "sparsegpt", "admm"):
        found = tb_prune.prune_layer(weights, inputs.T @ inputs, method=method)
        assert found.weights.device == weights.device and ((found.weights != 0).view(-1, 4).sum(1) == 2).all()
        errors[method] = ((inputs @ (found.weights - weights).T).norm() / (inputs @ weights.T).norm()).item() ** 2
    assert found.relative_error == pytest.approx(errors["admm"], rel=0.03)
    assert errors["admm"] < errors["sparsegpt"] < errors["magnitude"]


def test_tb_files_round_trip(tmp_path):
    tb_prune.write_tb(tmp_path / "w.tb", torch.tensor([[1.5, 0, 0, -2], [0, 0, 3, 0]]), "2:4", dtype="bf16")
    file = tb_prune.read_tb(tmp_path / "w.tb")
    assert (file.weights.tolist(), file.dtype, file.sparsity) == ([1.5, 0, 0, -2, 0, 0, 3, 0], "bf16", "2:4")


@pytest.mark.parametrize(
    ("misuse", "word"),
    [
        (lambda: tb_prune.nm_mask(np.ones((2, 6))), "whole groups"),
        (lambda: tb_prune.nm_mask(np.ones((0, 4))), "empty"),
        (lambda: tb_prune.prune_layer(np.ones((2, 8)), np.eye(4)), "8 x 8"),
        (lambda: tb_prune.prune_layer(np.ones(8), np.eye(8)), "matrix"),
        (lambda: tb_prune.prune_layer(np.full((2, 4), np.nan), np.eye(4)), "NaN"),
        (lambda: tb_prune.prune_layer(np.ones((2, 4)), np.eye(4), method="ehap"), "gradients"),
        (lambda: tb_prune.fisher_scores(np.ones(4), np.ones(5)), "Fisher"),
        (lambda: tb_prune.write_tb("never.tb", np.ones(4), "2:4"), "not 2:4"),
    ],
)
def test_misfits_are_named(misuse, word):
    with pytest.raises(tb_prune.UsageError, match=word):
        misuse()


@pytest.mark.parametrize("tokens", [0, 1, 20, 300])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_sparse_linear_is_exact_on_small_integers(device, tokens, dtype):
    dense = torch.nn.Linear(192, 72, device=device, dtype=dtype).requires_grad_(False)
    dense.weight.copy_(torch.randint_like(dense.weight, -1, 2) * tb_prune.nm_mask(dense.weight))
    dense.bias.fill_(1)
    inputs = torch.randint(-2, 3, (1, tokens, 192), device=device, dtype=dtype)
    assert torch.equal(tb_prune.SparseLinear(dense)(inputs), dense(inputs))


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_kernels_keep_their_place_in_a_stream(device):
    dense = torch.nn.Linear(64, 64, bias=False, device=device, dtype=torch.bfloat16)
    dense.weight.data.copy_(torch.eye(64))
    layer = tb_prune.SparseLinear(dense)
    with torch.cuda.stream(torch.cuda.Stream()):
        for number in range(1, 9):
            torch.cuda._sleep(20_000_000)
            assert (layer(torch.full((1 << 18, 64), number, device=device, dtype=torch.bfloat16)) == number).all()
