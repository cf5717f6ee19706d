import pytest
import torch

from workbench.algorithms.masks import wanda_mask
from workbench.algorithms.smoothing import Peaks
from workbench.algorithms.sparsegpt import pruning_order, sparsegpt
from workbench.methods.gptq import Stack, activation_order, gptq
from workbench.methods.grid import Grid, round_to_grid
from workbench.methods.hessian import InputStatistics, factorise, output_energy
from workbench.methods.pruning import Amount, magnitude_mask
from workbench.methods.scales import find_scales


def output_error(changed, original, hessian):
    return output_energy(changed - original, hessian) ** 0.5


def problem(seed=0, rows=24, width=96):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(400, width, generator=generator) @ torch.randn(width, width, generator=generator)
    inputs[:, 5] = 0
    return torch.randn(rows, width, generator=generator), inputs.T @ inputs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [8, 192, 500, 1100])
def test_the_hessian_is_summed_in_fp32(width, dtype):
    inputs = torch.randn(3, 300, width, generator=torch.Generator().manual_seed(0)).to(dtype)
    statistics = InputStatistics(width, torch.device("cpu"), further=[Peaks])
    for number, batch in enumerate(inputs, 1):
        statistics.add(batch)
        seen = inputs[:number].flatten(0, 1).double()
        torch.testing.assert_close(statistics.hessian, (seen.T @ seen).float(), rtol=1e-5, atol=1e-3)
    assert statistics.tokens == 900 and torch.equal(statistics[Peaks], seen.abs().amax(0).float())


def test_a_sampled_hessian_counts_each_rows_first_token():
    inputs, statistics = torch.randn(3, 10, 8), InputStatistics(8, torch.device("cpu"), stride=4)
    statistics.add(inputs)
    counted = inputs[:, [0, 4, 8]].flatten(0, 1)
    torch.testing.assert_close(statistics.hessian, counted.T @ counted)
    assert statistics.tokens == 30


def test_the_factor_is_that_of_the_inverse():
    _, hessian = problem()
    factor = factorise(hessian, 0.01, activation_order(hessian))
    upper = torch.linalg.cholesky(torch.linalg.inv(factor.H.double()), upper=True)
    torch.testing.assert_close(factor.U, (upper / upper.diagonal()[:, None]).float(), rtol=1e-2, atol=1e-3)


def test_a_hopeless_hessian_has_no_factor():
    assert factorise(torch.full((4, 4), torch.nan), 0.01, torch.arange(4)) is None


@pytest.mark.parametrize("seed", range(4))
def test_gptq_stays_on_the_grid_keeps_zeros_and_stacks(seed):
    weight, hessian = problem(seed)
    zeros = torch.rand(weight.shape, generator=torch.Generator().manual_seed(seed)) < 0.3
    parts, masks = list(weight.masked_fill(zeros, 0).split(12)), [zeros[:12], None]
    scales = [find_scales(part, Grid(3, symmetric=bool(seed % 2), tile=(1, 32))) for part in parts]
    factor = factorise(hessian, 0.01, activation_order(hessian))
    for part, found, mask, solved in zip(
        parts, scales, masks, gptq([Stack(parts, scales, masks, factor)], 2)[0], strict=True
    ):
        assert torch.equal(round_to_grid(solved, found), solved)
        assert mask is None or not solved[mask].any()
        assert output_error(solved, part, hessian) < 0.95 * output_error(round_to_grid(part, found), part, hessian)
        assert torch.equal(gptq([Stack([part], [found], [mask], factor)], 2)[0][0], solved)


@pytest.mark.parametrize("amount", [Amount(0.5), Amount(0.37), Amount(0.5, (2, 4))])
def test_sparsegpt_is_near_the_best_weights_for_its_mask(amount):
    weight, hessian = problem()
    factor = factorise(hessian, 0.01, pruning_order(hessian, amount))
    pruned, mask = sparsegpt(weight, factor, amount, torch.zeros_like(weight, dtype=torch.bool), 32, 6)
    assert int(mask.sum()) == round(amount.sparsity * weight.numel()) and not pruned[mask].any()
    best = torch.zeros_like(weight)
    for row, kept in enumerate(~mask):
        system = hessian[kept][:, kept] + 1e-3 * torch.eye(int(kept.sum()))
        best[row, kept] = torch.linalg.solve(system, hessian[kept] @ weight[row])
    assert output_error(pruned, weight, hessian) < 1.05 * output_error(best, weight, hessian)


def test_wanda_weighs_the_inputs_and_magnitude_does_not():
    weight, hessian = torch.tensor([[1.0, 2, 3, 4]]), torch.diag(torch.tensor([100.0, 100, 1, 1]))
    none = torch.zeros(1, 4, dtype=torch.bool)
    assert wanda_mask(weight, hessian, Amount(0.5), none).tolist() == [[False, False, True, True]]
    assert wanda_mask(weight, hessian, Amount(0.3), none).sum() == 2
    assert magnitude_mask(weight, Amount(0.5), none).tolist() == [[True, True, False, False]]
    assert int(magnitude_mask(torch.ones(1, 4), Amount(0.5), none).sum()) == 2
