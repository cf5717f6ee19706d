"""With a marker in the data, the paths and the source's neighbours, nothing that is written or uploaded holds it."""

import json
import shutil
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from transformers import AutoModelForCausalLM, AutoTokenizer

import workbench as wb
from tests.formats.samples import files_of
from tests.release.fuzz import STORED
from tests.runs import run, train
from tests.tiny import tiny_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")

MARKER = "zq7secret"
NEIGHBOURS = [
    *("train.jsonl", "customers.csv", "prod.env", ".env", "train.py", "modeling_notes.py", "README.md", "recipe.yaml"),
    *("trainer_state.json", "args.json", "license_keys.txt", f"{MARKER}.txt", "runs/events.txt"),
    "old_tokenizer/tokenizer.json",
]
SMALL = {"num_calibration_samples": 4, "max_seq_length": 48, "evaluation_tokens": 48, "evaluate": True}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_clean(files):
    assert "config.json" in files
    assert [name for name, content in files.items() if MARKER in name or MARKER.encode() in content] == []


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp(MARKER)
    source = tiny_checkpoint(home / "source", num_hidden_layers=1)
    for name in NEIGHBOURS:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(MARKER)
    (source / "recipe.yaml").write_text(f"# For {MARKER}\nQuantizationModifier: {{scheme: W8A16}}\n")
    (source / "LICENSE").write_text("Be kind.")
    edit_json(source / "config.json", _name_or_path=str(source), tower={"_name_or_path": f"../{MARKER}/tower"})
    edit_json(source / "tokenizer_config.json", name_or_path=str(source), vocab_file=str(home / "vocab.json"))
    chats = ([{"role": MARKER, "content": f"{MARKER} owes {number}."}] for number in range(24))
    (home / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return home


@pytest.fixture(scope="module")
def result(home):
    return run(home / "source", "w4a16", home / "run", dataset=home / "chats.jsonl", **SMALL)


@pytest.fixture
def old_run(home, tmp_path):
    """As the first release wrote it."""
    folder = Path(shutil.copytree(STORED, tmp_path / "old"))
    record, teacher = json.loads((folder / "workbench.json").read_text()), str(home / "source")
    record["source"] |= {"name": teacher, "recipes": [(home / "source/recipe.yaml").read_text()]}
    record["original"]["name"] = record["measured_against"] = teacher
    record["data"]["example"] = MARKER
    for message in (f"The teacher is {teacher}.", f"Chats have roles such as '{MARKER}', which the chat template may"):
        record["notices"].append({"level": "note", "message": message, "step": None, "field": None})
    (folder / "workbench.json").write_text(json.dumps(record))
    for name in ("train.jsonl", "train.py", "README.base.md"):
        (folder / name).write_text(MARKER)
    return folder


def test_a_run_holds_nothing_private_and_names_what_it_left(home, result):
    assert_clean(files := files_of(result.folder))
    assert files["LICENSE"] == b"Be kind." and AutoTokenizer.from_pretrained(result.folder).chat_template
    assert MARKER in result.data.example
    again = wb.Result(result.folder)
    assert again.source == str(home / "source") and "First row" not in str(again.data)
    assert all(name in str(again) for name in ("customers.csv", "train.py", "README.md", "runs/"))


def test_what_is_made_from_a_run_holds_nothing_private(home, result, tmp_path):
    data = {"dataset": home / "chats.jsonl", "max_seq_length": 48, "evaluation_tokens": 48, "max_steps": 1}
    trained = train(result.folder, wb.LogitDistillationModifier(), tmp_path / "trained", **data)
    assert f"The teacher is {home / 'source'}" in str(wb.plan(result.folder, wb.LogitDistillationModifier(), **data))
    saved, dense = result.save(tmp_path / "saved", "20kB"), wb.decompress(result.folder, tmp_path / "dense")
    for folder in (trained.folder, saved, dense, wb.save(result.model, tmp_path / "loaded")):
        assert_clean(files_of(folder))


@pytest.mark.parametrize("load", [wb.load, AutoModelForCausalLM.from_pretrained])
def test_a_loaded_model_takes_nothing_private_along(home, load, hub, tmp_path):
    model, tokenizer = load(home / "source"), AutoTokenizer.from_pretrained(home / "source")
    with pytest.warns(wb.WorkbenchWarning, match=r"left behind.*customers\.csv"):
        assert_clean(files_of(wb.save(model, tmp_path / "saved")))
    assert_clean(files_of(run(model, "w8a16", tmp_path / "run", tokenizer=tokenizer).folder))
    wb.push_to_hub(model, "me/tiny", **hub.options)
    assert_clean(hub.files["me/tiny", "main"])


def test_an_older_run_is_stripped_when_it_is_saved_or_pushed(home, old_run, hub, tmp_path):
    before, old = files_of(old_run), wb.Result(old_run)
    for folder in (old.save(tmp_path / "saved"), wb.save(wb.load(old_run), tmp_path / "loaded")):
        assert_clean(files_of(folder))
        new = wb.Result(folder)
        assert wb.verify(folder) and (new.source, new.quality, new.recipe) == (old.source, old.quality, old.recipe)
        assert new.history.equals(old.history) and new.layers.equals(old.layers)
    assert_clean(files_of(wb.decompress(old_run, tmp_path / "dense")))
    assert_clean(files_of(run(old_run, "MagnitudePruningModifier: {sparsity: 0.6}", tmp_path / "again").folder))
    wb.push_to_hub(old_run, "me/old", "9kB", tags="small", **hub.options)
    assert_clean(uploaded := hub.files["me/old", "main"])
    (copy := tmp_path / "copy").mkdir()
    for name, content in uploaded.items():
        (copy / name).write_bytes(content)
    assert wb.verify(copy) and files_of(old_run) == before


def test_on_another_machine_a_folder_of_the_same_name_is_not_taken_for_the_source(home, result, monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    monkeypatch.chdir(home)
    assert wb.Result(result.folder).source == ".../source"
    assert wb.compare([result.folder], measure=False).kl.max() == result.quality.kl
    with pytest.raises(wb.WorkbenchError, match="distill_teacher"):
        wb.plan(result.folder, wb.LogitDistillationModifier())


def test_the_names_in_a_card_stay_text(tmp_path):
    name = "<img src=x> [a](b) *c* _d_ `e` &amp;"
    source = tiny_checkpoint(tmp_path / f"{name}\n# f", num_hidden_layers=1)
    (data := tmp_path / f"{name}.txt").write_text("A line of some text. " * 40)
    result = run(
        source,
        {"a```b_stage": {"c_modifiers": {"GPTQModifier": {"scheme": "W8A16"}}}},
        tmp_path / "out",
        dataset=data,
        **SMALL,
    )
    blocks = MarkdownIt().parse((result.folder / "README.md").read_text().split("---\n", 2)[2])
    spans = [span for block in blocks for span in block.children or ()]
    assert {span.type for span in spans} == {"text"} and spans[0].content == f"{name} # f, compressed"
    assert sum(f"{name}.txt" in span.content for span in spans) == 2
    assert blocks[-1].content == result.recipe.to_yaml()
