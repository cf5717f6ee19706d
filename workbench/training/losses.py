"""The losses of a training. Each is a weighted sum over tokens, so batching changes nothing."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any

import torch
from torch import nn

from workbench.errors import ModelError
from workbench.models.tasks import Task
from workbench.recipe.modifiers import LogitDistillationModifier, OutputDistillationModifier
from workbench.samples import Samples
from workbench.training.config import TrainingConfig
from workbench.training.state import MicroBatch

_LOGITS_AT_ONCE_ON_CPU = 1 << 18
_LOGITS_AT_ONCE_ELSEWHERE = 1 << 25

_LossOfChunk = Callable[[torch.Tensor, slice], tuple[torch.Tensor, torch.Tensor]]


def prediction_loss(
    logits: torch.Tensor,
    weights: torch.Tensor,
    labels: torch.Tensor,
    text_weight: float,
    teacher_logits: torch.Tensor | None = None,
    kl_terms: Sequence[tuple[float, float]] = (),
) -> torch.Tensor:
    """The cross-entropy of the `labels`, plus the KL from the teacher for each (weight, temperature) of `kl_terms`.

    The KL is multiplied by the temperature's square, as in Hinton et al. (2015), arXiv:1503.02531.
    """
    if not text_weight and not kl_terms:
        return weights.new_zeros(())
    weights, labels = weights.flatten(), labels.reshape(-1, 1)

    def loss_of(chunk: torch.Tensor, tokens: slice) -> tuple[torch.Tensor, torch.Tensor]:
        """With its gradient, which takes autograd three times as many passes over the logits."""
        terms = []
        if text_weight:
            log_q = chunk.log_softmax(-1)
            each = -text_weight * log_q.gather(1, labels[tokens])[:, 0]
            slope = log_q.exp_().scatter_add_(1, labels[tokens], log_q.new_full((len(chunk), 1), -1.0))
            terms.append((each, slope.mul_(text_weight * weights[tokens, None])))
        for weight, temperature in kl_terms:
            assert teacher_logits is not None
            pair = chunk, teacher_logits.flatten(0, -2)[tokens].float()
            log_q, log_p = ((x if temperature == 1 else x / temperature).log_softmax(-1) for x in pair)
            p = log_p.exp()
            each = weight * temperature**2 * log_p.sub_(log_q).mul_(p).sum(-1)
            terms.append((each, log_q.exp_().sub_(p).mul_(weight * temperature * weights[tokens, None])))
        losses, slopes = zip(*terms, strict=True)
        return (reduce(torch.add, losses) * weights[tokens]).sum(), reduce(torch.add, slopes)

    return _ChunkedLoss.apply(logits.flatten(0, -2), loss_of, torch.is_grad_enabled())


def output_loss(comparison: str, output: torch.Tensor, target: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Compares a module's output with the teacher's. Both have one vector, of any shape, for each token."""
    weights = _spread(weights, output)
    output, target = (each.float().reshape(*weights.shape, -1) for each in (output, target))
    if comparison == "kl_divergence":
        return (_kl_divergence(output, target) * weights).sum()
    each = (output - target).abs().sum(-1) if comparison == "l1_distance" else (output - target).square().sum(-1)
    if comparison == "square_head":  # Kurtic et al. (2023), arXiv:2310.06927. The ratio is taken for each sample.
        counted = weights > 0
        sizes = (target.square().sum(-1) * counted).sum(1, keepdim=True) / counted.sum(1, keepdim=True)
        each = each / sizes.clamp(min=1e-12)
    if comparison == "relative":  # The ratio is taken for each token, since a sample's first can outweigh the rest.
        each = each / target.square().sum(-1).clamp(min=1e-12)
    return (each * weights).sum()


