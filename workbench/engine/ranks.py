"""`device=[...]`: the calling process is rank 0, and each further device gets a worker process."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import torch

from workbench.engine.distributed import ProcessGroup, local_group
from workbench.errors import RankError, with_notes_of
from workbench.processes import Failure, Report, Worker, WorkerDied

RankWork = Callable[[Callable[[], ProcessGroup]], None]
"""What a rank does. It calls its argument to join the group, once nothing can fail before the first collective."""

_EXIT_SECONDS = 5
"""How long rank 0 waits for a rank to exit and tell why, after the group has broken."""


@contextmanager
def started_group(works: Sequence[RankWork]) -> Iterator[ProcessGroup]:
    """Yield a process group of this process and one worker for each of `works`. The workers end with the block."""
    size = len(works) + 1
    all_threads = torch.get_num_threads()
    threads = max(all_threads // size, 1)
    with ExitStack() as stack:
        store_file = str(Path(stack.enter_context(tempfile.TemporaryDirectory()), "ranks"))
        torch.set_num_threads(threads)
        stack.callback(torch.set_num_threads, all_threads)

        workers = {rank: stack.enter_context(closing(Worker(__name__))) for rank in range(1, size)}
        for (rank, worker), work in zip(workers.items(), works, strict=True):
            worker.submit(_run_rank, work=work, store_file=store_file, rank=rank, size=size, threads=threads)
            worker.exit_when_done()
        for rank, worker in workers.items():
            _wait_until_ready(rank, worker)

        group = local_group(store_file, 0, size)
        stack.callback(group.leave)
        try:
            yield group
        except RankError as broken:
            group.leave()
            causes = " ".join(_causes(workers))
            raise with_notes_of(broken, RankError(causes or str(broken))) from None


def _run_rank(report: Report, *, work: RankWork, store_file: str, rank: int, size: int, threads: int) -> None:
    """The task of a worker. It reports once, when it is ready to join."""

    def join() -> ProcessGroup:
        report("ready")
        return local_group(store_file, rank, size)

    torch.set_num_threads(threads)
    with suppress(RankError):  # It has lost another rank, and that one's failure is the cause to tell.
        work(join)


def _wait_until_ready(rank: int, worker: Worker) -> None:
    try:
        kind, _ = worker.receive()
    except Failure as failure:
        raise RankError(_describe(rank, "cannot start", failure)) from None
    if kind == "done":
        raise RankError(f"Rank {rank} ended before it joined the others.")


def _causes(workers: dict[int, Worker]) -> Iterator[str]:
    """Yield a sentence for each rank that has failed."""
    for rank, worker in workers.items():
        try:
            if worker.has_exited(_EXIT_SECONDS):
                worker.receive()
        except Failure as failure:
            yield _describe(rank, "failed", failure)


def _describe(rank: int, verb: str, failure: Failure) -> str:
    if not isinstance(failure, WorkerDied):
        return f"Rank {rank} {verb}: {failure}\n{failure.details}".strip()
    log = "" if failure.was_killed else failure.details
    return f"Rank {rank} {failure.how}.\n{log}".strip()
