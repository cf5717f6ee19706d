"""Rows come from the whole of a source that is sorted by topic, and the same ones each time."""

import datasets
import pytest

from tests.data.corpus import decoded, jsonl, prepared, write

TOPICS = "ABCD"
TEXTS = [f"{topic * 4} {number:04} {topic.lower() * 90}" for topic in TOPICS for number in range(3000)]
SOURCES = {
    "list": lambda _: TEXTS,
    "Dataset": lambda _: datasets.Dataset.from_dict({"text": TEXTS}),
    "jsonl": lambda folder: write(folder / "rows.jsonl", jsonl(TEXTS)),
    "text": lambda folder: write(folder / "rows.txt", "\n".join(TEXTS)),
    "texts": lambda folder: [write(folder / f"{x}.txt", "\n".join(t for t in TEXTS if t[0] == x)) for x in TOPICS],
}


def topics(rows):
    return "".join(topic for topic in TOPICS if any(topic.lower() * 8 in text for text in decoded(rows)))


@pytest.mark.parametrize(("source", "joins"), [*((source, False) for source in SOURCES), ("jsonl", True)])
def test_every_topic_is_calibrated_on_and_held_out(source, joins, tmp_path):
    dataset = SOURCES[source](tmp_path)

    def drawn(**options):
        sizes = {"num_calibration_samples": 32, "max_seq_length": 128, "concatenate_data": joins}
        return prepared(dataset, {"held_out": True}, **sizes, **options)

    data, in_order = drawn(), drawn(shuffle_calibration_samples=False)
    assert (topics(data.calibration), topics(data.held_out)) == (TOPICS, TOPICS)
    assert set(decoded(data.calibration)).isdisjoint(decoded(data.held_out))
    assert (topics(in_order.calibration), topics(in_order.held_out)) == ("A", TOPICS)
    assert decoded(in_order.calibration)[0].startswith("<s>AAAA 0000")
    if source == "jsonl":
        assert drawn().report == data.report != drawn(seed=1).report


def test_a_training_draws_from_the_whole_too():
    data = prepared(TEXTS, {"training_samples": 32, "held_out": True})
    assert (topics(data.calibration), topics(data.held_out)) == (TOPICS, TOPICS)
