"""Runs that write GGUF or MLX: what they leave, what works on them, and what they refuse."""

import json
import shutil

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

import workbench as wb
from tests.runs import distance, finish, in_block, logits, run, stock, stop, token_rows, weights_of
from tests.runtimes.families import checkpoint, rounded
from tests.tiny import tiny_checkpoint, tiny_model
from tests.tokenizer import tiny_tokenizer
from workbench.cli import main
from workbench.formats.reading import BLOCK_FORMATS
from workbench.methods.block_scales import block_scales, candidates, plain_losses, storable
from workbench.methods.grid import round_to_grid
from workbench.methods.kernels.on_cpu import trial_losses

TYPES = BLOCK_FORMATS["llama.cpp"].types
PRESETS = ["q4_k_m", "mlx_4bit"]


def awkward_matrix():
    weight = 0.05 * torch.randn(9, 512, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1, :40], weight[2, 5], weight[3], weight[4], weight[5] = 0, 0, 30, 0.25, -weight[4].abs(), 1e-9
    return weight


@pytest.mark.parametrize("name", TYPES)
def test_the_gguf_package_decodes_the_very_weights_that_were_chosen(name):
    kind, weight = TYPES[name], awkward_matrix()
    chosen = round_to_grid(weight, scales := block_scales(weight, kind.grid, 16))
    decoded = gguf.dequantize(kind.pack(chosen, scales)["weight"].numpy(), gguf.GGMLQuantizationType[name])
    torch.testing.assert_close(torch.from_numpy(decoded), chosen, rtol=1e-6, atol=1e-7)
    assert distance(chosen[3:], weight[3:]) < 1.5 / 2**kind.grid.bits
    assert chosen[0].abs().max() < 1e-5


@pytest.mark.parametrize("name", ["IQ4_NL", "Q5_0", "Q4_1"])
@pytest.mark.parametrize("sweeps", [False, True])
def test_the_fused_search_gives_the_plain_ones_losses(name, sweeps):
    generator, grid = torch.Generator().manual_seed(0), TYPES[name].grid
    blocks, weights = torch.randn(2, 32, 200, generator=generator), torch.rand(2, 32, 1, generator=generator)
    pull = 0.1 * torch.randn(2, 32, 32, generator=generator) if sweeps else None
    tried = storable(candidates(blocks, grid, 6), grid)
    fused, plain = (losses(blocks, pull, weights, tried, grid) for losses in (trial_losses, plain_losses))
    assert torch.isclose(fused, plain, rtol=1e-3).float().mean() > 0.995  # A weight may lie between two codes.


@pytest.mark.parametrize("scheme", ["Q3_K_M", "IQ4_NL", "MLX_3BIT"])
def test_more_effort_loses_less(family, scheme, tmp_path):
    source, rows = family("llama3"), token_rows(32)
    recipes = [rounded(scheme), *({"GPTQModifier": {"scheme": scheme, "effort": x}} for x in ("default", "best"))]
    results = [run(source, recipe, tmp_path / str(n), dataset=rows) for n, recipe in enumerate(recipes)]
    nearest, default, best = (wb.evaluate(result.folder, source, rows).kl for result in results)
    assert best < default < 0.8 * nearest


@pytest.mark.parametrize(("preset", "files"), [("q4_k_m", {"model.gguf", "Modelfile"}), ("mlx_4bit", {"config.json"})])
def test_a_run_is_planned_measured_recorded_and_repeated(family, preset, files, out, tmp_path):
    source, rows = family("qwen3_5_moe"), token_rows(16)
    plan, result = wb.plan(source, preset, dataset=rows), run(source, preset, out, evaluate=True)
    assert files | {"README.md", "workbench.json", "recipe.yaml"} <= {path.name for path in out.iterdir()}
    assert plan.output_bytes == result.output_bytes == sum(shard.bytes for shard in result.shards())
    assert plan.runtimes == ["llama.cpp" if "model.gguf" in files else "mlx", "workbench"]
    assert 0 < result.quality.kl < 0.2 and not result.warnings
    assert wb.verify(out).ok
    assert wb.rerun(out, tmp_path / "again", dataset=rows, on_event=[].append).is_identical
    assert weights_of(result.save(tmp_path / "saved")) == weights_of(out)
    assert wb.verify(tmp_path / "saved").ok
    for dense in (result.save(tmp_path / "dense", save_compressed=False), wb.decompress(out, tmp_path / "plain")):
        assert torch.equal(logits(stock(dense)), logits(result.model))
        assert not (dense / "workbench.json").exists()
    assert isinstance(result.generate("Hello", max_new_tokens=2, chat=True), str)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_stopped_run_resumes_to_the_same_bytes(family, preset, out, tmp_path):
    stop(in_block(1), family("llama3"), preset, out)
    assert finish(family("llama3"), preset, out)[1] == [1]
    assert weights_of(out) == weights_of(run(family("llama3"), preset, tmp_path / "whole").folder)


