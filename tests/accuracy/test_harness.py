"""lm-eval's tasks give the figures that lm-eval itself gives on the saved checkpoint."""

import os
import pickle
import random
import sys

import numpy
import pytest
import torch
import yaml

import workbench as wb
from tests.accuracy.sums import CHOICES, measure, measure_one, write_rows
from tests.runs import stock
from workbench.accuracy.task import Task
from workbench.api.accuracy import read_tasks, require_answerable


def mean_of(metric):
    return {"metric": metric, "aggregation": "mean", "higher_is_better": True}


CHOOSING = {
    "output_type": "multiple_choice",
    "doc_to_choice": "choices",
    "doc_to_target": "gold",
    "metric_list": [mean_of("acc"), mean_of("acc_norm")],
}
WRITING = {
    "output_type": "generate_until",
    "doc_to_target": "answer",
    "generation_kwargs": {"until": ["\n"], "max_gen_toks": 5},
    "metric_list": [mean_of("exact_match")],
    "filter_list": [
        {"name": "number", "filter": [{"function": "regex", "regex_pattern": r"(\d+)"}, {"function": "take_first"}]},
        {"name": "digit", "filter": [{"function": "regex", "regex_pattern": r"(\d)"}, {"function": "take_first"}]},
    ],
}
TASKS = {
    "choosing": CHOOSING,
    "writing": WRITING,
    "unsafe": WRITING | {"unsafe_code": True},
    "fluency": {"output_type": "loglikelihood_rolling", "doc_to_target": "answer"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harness")

    def write(name, config, rows):
        files = {"test": str(write_rows(folder / f"{name}.jsonl", rows))}
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "data")}}
        config = {
            "task": name,
            **data,
            "test_split": "test",
            "fewshot_split": "test",
            "doc_to_text": "prompt",
            **config,
        }
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))

    for name, config in TASKS.items():
        write(name, config, CHOICES)
    write("few", CHOOSING, CHOICES[-10:])
    for name, by_size in {"pooled": True, "averaged": False}.items():
        ways = [{"metric": "acc", "weight_by_size": by_size}]
        group = {"group": name, "task": ["choosing", "few"], "aggregate_metric_list": ways}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(group))
    return folder


@pytest.fixture
def by_lm_eval(folder, monkeypatch):
    """It runs as its command line has it run, but for describing the machine."""
    from lm_eval import evaluator
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr(evaluator, "add_env_info", lambda results: None)

    def run(model, name, **keywords):
        keywords |= {"task_manager": TaskManager(include_path=folder, include_defaults=False), "bootstrap_iters": 0}
        with torch.random.fork_rng(devices=[]):
            return evaluator.simple_evaluate("hf", {"pretrained": str(model)}, [name], device="cpu", **keywords)

    return run


@pytest.mark.parametrize(
    ("name", "metric", "key"), [("choosing", "acc", "acc,none"), ("writing", *["exact_match,number"] * 2)]
)
def test_the_accuracy_is_lm_evals_own(adder, damaged, folder, by_lm_eval, name, metric, key):
    result = measure_one(folder / f"{name}.yaml", damaged, adder)
    assert (result.name, result.metric, result.rows) == (name, metric, len(CHOICES))
    assert result.accuracy == by_lm_eval(damaged, name)["results"][name][key]
    assert result.base_accuracy == by_lm_eval(adder, name)["results"][name][key]
    assert 0 < result.accuracy < result.base_accuracy and len(result.flips) == result.lost + result.gained
    for flip in result.flips:
        assert (flip.prompt, flip.expected) == (CHOICES[flip.row - 1]["prompt"], CHOICES[flip.row - 1]["answer"])
        assert (flip.original.strip() == flip.expected) == (flip.direction == "lost")


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        (
            "choosing",
            {"scoring": "acc_norm", "num_fewshot": 2, "chat": True},
            {"num_fewshot": 2, "apply_chat_template": True},
        ),
        ("writing", {"scoring": "exact_match,digit", "batch_size": 4, "limit": 30}, {"batch_size": 4, "limit": 30}),
    ],
)
def test_settings_reach_lm_eval(adder, folder, by_lm_eval, name, ours, theirs):
    result = measure_one(Task(name, include_path=folder, **ours), adder, adder)
    metric, _, chosen = ours["scoring"].partition(",")
    samples = by_lm_eval(adder, name, **theirs)["samples"][name]
    assert result.scores == tuple(sample[metric] for sample in samples if sample["filter"] == (chosen or "none"))
    assert result.scores != measure_one(Task(name, include_path=folder), adder, adder).scores[: result.rows]


