"""REAP: removing the experts whose outputs, weighted by their gates, are smallest.

Lasby et al., "REAP the Experts" (2025), arXiv:2510.13999. As in llm-compressor, each block is judged on the outputs of
the pruned blocks before it.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path

import torch

from workbench.algorithms.cuts.base import Batches, Cut, CutResult, Decision, Decisions, kept_of, refusal
from workbench.errors import ModelError, Notice, some
from workbench.models.experts import Experts, watching
from workbench.models.layers import Layer
from workbench.models.reshaped import changed_shapes, deferred, empty_like, reshaped, selected, text_settings
from workbench.models.runner import SequentialRunner
from workbench.models.skeleton import Skeleton
from workbench.recipe.modifiers import Modifier, REAPPruningModifier
from workbench.storage.lazy import LazyTensor
from workbench.units import counted

_COUNT = re.compile(r"(moe_)?(num|n)_(local_|routed_)?experts")
_REPORT = {"count": "tokens", "saliency": "scores"}
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k", "top_k")


def experts_in(skeleton: Skeleton, block: str) -> dict[str, Experts]:
    modules = skeleton.model.get_submodule(block).named_modules(prefix=block)
    return {name: module for name, module in modules if isinstance(module, Experts)}


@contextmanager
def saliency_of(experts: Experts, device: torch.device) -> Iterator[torch.Tensor]:
    """Yields two rows that afterwards have each expert's saliency, and the tokens that it got."""
    totals = torch.zeros(2, experts.count, device=device)

    def add(index: int, outputs: torch.Tensor, gates: torch.Tensor) -> None:
        totals[0, index] += (outputs.float().norm(dim=-1) * gates.float()).sum()
        totals[1, index] += gates.count_nonzero()

    with watching(experts, add):
        yield totals
    totals[0] /= totals[1].clamp(min=1)


