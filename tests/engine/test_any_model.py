"""The families that the docs promise, blocks that share state, towers, and the models that are refused."""

from itertools import product

import pytest
import torch
import transformers
from safetensors.torch import load_file

import workbench as wb
from benchmarks.judging import blockwise_logits
from benchmarks.shrinking import small_model
from tests.models.tiers import slow_except
from tests.runs import PROMPT, distance, has_pattern, logits, run, stock
from tests.tiny import SIZES, tiny_checkpoint, tiny_model, token_rows
from tests.tokenizer import tiny_tokenizer

WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
LATENT = {
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "num_key_value_heads": 4,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    **EXPERTS,
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "qwen2": {},
    "qwen3": {},
    "gemma2": WINDOWS,
    "gemma3_text": WINDOWS,
    "phi3": {},
    "opt": {},
    "gpt_neox": {},
    "falcon": {"head_dim": None},
    "cohere2": WINDOWS,
    "olmo2": {},
    "granite": {"logits_scaling": 4.0},
    "mixtral": {},
    "qwen3_moe": {},
    "deepseek_v3": {**LATENT, "first_k_dense_replace": 1},
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        "num_experts": 4,
        **EXPERTS,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "shared_expert_intermediate_size": 64,
    },
}
SIGNATURES = {
    "mistral": {"sliding_window": 8},
    "qwen2": {},
    "qwen3_moe": {},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    "gemma3_text": WINDOWS,
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0},
    "phi": {},
    "gpt_neox": {},
    "gptj": {"rotary_dim": 8},
    "bloom": {},
    "opt": {"word_embed_proj_dim": 32},
    "starcoder2": {},
}
"""Families that differ in what their blocks take, return and are called."""
VISION = {"hidden_size": 32, "intermediate_size": 64}
MULTIMODAL = {
    "llava": {
        "text_config": {"model_type": "llama", **SIZES},
        "vision_config": {
            **VISION,
            "model_type": "clip_vision_model",
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        },
    },
    "qwen2_5_vl": {
        "text_config": {**SIZES, "rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
        "vision_config": {**VISION, "depth": 2, "num_heads": 2, "out_hidden_size": 64},
    },
}
SHARING = {
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": WINDOWS["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": 272,
        "hidden_size_per_layer_input": 16,
    },
    "glm_moe_dsa": {
        "num_hidden_layers": 3,
        "indexer_types": ["full", "shared", "shared"],
        **LATENT,
        "index_topk": 8,
        "index_head_dim": 32,
        "index_n_heads": 2,
    },
}
RECIPE = wb.AWQModifier(n_grid=2) + wb.SparseGPTModifier(mask_structure="2:4") + wb.GPTQModifier(scheme="W4A16")


def assert_sound(result, model):
    """`model` is the result as stock transformers loaded it."""
    assert result.layers.method.str.endswith("sparsegpt+gptq").all() and (result.layers.tokens == 16 * 48).all()
    assert result.layers.method.str.startswith("awq").any() and not any("transformers" in w for w in result.warnings)
    wanted = logits(model)
    assert distance(logits(result.model), wanted) < 1e-4
    assert distance(blockwise_logits(result.folder, PROMPT), wanted) < 1e-4
    last = [name for name in result.layers.name if ".experts." not in name][-1]
    assert has_pattern(model.get_submodule(last).weight, 2, 4)


@pytest.mark.parametrize("family", slow_except(FAMILIES, "deepseek_v3"))
def test_awq_sparsegpt_and_gptq(family, tmp_path, out):
    result = run(tiny_checkpoint(tmp_path / "source", family, **FAMILIES[family]), RECIPE, out)
    assert_sound(result, stock(out))


@pytest.mark.slow
@pytest.mark.parametrize("family", SIGNATURES)
def test_smoothing_and_gptq_keep_the_predictions(tmp_path, family):
    source = tiny_checkpoint(tmp_path / "source", family, **SIGNATURES[family])
    result = run(source, wb.AWQModifier(n_grid=4) + wb.GPTQModifier(scheme="W8A16"), tmp_path / "out", evaluate=True)
    assert result.layers.method.str.endswith("gptq").all() and (result.layers.tokens == 16 * 48).all()
    assert 0 < distance(logits(stock(result.folder)), logits(stock(source))) < 0.05
    assert result.quality.kl < 0.002


@pytest.mark.parametrize("family", slow_except(MULTIMODAL, "llava"))
def test_the_language_part_is_compressed_and_the_tower_stays(family, tmp_path, out):
    auto, source = transformers.AutoModelForImageTextToText, tmp_path / "source"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        auto.from_config(transformers.AutoConfig.for_model(family, **MULTIMODAL[family])).save_pretrained(source)
    tiny_tokenizer().save_pretrained(source)
    result = run(source, RECIPE, out, evaluate=True)
    assert_sound(result, stock(out, auto=auto))
    before, after = load_file(source / "model.safetensors"), load_file(out / "model.safetensors")
    tower = [key for key in before if "vis" in key or "projector" in key]
    assert len(tower) > 20 and all(torch.equal(before[key], after[key]) for key in tower)
    assert len(result.layers) == 14 and result.quality.kl > 0


