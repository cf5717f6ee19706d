"""With a marker in the output folder, no call loses it; and no call replaces a model that its input was made from."""

import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import workbench as wb
from tests.formats.samples import files_of, quick_only
from tests.release.fuzz import STORED
from tests.runs import run, train
from tests.tiny import tiny_checkpoint
from tests.tokenizer import tiny_tokenizer
from workbench.storage import manifest

MARKER = b"\n\t \t\n \n"
"""Blank, so that a file with it still parses."""
CALLS = {
    "oneshot": lambda made, out, **more: run(made.source, "w8a16", out, **more),
    "train": lambda made, out, **more: train(made.source, wb.FineTuningModifier(), out, max_steps=1, **more),
    "Result.save": lambda made, out, **more: made.save(out, **more),
    "save": lambda made, out, **more: wb.save(made.model, out, **more),
    "decompress": lambda made, out, **more: wb.decompress(made.folder, out, **more),
}


def plant(folder, name):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    content = (folder / name).read_bytes() if (folder / name).exists() else b""
    (folder / name).unlink(missing_ok=True)  # It may be a link to another folder's.
    (folder / name).write_bytes(content.replace(b'"cpu"', b'"mine"') + MARKER)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A run whose source Workbench wrote too, so that only its being the source protects it."""
    root = tmp_path_factory.mktemp("made")
    plain = tiny_checkpoint(root / "plain", num_hidden_layers=1)
    (plain / "LICENSE").write_text("The source's.")
    return run(wb.save(wb.load(plain), root / "source"), "w8a16", root / "run")


@pytest.mark.parametrize("call", quick_only(CALLS, "oneshot", "Result.save"))
def test_a_file_that_was_changed_or_added_is_never_replaced(made, call, tmp_path):
    changed = ["config.json", "model.safetensors", "LICENSE", "workbench.json", "generation_config.json"]
    changed += ["README.md", "recipe.yaml"] * (call != "decompress")
    for number, name in enumerate([*changed, "train.py", "notes/a.txt", "adapter_config.json", "pytorch_model.bin"]):
        plant(out := made.save(tmp_path / str(number)), name)
        before = files_of(out)
        with pytest.raises(wb.WorkbenchError, match=f"its own and unchanged .{name}"):
            CALLS[call](made, out, overwrite=True)
        assert files_of(out) == before


@pytest.mark.parametrize("call", CALLS)
def test_files_that_are_in_nobodys_way_stay_through_a_first_write_and_a_second(made, call, tmp_path):
    names = [".ipynb_checkpoints/README-checkpoint.md", "NOTICE", "modeling_mine.py"]
    for name in names:
        plant(tmp_path / "out", name)
    for overwrite in (False, True):
        CALLS[call](made, tmp_path / "out", overwrite=overwrite)
        assert [(tmp_path / "out" / name).read_bytes() for name in names] == [MARKER] * 3
    assert wb.verify(tmp_path / "out")


@pytest.mark.parametrize("place", [0, 5000, -1])
def test_one_changed_bit_in_weights_without_a_record_is_noticed(made, tmp_path, monkeypatch, place):
    monkeypatch.setattr(manifest, "_PIECE", 4096)
    monkeypatch.setattr(manifest, "_READ", 512)
    wb.decompress(made.folder, out := tmp_path / "out")
    wb.decompress(made.folder, out, overwrite=True)
    content = bytearray((out / "model.safetensors").read_bytes())
    content[place] ^= 1
    (out / "model.safetensors").write_bytes(content)
    with pytest.raises(wb.WorkbenchError, match=r"its own and unchanged .model\.safetensors"):
        wb.decompress(made.folder, out, overwrite=True)


def test_a_checkpoint_without_hashes_is_not_replaced(made, tmp_path):
    for out in (shutil.copytree(STORED, tmp_path / "old"), tiny_checkpoint(tmp_path / "theirs")):
        before = files_of(out)
        with pytest.raises(wb.WorkbenchError, match="Move them away or delete them"):
            made.save(out, overwrite=True)
        assert files_of(out) == before


@pytest.mark.parametrize("only", [None, "additional_chat_templates/tools.jinja"])
def test_another_tokenizer_in_the_output_neither_wins_nor_is_lost(made, only, tmp_path):
    if only:
        plant(tmp_path, only)
    else:
        (other := tiny_tokenizer()).add_tokens(["<other>"])
        other.save_pretrained(tmp_path)
    before = files_of(tmp_path)
    with pytest.raises(wb.WorkbenchError, match=only or r"tokenizer\.json"):
        run(made.source, "w8a16", tmp_path, overwrite=True)
    assert files_of(tmp_path) == before


def test_a_script_that_saves_the_same_tokenizer_again_can_be_run_twice(made, tmp_path):
    for _ in range(2):
        made.save(tmp_path, overwrite=True)
        AutoTokenizer.from_pretrained(made.source).save_pretrained(tmp_path)
        assert files_of(tmp_path)["tokenizer_config.json"] != files_of(made.folder)["tokenizer_config.json"]
        assert wb.verify(tmp_path)


def test_no_call_replaces_a_model_that_its_input_was_made_from(made, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))  # The folders themselves say so.
    source = Path(shutil.copytree(made.source, tmp_path / "moved"))
    before, dense = files_of(source), wb.decompress(made.folder, tmp_path / "dense")
    filled = wb.decompress(made.folder, model=wb.load(Path(made.source).with_name("plain")))
    for attempt in (
        lambda: made.save(source, overwrite=True),
        lambda: wb.decompress(made.folder, source, overwrite=True),
        lambda: wb.save(made.model, source, overwrite=True),
        lambda: wb.save(filled, source, overwrite=True),
        lambda: wb.save(filled, made.folder, overwrite=True),
        lambda: run(made.folder, "w4a16", source, overwrite=True),
        lambda: run(dense, "w4a16", source, overwrite=True),
        lambda: run(dense, "w4a16", made.folder, overwrite=True),
    ):
        with pytest.raises(wb.WorkbenchError, match=r"was made from|holds the source"):
            attempt()
    assert files_of(source) == before


def test_a_push_does_not_replace_the_repository_of_the_source(made, hub, tmp_path):
    record = (folder := made.save(tmp_path / "run")) / "workbench.json"
    record.write_text(record.read_text().replace(".../source", "me/base"))
    with pytest.raises(wb.WorkbenchError, match="made from"):
        wb.push_to_hub(folder, "me/base", **hub.options)
    assert not hub.created
    wb.push_to_hub(folder, "me/base", revision="int8", **hub.options)
    assert "model.safetensors" in hub.files["me/base", "int8"]


def test_delete_leaves_what_the_user_added_or_changed(made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, names = made.save("workbench-runs/one"), {"README.md", "plots/kl.txt", ".ipynb_checkpoints/a"}
    for name in names:
        plant(folder, name)
    with pytest.warns(wb.WorkbenchWarning, match="README.md"):
        wb.Result(folder).delete()
    assert files_of(folder).keys() == names and not wb.runs()
    with pytest.raises(wb.WorkbenchError, match="delete it yourself"):
        wb.Result(shutil.copytree(STORED, "workbench-runs/old")).delete()
    assert files_of(Path("workbench-runs/old")) == files_of(STORED)


def test_a_processors_file_in_the_output_does_not_win_over_ours_of_another_name(made, tmp_path):
    (made.save(tmp_path / "source") / "preprocessor_config.json").write_text("{}")
    plant(tmp_path / "out", "processor_config.json")
    with pytest.raises(wb.WorkbenchError, match=r"\(processor_config\.json"):
        wb.decompress(tmp_path / "source", tmp_path / "out")