class REAP(Cut[REAPPruningModifier]):
    @cached_property
    def _experts(self) -> dict[str, Experts]:
        by_block = [experts_in(self.source, block) for block in self.blocks]
        if not any(by_block):
            raise refusal(self.source, "it has no experts that transformers fuses. Use WidthPruningModifier")
        if any(len(each) > 1 for each in by_block) or len({x.count for each in by_block for x in each.values()}) > 1:
            raise refusal(self.source, "it has several sets of experts, and no one number says how many")
        return {name: module for each in by_block for name, module in each.items()}

    @cached_property
    def _count(self) -> int:
        return next(iter(self._experts.values())).count

    @cached_property
    def _groups(self) -> int:
        return int(text_settings(self.source).get("n_group") or 1)

    @cached_property
    def _dropped_in_a_group(self) -> int:
        """llm-compressor's count: rounded down in all, and then to the nearest that the groups share."""
        if self.modifier.sparsity is None:
            return max(len(named) for name in self._experts for named in self._by_group(self._named(name, "drop")))
        return round(int(self._count * self.modifier.sparsity) / self._groups)

    @property
    def _kept(self) -> int:
        return self._count - self._groups * self._dropped_in_a_group

    def _by_group(self, indices: Sequence[int]) -> list[list[int]]:
        size = self._count // self._groups
        return [[index for index in indices if index // size == group] for group in range(self._groups)]

    def _named(self, experts: str, setting: str) -> list[int]:
        return [index for index in range(self._count) if f"{experts}.{index}" in self._names[setting]]

    @cached_property
    def _names(self) -> dict[str, set[str]]:
        return {setting: set(self.names(getattr(self.modifier, setting) or ())) for setting in ("drop", "ignore")}

    def check(self, recipe: Sequence[Modifier], skeleton: Skeleton, layers: Sequence[Layer]) -> list[Notice]:
        example, settings = f"{next(iter(self._experts))}.0", text_settings(skeleton)
        every = {f"{name}.{index}" for name in self._experts for index in range(self._count)}
        if unknown := [pattern for pattern in self.modifier.drop or () if every.isdisjoint(self.names([pattern]))]:
            raise ModelError(f"{some(map(repr, unknown))} under drop is no expert. They have names such as {example}.")
        if self._count == 1:
            raise refusal(skeleton, "each block has one expert. Use WidthPruningModifier")
        if self._count % self._groups:
            raise refusal(skeleton, f"its {self._count} experts do not fill its {self._groups} groups evenly")
        size, dropped = self._count // self._groups, self._dropped_in_a_group
        each = f" of each of its {self._groups} groups" * (self._groups > 1)
        if not dropped and self.modifier.sparsity != 0:
            raise ModelError(f"that removes none of the {size} experts{each}. Make sparsity at least {1 / size:.3g}.")
        top_k = next((x for name in _TOP_K if (x := settings.get(name))), 1)
        top_k = max(top_k) if isinstance(top_k, list) else top_k
        reach = min(settings.get("topk_group") or self._groups, self._groups)
        # A grouped router scores a group by its best two.
        if size - dropped < (least := max(-(-top_k // reach), 2 if settings.get("n_group") else 1)):
            raise ModelError(
                f"that leaves {size - dropped} of the {size} experts{each}, and the router needs {least}. "
                f"Make sparsity at most {(size - least) / size:.3g}."
            )
        for name in self._experts:
            drop, spare = (self._by_group(self._named(name, setting)) for setting in ("drop", "ignore"))
            if any(set(own) & set(other) for own, other in zip(drop, spare, strict=True)):
                raise ModelError(f"an expert of {name} is under both drop and ignore. Take it out of one.")
            if max(map(len, drop)) > dropped or max(map(len, spare)) > size - dropped:
                raise ModelError(
                    f"{name} cannot lose just {dropped} of the {size} experts{each} with this drop and ignore. A "
                    "config has one number of experts for every block, so name fewer, or change sparsity."
                )
        self._report_path()
        return super().check(recipe, skeleton, layers)

    @cached_property
    def _settings(self) -> dict[str, int]:
        settings = text_settings(self.source)
        return {name: self._kept for name, value in settings.items() if _COUNT.fullmatch(name) and value == self._count}

    @cached_property
    def _by_expert(self) -> dict[str, tuple[str, int]]:
        """For each router's weight, bias or the like, the experts that it is about, and its axis for them."""
        source, found = self.source, {}
        if not self._settings:
            raise refusal(source, "no setting of its config is the number of experts")
        try:
            changes = changed_shapes(empty_like(source, {}), empty_like(source, self._settings))
        except ModelError as error:
            raise refusal(source, error) from None
        for name, (old, new) in changes.items():
            block = next((block for block in self.blocks if name.startswith(f"{block}.")), None)
            experts = next(iter(experts_in(source, block)), None) if block else None
            if experts and name not in source.keys and name.rpartition(".")[0] == experts:
                continue  # A stack, which the skeleton has as matrices.
            axes = [x for x in range(len(old)) if old[x] != new[x]] if old and new and len(old) == len(new) else []
            if not experts or not old or len(axes) != 1 or old[axes[0]] != self._count:
                raise refusal(source, f"{name} depends on the number of experts, but has no one entry for each")
            found[name] = experts, axes[0]
        for experts in self._experts:
            inside = (name for name in source.keys if name.startswith(f"{experts.rpartition('.')[0]}."))
            if tables := [name for name in inside if not source.tensor(name).dtype.is_floating_point]:
                raise refusal(source, f"{tables[0]} routes tokens by a fixed table, which has no second choice")
        return found

    def view(self, decisions: Decisions) -> Skeleton:
        source, count = self.source, self._kept
        tensors: dict[str, LazyTensor | None] = {}

        def matrix(experts: str, index: int, part: str) -> LazyTensor:
            return source.tensor(f"{experts}.{int(kept_of(decisions, experts, count)[index])}.{part}")

        for experts, module in self._experts.items():
            for part in module.get_submodule("0").state_dict():
                for index in range(self._count):
                    own = source.tensor(name := f"{experts}.{index}.{part}")
                    tensors[name] = deferred(own, partial(matrix, experts, index, part)) if index < count else None
        for name, (experts, axis) in self._by_expert.items():
            if name in source.keys:
                tensors[name] = selected(source.tensor(name), axis, count, partial(kept_of, decisions, experts, count))
        try:
            return reshaped(source, self._settings, tensors, experts=count)
        except ModelError as error:
            raise refusal(source, error) from None

    def decide(
        self, runner: SequentialRunner, span: range, batches: Batches, decisions: Decisions, tell: Callable[[str], None]
    ) -> Decision:
        decision: Decision = {}
        for name, experts in experts_in(runner.module_loader.skeleton, self.blocks[span.start]).items():
            with saliency_of(experts, runner.device) as totals:
                for batch, _ in batches():
                    runner.output(span.start, batch)
            saliency, tokens = totals.cpu()
            ranks = saliency.clone()
            ranks[self._named(name, "drop")], ranks[self._named(name, "ignore")] = -torch.inf, torch.inf
            is_kept = torch.ones(self._groups, self._count // self._groups, dtype=torch.bool, device="cpu")
            for group, kept in zip(ranks.view_as(is_kept), is_kept, strict=True):
                kept[group.topk(self._dropped_in_a_group, largest=False).indices] = False
            if (~is_kept.flatten() & (tokens == 0)).any():
                tell("Some experts are removed because no calibration token reached them. Give it more varied rows.")
            decision |= {f"kept:{name}": is_kept.flatten().nonzero()[:, 0]}
            decision |= {f"scores:{name}": saliency.clone(), f"tokens:{name}": tokens.clone()}
        return decision

    def result(self, decisions: Decisions) -> CutResult:
        words = f"{self._count} to {self._kept} experts, in {counted(len(self._experts), 'block')}"
        removed, scores = [], dict[str, float]()
        for name in self._experts if decisions else ():
            kept = decisions[f"kept:{name}"].read().tolist()
            removed += [f"{name}.{index}" for index in range(self._count) if index not in kept]
            scores |= {f"{name}.{x}": score for x, score in enumerate(decisions[f"scores:{name}"].read().tolist())}
        return CutResult(self.method, words, removed, scores)

    def finish(self, decisions: Decisions) -> None:
        """The report has a list for each block that has experts."""
        if not (path := self._report_path()):
            return
        report = {
            key: [decisions[f"{x}:{name}"].read().tolist() for name in self._experts] for key, x in _REPORT.items()
        }
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(report), encoding="utf-8")
        except OSError as error:
            raise ModelError(f"Cannot write {path}: {error.strerror}. Choose another report_path.") from None

    def _report_path(self) -> Path | None:
        """A recipe may come from anyone, so it replaces no file but an earlier report."""
        if not self.modifier.report_path or not (path := Path(self.modifier.report_path).expanduser()).exists():
            return path if self.modifier.report_path else None
        with suppress(OSError, ValueError, AttributeError, RecursionError):
            if json.loads(path.read_bytes()).keys() == _REPORT.keys():
                return path
        raise ModelError(f"{path} exists, and is no earlier report. Choose another report_path.")

    def working_bytes(self) -> int:
        return 0
