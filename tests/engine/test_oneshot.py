import gc
import json
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import workbench as wb
from tests.runs import PROMPT, distance, has_pattern, logits, run, stock, stock_weights
from tests.tiny import tiny_checkpoint, tiny_model
from tests.tokenizer import tiny_tokenizer
from workbench.engine.events import LayerResult, MemorySample, Progress


def test_the_folder_is_whole(tmp_path):
    source = tiny_checkpoint(tmp_path / "source")
    (source / "README.md").write_text("---\nlicense: mit\n---\nThe original.\n")
    (source / "NOTICE.txt").write_bytes(b"\xff\r\n")
    save_file(
        {**load_file(source / "model.safetensors"), "mtp.head.weight": torch.ones(3, 3)}, source / "model.safetensors"
    )
    out = run(source, "w4a16", tmp_path / "out", max_shard_size="30kB").folder
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json", "NOTICE.txt"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert (out / "README.base.md").read_bytes() == (source / "README.md").read_bytes()
    assert "license: mit" in (out / "README.md").read_text()
    keys = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert "mtp.head.weight" in keys and "lm_head.weight" not in keys
    model = AutoModelForCausalLM.from_pretrained(out)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_events_come_in_order_on_the_callers_thread(llama, out):
    events = []
    result = run(llama, "w4a16", out, evaluate=True, on_event=lambda e: events.append((e, threading.get_ident())))
    assert {thread for _, thread in events} == {threading.get_ident()}
    events = [event for event, _ in events]
    phases = list(dict.fromkeys(event.phase for event in events if isinstance(event, Progress)))
    assert phases == ["prepare", "compress", "save", "evaluate", "verify"]
    assert [event.name for event in events if isinstance(event, LayerResult)] == list(result.layers.name)
    assert max(event.ram_bytes for event in events if isinstance(event, MemorySample)) > 100e6


def test_without_a_listener_or_a_folder(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    result = wb.oneshot(llama, "w4a16", num_calibration_samples=4, device="cpu")
    assert "compress" in capsys.readouterr().err
    assert result.folder.parent == tmp_path / "workbench-runs"
    assert "built-in" in result.data.source and 0 < result.quality.kl < 0.1
    ids = tiny_tokenizer()("Hello my name is", return_tensors="pt").input_ids
    wanted = stock(result.folder).generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
    assert result.generate("Hello my name is", 8) == tiny_tokenizer().decode(wanted, skip_special_tokens=True)


def test_a_result_opens_again_and_saves_without_calibrating(llama, tmp_path):
    first = run(llama, "w4a16", tmp_path / "run", evaluate=True)
    again = wb.Result(first.folder)
    assert again.layers.equals(first.layers) and again.quality == first.quality and repr(again) == repr(first)
    dense = again.save(tmp_path / "dense", save_compressed=False)
    assert torch.equal(logits(stock(dense)), logits(stock(first.folder)))
    assert "gptq" in again._repr_html_()


def test_a_record_from_a_later_release_is_refused(llama, out):
    run(llama, "fp8", out)
    (out / "workbench.json").write_text('{"format_version": 99}')
    with pytest.raises(wb.WorkbenchError, match="Upgrade"):
        wb.Result(out)


@pytest.mark.slow
def test_yaml_objects_and_the_saved_recipe_give_the_same_weights(llama, tmp_path):
    text = """
    first_stage:
      pruning_modifiers:
        WandaPruningModifier: {mask_structure: 2:4}
    second_stage:
      quant_modifiers:
        QuantizationModifier: {scheme: w4a16, ignore: [lm_head]}
        GPTQModifier: {percdamp: 0.1}
    """
    objects = wb.WandaPruningModifier(mask_structure="2:4") + wb.GPTQModifier(scheme="W4A16", dampening_frac=0.1)
    results = [run(llama, text, tmp_path / "text"), run(llama, objects, tmp_path / "objects")]
    results += [run(llama, result.folder / "recipe.yaml", f"{result.folder}-again") for result in results]
    assert len({(result.folder / "model.safetensors").read_bytes() for result in results}) == 1
    assert all(wb.plan(llama, result.recipe).layers.equals(wb.plan(llama, text).layers) for result in results)


def test_the_callers_settings_are_left_as_they_were(llama, out):
    torch.set_float32_matmul_precision("medium")
    try:
        state = torch.get_rng_state()
        run(llama, "w4a16", out, evaluate=True)
        assert torch.get_float32_matmul_precision() == "medium"
        assert torch.is_grad_enabled() and torch.equal(torch.get_rng_state(), state)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_an_interrupted_run_leaves_no_output_and_changes_nothing(tmp_path):
    def interrupt(event):
        if isinstance(event, LayerResult) and event.block == 1:
            raise KeyboardInterrupt

    model = tiny_model()
    with pytest.raises(KeyboardInterrupt, match="No block of the model has changed"):
        run(model, "w4a16", tmp_path / "out", on_event=interrupt)
    assert not (tmp_path / "out").exists() and torch.equal(logits(model), logits(tiny_model()))


def test_an_output_that_cannot_be_written_is_refused_before_any_work(llama, out):
    run(llama, "fp8", out)
    for folder, keywords in ((out, {}), (llama, {"overwrite": True})):
        events = []
        with pytest.raises(wb.WorkbenchError):
            run(llama, "w4a16", folder, on_event=events.append, **keywords)
        assert {event.phase for event in events if isinstance(event, Progress)} == {"prepare"}
    assert set(run(llama, "w4a16", out, overwrite=True).layers.bits) == {4}


@pytest.mark.parametrize("recipe", ["w4a16", "fp8"])
def test_a_source_with_nan_is_refused_by_layer(tmp_path, recipe):
    model = tiny_model()
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = torch.nan
    model.save_pretrained(tmp_path / "source")
    with pytest.raises(wb.WorkbenchError, match=r"layers\.1\.mlp\.up_proj"):
        run(tmp_path / "source", recipe, tmp_path / "out")


def test_a_head_that_differs_from_its_tied_table_is_kept(tmp_path):
    source = tiny_checkpoint(tmp_path / "source")
    head = torch.randn(272, 64)
    save_file({**load_file(source / "model.safetensors"), "lm_head.weight": head}, source / "model.safetensors")
    assert torch.equal(stock(run(source, "fp8", tmp_path / "out").folder).lm_head.weight, head)


@pytest.mark.parametrize("family", ["llama", pytest.param("mixtral", marks=pytest.mark.slow)])
def test_a_loaded_model_is_compressed_in_place(tmp_path, monkeypatch, family):
    monkeypatch.chdir(tmp_path)
    source = tiny_checkpoint(tmp_path / "source", family)
    streamed, model = run(source, "w4a16", tmp_path / "streamed"), stock(source)
    assert run(model, "w4a16", None).model is model
    gc.collect()
    assert not (tmp_path / "workbench-runs").exists()
    assert distance(logits(model), logits(stock(streamed.folder))) < 1e-5
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("saved", "streamed")))


