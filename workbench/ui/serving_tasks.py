"""The function of the Serving tab that runs in the worker, which imports no notebook library."""

from contextlib import chdir
from pathlib import Path
from typing import Any

import workbench as wb
from workbench.processes import Report


def bench(report: Report, *, root: Path, run: Path, **keywords: Any) -> Any:
    """Return the run's Speed, and report the events. `root` is the folder of the runs, which gets scratch files."""
    with chdir(root.parent):
        return wb.bench(run, on_event=report, **keywords)
