"""The runtimes that an output can be made for. It needs no torch, so views can import it at once."""

from collections.abc import Mapping

from workbench.errors import WorkbenchError, suggest

WIDTHS = (2, 3, 4, 5, 6, 7, 8)
RUNTIMES: dict[str, tuple[int, ...]] = {"vllm": (4, 8), "sglang": (4, 8), "transformers": WIDTHS, "workbench": WIDTHS}
RUNTIMES |= dict.fromkeys(("llama.cpp", "mlx"), (2, 3, 4, 5, 6, 8))
"""The widths of integer weights that each runtime loads, in bits."""
TITLES = {"vllm": "vLLM", "sglang": "SGLang", "transformers": "transformers", "workbench": "Workbench"}
TITLES |= {"llama.cpp": "llama.cpp", "mlx": "MLX"}
PRESETS = {"llama.cpp": "q4_k_m", "mlx": "mlx_4bit"}
"""The usual preset of each runtime that has a format of its own."""
SERVERS = ("vllm", "sglang")
_OF_SERVERS = {"float16": 16, "bfloat16": 16, "fp8": 8, "fp8_e4m3": 8, "fp8_e5m2": 8}
_OF_GGML = {"q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5, "iq4_nl": 4.5}
CACHE_TYPES: dict[str, Mapping[str, float]] = {
    **dict.fromkeys(SERVERS, _OF_SERVERS),
    **{name: {"fp8": 8} for name in ("transformers", "workbench")},
    "llama.cpp": {"f32": 32, "f16": 16, "bf16": 16, **_OF_GGML},
    "mlx": {"int8": 8.5, "int4": 4.5},
}
"""What each runtime can be told to keep its KV cache in, with the bits for each number, scales included."""


def require_runtime(runtime: object) -> None:
    if not isinstance(runtime, str) or runtime not in RUNTIMES:
        known = ", ".join(map(repr, RUNTIMES))
        raise WorkbenchError(f"runtime={runtime!r} is unknown.{suggest(str(runtime), RUNTIMES)} Use one of {known}.")
