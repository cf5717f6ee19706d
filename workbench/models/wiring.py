"""Finding how a block's layers are connected by watching it run, so that no architecture needs a table of its own.

Three things are found: which layers share an input, where a layer's output joins the residual stream, and the
smoothing mappings of SmoothQuant and AWQ.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from workbench.models.experts import Experts
from workbench.models.layers import matrix
from workbench.models.runner import Batch, SequentialRunner, StopForward, is_close

RunBlock = Callable[[], Any]
"""Runs a loaded block on a few tokens, and returns its output."""

OUTPUT = ""
"""Stands for the block's output among the names of its modules."""

_PRODUCERS_TRIED = 4
_MAX_HEAD_REPEATS = 16
_TOLERANCE = 1e-4


@contextmanager
def every_expert(block: nn.Module, wanted: bool = True) -> Iterator[None]:
    """Within this, each expert sees every token. The block's output stays the same."""
    changed = [module for module in block.modules() if isinstance(module, Experts) and not module.calibrates_all]
    for experts in changed:
        experts.calibrates_all = wanted
    try:
        yield
    finally:
        for experts in changed:
            experts.calibrates_all = False


def observe_inputs(block: nn.Module, run: RunBlock) -> dict[str, torch.Tensor]:
    """The input of each norm and each matrix in a block, by name within it, in the order in which they ran."""
    inputs: dict[str, torch.Tensor] = {}

    def keep(name: str, _: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], torch.Tensor) and args[0].is_floating_point():
            inputs.setdefault(name, args[0].flatten(0, -2).clone())

    with ExitStack() as hooks, every_expert(block):
        for name, module in block.named_modules():
            if _weight_rank(module) in (1, 2):
                hooks.enter_context(module.register_forward_pre_hook(partial(keep, name)))
        run()
    return inputs


def inputs_of(block: nn.Module, names: Collection[str], run: RunBlock) -> dict[str, torch.Tensor]:
    """The first input of some of a block's modules, with a row for each token. The block stops once it has them."""
    wanted = set(names)
    inputs: dict[str, torch.Tensor] = {}

    def keep(name: str, _: nn.Module, args: tuple[Any, ...]) -> None:
        if name not in inputs:
            inputs[name] = args[0].flatten(0, -2).clone()
        if len(inputs) == len(wanted):
            raise StopForward

    with ExitStack() as hooks, suppress(StopForward):
        for name in wanted - {OUTPUT}:
            hooks.enter_context(block.get_submodule(name).register_forward_pre_hook(partial(keep, name)))
        inputs[OUTPUT] = run().flatten(0, -2)
    return inputs


def shared_inputs(block: nn.Module, inputs: dict[str, torch.Tensor]) -> list[list[str]]:
    """The block's matrices, grouped by the input that they share. `inputs` is what `observe_inputs` returns."""
    groups: dict[tuple[Any, ...], list[str]] = {}
    for name, values in inputs.items():
        if _weight_rank(block.get_submodule(name)) == 2:
            # All zeros on a few tokens do not show that two inputs are one.
            content = values.float().cpu().numpy().tobytes() if values.any() else name
            groups.setdefault((values.shape, content), []).append(name)
    return list(groups.values())


def _weight_rank(module: nn.Module) -> int:
    """1 for a norm and 2 for a matrix. An embedding, or a norm with a row of gains for each head, is neither."""
    weight = getattr(module, "weight", None)
    if not isinstance(weight, torch.Tensor) or isinstance(module, nn.Embedding):
        return 0
    return 0 if weight.dim() == 2 and "Norm" in type(module).__name__ else weight.dim()


class ResidualConnection(NamedTuple):
    """A residual connection: a layer's output is added, times `weight`, to the input of the module called `point`."""

    point: str
    weight: float


