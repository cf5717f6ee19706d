"""The HTML views of answers, from made-up ones."""

import re

import pytest

from workbench.api.answers import Answers
from workbench.quality.evaluate import Choice, TokenScore
from workbench.ui.panels.preview import side_by_side, token_by_token


def marks(original, compressed, finished=True):
    return re.findall("<mark>(.*?)</mark>", side_by_side(Answers("", False, original, compressed), finished, "Run 1"))


@pytest.mark.parametrize(
    ("original", "compressed", "marked"),
    [
        (" I am Johnny here", " I am Joan here", ["Johnny", "Joan"]),
        (" Yes. And", " Yes, and", [".", ","]),
        (" The end", " The end of it", ["", " of"]),
        (" The same", " The same", []),
    ],
)
def test_the_first_word_that_differs_is_marked(original, compressed, marked):
    assert marks(original, compressed) == marked


def test_an_answer_that_is_only_ahead_is_not_marked():
    assert marks(" One two", " One", finished=False) == marks(" One", None, finished=False) == []
    assert marks(" One two", " One too", finished=False) == ["two", "too"]


def test_tokens_are_coloured_by_their_divergence():
    choice = Choice("a", 0.5, 0.25)
    scores = tuple(TokenScore(choice, kl, kl < 1, (choice,)) for kl in (0.001, 0.2, 3.0))
    looks = re.findall('class="wb-token ([^"]*)"', token_by_token(Answers("", False, "aaa", "aab", scores)))
    assert looks == ["wb-kl-0", "wb-kl-2", "wb-kl-4 wb-other-top"]


def test_prompts_answers_and_tokens_stay_text():
    choice = Choice("<script>", 0.5, 0.25)
    answers = Answers("<img>", False, "<script>1", "<script>2", (TokenScore(choice, 1, True, (choice,)),))
    for shown in (side_by_side(answers, True, "<img>"), token_by_token(answers), answers._repr_html_()):
        assert "<img" not in shown and "<script" not in shown
        assert "&lt;img&gt;" in shown and "&lt;script&gt;" in shown
