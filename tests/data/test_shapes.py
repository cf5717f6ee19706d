import re

import pandas as pd
import pytest
import torch

from tests.data.corpus import jsonl, messages_of, prepared, seen, write
from workbench.errors import DataError

CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
RENDERED = "<s><|user|>Why?</s><|assistant|>Because.</s>"
SHAPES = {
    "bare chat": CHAT,
    "messages": {"messages": CHAT},
    "messages beside a prompt": {"prompt": "Why?", "prompt_id": "a1", "messages": CHAT},
    "ShareGPT": {"id": 7, "conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Because."}]},
    "capitals": {"Messages": [{"Role": "User", "Content": "Why?"}, {"Role": " Assistant", "Content": "Because."}]},
    "content in parts": {"messages": [{"role": "user", "content": [{"type": "text", "text": "Why?"}]}, CHAT[1]]},
    "instruction": {"instruction": "Why?", "input": "", "output": "Because.", "data_source": "books"},
    "input and output": {"input": "Why?", "output": "Because."},
    "question": {"Question": "Why?", " answer": "Because."},
    "prompt": {"prompt": "Why?", "completion": "Because."},
    "prompt as messages": {"prompt": CHAT[:1], "completion": CHAT[1:]},
    "unknown column": {"id": 1, "dialogue": CHAT},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_becomes_the_same_chat(tmp_path, shape):
    rows = [SHAPES[shape]] * 2
    assert seen(rows) == seen(write(tmp_path / "rows.jsonl", jsonl(rows))) == [RENDERED] * 2


@pytest.mark.parametrize("shape", ["messages", "ShareGPT", "instruction", "question"])
def test_shapes_survive_pandas(tmp_path, shape):
    frame = pd.DataFrame([SHAPES[shape]])
    parquet = write(tmp_path / "rows.parquet", frame.to_parquet())
    for dataset in (frame, write(tmp_path / "rows.csv", frame.to_csv()), parquet, pd.read_parquet(parquet)):
        assert seen(dataset) == [RENDERED]


def test_an_input_follows_its_instruction_and_a_system_prompt_leads():
    row = {"system": "Be brief.", "instruction": "Add.", "input": "2 2", "output": 4}
    assert seen([row]) == ["<s><|system|>Be brief.</s><|user|>Add.\n\n2 2</s><|assistant|>4</s>"]


def test_ids_win_over_text_and_text_over_its_parts():
    assert seen([{"input_ids": [1, 4], "text": "no"}, {"text": "yes", "messages": CHAT}]) == ["<s><|user|>", "<s>yes"]


def test_an_unclear_column_lists_those_found_and_how_to_choose():
    rows = [{"id": 1, "Title": "A title", "Story": "A story"}]
    with pytest.raises(DataError, match=r"row 1: .* 'id', 'Title', 'Story'.* text_column='Title'"):
        prepared(rows)
    assert seen(rows, text_column="story") == seen(rows, remove_columns="Title") == ["<s>A story"]
    with pytest.raises(DataError, match=r"no column 'Stroy'. Did you mean 'Story'"):
        prepared(rows, text_column="Stroy")


def test_the_first_row_settles_the_column(tmp_path):
    path = write(tmp_path / "rows.csv", "remark,score\nFine,3e-05\n42,4\nPoor,\n")
    assert seen(path) == ["<s>Fine", "<s>42", "<s>Poor"]


def test_preprocessing_adds_columns():
    rows = [{"a": "x", "b": "y"}]
    assert seen(rows, preprocessing_func=lambda row: {"text": row["a"] + row["b"]}) == ["<s>xy"]
    assert rows == [{"a": "x", "b": "y"}]
    with pytest.raises(DataError, match="row 1: preprocessing_func raised KeyError"):
        prepared(rows, preprocessing_func=lambda row: row["c"])


def test_an_unusual_role_is_one_warning():
    data = prepared([[{"role": name, "content": "Hello"}] for name in ("customer", "clerk")])
    assert messages_of(data, "warning").count("has a role that") == 1
    assert "row 1 has" in messages_of(data, "warning") and "customer" not in messages_of(data, "warning")
    assert not messages_of(prepared([CHAT]), "warning")


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (CHAT, "is a single message"),
        ([[CHAT[0], "Because."]], "each message needs 'role'"),
        ([[{"role": "user", "body": "Why?"}]], "has no 'content'"),
        ([[{"role": "user", "content": [{"type": "image"}]}]], "such as an image"),
        (["fine", 3.5], "row 2 holds a value of type float"),
        ([["a", "b"]], "list of str"),
        (torch.ones(2, 3), "whole numbers"),
        ([{"input_ids": [1, 2], "attention_mask": [1]}], "2 token ids but an attention_mask of 1"),
        ([{"input_ids": [1, 2], "attention_mask": ["1", "0"]}], "attention_mask must be a list of 1s and 0s"),
        ([{"id": 1, "score": 0.5}], "no column seems to hold text"),
        ([], "gives no tokens: it is empty"),
        ([{"messages": "[{'role': "}], "not a readable list"),
        ({"a", "b"}, "sorted(dataset)"),
        (42, "of type int"),
    ],
)
def test_rows_that_cannot_be_understood(dataset, message):
    with pytest.raises(DataError, match=re.escape(message)):
        prepared(dataset)
