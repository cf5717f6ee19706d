import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

import workbench as wb
from tests.models.formats import quantized_checkpoint
from tests.models.graphs import tie_groups
from tests.models.loaded import assert_same, logits, placed, rewrite, stock, stored, values
from tests.models.tiers import slow_except
from tests.tiny import SIZES, tiny_checkpoint, tiny_model
from workbench.models.as_checkpoint import checkpoint_of
from workbench.models.skeleton import build_skeleton

BF16 = torch.bfloat16


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """A Mixtral whose experts are packed one by one, as llm-compressor stores them."""
    folder = tmp_path_factory.mktemp("experts")
    dense = tiny_checkpoint(folder / "dense", "mixtral", dtype=BF16)
    return quantized_checkpoint(folder / "int4", "int4", unfused(dense), ignore=["lm_head", "re:.*gate$"])


def unfused(folder):
    skeleton = build_skeleton(checkpoint_of(wb.load(folder)))
    skeleton.model.load_state_dict({name: skeleton.tensor(name).read() for name in skeleton.keys}, assign=True)
    return skeleton.model


@pytest.mark.parametrize("place", ["memory", "cpu", "disk", "mapped-block"])
@pytest.mark.parametrize("family", slow_except(["mixtral", "qwen3_moe"], "mixtral"))
def test_fused_experts_are_stored_as_transformers_stores_them(family, place, tmp_path):
    source = tiny_checkpoint(tmp_path / "source", family)
    model = placed(tiny_model(family), place, tmp_path / "place")
    assert_same(stored(wb.save(model, tmp_path / "saved")), stored(source))
    other = wb.load_state(placed(tiny_model(family, seed=1), place, tmp_path / "other"), source)
    assert_same(values(other), values(tiny_model(family)))


@pytest.mark.parametrize("family", slow_except(["gpt2", "opt", "gpt_neox", "gemma3_text", "gpt_oss"], "gpt_neox"))
def test_other_families_keep_their_keys(family, tmp_path):
    source = tiny_checkpoint(tmp_path / "source", family, **({"num_local_experts": 4} if family == "gpt_oss" else {}))
    model = wb.load(source)
    assert torch.equal(logits(model), logits(stock(source)))
    assert_same(stored(wb.save(model, tmp_path / "saved")), stored(source))


def test_keys_without_the_models_prefix_are_found_and_kept(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", "gpt2")
    tensors = stored(source)
    rewrite(source, dict.fromkeys(tensors) | {name.removeprefix("transformer."): t for name, t in tensors.items()})
    model = wb.load(source)
    assert torch.equal(logits(model), logits(tiny_model("gpt2")))
    assert_same(stored(wb.save(model, tmp_path / "saved")), stored(source))


@pytest.mark.parametrize("how", slow_except(["load", "memory", "disk", "stock"], "load", "stock"))
def test_quantized_experts_run_fused_and_are_packed_again(experts, how, tmp_path):
    assert "model.layers.0.block_sparse_moe.experts.3.w2.weight_packed" in stored(experts)
    if how in ("load", "stock"):
        model = wb.load(experts) if how == "load" else stock(experts)
    else:
        model = wb.decompress(experts, model=placed(tiny_model("mixtral", BF16, seed=1), how, tmp_path / "place"))
    assert torch.equal(logits(model), logits(stock(experts)))
    assert_same(stored(wb.save(model, tmp_path / "saved")), stored(experts))


def test_a_missing_expert_is_refused(tmp_path):
    rewrite(tiny_checkpoint(tmp_path, "mixtral"), {"model.layers.1.block_sparse_moe.experts.2.w3.weight": None})
    with pytest.raises(wb.WorkbenchError, match=r"model\.layers\.1\.mlp\.experts\.gate_up_proj"):
        wb.load(tmp_path)


def test_a_vision_language_model_whose_scales_are_renamed_too(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    settings = AutoConfig.for_model("llava", text_config=SIZES, vision_config=vision, image_token_index=271)
    model = AutoModelForImageTextToText.from_config(settings, dtype=BF16)
    source = quantized_checkpoint(tmp_path / "source", "int4-kv-cache", model, ["lm_head", "re:.*(vision|projector).*"])
    assert "language_model.model.layers.0.self_attn.k_scale" in stored(source)
    model = wb.load(source)
    assert torch.equal(logits(model), logits(AutoModelForImageTextToText.from_pretrained(source)))
    assert_same(stored(wb.save(model, tmp_path / "saved")), stored(source))


@pytest.mark.parametrize(("kind", "family"), [(AutoModelForMaskedLM, "bert"), (AutoModelForSeq2SeqLM, "t5")])
def test_tied_biases_and_ties_of_many_names(kind, family, tmp_path):
    model = kind.from_config(AutoConfig.for_model(family, **SIZES))
    model.save_pretrained(tmp_path / "reference")
    expected, groups = values(model), tie_groups(model)
    folder = wb.save(placed(model, "disk", tmp_path / "offload"), tmp_path / "saved")
    assert_same(stored(folder), stored(tmp_path / "reference"))
    assert_same(values(again := wb.load(folder)), expected)
    assert tie_groups(again) == groups
