"""The pairs that every block of a model has, found once for each way in which blocks are wired."""

from dataclasses import replace
from functools import partial

import torch
from torch import nn

from workbench.models.walk import Batch, Walk
from workbench.models.wiring import Pair, find_pairs, observe_inputs


def pairs_by_block(walk: Walk) -> list[list[Pair]]:
    """With the modules' full names."""
    known: dict[object, list[Pair]] = {}
    probe, found = walk.probe(), []
    for index, name in enumerate(walk.blocks):
        if (build := _build_of(walk, index, probe)) not in known:
            with walk.residency.loaded(name, torch.float32) as block:
                known[build] = find_pairs(block, partial(walk.peek, index, probe, torch.float32))
        found.append([_within(name, pair) for pair in known[build]])
    return found


def _within(block: str, pair: Pair) -> Pair:
    consumers = tuple(f"{block}.{consumer}" for consumer in pair.consumers)
    return replace(pair, producer=f"{block}.{pair.producer}", consumers=consumers)


def _build_of(walk: Walk, index: int, probe: Batch) -> object:
    """Equal for blocks that are wired alike. Those that hold a list of modules may each use others from it."""
    name = walk.blocks[index]
    block = walk.model.get_submodule(name)
    modules = tuple((inner, type(module)) for inner, module in block.named_modules())
    used: list[str] = []
    if any(kind is nn.ModuleList and not inner.endswith("experts") for inner, kind in modules):
        with walk.residency.loaded(name):
            used += observe_inputs(block, partial(walk.peek, index, probe))
    return modules, tuple(parameter.shape for parameter in block.parameters()), tuple(used)
