"""Each kind of adapter, in files and loaded, against peft's own merge."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import workbench as wb
from tests.adapters.trained import (
    adapter_of,
    assert_same_tensors,
    edit_config,
    edit_tensors,
    loaded_base,
    merged_by_peft,
    saved,
    trained,
    weights,
)
from tests.runs import distance, logits, run
from tests.tiny import SIZES, tiny_checkpoint, tiny_qwen3_5
from workbench.models.adapters import changes
from workbench.models.adapters.opening import open_source
from workbench.storage.lazy import LazyTensor, in_memory

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")

BASES = {
    "tied": {},
    "untied": {"tie_word_embeddings": False, "attention_bias": True},
    "gpt2": {"family": "gpt2"},
    "mixtral": {"family": "mixtral"},
    "gpt_oss": {"family": "gpt_oss"},
}
TABLES = ["embed_tokens", "lm_head"]
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
KINDS = {
    "lora": ("tied", {"target_modules": "all-linear"}),
    "patterns": ("tied", {"rank_pattern": {r"1\.mlp.down_proj": 2}, "alpha_pattern": {"^model.layers.0.*q_proj": 3}}),
    "rslora": ("tied", {"use_rslora": True, "r": 6}),
    "dora": ("tied", {"use_dora": True}),
    "mica": ("tied", {"init_lora_weights": "mica"}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
    "conv1d-dora": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "tables": ("untied", {"target_modules": TABLES}),
    "tables-dora": ("untied", {"target_modules": TABLES, "use_dora": True}),
    "tied-tables": ("tied", {"target_modules": TABLES}),
    "tied-head": ("tied", {"target_modules": ["lm_head"]}),
    "tied-factors": ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "lora-bias": ("untied", {"target_modules": ["q_proj"], "lora_bias": True}),
    "biases": ("untied", {"bias": "all"}),
    "saved-head": ("tied", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "saved-embedding": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "saved-and-tied": ("tied", {"modules_to_save": TABLES, "ensure_weight_tying": True}),
    "added-tokens": ("untied", {"tokens": 280}),
    "added-and-saved": ("tied", {"tokens": 280, "modules_to_save": ["lm_head"]}),
    "added-and-trained": ("tied", {"tokens": 280, "trainable_token_indices": {"embed_tokens": [279, 3]}}),
    "trained-tokens": ("untied", {"trainable_token_indices": {"embed_tokens": [5, 200], "lm_head": [7]}}),
    "tokens-alone": ("tied", {"config": peft.TrainableTokensConfig(token_indices=[9, 4], task_type="CAUSAL_LM")}),
    "experts": ("mixtral", EXPERTS | {"rank_pattern": {"experts.down_proj": 2}}),
    "experts-by-old-names": ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
    "transposed-experts": ("gpt_oss", EXPERTS),
}


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    made = {}

    def base(name, dtype=torch.bfloat16):
        if (name, dtype) not in made:
            made[name, dtype] = tiny_checkpoint(tmp_path_factory.mktemp(name), dtype=dtype, **BASES[name])
        return made[name, dtype]

    return base


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_merge_is_that_of_peft(base_of, tmp_path, kind, dtype):
    name, settings = KINDS[kind]
    base, settings = base_of(name, dtype), dict(settings)
    tokens = settings.pop("tokens", None)
    model = trained(loaded_base(base, tokens), **settings)
    adapter = saved(model, tmp_path / "adapter")
    wanted = saved(merged_by_peft(loaded_base(base, tokens), adapter), tmp_path / "wanted")
    assert weights(wanted) != weights(base)

    for found in (wb.decompress(adapter, tmp_path / "files"), wb.save(model, tmp_path / "loaded")):
        assert_same_tensors(found, wanted)
        for setting in ("vocab_size", "tie_word_embeddings", "architectures"):
            assert config_of(found)[setting] == config_of(wanted)[setting]
    if kind == "lora" or (kind, dtype) == ("added-and-saved", torch.bfloat16):
        ours, theirs = (run(x, "w8a16", tmp_path / f"of-{x.name}", dataset=None).folder for x in (adapter, wanted))
        assert weights(ours) == weights(theirs)


@pytest.mark.parametrize("kind", ["rslora", "saved-head", "experts"])
def test_a_model_that_transformers_loaded_with_an_adapter(base_of, tmp_path, kind):
    """It holds the adapter in the base's dtype, so this base is fp32."""
    name, settings = KINDS[kind]
    adapter = adapter_of(base := base_of(name, torch.float32), tmp_path / "adapter", **settings)
    wanted = saved(merged_by_peft(loaded_base(base), adapter), tmp_path / "wanted")
    assert_same_tensors(wb.save(loaded_base(adapter), tmp_path / "found"), wanted)


