"""The losses of a training. Each is a weighted sum over tokens, so batching changes nothing."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from workbench.errors import ModelError
from workbench.recipe.modifiers import LogitDistillationModifier, OutputDistillationModifier
from workbench.training.config import Lesson
from workbench.training.state import MicroBatch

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


class Objective(nn.Module):
    """The teacher is no submodule, so that nothing which trains, copies or saves this one can reach it."""

    def __init__(self, student: nn.Module, teacher: nn.Module | None, lesson: Lesson) -> None:
        super().__init__()
        self.student, self._lesson = student, lesson
        self._ask_teacher = teacher and torch.no_grad()(partial(_run, teacher))

    def forward(self, ids: torch.Tensor, weights: torch.Tensor, step: int) -> torch.Tensor:
        terms, text_weight = self._lesson.terms_at(step), self._lesson.text_weight(step)
        compared = [name for term in terms for name in term.modules]
        lessons = [
            (x.distill_scale, x.temperature)
            for term in terms
            if isinstance(x := term.modifier, LogitDistillationModifier)
        ]
        self.student.train(text_weight > 0)  # Dropout only keeps a pure copy from its teacher.
        taught, wanted = self._ask_teacher(ids, compared) if self._ask_teacher and (lessons or compared) else (None, {})
        logits, found = _run(self.student, ids, compared)
        loss = prediction_loss(logits, weights, ids.roll(-1, 1), text_weight, taught, lessons)
        for term in terms:
            if isinstance(modifier := term.modifier, OutputDistillationModifier):
                # As in llm-compressor: the mean over the modules, but their sum for square_head at its usual scale.
                is_sum = modifier.comparison == "square_head" and modifier.distill_scale == 1
                scale = 1.0 if is_sum else modifier.distill_scale / len(term.modules)
                for name in term.modules:
                    pair = _comparable(name, found.get(name), wanted.get(name), weights)
                    loss = loss + scale * output_loss(modifier.comparison, *pair, weights)
        return loss

    def measure(self, batch: MicroBatch, device: torch.device) -> torch.Tensor:
        """The batch's shares of the loss on the text, and of the KL from the teacher."""
        ids, weights = batch.ids.to(device), batch.weights.to(device)
        logits, following = _run(self.student.eval(), ids, ())[0], ids.roll(-1, 1)
        loss = prediction_loss(logits, weights, following, 1.0)
        if not self._ask_teacher:
            return torch.stack([loss, torch.zeros_like(loss)])
        return torch.stack(
            [loss, prediction_loss(logits, weights, following, 0.0, self._ask_teacher(ids, ())[0], [(1, 1)])]
        )


def _run(model: nn.Module, ids: torch.Tensor, names: Iterable[str]) -> tuple[torch.Tensor, dict[str, Any]]:
    with _outputs(model, names) as found:
        return model(input_ids=ids, use_cache=False, return_dict=True).logits, found


@contextmanager
def _outputs(model: nn.Module, names: Iterable[str]) -> Iterator[dict[str, Any]]:
    found: dict[str, Any] = {}

    def keep(name: str, _: nn.Module, __: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple | list) else output
        found[name] = first.clone() if isinstance(first, torch.Tensor) else None  # The caller may add to it in place.

    with ExitStack() as hooks:
        for name in dict.fromkeys(names):
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(keep, name)))
        yield found


def _comparable(name: str, own: Any, taught: Any, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if (
        own is None
        or taught is None
        or own.shape != taught.shape
        or (own.shape[:2] != weights.shape and len(own) != weights.numel())
    ):
        raise ModelError(
            f"{name} does not give one output for each token, of one shape in the model and in its teacher. "
            "Give OutputDistillationModifier other targets, such as the blocks."
        )
    return own, taught
