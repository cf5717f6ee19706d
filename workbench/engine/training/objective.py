"""The loss of a whole model: on the text, and against a teacher's logits and outputs."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from workbench.engine.planning.lesson import Lesson
from workbench.engine.training.curriculum import MicroBatch
from workbench.errors import ModelError
from workbench.methods.losses import output_loss, prediction_loss
from workbench.recipe.training import LogitDistillationModifier, OutputDistillationModifier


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
