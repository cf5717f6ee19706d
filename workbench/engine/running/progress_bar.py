"""The view of a run that has no other."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from workbench.engine.events import Event, Listener, Progress
from workbench.errors import Notice


def listening(on_event: Listener | None) -> AbstractContextManager[Listener]:
    return nullcontext(on_event) if on_event else progress_bar()


@contextmanager
def progress_bar() -> Iterator[Listener]:
    """A listener that draws one bar on stderr, or in the notebook, and prints each warning as it comes."""
    from tqdm.auto import tqdm

    layout = "{desc:<9}{percentage:3.0f}% {bar} {n_fmt}/{total_fmt} [{elapsed}<{remaining}]"
    with tqdm(total=1, desc="prepare", bar_format=layout, leave=False, mininterval=0.5) as bar:

        def draw(event: Event) -> None:
            if isinstance(event, Progress) and not bar.disable:  # TQDM_DISABLE leaves a bar without its state.
                if event.phase != bar.desc:
                    bar.set_description_str(event.phase, refresh=False)
                    bar.reset(event.total)
                bar.update(event.done - bar.n)
            elif isinstance(event, Notice) and event.level == "warning":
                bar.write(str(event), file=sys.stderr)

        yield draw
