"""The runtimes that an output can be made for. It needs no torch, so views can import it at once."""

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


def require_runtime(runtime: object) -> None:
    if not isinstance(runtime, str) or runtime not in RUNTIMES:
        known = ", ".join(map(repr, RUNTIMES))
        raise WorkbenchError(f"runtime={runtime!r} is unknown.{suggest(str(runtime), RUNTIMES)} Use one of {known}.")