def test_pruning_named_blocks_of_a_loaded_tied_model(tmp_path):
    blocks = [f"model.layers.{index}" for index in range(6)]
    recipe = wb.SparseGPTModifier(sparsity=0.5, percdamp=0.01, sequential_update=False, targets=blocks)
    run(tiny_model(num_hidden_layers=12), recipe, tmp_path / "out")
    for name, weight in stock_weights(tmp_path / "out").items():
        named = name.endswith("proj.weight") and int(name.split(".")[2]) < 6
        assert float((weight[1:] == 0).any() and (weight == 0).float().mean()) == (0.5 if named else 0)


def test_fp8_on_a_sparse_checkpoint_through_bitmasks_and_back(llama, tmp_path):
    model = wb.load(run(llama, "sparse-2of4", tmp_path / "sparse").folder)
    keep = wb.ConstantPruningModifier(targets=["re:.*_proj.weight"], start=0)
    run(model, wb.QuantizationModifier(scheme="FP8_DYNAMIC", ignore=["lm_head"]) + keep, tmp_path / "run")
    wanted = model.generate(PROMPT, max_new_tokens=12, do_sample=False)
    model.save_pretrained(tmp_path / "bitmask", sparse_format="bitmask")
    assert "model.layers.0.mlp.up_proj.bitmask" in load_file(tmp_path / "bitmask" / "model.safetensors")
    base = stock(llama)
    wb.decompress(tmp_path / "bitmask", model=base)
    torch.testing.assert_close(base.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert has_pattern(base.model.layers[1].mlp.down_proj.weight, 2, 4)
    assert torch.equal(base.generate(PROMPT, max_new_tokens=12, do_sample=False), wanted)


def test_w8a8_on_an_offloaded_model_with_chat_rows_of_unequal_length(llama, tmp_path):
    places = {"model.layers.0": "cpu", "model.layers.1": "disk", "model.norm": "cpu", "model.rotary_emb": "cpu"}
    places |= {"model.embed_tokens": "disk", "lm_head": "disk"}
    model = AutoModelForCausalLM.from_pretrained(llama, device_map=places, offload_folder=tmp_path / "offload")
    chats = [[{"role": "user", "content": f"What is {n} squared?" * (1 + n % 5)}] for n in range(24)]
    rows = [dict(tiny_tokenizer().apply_chat_template(chat, return_dict=True)) for chat in chats]
    mappings = [[["re:.*[qkv]_proj"], "re:.*input_layernorm"], [["re:.*down_proj"], "re:.*up_proj"]]
    recipe = wb.SmoothQuantModifier(smoothing_strength=0.7, mappings=mappings) + wb.GPTQModifier(
        scheme="W8A8", weight_observer="mse", sequential_update=True, ignore=["lm_head"]
    )
    run(model, recipe, tmp_path / "run", dataset=rows)
    model.save_pretrained(tmp_path / "saved", save_compressed=True)
    assert load_file(tmp_path / "saved" / "model.safetensors")["model.layers.1.mlp.up_proj.weight"].dtype == torch.int8
    with torch.no_grad():
        assert distance(model(PROMPT).logits, logits(stock(tmp_path / "saved"))) < 1e-5
    assert distance(logits(stock(tmp_path / "saved")), logits(stock(llama))) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("form", [{"sparse_format": "bitmask"}, {"save_compressed": False}])
def test_other_forms_hold_the_same_model(llama, tmp_path, form):
    plain = run(llama, "sparse-2of4-fp8", tmp_path / "plain", evaluate=True)
    other = run(llama, "sparse-2of4-fp8", tmp_path / "other", evaluate=True, **form)
    assert (other.output_bytes < plain.output_bytes) == ("sparse_format" in form)
    assert other.output_bytes == pytest.approx(wb.plan(llama, "sparse-2of4-fp8", **form).output_bytes, rel=0.02)
    assert torch.equal(logits(other.model), logits(plain.model)) and other.quality == plain.quality
