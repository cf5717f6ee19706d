"""Which rows each step trains on. It follows from the step's number alone, so a run that resumes needs no more."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.utils.rnn import pad_sequence

from workbench.engine.planning.lesson import Lesson
from workbench.engine.running.team import Team


@dataclass(frozen=True)
class MicroBatch:
    """What goes through the model at once. Short rows are padded at the end, where no earlier token can see it."""

    ids: torch.Tensor
    weights: torch.Tensor
    """Of each position in the mean over all the micro-batches of all ranks; 0 where no token follows."""

    @classmethod
    def of(cls, rows: Sequence[torch.Tensor], among: Sequence[torch.Tensor]) -> "MicroBatch":
        ids = pad_sequence(list(rows), batch_first=True, padding_value=int(rows[0][-1]))
        predicts = torch.arange(ids.shape[1]) < torch.tensor([[len(row) - 1] for row in rows])
        return cls(ids, predicts / sum(len(row) - 1 for row in among))


class Curriculum:
    """The rows are dealt into groups of one step each, once. Every epoch takes the groups in another order."""

    def __init__(self, rows: Sequence[torch.Tensor], lesson: Lesson, team: Team) -> None:
        self._lesson, self._team = lesson, team
        self._rows = [rows[number] for number in self._shuffled(len(rows), 0)]
        self.groups = min(-(-len(rows) // lesson.rows_per_step), lesson.steps)

    def group_at(self, step: int) -> int:
        epoch, place = divmod(step, self.groups)
        return self._shuffled(self.groups, epoch)[place] if epoch else place

    def micro_batches(self, group: int) -> list[MicroBatch]:
        """This rank's. The last group is filled up from the first."""
        size, height = self._lesson.rows_per_step, self._lesson.settings.per_device_train_batch_size
        rows = [self._rows[number % len(self._rows)] for number in range(group * size, (group + 1) * size)]
        own = rows[self._team.rank :: self._team.size]
        return [MicroBatch.of(own[start : start + height], rows) for start in range(0, len(own), height)]

    def _shuffled(self, count: int, epoch: int) -> list[int]:
        generator = torch.Generator().manual_seed((self._lesson.seed * 1_000_003 + epoch) % 2**63)
        return torch.randperm(count, generator=generator, device="cpu").tolist()
