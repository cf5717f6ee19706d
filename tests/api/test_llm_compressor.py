"""The names that llm-compressor's scripts import, used as those scripts use them."""

import gc
import json
import re

import pytest
import torch
import transformers
from compressed_tensors.entrypoints.convert import (
    CompressedTensorsDequantizer,
    FP8BlockDequantizer,
    ModelOptNvfp4Converter,
)
from compressed_tensors.offload import dispatch_model, get_device_map
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme, preset_name_to_scheme
from datasets import load_dataset
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaForCausalLM, MistralForCausalLM

import workbench as wb
from tests.runs import logits, run, stock
from tests.tiny import token_rows
from workbench.api import load_context
from workbench.recipe.unavailable import UNAVAILABLE_NAMES

ROUNDING = wb.QuantizationModifier(scheme="W4A16", ignore=["lm_head"])


def weights(folder):
    return {name: tensor.tolist() for name, tensor in load_file(folder / "model.safetensors").items()}


def model_free(source, folder, **keywords):
    return wb.model_free_ptq(source, folder, **{"device": "cpu", "on_event": [].append} | keywords)


def places(model):
    return {str(offloaded) for _, offloaded in get_device_map(model).values()}


@pytest.fixture(scope="module")
def rounded(llama, tmp_path_factory):
    return run(llama, ROUNDING, tmp_path_factory.mktemp("rounded") / "out", dataset=None).folder


@pytest.mark.parametrize(
    ("placement", "is_on_disk"),
    [
        ({"device_map": "auto_offload"}, False),
        ({"device_map": "auto_offload", "max_memory": {"cpu": 2e5}}, True),
        ({"device_map": "disk"}, True),
    ],
)
def test_a_model_from_load_context_is_compressed_dispatched_and_saved(llama, rounded, out, placement, is_on_disk):
    offload = out.with_name("offload")
    with wb.load_context():
        model = AutoModelForCausalLM.from_pretrained(llama, offload_folder=offload, **placement)
    assert ("disk" in places(model)) == is_on_disk
    run(model, ROUNDING, None, dataset=None)
    dispatch_model(model)
    model.save_pretrained(out, save_compressed=True)
    assert weights(out) == weights(rounded)
    assert torch.equal(logits(model), logits(stock(out)))
    del model
    gc.collect()
    assert not list(offload.glob("*"))


def test_an_empty_limit_leaves_every_weight_on_disk():
    assert load_context._with_placement({"device_map": "auto_offload", "max_memory": {}})["device_map"] == {"": "disk"}


