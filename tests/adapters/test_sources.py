"""An adapter as the source of each call: its base, its side files, its record, and what it must not replace."""

import json
import pickle
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import workbench as wb
from tests.adapters.trained import assert_same_tensors, edit_config, edit_tensors, loaded_base, trained, weights
from tests.runs import finish, in_block, logits, run, stock, stop, train
from tests.tiny import token_rows
from tests.tokenizer import tiny_tokenizer
from workbench.cli import main
from workbench.models.adapters.opening import open_source
from workbench.storage.cache import weights_identity
from workbench.storage.side_files import read_tokenizer


def rounded(source, output, **keywords):
    return run(source, "w8a16", output, dataset=None, **keywords)


def test_a_calibrated_run_on_a_moved_base_is_measured_and_repeated(adapter, moved, merged, tmp_path):
    ours = run(adapter, "w4a16", tmp_path / "ours", base_model=moved, evaluate=True, evaluation_tokens=32)
    theirs = run(merged, "w4a16", tmp_path / "theirs", evaluate=True, evaluation_tokens=32)
    assert weights(ours.folder) == weights(theirs.folder)
    assert ours.quality.kl == theirs.quality.kl
    assert sorted(x.name for x in ours.folder.iterdir()) == sorted(x.name for x in theirs.folder.iterdir())
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in ours.folder.iterdir())
    assert wb.rerun(ours.folder, tmp_path / "again", dataset=token_rows(16), on_event=[].append).is_identical

    moved = moved.rename(tmp_path / "moved-again")
    with pytest.raises(wb.WorkbenchError, match="base_model="):
        wb.rerun(ours.folder, tmp_path / "third", dataset=token_rows(16))
    again = wb.rerun(ours.folder, tmp_path / "third", dataset=token_rows(16), base_model=moved, on_event=[].append)
    assert again.is_identical


def test_the_merged_model_is_the_original_and_the_teacher(adapter, moved, merged, tmp_path):
    ours, theirs = rounded(adapter, tmp_path / "ours", base_model=moved), rounded(merged, tmp_path / "theirs")
    data = {"dataset": token_rows(4), "device": "cpu", "evaluation_tokens": 64}
    wanted = wb.evaluate(theirs.folder, merged, **data).kl
    assert wanted in wb.compare(ours, on_event=[].append, **data)["kl"].tolist()
    assert wanted in wb.compare(theirs, adapter, base_model=moved, on_event=[].append, **data)["kl"].tolist()
    recipe = wb.LogitDistillationModifier()
    taught = [train(x.folder, recipe, tmp_path / f"taught-{x.folder.name}", max_steps=2) for x in (ours, theirs)]
    assert weights(taught[0].folder) == weights(taught[1].folder)


def test_training_starts_from_the_merged_model(adapter, merged, tmp_path):
    recipe = wb.QuantizationModifier(scheme="W4A16", ignore=["lm_head"]) + wb.LogitDistillationModifier()
    ours, theirs = (train(x, recipe, tmp_path / f"of-{x.name}", max_steps=2) for x in (adapter, merged))
    assert weights(ours.folder) == weights(theirs.folder)
    assert ours.tokenizer is not None


def test_the_other_calls_take_it(adapter, moved, merged, tmp_path, capsys):
    assert wb.plan(adapter, "w8a16", base_model=moved).output_bytes == wb.plan(merged, "w8a16").output_bytes
    assert logits(wb.load(adapter, base_model=moved)).equal(logits(wb.load(merged)))
    assert logits(wb.decompress(adapter, model=wb.load(moved), base_model=moved)).equal(logits(wb.load(merged)))
    exported = wb.export(adapter, tmp_path / "ours", "mlx", base_model=moved)
    assert weights(exported) == weights(wb.export(merged, tmp_path / "theirs", "mlx"))
    data = {"dataset": token_rows(4), "on_event": [].append}
    assert wb.sensitivity(adapter, base_model=moved, **data).estimates == wb.sensitivity(merged, **data).estimates
    assert wb.fit(adapter, bits=6, base_model=moved, **data) == wb.fit(merged, bits=6, **data)

    assert main(["inspect", str(adapter), "--base-model", str(moved)]) == 0
    assert f"merged into {moved}" in capsys.readouterr().out
    assert main(["decompress", str(adapter), "--base-model", str(moved), "-o", str(tmp_path / "dense")]) == 0
    assert weights(tmp_path / "dense") == weights(merged)


