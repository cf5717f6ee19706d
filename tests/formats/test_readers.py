"""By default stock transformers reads an output rightly, under every Auto class; a named runtime gets its own form."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

import workbench as wb
from benchmarks.shrinking import small_model
from tests.formats.samples import config_of, quick_only
from tests.runs import PROMPT, distance, group, logits, run, stock, weights_of
from tests.tiny import tiny_checkpoint, tiny_qwen3_5
from workbench.formats.compressed_tensors.targets import TargetWriter

FP8_CACHE = {"type": "float", "strategy": "tensor"}


def assert_read_rightly(result, source, within=0.5):
    """With default arguments, it gives what our own loader gives, which is near the source."""
    found = logits(stock(result.folder, "auto"))
    assert distance(found, logits(result.model)) < 0.03 and distance(found, logits(stock(source, "auto"))) < within


@pytest.mark.parametrize("family", quick_only(["gpt2", "gpt_oss", "granitemoe"], "gpt2"))
def test_what_transformers_cannot_load_packed_is_saved_dense_and_the_plan_says_what_that_costs(tmp_path, family):
    source = tiny_checkpoint(tmp_path / "source", family, **({"head_dim": None} if family == "gpt2" else {}))
    result = run(source, "w4a16", tmp_path / "default")
    assert "quantization_config" not in config_of(result.folder)
    (warning,) = (x for x in result.warnings if "saved dense" in x)
    assert "in place of" in warning and "'workbench'" in warning
    assert_read_rightly(result, source)

    packed = run(source, "w4a16", tmp_path / "packed", runtime="workbench")
    assert packed.output_bytes < 0.6 * result.output_bytes and logits(packed.model).equal(logits(result.model))
    assert weights_of(run(source, packed.folder / "recipe.yaml", tmp_path / "again").folder) == weights_of(
        packed.folder
    )


@pytest.mark.parametrize(
    ("recipe", "asked", "given"),
    [
        pytest.param("nvfp4", "nvfp4, inputs nvfp4", "int4 g32", marks=pytest.mark.slow),
        pytest.param("w4a16-awq", "int4 g64 asym", "int4 g64", marks=pytest.mark.slow),
        ("w8a8", "int8 channel, inputs int8 token", "int8 g64"),
        (wb.QuantizationModifier(scheme="FP8"), "fp8 tensor, inputs fp8 tensor", "fp8 channel, inputs fp8 token"),
    ],
    ids=["nvfp4", "w4a16-awq", "w8a8", "static fp8"],
)
def test_experts_get_the_nearest_scheme_that_transformers_reads_unless_a_runtime_is_named(
    tmp_path, recipe, asked, given
):
    source = tiny_checkpoint(tmp_path / "source", "qwen3_moe", dtype=torch.bfloat16)
    result = run(source, recipe, tmp_path / "out")
    schemes = result.layers.groupby(result.layers.name.str.contains("experts")).scheme.unique()
    assert (list(schemes[False]), list(schemes[True])) == ([asked], [given])
    assert any("runtime='vllm'" in warning for warning in result.warnings)
    assert distance(logits(stock(result.folder, "auto")), logits(stock(source, "auto"))) < 0.5
    for_vllm = wb.plan(source, recipe, runtime="vllm", read_data=False)
    assert set(for_vllm.layers.scheme.dropna()) == {asked} and "transformers" not in for_vllm.runtimes


@pytest.mark.parametrize(
    ("recipe", "keywords"),
    [
        (wb.QuantizationModifier(scheme="W4A16", targets="re:.*self_attn.*proj"), {}),
        (wb.QuantizationModifier(kv_cache_scheme=FP8_CACHE), {}),
        ("fp8", {"save_compressed": False}),
    ],
    ids=["attention alone", "the cache alone", "dense, with rounded activations"],
)
def test_experts_that_are_not_quantized_load_beside_a_quantization_config(tmp_path, recipe, keywords):
    source = tiny_checkpoint(tmp_path / "source", "qwen3_moe")
    result = run(source, recipe, tmp_path / "out", **keywords)
    assert "quantization_config" in config_of(result.folder) and not result.warnings
    assert_read_rightly(result, source)
    saved = wb.save(result.model, tmp_path / "saved")
    assert logits(stock(saved)).equal(logits(stock(result.folder)))


def test_shared_experts_do_not_lend_their_scheme_to_the_routed_ones(tmp_path):
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "first_k_dense_replace": 0}
    source = tiny_checkpoint(tmp_path / "source", "glm4_moe", **sizes)
    recipe = wb.QuantizationModifier(
        scheme={
            "W8A16": ["re:.*(self_attn|shared_experts).*proj"],
            "W4A16": ["re:.*0.mlp.experts.*", "re:.*1.mlp.experts.*"],
        }
    )
    assert_read_rightly(run(source, recipe, tmp_path / "out"), source)


@pytest.mark.parametrize("dtype", quick_only([torch.float16, torch.float32], torch.float16))
@pytest.mark.parametrize("scheme", ["NVFP4A16", "NVFP4", "MXFP4A16"])
def test_fp4_from_another_dtype_than_bfloat16_runs(tmp_path, scheme, dtype):
    source = tiny_checkpoint(tmp_path / "source", dtype=dtype)
    result = run(source, wb.QuantizationModifier(scheme=scheme), tmp_path / "out")
    model = stock(result.folder, "auto")
    assert model.dtype == (torch.bfloat16 if scheme == "NVFP4" else dtype)
    assert ("in place of float" in repr(result)) == (scheme == "NVFP4")
    assert distance(logits(model), logits(stock(source, "auto"))) < 0.6


@pytest.mark.parametrize(
    "recipe",
    [
        wb.QuantizationModifier(scheme="W8A16", ignore=["lm_head", "re:.*linear_attn.*"]),
        wb.QuantizationModifier(scheme="W8A16", targets="re:.*1.mlp.*proj"),
        wb.QuantizationModifier(scheme={"W8A16": ["Linear"], "FP8_DYNAMIC": ["re:.*down_proj"]}, ignore=["lm_head"]),
        wb.QuantizationModifier(scheme="W8A16", targets=["re:.*0.mlp.*(_proj|fc.)$"]),
    ],
    ids=["some ignored", "some targeted", "mixed", "with the tower"],
)
def test_every_auto_class_reads_a_model_with_a_tower(tmp_path, recipe):
    source = tiny_qwen3_5(tmp_path / "source")
    folder = run(source, recipe, tmp_path / "out").folder
    for auto in (AutoModelForCausalLM, AutoModelForImageTextToText, AutoModel):
        outputs = []
        for model, loading in (auto.from_pretrained(x, output_loading_info=True) for x in (folder, source)):
            assert not loading["missing_keys"]
            with torch.no_grad():
                outputs.append(model(input_ids=PROMPT)[0].float())
        assert distance(*outputs) < 0.1


def test_a_config_that_a_reader_would_misread_never_reaches_the_files(tmp_path, monkeypatch):
    source = tiny_qwen3_5(tmp_path / "source")
    monkeypatch.setattr(TargetWriter, "_spellings", lambda self, layer, fused: [layer.name])
    result = run(source, wb.QuantizationModifier(scheme="W8A16", ignore=["lm_head", "re:.*out_proj"]), tmp_path / "out")
    assert "transformers would misread" in result.warnings[0] and "quantization_config" not in config_of(result.folder)


def test_the_plan_and_the_card_say_who_reads_the_output(tmp_path):
    source = tiny_checkpoint(tmp_path / "source")
    plans = {name: wb.plan(source, name, read_data=False) for name in ("w4a16", "w3a16")}
    assert plans["w4a16"].runtimes == ["transformers", "vllm", "sglang", "workbench"]
    assert plans["w3a16"].runtimes == ["transformers", "workbench"] and "perhaps vLLM" in repr(plans["w3a16"])
    assert wb.plan(source, "sparse-2of4", sparse_format="bitmask", read_data=False).runtimes == ["workbench"]
    card = (run(source, "fp8", tmp_path / "out").folder / "README.md").read_text()
    assert "Read by: transformers, vLLM, SGLang, Workbench" in card and "Tensor-parallel sizes: 1, 2, 4" in card


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"scheme": "W4A16", "targets": "re:.*q_proj"}, "fuses.*under different schemes"),
        ({"scheme": "W8A16", "kv_cache_scheme": {"strategy": "tensor"}}, "no KV cache of integers"),
        (
            {"config_groups": group(weights={"type": "float", "group_size": 32}), "ignore": ["lm_head"]},
            "FP8 kernels take",
        ),
        (
            {
                "config_groups": group(
                    weights={"strategy": "channel", "symmetric": False},
                    input_activations={"strategy": "token", "dynamic": True},
                )
            },
            "W8A8 kernels take symmetric",
        ),
    ],
)
@pytest.mark.parametrize("runtime", ["vllm", "sglang"])
def test_what_a_named_server_cannot_load_is_refused_by_the_plan(tmp_path, runtime, settings, cause):
    source, recipe = (
        tiny_checkpoint(tmp_path / "source", tie_word_embeddings=False),
        wb.QuantizationModifier(**settings),
    )
    assert runtime not in wb.plan(source, recipe, read_data=False).runtimes
    with pytest.raises(wb.WorkbenchError, match=f"{cause}.*name another runtime"):
        run(source, recipe, tmp_path / "out", runtime=runtime)
    assert not (tmp_path / "out").exists()


def test_one_output_has_one_runtime(tmp_path):
    source = tiny_checkpoint(tmp_path / "source")
    steps = [
        wb.QuantizationModifier(scheme="W8A16", targets=f"re:.*{x}.*proj", runtime=y)
        for x, y in (("mlp", "vllm"), ("attn", "sglang"))
    ]
    with pytest.raises(wb.WorkbenchError, match="runtime: vllm and another sglang"):
        wb.plan(source, steps)
    assert "vllm" not in wb.plan(source, steps[0], runtime="workbench").recipe.to_yaml()
    with pytest.raises(wb.WorkbenchError, match="runtime='VLLM' is unknown"):
        wb.plan(source, "fp8", runtime="VLLM")


def test_a_recipe_for_the_cache_alone_may_have_a_group_that_targets_nothing(tmp_path):
    source = tiny_checkpoint(tmp_path / "source")
    result = run(
        source, wb.QuantizationModifier(config_groups=group(targets=()), kv_cache_scheme=FP8_CACHE), tmp_path / "out"
    )
    before, after = (load_file(folder / "model.safetensors") for folder in (source, result.folder))
    assert len(after.keys() - before.keys()) == 4 and all(after[key].equal(before[key]) for key in before)
    assert_read_rightly(result, source, within=0.2)


def test_a_preset_spares_a_head_of_another_name_and_a_pooler_that_only_the_base_class_has(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", "bert", is_decoder=True)
    result = run(source, "w8a16", tmp_path / "out")
    assert "cls.predictions.decoder" not in set(result.layers.name) and not result.warnings
    assert "pooler.dense" in config_of(result.folder)["quantization_config"]["ignore"]


@pytest.mark.parametrize(
    ("kind", "auto", "head"),
    [
        ("llama", "AutoModelForSequenceClassification", "score"),
        ("llama", "AutoModelForTokenClassification", "score"),
        ("mistral", "AutoModelForQuestionAnswering", "qa_outputs"),
    ],
)
def test_a_new_head_on_the_output_is_an_ordinary_layer(tmp_path, kind, auto, head):
    source = tiny_checkpoint(tmp_path / "source", kind)
    folder = run(source, wb.QuantizationModifier(scheme="W8A16"), tmp_path / "out").folder
    original, compressed = (getattr(transformers, auto).from_pretrained(each) for each in (source, folder))
    compressed.get_submodule(head).load_state_dict(original.get_submodule(head).state_dict())
    ids = torch.tensor([[5, 9, 14, 20]])
    torch.testing.assert_close(compressed(ids)[0], original(ids)[0], atol=0.05, rtol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name", "recipe"),
    [
        ("qwen4_text", "Qwen4ForCausalLM", wb.QuantizationModifier(scheme="NVFP4A16")),
        ("qianfan_ocr", "QianfanOCRForConditionalGeneration", "fp8"),
        ("molmo2", "Molmo2ForConditionalGeneration", "w8a16"),
        ("dots3_note", "Dots3NoteForConditionalGeneration", "w8a16"),
        ("ctrl", "CTRLLMHeadModel", "fp8"),
    ],
    ids=["a module called weight", "a split in the tower", "a split and an initialiser", "experts in a tower", "CTRL"],
)
def test_what_transformers_would_trip_over_in_an_unusual_class_is_avoided(tmp_path, kind, name, recipe):
    model = small_model(kind, model_class := getattr(transformers, name)).half()
    model.save_pretrained(tmp_path / "source")
    folder = run(tmp_path / "source", recipe, tmp_path / "out", evaluate=False).folder
    found, loading = model_class.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()) and distance(logits(found), logits(model)) < 0.3


@pytest.mark.parametrize(
    ("kind", "name", "rounds"),
    [
        ("ctrl", "CTRLLMHeadModel", False),
        pytest.param("llama4_text", "Llama4ForCausalLM", False, marks=pytest.mark.slow),
        pytest.param("molmo2", "Molmo2ForConditionalGeneration", False, marks=pytest.mark.slow),
        pytest.param("ernie4_5_vl_moe", "Ernie4_5_VLMoeForConditionalGeneration", True, marks=pytest.mark.slow),
    ],
)
def test_dense_weights_round_activations_only_where_transformers_loads_that(tmp_path, kind, name, rounds):
    model = small_model(kind, model_class := getattr(transformers, name)).half()
    model.save_pretrained(tmp_path / "source")
    result = run(tmp_path / "source", "fp8", tmp_path / "out", evaluate=False, save_compressed=False)
    assert ("quantization_config" in config_of(result.folder)) == rounds
    assert any("does not round activations" in warning for warning in result.warnings) != rounds
    loaded, loading = model_class.from_pretrained(result.folder, output_loading_info=True)
    assert not any(loading.values()) and distance(logits(loaded), logits(model)) < 0.3
