import itertools
import re

import pytest
import torch
from torch.utils.data import DataLoader

from tests.data.corpus import NEEDS, decoded, ids, messages_of, numbered, prepared, seen, started, write
from workbench.data.options import HELD_OUT_TOKENS, DataOptions
from workbench.data.prepare import DEFAULT_LENGTH, Needs, batches, default_samples, prepare
from workbench.errors import DataError
from workbench.samples import Sample

QUALITY = {"held_out": True}
BUILT_IN_HELD_OUT = "built-in held-out set (model-written)"


def test_the_report_counts_rows_used_cut_and_dropped():
    data = prepared(["short", "", "a text that is too long", "tiny"], num_calibration_samples=3, max_seq_length=8)
    report = data.report
    assert (report.rows_used, report.rows_cut, report.rows_dropped, report.tokens) == (3, 1, 1, 19)
    assert report.example == "<s>short"
    assert report.line() == "the given list: 3 rows of 5 to 8 tokens, 19 in all, 1 cut, 1 dropped"
    assert {row.ids.dtype for row in data.calibration} == {torch.int64}


def test_the_rendered_row_is_escaped_in_html():
    html = prepared(["<script>"]).report._repr_html_()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html


def test_the_report_has_no_absolute_path(tmp_path):
    assert prepared(write(tmp_path / "notes.txt", "Hello")).report.source == "notes.txt"


def test_the_fingerprint_follows_the_tokens_and_their_rows():
    first, same, other = (prepared(rows).report.fingerprint for rows in (["ab"], [ids("ab")], [[1], ids("ab")[1:]]))
    assert first == same != other


def test_further_windows_are_used_only_when_rows_run_out():
    rows = ["abcdefg", "hijklmn"]
    assert seen(rows, max_seq_length=4, num_calibration_samples=2) == ["<s>abc", "<s>hij"]
    assert seen(rows, max_seq_length=4, num_calibration_samples=3) == ["<s>abc", "<s>hij", "defg"]


def test_a_default_length_holds_and_is_stated():
    data = prepared(["word " * 5000] * 2, num_calibration_samples=2)
    assert data.report.lengths == [DEFAULT_LENGTH] * 2
    assert "512 tokens, the default max_seq_length" in messages_of(data, "note")


def test_rows_never_outgrow_the_models_positions():
    data = prepared(["word " * 50], {"max_positions": 16}, max_seq_length=64, num_calibration_samples=1)
    assert data.report.lengths == [16]
    assert "lowered to 16" in messages_of(data, "warning")


def test_the_default_amount_grows_with_width():
    assert [default_samples(width) for width in (576, 2048, 4096, 16384)] == [64, 128, 256, 512]
    assert prepared(numbered(200), {"width": 2048}).report.rows_used == 128


def test_too_few_tokens_or_rows_are_warnings():
    assert "3 calibration tokens are too few" in messages_of(prepared(["ab"], {"widest_input": 4}), "warning")
    assert not messages_of(prepared(["ab"], {"widest_input": 3}), "warning")
    assert "fewer than the 5 asked for" in messages_of(prepared(["ab"], num_calibration_samples=5), "warning")


@pytest.mark.parametrize("dataset", [[], ["", " "], [{"text": None}], [[0, 0]]])
def test_no_tokens_is_an_error(dataset):
    with pytest.raises(DataError, match="gives no tokens"):
        prepared(dataset)


@pytest.mark.parametrize("token", [-100, 262])
def test_ids_outside_the_vocabulary(token):
    with pytest.raises(DataError, match=f"token id {token}, outside the model's vocabulary"):
        prepared([[1, token]])


def test_a_shuffle_follows_its_seed_and_draws_on_later_rows():
    def shuffled(seed):
        return seen(numbered(100), num_calibration_samples=5, shuffle_calibration_samples=True, seed=seed)

    assert shuffled(1) == shuffled(1) != shuffled(2)
    assert max(shuffled(1)) > "<s>row 005"


def test_torchs_generator_is_left_alone():
    state = torch.get_rng_state()
    assert sorted(seen(DataLoader(numbered(9), shuffle=True))) == started(numbered(9))
    assert torch.equal(torch.get_rng_state(), state)


def test_in_order_held_out_rows_follow_calibration_and_take_nothing_from_it():
    data = prepared(numbered(6), QUALITY, num_calibration_samples=4, shuffle_calibration_samples=False)
    assert decoded(data.calibration) == started(numbered(4))
    assert decoded(data.held_out) == started(numbered(6)[4:])
    assert (data.report.held_out_source, data.report.held_out_tokens) == ("the given list", 16)


