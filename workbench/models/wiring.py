"""How a block's layers are connected, found by watching it run."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from workbench.models.experts import Experts
from workbench.models.layers import matrix
from workbench.models.runner import Batch, SequentialRunner

Run = Callable[[], Any]
"""Runs a loaded block on a few tokens, and returns its output."""

OUTPUT = ""
"""Stands for the block's output among the names of its modules."""
_NEAREST_PRODUCERS = 4


class _Enough(Exception):
    """Ends a block's forward pass early."""


class Sum(NamedTuple):
    """A layer's outputs are added, times `weight`, to the input of the module called `point`."""

    point: str
    weight: float


@dataclass(frozen=True)
class SmoothingMapping:
    """A producer whose output channels can be divided, and the consumers whose inputs must be multiplied to match."""

    producer: str
    consumers: tuple[str, ...]
    channels: torch.Tensor
    """For each input of the consumers, the producer's channel that feeds it. Grouped-query attention repeats them."""
    offset: float = 0.0
    """The producer multiplies by `offset + weight`; Gemma's norms have an offset of 1."""


@contextmanager
def every_expert(block: nn.Module, wanted: bool = True) -> Iterator[None]:
    """Within this, each expert sees every token. The block's output stays the same."""
    groups = [module for module in block.modules() if isinstance(module, Experts) and not module.show_everyone]
    for experts in groups:
        experts.show_everyone = wanted
    try:
        yield
    finally:
        for experts in groups:
            experts.show_everyone = False


def observe_inputs(block: nn.Module, run: Run) -> dict[str, torch.Tensor]:
    """The input of each norm and each matrix in a block, by name within it, in the order in which they ran."""
    inputs: dict[str, torch.Tensor] = {}

    def keep(name: str, _: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], torch.Tensor) and args[0].is_floating_point():
            inputs.setdefault(name, args[0].flatten(0, -2).clone())

    with ExitStack() as hooks, every_expert(block):
        for name, module in block.named_modules():
            if _rank(module) in (1, 2):
                hooks.enter_context(module.register_forward_pre_hook(partial(keep, name)))
        run()
    return inputs


def inputs_of(block: nn.Module, names: Collection[str], run: Run) -> dict[str, torch.Tensor]:
    """The first input of some of a block's modules, a row for each token. The block runs no further than it must."""
    found: dict[str, torch.Tensor] = {}

    def keep(name: str, _: nn.Module, args: tuple[Any, ...]) -> None:
        if name not in found:
            found[name] = args[0].flatten(0, -2).clone()
        if len(found) == len(set(names)):
            raise _Enough

    with ExitStack() as hooks, suppress(_Enough):
        for name in set(names) - {OUTPUT}:
            hooks.enter_context(block.get_submodule(name).register_forward_pre_hook(partial(keep, name)))
        found[OUTPUT] = run().flatten(0, -2)
    return found


def find_sum(block: nn.Module, layer: str, run: Run) -> Sum | None:
    """The first place that a nudge to a layer's outputs reaches unchanged but for its size."""

    def observe() -> dict[str, torch.Tensor]:
        outputs: list[torch.Tensor] = []
        inputs = observe_inputs(block, lambda: outputs.append(run()))
        return {name: x.float().cpu() for name, x in (inputs | {OUTPUT: outputs[0].flatten(0, -2)}).items()}

    before = observe()
    if layer not in before:
        return None
    # Each token's nudge is as large as its hidden state, or 16 bits would lose it.
    shape, generator = (len(before[layer]), len(matrix(block.get_submodule(layer)))), torch.Generator().manual_seed(0)
    sizes = before[OUTPUT].square().mean(1, keepdim=True).sqrt()
    nudge = torch.randn(shape, generator=generator, device="cpu") * (sizes if len(sizes) == shape[0] else sizes.mean())

    def add(_: nn.Module, __: Any, output: torch.Tensor) -> torch.Tensor:
        return output + nudge.to(output).view_as(output) if output.numel() == nudge.numel() else output

    with block.get_submodule(layer).register_forward_hook(add):
        after = observe()
    for point, found in after.items():
        if point in before and found.shape == before[point].shape == nudge.shape:
            change = found - before[point]
            weight = float((change * nudge).sum() / nudge.square().sum())
            if abs(weight) > 0.01 and (change - weight * nudge).norm() < 0.05 * change.norm():
                return Sum(point, weight)
    return None


def shared_inputs(block: nn.Module, inputs: dict[str, torch.Tensor]) -> list[list[str]]:
    """The matrices, grouped by the input that they share."""
    groups: dict[tuple[Any, ...], list[str]] = {}
    for name, seen in inputs.items():
        if _rank(block.get_submodule(name)) == 2:
            # All zeros on a few tokens do not show that two inputs are one.
            content = seen.float().cpu().numpy().tobytes() if seen.any() else name
            groups.setdefault((seen.shape, content), []).append(name)
    return list(groups.values())


