"""Removing MLP neurons by their cost after a least-squares refit of the output projection, which is then applied.

Where that projection adds straight to the residual stream, the refit also makes up for the blocks before it.
"""

import inspect
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from workbench.algorithms.cuts.base import (
    Batches,
    Cut,
    CutResult,
    Decision,
    Decisions,
    Regression,
    hooked,
    kept_of,
    noise_like,
    refitted,
    refusal,
    relative_weights,
    residual_gain,
)
from workbench.algorithms.cuts.mlp_tuning import MOST_TOKENS, Examples, tuned
from workbench.errors import ModelError, Notice
from workbench.methods.neurons import refit
from workbench.models.experts import Experts, watching
from workbench.models.layers import Layer, is_layer, is_transposed, matrix
from workbench.models.reshaped import changed_shapes, empty_like, reshaped, selected, text_settings
from workbench.models.runner import SequentialRunner, is_close
from workbench.models.skeleton import Skeleton
from workbench.recipe.modifiers import Modifier, WidthPruningModifier
from workbench.storage.lazy import LazyTensor, Spec, computed

_WIDTH = re.compile(
    r".*(intermediate(_size|_dim)?(_mlp)?|(ffn|ff|mlp)(_hidden)?_(dim|size))|n_inner|d_ff|dff|hidden_dim"
)
_PROBE_WIDTH = 24
_LEAST_MULTIPLE, _ROUNDER = 8, (16, 32, 64, 128, 256)
_LEEWAY = 0.01
"""For a rounder width, the share that is removed may be off by so much."""


@dataclass(frozen=True)
class MLP:
    """Layers whose outputs are the neurons, and the layer that reads those."""

    inputs: tuple[str, ...]
    output: str
    width: int
    setting: str
    """That of the config which decides its width."""
    expert: tuple[str, int] | None = None
    """The module of experts that it is in, and its number there."""


def find_mlps(skeleton: Skeleton, blocks: Sequence[str]) -> list[MLP]:
    """They are the layers whose shapes follow one of the config's widths."""
    stock, mlps, faults = empty_like(skeleton, {}), [], []
    for setting, value in text_settings(skeleton).items():
        if _WIDTH.fullmatch(setting) and (value is None or (type(value) is int and value > 0)):
            try:
                changes = changed_shapes(stock, empty_like(skeleton, {setting: 2 * (value or _PROBE_WIDTH)}))
                mlps += _mlps_among(skeleton, blocks, setting, changes)
            except ModelError as error:
                faults.append(str(error))
    if not mlps:
        raise refusal(skeleton, next(iter(faults), "no setting of its config is the width of its MLPs"))
    if len({mlp.output for mlp in mlps}) < len(mlps):
        raise refusal(skeleton, "the width of an MLP follows from several settings of its config")
    return mlps


def _mlps_among(skeleton: Skeleton, blocks: Sequence[str], setting: str, changes: dict[str, Any]) -> list[MLP]:
    module, inside = skeleton.model.get_submodule, tuple(f"{block}." for block in blocks)
    mlps, by_parent = [], defaultdict[str, dict[str, bool]](dict)
    for name in dict.fromkeys(name.rpartition(".")[0] for name in changes):
        old, new = changes.get(f"{name}.weight", (None, None))
        if name.startswith(inside) and isinstance(experts := module(name), Experts):
            for index in range(experts.count):
                *inputs, output = (f"{name}.{index}.{part}" for part in experts.layer_names)
                mlps.append(MLP(tuple(inputs), output, matrix(module(output)).shape[1], setting, (name, index)))
        elif (
            name.startswith(inside)
            and is_layer(module(name))
            and old
            and new
            and (old[0] == new[0]) != (old[1] == new[1])
        ):
            by_parent[name.rpartition(".")[0]][name] = (old[0] == new[0]) != is_transposed(module(name))
        else:
            raise ModelError(f"{name} depends on {setting}, but is no layer into or out of an MLP")

    inputs = []  # BERT and its kin have an MLP's two halves in modules of their own.
    for is_output in by_parent.values():
        inputs += [name for name in is_output if not is_output[name]]
        for output in filter(is_output.get, is_output):
            width = matrix(module(output)).shape[1]
            if not inputs or any(len(matrix(module(name))) not in (width, 2 * width) for name in inputs):
                raise ModelError(f"the inputs of {output} are not the outputs of an MLP's other layers")
            mlps.append(MLP(tuple(inputs), output, width, setting))
            inputs = []
    if inputs:
        raise ModelError(f"{inputs[0]} depends on {setting}, but no layer reads its outputs")
    return mlps


