"""A task made of the user's own rows."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from workbench.accuracy import scoring
from workbench.accuracy.batches import Labelling, Method, Request, Weighing, Writing, in_batches
from workbench.accuracy.choices import Choices, right_choices
from workbench.accuracy.prompts import Prompter, to_label
from workbench.accuracy.questions import Question, read_questions
from workbench.accuracy.ready import OnShare, ReadyTask, flip_of, notes_on
from workbench.accuracy.replies import can_reason
from workbench.accuracy.respondent import Respondent
from workbench.accuracy.task import Task, listed
from workbench.errors import DataError, ModelError, some
from workbench.quality.accuracy import TaskResult
from workbench.storage.cache import digest
from workbench.units import counted

_NEW_TOKENS = {"exact": 32, "contains": 128}
_NEW_TOKENS_OTHERWISE, _REASONING_TOKENS, _LEAST_NEW_TOKENS = 512, 2048, 8
_OF_WRITING = ("max_new_tokens", "stop")


@dataclass(frozen=True)
class _Answers:
    texts: list[str]
    metric: str
    is_right: list[bool] | None
    """It is None where the texts are yet to be scored."""
    expected: list[str]
    unfinished: int
    prompts: str
    """A digest of the tokens that the model was given."""


class OwnTask(ReadyTask[_Answers]):
    """`path` is the file or the folder that the task's source names, if it is no object."""

    def __init__(self, task: Task, path: Path | None) -> None:
        task.refuse(["include_path"], "rows of your own, only to lm-eval's tasks")
        scoring.check_scoring(task.scoring)
        questions = read_questions(task, path, needs_answers=not scoring.takes_row(task.scoring))
        self.task = replace(task, source=path.absolute()) if path else task
        self.names = [task.name or (_stem(path) if path else "task")]
        self._scoring = task.scoring or scoring.inferred_scoring(questions)
        self._right: dict[int, frozenset[int]] = {}
        if self._scoring == "choice":
            task.refuse(_OF_WRITING, "a multiple-choice task, in which nothing is written")
            found = right_choices([(x.where, _choices_of(x), x.answers) for x in questions], task.answer_is)
            self._right = {question.number: right for question, right in zip(questions, found, strict=True)}
        else:
            task.refuse(["choices_column", "answer_is"], f"a task that is scored by {scoring.name_of(self._scoring)}")
        if self._scoring == "numeric":
            scoring.require_numbers(questions)

        shots = task.num_fewshot or 0
        if shots >= len(questions):
            raise DataError(
                f"num_fewshot={shots} leaves none of the {counted(len(questions), 'row')} to score. Use fewer."
            )
        self._examples = [(question, self._shown_answer(question)) for question in questions[:shots]]
        self._questions = questions[shots:][: task.limit]
        self.rows = len(self._questions)

    def require_answerable(self, respondent: Respondent) -> None:
        self._requests(respondent)

    def answers(self, respondent: Respondent, on_share: OnShare) -> _Answers:
        method, requests = self._requests(respondent)
        keys, known = [digest([method.settings, vars(request)]) for request in requests], respondent.store.answers
        if missing := {key: request for key, request in zip(keys, requests, strict=True) if key not in known}:
            left, total = len(missing), len(set(keys))
            on_share(1 - left / total)
            for batch in in_batches(method, respondent.loaded(), missing, self.task.batch_size):
                respondent.store.add(batch)
                left -= len(batch)
                on_share(1 - left / total)
        given, prompts = [known[key] for key in keys], digest([request.ids for request in requests])
        if isinstance(method, Writing):
            expected = [" | ".join(question.answers) for question in self._questions]
            unfinished = sum(not has_ended for _, has_ended in given)
            return _Answers(
                [text for text, _ in given], scoring.name_of(self._scoring), None, expected, unfinished, prompts
            )
        if isinstance(method, Weighing):
            options = [_choices_of(question).texts for question in self._questions]
            rights = [self._right[question.number] for question in self._questions]
            return _picked("choice", list(map(_likeliest, given)), options, rights, prompts)
        labels = _labels_of(respondent)
        if callable(self._scoring):
            expected = [" | ".join(question.answers) for question in self._questions]
            return _Answers([labels[x] for x in given], scoring.name_of(self._scoring), None, expected, 0, prompts)
        return _picked("label", list(given), [labels] * self.rows, self._right_labels(respondent), prompts)

    def results(self, compressed: _Answers, original: _Answers) -> list[TaskResult]:
        scores, base_scores, flips = [], [], []
        for index, question in enumerate(self._questions):
            before, after = original.texts[index], compressed.texts[index]
            base_scores.append(self._score(original, index))
            # A function may be slow, or may vary as a judging model does. The same answer gets the same score.
            scores.append(base_scores[-1] if after == before else self._score(compressed, index))
            if change := scores[-1] - base_scores[-1]:
                flips.append(flip_of(question.number, question.text, original.expected[index], before, after, change))
        notes = notes_on(base_scores)
        if original.unfinished or compressed.unfinished:
            notes.append(
                f"{original.unfinished:,} of the original's answers and {compressed.unfinished:,} of the compressed "
                "model's were cut short. To allow longer ones, raise the task's max_new_tokens."
            )
        if original.prompts != compressed.prompts:
            notes.append("The two models' tokenizers or chat templates differ, so they were given different tokens.")
        return [TaskResult.of(self.names[0], original.metric, scores, base_scores, self.fingerprint, notes, flips)]

    def _score(self, answers: _Answers, index: int) -> float:
        if answers.is_right is not None:
            return float(answers.is_right[index])
        return scoring.score(self._scoring, answers.texts[index], self._questions[index])

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the rows as they were understood, and of the settings."""
        questions = [*(example for example, _ in self._examples), *self._questions]
        rows: list[object] = [[x.chat.messages, x.chat.tools, x.chat.template_arguments] for x in questions]
        rows += [[x.choices.texts, sorted(self._right[x.number])] if x.choices else x.answers for x in questions]
        if scoring.takes_row(self._scoring):
            rows += [[str(name), cell] for question in questions for name, cell in question.row.items()]
        task = self.task
        settings = [task.chat, task.max_new_tokens, task.stop and listed(task.stop), len(self._examples)]
        return digest([rows, scoring.identity_of(self._scoring), settings])

    def _shown_answer(self, question: Question) -> str:
        if question.choices:
            return question.choices.texts[min(self._right[question.number])]
        if not question.answers:
            raise DataError(f"{question.where} has no answer to show as an example. Leave num_fewshot out.")
        return question.answers[0]

    def _requests(self, respondent: Respondent) -> tuple[Method, list[Request]]:
        if not respondent.writes_text:
            self._require_classifier(respondent)
            return Labelling(), [to_label(respondent, question) for question in self._questions]
        prompter = Prompter(respondent, self.task.chat, self._examples)
        if self._scoring == "choice":
            requests = [prompter.to_weigh(question, _choices_of(question).texts) for question in self._questions]
            self._room(respondent, requests, [max(map(len, request.choices)) for request in requests])
            return Weighing(), requests
        requests = [prompter.to_write(question) for question in self._questions]
        room = self._room(respondent, requests, [self.task.max_new_tokens or _LEAST_NEW_TOKENS] * self.rows)
        new_tokens = self.task.max_new_tokens or self._usual_new_tokens(respondent, prompter, room)
        return Writing(respondent.tokenizer, new_tokens, self._stops(prompter)), requests

    def _room(self, respondent: Respondent, requests: list[Request], needed: list[int]) -> float:
        """Returns how many tokens fit after the longest prompt, and raises if a row has less than it needs."""
        positions, is_causal = respondent.kind.max_positions or math.inf, respondent.kind.name == "generation"
        for question, request, more in zip(self._questions, requests, needed, strict=True):
            if (len(request.ids) + more if is_causal else max(len(request.ids), more + 1)) > positions:
                raise DataError(
                    f"{question.where}: a prompt of {len(request.ids):,} tokens and {more:,} for its answer exceed "
                    f"the model's {positions:,} positions. Shorten the prompt, or lower num_fewshot or max_new_tokens."
                )
        return positions - (max(len(request.ids) for request in requests) if is_causal else 1)

    def _usual_new_tokens(self, respondent: Respondent, prompter: Prompter, room: float) -> int:
        """It goes in powers of two, so that a few more rows seldom change it, and with it every cached answer."""
        tokens = _NEW_TOKENS.get(scoring.name_of(self._scoring), _NEW_TOKENS_OTHERWISE)
        if self._scoring != "numeric":
            longest = max((answer for question in self._questions for answer in question.answers), key=len, default="")
            length = len(respondent.tokenizer(longest, verbose=False)["input_ids"])
            tokens = max(tokens, 2 << length.bit_length())
        reasons = prompter.is_chat and can_reason(str(respondent.tokenizer.chat_template))
        tokens += _REASONING_TOKENS * reasons
        return tokens if tokens <= room else 1 << int(math.log2(room))

    def _stops(self, prompter: Prompter) -> list[str]:
        """Without a chat template a model seldom stops, and goes on to make up the next question."""
        if self.task.stop is not None or prompter.is_chat or not prompter.is_causal or callable(self._scoring):
            return listed(self.task.stop)
        answers = [answer for question in self._questions for answer in question.answers]
        ends = ["\n", "\n\n"] if self._scoring == "exact" else ["\n\n"]
        return [end for end in ends if not any(end in answer for answer in answers)][:1]

    def _require_classifier(self, respondent: Respondent) -> None:
        kind, problem = respondent.kind.title, getattr(respondent.config, "problem_type", None)
        if kind != "classification" or problem not in (None, "single_label_classification"):
            raise ModelError(
                f"{respondent.name} is for {str(problem or kind).replace('_', ' ')}, and a task needs a model that "
                "reads text and then writes text or picks one label. Leave tasks out."
            )
        self.task.refuse([*_OF_WRITING, "num_fewshot"] + ["chat"] * bool(self.task.chat), "a classifier")
        if self._scoring == "choice":
            raise ModelError(f"{respondent.name} picks one of its own labels. Give it rows without choices.")
        if not callable(self._scoring):
            self._right_labels(respondent)

    def _right_labels(self, respondent: Respondent) -> list[frozenset[int]]:
        """An answer is a label's name, or else its id."""
        labels = _labels_of(respondent)
        ids = {str(index): index for index in range(len(labels))}
        ids |= {label.casefold(): index for index, label in enumerate(labels)}
        for question in self._questions:
            for answer in question.answers:
                if answer.casefold() not in ids:
                    raise DataError(
                        f"{question.where}: {answer!r:.60} is not one of the model's labels, which are "
                        f"{some(map(repr, labels), 10)}. Write a label or its id."
                    )
        return [frozenset(ids[answer.casefold()] for answer in question.answers) for question in self._questions]


def _picked(
    metric: str, picks: list[Any], options: list[tuple[str, ...]], rights: list[frozenset[int]], prompts: str
) -> _Answers:
    texts = ["" if pick is None else each[pick] for pick, each in zip(picks, options, strict=True)]
    expected = [" | ".join(each[x] for x in sorted(right)) for each, right in zip(options, rights, strict=True)]
    return _Answers(texts, metric, [x in right for x, right in zip(picks, rights, strict=True)], expected, 0, prompts)


def _likeliest(likelihoods: list[float]) -> int | None:
    """A model whose outputs are not numbers has chosen nothing."""
    return None if any(map(math.isnan, likelihoods)) else likelihoods.index(max(likelihoods))


def _choices_of(question: Question) -> Choices:
    if question.choices is None:
        raise DataError(
            f"{question.where} has no choices. List them in a column called 'choices', or name theirs with "
            "wb.Task(..., choices_column=...)."
        )
    return question.choices


def _labels_of(respondent: Respondent) -> tuple[str, ...]:
    return tuple(str(respondent.config.id2label[index]) for index in range(respondent.config.num_labels))


def _stem(path: Path) -> str:
    return path.resolve().name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem
