"""Other tools' formats decode to what their own libraries give, from any slice, and refuse what is damaged."""

import json
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.bitsandbytes import dequantize_bnb_weight
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import workbench as wb
from tests.formats import releases
from tests.formats.samples import DOWN_PROJ, Q_PROJ, TABLE, assert_same
from workbench.errors import CheckpointError
from workbench.formats.quantized import integers
from workbench.formats.reading import dense_tensors, exact_layers, quantization_of, source_lines
from workbench.storage.lazy import in_memory
from workbench.storage.source import Checkpoint

FROM_GPTQMODEL = Path(__file__).parent / "gptqmodel" / "layers.safetensors"
with safe_open(FROM_GPTQMODEL, "pt") as file:
    GPTQMODEL_CASES = json.loads(file.metadata()["cases"])


def checkpoint(config, tensors):
    return Checkpoint("source", None, config, {name: in_memory(tensor) for name, tensor in tensors.items()})


def one_layer(section, parts, dtype):
    config = {"quantization_config": section, "dtype": str(dtype).removeprefix("torch.")}
    return checkpoint(config, {f"layer.{last}": tensor for last, tensor in parts.items()})


def decoded(sample):
    return {name: x.read() for name, x in dense_tensors(checkpoint(sample.config, sample.tensors)).items()}


def assert_decodes_to(source, wanted, signed_zeros=True):
    """Whole, and from slices that begin and end inside blocks."""
    (name, lazy), *others = dense_tensors(source).items()
    assert (name, others) == ("layer.weight", [])
    sliced = torch.cat([lazy.rows(start, min(start + 7, lazy.height)) for start in range(0, lazy.height, 7)])
    for found in (lazy.read(), sliced.view(lazy.shape)):
        assert found.dtype == wanted.dtype and found.equal(wanted)
        assert not signed_zeros or found.signbit().equal(wanted.signbit())


def weight(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


@pytest.mark.parametrize("case", GPTQMODEL_CASES)
def test_gptq_and_awq_decode_as_in_gptqmodel(case, monkeypatch):
    monkeypatch.setattr(integers, "_BAND_BYTES", 200)  # A layer then takes several bands.
    parts = {name.partition(".")[2]: x for name, x in load_file(FROM_GPTQMODEL).items() if name.startswith(f"{case}.")}
    wanted = parts.pop("dense")
    source = one_layer(GPTQMODEL_CASES[case], parts, wanted.dtype)
    assert_decodes_to(source, wanted)
    exact, (_, translated) = dense_tensors(source, torch.float32)["layer.weight"].read(), exact_layers(source)
    assert [x.read().equal(exact) for x in translated.values()] == ([] if "reordered" in case else [True])


@pytest.mark.parametrize(
    ("shape", "block", "scale_fmt", "dtype"),
    [
        ((64, 96), (32, 32), "float", torch.bfloat16),
        ((40, 75), (32, 16), "float", torch.float16),
        ((48, 64), (32, 32), "ue8m0", torch.bfloat16),
        ((3, 40, 64), (32, 32), "float", torch.float32),
        ((3, 40, 64), None, "float", torch.bfloat16),
        ((40, 200), None, "float", torch.bfloat16),
        ((40, 200), (1, 200), "float", torch.bfloat16),
    ],
)
def test_fp8_decodes_as_in_transformers(shape, block, scale_fmt, dtype):
    codes, scales, wanted = releases.fp8_weight(weight(*shape, dtype=dtype), block, scale_fmt)
    section = {"quant_method": "fp8", "weight_block_size": block if block and block[0] > 1 else None}
    as_bytes = scales.view(torch.uint8) if scale_fmt == "ue8m0" else scales.squeeze()
    for last, stored in (("weight_scale_inv", scales), ("weight_scale", as_bytes), ("scale", scales)):
        parts = {"weight": codes, last: stored, "input_scale": torch.ones(1), "k_scale": torch.ones(())}
        assert_decodes_to(one_layer(section, parts, dtype), wanted)


def test_the_fp4_experts_of_an_fp8_source_decode_as_in_transformers():
    codes, scales = (weight(24, 32) * 60).to(torch.int8), (weight(24, 2) * 3 + 125).to(torch.uint8)
    wanted = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.bfloat16)
    source = one_layer({"quant_method": "fp8"}, {"weight": codes, "scale": scales}, torch.bfloat16)
    assert_decodes_to(source, wanted)
    assert exact_layers(source)[1]["layer.weight"].read().equal(wanted.float())


