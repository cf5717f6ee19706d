import huggingface_hub
import pytest
import torch

import workbench as wb
from tests.models.formats import quantized_checkpoint
from tests.models.loaded import assert_same, assert_sharded, logits, placed, stock, stored
from tests.tiny import tiny_checkpoint, tiny_model

REPO = "me/tiny"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")} | {".gitattributes": b""}


def downloaded(hub, folder):
    folder.mkdir()
    for name, content in hub.files[REPO, "main"].items():
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("place", ["memory", "cpu", "disk", "mapped"])
def test_a_model_goes_up_as_the_files_that_save_writes(hub, place, tmp_path):
    model = placed(tiny_model(), place, tmp_path / "place")
    commit = wb.push_to_hub(model, REPO, "80KB", **hub.options)
    assert hub.files[REPO, "main"] == contents(wb.save(model, tmp_path / "saved", "80KB"))
    assert (commit.oid, hub.commits) == ("1" * 40, ["Upload model"])
    assert torch.equal(logits(stock(downloaded(hub, tmp_path / "copy"))), logits(model))


def test_a_folder_goes_up_as_it_is_without_what_is_no_checkpoints(hub, tmp_path):
    folder = quantized_checkpoint(tmp_path / "source")
    expected = contents(folder)
    (folder / ".env").write_text("PASSWORD=swordfish")
    torch.save({}, folder / "optimizer.pt")
    wb.push_to_hub(folder, REPO, **hub.options)
    assert hub.files[REPO, "main"] == expected


def test_a_folder_with_larger_shards_is_split(hub, tmp_path):
    folder = quantized_checkpoint(tmp_path / "source")
    before = contents(folder)
    wb.push_to_hub(str(folder), REPO, 40_000, **hub.options)
    assert_sharded(copy := downloaded(hub, tmp_path / "copy"), 40_000)
    assert_same(stored(copy), stored(folder))
    assert (copy / "tokenizer.json").exists()
    assert contents(folder) == before


def test_one_commit_replaces_the_earlier_shards_and_keeps_other_files(hub):
    wb.push_to_hub(tiny_model(), REPO, "80KB", **hub.options)
    hub.files[REPO, "main"] |= dict.fromkeys(["notes.txt", "old/model.safetensors", "recipe.yaml"], b"earlier")
    wb.push_to_hub(tiny_model(), REPO, commit_message="Again", **hub.options)
    kept = {".gitattributes", "notes.txt", "old/model.safetensors"}
    assert hub.files[REPO, "main"].keys() == {"model.safetensors", "config.json", "generation_config.json", *kept}
    assert hub.commits == ["Upload model", "Again"]


def test_a_private_repository_and_a_new_branch(hub):
    wb.push_to_hub(tiny_model(), "tiny", private=True, revision="trial", **hub.options)
    assert hub.created[REPO].get("private") or hub.created[REPO]["visibility"] == "private"
    assert "model.safetensors" in hub.files[REPO, "trial"].keys() - hub.files[REPO, "main"].keys()


def test_the_models_own_methods_upload_it_compressed(hub, tmp_path):
    source = quantized_checkpoint(tmp_path / "source")
    (source / "README.md").write_text("---\nlicense: mit\ntags: [small]\n---\nA card.")
    model = wb.load(source)
    model.add_model_tags("tiny")
    model.push_to_hub(REPO, tags="int4", **hub.options)
    assert_same(stored(copy := downloaded(hub, tmp_path / "copy")), stored(source))
    card = huggingface_hub.ModelCard((copy / "README.md").read_text())
    assert (card.data.tags, card.text.strip()) == (["small", "tiny", "int4"], "A card.")
    model.save_pretrained(tmp_path / "named", push_to_hub=True, **hub.options)
    assert hub.files["me/named", "main"] == contents(tmp_path / "named")


def test_a_wrong_token_says_how_to_sign_in(hub):
    with pytest.raises(wb.WorkbenchError, match="hf auth login"):
        wb.push_to_hub(tiny_model(), REPO, endpoint=hub.endpoint, token="wrong")


def test_a_refusal_gives_the_hubs_reason(hub):
    hub.refuses_commits = True
    with pytest.raises(wb.WorkbenchError, match="Storage limit reached"):
        wb.push_to_hub(tiny_model(), REPO, **hub.options)


def test_mistakes_are_found_before_a_repository_is_made(hub, tmp_path):
    folder = tiny_checkpoint(tmp_path / "source")
    for arguments, options, message in [
        ((folder, "me/tiny/extra"), {}, "not a repository's id"),
        ((tmp_path / "absent", REPO), {}, "is not a folder"),
        ((folder, REPO), {"save_compressed": False}, "uploaded as it is"),
        ((tiny_model(), REPO), {"privat": True}, "Did you mean 'private'"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.push_to_hub(*arguments, **options, **hub.options)
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(wb.WorkbenchError, match="truncated"):
        wb.push_to_hub(folder, REPO, **hub.options)
    assert not hub.created
