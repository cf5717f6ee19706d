"""KL divergence of saved checkpoints from their base model, measured with stock transformers alone.

Nothing here imports the workbench, so both sides of a comparison are scored by the same neutral reader.
"""

import argparse
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from benchmarks import texts
from benchmarks.cases import MODEL
from benchmarks.measure import BenchmarkError, positive

WINDOWS = 12


class Scorer:
    """Runs the base once, on first use, and keeps its predictions: 4 bytes per token per vocabulary entry."""

    def __init__(self, base: str, files: Sequence[Path], windows: int = WINDOWS) -> None:
        if len({file.stem for file in files}) < len(files):
            raise BenchmarkError("Scores are labelled by file name, so the texts need different names.")
        tokenizer = AutoTokenizer.from_pretrained(base)
        self._base = base
        self._rows = {file.stem: torch.tensor(texts.first_samples(file, tokenizer, windows)) for file in files}

    def kl(self, checkpoint: Path) -> dict[str, float]:
        """For each text, the mean of KL(base || checkpoint) in nats per token."""
        expected = self._expected
        model = _load(str(checkpoint))
        scores = {}
        for name, rows in self._rows.items():
            total = sum(
                torch.nn.functional.kl_div(_predict(model, row), target, reduction="batchmean", log_target=True).item()
                for row, target in zip(rows, expected[name], strict=True)
            )
            scores[name] = total / len(rows)
        return scores

    @cached_property
    def _expected(self) -> dict[str, list[torch.Tensor]]:
        model = _load(self._base)
        return {name: [_predict(model, row) for row in rows] for name, rows in self._rows.items()}


def weight_bytes(checkpoint: Path) -> int:
    return sum(shard.stat().st_size for shard in checkpoint.glob("*.safetensors"))


def _load(source: str) -> PreTrainedModel:
    try:
        model, loading = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    except (OSError, ValueError) as error:
        raise BenchmarkError(f"transformers cannot load {source}: {error}") from error
    if stray := sorted({*loading["missing_keys"], *loading["unexpected_keys"]}):
        raise BenchmarkError(f"{source} has {len(stray)} missing or unexpected tensors, such as {stray[0]}.")
    return model


@torch.no_grad()
def _predict(model: PreTrainedModel, row: torch.Tensor) -> torch.Tensor:
    """Log-probabilities, tokens by vocabulary."""
    return torch.log_softmax(model(row.unsqueeze(0), use_cache=False).logits.squeeze(0), dim=-1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.score", description=__doc__)
    parser.add_argument("checkpoints", type=Path, nargs="+")
    parser.add_argument("--base", default=MODEL)
    parser.add_argument("--text", type=Path, nargs="+", action="extend", required=True, metavar="FILE")
    parser.add_argument("--windows", type=positive, default=WINDOWS, help=f"rows of {texts.WINDOW} tokens per text")
    args = parser.parse_args()
    try:
        scorer = Scorer(args.base, args.text, args.windows)
        for folder in args.checkpoints:
            kl = {name: round(value, 5) for name, value in scorer.kl(folder).items()}
            print(json.dumps({"checkpoint": str(folder), "bytes": weight_bytes(folder), "kl": kl}), flush=True)
    except BenchmarkError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
