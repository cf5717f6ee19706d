"""Running a bf16 model in fp16 on a GPU that has no units for bf16, where it would otherwise take fp32's time."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn

from workbench.errors import CheckpointError, ModelError
from workbench.models.skeleton import Skeleton
from workbench.models.walk import Walk

_HEADROOM = 4
"""A model's largest activations hardly depend on the text."""
_MOST_KL = 1e-3
"""About what bf16 itself adds."""
_COMPARED_TOKENS = 64


def fp16_if_safe(skeleton: Skeleton, device: torch.device, rows: Sequence[torch.Tensor]) -> Walk:
    """In fp16 if on `rows` no activation comes near its limit and the predictions are fp32's; else in fp32."""
    wanted, largest = _predictions(exact := Walk(skeleton, device, torch.float32), rows)
    if not _HEADROOM * largest < torch.finfo(torch.float16).max:
        return exact
    with suppress(ModelError, CheckpointError):  # Weights or activations have overflowed.
        found, _ = _predictions(walk := Walk(skeleton, device, torch.float16), rows)
        if (wanted.exp() * (wanted - found)).sum(-1).mean() <= _MOST_KL:
            return walk
    return Walk(skeleton, device, torch.float32)


def _predictions(walk: Walk, rows: Sequence[torch.Tensor]) -> tuple[torch.Tensor, float]:
    """Log-probabilities at the end of each row, and the greatest magnitude that a block's modules take or give."""
    batches, largest = [walk.start(row[None]) for row in rows], torch.zeros((), device=walk.device)

    def watch(_: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        for values in (*args[:1], output[0] if isinstance(output, tuple) else output):
            if torch.is_tensor(values) and values.is_floating_point() and values.numel():
                largest.copy_(torch.maximum(largest, values.abs().max()))

    for index, name in enumerate(walk.blocks):
        with walk.residency.loaded(name) as block, ExitStack() as hooks:
            for module in block.modules():
                hooks.enter_context(module.register_forward_hook(watch))
            for batch in batches:
                batch.hidden = walk.run_on_device(index, batch)
    with walk.keeping_head():
        logits = [walk.logits(batch, slice(-_COMPARED_TOKENS, None))[0].float() for batch in batches]
    return torch.cat(logits).log_softmax(-1), float(largest)
