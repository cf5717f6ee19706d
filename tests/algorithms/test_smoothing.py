import pytest
import torch

import workbench as wb
from tests.runs import distance, logits, run, stock, stock_weights
from tests.tiny import tiny_checkpoint, tiny_model

# Each family with what makes it hard, and the layers that can be smoothed into.
FAMILIES = {
    "llama": ({"attention_bias": True, "mlp_bias": True}, "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"),
    "gemma2": ({}, "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"),
    "gemma3_text": ({"sliding_window": 8}, "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"),
    "qwen3": ({}, "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"),
    "phi3": ({}, "qkv_proj o_proj gate_up_proj down_proj"),
    "cohere": ({}, "o_proj down_proj q_proj k_proj v_proj gate_proj up_proj"),
    "opt": ({}, "q_proj k_proj v_proj out_proj fc1 fc2"),
    "olmo2": ({}, "o_proj down_proj"),
    "mixtral": ({}, "q_proj k_proj v_proj o_proj w1 w2 w3"),
}


def with_outliers(folder):
    """A model whose norms blow a few channels up, as those of real models do."""
    model = tiny_model()
    for block in model.model.layers:
        attention, mlp = block.self_attn, block.mlp
        for norm, readers in (
            (block.input_layernorm, (attention.q_proj, attention.k_proj, attention.v_proj)),
            (block.post_attention_layernorm, (mlp.gate_proj, mlp.up_proj)),
        ):
            norm.weight.data[::16] *= 40
            for reader in readers:
                reader.weight.data[:, ::16] /= 20
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("smoother", [wb.SmoothQuantModifier, wb.LogarithmicEqualizationModifier])
def test_smoothing_alone_keeps_the_output(tmp_path, family, smoother):
    config, reached = FAMILIES[family]
    source = tiny_checkpoint(tmp_path / "source", family, **config)
    result = run(source, smoother(), tmp_path / "out")
    assert {name.rpartition(".")[2] for name in result.layers.name} == set(reached.split())
    assert distance(logits(stock(result.folder)), logits(stock(source))) < 1e-5
    before, after = stock_weights(source), stock_weights(result.folder)
    assert all(distance(after[name], before[name]) > 0.01 for name in before if name.endswith("o_proj.weight"))


def test_both_forms_of_mapping_smooth_just_what_they_name(llama, tmp_path):
    readers = ["re:.*gate_proj", "re:.*up_proj"]
    forms = [[readers, "re:.*post_attention_layernorm"], {"smooth_layer": "re:.*post_att.*", "balance_layers": readers}]
    found = [
        stock_weights(run(llama, wb.SmoothQuantModifier(mappings=[form]), tmp_path / str(number)).folder)
        for number, form in enumerate(forms)
    ]
    changed = {name for name, weight in stock_weights(llama).items() if not torch.equal(found[0][name], weight)}
    assert {name.split(".")[-2] for name in changed} == {"post_attention_layernorm", "gate_proj", "up_proj"}
    torch.testing.assert_close(found[0], found[1], rtol=0, atol=0)


def test_a_mapping_that_forgets_a_reader_is_completed(llama, out):
    result = run(llama, wb.SmoothQuantModifier(mappings=[[["re:.*q_proj"], "re:.*input_layernorm"]]), out)
    assert any("k_proj" in notice.message and "balanced too" in notice.message for notice in result.notices)
    assert distance(logits(stock(out)), logits(stock(llama))) < 1e-5


def test_a_mapping_that_would_change_the_output_is_refused(llama, out):
    with pytest.raises(wb.WorkbenchError, match=r"would change the model's output.*mlp\.up_proj into mlp\.down_proj"):
        run(llama, wb.SmoothQuantModifier(mappings=[[["re:.*down_proj"], "re:.*gate_proj"]]), out)
    assert not out.exists()


@pytest.mark.parametrize(
    ("smoother", "scheme"),
    [(wb.SmoothQuantModifier, "W8A8"), (wb.LogarithmicEqualizationModifier, "W8A8"), (wb.AWQModifier, "W4A16_ASYM")],
)
def test_smoothing_tames_outliers(tmp_path, smoother, scheme):
    source = with_outliers(tmp_path / "source")
    rounding = wb.QuantizationModifier(scheme=scheme)
    plain, smoothed = (
        distance(logits(stock(run(source, recipe, tmp_path / name).folder)), logits(stock(source)))
        for name, recipe in (("plain", rounding), ("smoothed", smoother() + rounding))
    )
    assert smoothed < 0.6 * plain


def test_static_scales_are_those_of_the_smoothed_inputs(tmp_path):
    source = with_outliers(tmp_path / "source")
    groups = {"g": {"weights": {"strategy": "channel"}, "input_activations": {"strategy": "tensor"}}}
    result = run(source, wb.SmoothQuantModifier() + wb.QuantizationModifier(config_groups=groups), tmp_path / "out")
    assert distance(logits(stock(result.folder)), logits(stock(source))) < 0.1
