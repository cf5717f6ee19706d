import datasets
import pytest

from benchmarks import texts
from benchmarks.measure import BenchmarkError
from tests.tokenizer import tiny_tokenizer
from workbench.data.options import DataOptions
from workbench.data.prepare import Needs, prepare


def test_the_peer_gets_the_rows_that_the_workbench_cuts(prose):
    sizes = {"num_calibration_samples": 30, "max_seq_length": texts.WINDOW}
    options = DataOptions(dataset=prose, shuffle_calibration_samples=False, **sizes)
    needs = Needs(calibration=True, held_out=False, width=128, widest_input=384, vocab_size=264, max_positions=None)
    ours = prepare(options, needs, tiny_tokenizer).calibration
    assert [row.ids.tolist() for row in ours] == texts.first_samples(prose, tiny_tokenizer(), 30)


def test_a_short_text_is_refused(prose):
    with pytest.raises(BenchmarkError, match="too few for 1000 rows"):
        texts.first_samples(prose, tiny_tokenizer(), 1000)


def test_hub_rows_become_the_original_files(tmp_path, monkeypatch):
    columns = {
        "Salesforce/wikitext": {"text": ["", " = Title = \n", "", " Body . \n"]},
        "openai/gsm8k": {"question": ["1 + 1?", "2 + 2?"], "answer": ["#### 2", "#### 4"]},
    }
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config, split: datasets.Dataset.from_dict(columns[name]))
    wikitext, gsm8k = map(texts.read, texts.fetch_tests(tmp_path))
    assert wikitext == " \n = Title = \n \n Body . \n"
    assert gsm8k == "1 + 1?\n#### 2\n\n2 + 2?\n#### 4"


@pytest.mark.parametrize(("fetch", "flag"), [(texts.fetch_calibration, "--calibration"), (texts.fetch_tests, "--text")])
def test_an_unreachable_hub_names_the_flag_to_pass(tmp_path, monkeypatch, fetch, flag):
    def unreachable(*args, **kwargs):
        raise ConnectionError("offline")

    monkeypatch.setattr(datasets, "load_dataset", unreachable)
    with pytest.raises(BenchmarkError, match=flag):
        fetch(tmp_path)
