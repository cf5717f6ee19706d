"""GPTQ: round column by column, and let the later columns make up for each error. `methods.gptq` has the maths.

Frantar et al., "GPTQ" (2022), arXiv:2210.17323.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from workbench.algorithms.base import Cost, LayerState, Needs, Quantizer, to_nearest
from workbench.errors import Notice
from workbench.methods.block_gptq import as_block_grid, block_factor, block_gptq
from workbench.methods.gptq import Stack, gptq, rounding_factor
from workbench.methods.grid import BlockGrid, Scales
from workbench.methods.hessian import Factor
from workbench.methods.scales import find_scales
from workbench.recipe.modifiers import GPTQModifier
from workbench.recipe.schemes import Scheme

REORDERED_GROUPS = "actorder: group runs as actorder: weight, because today's readers reject reordered groups."


class GPTQ(Quantizer[GPTQModifier]):
    batches_experts = uses_kernel = True

    @property
    def needs(self) -> Needs:
        follows = self.level.follows_original
        return Needs(every_token=self.level.every_token, teacher=follows, fisher=follows, whole_layer=False)

    @property
    def cost(self) -> Cost:
        return Cost(hessian_products=2, weight_copies=6)

    def notices(self, scheme: Scheme) -> Iterator[Notice]:
        if self.modifier.actorder in ("group", "dynamic"):
            yield Notice("warning", REORDERED_GROUPS, field="actorder")

    def solve(self, layers: Sequence[LayerState]) -> list[LayerState]:
        """Layers that share an input are stacked into one matrix, and stacks of one shape are solved as a batch."""
        solved = list(map(self._in_blocks, layers))
        batches: dict[object, list[tuple[list[int], Stack]]] = defaultdict(list)
        for members in self._by_shared_input(solved):
            if factor := self._factor(solved[members[0]]):
                for number in members:
                    layer = self._with_first_scales(solved[number], factor)
                    solved[number] = layer.dampened(self.modifier.dampening_frac, factor)
                stack = self._stack([solved[number] for number in members], factor)
                batches[_batch_key(stack)].append((members, stack))
            else:
                for number in members:
                    solved[number] = to_nearest(self.with_scales(layers[number]).falling_back(self.method, "rtn"))

        for batch in batches.values():
            for (members, _), results in zip(batch, self._swept([stack for _, stack in batch]), strict=True):
                for number, (weight, scales) in zip(members, results, strict=True):
                    grid = layers[number].grid or scales.grid
                    solved[number] = replace(
                        solved[number], weight=weight, grid=grid, scales=replace(scales, grid=grid)
                    )
        return solved

    def _in_blocks(self, layer: LayerState) -> LayerState:
        """The layer on a grid of blocks, if its scales are to be searched during the sweep."""
        grid, args = layer.grid, layer.args
        if not (self.level.searches_in_sweep and grid and args):
            return layer
        if args.observer or layer.scales or layer.zeros() is not None:
            return layer
        return replace(layer, grid=as_block_grid(grid, layer.weight.shape[1]) or grid)

    def _with_first_scales(self, layer: LayerState, factor: Factor) -> LayerState:
        """On a grid of blocks the sweep does the search, and needs only the ranges beforehand."""
        if isinstance(layer.grid, BlockGrid):
            return replace(layer, scales=find_scales(layer.weight, layer.grid))
        return self.with_scales(layer, factor.stiffness[factor.order.argsort()])

    def _swept(self, stacks: list[Stack]) -> list[list[tuple[torch.Tensor, Scales]]]:
        if isinstance(stacks[0].scales[0].grid, BlockGrid):
            return block_gptq(stacks, self.level)
        rounded = zip(gptq(stacks, self.level.descent_passes, self.level.stages), stacks, strict=True)
        return [list(zip(weights, stack.scales, strict=True)) for weights, stack in rounded]

    def _by_shared_input(self, layers: Sequence[LayerState]) -> list[list[int]]:
        groups: dict[object, list[int]] = defaultdict(list)
        for number, layer in enumerate(layers):
            groups[layer.inputs, layer.grid, self._orders_by_activation(layer)].append(number)
        return list(groups.values())

    def _orders_by_activation(self, layer: LayerState) -> bool:
        """The scheme's `actorder` goes before the modifier's."""
        if layer.args and "actorder" in layer.args.model_fields_set:
            return layer.args.actorder is not None
        return self.modifier.actorder is not None

    def _factor(self, layer: LayerState) -> Factor | None:
        settings = self.modifier.dampening_frac, self._orders_by_activation(layer)
        if isinstance(grid := layer.grid, BlockGrid):
            return layer.from_hessian(("gptq", settings, grid.width), lambda H: block_factor(H, *settings, grid.width))
        return layer.from_hessian(("gptq", settings), lambda hessian: rounding_factor(hessian, *settings))

    def _stack(self, layers: Sequence[LayerState], factor: Factor) -> Stack:
        return Stack(
            weights=[layer.weight for layer in layers],
            scales=[layer.scales for layer in layers if layer.scales],
            zeros=[layer.zeros() for layer in layers],
            factor=factor,
            fishers=[layer.fisher if self.needs.fisher else None for layer in layers],
        )


def _batch_key(stack: Stack) -> object:
    """A stack with output Fishers is solved alone."""
    if any(stack.fishers):
        return id(stack)
    return sum(map(len, stack.weights)), len(stack.factor.H), stack.scales[0].grid
