"""The runs that are kept on the disk: listing, measuring, comparing and deleting them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from workbench.engine import runs
from workbench.engine.events import Event, Progress
from workbench.errors import WorkbenchError
from workbench.ui import tasks
from workbench.ui.child import Child
from workbench.ui.failures import as_failure
from workbench.ui.jobs import Jobs
from workbench.ui.latest import Latest, Publish
from workbench.ui.libraries import libraries
from workbench.ui.original import located
from workbench.ui.state import Listing, State, Status, whole_number


class Shelf:
    """It reads the disk only once `refresh` has been called, and from then on after every run."""

    def __init__(self, state: State, jobs: Jobs) -> None:
        self._state, self._jobs, self._listings = state, jobs, Latest(state)
        self._earlier, self._is_open = runs.kept_runs(), False
        state.observe(lambda _: self.refresh() if self._is_open else None, "runs")
        state.observe(lambda _: state.update(run_answers={}), "picked")

    def results(self) -> list[Any]:
        """Those that were there when the workbench was made, and its own."""
        own, earlier = [x for x in self._state.runs if x.folder.is_dir()], [x for x in self._earlier if x.is_dir()]
        if not earlier:
            return own
        with libraries():
            from workbench.engine.result import opened

        return [*opened(earlier), *own]

    @property
    def table(self) -> Any:
        """The Comparison on show, if there is one."""
        return self._state.listing.table if self._state.listing else None

    def refresh(self) -> None:
        self._is_open = True
        self._listings.request(self._list)

    def wait(self) -> None:
        self._listings.wait()

    def add(self, checkpoint: str) -> None:
        """A checkpoint from elsewhere. Unless its own record names its original, that is the workbench's model."""
        state = self._state
        if not checkpoint.strip():
            raise WorkbenchError("Name a checkpoint: a folder or a Hub id.")
        base = located(state.model.strip()) if isinstance(state.model, str) and state.has_model else ""

        def work(child: Child) -> str:
            folder = child.call(tasks.admit, lambda _: None, source=located(checkpoint.strip()), has_base=bool(base))
            runs.set_others(runs.others() | {folder: base})
            self.refresh()
            return self._measure(child)

        self._start("Opening the checkpoint…", work)

    def measure(self) -> None:
        self._start("Measuring…", self._measure)

    def answer(self) -> None:
        """The picked runs and their original answer the prompts."""
        state = self._state
        prompts = [prompt for prompt in state.prompts if prompt.strip()]
        keywords: dict[str, Any] = state.settings().only("device", "trust_remote_code")
        keywords |= {"sources": self.table.sources(state.picked), "prompts": prompts, "chat": state.chat}
        if (new_tokens := whole_number(state.new_tokens, "New tokens")) is not None:
            keywords["max_new_tokens"] = new_tokens

        def show(answers: tuple[str, list[str]]) -> None:
            state.run_answers = state.run_answers | {answers[0]: list(zip(prompts, answers[1], strict=True))}

        state.run_answers = {}
        self._start("Generating, one model at a time…", lambda child: child.call(tasks.answer, show, **keywords) or "")

    def delete(self, folders: list[Path]) -> None:
        """A checkpoint from elsewhere only leaves the list."""
        state = self._state
        self._jobs.require_idle()
        try:
            for folder in folders:
                if str(folder) in (listed := runs.others()):
                    runs.set_others({name: base for name, base in listed.items() if name != str(folder)})
                    continue
                with libraries():
                    for notice in runs.delete_run(folder):
                        state.compare_status = Status("done", notice.message)
        finally:
            if state.runs and not state.runs[-1].folder.is_dir():
                # The panels for the latest run cannot go back to an earlier one, whose original may be gone.
                self._earlier += [result.folder for result in state.runs]
                state.update(runs=(), answers=())
            self.refresh()

    def delete_unfinished(self) -> None:
        self._jobs.require_idle()
        with libraries():
            from workbench.engine.running.journal import discard_journal

        for folder in (folder for folder in runs.unfinished_runs() if not folder.suffix):
            discard_journal(folder)
        self._state.unfinished = None
        self.refresh()

    def _start(self, doing: str, work: Callable[[Child], str]) -> None:
        state = self._state
        with state.lock:
            self._jobs.require_idle()
            state.compare_status = Status("working", doing)
            self._jobs.start("compare", lambda child: state.update(compare_status=Status("done", work(child))))

    def _measure(self, child: Child) -> str:
        def show(event: Event) -> None:
            if isinstance(event, Progress):
                self._state.compare_status = Status("working", f"Measuring {event.detail}…")

        try:
            child.call(
                tasks.measure, show, where=Path.cwd(), **self._state.settings().only("device", "trust_remote_code")
            )
        finally:
            self.refresh()
        return ""

    def _list(self, publish: Publish) -> None:
        try:
            if len(present := {x: base for x, base in runs.others().items() if Path(x).exists()}) < len(runs.others()):
                runs.set_others(present)
            with libraries():
                from workbench.engine.compare import kept_entries, tabulate

                entries, problems = kept_entries()
                table = tabulate(entries, None, {}, None) if entries else None
        except Exception as error:
            table, problems = None, [str(as_failure(error))]
        picked = tuple(name for name in self._state.picked if table is not None and name in table.entries)
        unfinished = sum(map(runs.used_bytes, runs.unfinished_runs()))
        publish(listing=Listing(table, problems, unfinished), picked=picked)