@pytest.mark.parametrize(
    ("family", "in_sequence"), slow_except(product(SHARING, [False, True]), ("glm_moe_dsa", False))
)
def test_blocks_that_pass_state_to_later_ones(family, in_sequence, tmp_path, out):
    source = tiny_checkpoint(tmp_path / "source", family, **SHARING[family])
    recipe = wb.SmoothQuantModifier() + wb.GPTQModifier(scheme="W8A16", sequential_update=in_sequence)
    result = run(source, recipe, out, evaluate=True)
    wanted = logits(stock(out))
    assert distance(blockwise_logits(out, PROMPT), wanted) < 1e-4
    assert distance(wanted, logits(stock(source))) < 0.3 and result.quality.kl < 0.01


def test_a_buffer_that_the_whole_model_initialises(tmp_path):
    sizes = {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
    source = tiny_checkpoint(tmp_path, "falcon_h1", **sizes)
    assert distance(blockwise_logits(source, PROMPT), logits(stock(source))) < 1e-4


@pytest.mark.slow
def test_blocks_of_one_build_that_use_different_adapters_are_each_smoothed(tmp_path, out):
    small_model("zamba2", transformers.Zamba2ForCausalLM).save_pretrained(source := tmp_path / "source")
    run(source, wb.SmoothQuantModifier(), out, dataset=token_rows(2))
    assert distance(logits(stock(out)), logits(stock(source))) < 1e-4


def test_an_initialiser_that_needs_weights_is_told_of_beforehand(tmp_path, out):
    source = tiny_checkpoint(tmp_path / "source", "falcon", **FAMILIES["falcon"])
    recipe = wb.QuantizationModifier(scheme={"W4A16": ["re:.*mlp.*"], "W8A16": ["re:.*self_attention.*"]})
    assert any("its initialiser reads weights. So" in warning for warning in wb.plan(source, recipe).warnings)
    result = run(source, recipe, out, dataset=None, runtime="workbench")
    with pytest.raises(AttributeError, match="weight"):
        stock(out)
    assert torch.equal(logits(stock(run(source, recipe, tmp_path / "dense").folder)), logits(result.model))


@pytest.mark.parametrize("name", ["ViTModel", "ViTForImageClassification", "BertForMultipleChoice"])
@pytest.mark.parametrize("loaded", [False, True])
def test_other_tasks_are_refused_by_name(name, loaded, tmp_path, out):
    model_class = getattr(transformers, name)
    sizes = {"vocab_size": 272, "hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = model_class(model_class.config_class(**sizes))
    model.save_pretrained(tmp_path / "source")
    with pytest.raises(wb.WorkbenchError, match=f"{name} is for a task that cannot be compressed"):
        run(model if loaded else tmp_path / "source", "w4a16", out)
    assert not out.exists()


@pytest.mark.filterwarnings("error::workbench.WorkbenchWarning")
def test_a_diffusion_model_is_refused_as_one_but_loads_and_saves(tmp_path, out):
    if not hasattr(transformers, "DiffusionGemmaForBlockDiffusion"):
        pytest.skip("this release of transformers has no diffusion model")
    source = tmp_path / "source"
    small_model("diffusion_gemma", transformers.DiffusionGemmaForBlockDiffusion).save_pretrained(source)
    model = wb.load(source)
    for given in (source, model):
        with pytest.raises(wb.WorkbenchError, match="is a diffusion model"):
            run(given, "w4a16", out)
    before, after = (load_file(folder / "model.safetensors") for folder in (source, wb.save(model, out)))
    assert before.keys() == after.keys() and all(torch.equal(before[key], after[key]) for key in before)


def test_a_model_that_works_between_its_blocks_is_refused_but_can_be_rounded(tmp_path, out):
    tiny_model("rwkv", rescale_every=1).save_pretrained(source := tmp_path / "source")
    with pytest.raises(wb.WorkbenchError, match="RwkvForCausalLM cannot be run one block at a time"):
        run(source, "w4a16", out)
    assert set(run(source, wb.QuantizationModifier(scheme="W8A16"), out, dataset=None).layers.method) == {"rtn"}


@pytest.mark.parametrize(
    ("kind", "name"),
    [("idefics3", "Idefics3ForConditionalGeneration"), ("chameleon", "ChameleonForConditionalGeneration")],
    ids=["asks its tower for its device", "has a norm with gains for each head"],
)
@pytest.mark.slow
def test_an_unusual_model_is_smoothed_and_calibrated(tmp_path, kind, name):
    model = small_model(kind, model_class := getattr(transformers, name))
    model.save_pretrained(tmp_path / "source")
    recipe = wb.AWQModifier(n_grid=2) + wb.GPTQModifier(scheme="W8A16")
    folder = run(tmp_path / "source", recipe, tmp_path / "out", evaluate=False).folder
    assert 0 < distance(logits(model_class.from_pretrained(folder)), logits(model)) < 0.05