def test_the_ranks_of_a_machine_share_its_limit(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    placement = load_context._with_placement({"device_map": "auto_offload", "max_memory": {"cpu": "8MB"}})
    assert placement["max_memory"] == {"cpu": 2_000_000}


@pytest.mark.parametrize("kind", [AutoModelForCausalLM, LlamaForCausalLM])
def test_load_context_decodes_a_quantized_checkpoint(rounded, kind):
    with wb.load_context(kind):
        model = kind.from_pretrained(rounded, device_map="auto_offload", torch_dtype="auto")
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.float32
    assert torch.equal(logits(model), logits(stock(rounded)))


def test_load_context_merges_an_adapter(llama, out):
    layer, down, up = "model.layers.0.self_attn.q_proj", torch.ones(1, 64), torch.full((64, 1), 0.5)
    settings = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": [layer]}
    out.mkdir()
    (out / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": str(llama)}))
    factors = {f"base_model.model.{layer}.lora_{side}.weight": x for side, x in (("A", down), ("B", up))}
    save_file(factors, out / "adapter_model.safetensors")
    with wb.load_context():
        model = AutoModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(model.get_submodule(layer).weight, stock(llama).get_submodule(layer).weight + 0.5)


@pytest.mark.parametrize("kind", [AutoModelForCausalLM, LlamaForCausalLM])
def test_load_context_leaves_the_class_as_it_was(llama, kind):
    before = dict(vars(kind))
    with pytest.raises(wb.WorkbenchError, match="Remove max_memory"), wb.load_context(kind):
        kind.from_pretrained(llama, device_map="disk", max_memory={"cpu": "1GB"})
    assert vars(kind) == before


def test_load_context_refuses_what_is_not_the_models_class(rounded):
    with pytest.raises(wb.WorkbenchError, match="takes a model's class"), wb.load_context("owner/name"):
        pass
    with pytest.raises(wb.WorkbenchError, match="not a MistralForCausalLM"), wb.load_context(MistralForCausalLM):
        MistralForCausalLM.from_pretrained(rounded)


def test_a_model_that_accelerate_has_offloaded_is_dispatched(rounded, tmp_path):
    model = wb.dispatch_for_generation(wb.load(rounded, device_map={"": "disk"}, offload_folder=tmp_path))
    assert "disk" not in places(model)
    assert torch.equal(logits(model), logits(stock(rounded)))


def test_model_free_ptq_rounds_without_data(llama, rounded, out):
    result = model_free(llama, out, scheme="W4A16", ignore=["lm_head", "model.embed_tokens"], max_workers=15)
    assert weights(out) == weights(rounded)
    assert result.quality is None and not (result.data and result.data.tokens)


def test_model_free_ptq_takes_the_librarys_objects(llama, out):
    groups = {"W8A16": "re:.*self_attn.*", "FP8_DYNAMIC": "re:.*mlp.*"}
    groups = {name: preset_name_to_scheme(name, [target]) for name, target in groups.items()}
    groups["W8A16"].weights.group_size = 32
    model_free(
        llama, out, config=QuantizationConfig(config_groups=groups, ignore=["re:.*o_proj"]), ignore="re:.*up_proj"
    )
    saved = load_file(out / "model.safetensors")
    scaled = {name.split(".")[-2] for name in saved if name.endswith("weight_scale")}
    assert scaled == {"q_proj", "k_proj", "v_proj", "gate_proj", "down_proj"}
    assert saved["model.layers.0.mlp.down_proj.weight"].dtype == torch.float8_e4m3fn
    assert logits(stock(out)).isfinite().all()


def test_model_free_ptq_quantizes_a_quantized_source_anew(rounded, out):
    scheme = QuantizationScheme(targets=[], weights={"type": "float", "strategy": "channel"})
    model_free(rounded, out, scheme=scheme, ignore=["lm_head"], converter=CompressedTensorsDequantizer(rounded))
    assert load_file(out / "model.safetensors")["model.layers.0.mlp.up_proj.weight"].dtype == torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "either scheme"),
        ({"scheme": "W4A16", "config": {}}, "not both"),
        ({"config": "W4A16"}, "must be a QuantizationConfig"),
        ({"scheme": "FP8"}, "activations need calibration data"),
        ({"scheme": "NVFP4"}, "activations need calibration data"),
        ({"scheme": {"weights": {"observer": "imatrix_mse"}}}, "imatrix_mse needs calibration data"),
        ({"config": {"config_groups": {}, "kv_cache_scheme": {"type": "float"}}}, "KV cache need"),
        ({"scheme": "W4A16", "converter": [FP8BlockDequantizer(), ModelOptNvfp4Converter()]}, "ModelOptNvfp4Conv"),
        ({"scheme": "W4A16", "converter": FP8BlockDequantizer(dtype=torch.float16)}, "cannot choose dtype"),
        ({"scheme": "W4A16", "output_dir": "other"}, "takes save_directory"),
    ],
)
def test_model_free_ptq_refuses_before_it_opens_the_model(out, keywords, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        model_free(out / "absent", out, **keywords)


def test_the_ranks_of_a_partition_calibrate_on_each_of_its_rows_once(llama, tmp_path, monkeypatch):
    rows = token_rows(12, 16)
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    seen = []
    for rank in range(3):
        for name, value in {"RANK": str(rank), "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        with pytest.warns(wb.WorkbenchWarning, match="num_calibration_samples=7"):
            split = wb.get_rank_partition("train", 7)
        files, cache = str(tmp_path / "train.jsonl"), tmp_path / "cache"
        dataset = load_dataset("json", data_files=files, split=split, cache_dir=cache).shuffle(seed=42)
        plan = wb.plan(llama, "w4a16", dataset=dataset, num_calibration_samples=7, evaluate=False, device="cpu")
        seen += [row for batch in plan.batches(rank, 3) for row in batch.ids.tolist()]
    assert sorted(seen) == sorted(row["input_ids"] for row in rows[:7])


@pytest.mark.parametrize("arguments", [("train[:5]", 4), ("train+test", 4), ("train", 0), ("train", "4")])
def test_a_partition_needs_a_plain_split_and_a_count(arguments):
    with pytest.raises(wb.WorkbenchError, match="must be"):
        wb.get_rank_partition(*arguments)


def test_a_rank_has_one_gpu_and_needs_a_launcher(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(wb.WorkbenchError, match="torchrun"):
        wb.init_gpu_group_dist(1)
    monkeypatch.setenv("LLMCOMPRESSOR_GPUS_PER_GROUP", "2")
    assert wb.get_local_gpu_group_size() == 2
    with pytest.raises(wb.WorkbenchError, match="a rank for each GPU"):
        wb.init_gpu_group_dist()


def test_the_default_process_group_is_started(monkeypatch):
    started = []
    monkeypatch.setattr(torch.distributed, "init_process_group", started.append)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    assert wb.init_gpu_group_dist(1) == (1, 2, 0)
    assert len(started) == 1


def test_any_attention_mask_becomes_one_flag_for_each_token():
    seen = torch.ones(3, 3).tril().bool() & torch.tensor([True, True, False])
    additive = torch.zeros(3, 3).masked_fill(~seen, -1e9)
    for mask in (seen[None], seen[None, None].long().tolist(), additive[None, None], [[1, 1, 0]]):
        row = wb.fix_batch_if_needed({"input_ids": [[7, 8, 0]], "attention_mask": mask})
        assert row == {"input_ids": [[7, 8, 0]], "attention_mask": [[1, 1, 0]]}
    for row in ({"attention_mask": [1, 1, 1]}, {"attention_mask": [[1], [1, 1]]}, {"text": "no mask"}):
        assert wb.fix_batch_if_needed(row) == row


def test_a_mapping_object_is_read_as_a_mapping():
    step = wb.AWQModifier(mappings=[wb.AWQMapping("re:.*up_proj$", ["re:.*down_proj$"], "mlp")])
    assert step.written() == {"mappings": [{"smooth_layer": "re:.*up_proj$", "balance_layers": ["re:.*down_proj$"]}]}


def test_a_model_class_is_that_of_transformers():
    assert wb.DeepseekV32ForCausalLM is transformers.DeepseekV32ForCausalLM


@pytest.mark.parametrize("name", UNAVAILABLE_NAMES)
def test_importing_an_unavailable_name_gives_the_remedy(name):
    with pytest.raises(ImportError, match=re.escape(UNAVAILABLE_NAMES[name])) as refusal:
        exec(f"from workbench import {name}")
    assert isinstance(refusal.value, wb.WorkbenchError)
