"""Tiny models in the formats in which other tools release quantized ones, with the weights that each stands for."""

import copy
import json
import re
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.formats.samples import Sample
from tests.tiny import tiny_model

DEEPSEEK = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "num_key_value_heads": 4,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "head_dim": None,
}
"""Its `kv_a_proj_with_mqa` has 40 rows, so the last block is cut short, as in the real one."""
_LINEAR = re.compile(r"\.(\w+_proj\w*|w[123]|c_attn|c_fc)\.weight$")


def dense(*arguments, **config):
    return copy.deepcopy(_dense(*arguments, **config))


@cache
def _dense(family="llama", dtype=torch.bfloat16, fused=False, **config):
    with tempfile.TemporaryDirectory() as folder:
        tiny_model(family, dtype, **config).save_pretrained(folder, save_original_format=not fused)
        tensors = {name: x.clone() for name, x in load_file(Path(folder, "model.safetensors")).items()}
        return Sample(json.loads(Path(folder, "config.json").read_text()), tensors, dict(tensors))


def quantizable(sample):
    return [name for name in sample.tensors if _LINEAR.search(name)]


def fp8_weight(weight, block, scale_fmt="float"):
    """The codes, the scales and the decoded weight from transformers, which takes only whole blocks."""
    rows, columns = weight.shape[-2:]
    height, width = block or (rows, columns)
    padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt))
    codes, scales = Fp8Quantize(quantizer).convert({"x.weight": padded}).values()
    decoded = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, weight.dtype)
    return codes[..., :rows, :columns], scales, decoded[..., :rows, :columns].contiguous()


def fp8(sample=None, block=(32, 32), scale_fmt="float"):
    """Without a block, each layer has one scale for its weight and one for its inputs."""
    sample = sample or dense()
    for name in [*quantizable(sample), *(name for name, x in sample.tensors.items() if x.dim() == 3)]:
        sample.tensors[name], scales, sample.effective[name] = fp8_weight(sample.tensors[name], block, scale_fmt)
        if block:
            sample.tensors[f"{name}_scale_inv"] = scales
        else:
            sample.tensors[f"{name}_scale"] = scales.reshape(())
            sample.tensors[name.replace(".weight", ".input_scale")] = torch.tensor(0.03125)
    settings = {"weight_block_size": list(block), "scale_fmt": scale_fmt} if block else {"activation_scheme": "static"}
    sample.config["quantization_config"] = {"quant_method": "fp8", **settings}
    return sample


def mxfp4():
    sample, generator = dense("gpt_oss"), torch.Generator().manual_seed(0)
    for name in [name for name, tensor in sample.tensors.items() if tensor.dim() == 3]:
        experts, columns, rows = sample.tensors.pop(name).shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8, generator=generator)
        sample.tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        sample.effective[name] = convert_moe_packed_tensors(blocks, scales)
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    sample.config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": spared}
    return sample


def bitsandbytes(sample=None):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    sample = sample or dense()
    for name in quantizable(sample):
        sample.tensors[name], state = quantize_4bit(sample.tensors[name], quant_type="nf4", compress_statistics=True)
        sample.tensors |= {f"{name}.{part}": tensor for part, tensor in state.as_dict(packed=True).items()}
        sample.effective[name] = dequantize_4bit(sample.tensors[name], state)
    sample.config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    return sample


def gptq(sample=None, bits=4, sym=True, desc_act=False, **settings):
    sample = sample or dense(dtype=torch.float16)
    for name in quantizable(sample):
        add_gptq_layer(sample, name.removesuffix(".weight"), bits, sym, desc_act)
    settings |= {"bits": bits, "group_size": 32, "sym": sym, "desc_act": desc_act, "checkpoint_format": "gptq_v2"}
    sample.config["quantization_config"] = {"quant_method": "gptq", **settings}
    return sample


def add_gptq_layer(sample, key, bits=4, sym=True, desc_act=False, group=32):
    codes, zeros, scales, order = _rounded(sample, key, bits, sym, desc_act, group)
    parts = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T, bits), "scales": scales.T, "g_idx": order}
    sample.tensors |= {f"{key}.{last}": tensor for last, tensor in parts.items()}


def awq(sample=None):
    def interleaved(values):
        return _words(values.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    sample = sample or dense(dtype=torch.float16)
    for key in (name.removesuffix(".weight") for name in quantizable(sample)):
        codes, zeros, scales, _ = _rounded(sample, key, 4, False, False, 32)
        parts = {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}
        sample.tensors |= {f"{key}.{last}": tensor for last, tensor in parts.items()}
    sample.config["quantization_config"] = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 32}
    return sample


def _rounded(sample, key, bits, sym, desc_act, group):
    weight, top = sample.tensors.pop(f"{key}.weight"), 2**bits - 1
    columns = weight.shape[1]
    order = (torch.arange(columns) * (5 if desc_act else 1) % columns // group).int()
    low, high = weight[:, order.argsort()].unflatten(1, (-1, group)).aminmax(dim=2)
    scales = (2 * torch.maximum(-low, high) if sym else high - low) / top
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if sym else (-low / scales).round().clamp(0, top)
    codes = ((weight / scales[:, order]).round() + zeros[:, order]).clamp(0, top)
    sample.effective[f"{key}.weight"] = (codes - zeros[:, order]) * scales[:, order]
    return codes.long(), zeros.long(), scales, order


def _words(values, bits):
    """Each row's values, one after the other from the lowest bit on."""
    stream = (values[..., None] >> torch.arange(bits) & 1).flatten(1)
    stream = torch.nn.functional.pad(stream, (0, -stream.shape[1] % 32))
    return (stream.unflatten(1, (-1, 32)) << torch.arange(32)).sum(2).int()


RELEASES = {"fp8": fp8, "mxfp4": mxfp4, "gptq": gptq, "awq": awq, "bitsandbytes": bitsandbytes}