def find_residual_connection(block: nn.Module, layer: str, run: RunBlock) -> ResidualConnection | None:
    """Add noise to a layer's output, and find the first place that it reaches unchanged but for its size."""

    def observe() -> dict[str, torch.Tensor]:
        outputs: list[torch.Tensor] = []
        inputs = observe_inputs(block, lambda: outputs.append(run()))
        inputs[OUTPUT] = outputs[0].flatten(0, -2)
        return {name: values.float().cpu() for name, values in inputs.items()}

    before = observe()
    if layer not in before:
        return None
    module, tokens = block.get_submodule(layer), len(before[layer])
    noise = torch.randn(tokens, len(matrix(module)), generator=torch.Generator().manual_seed(0), device="cpu")
    # Each token's noise is as large as its hidden state, or 16 bits would lose it.
    sizes = before[OUTPUT].square().mean(1, keepdim=True).sqrt()
    noise *= sizes if len(sizes) == tokens else sizes.mean()

    def add_noise(_: nn.Module, __: Any, output: torch.Tensor) -> torch.Tensor:
        return output + noise.to(output).view_as(output) if output.numel() == noise.numel() else output

    with module.register_forward_hook(add_noise):
        after = observe()
    for point, values in after.items():
        if point in before and values.shape == before[point].shape == noise.shape:
            change = values - before[point]
            weight = float((change * noise).sum() / noise.square().sum())
            if abs(weight) > 0.01 and (change - weight * noise).norm() < 0.05 * change.norm():
                return ResidualConnection(point, weight)
    return None


@dataclass(frozen=True)
class SmoothingMapping:
    """A producer whose output channels can be divided, and the consumers whose inputs must be multiplied to match."""

    producer: str
    consumers: tuple[str, ...]
    channels: torch.Tensor
    """For each input of the consumers, the producer's channel that feeds it. Grouped-query attention repeats them."""
    offset: float = 0.0
    """The producer multiplies by `offset + weight`. Gemma's norms have an offset of 1."""


def mappings_by_block(runner: SequentialRunner) -> list[list[SmoothingMapping]]:
    """The smoothing mappings of each block, with the modules' full names. Blocks that are alike are searched once."""
    by_structure: dict[object, list[SmoothingMapping]] = {}
    mappings = []
    for index, name in enumerate(runner.blocks):
        probe = runner.probe(index)
        structure = _structure_of(runner, index, probe)
        if structure not in by_structure:
            with runner.module_loader.loaded(name, torch.float32) as block:
                by_structure[structure] = _find_mappings(block, partial(runner.peek, index, probe, torch.float32))
        mappings.append([_with_prefix(name, mapping) for mapping in by_structure[structure]])
    return mappings


def _structure_of(runner: SequentialRunner, index: int, probe: Batch) -> object:
    """A key that is equal for blocks that are wired alike."""
    name = runner.blocks[index]
    block = runner.model.get_submodule(name)
    modules = tuple((inner, type(module)) for inner, module in block.named_modules())
    used: tuple[str, ...] = ()
    # Blocks that hold a list of modules, such as adapters, may each use others from it.
    if any(kind is nn.ModuleList and not inner.endswith("experts") for inner, kind in modules):
        with runner.module_loader.loaded(name):
            used = tuple(observe_inputs(block, partial(runner.peek, index, probe)))
    return modules, tuple(parameter.shape for parameter in block.parameters()), used


def _with_prefix(block: str, mapping: SmoothingMapping) -> SmoothingMapping:
    consumers = tuple(f"{block}.{consumer}" for consumer in mapping.consumers)
    return replace(mapping, producer=f"{block}.{mapping.producer}", consumers=consumers)