def test_a_stopped_run_goes_on_unless_the_adapter_has_changed(adapter, merged, tmp_path, out):
    stop(in_block(1), adapter, "w4a16", out)
    result, blocks = finish(adapter, "w4a16", out)
    assert 0 not in blocks
    assert weights(result.folder) == weights(run(merged, "w4a16", tmp_path / "theirs").folder)

    stop(in_block(1), adapter, "w4a16", tmp_path / "other")
    edit_config(adapter, lora_alpha=3)
    assert 0 in finish(adapter, "w4a16", tmp_path / "other")[1]


def test_caches_follow_the_files_of_the_adapter_and_of_the_base(adapter, base):
    def identity():
        return repr(weights_identity(open_source(adapter), in_files=True))

    seen = {identity(), identity()}
    edit_tensors(adapter, lambda tensors: {key: 2 * tensor for key, tensor in tensors.items()})
    seen.add(identity())
    save_file({key: 2 * x for key, x in load_file(base / "model.safetensors").items()}, base / "model.safetensors")
    assert len(seen | {identity()}) == 3


def test_an_output_never_replaces_the_adapter_or_its_base(adapter, base):
    for source in (adapter, wb.load(adapter)):
        for output in (adapter, base):
            with pytest.raises(wb.WorkbenchError, match="holds the source model"):
                rounded(source, output, overwrite=True)


def test_a_model_from_wb_load_is_repeated_from_its_adapter(adapter, moved, tmp_path, out):
    result = rounded(wb.load(adapter, base_model=moved), out)
    assert result.tokenizer is not None
    assert wb.rerun(out, tmp_path / "again", on_event=[].append).is_identical


def test_a_peft_model_stays_as_it_is(base, merged, tmp_path, out):
    model = trained(loaded_base(base))
    before = logits(model)
    result = rounded(model, out)
    assert_same_tensors(out, rounded(merged, tmp_path / "theirs").folder)
    assert logits(model).equal(before) and result.model is not model
    assert any("not changed in place" in notice.message for notice in result.notices)
    assert result.tokenizer is not None


def test_a_peft_model_on_a_compressed_base_is_saved_dense(base, tmp_path, out):
    model = trained(wb.load(rounded(base, tmp_path / "rounded").folder))
    wb.save(model, out)
    assert not (out / "workbench.json").exists()
    assert logits(stock(out)).equal(logits(model.merge_and_unload()))


@pytest.mark.parametrize("own", ["nothing", "vocabulary", "template", "template in its config"])
def test_the_tokenizer_and_the_template_are_the_adapters_or_else_the_bases(adapter, base, out, own):
    (base / "chat_template.jinja").write_text("of the base")
    (base / "added_tokens.json").write_text("{}")
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.chat_template = None
    if own == "template":
        (adapter / "chat_template.jinja").write_text("of the adapter")
    elif own != "nothing":
        tokenizer.save_pretrained(adapter)
    if own == "template in its config":
        path = adapter / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": "of the adapter"}))

    found = read_tokenizer(wb.decompress(adapter, out))
    has_vocabulary = own in ("vocabulary", "template in its config")
    assert ("<new>" in found.get_vocab()) == has_vocabulary != (out / "added_tokens.json").exists()
    assert found.chat_template == ("of the adapter" if "template" in own else "of the base")


