"""The path through `datasets`, with a local folder standing in for the Hub."""

import socket
import threading
from unittest.mock import Mock

import datasets
import huggingface_hub
import pytest
from huggingface_hub.errors import RepositoryNotFoundError

from tests.data.corpus import jsonl, numbered, prepared, seen, started, write
from workbench.data import sources
from workbench.errors import DataError

CARD = """---
configs:
- config_name: main
  default: true
  data_files:
  - {split: train, path: a.jsonl}
  - {split: test, path: b.jsonl}
- config_name: chat
  data_files:
  - {split: train_sft, path: b.jsonl}
  - {split: train_gen, path: a.jsonl}
---
"""
TRAIN = numbered(20)


@pytest.fixture(autouse=True)
def ask_hub(monkeypatch, tmp_path):
    """No test here reaches the network or the user's cache. Returns the stand-in for the one call to the Hub."""
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: pytest.fail("the network was used"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: False)
    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", ask := Mock())
    return ask


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "copy" / "a.jsonl", jsonl({"text": text} for text in TRAIN))
    write(tmp_path / "copy" / "b.jsonl", jsonl([{"text": "other"}]))
    return write(tmp_path / "copy" / "README.md", CARD).parent


@pytest.fixture
def load(monkeypatch, folder):
    """The real `load_dataset`, which finds every Hub id in the folder, and any configuration but 'chat' in 'main'."""
    real = datasets.load_dataset
    mock = Mock(side_effect=lambda _, name, **rest: real(str(folder), name if name == "chat" else "main", **rest))
    monkeypatch.setattr(datasets, "load_dataset", mock)
    return mock


@pytest.mark.parametrize(
    ("name", "repo", "config"),
    [
        ("open_platypus", "garage-bAInd/Open-Platypus", None),
        ("Open-Platypus", "garage-bAInd/Open-Platypus", None),
        ("gsm8k", "openai/gsm8k", "main"),
        ("openai/gsm8k", "openai/gsm8k", "main"),
        ("ultrachat_200k", "HuggingFaceH4/ultrachat_200k", None),
        ("wikitext", "Salesforce/wikitext", "wikitext-2-raw-v1"),
        ("c4", "allenai/c4", "en"),
        ("someone/texts", "someone/texts", None),
    ],
)
def test_names_are_streamed_from_their_repositories(load, name, repo, config):
    assert seen(name, num_calibration_samples=2) == started(TRAIN[:2])
    load.assert_called_once_with(repo, name=config, streaming=True)


@pytest.mark.parametrize(
    ("options", "texts"),
    [
        ({"splits": "train[:50%]"}, TRAIN[:10]),
        ({"splits": {"calibration": "train[:10%]"}}, TRAIN[:2]),
        ({"splits": "test"}, ["other"]),
        ({"dataset_config_name": "chat"}, ["other"]),
        ({"dataset_config_name": "chat", "splits": "train[:1]"}, ["other"]),
    ],
)
def test_splits_and_configurations(load, options, texts):
    assert seen("gsm8k", **options) == started(texts)


def test_a_missing_split_lists_those_there_are(load):
    with pytest.raises(DataError, match=r"no split 'validation'.* It has train, test"):
        prepared("gsm8k", splits="validation")


def test_a_local_copy_with_configurations_needs_no_hub(folder, ask_hub):
    data = prepared(folder, dataset_config_name="main", splits="train[:50%]")
    assert (data.report.source, data.report.rows_used) == ("copy (main), train[:50%]", 10)
    with pytest.raises(DataError, match=r"cannot be loaded.*'main', 'chat'"):
        prepared(folder, dataset_config_name="other")
    ask_hub.assert_not_called()


def test_raw_keywords_reach_datasets(folder):
    assert seen("json", raw_kwargs={"data_files": str(folder / "b.jsonl")}) == ["<s>other"]


def test_later_shards_are_not_opened(load, folder):
    write(folder / "README.md", CARD.replace("train, path: a.jsonl", "train, path: [a.jsonl, broken.jsonl]"))
    write(folder / "broken.jsonl", "{")
    assert seen("c4", num_calibration_samples=20) == started(TRAIN)
    with pytest.raises(DataError, match="cannot be loaded"):
        prepared("c4", num_calibration_samples=21)


def test_no_network_is_said_before_datasets_starts_retrying(load, ask_hub):
    ask_hub.side_effect = ConnectionError("Connection refused")
    with pytest.raises(DataError, match=r"cannot be fetched from the Hub \(Connection refused\).* built-in set"):
        prepared("gsm8k")
    load.assert_not_called()


def test_a_hub_that_never_answers_is_given_up(monkeypatch, ask_hub):
    release = threading.Event()
    ask_hub.side_effect = lambda *args, **kwargs: release.wait(60)
    monkeypatch.setattr(sources, "_HUB_DEADLINE_SECONDS", 0.01)
    try:
        with pytest.raises(DataError, match=r"no answer in 0.01 s.* built-in set"):
            prepared("gsm8k")
    finally:
        release.set()


def test_an_unknown_dataset(ask_hub):
    ask_hub.side_effect = RepositoryNotFoundError("404", response=Mock(headers={}))
    with pytest.raises(DataError, match=r"not a local path.* no repository of that name"):
        prepared("someone/texts")


def test_offline_mode_uses_the_cache_or_says_that_it_lacks_the_dataset(monkeypatch, load, ask_hub):
    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: True)
    assert seen("gsm8k", splits="train[-1:]") == started(TRAIN[-1:])
    load.side_effect = ConnectionError()
    with pytest.raises(DataError, match=r"not in the cache.* built-in set"):
        prepared("gsm8k")
    ask_hub.assert_not_called()
