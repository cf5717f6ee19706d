"""Each template must get the text that it gives for a chat in its own form, whatever form the row has."""

import json

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest
import torch

from tests.data.corpus import jsonl, messages_of, prepared, seen, write
from tests.tokenizer import tiny_tokenizer
from workbench.errors import DataError

CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}(ARGUMENTS){% endfor %}"
LOOPING = "{% for k, v in c.function.arguments | items %}{{ k }}={{ v }};{% endfor %}"
PARTS = "{% for part in m.content %}{{ part.text }}{% endfor %}"


def with_template(body, before=""):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "<s>" + before + "{% for m in messages %}[{{ m.role }}]" + body + "{% endfor %}"
    return {"tokenizer": tokenizer}


def answered(**answer):
    return {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", **answer}]}


CALL = {"name": "look", "arguments": {"at": "é"}}
TEXT_CALL = CALL | {"arguments": '{"at": "é"}'}


@pytest.mark.parametrize(
    "row",
    [
        answered(content=None, tool_calls=[{"type": "function", "function": CALL}]),
        answered(content="", tool_calls=[{"id": "1", "function": TEXT_CALL}]),
        answered(tool_calls=json.dumps([CALL])),
        answered(content=None, function_call=TEXT_CALL),
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "function_call", "value": json.dumps(CALL)}]},
    ],
)
def test_a_tool_call(row):
    for arguments, shown in {
        LOOPING: "at=é;",
        "{{ c.function.arguments | tojson }}": '{"at": "é"}',
        "{{ c.function.arguments }}": '{"at": "é"}',
        "{{ '' + c.function.arguments }}": '{"at": "é"}',
    }.items():
        template = with_template("{{ m.content }}" + CALLS.replace("ARGUMENTS", arguments))
        assert seen([row], **template) == [f"<s>[user]Hi[assistant]look({shown})"]


@pytest.mark.parametrize("body", ["{{ m.content }}", "{{ m.content + '' }}", PARTS])
@pytest.mark.parametrize("content", ["AB", [{"type": "text", "text": "A"}, {"type": "output_text", "text": "B"}]])
def test_content_as_a_string_or_in_parts(body, content):
    assert seen([answered(content=content)], **with_template(body)) == ["<s>[user]Hi[assistant]AB"]


@pytest.mark.parametrize(
    "row",
    [
        answered(content="Yes", reasoning="Hm"),
        answered(content=[{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Yes"}]),
        {"question": "Hi", "reasoning": "Hm", "answer": "Yes"},
        {"messages": [{"role": "user", "content": "Hi"}], "thinking": "Hm", "response": "Yes"},
    ],
)
def test_reasoning(row):
    in_parts = "{% for part in m.content %}{{ part.thinking }}{{ part.text }}{% endfor %}"
    for body in ("{{ m.reasoning_content }}{{ m.content }}", "{{ m.thinking }}{{ m.content }}", in_parts):
        assert seen([row], **with_template(body)) == ["<s>[user]Hi[assistant]HmYes"]


def test_tools_and_calls_in_every_container(tmp_path):
    rows = [
        answered(content="", tool_calls=[{"function": {"name": "f", "arguments": {name: "x"}}}])
        | {"tools": [{"type": "function", "function": {"name": "f", "parameters": {name: {"type": "string"}}}}]}
        for name in ("city", "day")
    ]
    template = with_template("{{ m.content }}" + CALLS.replace("ARGUMENTS", LOOPING), "{{ tools | tojson }}")
    wanted = [template["tokenizer"].apply_chat_template(x["messages"], x["tools"], tokenize=False) for x in rows]
    pyarrow.parquet.write_table(table := pyarrow.Table.from_pylist(rows), path := tmp_path / "rows.parquet")
    pandas.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)
    as_text = [row | {"tools": json.dumps(row["tools"])} for row in rows]
    flat = [{"messages": row["messages"], "functions": [row["tools"][0]["function"]]} for row in rows]
    for dataset in (table, path, pandas.read_parquet(path), datasets.Dataset(table), as_text, flat):
        assert seen(dataset, **template) == wanted
    assert seen(tmp_path / "rows.csv", **template) == wanted


def test_a_tools_result_earlier_turns_and_the_templates_arguments():
    template = with_template("{{ m.content }}", "{{ enable_thinking }}{{ tone }}")
    rows = [
        {"messages": [{"role": "function", "content": {"warm": True}}], "enable_thinking": False},
        {"prompt": "C", "response": "D", "history": [["A", "B"]], "chat_template_kwargs": '{"tone": "dry"}'},
    ]
    assert seen(rows, **template) == ['<s>False[tool]{"warm": true}', "<s>dry[user]A[assistant]B[user]C[assistant]D"]


def test_what_a_template_has_no_place_for_is_named():
    row = answered(content="", reasoning="Hm", tool_calls=[CALL]) | {"tools": [{"name": "look"}]}
    said = messages_of(prepared([row]), "warning")
    assert [kind for kind in ("reasoning", "tool calls", "tools", "user") if f"out the {kind} " not in said] == ["user"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [7, 8], "pixel_values": torch.ones(3, 2, 2)}, r"remove_columns=\['pixel_values'\]"),
        (answered(content="<image>") | {"image": "cat.png"}, "takes only text"),
        (answered(content=[{"type": "image", "text": None}]), "other than text"),
        (answered(tool_calls=[{"arguments": {}}]), "a tool call needs a 'name'"),
        (answered(content="Yes") | {"tools": "a hammer"}, "must hold JSON objects"),
        (answered(content="Yes") | {"chat_template_kwargs": {"chat_template": "x"}}, "template of its own"),
    ],
)
def test_what_cannot_reach_the_model_is_refused(row, message):
    with pytest.raises(DataError, match=message):
        prepared([row])


def test_the_text_beside_images_is_used_on_request(tmp_path):
    path = write(tmp_path / "rows.jsonl", jsonl([{"text": "A cat", "pixel_values": [[0.5]]}]))
    assert seen(path, remove_columns="pixel_values") == seen(path, text_column="text") == ["<s>A cat"]
