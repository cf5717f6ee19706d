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
    """Our runs: at the default effort, at another, of a second recipe, or calibrated on the built-in set."""
    peer_venv: str = "current"
    is_routine: bool = True

    @property
    def peer_python(self) -> Path:
        return ROOT / ".venv-peers" / self.peer_venv / "bin" / "python"


SECOND_RECIPES = {
    "ours-again": "GPTQModifier: {scheme: W4A16_ASYM, ignore: [lm_head]}",
    "ours-one-layer": """
GPTQModifier:
  scheme: {W4A16: [Linear], W8A16: ['re:.*[.]0[.]mlp[.]down_proj$']}
  ignore: [lm_head]
""",
}
"""These runs find in the cache what the default effort's has left."""
SIDES = {
    "ours": "workbench",
    "ours-again": "workbench, then asymmetric",
    "ours-one-layer": "workbench, then one layer changed",
    "ours-fast": "workbench, fast",
    "ours-best": "workbench, best",
    "ours-max": "workbench, max",
    "ours-built-in": "workbench, built-in set",
}
CASES = {
    "gptq": Case("int4", "w4a16", tuple(SIDES)),
    "gptq3": Case("int3", "w3a16", ("ours-best", "ours-max")),
    "gptq2": Case("int2, groups of 32", "w2a16", ("ours-max",), is_routine=False),
    "autoround": Case("int4, against AutoRound", "w4a16", ("ours-best",), is_routine=False),
    "awq": Case("asymmetric int4 by AWQ", "w4a16-awq"),
    "w8a8": Case("W8A8", "w8a8"),
    "sparsegpt": Case("2:4", "sparse-2of4", ("ours", "ours-best"), peer_venv="pruning"),
}
