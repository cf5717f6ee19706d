import re
import shutil

import pytest
import torch

import workbench as wb
from tests.runs import group, run
from tests.tiny import tiny_checkpoint, tiny_model
from workbench.recipe import matching
from workbench.storage import lazy


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its width of 192 is no multiple of 128."""
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), hidden_size=192, intermediate_size=384, head_dim=48)


def plan(model, recipe, **keywords):
    return wb.plan(model, recipe, read_data=False, **keywords)


def touched(found):
    return set(found.layers.name[found.layers.method != ""])


def test_a_plan_reads_no_weights(llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    found = plan(source, "w4a16")
    (source / "model.safetensors").unlink()
    assert len(touched(found)) == 14 and found.output_bytes < found.source_bytes < found.peak_bytes
    assert "gptq, int4 g64" in repr(found) and "<table" in found._repr_html_()


def test_no_tensor_is_read_while_planning(llama, monkeypatch):
    def unreadable(path, offset, spec):
        return lazy.LazyTensor(spec.shape, spec.dtype, lambda *_: pytest.fail("a weight was read"))

    monkeypatch.setattr("workbench.storage.safetensors_file.in_file", unreadable)
    assert wb.plan(llama, "sparse-2of4-w4a16").data.rows_used == 64


def test_a_presets_groups_adapt_and_the_plan_says_so(llama):
    assert any("groups of 64" in notice.message for notice in plan(llama, "w4a16").notices)


@pytest.mark.parametrize(
    ("targets", "count"),
    [
        (["Linear"], 14),
        (["model.layers.1"], 7),
        (["LlamaMLP"], 6),
        (["re:.*q_proj.weight"], 2),
        (["model.layers.0.mlp.up_proj", "re:.*k_proj$"], 3),
    ],
)
def test_ways_to_name_layers(llama, targets, count):
    assert len(touched(plan(llama, wb.WandaPruningModifier(sparsity=0.5, targets=targets)))) == count


def test_layers_answer_to_their_names_in_the_files_too(tmp_path):
    source = tiny_checkpoint(tmp_path, "mixtral")
    found = plan(source, wb.QuantizationModifier(scheme="W4A16", targets=["re:.*block_sparse_moe.experts.*"]))
    assert len(touched(found)) == 24


def test_a_loaded_model_plans_as_its_folder_does(tmp_path):
    assert plan(tiny_model(), "w8a8").layers.equals(plan(tiny_checkpoint(tmp_path), "w8a8").layers)


STAGES = "a_stage:\n  q_modifiers:\n    GPTQModifier: {scheme: W4A16}\nb_stage:\n  p_modifiers:\n    "
ROUND = wb.QuantizationModifier(scheme="W4A16")
REFUSED = {
    "sizes fit every layer: 192, 96, 64": wb.GPTQModifier(config_groups=group(weights={"group_size": 128})),
    "match no layer. Did you mean 'q_proj'": wb.GPTQModifier(scheme="W4A16", targets=["re:.*q_prj"]),
    "line 6: .*Put the pruning stage first": STAGES + "WandaPruningModifier: {sparsity: 0.5}",
    "off the grid": [ROUND, wb.SmoothQuantModifier()],
    "already quantized": [ROUND, wb.GPTQModifier(scheme="W8A16")],
    "no scheme to round to": wb.GPTQModifier(),
    "no grid to search against": wb.AWQModifier(),
    "would undo that": [wb.WandaPruningModifier(sparsity=0.5), wb.WandaPruningModifier(sparsity=0.25)],
    "does not divide the width": wb.WandaPruningModifier(mask_structure="2:5"),
    "lists 3 numbers": wb.WandaPruningModifier(sparsity=[0.1, 0.2, 0.3]),
    "no storage format": wb.QuantizationModifier(config_groups=group(weights={"type": "float", "num_bits": 4})),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_refusals_give_their_reason_and_write_nothing(llama, tmp_path, reason):
    with pytest.raises(wb.WorkbenchError, match=reason):
        run(llama, REFUSED[reason], tmp_path / "out")
    assert not list(tmp_path.iterdir())


WARNED = {
    "'re:.*qkv' matches no layer": wb.GPTQModifier(scheme="W4A16", targets=["re:.*mlp.*", "re:.*qkv"]),
    "runs as actorder: weight": wb.GPTQModifier(scheme="W4A16", actorder="group"),
    "vLLM fuses": wb.QuantizationModifier(scheme={"W4A16": ["re:.*q_proj"], "W8A16": ["re:.*[kv]_proj"]}),
    "The head is quantized": wb.QuantizationModifier(scheme="W4A16", targets=["Linear"]),
    "vLLM may not load int3": wb.GPTQModifier(config_groups=group(weights={"num_bits": 3}), ignore=["lm_head"]),
    "neither bytes nor time": "sparse-50",
}


@pytest.mark.parametrize("words", WARNED)
def test_warnings(llama, words):
    assert any(words in warning for warning in plan(llama, WARNED[words]).warnings)


@pytest.mark.parametrize("preset", ["w4a16", "w4a16-awq", "w8a16", "w8a8", "fp8", "nvfp4"])
def test_the_quantizing_presets_draw_no_warning(llama, preset):
    assert plan(llama, preset).warnings == []


def test_a_quantized_router_draws_a_warning(tmp_path):
    source = tiny_checkpoint(tmp_path, "qwen2_moe", num_experts=4, moe_intermediate_size=64)
    assert not any("router" in warning for warning in plan(source, "w4a16").warnings)
    recipe = wb.QuantizationModifier(scheme="W4A16", targets=["re:.*shared_expert_gate"])
    assert any("A router is quantized" in warning for warning in plan(source, recipe).warnings)


def test_bitmasks_name_their_readers(llama):
    assert any("0.14.0.1" in warning for warning in plan(llama, "sparse-2of4", sparse_format="bitmask").warnings)


@pytest.mark.parametrize("scheme", [None, "W4A16"])
def test_a_scheme_is_only_declared_before_gptq(llama, scheme):
    assert set(plan(llama, [ROUND, wb.GPTQModifier(scheme=scheme)]).layers.method) == {"gptq", ""}


def test_awq_may_restate_the_scheme_that_follows(llama):
    assert set(plan(llama, [wb.AWQModifier(scheme="W4A16"), ROUND]).layers.method) == {"awq+rtn", ""}


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"max_seq_len": 8}, "Did you mean 'max_seq_length'"),
        ({"max_memory": "10MB"}, "over max_memory"),
        ({"device": "cuda:99"}, "not available"),
        ({"evaluate": "no"}, "True or False"),
        ({"propagate_error": True}, "set sequential_update"),
        ({"sparse_format": "csr"}, "Pass 'bitmask'"),
    ],
)
def test_bad_keywords(llama, keywords, reason):
    with pytest.raises(wb.WorkbenchError, match=reason):
        plan(llama, "w4a16", **keywords)


def test_things_that_are_no_language_model(tmp_path):
    with pytest.raises(wb.WorkbenchError, match="not Linear"):
        plan(torch.nn.Linear(2, 2), "w4a16")
    tiny_model().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "wav2vec2", "architectures": ["Wav2Vec2ForCTC"]}')
    with pytest.raises(wb.WorkbenchError, match="for a task that cannot be compressed"):
        plan(tmp_path, "w4a16")


def test_a_group_for_each_layer_is_not_held_against_every_other_layer(tmp_path, monkeypatch):
    deep = wb.inspect(tiny_checkpoint(tmp_path, num_hidden_layers=20, hidden_size=32, intermediate_size=32))
    bits = {layer.name: 4 + 4 * (layer.block % 2) for layer in deep.layers if layer.block is not None}
    groups = {
        name: {"targets": [f"re:{re.escape(name)}$"], "weights": {"num_bits": wanted, "strategy": "channel"}}
        for name, wanted in bits.items()
    }
    tried, match = [], matching.matches_regex
    monkeypatch.setattr(matching, "matches_regex", lambda *pair: tried.append(pair) or match(*pair))
    found = plan(deep, wb.QuantizationModifier(config_groups=groups)).layers.dropna(subset="scheme")
    assert dict(zip(found.name, found.bits, strict=True)) == bits and len(tried) < 5 * len(groups)
