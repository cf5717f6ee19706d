"""Random-weight Llama checkpoints in bf16 or FP8, made offline, for measuring time and memory at real sizes."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig

from benchmarks.measure import BenchmarkError
from tests.tokenizer import tiny_tokenizer


@dataclass(frozen=True)
class Shape:
    width: int
    mlp_width: int
    blocks: int
    heads: int
    kv_heads: int
    vocabulary: int = 49_152
    context: int = 2048
    tied: bool = False


SHAPES = {
    "tiny": Shape(width=128, mlp_width=384, blocks=4, heads=4, kv_heads=2, tied=True),
    "1b": Shape(width=2048, mlp_width=5632, blocks=22, heads=32, kv_heads=4),
    "8b": Shape(width=4096, mlp_width=14_336, blocks=32, heads=32, kv_heads=8, vocabulary=128_256, context=131_072),
}
_BLOCK = 128
_FP8_SETTINGS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [_BLOCK, _BLOCK]}


def write(
    shape: str,
    folder: Path,
    *,
    blocks: int | None = None,
    tied: bool = False,
    seed: int = 0,
    device: str = "cpu",
    fp8: bool = False,
) -> int:
    """Write a checkpoint with a byte-level tokenizer into a new or empty folder; return its bytes of tensor data.

    The embedding, each block, the last norm and the head get a shard each, and only one is in memory at a time. The
    numbers are drawn on `device`. With `fp8`, the blocks' matrices are FP8 codes with block scales, as DeepSeek's are.
    """
    if blocks is not None and blocks < 1:
        raise BenchmarkError(f"A model needs at least one block, not {blocks}.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BenchmarkError(f"{folder} is in the way: name a new or empty folder.")
    size = SHAPES[shape]
    tokenizer = tiny_tokenizer()
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
        hidden_size=size.width,
        intermediate_size=size.mlp_width,
        num_hidden_layers=blocks or size.blocks,
        num_attention_heads=size.heads,
        num_key_value_heads=size.kv_heads,
        vocab_size=size.vocabulary,
        max_position_embeddings=size.context,
        tie_word_embeddings=tied or size.tied,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    if fp8:
        config.quantization_config = _FP8_SETTINGS
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    generator = torch.Generator(device).manual_seed(seed)
    shards = list(_shards(config))
    files, total = {}, 0
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        tensors = {f"{module}.weight": _draw(dimensions, generator) for module, dimensions in shard.items()}
        if fp8:
            for name in [name for name in tensors if name.endswith("_proj.weight")]:
                tensors[name], tensors[f"{name}_scale_inv"] = _in_fp8(tensors[name])
        save_file(tensors, folder / file, metadata={"format": "pt"})
        files.update(dict.fromkeys(tensors, file))
        total += sum(tensor.nbytes for tensor in tensors.values())
        del tensors
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return total


def write_adapter(base: Path, folder: Path, rank: int = 16) -> None:
    """Write a random LoRA adapter for every matrix in the blocks of a checkpoint from `write`."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for shard in _shards(LlamaConfig.from_pretrained(base)):
        for module in (module for module in shard if module.endswith("_proj")):
            rows, columns = shard[module]
            tensors[f"base_model.model.{module}.lora_A.weight"] = _draw((rank, columns), generator).float()
            tensors[f"base_model.model.{module}.lora_B.weight"] = _draw((rows, rank), generator).float()
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 2 * rank}
    settings |= {"target_modules": "all-linear", "base_model_name_or_path": str(base.resolve())}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def _shards(config: LlamaConfig) -> Iterator[dict[str, tuple[int, ...]]]:
    """Yield each shard's modules and the dimensions of their weights."""
    width, mlp_width = config.hidden_size, config.intermediate_size
    kv_width = config.num_key_value_heads * config.head_dim
    block = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv_width, width),
        "self_attn.v_proj": (kv_width, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (mlp_width, width),
        "mlp.up_proj": (mlp_width, width),
        "mlp.down_proj": (width, mlp_width),
    }
    yield {"model.embed_tokens": (config.vocab_size, width)}
    for index in range(config.num_hidden_layers):
        yield {f"model.layers.{index}.{module}": dimensions for module, dimensions in block.items()}
    yield {"model.norm": (width,)}
    if not config.tie_word_embeddings:
        yield {"lm_head": (config.vocab_size, width)}


def _draw(dimensions: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    noise = torch.randn(dimensions, generator=generator, device=generator.device).mul_(0.02)
    is_norm = len(dimensions) == 1
    return (noise + 1 if is_norm else noise).bfloat16().cpu()


def _in_fp8(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the codes and the scales. The last row of blocks may be cut short."""
    codes, scales = [], []
    for band in weight.split(_BLOCK):
        blocks = band.float().unflatten(1, (-1, _BLOCK))
        scales.append(blocks.abs().amax((0, 2)) / torch.finfo(torch.float8_e4m3fn).max)
        codes.append((blocks / scales[-1][:, None]).flatten(1).to(torch.float8_e4m3fn))
    return torch.cat(codes), torch.stack(scales)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.synthetic", description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--blocks", type=int, help="depth, instead of the shape's own")
    parser.add_argument("--tied", action="store_true", help="tie the head to the embedding (tiny always is)")
    parser.add_argument("--fp8", action="store_true", help="store the blocks' matrices as FP8 with block scales")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        total = write(args.shape, args.folder, blocks=args.blocks, tied=args.tied, seed=args.seed, fp8=args.fp8)
    except BenchmarkError as error:
        parser.error(str(error))
    print(f"Wrote {total:,} bytes of weights to {args.folder}")


if __name__ == "__main__":
    main()