@dataclass(frozen=True, eq=False)
class Width(Cut[WidthPruningModifier]):
    multiple_for: Callable[[MLP], int] = field(default=lambda mlp: 1)
    """What the later steps and the runtime need an MLP's width to be a multiple of."""

    passes, follows_source = 7, True

    @cached_property
    def _mlps(self) -> list[MLP]:
        ignored, by_setting = set(self.names(self.modifier.ignore or ())), defaultdict(list)
        for mlp in find_mlps(self.source, self.blocks):
            by_setting[mlp.setting].append(mlp)
        cut = []
        for setting, mlps in by_setting.items():
            spared = [mlp for mlp in mlps if not ignored.isdisjoint((*mlp.inputs, mlp.output))]
            if 0 < len(spared) < len(mlps):
                raise ModelError(
                    f"ignore spares {spared[0].output}, but {setting} gives {len(mlps)} MLPs one width. Ignore all "
                    "of them, or none."
                )
            cut += [] if spared else mlps
        if not cut:
            raise ModelError("ignore spares every MLP. Shorten it.")
        return cut

    @cached_property
    def _sizes(self) -> dict[str, tuple[int, int]]:
        """The value of each of the config's widths, before and after."""
        sizes, settings, share = {}, text_settings(self.source), self.modifier.sparsity
        for setting in dict.fromkeys(mlp.setting for mlp in self._mlps):
            mlps = [mlp for mlp in self._mlps if mlp.setting == setting]
            before = settings[setting] or mlps[0].width
            if odd := [mlp for mlp in mlps if mlp.width % before]:
                raise refusal(self.source, f"the width of {odd[0].output} is no multiple of its {setting}")
            needed = math.lcm(self.modifier.multiple_of or _LEAST_MULTIPLE, *map(self.multiple_for, mlps))
            wanted, multiple = before * (1 - share), needed
            for rounder in () if self.modifier.multiple_of else _ROUNDER:
                if abs(round(wanted / (step := math.lcm(needed, rounder))) * step - wanted) <= _LEEWAY * before:
                    multiple = step if round(wanted / step) * step < before else multiple
            if not 0 < (after := round(wanted / multiple) * multiple) < before:
                remedy = (
                    f"Make sparsity about {1 - (before - 1) // needed * needed / before:.2g}"
                    if needed < before
                    else "Drop the step"
                )
                raise ModelError(
                    f"{setting} is {before:,} and must stay a multiple of {needed}, so sparsity {share:g} would make "
                    f"it {after:,}. {remedy}, or quantize in smaller groups."
                )
            sizes[setting] = before, after
        return sizes

    def _kept(self, mlp: MLP) -> int:
        before, after = self._sizes[mlp.setting]
        return mlp.width // before * after

    def check(self, recipe: Sequence[Modifier], skeleton: Skeleton, layers: Sequence[Layer]) -> list[Notice]:
        notices = super().check(recipe, skeleton, layers)
        for setting, (before, after) in self._sizes.items():
            if abs(1 - after / before - self.modifier.sparsity) > 2 * _LEEWAY:
                message = f"{setting} goes from {before:,} to {after:,}, which removes {1 - after / before:.0%}."
                notices.append(Notice("note", f"{message} No nearer width suits the kernels.", field="sparsity"))
        return notices

    def view(self, decisions: Decisions) -> Skeleton:
        source = self.source
        tensors: dict[str, LazyTensor | None] = {}

        def rows(mlp: MLP, layer: str) -> torch.Tensor:
            halves = len(matrix(source.model.get_submodule(layer))) // mlp.width
            return kept_of(decisions, layer, halves * self._kept(mlp))

        for mlp in self._mlps:
            count, output = self._kept(mlp), source.model.get_submodule(mlp.output)
            for layer in mlp.inputs:
                module = source.model.get_submodule(layer)
                size, indices = len(matrix(module)) // mlp.width * count, partial(rows, mlp, layer)
                for part, axis in {"weight": int(is_transposed(module)), "bias": 0}.items():
                    if (name := f"{layer}.{part}") in source.keys:
                        tensors[name] = refitted(decisions, name, selected(source.tensor(name), axis, size, indices))
            name, indices = f"{mlp.output}.weight", partial(kept_of, decisions, mlp.output, count)
            sliced = selected(source.tensor(name), int(not is_transposed(output)), count, indices)
            tensors[name] = refitted(decisions, name, sliced)
        for experts in dict.fromkeys(mlp.expert[0] for mlp in self._mlps if mlp.expert):
            mlps = [mlp for mlp in self._mlps if mlp.expert and mlp.expert[0] == experts]
            for name in {f"{experts}.gate_up_proj_bias", f"{experts}.up_proj_bias"} & source.keys.keys():
                tensors[name] = _biases(source.tensor(name), mlps, self._kept(mlps[0]), rows)
        try:
            return reshaped(source, {setting: after for setting, (_, after) in self._sizes.items()}, tensors)
        except ModelError as error:
            raise refusal(source, error) from None

    def weighed_layers(self) -> list[str]:
        return [mlp.output for mlp in self._mlps]

    def decide(
        self, runner: SequentialRunner, span: range, batches: Batches, decisions: Decisions, tell: Callable[[str], None]
    ) -> Decision:
        index, module = span.start, runner.model.get_submodule
        mlps = [mlp for mlp in self._mlps if mlp.output.startswith(f"{self.blocks[index]}.")]
        if not mlps:
            return {}
        if len(mlps) == 1 and not mlps[0].expert:
            sums, examples = _observe_alone(runner, index, mlps[0], batches)
        else:
            sums, examples = _observe_each(runner, index, mlps, batches), Examples()

        decision, layouts = dict[str, torch.Tensor](), dict[object, bool]()
        for mlp in mlps:
            seen, layer = sums.pop(mlp), module(mlp.output)
            if not seen.tokens:
                tell("No calibration token reached some MLPs, so those lose the neurons with the smallest weights.")
            losses = found.read().to(runner.device) if (found := decisions.get(f"losses:{mlp.output}")) else None
            kept, weight = refit(matrix(layer), seen.gram, seen.products, seen.tokens, self._kept(mlp), losses)
            del seen
            if (kind := mlp.expert[0] if mlp.expert else mlp) not in layouts:
                layouts[kind] = self._is_interleaved(runner, index, mlp)
            rows = {name: _rows(module(name), kept.cpu(), mlp.width, layouts[kind]) for name in mlp.inputs}
            decision |= {f"kept:{name}": x.to("cpu", copy=True) for name, x in (rows | {mlp.output: kept}).items()}
            matrices = {mlp.output: weight}
            if examples.are_enough:
                matrices = _tuned_matrices(runner, mlp, weight, kept, rows, examples) or matrices
            for name, values in matrices.items():
                values, dtype = (
                    values.T if is_transposed(module(name)) else values,
                    self.source.tensor(f"{name}.weight").dtype,
                )
                decision[f"weight:{name}.weight"] = values.to("cpu", dtype).contiguous()
        return decision

    def _is_interleaved(self, runner: SequentialRunner, index: int, mlp: MLP) -> bool:
        """Finds how a fused layer lays out its gates and values: noise in some neurons' rows must reach no other."""
        module, quiet = runner.model.get_submodule, torch.arange(mlp.width, device="cpu") >= mlp.width // 3
        noisy = (~quiet).nonzero()[:, 0]

        def neurons(is_interleaved: bool | None) -> torch.Tensor:
            def disturb(layer: nn.Module, output: torch.Tensor) -> torch.Tensor:
                rows = _rows(layer, noisy, mlp.width, bool(is_interleaved)).to(output.device)
                return output.index_add(-1, rows, noise_like(output[..., rows]) * (is_interleaved is not None))

            seen: list[torch.Tensor] = []
            layers = [module(name) for name in mlp.inputs]
            with hooked({layer: partial(disturb, layer) for layer in layers}, {module(mlp.output): seen.append}):
                if mlp.expert:
                    weight = layers[0].weight
                    module(mlp.expert[0]).run_one(mlp.expert[1], noise_like(weight[:2]))
                else:
                    runner.output(index, runner.probe(index))
            return seen[0][..., quiet.to(seen[0].device)] if seen else torch.empty(0)

        plain = neurons(None)
        for is_interleaved in (False, True):
            if neurons(is_interleaved).equal(plain):
                return is_interleaved
        raise refusal(self.source, f"the neurons that {mlp.output} reads depend on each other")

    def result(self, decisions: Decisions) -> CutResult:
        parts = [f"{setting} {before:,} to {after:,}" for setting, (before, after) in self._sizes.items()]
        return CutResult(self.method, ", ".join(parts))

    def working_bytes(self) -> int:
        by_block = defaultdict[str, list[int]](list)
        for mlp in self._mlps:
            by_block[next(x for x in self.blocks if mlp.output.startswith(f"{x}."))].append(mlp.width)
        hidden = self.source.model.config.get_text_config().hidden_size
        # Beside the sums, a solve has a factor and an inverse, and some copies of the weights.
        solve = max(sum(x * x for x in own) + 2 * max(own) ** 2 + 4 * max(own) * hidden for own in by_block.values())
        alone = max((own[0] for own in by_block.values() if len(own) == 1), default=0)
        # Three matrices are tuned, each with a copy, a gradient and two moments.
        return 4 * (max(solve, 15 * alone * hidden) + 2 * MOST_TOKENS * hidden * bool(alone))