@pytest.mark.parametrize("state", ["16 bits", "two active", "one inactive", "merged already", "disabled"])
def test_a_loaded_model_counts_as_it_stands(base_of, tmp_path, state):
    model = trained(loaded_base(base := base_of("tied")), use_dora=state == "16 bits")
    if state == "16 bits":
        model.bfloat16()
    elif state == "merged already":
        model.merge_adapter()
    elif state == "disabled":
        model.base_model.disable_adapter_layers()
    else:
        model.add_adapter("other", peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))
        model.base_model.set_adapter(["default", "other"] if state == "two active" else "other")
    found = wb.save(model, tmp_path / "found")
    assert_same_tensors(found, base if state == "disabled" else saved(merged_by_peft(model), tmp_path / "wanted"))


def test_experts_that_were_adapted_one_by_one(base_of, tmp_path):
    """That is how peft saved them before transformers fused experts."""
    base = base_of("mixtral")
    adapter = adapter_of(base, tmp_path / "adapter", target_modules=["q_proj"])
    factors = {}
    for key, weight in load_file(base / "model.safetensors").items():
        if ".experts." in key:
            stem = f"base_model.model.{key.removesuffix('weight')}"
            factors[f"{stem}lora_A.weight"] = 0.1 * torch.randn(4, weight.shape[1])
            factors[f"{stem}lora_B.weight"] = 0.1 * torch.randn(weight.shape[0], 4)
    edit_tensors(adapter, lambda tensors: tensors | factors)
    edit_config(adapter, target_modules=["q_proj", "w1", "w2", "w3"])
    wanted = saved(merged_by_peft(loaded_base(base), adapter), tmp_path / "wanted")
    assert_same_tensors(wb.decompress(adapter, tmp_path / "found"), wanted)


