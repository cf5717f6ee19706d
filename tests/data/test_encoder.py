import random

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.data.corpus import TOKENIZER, decoded, ids, messages_of, prepared, seen, write
from tests.tokenizer import CHAT_TEMPLATE, tiny_tokenizer
from workbench.errors import DataError

CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
RENDERED = "<s><|user|>Why?</s><|assistant|>Because.</s>"


def tokenizer_with(**attributes):
    tokenizer = tiny_tokenizer()
    for name, value in attributes.items():
        setattr(tokenizer, name, value)
    return tokenizer


@pytest.mark.parametrize(
    "row",
    [
        CHAT,
        RENDERED,
        RENDERED.removeprefix("<s>"),
        {"text": RENDERED, "messages": CHAT},
        {"prompt": "<s><|user|>Why?</s><|assistant|>", "completion": "Because.</s>"},
        TOKENIZER.apply_chat_template(CHAT, return_dict=True),
    ],
)
def test_the_template_and_the_start_token_are_applied_once(row):
    assert seen([row]) == [RENDERED]


def test_a_template_without_a_start_token_gets_the_tokenizers():
    tokenizer = tokenizer_with(chat_template=CHAT_TEMPLATE.replace("{{ bos_token }}", ""))
    assert seen([CHAT], tokenizer=tokenizer) == [RENDERED]


def test_a_tokenizer_that_adds_no_start_token_gets_none():
    assert seen(["Hello"], tokenizer=tokenizer_with(add_bos_token=False)) == ["Hello"]


def test_concatenated_chats_each_keep_one_start_token():
    assert seen([CHAT, CHAT], concatenate_data=True) == [RENDERED * 2]


def test_rows_tokenized_with_two_start_tokens_are_a_warning():
    assert "two start tokens" in messages_of(prepared([ids(RENDERED)]), "warning")


def test_without_a_template():
    data = prepared([CHAT, {"question": "Why?", "answer": "Because."}], tokenizer=tokenizer_with(chat_template=None))
    assert decoded(data.calibration) == ["<s>User: Why?\nAssistant: Because.", "<s>Why?\nBecause."]
    assert "no chat template" in messages_of(data, "note")


def test_a_template_that_refuses_a_chat_names_the_row():
    tokenizer = tokenizer_with(chat_template="{{ raise_exception('roles must alternate') }}")
    with pytest.raises(DataError, match=r"row 2: .*roles must alternate"):
        prepared(["fine", CHAT], tokenizer=tokenizer)


@pytest.mark.parametrize("pad_token", ["</s>", None])
def test_padding_with_the_end_token_leaves_one(pad_token):
    rows = [[*ids("Hi"), 2, 2, 2], [2, 2, *ids("Hi")], [2, 2]]
    data = prepared(rows, tokenizer=tokenizer_with(pad_token=pad_token))
    assert decoded(data.calibration) == ["<s>Hi</s>", "<s>Hi"]
    assert data.report.rows_dropped == 1


def test_a_mask_is_trusted_over_the_padding_token():
    assert seen([{"input_ids": [1, 0, 0, 9], "attention_mask": [1, 1, 1, 0]}]) == ["<s><pad><pad>"]


def test_what_may_be_padding_with_another_token_is_a_warning():
    assert "add attention_mask" in messages_of(prepared([ids("Hi") + [9] * 20]), "warning")


def test_a_model_without_a_tokenizer_takes_only_ids():
    assert prepared([[5, 6, 7]], model_tokenizer=None).report.example == "5 6 7"
    with pytest.raises(DataError, match="no tokenizer"):
        prepared(["text"], model_tokenizer=None)


def test_a_tokenizer_from_a_folder(tmp_path):
    TOKENIZER.save_pretrained(tmp_path / "saved")
    assert seen([CHAT], model_tokenizer=None, tokenizer=tmp_path / "saved") == [RENDERED]
    with pytest.raises(DataError, match="must be a transformers tokenizer"):
        prepared(["text"], tokenizer=3)


def test_the_users_tokenizer_keeps_its_settings():
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(3)
    assert seen(["A longer text"], processor=tokenizer) == ["<s>A longer text"]
    assert tokenizer.backend_tokenizer.truncation["max_length"] == 3


def test_half_an_emoji_is_replaced():
    assert seen(["a\ud83db"]) == ["<s>a\ufffdb"]


@pytest.mark.parametrize("splitter", [pre_tokenizers.ByteLevel(add_prefix_space=True), pre_tokenizers.Metaspace()])
@pytest.mark.parametrize("gaps", [[" ", "  ", "\n\n", ". "], [""]], ids=["words", "no spaces"])
def test_a_long_text_read_in_pieces_gives_the_tokens_of_the_whole(tmp_path, splitter, gaps):
    generator = random.Random(0)
    words = ["".join(generator.choices("abcdefghé", k=generator.randint(1, 7))) for _ in range(50)]
    text = "".join(generator.choice(gaps) + generator.choice(words) for _ in range(8000))
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = splitter
    backend.train_from_iterator([text[:3000]], trainers.BpeTrainer(vocab_size=100, show_progress=False))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)

    rows = prepared(write(tmp_path / "long.txt", text), tokenizer=tokenizer, num_calibration_samples=999).calibration
    assert [token for row in rows for token in row.ids.tolist()] == tokenizer(text)["input_ids"]
