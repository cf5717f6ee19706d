"""`device=[...]`: a process for each device but the first, which the calling process takes.

Each gets a pickled `Assignment` on its standard input. On its standard output it pickles None once it is ready to
join, and its error if it has one.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

import torch

from workbench import processes
from workbench.engine.distributed import ProcessGroup, local_group
from workbench.errors import RankError, WorkbenchError, with_notes_of

_LAST_WORDS_SECONDS = 5


@dataclass(frozen=True)
class Assignment:
    work: Callable[[Callable[[], ProcessGroup]], None]
    """It calls its argument to join the team, once nothing is left that could fail before the first exchange."""
    meeting_file: str
    rank: int
    size: int
    threads: int


@contextmanager
def started_group(works: Sequence[Callable[[Callable[[], ProcessGroup]], None]]) -> Iterator[ProcessGroup]:
    """This process as the leader of one more for each of `works`. They end when this does."""
    size, threads = len(works) + 1, torch.get_num_threads()
    with ExitStack() as stack:
        meeting_file = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "ranks")  # noqa: PTH118
        torch.set_num_threads(share := max(threads // size, 1))
        stack.callback(torch.set_num_threads, threads)
        ranks = [_Rank(Assignment(work, meeting_file, rank, size, share), stack) for rank, work in enumerate(works, 1)]
        for rank in ranks:
            rank.wait_until_ready()
        stack.callback((world := local_group(meeting_file, 0, size)).leave)
        try:
            yield world
        except RankError as lost:
            world.leave()
            causes = [cause for rank in ranks if (cause := rank.failure())]
            raise with_notes_of(lost, RankError(" ".join(causes) or str(lost))) from None


class _Rank:
    def __init__(self, assignment: Assignment, stack: ExitStack) -> None:
        self._rank = assignment.rank
        self._log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        request = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        pickle.dump(assignment, request)
        request.seek(0)
        self._process = stack.enter_context(processes.start(__name__, request, self._log))
        stack.callback(self._process.kill)
        self._replies: Any = self._process.stdout

    def wait_until_ready(self) -> None:
        try:
            error = pickle.load(self._replies)
        except EOFError:
            raise RankError(self.failure()) from None
        if error:
            raise RankError(f"Rank {self._rank} cannot start: {error}")

    def failure(self) -> str:
        """Why it ended, unless that was only for want of the others."""
        try:
            status = self._process.wait(_LAST_WORDS_SECONDS)
        except subprocess.TimeoutExpired:
            return ""
        with suppress(EOFError):
            error = pickle.load(self._replies)
            return "" if isinstance(error, RankError) else f"Rank {self._rank} failed: {error}"
        if status == -signal.SIGKILL:
            return f"Rank {self._rank} was killed, most likely because memory ran out."
        return f"Rank {self._rank} ended with status {status}:\n{processes.end_of(self._log)}" if status else ""


def _end_with_leader() -> None:
    """A leader that is killed cannot end its ranks, and a solve would hold their devices until it was over."""
    processes.outlive_parent()
    os._exit(1)


def _serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    def reply(error: WorkbenchError | None) -> None:
        pickle.dump(error, replies)
        replies.flush()

    def join() -> ProcessGroup:
        reply(None)
        return local_group(assignment.meeting_file, assignment.rank, assignment.size)

    threading.Thread(target=_end_with_leader, daemon=True).start()
    assignment = pickle.load(requests)
    torch.set_num_threads(assignment.threads)
    try:
        assignment.work(join)
    except WorkbenchError as error:
        with suppress(BrokenPipeError):
            reply(RankError(str(error)) if isinstance(error, RankError) else WorkbenchError(str(error)))


if __name__ == "__main__":
    _serve(sys.stdin.buffer, processes.open_replies())