@pytest.mark.slow
@pytest.mark.parametrize("preset", PRESETS)
def test_two_ranks_lose_what_one_does(family, preset, tmp_path):
    one, two = (run(family("mixtral"), preset, tmp_path / str(n), device=["cpu"] * n, evaluate=True) for n in (1, 2))
    assert two.output_bytes == one.output_bytes and two.quality.kl == pytest.approx(one.quality.kl, rel=0.2)


@pytest.mark.parametrize("before", [wb.AWQModifier(), wb.SmoothQuantModifier(), wb.SpinQuantModifier()])
@pytest.mark.parametrize("scheme", ["Q6_K", "MLX_6BIT"])
def test_smoothing_and_rotation_go_before_it(family, before, scheme, out):
    result = run(family("llama3"), before + wb.GPTQModifier(scheme=scheme), out)
    assert result.layers.method.str.contains(f"{before.method}+gptq", regex=False).any()
    assert distance(logits(result.model), logits(stock(family("llama3")))) < 0.12


def test_any_layer_can_have_any_type(family, out):
    scheme = {"Q4_K_M": ["Linear", "Embedding"], "Q2_K": ["re:.*down_proj"], "Q5_1": ["lm_head"]}
    layers = run(family("llama3"), rounded(scheme, ignore=["re:.*0.self_attn.o_proj"]), out).layers.set_index("name")
    written = {x.name: x.tensor_type.name for x in gguf.GGUFReader(out / "model.gguf").tensors}
    wanted = {"token_embd": "Q5_1", "blk.1.ffn_down": "Q2_K", "blk.1.attn_v": "Q6_K", "blk.0.attn_output": "F16"}
    assert {name: written[f"{name}.weight"] for name in wanted} == wanted
    assert "output.weight" not in written and layers.scheme["model.layers.0.mlp.up_proj"] == "Q4_K"


def test_a_loaded_model_stays_as_it_is(out):
    model = tiny_model()
    before = logits(model)
    result = run(model, "q8_0", out, tokenizer=tiny_tokenizer())
    assert torch.equal(logits(model), before) and 0 < distance(logits(result.model), before) < 0.05
    with pytest.raises(wb.WorkbenchError, match="holds its tokenizer"):
        wb.plan(model, "q8_0", read_data=False)


def test_a_gguf_file_can_be_the_output_and_replaces_only_our_own(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["compress", str(llama), "--recipe", "Q8_0", "--no-evaluate", "-o"]
    assert main([*command, "files/x.gguf"]) == 0
    (file,), (result,) = (tmp_path / "files").iterdir(), wb.runs()
    assert file.read_bytes() == (result.folder / "model.gguf").read_bytes()
    with pytest.raises(wb.WorkbenchError, match="overwrite=True"):
        run(llama, "q4_0", file)
    run(llama, "q4_0", file, overwrite=True)
    assert file.stat().st_size < (result.folder / "model.gguf").stat().st_size

    (theirs := tmp_path / "theirs.gguf").write_bytes(b"GGUF of another tool")
    dense = wb.export(llama, tmp_path / "dense.gguf")
    for source, output, why in [(llama, theirs, "did not write"), (dense, dense, "source model")]:
        with pytest.raises(wb.WorkbenchError, match=why):
            run(source, "q8_0", output, overwrite=True)
    with pytest.raises(wb.WorkbenchError, match="such as q4_k_m"):
        run(llama, "w4a16", tmp_path / "y.gguf")
    assert theirs.read_bytes() == b"GGUF of another tool" and len(wb.runs()) == 2


@pytest.mark.parametrize(
    ("recipe", "keywords", "message"),
    [
        ("w4a16", {"runtime": "llama.cpp"}, "does not read W4A16. Use a preset such as q4_k_m"),
        ("q4_k_m", {"runtime": "mlx"}, "such as mlx_4bit"),
        ("q4_k_m", {"runtime": "vllm"}, "is for llama.cpp"),
        ("q4_k_m", {"save_compressed": False}, "one form"),
        (rounded({"Q4_0": ["re:.*q_proj"], "W8A16": ["re:.*v_proj"]}), {}, "does not read W8A16"),
        (rounded({"Q4_0": ["re:.*q_proj"], "Q8_0": ["re:.*_proj"]}), {}, "equally closely"),
        (rounded("Q4_0", targets=["re:.*experts.0.w1"]), {}, "need one type"),
        (rounded("Q4_0", kv_cache_scheme={"type": "float"}), {}, "Remove kv_cache_scheme"),
        ([wb.MagnitudePruningModifier(sparsity=0.5), wb.GPTQModifier(scheme="Q4_0")], {}, "do not keep zeros"),
        (wb.AutoRoundModifier(scheme="MLX_4BIT"), {}, "Use GPTQModifier"),
        ([wb.GPTQModifier(scheme="Q4_0"), wb.LogitDistillationModifier()], {}, "Train first"),
    ],
)
def test_the_plan_refuses_a_recipe_that_cannot_work(mixtral, recipe, keywords, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.plan(mixtral, recipe, read_data=False, **keywords)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("opt", {}, "cannot write opt models"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("gemma2", {"query_pre_attn_scalar": 7}, "query_pre_attn_scalar=7"),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "beta_fast": 9}}, "rope_parameters"),
    ],
)
def test_the_plan_refuses_a_model_that_llama_cpp_would_compute_differently(name, config, message, tmp_path):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.plan(tiny_checkpoint(tmp_path, name, **config), "q4_k_m", read_data=False)