@pytest.mark.parametrize("has_old_names", [False, True])
def test_a_model_whose_keys_transformers_renames(tmp_path, has_old_names):
    tower = {"model_type": "clip_vision_model", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(text_config=SIZES | {"model_type": "llama"}, vision_config=tower)
    auto = transformers.AutoModelForImageTextToText
    base = saved(auto.from_config(config, dtype=torch.bfloat16), tmp_path / "base")
    model = trained(loaded_base(base, 280, auto), target_modules=["q_proj", "patch_embedding"], modules_to_save=TABLES)
    adapter = saved(model, tmp_path / "adapter")
    if has_old_names:

        def old(key):
            key = key.replace("model.model.language_model.", "model.language_model.model.")
            return key.replace("model.lm_head", "model.language_model.lm_head")

        edit_tensors(adapter, lambda tensors: {old(key): tensor for key, tensor in tensors.items()})
    found = wb.decompress(adapter, tmp_path / "found")
    assert config_of(found)["text_config"]["vocab_size"] == 280
    assert_same_tensors(found, saved(merged_by_peft(model), tmp_path / "wanted"))


def test_an_adapter_of_the_language_part_keeps_the_tower(tmp_path):
    base = tiny_qwen3_5(tmp_path / "base")
    adapter = adapter_of(base, tmp_path / "adapter")
    found = wb.decompress(adapter, tmp_path / "found")
    assert load_file(found / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    wanted = merged_by_peft(loaded_base(base), adapter).state_dict()
    assert all(tensor.equal(wanted[name]) for name, tensor in loaded_base(found).state_dict().items())


@pytest.mark.parametrize(
    ("task", "auto", "keywords"),
    [
        ("SEQ_CLS", "AutoModelForSequenceClassification", {"num_labels": 3}),
        ("FEATURE_EXTRACTION", "AutoModel", {}),
        (None, "AutoModel", {}),
        ("SEQ_2_SEQ_LM", "AutoModelForSeq2SeqLM", {}),
    ],
)
def test_an_adapter_for_another_task_gives_that_class(base_of, tmp_path, task, auto, keywords):
    auto, base, targets = getattr(transformers, auto), base_of("untied"), ["q_proj"]
    if task == "SEQ_2_SEQ_LM":
        config = transformers.T5Config(vocab_size=64, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
        base, targets = saved(auto.from_config(config), tmp_path / "base"), ["q", "v"]
    model = trained(loaded_base(base, None, auto, **keywords), task_type=task, target_modules=targets)
    found = wb.decompress(saved(model, tmp_path / "adapter"), tmp_path / "found")
    wanted = saved(merged_by_peft(model), tmp_path / "wanted")
    assert_same_tensors(found, wanted)
    for setting in ("architectures", "id2label", "label2id"):
        assert config_of(found).get(setting) == config_of(wanted).get(setting)


@pytest.mark.parametrize("bits", [{"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, {"load_in_8bit": True}])
def test_a_base_that_bitsandbytes_has_quantized(base_of, tmp_path, bits):
    config = transformers.BitsAndBytesConfig(bnb_4bit_quant_type="nf4", **bits)
    base = saved(loaded_base(base_of("untied"), quantization_config=config, device_map="cpu"), tmp_path / "base")
    model = trained(loaded_base(base, device_map="cpu"))
    adapter = saved(model, tmp_path / "adapter")
    plain = loaded_base(base, device_map="cpu")
    logits(plain)  # A forward pass may rearrange the codes.
    unadapted = wb.save(plain, tmp_path / "unadapted")
    held = loaded_base(base, device_map="cpu").dequantize().state_dict()
    gaps = [distance(tensor, held[key]) for key, tensor in load_file(unadapted / "model.safetensors").items()]
    # On a CPU with bf16 units, that pass also rounds the scales, which bitsandbytes cannot undo.
    assert max(gaps) < 0.01
    wanted = saved(merged_by_peft(loaded_base(base, device_map="cpu").dequantize(), adapter), tmp_path / "wanted")

    with pytest.warns(match="The base is quantized"):
        assert_same_tensors(wb.decompress(adapter, tmp_path / "files"), wanted)
    assert_same_tensors(wb.save(model, tmp_path / "loaded"), wanted)
    if "load_in_4bit" in bits:
        ours, theirs = (run(x, "w8a16", tmp_path / name, dataset=None) for name, x in {"a": model, "b": wanted}.items())
        assert_same_tensors(ours.folder, theirs.folder)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_any_slices_give_the_same_values_and_none_reads_the_whole(monkeypatch, is_transposed):
    monkeypatch.setattr(changes, "STEP_WEIGHTS", 40 * 48)
    weight, spans = torch.randn(161, 48), []
    outputs, inputs = weight.shape[::-1] if is_transposed else weight.shape
    a, b, magnitude = map(in_memory, (torch.randn(16, inputs), torch.randn(outputs, 16), torch.rand(outputs)))
    lazy = LazyTensor((161, 48), torch.float32, lambda *span: spans.append(span) or weight[slice(*span)])
    change = changes.LowRank(a, b, 0.3, magnitude, is_transposed)
    whole = change(in_memory(weight), changes.factor_reader()).read()

    monkeypatch.setattr(changes, "_NORM_WEIGHTS", 161 * 16)
    merged = change(lazy, changes.factor_reader())
    with torch.autocast("cpu"):
        assert torch.cat(
            [merged.rows(*span) for span in [(0, 1), (1, 40), (40, 80), (80, 120), (120, 160), (160, 161)]]
        ).equal(whole)
    assert max(stop - start for start, stop in spans) == 40


def test_a_lora_on_a_tied_table_is_warned_of(base_of, tmp_path):
    adapter = adapter_of(base_of("tied"), tmp_path, target_modules=["embed_tokens"])
    assert ["changes both" in notice.message for notice in open_source(adapter).notices] == [True]