def find_mappings(block: nn.Module, run: Run) -> list[SmoothingMapping]:
    """Every pair that can be smoothed without changing the output of a block, which must be loaded in fp32."""
    inputs, output = observe_inputs(block, run), run()
    order = list(inputs)
    pairs = []
    for group in shared_inputs(block, inputs):
        nearest = order[: order.index(group[0])][::-1][:_NEAREST_PRODUCERS]
        for producer, rows, offset in _guesses(block, nearest, inputs[group[0]].shape[-1]):
            module = block.get_submodule(producer)
            # Every channel gets a factor of its own, so the factor that arrives at an input tells where it came from.
            factors = torch.ones(len(_outputs_first(module)), device=inputs[group[0]].device)
            factors[rows] = torch.linspace(1.25, 2, len(factors[rows]), device=factors.device)
            with _restored(module):
                scale_outputs(module, factors, offset)
                channels = _trace(inputs[group[0]], observe_inputs(block, run).get(group[0]), factors, rows)
                if channels is not None and _compensates(block, group, factors[channels], run, output):
                    pairs.append(SmoothingMapping(producer, tuple(group), channels.cpu(), offset))
                    break
    return pairs


def scale_outputs(module: Any, factors: torch.Tensor, offset: float = 0.0) -> None:
    """Multiply the output channels of a norm or a Linear, in place."""
    weight = _outputs_first(module)
    weight.copy_((weight.float() + offset) * (factors if weight.dim() == 1 else factors[:, None]) - offset)
    if getattr(module, "bias", None) is not None:
        module.bias.copy_(module.bias.float() * factors)


def _guesses(block: nn.Module, producers: list[str], width: int) -> Iterator[tuple[str, slice, float]]:
    """Ways in which each producer might feed `width` inputs: with all its channels, or with a part of a fused layer."""
    for name in producers:
        weight = _outputs_first(block.get_submodule(name))
        count = len(weight)
        if width % count == 0:
            yield name, slice(0, count), 0.0
            if weight.dim() == 1:
                yield name, slice(0, count), 1.0
        if weight.dim() == 2 and count > width:
            yield name, slice(0, width), 0.0
            for repeats in (repeats for repeats in range(1, 17) if width % repeats == 0):
                yield name, slice(count - width // repeats, count), 0.0


def _trace(before: torch.Tensor, after: torch.Tensor | None, factors: torch.Tensor, rows: slice) -> torch.Tensor | None:
    """The channel whose factor each input was multiplied by; None unless that is all that happened to the inputs."""
    if after is None or after.shape != before.shape:
        return None
    energy = before.square().sum(0)
    ratios, used = (after * before).sum(0) / energy, factors[rows]
    nearest = rows.start + torch.searchsorted((used[1:] + used[:-1]) / 2, ratios.nan_to_num(1.0))
    # An input that was zero throughout shows no factor. It keeps the place that its neighbours have.
    live = energy > 0
    if not live.any():
        return None
    places = torch.arange(len(live), device=live.device)
    channels = torch.where(live, nearest, places + (nearest - places)[live].median()).clamp(rows.start, rows.stop - 1)
    return channels if _close(after, before * factors[channels]) else None


def _compensates(block: nn.Module, consumers: list[str], factors: torch.Tensor, run: Run, output: torch.Tensor) -> bool:
    with ExitStack() as changes:
        for module in map(block.get_submodule, consumers):
            if matrix(module).shape[1] != len(factors):
                return False
            changes.enter_context(_restored(module))
            matrix(module).div_(factors)
        return _close(run(), output)


def _close(found: torch.Tensor, wanted: torch.Tensor) -> bool:
    return bool((found - wanted).norm() <= 1e-4 * wanted.norm())


@contextmanager
def _restored(module: nn.Module) -> Iterator[None]:
    saved = [(parameter, parameter.clone()) for parameter in module.parameters(recurse=False)]
    try:
        yield
    finally:
        for parameter, value in saved:
            parameter.copy_(value)


def _rank(module: nn.Module) -> int:
    """1 for a norm and 2 for a matrix. A norm with a row of gains for each head is neither."""
    weight = getattr(module, "weight", None)
    if not isinstance(weight, torch.Tensor) or isinstance(module, nn.Embedding):
        return 0
    return 0 if weight.dim() == 2 and "Norm" in type(module).__name__ else weight.dim()


def _outputs_first(module: Any) -> torch.Tensor:
    return matrix(module) if module.weight.dim() == 2 else module.weight


def mappings_by_block(runner: SequentialRunner) -> list[list[SmoothingMapping]]:
    """With the modules' full names."""
    known: dict[object, list[SmoothingMapping]] = {}
    probe, found = runner.probe(), []
    for index, name in enumerate(runner.blocks):
        if (build := _build_of(runner, index, probe)) not in known:
            with runner.module_loader.loaded(name, torch.float32) as block:
                known[build] = find_mappings(block, partial(runner.peek, index, probe, torch.float32))
        found.append([_within(name, pair) for pair in known[build]])
    return found


def _within(block: str, pair: SmoothingMapping) -> SmoothingMapping:
    consumers = tuple(f"{block}.{consumer}" for consumer in pair.consumers)
    return replace(pair, producer=f"{block}.{pair.producer}", consumers=consumers)


def _build_of(runner: SequentialRunner, index: int, probe: Batch) -> object:
    """Equal for blocks that are wired alike. Those that hold a list of modules may each use others from it."""
    name = runner.blocks[index]
    block = runner.model.get_submodule(name)
    modules = tuple((inner, type(module)) for inner, module in block.named_modules())
    used: list[str] = []
    if any(kind is nn.ModuleList and not inner.endswith("experts") for inner, kind in modules):
        with runner.module_loader.loaded(name):
            used += observe_inputs(block, partial(runner.peek, index, probe))
    return modules, tuple(parameter.shape for parameter in block.parameters()), tuple(used)