def _observe_each(runner: SequentialRunner, index: int, mlps: list[MLP], batches: Batches) -> dict[MLP, Regression]:
    """Each MLP of a block is to give what it gave. An expert's tokens count by their gates."""
    module, sums = runner.model.get_submodule, {mlp: Regression(mlp.width, runner.device) for mlp in mlps}
    neurons, by_expert = dict[MLP, torch.Tensor](), {mlp.expert: mlp for mlp in mlps if mlp.expert}

    def add_routed(experts: str, number: int, _: torch.Tensor, gates: torch.Tensor) -> None:
        sums[by_expert[experts, number]].add(neurons.pop(by_expert[experts, number]), gates)

    watchers = {module(x.output): partial(neurons.__setitem__, x) if x.expert else sums[x].add for x in mlps}
    with hooked(inputs=watchers), ExitStack() as hooks:
        for experts in dict.fromkeys(name for name, _ in by_expert):
            hooks.enter_context(watching(module(experts), partial(add_routed, experts)))
        for batch, _ in batches():
            runner.output(index, batch)
    return sums


def _observe_alone(
    runner: SequentialRunner, index: int, mlp: MLP, batches: Batches
) -> tuple[dict[MLP, Regression], Examples]:
    """A block's only MLP is to give what the source's block does, if it adds straight to that."""
    layer, whole = runner.model.get_submodule(mlp.output), _as_one_module(runner, index, mlp)
    gain, sums, examples = residual_gain(runner, index, layer), Regression(mlp.width, runner.device), Examples()
    neurons, own, given = (list[torch.Tensor]() for _ in range(3))
    with hooked({layer: own.append}, {layer: neurons.append} | ({whole: given.append} if whole else {})):
        for batch, target in batches():
            output = runner.output(index, batch)
            while neurons:
                values, written = neurons.pop().flatten(0, -2), own.pop().flatten(0, -2).float()
                wanted = target.to(output.device).flatten(0, -2).float() if gain and target is not None else written
                missing = (wanted - output.flatten(0, -2)) / gain if gain else torch.zeros_like(written)
                weights = relative_weights(wanted)
                count = examples.add(given.pop(), written + missing, weights) if whole else None
                sums.add(values[:count], weights[:count], missing[:count] if gain else None)
    return {mlp: sums}, examples


