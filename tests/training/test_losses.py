import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div

from workbench.training import losses
from workbench.training.student import Trainable


@pytest.mark.parametrize(("text", "terms"), [(0.7, []), (0, [(1, 1)]), (0.5, [(2, 3), (0.3, 1)])])
def test_the_loss_and_its_gradient_are_those_of_autograd(text, terms, monkeypatch):
    monkeypatch.setattr(losses, "_LOGITS_AT_ONCE_ON_CPU", 44)
    generator = torch.Generator().manual_seed(0)
    logits, teacher = 3 * torch.randn(2, 2, 5, 11, generator=generator)
    weights, labels = torch.rand(2, 5, generator=generator), torch.randint(11, (2, 5), generator=generator)
    logits, taught = logits.clone().requires_grad_(), teacher.clone()
    each = text * cross_entropy(logits.mT, labels, reduction="none")
    for weight, heat in terms:
        divergence = kl_div((logits / heat).log_softmax(-1), (teacher / heat).softmax(-1), reduction="none")
        each = each + weight * heat**2 * divergence.sum(-1)
    wanted = (each * weights).sum()
    found = losses.prediction_loss(logits, weights, labels, text, teacher, terms)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(2 * loss, logits) for loss in (found, wanted)))
    assert torch.equal(teacher, taught)


@pytest.mark.parametrize("transposed", [False, True])
def test_pruned_weights_become_plain_zeros_whatever_they_held(transposed):
    values = torch.tensor([[-1.0, torch.nan, 2.0], [-3.0, -0.5, torch.inf]])
    zeros = torch.tensor([[True, True, False], [False, True, True]])
    trainable = Trainable(values.T.contiguous() if transposed else values, transposed, zeros)
    trainable.project()
    assert str(trainable.values.tolist()) == "[[0.0, 0.0, 2.0], [-3.0, 0.0, 0.0]]"