def test_a_group_is_one_result_only_if_its_figure_is_the_mean_over_its_rows(adder, damaged, folder, by_lm_eval):
    results = measure([folder / "pooled.yaml", Task("averaged", include_path=folder)], damaged, adder)
    theirs = by_lm_eval(damaged, "pooled")["results"]
    assert list(results) == ["pooled", "choosing", "few"]
    assert {name: x.accuracy for name, x in results.items()} == pytest.approx(
        {x: theirs[x]["acc,none"] for x in results}
    )


def test_answers_survive_an_interruption_and_are_computed_once(adder, damaged, folder, loads, capsys):
    tasks, reports = read_tasks(Task(folder / "writing.yaml", limit=10)), []

    class Stop(Exception):
        pass

    def stop(done, total, detail):
        if done == 14:
            raise Stop

    capsys.readouterr()
    with pytest.raises(Stop):
        measure(tasks, damaged, adder, progress=stop)
    assert measure(tasks, damaged, adder, cached_only=True) == {}
    results = measure(tasks, damaged, adder, progress=lambda done, total, detail: reports.append(done))
    assert reports == [*range(14, 21), 20] and "requests" not in capsys.readouterr().err
    assert measure(pickle.loads(pickle.dumps(tasks)), damaged, adder, cached_only=True) == results
    assert loads == [adder, damaged, damaged]


def test_nothing_global_changes_and_a_loaded_model_is_not_tied_again(adder, folder):
    model = stock(adder)
    model.config.tie_word_embeddings = True

    def state():
        generators = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return generators, dict(os.environ), set(vars(model)), model.lm_head.weight.data_ptr()

    random.random(), numpy.random.random(), torch.rand(1)
    before = state()
    assert not measure_one(Task(folder / "choosing.yaml", limit=6), model, adder).flips
    assert state() == before


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("unsafe", {}, "runs code that the model writes"),
        ("fluency", {}, "measures word_perplexity"),
        ("choosing", {"scoring": "acc_nrom"}, "Did you mean 'acc_norm'"),
        ("choosing", {"scoring": max}, "cannot be a function"),
        ("choosing", {"max_new_tokens": 3}, "nothing is written"),
        ("choosing", {"answer_column": "gold"}, "answer_column does not apply"),
        ("choosing", {"include_path": "nowhere"}, "There is no folder nowhere"),
    ],
)
def test_what_lm_eval_cannot_pair_is_refused(folder, name, settings, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        read_tasks(Task(folder / f"{name}.yaml", **settings))


def test_a_model_without_room_is_refused_before_any_work(adder, folder):
    require_answerable(folder / "writing.yaml", wb.inspect(adder), "cpu")
    with pytest.raises(wb.WorkbenchError, match="leaves none of the model's 512 positions"):
        require_answerable(Task(folder / "writing.yaml", max_new_tokens=512), wb.inspect(adder), "cpu")


@pytest.mark.parametrize("text", ["", "task: [", "GPTQModifier: {}", "task: x\ndataset_path: json\nsplit: 3"])
def test_a_file_that_is_no_task_is_refused(tmp_path, text):
    (path := tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(wb.WorkbenchError, match=r"lm-eval cannot read the task mine\.yaml"):
        read_tasks(path)


def test_a_mistyped_name_gets_lm_evals_spelling():
    with pytest.raises(wb.WorkbenchError, match="Did you mean 'hellaswag'"):
        read_tasks("helaswag")


def test_a_stock_name_asks_for_its_own_data(monkeypatch):
    def unreachable(path, name, **keywords):
        raise ConnectionError(f"no way to {path}")

    monkeypatch.setattr("datasets.load_dataset", unreachable)
    with pytest.raises(wb.WorkbenchError, match=r"cannot read the task gsm8k \(no way to openai/gsm8k\)"):
        read_tasks("gsm8k")


def test_without_lm_eval_the_error_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(wb.WorkbenchError, match=r'pip install "\.\[tasks\]"'):
        read_tasks("hellaswag")
