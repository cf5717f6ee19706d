"""GPTQ's `equalize`, judged from the saved files by stock transformers."""

import pytest
import torch

import workbench as wb
from tests.runs import distance, group, logits, run, stock, stock_weights
from tests.tiny import tiny_checkpoint, tiny_model, token_rows

INT3 = {"config_groups": group(weights={"num_bits": 3, "strategy": "group", "group_size": 32}), "ignore": ["lm_head"]}
EQUALIZING = wb.GPTQModifier(**INT3, equalize=True)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Some columns are far larger than the rest, and meet inputs that are as much smaller."""
    model = tiny_model()
    for block in model.model.layers:
        block.post_attention_layernorm.weight.data[::16] /= 10
        block.mlp.up_proj.weight.data[::16] /= 10
        block.self_attn.v_proj.weight.data[::16] /= 10
        for layer in (block.mlp.gate_proj, block.mlp.up_proj, block.mlp.down_proj, block.self_attn.o_proj):
            layer.weight.data[:, ::16] *= 10
    model.save_pretrained(folder := tmp_path_factory.mktemp("uneven"))
    return folder


def changed(source, result):
    before, after = stock_weights(source), stock_weights(result.folder)
    return {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("effort", ["default", "best"])
def test_uneven_columns_lose_less(uneven, tmp_path, effort):
    steps = {"with": EQUALIZING, "without": wb.GPTQModifier(**INT3)}
    results = [run(uneven, step, tmp_path / x, dataset=token_rows(48), effort=effort) for x, step in steps.items()]
    equalized, plain = (distance(logits(stock(result.folder)), logits(stock(uneven))) for result in results)
    assert equalized < 0.85 * plain
    assert set(results[0].layers.method) == {"equalization+gptq"} and "adapters" in repr(results[0])
    assert "input_layernorm" in changed(uneven, results[0]) - changed(uneven, results[1])


@pytest.mark.parametrize("family", ["gemma2", "phi3", "gpt2", "olmo2", "mixtral"])
def test_at_eight_bits_the_output_is_the_originals(tmp_path, family):
    every_expert = {"num_experts_per_tok": 4} if family == "mixtral" else {}  # A choice among them could tip.
    source = tiny_checkpoint(tmp_path / "source", family, **every_expert)
    result = run(source, wb.GPTQModifier(scheme="W8A16", equalize=True), tmp_path / "out", save_compressed=False)
    assert "equalization+gptq" in set(result.layers.method) and "gate" not in changed(source, result)
    assert distance(logits(stock(result.folder)), logits(stock(source))) < 0.02


def test_what_the_step_leaves_alone_keeps_its_bytes(llama, out):
    result = run(llama, EQUALIZING.changed(ignore=["lm_head", "re:.*v_proj", "re:.*post_attention_layernorm"]), out)
    assert changed(llama, result) == {"q_proj", "k_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
    assert list(result.layers.method[result.layers.name.str.endswith("down_proj")]) == ["equalization+gptq"] * 2


def test_a_layer_that_nothing_feeds_is_only_rounded(llama, out):
    step = wb.GPTQModifier(scheme="W4A16", targets=["re:.*q_proj"], equalize=True)
    result = run(llama, step, out)
    assert set(result.layers.method) == {"gptq"} and changed(llama, result) == {"q_proj"}


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({"effort": "max"}, "equalization+gptq"),
        ({"effort": "max", "scheme": "Q4_0"}, "equalization+gptq"),
        ({"effort": "max", "equalize": False}, "gptq"),
        ({"effort": "max", "scheme": "W8A8"}, "gptq"),
        ({"effort": "best"}, "gptq"),
    ],
)
def test_only_the_greatest_effort_equalizes_unasked(llama, settings, method):
    layers = wb.plan(llama, wb.GPTQModifier(**{"scheme": "W4A16"} | settings), read_data=False).layers
    assert set(layers.method[layers.block.notna()]) == {method}


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        (wb.SmoothQuantModifier() + EQUALIZING, "another step smooths"),
        (wb.WandaPruningModifier(sparsity=0.5) + EQUALIZING, "also prunes"),
        (EQUALIZING.changed(kv_cache_scheme={"num_bits": 8, "type": "float"}), "KV cache"),
        (wb.GPTQModifier(scheme="W8A8", equalize=True), "weight-only"),
    ],
)
def test_where_it_cannot_serve_the_reason_is_given(llama, recipe, reason):
    with pytest.raises(wb.WorkbenchError, match=f"equalize cannot be used.*{reason}"):
        wb.plan(llama, recipe, read_data=False)
