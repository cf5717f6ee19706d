"""Calls lm-eval, with its answers cached and its progress reported, and puts back the global state that it changes.

`simple_evaluate` would read the data again for each model, and start programs to describe the machine. So its seeds
and defaults are set here, and tests hold the figures equal to its own.
"""

import copy
import logging
import os
import random
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial, partialmethod
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import numpy
import torch

from workbench.accuracy.ready import OnShare
from workbench.accuracy.respondent import NotCached, Respondent
from workbench.accuracy.task import Task
from workbench.errors import DataError, WorkbenchError, first_line
from workbench.storage.cache import digest


class _FromCaller(BaseException):
    """Carries an error of the progress callback past the handling of lm-eval's own errors."""


@contextmanager
def running_lm_eval(name: str) -> Iterator[None]:
    """Within this, the seeds are lm-eval's, its bars are hidden, and its errors are ours."""
    if find_spec("lm_eval") is None:
        raise WorkbenchError(
            f"{name} is no file of prompts and answers, and running it as a task of lm-eval's needs lm-eval. "
            'Check the path, or run in Workbench\'s folder: pip install ".[tasks]"'
        )
    variables, states = set(os.environ), (random.getstate(), numpy.random.get_state())
    try:
        from lm_eval.api import task as task_module
        from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

        random.seed(DEFAULT_RANDOM_SEED)
        numpy.random.seed(DEFAULT_OTHER_SEED)
        with _seeded(torch.device("cpu")), _replaced(task_module, "tqdm", partial(task_module.tqdm, disable=True)):
            yield
    except _FromCaller as carrier:
        raise carrier.args[0] from None
    except (WorkbenchError, NotCached):
        raise
    except torch.OutOfMemoryError:
        raise WorkbenchError(
            f"lm-eval ran out of memory on {name}. Lower the task's batch_size or num_fewshot."
        ) from None
    except Exception as error:  # A task is a program of its own, and may raise anything.
        raise DataError(
            f"lm-eval cannot run {name} ({type(error).__name__}: {first_line(error)}). Check the task's definition, "
            "and that the model has the positions for it."
        ) from error
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])
        for variable in os.environ.keys() - variables:
            del os.environ[variable]


def evaluate(loaded: Any, task: Task, respondent: Respondent, on_share: OnShare) -> dict[str, list[dict[str, Any]]]:
    """Returns lm-eval's record of each row, by task."""
    from lm_eval.defaults import DEFAULT_OTHER_SEED
    from lm_eval.evaluator import evaluate

    for member in loaded["tasks"].values():
        member.set_fewshot_seed(seed=DEFAULT_OTHER_SEED)
    model = _CachedModel(respondent, task.batch_size, list(loaded["tasks"].values()), on_share)
    settings = {"limit": task.limit, "apply_chat_template": bool(task.chat), "fewshot_as_multiturn": True}
    return dict(evaluate(lm=model, task_dict=loaded, bootstrap_iters=0, **settings)["samples"])


class _CachedModel:
    """What lm-eval takes for a model. It passes the requests that the cache cannot answer to lm-eval's `hf` model."""

    rank, world_size, tokenizer_name = 0, 1, ""

    def __init__(self, respondent: Respondent, batch_size: int | None, members: list[Any], on_share: OnShare) -> None:
        self.tokenizer = respondent.tokenizer
        self.chat_template_args: dict[str, Any] = {}
        self._respondent, self._batch_size, self._members, self._on_share = respondent, batch_size, members, on_share
        self._waiting: dict[str, deque[str]] = {}
        self._done = self._total = 0

    def apply_chat_template(self, *arguments: Any, **keywords: Any) -> str:
        from lm_eval.models.huggingface import HFLM

        return str(HFLM.apply_chat_template(self, *arguments, **keywords))

    def _respond(self, kind: str, requests: Sequence[Any]) -> list[Any]:
        known, release = self._respondent.store.answers, version("lm_eval")
        keys, missing, repeats, self._waiting = [], {}, Counter[str](), defaultdict(deque)
        for request in requests:
            asked = digest([kind, request.args])
            repeats[asked] += 1  # A task that samples asks the same thing several times.
            keys.append(key := digest([asked, repeats[asked], release, self._batch_size or 1]))
            if key not in known:
                missing[key] = request
                self._waiting[asked].append(key)
        self._total = sum(instance.repeats for member in self._members for instance in member.instances)
        self._done += len(requests) - len(missing)
        if missing:
            self._report()
            model = self._stock_model()
            with _seeded(model.device):
                answers = getattr(model, kind)(list(missing.values()), disable_tqdm=True)
            if unannounced := {key: x for key, x in zip(missing, answers, strict=True) if key not in known}:
                self._respondent.store.add(unannounced)
        return [known[key] if isinstance(known[key], str | float) else tuple(known[key]) for key in keys]

    loglikelihood = partialmethod(_respond, "loglikelihood")
    loglikelihood_rolling = partialmethod(_respond, "loglikelihood_rolling")
    generate_until = partialmethod(_respond, "generate_until")

    def add_partial(self, kind: str, arguments: Any, answer: Any) -> None:
        """lm-eval calls this with each answer as it comes."""
        if waiting := self._waiting.get(digest([kind, arguments])):
            self._respondent.store.add({waiting.popleft(): answer})
            self._done += 1
            self._report()

    def _report(self) -> None:
        try:
            self._on_share(self._done / self._total)
        except Exception as error:
            raise _FromCaller(error) from None

    def _stock_model(self) -> Any:
        """lm-eval would tie the model's weights again and give the tokenizer a padding token. Both stay as they are."""
        from lm_eval.models.huggingface import HFLM

        loaded, logger = self._respondent.loaded(), logging.getLogger(HFLM.__module__)
        backend = "causal" if self._respondent.kind.name == "generation" else "seq2seq"
        # It warns of every model that it has not loaded itself.
        with _replaced(loaded.model, "tie_weights", lambda: None), _replaced(logger, "disabled", True):
            model = HFLM(
                loaded.model, backend, tokenizer=copy.deepcopy(self.tokenizer), batch_size=self._batch_size or 1
            )
        model.set_cache_hook(self)
        return model


@contextmanager
def _seeded(device: torch.device) -> Iterator[None]:
    """Only the generators of that kind of device are touched, since reading a GPU's takes some of its memory."""
    from lm_eval.defaults import DEFAULT_OTHER_SEED

    if device.type == "cpu":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(DEFAULT_OTHER_SEED)
            yield
    else:
        with torch.random.fork_rng(range(torch.accelerator.device_count()), device_type=device.type):
            torch.manual_seed(DEFAULT_OTHER_SEED)
            yield


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)
