"""Hub datasets, streamed through `datasets`."""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.data.options import Split, choose_split, take
from workbench.errors import SIGN_IN, DataError, first_line, refusal

# llm-compressor's names, each with its Hub id and the configuration used when none is given.
SHORT_NAMES = {
    "c4": ("allenai/c4", "en"),
    "cnn_dailymail": ("abisee/cnn_dailymail", "3.0.0"),
    "evolcodealpaca": ("theblackcat102/evol-codealpaca-v1", None),
    "gsm8k": ("openai/gsm8k", "main"),
    "open_platypus": ("garage-bAInd/Open-Platypus", None),
    "perfectblend": ("mlabonne/open-perfectblend", None),
    "ultrachat_200k": ("HuggingFaceH4/ultrachat_200k", None),
    "wikitext": ("Salesforce/wikitext", "wikitext-2-raw-v1"),
}
_DEADLINE_SECONDS = 5.0
_INSTEAD = "Leave dataset out (or pass dataset='builtin') to use the built-in set, or pass a local file."


@dataclass(frozen=True)
class Repository:
    """`path` is a Hub id if `remote`, or else a folder laid out like a Hub dataset, or a format such as "json"."""

    path: str
    config: str | None
    remote: bool = True

    @property
    def label(self) -> str:
        return (self.path if self.remote else Path(self.path).name) + (f" ({self.config})" if self.config else "")


def is_short_name(name: str) -> bool:
    return _canonical(name) in SHORT_NAMES


def resolve(name: str, config: str | None) -> Repository:
    """The Hub id and configuration that a name stands for."""
    repo, default = SHORT_NAMES.get(_canonical(name), (name, dict(SHORT_NAMES.values()).get(name)))
    return Repository(repo, config or default)


def read_split(repo: Repository, keywords: Mapping[str, Any], split: Split) -> Iterator[Any]:
    from huggingface_hub import is_offline_mode

    offline = repo.remote and is_offline_mode()
    if repo.remote and not offline:
        _check_reachable(repo.path, keywords.get("token"))

    import datasets

    try:
        # A stream cannot come from the cache, but a dataset that was downloaded whole can.
        loaded = datasets.load_dataset(repo.path, **{"name": repo.config, **keywords, "streaming": not offline})
        name = choose_split(split.name, loaded, repo.label)
        sizes = loaded[name].info.splits or {}
        yield from take(loaded[name], split, (sizes[name].num_examples or None) if name in sizes else None)
    except DataError:
        raise
    except Exception as error:  # datasets passes on the errors of every library beneath it.
        if offline:
            raise DataError(f"{repo.label} is not in the cache, and HF_HUB_OFFLINE is set. {_INSTEAD}") from None
        cause = refusal(error, repo.path) or f"{repo.label} cannot be loaded: {error}"
        raise DataError(f"{cause}\n{_INSTEAD}") from None


def _canonical(name: str) -> str:
    name = name.strip().lower().replace("-", "_")
    return "ultrachat_200k" if name == "ultrachat" else name


def _check_reachable(repo: str, token: Any) -> None:
    """`datasets` retries for minutes, and no timeout covers a name lookup, so ask once, in a thread we can leave."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RepositoryNotFoundError

    outcome: list[Exception | None] = []

    def ask() -> None:
        try:
            HfApi().dataset_info(repo, timeout=_DEADLINE_SECONDS, expand=["sha"], token=token)
            outcome.append(None)
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_DEADLINE_SECONDS)
    error = outcome[0] if outcome else TimeoutError(f"no answer in {_DEADLINE_SECONDS:g} s")
    if error and (cause := refusal(error, repo)):
        raise DataError(f"{cause} {_INSTEAD}")
    if isinstance(error, RepositoryNotFoundError):
        raise DataError(
            f"{repo!r} is neither a local path nor a Hub dataset that you can read. "
            f"Check the name; if it is private, {SIGN_IN}. {_INSTEAD}"
        )
    if error is not None:
        reason = first_line(error)
        raise DataError(
            f"The dataset {repo} is not a local path, and the Hugging Face Hub cannot be reached ({reason}). "
            f"Check the network, or set HF_HUB_OFFLINE=1 to use a cached copy. {_INSTEAD}"
        )
