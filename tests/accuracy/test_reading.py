"""Every form of a task gives the same questions, or a message that names the cause."""

import gzip
import itertools
import json
import pickle

import datasets
import pandas
import pytest

import workbench as wb
from tests.accuracy.sums import write_rows
from workbench.accuracy import questions
from workbench.accuracy.task import Task
from workbench.api.accuracy import read_tasks

ROWS = [{"question": "Où est, le Louvre?", "answer": "Paris"}, {"question": "2 + 2?", "answer": "4"}]
PAIRS = [tuple(row.values()) for row in ROWS]
COLOURS = ["red", "green", "blue"]


def fingerprint(task):
    (ready,) = read_tasks(task)
    return ready.fingerprint


def refusal(task):
    with pytest.raises(wb.WorkbenchError) as caught:
        read_tasks(task)
    return str(caught.value)


def choosing(*answers, choices=COLOURS):
    return [{"question": "Which?", "choices": choices, "answer": answer} for answer in answers]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'question,answer\n"Où est, le Louvre?",Paris\n2 + 2?,4\n'.encode()),
        (
            "a.csv",
            "Quiz;\r\n\r\nPrompt;Expected Answer\r\nOù est, le Louvre? ;Paris\r\n;\r\n2 + 2?;4\r\n".encode("cp1252"),
        ),
        ("a.tsv", "id\tinput\ttarget\n1\tOù est, le Louvre?\tParis\n2\t2 + 2?\t4".encode("utf-16")),
        ("a.json", json.dumps({"train": ROWS[:1], "test": ROWS}).encode()),
        ("a.jsonl.gz", gzip.compress("\n".join(map(json.dumps, ROWS)).encode(), mtime=0)),
        ("a.parquet", pandas.DataFrame(ROWS).to_parquet()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert fingerprint(tmp_path / name) == fingerprint(ROWS) != fingerprint(ROWS[:1])
    assert read_tasks(str(tmp_path / name))[0].names == ["a"]


def test_objects_and_folders(tmp_path):
    table = datasets.Dataset.from_list(ROWS)
    write_rows(tmp_path / "train.jsonl", ROWS[:1]), write_rows(tmp_path / "test.jsonl", ROWS)
    chats = [[{"from": "human", "value": prompt}, {"from": "gpt", "value": answer}] for prompt, answer in PAIRS]
    forms = [
        *(pandas.DataFrame(ROWS), table, table.to_dict(), iter(ROWS), PAIRS, [ROWS], chats, tmp_path),
        datasets.DatasetDict(train=table.select([0]), validation=table),
        [row | {"source": "quiz"} for row in ROWS],
        pandas.DataFrame({"messages": [json.dumps(chat) for chat in chats]}),
        {"source": [{"q": q, "a": a} for q, a in PAIRS], "prompt_column": "Q", "answer_column": "a"},
        Task([*ROWS, {"question": "More?", "answer": "No"}], limit=2),
    ]
    assert [fingerprint(form) for form in forms] == [fingerprint(ROWS)] * len(forms)
    assert fingerprint(Task(tmp_path, splits="train")) == fingerprint(Task(ROWS[:1]))


def test_a_passage_goes_before_its_question_and_several_answers_are_kept(tmp_path):
    wanted = fingerprint([{"prompt": "It is in NYC.\n\nWhere?", "answer": ["NYC", "New York"]}])
    row = {"question": "Where?", "context": "It is in NYC."}
    assert fingerprint([row | {"answers": {"text": ["NYC", "New York"], "answer_start": [9, 0]}}]) == wanted
    pandas.DataFrame([row | {"answer": ["NYC", "New York"]}]).to_csv(tmp_path / "a.csv")
    assert fingerprint(tmp_path / "a.csv") == wanted
    assert fingerprint([row | {"answer": '["NYC", "New York"]'}]) != wanted


def test_every_spelling_of_choices_and_their_answers(tmp_path):
    datasets.Dataset.from_list(choosing(0, 2)).to_pandas().to_csv(tmp_path / "arrays.csv")
    assert "['red' 'green' 'blue']" in (tmp_path / "arrays.csv").read_text()
    columns = [{"question": "Which?", "A": "red", "B": "green", "C": "blue", "D": "", "answer": x} for x in "AC"]
    forms = [
        *(choosing(0, 2), choosing(1, 3), choosing("a", "(C)"), choosing(0.0, "2"), choosing("Red", "blue")),
        *(columns, tmp_path / "arrays.csv", choosing("A", "C", choices="red | green | blue")),
        choosing("1", "3", choices={"text": COLOURS, "label": ["1", "2", "3"]}),
        choosing("X", "Z", choices=dict(zip("XYZ", COLOURS, strict=True))),
        Task(choosing(0, 2, 1), limit=2),
    ]
    assert [fingerprint(form) for form in forms] == [fingerprint(choosing("red", "blue"))] * len(forms)
    assert fingerprint(Task(choosing(1, 2), answer_is="index")) == fingerprint(choosing("green", "blue"))
    assert fingerprint(Task(choosing(1, 2), answer_is="number")) == fingerprint(choosing("red", "green"))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (choosing(1, 2), "may be a position counted from 0 or a position counted from 1"),
        (choosing(0, 2, choices=["2", "1", "0"]), "may be the text of a choice or a position counted from 0"),
        (choosing("A", "B", "E"), "row 3: the answer 'E' is not the letter of a choice"),
        (choosing("A", choices="red, green"), "needs two or more choices"),
        (Task(ROWS, scoring="choice"), "row 1 has no choices"),
        (Task(choosing("A"), stop="\n"), "stop does not apply to a multiple-choice task"),
        (Task(ROWS, scoring="numeric"), "row 1: the answer 'Paris' is not a number"),
        ([("Half of 7?", "3,5")], "could be read as more than one number"),
        ([("?", x) for x in (1, 2, 3, 4, 5, "about 6")], "row 6: the answer 'about 6' is not a number"),
        ([("?", 1), ("?", "#DIV/0!")], "row 2: the answer '#DIV/0!' is not a number"),
        (Task(ROWS, scoring="contain"), "Did you mean 'contains'"),
        (Task(ROWS, scoring=lambda answer: 1), "Make that (answer, expected)"),
        (Task(ROWS, answer_column="anwser"), "Did you mean 'answer'"),
        (Task(ROWS, num_fewshot=2), "leaves none of the 2 rows"),
        ([{"q": "?", "answer": "!"}], "no column for the prompt. Its columns are 'q', 'answer'"),
        ([{"source": "Hund", "target": "dog"}], "no column for the prompt"),
        ([{"prompt": "?"}], "no column for the answer"),
        ([*ROWS, {"question": "?", "answer": " "}], "row 3 has no answer"),
        ([{"question": None, "context": "c", "answer": "!"}], "row 1 has no prompt"),
        ([{"question": [1, 2], "answer": "!"}], "a prompt must be a text"),
        ([ROWS[0] | {"image": "cat.png"}], "text alone"),
        (Task([]), "has no rows"),
        ([3], "cannot be of type int"),
        ("missing/quiz.csv", "There is no task file 'missing/quiz.csv'"),
        ({"source": ROWS, "limt": 3}, "Did you mean 'limit'"),
        ({"source": ROWS, "limit": 0.5}, "limit=0.5 must be a whole number"),
        ({"source": ROWS, "stop": [""]}, "must be a text or a list of texts"),
    ],
)
def test_a_mistake_is_named(task, message):
    assert message in refusal(task)


def test_rows_without_end_are_refused_unless_there_is_a_limit(monkeypatch):
    monkeypatch.setattr(questions, "MAX_ROWS", 2000)
    assert "more than the 2,000 rows" in refusal(itertools.cycle(ROWS))
    assert read_tasks(Task(itertools.cycle(ROWS), limit=30))[0].rows == 30


def test_a_function_of_the_row_needs_no_answers(tmp_path):
    (tmp_path / "prompts.txt").write_text("Write JSON.\n\nWrite more.\n")
    assert read_tasks(Task(tmp_path / "prompts.txt", scoring=lambda answer, row: 1))[0].rows == 2
    assert "no column for the answer" in refusal(tmp_path / "prompts.txt")


def test_tasks_are_read_once_and_reach_another_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "quiz.jsonl", ROWS)
    tasks = read_tasks(["quiz.jsonl", Task("quiz.jsonl", stop=("\n",), scoring="exact", chat=False, limit=1)])
    assert read_tasks(tasks) == tasks and read_tasks(None) == read_tasks([]) == ()
    assert [task.fingerprint for task in pickle.loads(pickle.dumps(tasks))] == [task.fingerprint for task in tasks]
