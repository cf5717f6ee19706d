"""Dropping whole blocks, and fitting the block before each gap to give what the dropped ones gave.

The fit is a linear map that is folded into that block's output projection, as in Shopkhoev et al., "ReplaceMe" (2025),
arXiv:2505.02819. Here it starts from the MLP's neurons, which are more than its outputs.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, combinations, islice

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
    refitted,
    refusal,
    residual_gain,
)
from workbench.algorithms.cuts.experts import experts_in
from workbench.data.prepare import batches as in_batches
from workbench.errors import ModelError, Notice, some
from workbench.methods.neurons import refit
from workbench.models.block_removal import fixed_blocks, passes_values, require_same_blocks, without_blocks
from workbench.models.experts import Experts
from workbench.models.layers import Layer, is_layer, is_transposed, matrix
from workbench.models.runner import Batch, SequentialRunner, is_close
from workbench.models.skeleton import Skeleton
from workbench.recipe.modifiers import DepthPruningModifier, Modifier
from workbench.samples import Sample, Samples

SURVEY_TOKENS, _SURVEY_LENGTH = 1024, 128
_LOGIT_TOKENS = 64
_TRIAL_TOKENS = 8192
"""A choice of blocks is tried with a fit on so many."""
_MOST_TRIES = 40
_PASSES_VALUES = "its blocks pass more than hidden states to each other"

Weights = Iterator[tuple[str, torch.Tensor]]


def damage_without(
    runner: SequentialRunner, samples: Sequence[Sample], choices: Sequence[set[int]], tick: Callable[[], None]
) -> list[float]:
    """How far the outputs move without each choice of blocks. All go through the model together, block by block."""
    started = {frozenset[int](): [runner.start(each) for each in _some_of(samples, SURVEY_TOKENS, _SURVEY_LENGTH)]}
    for index, name in enumerate(runner.blocks):
        tick()
        ahead = {}
        with runner.module_loader.loaded(name):
            # Choices that have skipped the same blocks so far share their activations.
            for skipped in {frozenset(x for x in choice if x <= index) for choice in [set(), *choices]}:
                ahead[skipped] = [replace(batch) for batch in started[skipped - {index}]]
                for batch in () if index in skipped else ahead[skipped]:
                    batch.hidden = runner.run(index, batch)
        started = ahead

    return _damage(runner, started[frozenset()], [started[frozenset(choice)] for choice in choices], tick)


def _damage(
    runner: SequentialRunner, original: list[Batch], others: list[list[Batch]], tick: Callable[[], None]
) -> list[float]:
    """How far each of the `others` ends up from the `original`. All have passed the last block."""
    totals, positions = torch.zeros(len(others), device=runner.device), 0
    with runner.keeping_head():
        for number, batch in enumerate(original):
            rows, length = batch.samples.ids.shape
            step = max(_LOGIT_TOKENS // rows, 1) if runner.task.is_per_token else None
            for span in [slice(x, x + step) for x in range(0, length, step)] if step else [slice(None)]:
                tick()
                expected = runner.logits(batch, span).float()
                positions += expected[..., 0].numel()
                for place, other in enumerate(others):
                    totals[place] += runner.task.divergence(expected, runner.logits(other[number], span).float()).sum()
    return (totals / positions).nan_to_num(nan=1e9).clamp(0, 1e9).tolist()


def _some_of(samples: Sequence[Sample], tokens: int, length: int | None = None) -> list[Samples]:
    """Batches of about so many tokens from all over the data, each sample cut to `length`."""
    cut = [x if x.extras else Sample(x.ids[:length]) for x in samples]
    count = math.ceil(tokens * len(cut) / max(sum(map(len, cut)), 1))
    return in_batches(cut[:: max(len(cut) // max(count, 1), 1)][:count], None, SURVEY_TOKENS)


@dataclass(frozen=True, eq=False)
class Depth(Cut[DepthPruningModifier]):
    keeps_pattern: bool = False
    """Whether the kinds of block must recur as they did, since the runtime takes no list of them."""

    passes, follows_source = 4, True

    @cached_property
    def _named(self) -> set[int]:
        named = set()
        for given in self.modifier.drop or ():
            found = [given] * (0 <= given < len(self.blocks)) if isinstance(given, int) else self._numbers([given])
            if not found:
                span = f"0 to {len(self.blocks) - 1}"
                raise ModelError(
                    f"{given!r} under drop is no block. They are {span}, with names such as {self.blocks[0]}."
                )
            named.update(found)
        return named

    def _numbers(self, patterns: Sequence[str]) -> list[int]:
        names = set(self.names(patterns))
        return [index for index, name in enumerate(self.blocks) if name in names]

    @cached_property
    def _count(self) -> int:
        share = self.modifier.sparsity
        return len(self._named) if share is None else int(share * len(self.blocks) + 0.5)

    @cached_property
    def _candidates(self) -> list[int]:
        """The first block stays unless it is named, since there is none before it to stand in."""
        spared = {0, *self._numbers(self.modifier.ignore or ()), *fixed_blocks(self.source), *self._named}
        return [index for index in range(len(self.blocks)) if index not in spared]

    def check(self, recipe: Sequence[Modifier], skeleton: Skeleton, layers: Sequence[Layer]) -> list[Notice]:
        total, count, named = len(self.blocks), self._count, self._named
        if skeleton.model.config.is_encoder_decoder:
            raise refusal(skeleton, "it has an encoder and a decoder. Use WidthPruningModifier")
        if passes_values(skeleton):
            raise refusal(skeleton, _PASSES_VALUES)
        if both := named.intersection(self._numbers(self.modifier.ignore or ())):
            raise ModelError(f"block {min(both)} is under both drop and ignore. Take it out of one.")
        if fixed := named.intersection(fixed_blocks(skeleton)):
            raise refusal(skeleton, f"block {min(fixed)} takes in what a tower gives")
        if not 0 < count < total:
            raise ModelError(f"that drops {count} of the {total} blocks. Drop from 1 to {total - 1}.")
        if count > len(named) + len(self._candidates) and (fixed := fixed_blocks(skeleton)):
            raise refusal(skeleton, f"{len(fixed)} of its {total} blocks take in what a tower gives. Drop fewer")
        if not len(named) <= count <= len(named) + len(self._candidates):
            raise ModelError(
                f"sparsity drops {count} of the {total} blocks, but drop names {len(named)}, and "
                f"{len(self._candidates)} others may go. Change one of them, or shorten ignore."
            )
        return super().check(recipe, skeleton, layers)

    @cached_property
    def _likely(self) -> Set[int]:
        """A choice for the plan. The blocks that matter least are usually in the later middle."""
        count, middle = self._count - len(self._named), 0.7 * len(self.blocks)
        ranked = sorted(self._candidates, key=lambda index: abs(index - middle))
        runs = (range(x, x + count) for x in ranked if set(ranked).issuperset(range(x, x + count)))
        if isinstance(
            found := self._expressible(chain(runs, islice(combinations(ranked, count), _MOST_TRIES))), ModelError
        ):
            raise refusal(self.source, f"{found}. Another number of blocks may suit its pattern")
        return found

    def _expressible(self, choices: Iterable[Iterable[int]]) -> Set[int] | ModelError:
        """The first choice that the config can describe, with the named blocks; or else why it cannot."""
        faults = [ModelError("there is no block to choose")]
        for choice in dict.fromkeys(map(frozenset, choices)):
            try:
                require_same_blocks(self.source, self._named | choice, self.keeps_pattern)
                return choice | self._named
            except ModelError as error:
                faults.append(error)
        return faults[min(1, len(faults) - 1)]

    def _dropped(self, decisions: Decisions) -> Set[int]:
        return set(decisions["dropped:"].read().tolist()) if "dropped:" in decisions else self._likely

    def view(self, decisions: Decisions) -> Skeleton:
        source, dropped = self.source, self._dropped(decisions)
        before = tuple(f"{self.blocks[index - 1]}." for index in dropped if index)
        names = (name for name in source.keys if name.startswith(before))
        tensors = {name: refitted(decisions, name, source.tensor(name)) for name in names}
        try:
            return without_blocks(source, dropped, tensors)
        except ModelError as error:
            raise refusal(source, error) from None

    def survey(self, runner: SequentialRunner, samples: Sequence[Sample], tick: Callable[[], None]) -> Decision:
        """It tries the blocks that each matter least, and the neighbours that together do, which fit best."""
        if runner.passes_values:
            raise refusal(self.source, _PASSES_VALUES)
        total, count = len(self.blocks), self._count - len(self._named)
        # A block that text skips is there for images.
        free = {index for index in self._candidates if index in runner.probe(index).calls}
        runs = [set(range(x, x + count)) for x in free if count > 1 and free.issuperset(range(x, x + count))]
        choices = [*({index} for index in range(total)), *(self._named | run for run in runs)]
        damage = damage_without(runner, samples, choices, tick)
        scores, ranked = damage[:total], sorted(free, key=damage.__getitem__)
        least = (frozenset(x) for size in range(count, len(ranked) + 1) for x in combinations(ranked[:size], count))
        ranked_runs = [runs[place] for place in sorted(range(len(runs)), key=lambda place: damage[total + place])]
        found = (self._expressible(each) for each in (ranked_runs, islice(least, 4 * _MOST_TRIES)))
        finalists: list[Set[int]] = list(
            dict.fromkeys(frozenset(x) for x in found if not isinstance(x, ModelError))
        ) or [self._likely]
        dropped = finalists[0]
        if len(finalists) > 1:
            dropped = min(finalists, key=lambda choice: self._damage_after_fit(runner, samples, choice, tick))
        self._require_same_outputs(runner, dropped)
        return {"dropped:": torch.tensor(sorted(dropped)), "scores:": torch.tensor(scores)}

    def survey_tokens(self) -> int:
        return 2 * len(self.blocks) * SURVEY_TOKENS + 3 * _TRIAL_TOKENS

    def _damage_after_fit(
        self, runner: SequentialRunner, samples: Sequence[Sample], dropped: Set[int], tick: Callable[[], None]
    ) -> float:
        """It fits on some of the samples, and measures on others."""
        fitted = _some_of(samples[1::2] or samples, _TRIAL_TOKENS)
        source = [runner.start(each) for each in (*fitted, *_some_of(samples[::2], SURVEY_TOKENS, _SURVEY_LENGTH))]
        cut, first = source, len(fitted)

        def through(index: int, batches: list[Batch]) -> list[Batch]:
            tick()
            return [replace(batch, hidden=runner.peek(index, batch)) for batch in batches]

        for span in self._all_spans(dropped):
            is_same, kept = cut is source and len(span) == 1 and span.start not in dropped, span.start not in dropped
            for index in span:
                with runner.module_loader.loaded(self.blocks[index]):
                    source = through(index, source)
            if kept and not is_same:
                with runner.module_loader.loaded(self.blocks[span.start]):
                    pairs = [(batch, target.hidden) for batch, target in zip(cut[:first], source, strict=False)]
                    for name, values in (len(span) > 1 and self._fit(runner, span.start, partial(iter, pairs))) or ():
                        runner.model.get_parameter(name).copy_(values)
                    cut = through(span.start, cut)
            cut = source if is_same else cut
            if span.stop > max(dropped):  # Nothing more is fitted.
                source, cut, first = source[first:], cut[first:], 0
        return _damage(runner, source, [cut], tick)[0]

    def _require_same_outputs(self, runner: SequentialRunner, dropped: Set[int]) -> None:
        """A class may use a block's number in ways that only running it shows."""
        batch = runner.probe(0)
        for index, name in enumerate(runner.blocks):
            if index not in dropped:
                with runner.module_loader.loaded(name):
                    batch.hidden = runner.run(index, batch)
        samples = [Sample(batch.samples.ids[0], batch.samples.extras)]
        cut = SequentialRunner(
            without_blocks(self.source, dropped, {}), runner.device, runner.module_loader.dtype, samples
        )
        if not is_close(cut.probe_logits(), runner.logits(batch).float().cpu(), 0.01):
            raise refusal(self.source, "its blocks compute something else under other numbers")

    def _all_spans(self, dropped: Set[int]) -> list[range]:
        """Each kept block with the dropped ones after it, after any that are dropped before all."""
        starts = [index for index in range(len(self.blocks)) if index not in dropped or not index]
        return list(map(range, starts, [*starts[1:], len(self.blocks)]))

    def spans(self, decisions: Decisions) -> list[range]:
        dropped = self._dropped(decisions)
        return [span for span in self._all_spans(dropped) if span.start < max(dropped) and span.start not in dropped]

    def decide(
        self, runner: SequentialRunner, span: range, batches: Batches, decisions: Decisions, tell: Callable[[str], None]
    ) -> Decision:
        if len(span) == 1:
            return {}
        if (weights := self._fit(runner, span.start, batches)) is None:
            tell("A norm follows this model's MLPs, so no block can stand in for the dropped ones. Distil the result.")
            return {}
        return {f"weight:{name}": x.to("cpu", self.source.tensor(name).dtype).contiguous() for name, x in weights}

    def _fit(self, runner: SequentialRunner, index: int, batches: Batches) -> Weights | None:
        """The new values of a loaded block's parameters, or None if no linear map can be folded into it."""
        writers = self._writers(runner, index)
        fit = _fit_mixture if experts_in(runner.module_loader.skeleton, self.blocks[index]) else _fit_projection
        return fit(runner, index, writers, batches) if writers else None

    def _writers(self, runner: SequentialRunner, index: int) -> dict[str, nn.Module]:
        """The modules that end a block's MLP: its last projection or, in a mixture, the routed and shared experts."""
        name, width = self.blocks[index], runner.model.config.get_text_config().hidden_size
        experts = experts_in(runner.module_loader.skeleton, name)
        mixtures = tuple(f"{each.rpartition('.')[0]}." for each in experts)
        layers = {
            module: inner
            for inner, module in runner.model.get_submodule(name).named_modules(prefix=name)
            if is_layer(module)
            and len(matrix(module)) == width
            and not inner.startswith(tuple(f"{x}." for x in experts))
        }
        called: list[nn.Module] = []
        with hooked({module: lambda _, module=module: called.append(module) for module in layers}):
            runner.output(index, runner.probe(index))
        if not experts:
            return {layers[module]: module for module in called[-1:]}
        shared = [x for x in called if layers[x].startswith(mixtures) and "shared" in layers[x]]
        last_of_each = {layers[module].rpartition(".")[0]: module for module in shared}
        return experts | {layers[module]: module for module in last_of_each.values()}

    def result(self, decisions: Decisions) -> CutResult:
        words = f"{len(self.blocks)} to {len(self.blocks) - self._count} blocks"
        if not decisions and self._count > len(self._named):
            return CutResult(self.method, words)
        dropped = sorted(self._dropped(decisions))
        scores = dict(zip(self.blocks, decisions["scores:"].read().tolist(), strict=True)) if decisions else {}
        words += f", without {some(map(str, dropped), 24)}"
        return CutResult(self.method, words, [self.blocks[index] for index in dropped], scores)

    def working_bytes(self) -> int:
        hidden = self.source.model.config.get_text_config().hidden_size
        block = self.source.model.get_submodule(self.blocks[-1])
        widest = max((matrix(module).shape[1] for module in block.modules() if is_layer(module)), default=hidden)
        widest = hidden if experts_in(self.source, self.blocks[-1]) else widest
        return 4 * (
            3 * widest**2 + 4 * widest * hidden + 2 * (len(self.blocks) * SURVEY_TOKENS + _TRIAL_TOKENS) * hidden
        )


