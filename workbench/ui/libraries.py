"""Using torch and transformers from the kernel's background threads.

Two threads cannot load them at once: their modules import each other in circles, and transformers replaces its own
module as it loads, so a `from transformers import ...` that has to wait gets the old one. The user's imports take no
lock of ours, so the libraries are loaded only while none of the user's code runs.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module

from IPython.core.getipython import get_ipython

_SHARED_MODULES = (
    "torch",
    "transformers",
    "transformers.modeling_utils",
    "transformers.modeling_layers",
    "transformers.generation.utils",
    "transformers.tokenization_python",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "compressed_tensors",
)
"""With these loaded, a plan imports nothing more of transformers than the modules of one architecture."""

_LOADING = threading.Lock()
_ONE_AT_A_TIME = threading.Lock()
_THREADS_MAY_GO = threading.Event()


@cache
def schedule_loading() -> None:
    """In a notebook, load them after this cell, so that its widget shows at once. The next cell waits for them."""
    shell = get_ipython()
    if shell is None or not _is_users_thread():
        load()
        return

    def after_cell() -> None:
        if _is_users_thread():  # The browser's messages raise this event too, in a thread of their own.
            shell.events.unregister("post_execute", after_cell)
            _THREADS_MAY_GO.set()

    def before_cell(_: object) -> None:
        shell.events.unregister("pre_run_cell", before_cell)
        load()

    shell.events.register("post_execute", after_cell)
    shell.events.register("pre_run_cell", before_cell)


def load() -> None:
    """Import them now. The user's thread must, before it waits for one of ours that waits for the cell to end."""
    try:
        with _LOADING:
            for name in _SHARED_MODULES:
                import_module(name)
    finally:
        _THREADS_MAY_GO.set()


@contextmanager
def libraries() -> Iterator[None]:
    """Use them, one thread at a time, since transformers cannot import or build models in two at once."""
    if not _is_users_thread():
        _THREADS_MAY_GO.wait()
    load()
    with _ONE_AT_A_TIME:
        yield


def _is_users_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