def test_copies_of_calibration_rows_are_not_held_out():
    assert decoded(prepared(["a", "b", "a", "c", "c"], QUALITY, num_calibration_samples=2).held_out) == ["<s>c"]


def test_a_text_files_other_windows_are_held_out(tmp_path):
    path = write(tmp_path / "notes.txt", "abcdefghijk")
    data = prepared(path, QUALITY, num_calibration_samples=2, max_seq_length=4)
    assert sorted(decoded(data.calibration) + decoded(data.held_out)) == ["<s>abc", "defg", "hijk"] and data.held_out


def test_the_amount_held_out_can_be_chosen():
    assert prepared(None, QUALITY, max_seq_length=16, evaluation_tokens=64).report.held_out_tokens == 64


@pytest.mark.parametrize("dataset", [numbered(4), ["long " * 20, "more " * 20], itertools.repeat("a")])
def test_without_spare_rows_the_built_in_part_is_used_and_named(dataset):
    data = prepared(dataset, QUALITY, num_calibration_samples=4, max_seq_length=16)
    assert len(data.calibration) == 4
    assert data.report.held_out_source == BUILT_IN_HELD_OUT
    assert data.report.held_out_tokens == HELD_OUT_TOKENS
    assert "no spare rows" in messages_of(data, "note")


def test_without_spare_rows_or_a_tokenizer_quality_is_not_measured():
    data = prepared([[5, 6]], QUALITY, model_tokenizer=None)
    assert data.held_out == ()
    assert "Quality cannot be measured" in messages_of(data, "note")


def test_a_recipe_without_calibration_is_measured_on_the_same_rows():
    data = prepared(numbered(6), {"calibration": False, **QUALITY}, num_calibration_samples=4)
    assert data.calibration == () and len(data.held_out) == 2
    assert decoded(data.held_out) == decoded(prepared(numbered(6), QUALITY, num_calibration_samples=4).held_out)


def test_nothing_is_read_when_nothing_is_needed():
    needs = Needs(**{**vars(NEEDS), "calibration": False})
    data = prepare(DataOptions(dataset="missing.txt"), needs, lambda: pytest.fail("the tokenizer was loaded"))
    assert "not read" in messages_of(data, "note")
    assert data.report.line() == "no calibration"


def test_the_built_in_set_gives_full_rows_and_says_who_wrote_it():
    data = prepared(None, QUALITY)
    assert data.report.lengths == [512] * 64
    assert (data.report.source, data.report.held_out_source) == ("built-in set (model-written)", BUILT_IN_HELD_OUT)
    assert not data.notices


def test_the_built_in_set_is_too_small_for_a_wide_model():
    assert "The built-in set is too small" in messages_of(prepared("builtin", {"width": 8192}), "warning")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_calibration_samples": 0}, "1 or more"),
        ({"max_seq_length": "512"}, "whole number"),
        ({"batch_size": True}, "whole number"),
        ({"concatenate_data": "yes"}, "True or False"),
        ({"preprocessing_func": "my.module:function"}, "must be a function"),
        ({"data_collator": "mine"}, "must be a function of a list of rows"),
        ({"tokenizer": "a", "processor": "b"}, "Give only one"),
        ({"dataset": ["a"], "dataset_path": "b.txt"}, "Give only one"),
        ({"dataset": ["a"], "dataset_config_name": "main"}, "does not apply to the given list"),
        ({"splits": "train[:5]"}, "does not apply to the built-in set"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(DataError, match=re.escape(message)):
        prepare(DataOptions(**options), NEEDS, lambda: None)


@pytest.mark.parametrize(
    ("batch_size", "tokens", "shapes"),
    [(2, 0, [(2, 4), (1, 4), (1, 9)]), (None, 12, [(3, 4), (1, 9)]), (None, 1, [(1, 4), (1, 4), (1, 4), (1, 9)])],
)
def test_batches_hold_every_token_and_no_padding(batch_size, tokens, shapes):
    rows = torch.arange(21).split([4, 9, 4, 4])
    result = batches([Sample(row) for row in rows], batch_size, tokens)
    assert [batch.ids.shape for batch in result] == shapes
    assert sorted(row for batch in result for row in batch.ids.tolist()) == [row.tolist() for row in rows]