def _find_mappings(block: nn.Module, run: RunBlock) -> list[SmoothingMapping]:
    """Every mapping that can be smoothed without changing the output of a block, which must be loaded in fp32.

    Each guess is tried by scaling the producer's channels, scaling the consumers back, and running the block.
    """
    inputs = observe_inputs(block, run)
    output = run()
    order = list(inputs)
    mappings = []
    for consumers in shared_inputs(block, inputs):
        before = inputs[consumers[0]]
        nearest_first = order[: order.index(consumers[0])][::-1]
        for producer, span, offset in _guesses(block, nearest_first[:_PRODUCERS_TRIED], before.shape[-1]):
            module = block.get_submodule(producer)
            # Every channel gets a factor of its own, so the factor that arrives at an input tells where it came from.
            factors = torch.ones(len(_outputs_first(module)), device=before.device)
            factors[span] = torch.linspace(1.25, 2, len(factors[span]), device=factors.device)
            with _restoring(module):
                _scale_outputs(module, factors, offset)
                channels = _trace_channels(before, observe_inputs(block, run).get(consumers[0]), factors, span)
                if channels is not None and _can_compensate(block, consumers, factors[channels], run, output):
                    mappings.append(SmoothingMapping(producer, tuple(consumers), channels.cpu(), offset))
                    break
    return mappings


def _guesses(block: nn.Module, producers: list[str], width: int) -> Iterator[tuple[str, slice, float]]:
    """The spans of channels, and the offsets, with which each producer might feed `width` inputs."""
    for name in producers:
        weight = _outputs_first(block.get_submodule(name))
        count = len(weight)
        if width % count == 0:
            yield name, slice(0, count), 0.0
            if weight.dim() == 1:
                yield name, slice(0, count), 1.0
        if weight.dim() == 2 and count > width:  # A fused layer feeds them with its first or its last part.
            yield name, slice(0, width), 0.0
            for repeats in range(1, _MAX_HEAD_REPEATS + 1):
                if width % repeats == 0:
                    yield name, slice(count - width // repeats, count), 0.0


def _outputs_first(module: Any) -> torch.Tensor:
    return matrix(module) if module.weight.dim() == 2 else module.weight


def _scale_outputs(module: Any, factors: torch.Tensor, offset: float) -> None:
    """Multiply the output channels of a norm or a Linear, in place."""
    weight = _outputs_first(module)
    weight.copy_((weight.float() + offset) * (factors if weight.dim() == 1 else factors[:, None]) - offset)
    if getattr(module, "bias", None) is not None:
        module.bias.copy_(module.bias.float() * factors)


def _trace_channels(
    before: torch.Tensor, after: torch.Tensor | None, factors: torch.Tensor, span: slice
) -> torch.Tensor | None:
    """The channel whose factor each input was multiplied by. It is None if anything else happened to the inputs."""
    if after is None or after.shape != before.shape:
        return None
    energy = before.square().sum(0)
    live = energy > 0
    if not live.any():
        return None
    ratios = (after * before).sum(0) / energy
    midpoints = (factors[span][1:] + factors[span][:-1]) / 2
    nearest = span.start + torch.searchsorted(midpoints, ratios.nan_to_num(1.0))
    # An input that was zero throughout shows no factor. It is shifted as most of the others are.
    indices = torch.arange(len(live), device=live.device)
    shifted = indices + (nearest - indices)[live].median()
    channels = torch.where(live, nearest, shifted).clamp(span.start, span.stop - 1)
    return channels if is_close(after, before * factors[channels], _TOLERANCE) else None


def _can_compensate(
    block: nn.Module, consumers: list[str], factors: torch.Tensor, run: RunBlock, output: torch.Tensor
) -> bool:
    """Whether dividing the consumers' columns by `factors` brings the block's `output` back."""
    with ExitStack() as changes:
        for module in map(block.get_submodule, consumers):
            if matrix(module).shape[1] != len(factors):
                return False
            changes.enter_context(_restoring(module))
            matrix(module).div_(factors)
        return is_close(run(), output, _TOLERANCE)


@contextmanager
def _restoring(module: nn.Module) -> Iterator[None]:
    saved = [(parameter, parameter.clone()) for parameter in module.parameters(recurse=False)]
    try:
        yield
    finally:
        for parameter, values in saved:
            parameter.copy_(values)
