"""One small corpus, and short ways to prepare data with the tiny tokenizer."""

import csv
import io
import json
from dataclasses import replace

from tests.tokenizer import tiny_tokenizer
from workbench.data.options import DataOptions
from workbench.data.prepare import Needs, prepare

TOKENIZER = tiny_tokenizer()
NEEDS = Needs(calibration=True, held_out=False, width=8, widest_input=1, vocab_size=len(TOKENIZER), max_positions=None)
TEXTS = [
    "The café opens at nine, they say.",
    'She called it "naïve"; he paid 5 €.',
    "Two lines:\nthe second is short.",
    "Tabs\tand, commas",
    "The mill opens at five, we hear..",
]
ROWS = [{"text": text} for text in TEXTS]


def prepared(dataset, needs=None, model_tokenizer=TOKENIZER, **options):
    return prepare(DataOptions(dataset=dataset, **options), replace(NEEDS, **needs or {}), lambda: model_tokenizer)


def seen(dataset, **options):
    """The calibration rows as the model sees them."""
    return decoded(prepared(dataset, **options).calibration)


def decoded(rows):
    return [TOKENIZER.decode(row.ids) for row in rows]


def ids(text):
    return TOKENIZER(text)["input_ids"]


def started(texts):
    return [f"<s>{text}" for text in texts]


def numbered(count):
    return [f"row {number:03}" for number in range(count)]


def messages_of(data, level):
    return " ".join(notice.message for notice in data.notices if notice.level == level)


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(header=("id", "text"), **dialect):
    """The corpus as CSV, with a row number before each text."""
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows([header, *enumerate(TEXTS)])
    return out.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
