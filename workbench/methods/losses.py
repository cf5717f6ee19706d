"""What a training lessens. Each is a sum over tokens, with a weight for each, so batching changes nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

_LOGITS_AT_ONCE = {"cpu": 1 << 20}
_LOGITS_ELSEWHERE = 1 << 25


def prediction_loss(
    logits: torch.Tensor,
    weights: torch.Tensor,
    following: torch.Tensor,
    text_weight: float,
    taught: torch.Tensor | None = None,
    lessons: Sequence[tuple[float, float]] = (),
) -> torch.Tensor:
    """The surprise at the `following` tokens, plus for each (weight, temperature) the KL from the `taught` logits.

    The KL is multiplied by the temperature's square, as in Hinton et al. (2015), arXiv:1503.02531.
    """
    if not text_weight and not lessons:
        return weights.new_zeros(())
    weights, following = weights.flatten(), following.reshape(-1, 1)

    def of_rows(own: torch.Tensor, rows: slice) -> torch.Tensor:
        each = -text_weight * own.log_softmax(-1).gather(1, following[rows])[:, 0] if text_weight else 0.0
        for weight, temperature in lessons:
            assert taught is not None
            other = taught.flatten(0, -2)[rows].float()
            each = each + weight * temperature**2 * _divergence(own / temperature, other / temperature)
        return (each * weights[rows]).sum()

    return _ByRows.apply(logits.flatten(0, -2), of_rows, torch.is_grad_enabled())


def output_loss(comparison: str, own: torch.Tensor, taught: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Between two modules' outputs, which are rows by tokens by anything, or have those first two in one."""
    own, taught = (output.float().reshape(*weights.shape, -1) for output in (own, taught))
    if comparison == "kl_divergence":
        return (_divergence(own, taught) * weights).sum()
    each = (own - taught).abs().sum(-1) if comparison == "l1_distance" else (own - taught).square().sum(-1)
    if comparison == "square_head":  # Kurtic et al. (2023), arXiv:2310.06927. The ratio is taken for each row.
        counted = weights > 0
        sizes = (taught.square().sum(-1) * counted).sum(1, keepdim=True) / counted.sum(1, keepdim=True)
        each = each / sizes.clamp(min=1e-12)
    if comparison == "relative":  # For each token, since the first of a row can outweigh all the others.
        each = each / taught.square().sum(-1).clamp(min=1e-12)
    return (each * weights).sum()


def _divergence(own: torch.Tensor, taught: torch.Tensor) -> torch.Tensor:
    wanted = taught.log_softmax(-1)
    return (wanted.exp() * (wanted - own.log_softmax(-1))).sum(-1)


class _ByRows(torch.autograd.Function):
    """A sum over a few rows of logits at a time. Only its gradient is kept, and not each step that led to it."""

    @staticmethod
    def forward(
        context: Any, logits: torch.Tensor, of_rows: Callable[[torch.Tensor, slice], torch.Tensor], wanted: bool
    ) -> torch.Tensor:
        total = logits.new_zeros((), dtype=torch.float32)
        context.gradient = torch.empty_like(logits) if wanted else None
        height = max(_LOGITS_AT_ONCE.get(logits.device.type, _LOGITS_ELSEWHERE) // logits.shape[1], 1)
        for rows in (slice(start, start + height) for start in range(0, len(logits), height)):
            with torch.set_grad_enabled(wanted):
                part = of_rows(own := logits[rows].detach().float().requires_grad_(wanted), rows)
            if wanted:
                context.gradient[rows] = torch.autograd.grad(part, own)[0]
            total += part.detach()
        return total

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        gradient, context.gradient = context.gradient, None
        return gradient.mul_(gradients[0]), None, None
