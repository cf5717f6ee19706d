"""Every call takes a source in another tool's format, and layers that a recipe leaves alone keep their codes."""

import re
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

import workbench as wb
from benchmarks import synthetic
from tests.formats import releases
from tests.formats.releases import DEEPSEEK, RELEASES, dense
from tests.formats.samples import DOWN_PROJ, Q_PROJ, Sample, assert_same, config_of, stored
from tests.runs import distance, logits, run, stock, stock_weights, train
from tests.tokenizer import tiny_tokenizer
from workbench.errors import CheckpointError
from workbench.formats.config import dense_config
from workbench.formats.reading import dense_tensors
from workbench.models.skeleton import build_skeleton
from workbench.planning.model_info import ModelInfo
from workbench.storage.lazy import LazyTensor
from workbench.storage.source import open_checkpoint

ATTENTION = wb.QuantizationModifier(scheme="W8A16", targets=["re:.*self_attn.*proj.*"])


def plain_copy(sample, folder):
    return Sample(dense_config(sample.config), sample.effective, {}).save(folder)


def in_fp32(folder):
    return {name: tensor.read() for name, tensor in dense_tensors(open_checkpoint(folder), torch.float32).items()}


def said(result):
    return " ".join(notice.message for notice in result.notices)


@pytest.mark.parametrize("method", ["mxfp4", "gptq", "bitsandbytes"])
def test_a_source_is_its_dense_self_to_every_call(tmp_path, method):
    sample = RELEASES[method]()
    source, plain = sample.save(tmp_path / "source", shards=3), plain_copy(sample, tmp_path / "plain")
    assert wb.verify(source).problems == []
    for folder in (wb.decompress(source, tmp_path / "dense"), wb.save(wb.load(source), tmp_path / "saved")):
        assert_same(stored(folder), sample.effective)
        assert "quantization_config" not in config_of(folder)
    direct, indirect = (run(x, "w8a16", tmp_path / f"of-{x.name}", dataset=None) for x in (source, plain))
    assert "rounded a second time" in said(direct)
    assert_same(in_fp32(direct.folder), in_fp32(indirect.folder))


@pytest.mark.parametrize("method", RELEASES)
def test_a_plan_needs_only_the_headers(tmp_path, method):
    def absent(start, stop):
        raise CheckpointError("The weights have not been downloaded.")

    whole = open_checkpoint(RELEASES[method]().save(tmp_path / "source"))
    headers = replace(whole, tensors={name: LazyTensor(x.shape, x.dtype, absent) for name, x in whole.tensors.items()})
    of_whole, of_headers = (wb.plan(ModelInfo(build_skeleton(each)), ATTENTION) for each in (whole, headers))
    assert of_headers.output.specs == of_whole.output.specs


KEPT = {
    "fp8 blocks": (releases.fp8, "weight"),
    "fp8 ragged blocks": (lambda: releases.fp8(block=(48, 48), scale_fmt="ue8m0"), "weight"),
    "fp8 static": (lambda: releases.fp8(block=None), "input_scale"),
    "gptq 3 bits": (lambda: releases.gptq(bits=3, sym=False), "weight_zero_point"),
    "gptq 8 bits": (lambda: releases.gptq(dense(), bits=8, sym=False), "weight_zero_point"),
    "awq": (releases.awq, "weight_zero_point"),
}


@pytest.mark.parametrize("case", KEPT)
def test_layers_that_are_left_alone_keep_their_codes(tmp_path, case):
    make, part = KEPT[case]
    sample = make()
    result = run(sample.save(tmp_path / "source"), ATTENTION, tmp_path / "out")
    tensors, weights = stored(result.folder), stock_weights(result.folder)
    assert f"{DOWN_PROJ}.{part}" in tensors and f"{DOWN_PROJ}.weight_scale" in tensors
    for name in (name for name in sample.effective if ".mlp." in name):
        assert weights[name].to(sample.effective[name].dtype).equal(sample.effective[name])


def test_the_gptq_experts_of_a_mixture_keep_their_codes(tmp_path):
    sample = releases.gptq(dense("qwen3_moe", torch.float16))
    result = run(sample.save(tmp_path / "source"), ATTENTION, tmp_path / "out")
    assert "model.layers.0.mlp.experts.3.up_proj.weight_packed" in stored(result.folder)
    found, wanted = (stock(x).model.layers[1].mlp.experts for x in (result.folder, plain_copy(sample, tmp_path / "x")))
    assert found.gate_up_proj.half().equal(wanted.gate_up_proj.half())


def deepseek():
    """With a block for multi-token prediction, which transformers does not load."""
    sample = dense("deepseek_v3", **DEEPSEEK)
    for name in [name for name in sample.tensors if "layers.1.self_attn" in name]:
        extra = name.replace("layers.1", "layers.2")
        sample.tensors[extra] = sample.effective[extra] = sample.tensors[name]
    return releases.fp8(sample)


DENSE = {
    "reordered": (lambda: releases.gptq(desc_act=True), "Workbench does not write"),
    "fused experts": (lambda: releases.fp8(dense("qwen3_moe", fused=True)), "Workbench does not write"),
    "deepseek": (deepseek, "cannot load experts stored as fp8 32x32.*does not load them"),
    "gpt-oss": (releases.mxfp4, "cannot load this model's experts packed"),
}