@pytest.mark.parametrize(
    ("kind", "nested", "shape", "dtype", "storage"),
    [
        ("nf4", True, (300, 96), torch.bfloat16, torch.uint8),
        ("nf4", False, (9, 34), torch.float16, torch.uint8),
        ("nf4", True, (36, 50), torch.bfloat16, torch.bfloat16),
        ("fp4", True, (300, 96), torch.float16, torch.float32),
        ("fp4", False, (36, 64), torch.float32, torch.uint8),
    ],
)
def test_four_bits_decode_as_in_bitsandbytes(kind, nested, shape, dtype, storage):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    original = weight(*shape, dtype=dtype)
    codes, state = quantize_4bit(original, quant_type=kind, compress_statistics=nested, quant_storage=storage)
    parts = {"weight": codes} | {f"weight.{last}": part for last, part in state.as_dict(packed=True).items()}
    source, wanted = one_layer({"quant_method": "bitsandbytes"}, parts, dtype), dequantize_4bit(codes, state)
    assert_decodes_to(source, wanted, signed_zeros=kind == "nf4")  # The library's kernels differ on FP4's second zero.


@pytest.mark.parametrize("bits", [4, 8])
def test_a_model_that_transformers_saved_with_bitsandbytes_loads_with_the_same_weights(tmp_path, bits):
    plain = releases.dense("gpt2", head_dim=None).save(tmp_path / "plain")
    settings = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    theirs = AutoModelForCausalLM.from_pretrained(plain, quantization_config=settings, device_map="cpu")
    theirs.save_pretrained(tmp_path / "source")
    ours = wb.load(tmp_path / "source", device_map="cpu")
    layers = {name: module for name, module in theirs.named_modules() if "bitsandbytes" in type(module).__module__}
    assert len(layers) == 8
    for name, module in layers.items():
        wanted = dequantize_bnb_weight(module.weight, getattr(module, "state", None)).bfloat16()
        assert ours.get_submodule(name).weight.equal(wanted.T)  # A Conv1D holds its matrix transposed.


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_a_mixture_of_experts_loads_as_transformers_dequantizes_it(tmp_path, method):
    sample = releases.mxfp4() if method == "mxfp4" else releases.fp8(releases.dense("qwen3_moe"))
    source = sample.save(tmp_path / "source")
    settings = (Mxfp4Config if method == "mxfp4" else FineGrainedFP8Config)(dequantize=True)
    theirs = AutoModelForCausalLM.from_pretrained(source, quantization_config=settings, dtype=torch.bfloat16)
    assert_same(wb.load(source, device_map="cpu").state_dict(), theirs.state_dict())


def test_gptq_follows_dynamic_and_reads_a_quantized_head():
    sample = releases.dense(dtype=torch.float16, tie_word_embeddings=False)
    releases.add_gptq_layer(sample, DOWN_PROJ, bits=8, sym=False, group=64)
    releases.add_gptq_layer(sample, "lm_head")
    spared = sample.tensors.pop(f"{Q_PROJ}.weight")
    dynamic = {r"-:.*0\.self_attn\.q_proj": {}, r"+:.*\.1\.mlp\.down": {"bits": 8, "group_size": 64, "sym": False}}
    releases.gptq(sample, dynamic=dynamic | {".*down": {"bits": 4}}, lm_head=True).tensors[f"{Q_PROJ}.weight"] = spared
    assert_same(decoded(sample), sample.effective)
    source = checkpoint(sample.config, sample.tensors)
    assert source_lines(source) == ["13 layers: gptq int4 g32", "1 layer: gptq int8 g64 asym"]
    assert quantization_of(source) == "gptq"


def test_a_table_in_gptq_has_its_tokens_for_inputs():
    sample = releases.dense(dtype=torch.float16, vocab_size=288)
    sample.tensors[f"{TABLE}.weight"] = sample.tensors[f"{TABLE}.weight"].T
    releases.add_gptq_layer(releases.gptq(sample), TABLE)
    assert decoded(sample)[f"{TABLE}.weight"].equal(sample.effective[f"{TABLE}.weight"].T)


def test_only_the_zero_biases_that_the_class_lacks_are_dropped():
    sample = releases.gptq(releases.dense("qwen2", torch.float16))
    sample.tensors[f"{Q_PROJ}.bias"].zero_()
    for key in [name.removesuffix(".qweight") for name in sample.tensors if name.endswith(".qweight")]:
        sample.tensors.setdefault(f"{key}.bias", torch.zeros(len(sample.effective[f"{key}.weight"])).half())
    assert_same(decoded(sample), sample.effective)


def setting(**changes):
    return lambda sample: sample.quantization.update(changes)


