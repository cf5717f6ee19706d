"""The record repeats the run, and its hashes show what has changed since."""

import hashlib
import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM

import workbench as wb
from tests.release.fuzz import STORED
from tests.runs import run, train, weights_of
from tests.tiny import tiny_checkpoint, token_rows
from tests.tokenizer import tiny_tokenizer
from workbench import cli

UNUSUAL = {
    "num_calibration_samples": 5,
    "max_seq_length": 24,
    "batch_size": 2,
    "splits": "train[3:]",
    "text_column": "b",
    "concatenate_data": True,
    "shuffle_calibration_samples": True,
    "seed": 3,
    "effort": "fast",
    "max_shard_size": "40kB",
    "evaluate": True,
    "evaluation_tokens": 48,
}


def edit_record(folder, change):
    change(record := json.loads((folder / "workbench.json").read_text()))
    (folder / "workbench.json").write_text(json.dumps(record))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("rerun")
    tiny_checkpoint(home / "source", num_hidden_layers=1)
    (home / "rows.jsonl").write_text("".join(json.dumps({"a": "x", "b": f"Row {n * n}."}) + "\n" for n in range(60)))
    return home


@pytest.fixture(scope="module")
def first(home):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        return run("source", "w4a16", "first", dataset="rows.jsonl", **UNUSUAL)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_command_gives_the_same_bytes_from_another_working_folder(first, tmp_path, capsys):
    assert cli.main(["rerun", str(first.folder), "-o", "again"]) == 0
    assert weights_of(tmp_path / "again") == weights_of(first.folder) and "byte for byte" in capsys.readouterr().out


def test_a_copy_in_another_form_is_repeated_in_that_form(first):
    saved = first.save("dense", "70kB", save_compressed=False)
    assert wb.rerun(saved).is_identical and weights_of(saved) != weights_of(first.folder)
    assert ["Read by" in (folder / "README.md").read_text() for folder in (first.folder, saved)] == [True, False]


def test_a_model_and_data_that_are_not_found_are_asked_for_and_checked(first, home, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "another machine's"))
    tiny_checkpoint(tmp_path / "other", num_hidden_layers=1, seed=1)
    (tmp_path / "other.jsonl").write_text((home / "rows.jsonl").read_text().replace("Row", "row"))
    model, data = ["--model", str(home / "source")], ["--dataset", str(home / "rows.jsonl")]
    for words, message in [
        (data, ".../source, is not found. Name it with model= (--model)"),
        (model, ".../rows.jsonl is not found"),
        (["--model", "other", *data], "not those that this run compressed"),
        ([*model, "--dataset", "other.jsonl"], "does not give the rows"),
        (["-o", str(first.folder), "--overwrite"], "never replaced"),
    ]:
        assert cli.main(["rerun", str(first.folder), *words]) == 2 and message in capsys.readouterr().err
    assert not wb.runs() and cli.main(["rerun", str(first.folder), *model, *data]) == 0


def test_other_bytes_are_reported_with_their_likely_cause(first, capsys):
    def change(record):
        record["files"]["config.json"], record["versions"]["torch"] = "0", "1.0"

    edit_record(folder := first.save("copy"), change)
    assert cli.main(["rerun", str(folder)]) == 1
    assert "config.json. That run had other versions: torch 1.0" in capsys.readouterr().out


@pytest.mark.slow
def test_a_training_is_repeated_with_its_teacher_its_settings_and_its_threads(first, home, tmp_path):
    teacher, threads = tiny_checkpoint(tmp_path / "teacher", num_hidden_layers=1, seed=1), torch.get_num_threads()
    trained = train(first.folder, wb.LogitDistillationModifier(), "trained", distill_teacher=teacher, max_steps=3)
    edit_record(trained.folder, lambda record: record["settings"].update(threads=threads + 1))
    seen = set()
    wb.rerun(trained.folder, dataset=token_rows(44, 24), on_event=lambda _: seen.add(torch.get_num_threads()))
    assert seen == {threads + 1} and torch.get_num_threads() == threads
    edit_record(trained.folder, lambda record: record["settings"].update(threads=threads))
    assert wb.rerun(trained.folder, dataset=iter(token_rows(44, 24))).is_identical


def test_a_loaded_model_is_loaded_again_and_the_given_tokenizer_is_used(home):
    (tokenizer := tiny_tokenizer()).add_tokens(["Row"])
    model = AutoModelForCausalLM.from_pretrained(home / "source", dtype=torch.bfloat16)
    data = {"dataset": home / "rows.jsonl", "preprocessing_func": lambda row: row["b"] * 2}
    made = run(model, "w4a16", "made", tokenizer=tokenizer, **data)
    with pytest.raises(wb.WorkbenchError, match="preprocessing_func"):
        wb.rerun(made.folder)
    again = wb.rerun(made.folder, preprocessing_func=data["preprocessing_func"]).folder
    assert weights_of(again) == weights_of(made.folder) and [kept.folder for kept in wb.runs()] == [again]


def test_a_model_from_the_hub_is_taken_at_the_commit_that_was_compressed(home, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (refs := tmp_path / "hub/models--me--tiny/refs").mkdir(parents=True)
    shutil.copytree(home / "source", refs.with_name("snapshots") / ("a" * 40))
    tiny_checkpoint(refs.with_name("snapshots") / ("b" * 40), num_hidden_layers=1, seed=1)
    (refs / "main").write_text("a" * 40)
    made = run("me/tiny", "w8a16", "made")
    (refs / "main").write_text("b" * 40)
    assert wb.rerun(made.folder).is_identical


def test_a_record_cannot_ask_to_overwrite(first):
    edit_record(folder := first.save("copy"), lambda record: record["settings"]["keywords"].update(overwrite=True))
    with pytest.raises(wb.WorkbenchError, match="already exists"):
        wb.rerun(folder, first.save("other"))


def test_a_record_without_settings_is_repeated_from_what_it_says(home):
    def as_first_released(record):
        for key in record.keys() - json.loads((STORED / "workbench.json").read_text()).keys():
            del record[key]
        record["source"] = {"name": str(home / "source"), "bytes": 1, "recipes": []}

    made = run(
        home / "source",
        "w4a16",
        "made",
        num_calibration_samples=3,
        shuffle_calibration_samples=False,
        max_shard_size="40kB",
    )
    edit_record(made.folder, as_first_released)
    assert wb.rerun(made.folder, dataset=token_rows(16)).is_identical


def test_verify_holds_every_file_against_its_hash(first, tmp_path):
    listed = json.loads((first.folder / "workbench.json").read_text())["files"]
    assert listed == {name: hashlib.sha256(content).hexdigest() for name, content in weights_of(first.folder).items()}
    shard = min(name for name in listed if name.endswith(".safetensors"))
    content = (first.folder / shard).read_bytes()
    changes = {
        shard: content[:-4] + bytes([content[-4] ^ 1]) + content[-3:],
        "config.json": (first.folder / "config.json").read_bytes().replace(b"1e-06", b"1e-05"),
        "chat_template.jinja": b"Another model's.",
        "added_tokens.json": b'{"<new>": 262}',
        "README.md": b"Mine.",
    }
    for number, (name, changed) in enumerate(changes.items()):
        copy = shutil.copytree(first.folder, tmp_path / str(number))
        (copy / name).write_bytes(changed)
        verification = wb.verify(copy, architecture=False)
        assert [problem.split()[0] for problem in verification.problems] == [name] * (name != "README.md")
    assert "README.md" in str(verification)