def _as_one_module(runner: SequentialRunner, index: int, mlp: MLP) -> nn.Module | None:
    """The module that turns one tensor into the output of an MLP's last layer, token by token, if there is one."""
    name, given, written = mlp.output.rpartition(".")[0], list[torch.Tensor](), list[torch.Tensor]()
    whole = runner.model.get_submodule(name)
    takes_one = len(inspect.signature(whole.forward).parameters) == 1
    if not takes_one or any(layer.rpartition(".")[0] != name for layer in mlp.inputs):
        return None
    with (
        whole.register_forward_pre_hook(lambda _, args: given.extend(args)),
        hooked({runner.model.get_submodule(mlp.output): written.append}),
    ):
        runner.output(index, runner.probe(index))
    if len(given) != 1 or len(written) != 1 or given[0].dim() != 3:
        return None
    output = whole(given[0].flip(1))
    is_alike = isinstance(output, torch.Tensor) and output.shape == written[0].shape
    return whole if is_alike and is_close(output.flip(1).float(), written[0].float(), 0.01) else None


def _tuned_matrices(
    runner: SequentialRunner,
    mlp: MLP,
    refitted: torch.Tensor,
    kept: torch.Tensor,
    rows: dict[str, torch.Tensor],
    examples: Examples,
) -> dict[str, torch.Tensor] | None:
    """Those of all its layers, as cut. While they are tuned, the removed neurons stay, and write nothing."""
    module, parent = runner.model.get_submodule, mlp.output.rpartition(".")[0]
    keys = {name: f"{name.removeprefix(f'{parent}.')}.weight" for name in (*mlp.inputs, mlp.output)}

    def turned(name: str, values: torch.Tensor) -> torch.Tensor:
        return values.T if is_transposed(module(name)) else values

    start = {name: matrix(module(name)) for name in mlp.inputs}
    start[mlp.output] = refitted.new_zeros(len(refitted), mlp.width).index_copy_(1, kept, refitted)
    mask = turned(mlp.output, refitted.new_zeros(1, mlp.width).index_fill_(1, kept, 1))
    values = {keys[name]: turned(name, each).contiguous() for name, each in start.items()}
    if (found := tuned(module(parent), values, {keys[mlp.output]: mask}, examples)) is None:
        return None
    whole = {name: turned(name, found[key]) for name, key in keys.items()}
    return {name: x[:, kept] if name == mlp.output else x[rows[name].to(x.device)] for name, x in whole.items()}


def _rows(layer: nn.Module, neurons: torch.Tensor, width: int, is_interleaved: bool) -> torch.Tensor:
    """A layer's outputs for these neurons. A fused layer has two for each."""
    if len(matrix(layer)) == width:
        return neurons
    return (
        torch.stack([2 * neurons, 2 * neurons + 1], 1).flatten()
        if is_interleaved
        else torch.cat([neurons, neurons + width])
    )


def _biases(stored: LazyTensor, mlps: list[MLP], count: int, rows: Callable[[MLP, str], torch.Tensor]) -> LazyTensor:
    """Experts share one tensor of biases, with a row for each that spans all its input layers."""

    def compute() -> torch.Tensor:
        kept = []
        for mlp, biases in zip(mlps, stored.read(), strict=True):
            parts = biases.chunk(len(mlp.inputs))
            kept.append(torch.cat([part[rows(mlp, layer)] for layer, part in zip(mlp.inputs, parts, strict=True)]))
        return torch.stack(kept)

    return computed(Spec((stored.height, stored.width // mlps[0].width * count), stored.dtype), compute)
