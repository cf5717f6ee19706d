"""Compress one tiny model, and compare the result with what stock transformers computes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import workbench as wb
from workbench.engine.events import Event, LayerResult
from workbench.models.runner import runner_for
from workbench.models.source import open_model
from workbench.samples import Samples

PROMPT = torch.randint(6, 262, (2, 24), generator=torch.Generator().manual_seed(7))
ROWS = [
    {"input_ids": row} for row in torch.randint(6, 262, (8, 32), generator=torch.Generator().manual_seed(0)).tolist()
]
_SAME = 1e-3
_NEAR = 0.1


class Wrong(Exception):
    """A run succeeded, but its output is incorrect."""


@dataclass(frozen=True)
class Verdict:
    outcome: str
    detail: str = ""


def judge(source: Path, model_class: Any, output: Path) -> Verdict:
    """Run a recipe so mild that any large change in the logits must be a bug."""
    recipe = wb.AWQModifier(n_grid=2) + wb.SparseGPTModifier(sparsity=0.02) + wb.GPTQModifier(scheme="W8A16")
    keywords: dict[str, Any] = {"dataset": ROWS, "device": "cpu", "evaluate": False}
    events: list[Event] = []
    try:
        plan = wb.plan(source, recipe, **keywords)
        result = wb.oneshot(source, recipe, output_dir=output / "packed", on_event=events.append, **keywords)
    except wb.WorkbenchError as error:
        if any(isinstance(event, LayerResult) for event in events) or model_class.__name__ not in str(error):
            raise
        return Verdict("refused", str(error))

    original, expected = logits(stock(source, model_class)), logits(stock(result.folder, model_class))
    for name, actual in (("wb.load", logits(result.model)), ("the sequential runner", blockwise_logits(result.folder))):
        if not (gap := distance(actual, expected)) < _SAME:
            raise Wrong(f"{name} is {gap:.2g} from stock transformers")
    if not 0 < (gap := distance(expected, original)) < _NEAR:
        raise Wrong(f"the result is {gap:.2g} from the original")
    if left := _left_alone(plan, result):
        if not any(left[0] in warning for warning in result.warnings):
            raise Wrong(f"{left[0]} is left alone without a warning")
        return Verdict("partial", f"{left[0]} and similar layers stay as they are, as the plan warns")
    remarks = ["saved dense"] * any("saved dense" in warning for warning in result.warnings)
    if unreached := list(result.layers.name[result.layers.tokens == 0]):
        remarks.append(f"text does not reach {len(unreached)} layers, such as {unreached[0]}")
    return Verdict("passed", "; ".join(remarks))


def stock(folder: Path, model_class: Any) -> Any:
    model, loading = model_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if faults := {kind: sorted(keys)[:2] for kind, keys in loading.items() if keys}:
        raise Wrong(f"transformers reports {faults} in {folder.name}")
    return model


@torch.no_grad()
def logits(model: Any) -> torch.Tensor:
    return model(input_ids=PROMPT, use_cache=False).logits.float()


@torch.no_grad()
def blockwise_logits(folder: Path, ids: torch.Tensor = PROMPT) -> torch.Tensor:
    """Return the logits that Workbench computes by running one block at a time."""
    runner = runner_for(open_model(folder), torch.device("cpu"))
    batch = runner.start(Samples(ids))
    for index, name in enumerate(runner.blocks):
        with runner.module_loader.loaded(name):
            batch.hidden = runner.run(index, batch)
    return torch.cat([runner.logits(batch, part) for part in (slice(0, 9), slice(9, None))], dim=1).float()


def distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the median token's relative error. The median ignores the few tokens that go to other experts."""
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)).median())


def _left_alone(plan: Any, result: Any) -> list[str]:
    """Return the blocks' large matrices that were not compressed, other than routers and embeddings."""
    done = {*result.layers.name, *(n for n, p in plan.steps.layers.items() if p.layer.role in ("router", "embedding"))}
    return [
        name
        for name, parameter in plan.skeleton.model.named_parameters()
        if name.startswith(tuple(f"{block}." for block in plan.blocks)) and name.removesuffix(".weight") not in done
        if parameter.dim() > 1 and min(parameter.shape[-2:]) >= 64
    ]
