"""An output has all that its loaders read."""

import json

import pytest
from transformers import AutoTokenizer

import workbench as wb
from tests.formats.samples import files_of
from tests.runs import run, train
from tests.tiny import tiny_checkpoint
from tests.tokenizer import tiny_tokenizer
from workbench.storage.side_files import entries_among, loader_files

MODULE = """
from .layers.attention import Attention
from . import helpers

VOCABULARY, OUTSIDE = "pieces.jsonl", "../outside.txt"
def load(self, folder):
    return folder / "speech", folder / "assets" / "mel.npy", self.config.adapter_weights, "model.safetensors"
if __name__ == "__main__":
    open("train.jsonl")
"""
NEEDED = {
    "net.py": MODULE,
    "helpers.py": "",
    "layers/__init__.py": "",
    "layers/attention.py": "from ..rope import turn",
    "rope.py": "",
    "splitter.py": "",
    "tokenizer_config.json": json.dumps(
        {"auto_map": {"AutoTokenizer": ["splitter.Slow", None]}, "fast_tokenizer_files": ["tokenizer.4.0.json"]}
    ),
    "processor_config.json": '{"processor_class": "InstructBlipProcessor"}',
    "modules.json": '[{"path": ""}, {"path": "1_Pooling"}]',
    **dict.fromkeys(["pieces.jsonl", "projector.bin", "assets/mel.npy", "tokenizer.4.0.json"], ""),
    **dict.fromkeys(["speech/config.json", "speech/model.safetensors", "1_Pooling/config.json"], "{}"),
    **dict.fromkeys(["qformer_tokenizer/vocab.txt", "additional_chat_templates/tools.jinja"], ""),
    **dict.fromkeys(["custom_generate/generate.py", "LICENSE-2.0.txt", "MODEL_LICENSE", "Notice.md"], ""),
}
UNNEEDED = ["train.py", "train.jsonl", "eval.csv", "layers/scratch.py", "speech/notes.txt", "assets/logo.png"]


def test_every_file_that_a_config_or_the_models_code_names_is_carried(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", num_hidden_layers=1)
    settings = {"auto_map": {"AutoModel": "net.Net"}, "adapter_weights": "projector.bin", "eval_file": "eval.csv"}
    config = json.dumps(json.loads((source / "config.json").read_text()) | settings)
    usual = files_of(source).keys()
    for name, text in (NEEDED | dict.fromkeys([*UNNEEDED, "../outside.txt"], "") | {"config.json": config}).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)
    with pytest.warns(wb.WorkbenchWarning, match="eval.csv, train.jsonl, train.py"):
        output = wb.decompress(source, tmp_path / "new/out")
    assert files_of(output).keys() == {*usual, *NEEDED, ".workbench-files.json"}
    assert [path.name for path in output.parent.iterdir()] == ["out"]
    listed = loader_files(entries_among(list(files_of(source))), source.joinpath)
    assert set(listed) == {*usual, *NEEDED} - {"config.json", "model.safetensors"}


@pytest.mark.parametrize("way", ["object", "folder", "source has none", "loaded", "training"])
def test_the_tokenizer_that_was_passed_is_the_one_that_is_saved(way, tmp_path):
    source, given = tiny_checkpoint(tmp_path / "source", num_hidden_layers=1), tiny_tokenizer()
    (source / "added_tokens.json").write_text('{"<stale>": 270}')
    given.add_tokens(["<ask>", "<end>"])
    given.chat_template = None if way == "object" else "<ask>"
    given.save_pretrained(tmp_path / "tokenizer")
    for path in [*source.glob("*token*"), source / "chat_template.jinja"] if way == "source has none" else ():
        path.unlink()
    if way == "training":
        folder = train(source, wb.FineTuningModifier(), tmp_path / "out", max_steps=1, processor=given).folder
    elif way == "loaded":
        run(model := wb.load(source), "w8a16", tmp_path / "run", tokenizer=given)
        folder = wb.save(model, tmp_path / "out")
    else:
        tokenizer = tmp_path / "tokenizer" if way == "folder" else given
        folder = run(source, "w8a16", tmp_path / "out", tokenizer=tokenizer).folder
    found = AutoTokenizer.from_pretrained(folder)
    assert (found.get_vocab(), found.chat_template) == (given.get_vocab(), given.chat_template)
