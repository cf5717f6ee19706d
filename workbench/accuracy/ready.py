"""What the user's own tasks and lm-eval's have in common once they are read."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

from workbench.accuracy.respondent import Respondent
from workbench.accuracy.task import Task
from workbench.quality.accuracy import Flip, TaskResult

Answers = TypeVar("Answers")
OnShare = Callable[[float], None]
"""Is called with the share of a task that is answered."""

_LONGEST_TEXT = 2000


class ReadyTask(ABC, Generic[Answers]):
    """A task that has been read and checked."""

    task: Task
    """Any path in it is absolute."""
    names: list[str]
    """The name of each result. Only a group of lm-eval's gives more than one."""
    rows: int

    @abstractmethod
    def require_answerable(self, respondent: Respondent) -> None:
        """Raises if the model cannot answer. No weight is read."""

    @abstractmethod
    def answers(self, respondent: Respondent, on_share: OnShare) -> Answers:
        """Takes from the cache what it has, and asks the model for the rest."""

    @abstractmethod
    def results(self, compressed: Answers, original: Answers) -> list[TaskResult]:
        """Scores both models' answers."""

    def __repr__(self) -> str:
        return repr(self.task)


def flip_of(row: int, prompt: str, expected: str, original: str, compressed: str, change: float) -> Flip:
    """A long text loses its middle."""
    half = _LONGEST_TEXT // 2
    texts = (prompt, expected, original, compressed)
    prompt, expected, original, compressed = (
        text if len(text) <= _LONGEST_TEXT else f"{text[:half]} … {text[-half:]}" for text in texts
    )
    return Flip(row, prompt, expected, original, compressed, "lost" if change < 0 else "gained")


def notes_on(base_scores: list[float]) -> list[str]:
    if any(base_scores):
        return []
    return ["The original scored nothing on any row, so no loss can show. Check the prompts and the scoring."]