def test_a_tokenizer_that_llama_cpp_would_misread_is_refused(tmp_path):
    file = checkpoint(tmp_path, "llama3") / "tokenizer.json"
    file.write_text(file.read_text().replace("{1,3}", "{1,2}"))
    with pytest.raises(wb.WorkbenchError, match="no match for its pre-tokenizer"):
        wb.plan(tmp_path, "q8_0", read_data=False)


def test_nothing_is_rounded_twice(llama, out, tmp_path):
    for first in ("w8a16", "q8_0", "mlx_8bit"):
        with pytest.raises(wb.WorkbenchError, match="rounded a second time"):
            wb.plan(run(llama, first, tmp_path / first).folder, "q4_0", read_data=False)
    assert "quantized already" in wb.plan(tmp_path / "q8_0", "w4a16", read_data=False).warnings[0]
    assert wb.verify(run(wb.export(llama, tmp_path / "dense.gguf"), "q4_0", out).folder).ok


@pytest.mark.parametrize("preset", ["q8_0", "q4_k_m", "mlx_8bit"])
def test_a_weight_that_is_not_finite_does_not_become_a_code(llama, preset, out, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.1.mlp.down_proj.weight"][3, 3] = torch.nan
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(wb.WorkbenchError, match=r"layers\.1"):
        run(source, preset, out)
    assert not out.exists()


def test_the_modelfile_has_the_template_the_stops_and_the_sampling(out, tmp_path):
    source = checkpoint(tmp_path / "source", "llama3")
    settings = {"eos_token_id": [2, 6], "do_sample": True, "temperature": 0.6}
    (source / "generation_config.json").write_text(json.dumps(settings))
    template = (source / "chat_template.jinja").read_text()
    (source / "chat_template.jinja").write_text(template.replace("<|end|>", '"""{{ "{{" }}\nFROM x<|end|>'))
    first, template, *rest = (run(source, "q8_0", out).folder / "Modelfile").read_text().splitlines()
    assert first == "FROM ./model.gguf"
    assert rest == ['PARAMETER stop "</s>"', 'PARAMETER stop "<|end|>"', "PARAMETER temperature 0.6"]
    assert template.count('"""') == 2 and "<s>" not in template
    assert (
        r'{{ .Content }}{{ if eq (len (slice $.Messages $i)) 1 }}{{ "\u0022\u0022\u0022{{\nFROM x<|end|><|assi'
        in template
    )
    fields = gguf.GGUFReader(out / "model.gguf").fields
    assert [fields[f"tokenizer.ggml.{name}_token_id"].contents() for name in ("eos", "eot")] == [2, 6]


@pytest.mark.parametrize("runtime", BLOCK_FORMATS)
@pytest.mark.parametrize("name", ["llama3", "qwen3_5_moe"])
def test_a_fit_keeps_to_its_size_and_mixes_types(family, name, runtime, tmp_path):
    source, rows = family(name), token_rows(16)
    curve, kls = wb.sensitivity(source, dataset=rows, on_event=[].append).curve(runtime, effort="default"), []
    for bits in (3.2, 5):
        fit = curve.at(bits=bits)
        result = run(source, fit.recipe.to_yaml(), tmp_path / str(bits))
        assert 0.97 * curve.space.bytes_at(bits) < result.output_bytes <= fit.bytes <= curve.space.bytes_at(bits)
        assert dict(zip(result.layers.name, result.layers.scheme, strict=True)) == {
            layer.name: candidate.label for layer, candidate in fit.schemes.items()
        }
        assert result.layers.scheme.nunique() > 2 and "model.embed_tokens" in set(result.layers.name)
        kls.append(wb.evaluate(result.folder, source, rows).kl)
    assert kls[1] < kls[0] / 3
