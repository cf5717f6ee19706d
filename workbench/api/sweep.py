"""`wb.sweep`: many recipes on one model, as a queue that goes on where it stopped."""

import os
import re
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import tee
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from workbench.api.accuracy import read_tasks
from workbench.api.compare import tabulate
from workbench.api.comparison import Comparison
from workbench.api.entries import Entry, read_entry
from workbench.api.lifecycle import identity_of, options_for, plan_run, run
from workbench.engine.events import Listener
from workbench.engine.reporter import listening
from workbench.errors import Notice, WorkbenchError, WorkbenchWarning, first_line, in_full, without_secrets
from workbench.planning.model_info import ModelInfo, open_model_info
from workbench.planning.options import Options, parse_options, parse_training_options
from workbench.planning.plan import chosen_recipe
from workbench.recipe.grid import Variant, variants_of
from workbench.recipe.recipe import Recipe
from workbench.recipe.stages import asks_for_training
from workbench.storage.adapter import with_base
from workbench.storage.cache import digest, recall, remember
from workbench.storage.runs import RUNS, numbered_name, other_names, set_name
from workbench.storage.side_files import RECORD
from workbench.storage.source import as_path


def sweep(
    model: Any,
    recipes: Any,
    dataset: Any = None,
    *,
    output_dir: str | os.PathLike[str] | None = None,
    tasks: Any = None,
    on_event: Listener | None = None,
    **keywords: Any,
) -> Comparison:
    """Run one recipe after another, and return their comparison. A loaded model is never changed.

    The same call skips the runs that are finished, and resumes the one that was stopped. A run that fails gives a
    warning and an entry in the table's `.failures`, and the others go on.

    Args:
        recipes: a list of recipes, a dict of them by name, or a grid such as
            `{"recipe": ["w4a16", "w4a16-awq"], "group_size": [32, 64]}`.
        output_dir: the folder that gets a folder for each run. Left out, ./workbench-runs.
        keywords: those of `oneshot` or `train`, for every run.
    """
    variants, tasks = variants_of(recipes), read_tasks(tasks)
    keywords |= {"dataset": dataset, "tasks": tasks or None}
    shared = (parse_training_options if asks_for_training(keywords) else parse_options)(keywords)
    if shared.launched > 1:
        raise WorkbenchError("A sweep runs in one process. Start it without a launcher, and name its GPUs in device.")
    info = open_model_info(with_base(model, shared.base_model), shared.revision, shared.trust_remote_code)
    queue = _Queue(model, info, RUNS if output_dir is None else as_path(output_dir), keywords, on_event)

    entries = queue.run(variants)
    if not entries:
        causes = " ".join(f"{name}: {message}" for name, message in queue.failures.items())
        raise WorkbenchError(f"Every run of the sweep failed. {causes}")
    loading = {"device": shared.device, "trust_remote_code": shared.trust_remote_code}
    can_measure = shared.evaluate and all(entry.original for entry in entries)
    with listening(on_event) as listener:
        try:
            table = tabulate(entries, None, loading, listener if can_measure else None, tasks=tasks)
        except WorkbenchError as error:
            queue.fail("Measuring the runs together", error)
            table = tabulate(entries, None, loading, None)
    table.failures = queue.failures
    return table


@dataclass(frozen=True)
class _Planned:
    variant: Variant
    recipe: Recipe
    identity: str
    """It covers all that decides the run's files and its figures."""

    @property
    def mark(self) -> str:
        """The name in the cache that is true while it runs, and so stays true if it brings the process down."""
        return f"sweep-{self.identity}"


class _Queue:
    def __init__(
        self, model: Any, info: ModelInfo, root: Path, keywords: dict[str, Any], on_event: Listener | None
    ) -> None:
        self._model, self._info, self._root, self._keywords, self._on_event = model, info, root, keywords, on_event
        self.failures: dict[str, str] = {}

    def run(self, variants: list[Variant]) -> list[Entry]:
        """All are planned first, so that a mistake in the last one is told at once."""
        planned, entries = [], []
        for variant in variants:
            try:
                planned.append(self._plan(variant))
            except Exception as error:
                self.fail(variant.name, error)
        planned.sort(key=lambda each: bool(recall(each.mark)))
        layout = "{desc} {bar} {n_fmt}/{total_fmt} runs [{elapsed}]"
        with tqdm(planned, bar_format=layout, leave=False, **({"disable": True} if self._on_event else {})) as bar:
            for number, each in enumerate(bar, 1):
                bar.set_description_str(each.variant.name)
                try:
                    folder = self._finished(each) or self._compress(each, f"{number} of {len(planned)}")
                    entries.append(replace(read_entry(folder), name=each.variant.name))
                except Exception as error:
                    self.fail(each.variant.name, error)
                except KeyboardInterrupt as interrupt:
                    done = f"{len(entries)} of {len(planned)} runs"
                    interrupt.add_note(f"The sweep has finished {done}, and the same call goes on from there.")
                    raise
        return entries

    def fail(self, name: str, error: Exception) -> None:
        is_ours = isinstance(error, WorkbenchError)
        message = in_full(error) if is_ours else without_secrets(f"{type(error).__name__}: {first_line(error)}")
        self.failures[name] = message
        with suppress(WorkbenchWarning):  # Where warnings are errors, the other runs still go on.
            warnings.warn(f"{name} failed: {message}", WorkbenchWarning, stacklevel=4)

    def _options(self, variant: Variant, recipe: Recipe) -> Options:
        keywords = self._keywords | variant.keywords
        if "dataset" not in variant.keywords and isinstance(keywords["dataset"], Iterator):
            keywords["dataset"], self._keywords["dataset"] = tee(keywords["dataset"])
        return options_for(recipe, keywords)

    def _plan(self, variant: Variant) -> _Planned:
        options = self._options(variant, recipe := variant.recipe())
        plan = plan_run(self._info, recipe := chosen_recipe(recipe, options), options)
        held_out = [sample.content.hex() for sample in plan.samples.held_out] if plan.samples else []
        form = [plan.options.save_compressed, plan.options.sparse_format, options.evaluate]
        return _Planned(variant, recipe, digest([identity_of(plan), held_out, form])[:12])

    def _finished(self, planned: _Planned) -> Path | None:
        records = sorted(self._root.glob(f"[!.]*-{planned.identity}/{RECORD}"))
        return records[-1].parent if records and self._keywords.get("resume", True) else None

    def _compress(self, planned: _Planned, place: str) -> Path:
        name, is_kept = planned.variant.name, self._root is RUNS
        start = time.strftime("%Y%m%d-%H%M%S") if is_kept else re.sub(r"[\W_]+", "-", name.lower()).strip("-") or "run"
        folder = self._root / f"{start}-{planned.identity}"
        if self._on_event:
            self._on_event(Notice("note", f"Run {place}: {name}"))
        options = self._options(planned.variant, planned.recipe)
        remember(planned.mark, True)
        try:
            run(self._model, planned.recipe, options, folder, self._on_event, changes_model=False)
        finally:
            remember(planned.mark, False)
        if is_kept:
            set_name(folder, numbered_name(name, other_names(folder)))
        return folder