def test_both_licences_go_along(adapter, base, out):
    (base / "LICENSE").write_text("of the base")
    (adapter / "LICENSE").write_text("of the adapter")
    assert {x.read_text() for x in wb.decompress(adapter, out).glob("*LICENSE")} == {"of the base", "of the adapter"}


@pytest.mark.parametrize(
    ("beside", "has_base", "message"),
    [("base", True, "do not include it"), ("merged", True, "include it already, as"), ("base", False, "not at hand")],
)
def test_an_adapter_beside_weights_is_added_once(originals, adapter, base, merged, out, beside, has_base, message):
    shutil.copytree(originals / beside, adapter, dirs_exist_ok=True)
    if not has_base:
        shutil.rmtree(base)
    with pytest.warns(match=message):
        assert weights(wb.decompress(adapter, out)) == weights(merged)
        assert logits(wb.load(adapter)).equal(logits(wb.load(merged)))
    assert not list(out.glob("adapter*"))
    assert any(message in notice.message for notice in wb.plan(adapter, "w8a16").notices)


@pytest.fixture
def on_hub(adapter, base, tmp_path, monkeypatch):
    """Stands in for the library's requests. It is the list of the files that were downloaded."""
    repos, downloaded, commit = {"me/adapter": adapter, "me/base": base}, [], "a" * 40
    edit_config(adapter, base_model_name_or_path="me/base")

    def download(repo, name, **_):
        downloaded.append(f"{repo}/{name}")
        cache = tmp_path / "hub" / f"models--{repo.replace('/', '--')}"
        for folder in (cache / "refs", cache / "snapshots" / commit):
            folder.mkdir(parents=True, exist_ok=True)
        (cache / "refs" / "main").write_text(commit)
        return shutil.copyfile(repos[repo] / name, cache / "snapshots" / commit / name)

    def info(_, repo, **__):
        return SimpleNamespace(sha=commit, siblings=[SimpleNamespace(rfilename=x.name) for x in repos[repo].iterdir()])

    def header(_, repo, name, **__):
        names = {torch.float32: "F32", torch.bfloat16: "BF16"}
        stored = load_file(repos[repo] / name).items()
        return SimpleNamespace(tensors={key: SimpleNamespace(dtype=names[x.dtype], shape=x.shape) for key, x in stored})

    def headers(api, repo, **_):
        return SimpleNamespace(files_metadata={"model.safetensors": header(api, repo, "model.safetensors")})

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", info)
    monkeypatch.setattr(huggingface_hub.HfApi, "parse_safetensors_file_metadata", header)
    monkeypatch.setattr(huggingface_hub.HfApi, "get_safetensors_metadata", headers)
    return downloaded


def test_an_adapter_and_its_base_on_the_hub(on_hub, merged, tmp_path, out):
    assert wb.plan("me/adapter", "w8a16").output_bytes == wb.plan(merged, "w8a16").output_bytes
    assert not any(name.endswith(".safetensors") for name in on_hub)
    assert weights(rounded("me/adapter", out).folder) == weights(rounded(merged, tmp_path / "theirs").folder)
    source = json.loads((out / "workbench.json").read_text())["source"]
    assert (source["revision"], source["base_model"], source["base_revision"]) == ("a" * 40, "me/base", "a" * 40)
    assert logits(wb.load("me/adapter", local_files_only=True)).equal(logits(wb.load(merged)))


def test_weights_beside_an_adapter_on_the_hub_are_not_downloaded(on_hub, adapter, merged, out):
    shutil.copytree(merged, adapter, dirs_exist_ok=True)
    with pytest.warns(match="the weights beside it are not used"):
        assert weights(wb.decompress("me/adapter", out)) == weights(merged)
    assert "me/adapter/model.safetensors" not in on_hub


def test_its_source_opens_the_same_model_in_another_process(adapter, moved, merged, out):
    source = pickle.loads(pickle.dumps(wb.inspect(adapter, base_model=moved).skeleton.checkpoint.source))
    assert weights(wb.decompress(source, out)) == weights(merged)
