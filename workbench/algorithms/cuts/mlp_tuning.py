"""Tuning what is left of an MLP by gradient descent, so that its neurons turn towards those that are gone."""

import math
from collections.abc import Mapping

import torch
from torch import nn
from torch.func import functional_call

MOST_TOKENS = 65536
_LEAST_TOKENS = 8192
_CHECKED_SHARE = 1 / 32
"""The end of each batch is kept out of every fit, to see whether the tuning has helped."""
_BATCH_TOKENS, _EPOCHS, _WARM_UP_STEPS = 512, 2, 8
_RELATIVE_RATE = 0.01

Tokens = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""For each token, the MLP's input, the output that is wanted, and the weight of its error."""


class Examples:
    """An even share of the tokens that an MLP gets, up to `MOST_TOKENS`. They wait in RAM."""

    def __init__(self) -> None:
        self.fitted: list[Tokens] = []
        self.checked: list[Tokens] = []
        self._step = 1

    @property
    def are_enough(self) -> bool:
        return sum(len(each[0]) for each in self.fitted) >= _LEAST_TOKENS

    def add(self, inputs: torch.Tensor, wanted: torch.Tensor, weights: torch.Tensor) -> int:
        """Returns how many of the first tokens any fit may use."""
        parts = inputs.flatten(0, -2), wanted.flatten(0, -2).to(inputs), weights.reshape(-1, 1).float()
        count = len(parts[0]) - round(_CHECKED_SHARE * len(parts[0]))
        self.fitted.append(_part(parts, slice(0, count, self._step)))
        self.checked.append(_part(parts, slice(count, None, self._step)))
        if sum(len(each[0]) for each in self.fitted) > MOST_TOKENS:
            self._step *= 2
            for tokens in (self.fitted, self.checked):
                tokens[:] = [_part(each, slice(0, None, 2)) for each in tokens]
        return count


def _part(tokens: Tokens, span: slice) -> Tokens:
    inputs, wanted, weights = (each[span].to("cpu", copy=True) for each in tokens)
    return inputs, wanted, weights


def tuned(
    mlp: nn.Module, start: Mapping[str, torch.Tensor], masks: Mapping[str, torch.Tensor], examples: Examples
) -> dict[str, torch.Tensor] | None:
    """Returns better values of the parameters in `start`, or None if they do no better on the checked tokens.

    Each parameter keeps its shape, and is multiplied by its mask if it has one.
    """
    inputs, wanted, weights = (torch.cat(part) for part in zip(*examples.fitted, strict=True))
    examples.fitted.clear()
    checked = [each for each in examples.checked if len(each[0])]
    values = {name: x.to(torch.float32, copy=True).requires_grad_() for name, x in start.items()}
    device = next(iter(values.values())).device

    def error(tokens: Tokens) -> torch.Tensor:
        x, y, weight = (each.to(device) for each in tokens)
        given = {name: (own * masks[name] if name in masks else own).to(x.dtype) for name, own in values.items()}
        return ((functional_call(mlp, given, x[None])[0] - y).float() * weight).square().sum()

    before = sum(map(error, checked))
    groups = [{"params": [x], "lr": _RELATIVE_RATE * float(x.std())} for x in values.values()]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-14, fused=device.type in ("cpu", "cuda"))
    steps, generator = _EPOCHS * math.ceil(len(inputs) / _BATCH_TOKENS), torch.Generator().manual_seed(0)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda x: min((x + 1) / _WARM_UP_STEPS, 1) * (1 - x / steps)
    )
    for _ in range(_EPOCHS):
        for chosen in torch.randperm(len(inputs), generator=generator, device="cpu").split(_BATCH_TOKENS):
            with torch.enable_grad():
                error((inputs[chosen], wanted[chosen], weights[chosen])).backward(inputs=list(values.values()))
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return {name: x.detach() for name, x in values.items()} if sum(map(error, checked)) < before else None
