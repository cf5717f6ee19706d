"""`python -m benchmarks.checkpoint_jobs JOB SOURCE OUTPUT BASE` is one measured process of the checkpoint benchmark.

A job imports what it needs and returns the work, because it may run in a peer's environment. The last line printed
is JSON: the seconds that the work alone took, and the peak RSS that it added.
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from benchmarks.stopwatch import RSS_UNIT

Work = Callable[[], object]
SAVED_SHARD = "200MB"


def _offloaded(source: Path, output: Path) -> Any:
    from transformers import AutoModelForCausalLM

    places = dict.fromkeys(["model.embed_tokens", "model.layers", "lm_head"], "disk")
    places |= dict.fromkeys(["model.norm", "model.rotary_emb"], "cpu")
    return AutoModelForCausalLM.from_pretrained(source, device_map=places, offload_folder=output.with_name("offload"))


def save(source: Path, output: Path, base: Path) -> Work:
    import workbench as wb

    model = _offloaded(source, output)
    return lambda: wb.save(model, output, max_shard_size=SAVED_SHARD)


def save_pretrained(source: Path, output: Path, base: Path) -> Work:
    model = _offloaded(source, output)
    return lambda: model.save_pretrained(output, max_shard_size=SAVED_SHARD)


def decompress(source: Path, output: Path, base: Path) -> Work:
    from workbench import decompress

    return lambda: decompress(source, output)


def model_compressor(source: Path, output: Path, base: Path) -> Work:
    """Decompress into a base model, as compressed-tensors 0.14 does."""
    from compressed_tensors.compressors import ModelCompressor
    from transformers import AutoModelForCausalLM

    def work() -> None:
        model = AutoModelForCausalLM.from_pretrained(base, dtype="auto")
        ModelCompressor.from_pretrained(str(source)).decompress(model_path=str(source), model=model)
        _save_weights(model, output)

    return work


def from_pretrained(source: Path, output: Path, base: Path) -> Work:
    import compressed_tensors  # noqa: F401 (So that importing it is no part of the work.)
    from transformers import AutoModelForCausalLM, CompressedTensorsConfig

    def work() -> None:
        is_early = version("transformers").startswith("4.")
        expanded = CompressedTensorsConfig(**{"run_compressed": False} if is_early else {"dequantize": True})
        _save_weights(AutoModelForCausalLM.from_pretrained(source, dtype="auto", quantization_config=expanded), output)

    return work


def convert_checkpoint(source: Path, output: Path, base: Path) -> Work:
    """Use compressed-tensors' own file-to-file converter."""
    from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer, convert_checkpoint

    return lambda: convert_checkpoint(source, output, CompressedTensorsDequantizer(source), device="cpu")


def _save_weights(model: Any, output: Path) -> None:
    """Save the weights alone, without leftover scales or a tied head."""
    from safetensors.torch import save_file

    output.mkdir()
    weights = {name: tensor.detach() for name, tensor in model.named_parameters() if name.endswith(".weight")}
    save_file(weights, output / "model.safetensors")


JOBS = (save, save_pretrained, decompress, model_compressor, from_pretrained, convert_checkpoint)


def main(name: str, *folders: str) -> None:
    work = next(job for job in JOBS if job.__name__ == name)(*map(Path, folders))
    # Reset the peak RSS. Only Linux can, so elsewhere a peak reached while loading counts as part of the work.
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    resident, start = psutil.Process().memory_info().rss, time.perf_counter()
    work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT
    print("\n" + json.dumps({"work_seconds": time.perf_counter() - start, "added_bytes": peak - resident}))


if __name__ == "__main__":
    main(*sys.argv[1:])