def without(name):
    return lambda sample: sample.tensors.pop(name)


def altered(name, change):
    return lambda sample: sample.tensors.update({name: change(sample.tensors[name])})


def undeclared(sample):
    del sample.config["quantization_config"]


STACK, STATE = "model.layers.0.mlp.experts.down_proj", f"{Q_PROJ}.weight.quant_state.bitsandbytes__nf4"
FAULTS = [
    ("fp8", without(f"{Q_PROJ}.weight_scale_inv"), "weight_scale_inv is missing"),
    ("fp8", without(f"{Q_PROJ}.weight"), "scales is missing"),
    ("fp8", altered(f"{Q_PROJ}.weight", torch.Tensor.bfloat16), "not FP8 codes"),
    ("fp8", setting(weight_block_size=[16, 16]), "for each 16 x 16 block"),
    ("fp8", setting(weight_block_size=[32]), "weight_block_size is not two"),
    ("fp8", setting(quant_method="hqq"), "quantized with hqq; only .*fp8, mxfp4, gptq, awq, bitsandbytes"),
    ("mxfp4", without(f"{STACK}_scales"), "_scales is missing"),
    ("mxfp4", without(f"{STACK}_blocks"), "_blocks is missing"),
    ("mxfp4", altered(f"{STACK}_scales", lambda x: x[1:]), r"has shape \[3, 64, 4\]"),
    ("mxfp4", altered(f"{STACK}_blocks", lambda x: x.flatten(2)), "not bytes of"),
    ("gptq", setting(bits=8), "does not hold .* at 8 bits"),
    ("gptq", setting(bits=5), "GPTQ with 5 bits"),
    ("gptq", setting(bits="4"), "bits is '4'"),
    ("gptq", setting(group_size=16), "scales has shape"),
    ("gptq", setting(group_size=0), "group_size is 0"),
    ("gptq", setting(checkpoint_format="marlin"), "layout marlin"),
    ("gptq", setting(pack_dtype="int16"), "packed into int16"),
    ("gptq", setting(rotation="hadamard"), "hadamard rotation"),
    ("gptq", setting(dynamic={"(": {}}), "cannot be matched"),
    ("gptq", setting(dynamic=["a"]), "dynamic does not give"),
    ("gptq", without(f"{Q_PROJ}.qzeros"), "qzeros is missing"),
    ("gptq", without(f"{Q_PROJ}.qweight"), "qweight is missing"),
    ("gptq", altered(f"{Q_PROJ}.g_idx", lambda x: x + 1), "groups that have no scale"),
    ("gptq", lambda x: x.tensors.update({f"{Q_PROJ}.weight": weight(64, 64)}), "stored twice"),
    ("gptq", undeclared, "quantize_config.json"),
    ("awq", setting(version="GEMV"), "layout gemv"),
    ("awq", setting(backend="llm-awq"), "layout llm-awq"),
    ("awq", setting(bits=3), "AWQ with 3 bits"),
    ("awq", altered(f"{Q_PROJ}.qweight", torch.Tensor.long), "not a matrix of int32"),
    ("awq", lambda x: x.tensors.update({"model.layers.0.mlp.act.scales": weight(128)}), "divides an activation"),
    ("bitsandbytes", without(STATE), "quant_state is missing"),
    ("bitsandbytes", without(f"{Q_PROJ}.weight.nested_absmax"), "nested_absmax is missing"),
    ("bitsandbytes", altered(STATE, lambda x: x[:-4]), "is malformed"),
    ("bitsandbytes", altered(f"{Q_PROJ}.weight", lambda x: x[1:]), r"do not hold \[64, 64\]"),
    ("bitsandbytes", undeclared, "no quantization_config"),
]


@cache
def sound(method):
    return releases.RELEASES[method]()


@pytest.mark.parametrize(("method", "damage", "cause"), FAULTS, ids=[f"{x[0]}: {x[2]}" for x in FAULTS])
def test_a_fault_is_refused_with_its_cause(method, damage, cause):
    sample = releases.Sample(json.loads(json.dumps(sound(method).config)), dict(sound(method).tensors), {})
    damage(sample)
    with pytest.raises(CheckpointError, match=cause):
        decoded(sample)


def test_int8_in_the_tiles_of_a_kernel_is_refused():
    parts = {"weight": torch.ones(8, 32, dtype=torch.int8), "SCB": torch.ones(8), "weight_format": torch.tensor(2)}
    with pytest.raises(CheckpointError, match="tiles of a GPU kernel"):
        dense_tensors(one_layer({"load_in_8bit": True}, parts, torch.float16))["layer.weight"].read()
