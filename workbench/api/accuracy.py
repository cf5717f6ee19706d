"""Measures a checkpoint's accuracy on tasks beside its original's, with one model in memory at a time."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from workbench.accuracy.reading import read_tasks
from workbench.accuracy.ready import ReadyTask
from workbench.accuracy.respondent import Loaded, NotCached, Respondent
from workbench.api.answers import bytes_to_generate
from workbench.api.load import load
from workbench.api.preview import device_map_for, free_for_models
from workbench.errors import ModelError, WorkbenchError
from workbench.formats.writing import plain_bytes
from workbench.models.devices import pick_device
from workbench.models.skeleton import build_skeleton
from workbench.models.source import load_tokenizer
from workbench.planning.model_info import ModelInfo
from workbench.planning.options import parse_options
from workbench.quality.accuracy import TaskResult
from workbench.storage.source import Checkpoint
from workbench.units import format_size

__all__ = ["measure_tasks", "read_tasks", "require_answerable"]

OnProgress = Callable[[int, int, str], None]
"""Is called with the rows that are answered, their total over all tasks and both models, and what is going on."""


def require_answerable(
    tasks: Any, info: ModelInfo, device: Any = "auto", max_memory: Any = None, *, tokenizer: Any = None
) -> None:
    """Raises if this model, or a checkpoint made from it, could not answer the tasks. No weight is read.

    `tokenizer` is a loaded one, which the checkpoint will have in place of the model's own.
    """
    if not (ready := read_tasks(tasks)):
        return
    checkpoint, tokenizer = info.skeleton.checkpoint, info.tokenizer if tokenizer is None else tokenizer
    respondent = Respondent(info.skeleton, tokenizer, checkpoint, pick_device(device))
    for task in ready:
        task.require_answerable(respondent)
    _spare_bytes(checkpoint, _placement(device, max_memory), max_memory)


def measure_tasks(
    tasks: Any,
    compressed: Checkpoint,
    original: Checkpoint,
    *,
    device: Any = "auto",
    trust_remote_code: bool = False,
    max_memory: Any = None,
    progress: OnProgress = lambda done, total, detail: None,
    cached_only: bool = False,
) -> dict[str, TaskResult]:
    """Returns each task's result by a name of its own. A model is loaded only if the cache lacks an answer of its.

    A model that is loaded already answers where it is. With `cached_only`, no model runs, and a task is left out
    unless the cache has all its answers.
    """
    if not (ready := read_tasks(tasks)):
        return {}
    checkpoints = {"original": original, "compressed": compressed}
    tokenizers = {side: load_tokenizer(checkpoint, trust_remote_code) for side, checkpoint in checkpoints.items()}
    respondents = {}
    for side, checkpoint in checkpoints.items():
        lender = next((name for name in (side, *checkpoints) if tokenizers[name] is not None), side)
        loader = None if cached_only else partial(_load, checkpoint, device, max_memory, trust_remote_code)
        skeleton = build_skeleton(checkpoint, trust_remote_code, like=checkpoint.model)
        respondents[side] = Respondent(skeleton, tokenizers[lender], checkpoints[lender], pick_device(device), loader)
    if len({each.kind.title for each in respondents.values()}) > 1:
        kinds = ", and ".join(f"{each.name} is for {each.kind.title}" for each in respondents.values())
        raise ModelError(f"{kinds}. Give the checkpoint's own original as base.")
    if not cached_only:  # The last task's mistake should not wait for the others' answers.
        for task in ready:
            for respondent in respondents.values():
                task.require_answerable(respondent)

    answers = _answers(ready, respondents, progress)
    results: dict[str, TaskResult] = {}
    for index, (task, names) in enumerate(zip(ready, _unique_names(ready), strict=True)):
        if all((side, index) in answers for side in respondents):
            scored = task.results(answers["compressed", index], answers["original", index])
            results |= {name: replace(result, name=name) for name, result in zip(names, scored, strict=True)}
    return results


def _answers(
    tasks: Sequence[ReadyTask[Any]], respondents: dict[str, Respondent], progress: OnProgress
) -> dict[tuple[str, int], Any]:
    """Returns the answers by side and task. Those that only a model could give are left out if none may run."""
    answers, done, total = {}, 0, len(respondents) * sum(task.rows for task in tasks)

    def report(task: ReadyTask[Any], side: str, share: float) -> None:
        progress(done + round(share * task.rows), total, f"{task.names[0]}, {side}")

    for side, respondent in respondents.items():
        try:
            for index, task in enumerate(tasks):
                with suppress(NotCached):
                    answers[side, index] = task.answers(respondent, partial(report, task, side))
                done += task.rows
        except KeyboardInterrupt as interrupt:
            interrupt.add_note("The answers so far are cached, and will not be computed again.")
            raise
        finally:
            respondent.release()
    progress(total, total, "")
    return answers


def _unique_names(tasks: Sequence[ReadyTask[Any]]) -> list[list[str]]:
    taken: set[str] = set()

    def unique(name: str) -> str:
        candidates = (name if number == 1 else f"{name} ({number})" for number in count(1))
        taken.add(free := next(candidate for candidate in candidates if candidate not in taken))
        return free

    return [list(map(unique, task.names)) for task in tasks]


def _load(checkpoint: Checkpoint, device: Any, max_memory: Any, trust_remote_code: bool) -> Loaded:
    if checkpoint.model is not None:
        return Loaded(checkpoint.model, free_for_models(device, max_memory))
    device = _placement(device, max_memory)
    spare = _spare_bytes(checkpoint, device, max_memory)
    source: Any = checkpoint.source
    return Loaded(load(source, device_map_for(device), trust_remote_code=trust_remote_code), spare)


def _placement(device: Any, max_memory: Any) -> Any:
    """With "auto" a model spreads as far as the memory goes, so under a limit it stays on one device."""
    options = parse_options({"device": pick_device(device), "max_memory": max_memory, "distributed": False})
    return options.device if options.max_device_memory else device


def _spare_bytes(checkpoint: Checkpoint, device: Any, max_memory: Any) -> int:
    """Returns the memory that is left beside the loaded model, and raises if that would not fit."""
    weights, free = plain_bytes(checkpoint), free_for_models(device, max_memory)
    if (needed := bytes_to_generate(weights)) > free:
        raise WorkbenchError(
            f"To answer a task, {checkpoint.name} is loaded whole, which takes {format_size(needed)}, and "
            f"{format_size(free)} is free{' within max_memory' if max_memory else ''}. Leave tasks out, and measure "
            "them with wb.evaluate where there is more memory."
        )
    return free - weights
