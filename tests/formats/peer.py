"""The peers' side of test_peers.py. Runs in a peer's environment, so it imports nothing of ours.

`write FOLDER...` has llm-compressor save the case that each folder is named after. `read FOLDER...` leaves the weights
that the peer makes of each folder in FOLDER.pt. The dense model is in the folder "base" beside them.
"""

import json
import sys
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

import torch
from compressed_tensors.compressors import ModelCompressor
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from tests.tiny import tiny_model, token_rows
from tests.tokenizer import tiny_tokenizer

HAS_BITMASKS = version("compressed-tensors") == "0.14.0.1"
UNPRUNED = "model.layers.0.self_attn.q_proj"
WEIGHTS = {
    "int3": {"num_bits": 3, "strategy": "group", "group_size": 32},
    "int6-asymmetric": {"num_bits": 6, "strategy": "group", "group_size": 32, "symmetric": False},
    "g_idx": {"num_bits": 4, "strategy": "group", "group_size": 32, "actorder": "group"},
}


def recipe_for(scheme):
    from llmcompressor.modifiers.quantization import QuantizationModifier

    if scheme == "g_idx":
        from llmcompressor.modifiers.quantization import GPTQModifier

        groups = {"group_0": {"targets": ["Linear"], "weights": WEIGHTS[scheme]}}
        return GPTQModifier(config_groups=groups, ignore=["lm_head"], actorder="group")
    if scheme in WEIGHTS:
        groups = {"group_0": {"targets": ["Linear"], "weights": WEIGHTS[scheme]}}
        return QuantizationModifier(config_groups=groups, ignore=["lm_head"])
    if scheme == "table":
        return QuantizationModifier(scheme="W4A16", targets=["Linear", "Embedding"], ignore=["lm_head"])
    if scheme == "cache":
        cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
        return QuantizationModifier(scheme="FP8", targets=["Linear"], ignore=["lm_head"], kv_cache_scheme=cache)
    return QuantizationModifier(scheme=scheme, targets=["Linear"], ignore=["lm_head"])


def prune(model, layout):
    for name, module in model.named_modules():
        if name.endswith("_proj") and name != UNPRUNED:
            groups = module.weight.data.view(-1, 4 if layout == "sparse-24-bitmask" else 16)
            groups.scatter_(1, groups.abs().argsort(1)[:, : groups.shape[1] // 2], 0)


def write(folder):
    """A case is a scheme or "plain", and then perhaps "+" and a bitmask format."""
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.transformers.compression.compressed_tensors_utils import modify_save_pretrained

    scheme, _, layout = folder.name.partition("+")
    if not (base := folder.with_name("base")).exists():
        sizes = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "num_hidden_layers": 1}
        tiny_model(dtype=torch.bfloat16, tie_word_embeddings=False, **sizes).save_pretrained(base)
        tiny_tokenizer().save_pretrained(base)
    model, options = AutoModelForCausalLM.from_pretrained(base, dtype="auto"), {}
    if layout:
        from compressed_tensors.config import SparsityCompressionConfig

        prune(model, layout)
        structure = "2:4" if layout == "sparse-24-bitmask" else "unstructured"
        options["sparsity_config"] = SparsityCompressionConfig.load_from_registry(
            layout, sparsity_structure=structure, targets=["Linear"], ignore=["lm_head", UNPRUNED]
        )
    if scheme != "plain":
        rows = Dataset.from_list([row | {"attention_mask": [1] * 48} for row in token_rows(4)])
        # 0.10's pipeline for schemes without calibration refuses a machine without a GPU.
        pipeline = "sequential" if HAS_BITMASKS else "independent"
        oneshot(model=model, recipe=recipe_for(scheme), dataset=rows, num_calibration_samples=4, pipeline=pipeline)
    modify_save_pretrained(model)
    model.save_pretrained(folder, max_shard_size="150KB", **options)


def read(folder):
    """transformers cannot load sparse-bitmask even with 0.14, so that release's two compressors are run in turn."""
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    if (config.get("sparsity_config") or {}).get("format") == "sparse-bitmask":
        compressor = ModelCompressor.from_pretrained(str(folder))
        state = dict(compressor.sparsity_compressor.decompress(str(folder)))
        for codes in (compressor.quantization_compressor or {}).values():
            (scheme,) = compressor.quantization_config.config_groups.values()
            layers = dict(codes.decompress(state, names_to_scheme=defaultdict(lambda scheme=scheme: scheme)))
            state |= {f"{key}.weight": parts["weight"] for key, parts in layers.items()}
    elif HAS_BITMASKS and not config.get("sparsity_config"):
        model = AutoModelForCausalLM.from_pretrained(folder.with_name("base"), dtype="auto")
        ModelCompressor.from_pretrained(str(folder)).decompress(model_path=str(folder), model=model)
        state = model.state_dict()
    else:
        options = {} if HAS_BITMASKS else {"quantization_config": CompressedTensorsConfig(dequantize=True)}
        state = AutoModelForCausalLM.from_pretrained(folder, dtype="auto", **options).state_dict()
    torch.save({name: tensor.detach() for name, tensor in state.items() if name.endswith(".weight")}, f"{folder}.pt")


def main(action, *folders):
    for folder in map(Path, folders):
        {"write": write, "read": read}[action](folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
