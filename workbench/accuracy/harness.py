"""A task that lm-eval reads, prompts and scores, with its own defaults."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

from workbench.accuracy.cells import plain
from workbench.accuracy.harness_calls import evaluate, running_lm_eval
from workbench.accuracy.harness_files import load
from workbench.accuracy.prompts import require_template
from workbench.accuracy.ready import OnShare, ReadyTask, flip_of, notes_on
from workbench.accuracy.respondent import Respondent
from workbench.accuracy.task import Task, listed
from workbench.data.files import existing_path
from workbench.errors import DataError, ModelError, some, suggest
from workbench.quality.accuracy import TaskResult
from workbench.storage.cache import digest

_OF_OWN_ROWS = ("prompt_column", "answer_column", "choices_column", "answer_is", "splits")
_NO_FILTER = "none"


@dataclass(frozen=True)
class _Row:
    score: float
    prompt: str
    expected: str
    answer: str
    identity: object


_Rows = dict[str, list[_Row]]
"""The rows of each of lm-eval's tasks, by its name."""


class HarnessTask(ReadyTask[_Rows]):
    """`path` is the YAML file that the task's source names, if it is not the name of a task, a group or a tag."""

    def __init__(self, task: Task, path: Path | None) -> None:
        task.refuse(_OF_OWN_ROWS, "a task of lm-eval's, which has its own YAML file")
        if callable(task.scoring):
            raise DataError("lm-eval scores its own tasks, so scoring cannot be a function. Name one of its metrics.")
        folder = None if task.include_path is None else existing_path(task.include_path)
        if task.include_path is not None and not (folder and folder.is_dir()):
            raise DataError(f"There is no folder {task.include_path}. Check the task's include_path.")
        self._path = path and path.absolute()
        self.task = task = replace(
            task, source=self._path or task.source.strip(), include_path=folder and folder.absolute()
        )
        with running_lm_eval(path.name if path else task.source):
            self._loaded = load(task.source, task.include_path)
            self._members: dict[str, Any] = self._loaded["tasks"]
            for name, member in self._members.items():
                self._configure(name, member)
            self._metrics = {name: _metric(name, member, task.scoring) for name, member in self._members.items()}
            self._new_tokens = max(map(_new_tokens, self._members.values()))
            sizes = [min(len(member.eval_docs), task.limit or math.inf) for member in self._members.values()]
        self.rows = int(sum(sizes))
        if (group := self._pooling_group(are_same_size=len(set(sizes)) == 1)) or len(self._members) == 1:
            self._parts = {task.name or group or next(iter(self._members)): list(self._members)}
        else:
            self._parts = {f"{task.name}: {name}" if task.name else name: [name] for name in self._members}
        self.names = list(self._parts)

    def __reduce__(self) -> tuple[Any, ...]:
        """lm-eval's objects hold functions that cannot be pickled, so another process reads the task again."""
        return type(self), (self.task, self._path)

    def require_answerable(self, respondent: Respondent) -> None:
        if not respondent.writes_text:
            raise ModelError(
                f"{respondent.name} is for {respondent.kind.title}, and lm-eval needs a model that reads and writes "
                f"text. Leave the task {self.names[0]} out."
            )
        if self.task.chat:
            require_template(respondent)
        positions = respondent.kind.max_positions
        if respondent.kind.name == "generation" and positions and self._new_tokens >= positions:
            raise ModelError(
                f"The task {self.names[0]} allows answers of {self._new_tokens:,} tokens, which leaves none of the "
                f"model's {positions:,} positions for a prompt. Lower the task's max_new_tokens."
            )

    def answers(self, respondent: Respondent, on_share: OnShare) -> _Rows:
        self.require_answerable(respondent)
        with running_lm_eval(self.names[0]):
            samples = evaluate(self._loaded, self.task, respondent, on_share)
            rows: _Rows = defaultdict(list)
            for name, (metric, chosen_filter) in self._metrics.items():
                for sample in samples[name]:
                    if sample["filter"] == chosen_filter:
                        rows[name].append(_row(name, self._members[name], sample, metric))
        return rows

    def results(self, compressed: _Rows, original: _Rows) -> list[TaskResult]:
        results = []
        for name, members in self._parts.items():
            after, before = ([row for member in members for row in side[member]] for side in (compressed, original))
            flips = [
                flip_of(number, old.prompt, old.expected, old.answer, new.answer, new.score - old.score)
                for number, (new, old) in enumerate(zip(after, before, strict=True), 1)
                if new.score != old.score
            ]
            metric = _label(*self._metrics[members[0]])
            scores, base_scores = ([row.score for row in rows] for rows in (after, before))
            fingerprint = digest([metric, [row.identity for row in before]])
            results.append(TaskResult.of(name, metric, scores, base_scores, fingerprint, notes_on(base_scores), flips))
        return results

    def _configure(self, name: str, member: Any) -> None:
        """Applies the settings as lm-eval's command line does, but refuses those that it would pass over."""
        if getattr(member, "UNSAFE_CODE", False):
            raise DataError(f"The task {name} runs code that the model writes. Run it with lm-eval, in a sandbox.")
        if getattr(member, "MULTIMODAL", False):
            raise DataError(f"The task {name} has images or sound, and a task's prompts are text alone. Leave it out.")
        task, own_shots = self.task, member.get_config("num_fewshot")
        if own_shots == 0 and task.num_fewshot:
            raise DataError(f"The task {name} takes no examples. Leave num_fewshot out.")
        member.set_config(key="num_fewshot", value=(own_shots or 0) if task.num_fewshot is None else task.num_fewshot)
        if member.get_config("output_type") == "generate_until":
            given = {"max_gen_toks": task.max_new_tokens, "until": None if task.stop is None else listed(task.stop)}
            settings = {key: value for key, value in given.items() if value is not None}
            member.set_config(key="generation_kwargs", value=settings, update=True)
        elif len(self._members) == 1:
            task.refuse(["max_new_tokens", "stop"], f"{name}, in which nothing is written")

    def _pooling_group(self, are_same_size: bool) -> str | None:
        """Returns the name of the group, if lm-eval's figure for it is the mean over all its rows."""
        group = next(iter(self._loaded["groups"].values()), None)
        if group is None or len(set(self._metrics.values())) > 1:
            return None
        metric, chosen_filter = next(iter(self._metrics.values()))
        for way in group.aggregate_metric_list or ():
            is_chosen = way.metric == metric and chosen_filter in (way.filter_list or [chosen_filter])
            if is_chosen and way.aggregation == "mean" and (way.weight_by_size or are_same_size):
                return str(group.name)
        return None


