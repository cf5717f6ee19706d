"""Judging a cut by stock transformers: it must give the logits of its source with the same parts switched off."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

import workbench as wb
from benchmarks.judging import PROMPT, ROWS, Verdict, Wrong, logits, stock

_SAME = 1e-4
_NEVER = -1e4


def without_blocks(source: Any, cut: Any, removed: list[str]) -> torch.Tensor:
    """The source skips the removed blocks. Only a block just before one of those gets the cut model's weights."""
    stem = removed[0].rpartition(".")[0]
    numbers = {int(name.rpartition(".")[2]) for name in removed}
    blocks = source.get_submodule(stem)
    kept = [index for index in range(len(blocks)) if index not in numbers]
    for index, block in zip(kept, cut.get_submodule(stem), strict=True):
        if index + 1 in numbers:
            blocks[index].load_state_dict(block.state_dict())

    def skip(_: Any, args: Any, kwargs: Any, output: Any) -> Any:
        hidden = inputs.pop()
        return hidden if torch.is_tensor(output) else (hidden, *output[1:])

    inputs: list[torch.Tensor] = []
    for index in numbers:
        blocks[index].register_forward_pre_hook(
            lambda _, args, kwargs: inputs.append((args[0] if args else kwargs["hidden_states"]).clone()),
            with_kwargs=True,
        )
        blocks[index].register_forward_hook(skip, with_kwargs=True)
    return logits(source)


@torch.no_grad()
def without_neurons(source: Any, cut: Any, removed: list[str]) -> torch.Tensor:
    """The source gets the refitted output projections, with zeros for the neurons whose rows the cut model lacks."""
    old, new = source.state_dict(), cut.state_dict()
    inputs, outputs = defaultdict(list), []
    for name in (name for name in old if old[name].shape != new[name].shape and not name.endswith("bias")):
        axis = next(axis for axis in (-2, -1) if old[name].shape[axis] != new[name].shape[axis])
        pairs = [x[name].movedim(axis, -2).reshape(-1, *x[name].movedim(axis, -2).shape[-2:]) for x in (old, new)]
        is_linear = isinstance(source.get_submodule(name.rpartition(".")[0]), torch.nn.Linear)
        is_output = "down" in name if old[name].dim() == 3 else (axis == -1) == is_linear
        module = name.rsplit(".", 1 if old[name].dim() == 3 else 2)[0]
        if is_output:
            outputs.append((module, old[name].movedim(axis, -2), pairs[1], next(reversed(inputs), None)))
        else:
            inputs[module] = [torch.cdist(after, before).argmin(-1) for before, after in zip(*pairs, strict=True)]
    for module, weight, fitted, latest in outputs:
        weight = weight if weight.dim() == 3 else weight[None]
        for own, values, rows in zip(weight, fitted, inputs.get(module) or inputs[latest], strict=True):
            if len(rows) > len(values):  # Gates and values, one after the other or by turns.
                first, second = rows.chunk(2)
                rows = first if (second == first + len(own)).all() else rows[::2] // 2
            own.zero_()[rows] = values
    if not outputs:
        raise Wrong("no MLP is narrower")
    return logits(source)


@torch.no_grad()
def without_experts(source: Any, cut: Any, removed: list[str]) -> torch.Tensor:
    """The source's routers give the removed experts a score that never wins."""
    old, new = source.state_dict(), cut.state_dict()
    by_experts = defaultdict(list)
    for name in removed:
        by_experts[name.rpartition(".")[0]].append(int(name.rpartition(".")[2]))
    routers = []
    for experts, numbers in by_experts.items():
        block = next(
            experts[: end + 1] for end in range(len(experts)) if experts[end] == "." and experts[end - 1].isdigit()
        )
        for name in (x for x in old if x.startswith(block) and not x.startswith(f"{experts}.")):
            if old[name].shape != new[name].shape and "bias" in name:
                old[name][..., numbers] = _NEVER
            elif old[name].shape != new[name].shape and old[name].dim() == 2:
                routers.append((old[name], numbers))

    class Masking(TorchFunctionMode):
        def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            output = function(*args, **kwargs or {})
            for weight, numbers in routers if function is torch.nn.functional.linear else ():
                if args[1].shape == weight.shape and args[1].equal(weight):
                    output[..., numbers] = _NEVER
            return output

    with Masking():
        return logits(source)


MASKS: dict[str, Callable[[Any, Any, list[str]], torch.Tensor]] = {
    "depth": without_blocks,
    "width": without_neurons,
    "reap": without_experts,
}
_STEPS = (
    wb.DepthPruningModifier(sparsity=0.25),
    wb.WidthPruningModifier(sparsity=0.25),
    wb.REAPPruningModifier(sparsity=0.25),
)


def require_as_masked(source: Path, result: Any, model_class: Any) -> None:
    """For the result of one cut. Raises Wrong unless it gives the masked source's logits, also from its cache."""
    (cut,), model = result.cuts, stock(result.folder, model_class)
    found, wanted = logits(model), MASKS[cut.method](stock(source, model_class), model, cut.removed)
    if not (gap := _gap(found, wanted)) < _SAME:
        raise Wrong(f"after {cut.method} it is {gap:.2g} from the masked source")
    try:
        has_cache = _gap(*_cached_and_not(stock(source, model_class))) < _SAME
    except Exception:
        has_cache = False
    if has_cache and not (gap := _gap(*_cached_and_not(model))) < 10 * _SAME:
        raise Wrong(f"after {cut.method} its cache moves its logits by {gap:.2g}")


@torch.no_grad()
def _cached_and_not(model: Any) -> tuple[torch.Tensor, torch.Tensor]:
    settings = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False, "output_logits": True}
    output = model.generate(input_ids=PROMPT[:1], return_dict_in_generate=True, **settings)
    return output.logits[1], model(input_ids=output.sequences[:, :-1], use_cache=False).logits[:, -1]


def _gap(found: torch.Tensor, wanted: torch.Tensor) -> float:
    """That of the worst token."""
    return float(((found - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-12)).max())


def judge_cuts(source: Path, model_class: Any, output: Path) -> Verdict:
    """Tries each cut by itself. A cut that passes the plan must run, unless no recipe with data runs on the class."""
    keywords: dict[str, Any] = {"dataset": ROWS, "device": "cpu", "evaluate": False}
    done, refusals = [], []
    for step in _STEPS:
        try:
            wb.plan(source, step, **keywords)
        except wb.WorkbenchError as error:
            refusals += [] if "has no experts" in str(error) else [str(error)]
            continue
        try:
            result = wb.oneshot(source, step, output_dir=output / step.method, on_event=[].append, **keywords)
        except wb.WorkbenchError as error:
            if "cannot be run one block at a time" not in str(error):
                raise
            return Verdict("refused", str(error))
        require_as_masked(source, result, model_class)
        done.append(step.method)
    outcome = "refused" if not done else "partial" if refusals else "passed"
    return Verdict(outcome, " ".join([f"[{', '.join(done)}]", *refusals]))
