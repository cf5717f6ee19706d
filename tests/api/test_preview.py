"""Answers and token scores, held against stock transformers."""

import pytest
import torch
from transformers import AutoTokenizer

import workbench as wb
from tests.runs import run, stock
from tests.tiny import tiny_checkpoint
from workbench.api import preview
from workbench.api.answers import bytes_to_generate
from workbench.formats.writing import plain_bytes
from workbench.planning.estimate import LIBRARY_BYTES
from workbench.storage.source import open_checkpoint

PROMPT = "Once upon a time"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preview")
    base = tiny_checkpoint(folder / "base", tie_word_embeddings=False)
    return run(base, "sparse-2of4-w4a16", folder / "small"), base


def stock_continuation(folder):
    ids = AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt")["input_ids"]
    return stock(folder).generate(ids, max_new_tokens=8, do_sample=False), ids.shape[1]


def previewed(pair, models_that_fit, prompt=PROMPT):
    """The answers, and for each update which sides had begun."""
    (result, base), begun = pair, []
    limit = LIBRARY_BYTES + bytes_to_generate(models_that_fit * plain_bytes(open_checkpoint(result.folder)))

    def note(doing, answers):
        begun.append((answers[0].original is not None, answers[0].compressed is not None))

    return wb.preview(result.folder, base, prompt, max_new_tokens=8, max_memory=limit, on_update=note)[0], begun


@pytest.mark.parametrize("models_that_fit", [2, 1])
def test_each_side_is_its_own_models_answer(pair, models_that_fit):
    answers, begun = previewed(pair, models_that_fit)
    tokenizer = AutoTokenizer.from_pretrained(pair[1])
    for text, folder in ((answers.original, pair[1]), (answers.compressed, pair[0].folder)):
        ids, start = stock_continuation(folder)
        assert text == tokenizer.decode(ids[0, start:], skip_special_tokens=True)
    assert answers.original != answers.compressed
    assert ((True, False) in begun) == (models_that_fit == 1), "side by side if both fit, or else in turn"


@torch.no_grad()
def test_the_scores_are_those_of_whole_models(pair):
    answers, _ = previewed(pair, 2)
    ids, start = stock_continuation(pair[1])
    p, q = (stock(folder)(ids).logits[0, start - 1 : -1].softmax(-1) for folder in (pair[1], pair[0].folder))
    assert [x.kl for x in answers.tokens] == pytest.approx((p * (p / q).log()).sum(-1).tolist(), rel=1e-3)
    assert [x.same_top for x in answers.tokens] == (p.argmax(-1) == q.argmax(-1)).tolist()
    assert [x.token.original for x in answers.tokens] == pytest.approx(p.max(-1).values.tolist(), rel=1e-3)
    assert [x.compressed for x in answers.tokens[3].alternatives] == pytest.approx(q[3].topk(5)[0].tolist(), rel=1e-3)


def test_where_no_model_fits_the_prompt_is_scored_and_nothing_is_loaded(pair, monkeypatch):
    monkeypatch.delattr(preview, "load")
    answers, _ = previewed(pair, 0)
    assert (answers.original, answers.compressed) == (None, None)
    assert (answers.unscored + "".join(score.token.text for score in answers.tokens)).endswith(PROMPT)
    assert all(score.kl > 0 for score in answers.tokens)


def test_a_character_that_spans_tokens_stays_whole(pair):
    answers, _ = previewed(pair, 0, "né 水")
    assert [score.token.text for score in answers.tokens] == ["n", "", "é", " ", "", "", "水"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"prompts": []}, "no prompt"), ({"max_new_tokens": 0}, "1 or more"), ({"prompts": "a" * 500}, "512 positions")],
)
def test_a_mistake_is_named(pair, keywords, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.preview(pair[0].folder, pair[1], **{"prompts": PROMPT, **keywords})