@pytest.mark.parametrize("case", DENSE)
def test_codes_that_transformers_would_not_load_are_saved_dense(tmp_path, case):
    make, reason = DENSE[case]
    sample = make()
    result = run(sample.save(tmp_path / "source"), ATTENTION, tmp_path / "out")
    assert re.search(reason, said(result))
    assert "model.layers.0.self_attn.o_proj.weight_packed" in stored(result.folder)
    ours, plain = (wb.load(x).state_dict() for x in (result.folder, plain_copy(sample, tmp_path / "plain")))
    left_alone = [name for name in plain if ".experts.down" in name] or [f"{DOWN_PROJ}.weight"]
    assert all(ours[name].equal(plain[name]) for name in left_alone)
    found, wanted = (AutoModelForCausalLM.from_pretrained(tmp_path / x, dtype=torch.float32) for x in ("out", "plain"))
    assert distance(logits(found), logits(wanted)) < 0.2


@pytest.mark.parametrize(("make", "runtime"), [(deepseek, "vllm"), (releases.mxfp4, "workbench")])
def test_experts_keep_their_codes_for_a_runtime_that_loads_them(tmp_path, make, runtime):
    source = make().save(tmp_path / "source")
    result = run(source, ATTENTION, tmp_path / "out", runtime=runtime)
    assert any(".experts." in name and name.endswith("weight_scale") for name in stored(result.folder))
    found, wanted = in_fp32(result.folder), in_fp32(source)
    assert all(found[name].equal(wanted[name]) for name in wanted if ".mlp." in name)


@pytest.mark.parametrize(("settings", "claim"), [({"sym": False}, "sym"), ({"desc_act": True}, "desc_act")])
def test_codes_are_not_kept_under_a_config_that_misstates_them(tmp_path, settings, claim):
    sample = releases.gptq(**settings)
    sample.quantization[claim] = not settings[claim]
    with pytest.raises(CheckpointError, match=f"so {claim}"):
        run(sample.save(tmp_path / "source"), ATTENTION, tmp_path / "out")


@pytest.mark.parametrize("make", [releases.bitsandbytes, lambda: releases.gptq(bits=2, desc_act=True)])
def test_zeros_from_rounding_are_not_taken_for_pruning(tmp_path, make):
    sample = make()
    zeros = sample.effective[f"{Q_PROJ}.weight"] == 0
    assert zeros.float().mean() > 0.05
    result = train(sample.save(tmp_path / "source"), wb.FineTuningModifier(), tmp_path / "out", max_steps=2)
    assert stored(result.folder)[f"{Q_PROJ}.weight"][zeros].any()


def test_training_keeps_the_grid_of_the_source(tmp_path):
    sample = releases.awq()
    result = train(sample.save(tmp_path / "source"), wb.FineTuningModifier(), tmp_path / "out", max_steps=2)
    assert f"{Q_PROJ}.weight_packed" in stored(result.folder)
    name = f"{Q_PROJ}.weight"
    assert 0 < distance(stock_weights(result.folder)[name], sample.effective[name].float()) < 0.05


def test_export_keeps_the_codes_of_gptq_and_refuses_to_round_fp8_again(tmp_path):
    for method in ("gptq", "fp8"):
        tiny_tokenizer().save_pretrained(RELEASES[method]().save(tmp_path / method))
    exported = wb.export(tmp_path / "gptq", tmp_path / "mlx", "mlx")
    assert f"{DOWN_PROJ}.scales" in stored(exported)
    assert in_fp32(exported)[f"{DOWN_PROJ}.weight"].equal(in_fp32(tmp_path / "gptq")[f"{DOWN_PROJ}.weight"])
    with pytest.raises(CheckpointError, match="Run the preset mlx_8bit"):
        wb.export(tmp_path / "fp8", tmp_path / "other", "mlx")
    assert "quantized already" in said(wb.plan(tmp_path / "fp8", "q8_0"))


def test_the_synthetic_fp8_source_is_near_its_bf16_twin(tmp_path):
    sizes = [synthetic.write("tiny", tmp_path / name, blocks=1, fp8=name == "fp8") for name in ("fp8", "bf16")]
    found, wanted = (in_fp32(tmp_path / name)["model.layers.0.self_attn.k_proj.weight"] for name in ("fp8", "bf16"))
    assert sizes[0] < sizes[1] and 0 < distance(found, wanted) < 0.04


def test_verify_judges_the_decoded_weights(tmp_path):
    sample = releases.mxfp4()
    sample.tensors["model.layers.1.mlp.experts.down_proj_scales"][2, 3, 1] = 255
    assert "experts.down_proj holds NaN" in wb.verify(sample.save(tmp_path / "nan"), architecture=False).problems[0]
    sample = dense()
    sample.config["quantization_config"] = {"quant_method": "awq"}
    assert "but none is" in wb.verify(sample.save(tmp_path / "plain"), architecture=False).problems[0]


@pytest.mark.parametrize("make", [releases.mxfp4, lambda: dense("qwen3_moe", fused=True)])
def test_stacked_experts_are_counted(tmp_path, make):
    sample = make()
    info = wb.inspect(sample.save(tmp_path / "source"))
    assert info.parameters == sum(x.numel() for x in info.skeleton.model.parameters())
    assert sum(part.bytes for part in info.parts) == info.stored_bytes
    experts = sum(x.nbytes for name, x in stored(tmp_path / "source").items() if ".experts." in name)
    assert sum(part.bytes for part in info.parts if ".experts." in part.kind) == experts


def test_a_release_is_described_and_fitted(tmp_path):
    source = releases.fp8().save(tmp_path / "source")
    assert "fp8" in " ".join(wb.inspect(source).compression)
    tiny_tokenizer().save_pretrained(source)
    fitted = wb.fit(source, bits=6, num_calibration_samples=4, max_seq_length=32)
    assert wb.plan(source, fitted).output_bytes < wb.inspect(source).stored_bytes
