"""Has GPTQModel pack seeded random layers as GPTQ and AWQ, and decode them again, into layers.safetensors.

GPTQModel is too heavy to install for the tests. Run this file with an interpreter that has it.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import gptqmodel
import torch
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear
from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm
from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module, convert_gptq_v2_to_v1_format_module
from safetensors.torch import save_file

ROWS, COLUMNS = 32, 64
GPTQ = {"quant_method": "gptq", "checkpoint_format": "gptq", "group_size": 32, "sym": False, "desc_act": False}
CASES = {
    **{f"gptq-{bits}": GPTQ | {"bits": bits} for bits in (2, 3, 4, 8)},
    "gptq-v2": GPTQ | {"bits": 3, "checkpoint_format": "gptq_v2"},
    "gptq-symmetric-channel": GPTQ | {"bits": 4, "sym": True, "group_size": -1},
    "gptq-reordered": GPTQ | {"bits": 4, "group_size": 16, "desc_act": True},
    "gptq-in-bf16": GPTQ | {"bits": 8, "loaded_in": "bfloat16"},
    "awq": {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 32},
}


def layer(settings):
    """The stored tensors, and the weight that GPTQModel makes of them."""
    bits, group = settings["bits"], settings["group_size"]
    is_symmetric, is_reordered = settings.get("sym", False), settings.get("desc_act", False)
    groups = COLUMNS // group if group > 0 else 1
    order = (torch.randperm(COLUMNS) if is_reordered else torch.arange(COLUMNS)).int() // (COLUMNS // groups)
    scales = (torch.rand(ROWS, groups) * 0.02 + 0.001).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if is_symmetric else torch.randint_like(scales, 2**bits)
    linear = torch.nn.Linear(COLUMNS, ROWS, bias=False)
    linear.weight.data = (torch.randint(2**bits, (ROWS, COLUMNS)) - zeros[:, order]) * scales[:, order]
    arguments = (bits, group, is_symmetric, is_reordered, COLUMNS, ROWS)

    if settings["quant_method"] == "awq":
        module = AwqTorchLinear(*arguments)
        module.pack(linear, scales, zeros)
        stored = module.state_dict()
        weight = dequantize_gemm(module.qweight, module.qzeros, module.scales, bits, group)
    else:
        module, is_v1 = TorchLinear(*arguments), settings["checkpoint_format"] == "gptq"
        module.pack_original(linear, scales, zeros, order)
        if is_v1:
            convert_gptq_v2_to_v1_format_module(module, SimpleNamespace(bits=bits, pack_dtype=torch.int32))
        stored = {name: tensor.clone() for name, tensor in module.state_dict().items()}
        if is_v1:
            convert_gptq_v1_to_v2_format_module(module, bits, torch.int32)
        module.post_init()
        weight = module.to(getattr(torch, settings.get("loaded_in", "float16"))).dequantize_weight()
    torch.testing.assert_close(weight.T, linear.weight.to(weight.dtype))
    return {**stored, "dense": weight.T}


if __name__ == "__main__":
    torch.manual_seed(0)
    tensors = {f"{case}.{name}": part.contiguous() for case in CASES for name, part in layer(CASES[case]).items()}
    metadata = {"gptqmodel": gptqmodel.__version__, "cases": json.dumps(CASES)}
    save_file(tensors, Path(__file__).with_name("layers.safetensors"), metadata)
