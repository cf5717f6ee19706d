"""llmcompressor's side of a case. Runs in the peer's own environment, and prints the peer's version last.

Each recipe imports its own modifiers, because no single release has them all.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

# The largest usual group size that divides SmolLM2's width of 576, and so the one that our presets choose.
GROUP_SIZE = 64


def _int4(**weights: Any) -> dict[str, Any]:
    grid = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP_SIZE}
    return {"group_0": {"targets": ["Linear"], "weights": grid | weights}}


def gptq(bits: int = 4, group_size: int = GROUP_SIZE) -> list[Any]:
    """`imatrix_mse` roughly halves the KL of the default observer; `strict` forbids its silent fallback."""
    from llmcompressor.modifiers.gptq import GPTQModifier

    groups = _int4(
        num_bits=bits, group_size=group_size, symmetric=True, observer="imatrix_mse", observer_kwargs={"strict": True}
    )
    return [GPTQModifier(config_groups=groups, ignore=["lm_head"])]


def autoround() -> list[Any]:
    from llmcompressor.modifiers.autoround import AutoRoundModifier

    return [AutoRoundModifier(config_groups=_int4(symmetric=True), ignore=["lm_head"], iters=200)]


def awq() -> list[Any]:
    """The peer's own example, with the group size changed."""
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier
    from llmcompressor.pipelines.cache import IntermediatesCache

    # 0.15.0 pins its cached inputs for copying to a GPU, and crashes there without one. No result depends on it.
    IntermediatesCache.pin_memory = lambda *_: None
    return [
        AWQModifier(duo_scaling="both"),
        QuantizationModifier(config_groups=_int4(symmetric=False), ignore=["lm_head"]),
    ]


def w8a8() -> list[Any]:
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

    return [
        SmoothQuantModifier(smoothing_strength=0.8),
        GPTQModifier(scheme="W8A8", targets=["Linear"], ignore=["lm_head"]),
    ]


def sparsegpt() -> list[Any]:
    from llmcompressor.modifiers.pruning import SparseGPTModifier

    return [SparseGPTModifier(sparsity=0.5, mask_structure="2:4", targets=["Linear"], ignore=["re:.*lm_head"])]


RECIPES: dict[str, Callable[[], list[Any]]] = {
    "gptq": gptq,
    "gptq3": partial(gptq, bits=3),
    "gptq2": partial(gptq, bits=2, group_size=32),
    "autoround": autoround,
    "awq": awq,
    "w8a8": w8a8,
    "sparsegpt": sparsegpt,
}


def compress(case: str, source: Path, rows: list[list[int]], dtype: str, output: Path) -> None:
    from datasets import Dataset
    from llmcompressor import oneshot
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained(source)
    oneshot(
        model=model,
        processor=tokenizer,
        recipe=RECIPES[case](),
        dataset=Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}),
        num_calibration_samples=len(rows),
        max_seq_length=len(rows[0]),
        shuffle_calibration_samples=False,
    )
    # Current transformers cannot read a bitmask checkpoint, so pruned weights are saved with their zeros.
    model.save_pretrained(output, save_compressed=case != "sparsegpt")
    tokenizer.save_pretrained(output)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peer", description=__doc__)
    parser.add_argument("case", choices=RECIPES)
    parser.add_argument("model", type=Path)
    parser.add_argument("rows", type=Path, help="a JSON list of rows of token ids")
    parser.add_argument("dtype", choices=["bfloat16", "float32"])
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    compress(args.case, args.model, json.loads(args.rows.read_text()), args.dtype, args.output)
    print(f"\nllmcompressor {version('llmcompressor')}")


if __name__ == "__main__":
    main()