def _spread(weights: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    """A lone sample's weight, shared evenly if the output is not for its tokens, as an encoder's or a label is not."""
    if len(weights) > 1 or output.shape[:2] == weights.shape or len(output) == weights.numel() > 1:
        return weights
    return (weights.sum() / output.shape[1]).expand(output.shape[:2])


def _kl_divergence(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    log_p = target.log_softmax(-1)
    return (log_p.exp() * (log_p - logits.log_softmax(-1))).sum(-1)


class _ChunkedLoss(torch.autograd.Function):
    """Sums a loss over a few tokens' logits at a time. Only its gradient is kept, and none of the steps to it."""

    @staticmethod
    def forward(context: Any, logits: torch.Tensor, loss_of: _LossOfChunk, needs_grad: bool) -> torch.Tensor:
        total = logits.new_zeros((), dtype=torch.float32)
        context.gradient = torch.empty_like(logits) if needs_grad else None
        at_once = _LOGITS_AT_ONCE_ON_CPU if logits.device.type == "cpu" else _LOGITS_AT_ONCE_ELSEWHERE
        size = max(at_once // logits.shape[1], 1)
        for tokens in (slice(start, start + size) for start in range(0, len(logits), size)):
            loss, gradient = loss_of(logits[tokens].float(), tokens)
            if needs_grad:
                context.gradient[tokens] = gradient
            total += loss
        return total

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        gradient, context.gradient = context.gradient, None
        return gradient.mul_(gradients[0]), None, None


class Objective(nn.Module):
    """The loss of a whole model. The teacher is no submodule, so nothing that trains or saves this one reaches it."""

    def __init__(self, student: nn.Module, teacher: nn.Module | None, config: TrainingConfig, task: Task) -> None:
        super().__init__()
        self.student, self._config, self._task = student, config, task
        self._teacher = None if teacher is None else torch.no_grad()(partial(_forward, task, teacher))

    def forward(self, samples: Callable[[], Samples], weights: torch.Tensor, step: int) -> torch.Tensor:
        """The samples come as a function, since DistributedDataParallel would rebuild and move a dataclass."""
        inputs = samples()
        terms, text_weight = self._config.terms_at(step), self._config.text_weight(step)
        module_names = [name for term in terms for name in term.modules]
        kl_terms = [
            (term.modifier.distill_scale, term.modifier.temperature)
            for term in terms
            if isinstance(term.modifier, LogitDistillationModifier)
        ]
        teacher_logits = None
        teacher_outputs: dict[str, Any] = {}
        if self._teacher is not None and (kl_terms or module_names):
            teacher_logits, teacher_outputs = self._teacher(inputs, weights.device, module_names)
        self.student.train(text_weight > 0)  # In pure distillation, dropout would only keep it from its teacher.
        logits, outputs = _forward(self._task, self.student, inputs, weights.device, module_names)

        loss = self._loss(inputs, logits, weights, text_weight, teacher_logits, kl_terms)
        for term in terms:
            if isinstance(modifier := term.modifier, OutputDistillationModifier):
                # As in llm-compressor: the mean over the modules, but their sum for square_head at its usual scale.
                is_sum = modifier.comparison == "square_head" and modifier.distill_scale == 1
                scale = 1.0 if is_sum else modifier.distill_scale / len(term.modules)
                for name in term.modules:
                    _require_comparable(name, outputs.get(name), teacher_outputs.get(name), weights)
                    loss = loss + scale * output_loss(
                        modifier.comparison, outputs[name], teacher_outputs[name], weights
                    )
        return loss

    def measure(self, batch: MicroBatch, device: torch.device) -> torch.Tensor:
        """The batch's shares of the cross-entropy, and of the KL from the teacher. Without labels, both are the KL."""
        samples, weights = batch.samples, batch.weights.to(device)
        logits, _ = _forward(self._task, self.student.eval(), samples, device, ())
        kl = weights.new_zeros(())
        if self._teacher is not None:
            kl = self._loss(samples, logits, weights, 0.0, self._teacher(samples, device, ())[0], [(1, 1)])
        return torch.stack([self._loss(samples, logits, weights, 1.0) if self._task.predicts_next else kl, kl])

    def _loss(
        self,
        samples: Samples,
        outputs: torch.Tensor,
        weights: torch.Tensor,
        text_weight: float,
        teacher_outputs: torch.Tensor | None = None,
        kl_terms: Sequence[tuple[float, float]] = (),
    ) -> torch.Tensor:
        weights = _spread(weights, outputs)
        if self._task.name == "embedding" and teacher_outputs is not None:
            scale = sum(weight for weight, _ in kl_terms)
            return scale * (self._task.divergence(teacher_outputs, outputs) * weights).sum()
        # An image's token may lie outside the vocabulary. Its weight is 0.
        labels = samples.ids.roll(-1, 1).clamp(max=outputs.shape[-1] - 1).to(weights.device)
        return prediction_loss(outputs, weights, labels, text_weight, teacher_outputs, kl_terms)


def _forward(
    task: Task, model: Any, samples: Samples, device: torch.device, module_names: Iterable[str]
) -> tuple[torch.Tensor, dict[str, Any]]:
    """The task's outputs, and those of the named modules."""
    outputs: dict[str, Any] = {}

    def keep(name: str, _: nn.Module, __: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple | list) else output
        outputs[name] = first.clone() if isinstance(first, torch.Tensor) else None  # The model may add to it in place.

    with ExitStack() as hooks:
        for name in dict.fromkeys(module_names):
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(keep, name)))
        return task.run(model, samples, device, model.get_input_embeddings().weight.dtype), outputs


def _require_comparable(name: str, output: Any, target: Any, weights: torch.Tensor) -> None:
    if (
        output is None
        or target is None
        or output.shape != target.shape
        or (output.shape[:2] != _spread(weights, output).shape and len(output) != weights.numel())
    ):
        raise ModelError(
            f"{name} does not give one output for each token, of one shape in the model and in its teacher. "
            "Give OutputDistillationModifier other targets, such as the blocks."
        )
