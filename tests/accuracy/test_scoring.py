import numpy
import pytest

import workbench as wb
from workbench.accuracy.questions import read_questions
from workbench.accuracy.replies import answer_in
from workbench.accuracy.scoring import inferred_scoring, score
from workbench.accuracy.task import Task


def questions(*answers):
    return read_questions(Task([{"prompt": "?", "answer": answer, "id": 7} for answer in answers]), None, True)


@pytest.mark.parametrize(
    ("scoring", "expected", "right", "wrong"),
    [
        ("exact", "Paris", ["paris", " **Paris**.", '"Paris."'], ["It is Paris", "Parisian", ""]),
        ("exact", ["NYC", "New York"], ["nyc", "New  York"], ["York"]),
        ("exact", "...", ["..."], ["", "!"]),
        ("exact", 2.0, ["2"], ["20"]),
        ("contains", "no", ["No, never.", "I say _no_"], ["I know", "nothing"]),
        ("contains", "7", ["It is 7.", "(7)"], ["17", "7.5", "0.7", "7,000"]),
        ("contains", "C++", ["Use c++17."], ["Use C."]),
        ("contains", "北京", ["首都是北京市"], ["上海"]),
        ("numeric", "48/2 = 24\n#### 72", ["72", "24 + 48 = 72.", "#### 72\nNext: 5", r"\boxed{72} in 2 days"], ["24"]),
        ("numeric", "1,234", ["$1234.00", "It is 1,234.", r"\boxed{1{,}234}"], ["234", "1.234", "1,2,34", "none"]),
        ("numeric", -3, ["-3", "x = \N{MINUS SIGN}3", "-$3", "答案是-3"], ["3", "10-3", "(5)-3"]),
        ("numeric", "0.5", ["1/2", ".5", r"\frac{1}{2}", "5e-1"], ["0.54", "5", "1/0", "9e999"]),
        ("numeric", 12, ["The answer is 12, as 3 x 4 shows", "Answer: 3 * 4 = 12", "#### Step 1\nSo 12"], ["12 or 13"]),
        ("numeric", "12345678901", ["12,345,678,901"], ["12345678902"]),
        ("numeric", "\uff13\uff0e\uff15", ["3.5"], ["3"]),
        ("numeric", "1 250 €", ["1250"], ["250"]),
        ("numeric", "<think>Is it 3?</think>4", ["4"], ["3"]),
    ],
)
def test_right_and_wrong_answers(scoring, expected, right, wrong):
    (question,) = questions(expected)
    assert [answer for answer in (*right, *wrong) if score(scoring, answer, question)] == right


@pytest.mark.parametrize(
    ("answers", "scoring"),
    [
        (["So 9.\n#### 9", "$1,200", 3.5, "40%"], "numeric"),
        (["Paris", "1984", "the Nile"], "contains"),
        (["positive", "negative", "Positive", "negative"], "exact"),
        (["A", "C", "B"], "exact"),
        (["01.02.2024", "1.2.3", "1,2,3"], "contains"),
    ],
)
def test_the_scoring_follows_from_the_answers(answers, scoring):
    assert inferred_scoring(questions(*answers)) == scoring


@pytest.mark.parametrize(
    ("written", "answer", "is_stopped"),
    [
        ("<think>It is 3.\n\nOr 4.</think>\n\n4\n\nQ:", "4", True),
        ("It is 3.</think>4", "4", False),
        ("<think>It is 3.\n\nOr", "", False),
        ("<|channel|>analysis<|message|>3?<|end|><|start|>assistant<|channel|>final<|message|>4", "4", False),
    ],
)
def test_reasoning_is_no_answer_and_ends_none(written, answer, is_stopped):
    assert answer_in(written, ["\n\n"]) == (answer, is_stopped)


def test_a_function_gets_the_cell_or_the_row():
    (question,) = questions([1, 2])
    assert score(lambda answer, expected: sum(expected) / 4, "", question) == 0.75
    assert score(lambda answer, row: numpy.int64(answer) == row["id"], "7", question) == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b: 1 / 0, "raised ZeroDivision"),
        (lambda a, b: None, "gave None"),
        (lambda a, b: numpy.nan, "gave nan"),
    ],
)
def test_a_functions_mistake_names_the_row(function, message):
    with pytest.raises(wb.WorkbenchError, match=f"row 1: .* {message}"):
        score(function, "", *questions("a"))