def _fit_projection(
    runner: SequentialRunner, index: int, writers: dict[str, nn.Module], batches: Batches
) -> Weights | None:
    ((name, layer),) = writers.items()
    if not (gain := residual_gain(runner, index, layer)):
        return None
    sums, inputs = Regression(matrix(layer).shape[1], runner.device), list[torch.Tensor]()
    with hooked(inputs={layer: inputs.append}):
        for batch, target in batches():
            output = runner.output(index, batch)
            if inputs and target is not None:
                sums.add_block(inputs.pop(), output, target, gain)
    _, weight = refit(matrix(layer), sums.gram, sums.products, sums.tokens)
    return iter([(f"{name}.weight", weight.T if is_transposed(layer) else weight)])


def _fit_mixture(
    runner: SequentialRunner, index: int, writers: dict[str, nn.Module], batches: Batches
) -> Weights | None:
    """One map of the mixture's output goes into every expert, since few tokens reach any one of them."""

    def output(batch: Batch, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        with hooked(dict.fromkeys(writers.values(), change)):
            return runner.output(index, batch).float()

    probe, width = runner.probe(index), runner.model.config.get_text_config().hidden_size
    without, whole, turned = (
        output(probe, x) for x in (torch.zeros_like, lambda x: 64 * x, lambda x: -128 * x.flip(-1))
    )
    is_linear = all(writer.is_linear for writer in writers.values() if isinstance(writer, Experts))
    if (
        not is_linear
        or whole.shape[-1] != width
        or not is_close(turned - without, -2 * (whole - without).flip(-1), 0.1)
    ):
        return None
    sums = Regression(width, runner.device)
    for batch, target in batches():
        assert target is not None
        whole = runner.output(index, batch).float()
        sums.add_block(whole - output(batch, torch.zeros_like), whole, target, 1.0)
    _, mapping = refit(torch.eye(width, device=runner.device), sums.gram, sums.products, sums.tokens)

    def folded() -> Weights:
        for name, writer in writers.items():
            layers = [name]
            if isinstance(writer, Experts):
                layers = [f"{name}.{number}.{writer.layer_names[-1]}" for number in range(writer.count)]
                if (biases := getattr(writer, "down_proj_bias", None)) is not None:
                    yield f"{name}.down_proj_bias", biases.float() @ mapping.T
            for layer in layers:
                for part, values in runner.model.get_submodule(layer).named_parameters():
                    yield f"{layer}.{part}", mapping @ values.float()

    return folded()
