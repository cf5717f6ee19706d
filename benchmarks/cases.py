"""The cases of the compression benchmark. The peer is llm-compressor, whose recipes are in `benchmarks.peer`."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.measure import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Case:
    title: str
    preset: str
    sides: tuple[str, ...] = ("ours",)
    """Our runs: at the default effort, at another, or calibrated on the built-in set."""
    peer_venv: str = "current"
    is_routine: bool = True

    @property
    def peer_python(self) -> Path:
        return ROOT / ".venv-peers" / self.peer_venv / "bin" / "python"


SIDES = {
    "ours": "workbench",
    "ours-fast": "workbench, fast",
    "ours-best": "workbench, best",
    "ours-built-in": "workbench, built-in set",
}
CASES = {
    "gptq": Case("int4", "w4a16", tuple(SIDES)),
    "gptq3": Case("int3", "w3a16", ("ours-best",)),
    "autoround": Case("int4, against AutoRound", "w4a16", ("ours-best",), is_routine=False),
    "awq": Case("asymmetric int4 by AWQ", "w4a16-awq"),
    "w8a8": Case("W8A8", "w8a8"),
    "sparsegpt": Case("2:4", "sparse-2of4", ("ours", "ours-best"), peer_venv="pruning"),
}