def _metric(name: str, member: Any, wanted: Any) -> tuple[str, str]:
    """Returns a metric and a filter. Only a mean of the rows' scores can be paired."""
    rising = member.higher_is_better()
    means = [key for key, how in member.aggregation().items() if getattr(how, "__name__", "") in ("mean", "nanmean")]
    filters = [each["name"] for each in member.get_config("filter_list") or ()] or [_NO_FILTER]
    offered = [(metric, each) for metric in means if rising.get(metric) for each in filters]
    if not offered:
        raise DataError(
            f"The task {name} measures {some(member.aggregation())}, and only an accuracy that is a mean over rows "
            "can be paired. Run it with lm-eval itself."
        )
    for metric, each in offered:
        if wanted in (None, metric, f"{metric},{each}"):
            return metric, each
    labels = [_label(*pair) for pair in offered]
    raise DataError(
        f"scoring={wanted!r} is not a metric of the task {name}.{suggest(wanted, labels)} "
        f"It has {some(map(repr, labels), 10)}."
    )


def _new_tokens(member: Any) -> int:
    from lm_eval.models.utils import normalize_gen_kwargs

    writes = member.get_config("output_type") == "generate_until"
    return int(normalize_gen_kwargs(member.get_config("generation_kwargs"))["max_gen_toks"]) if writes else 0


def _label(metric: str, chosen_filter: str) -> str:
    return metric if chosen_filter == _NO_FILTER else f"{metric},{chosen_filter}"


def _row(name: str, member: Any, sample: dict[str, Any], metric: str) -> _Row:
    score = plain(sample.get(metric))
    if not isinstance(score, Real) or not math.isfinite(score):
        raise DataError(
            f"The task {name} gives no number as the {metric} of row {sample['doc_id'] + 1}, so its rows cannot be "
            "paired. Name another of its metrics with scoring=."
        )
    arguments, target, text = sample["arguments"], sample["target"], member.doc_to_text(sample["doc"])
    prompt, expected = text if isinstance(text, str) else arguments[0][0], str(target)
    response = sample["resps"][0][0]
    if isinstance(response, str):
        answer = response
    elif member.get_config("output_type") == "multiple_choice":
        choices = member.doc_to_choice(sample["doc"])
        answer = choices[_picked(metric, choices, [each[0][0] for each in sample["resps"]])]
        # Where the choices are contexts, as in WinoGrande, the right one is given in the text's place.
        prompt, target = (f"… {target}", text) if isinstance(text, int) else (prompt, target)
        targets = target if isinstance(target, list) else [target]
        expected = " | ".join(choices[x] if isinstance(x, int) and 0 <= x < len(choices) else str(x) for x in targets)
    else:
        answer = expected if response[1] else "(something else)"
    return _Row(float(score), prompt, expected, answer, [sample["doc_hash"], sample["target_hash"], digest(arguments)])


def _picked(metric: str, choices: list[str], likelihoods: list[float]) -> int:
    """Returns the choice that the metric takes for the model's. lm-eval reports only whether that was right."""
    weights = likelihoods[: len(choices)]
    if metric == "acc_mutual_info":
        weights = [given - alone for given, alone in zip(weights, likelihoods[len(choices) :], strict=True)]
    elif metric in ("acc_norm", "acc_bytes"):
        lengths = (len(choice.encode() if metric == "acc_bytes" else choice) for choice in choices)
        weights = [weight / length if length else -math.inf for weight, length in zip(weights, lengths, strict=True)]
    return max(range(len(weights)), key=weights.__getitem__)
