"""The model card of a compressed checkpoint. The source's card describes other weights, and is kept beside it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from workbench.checkpoint.hub import is_repo_id
from workbench.checkpoint.names import BASE_CARD, CARD
from workbench.engine.planning.course import Course
from workbench.engine.planning.plan import Plan
from workbench.engine.record import StageResult
from workbench.quality.evaluate import Quality
from workbench.units import counted

_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_MARK = "Compressed with Workbench"


def write_card(folder: Path, plan: Plan, quality: Quality | None, stages: Sequence[StageResult] = ()) -> None:
    card, base = folder / CARD, folder / BASE_CARD
    if card.is_file() and not base.exists() and _MARK.encode() not in card.read_bytes():
        card.rename(base)
    source = plan.skeleton.checkpoint.name
    on_hub = is_repo_id(source) and "/" in source and not Path(source).exists()
    metadata = {**_inherited(base), "library_name": "transformers"}
    metadata |= {"base_model": source} if on_hub else {}
    metadata |= {"tags": ["compressed-tensors"]} if "quantization_config" in plan.output.config else {}

    lines = [f"- {stage.name}: {stage.description}" for stage in stages]
    lines += [f"- {counted(count, 'layer')}: {kind}" for kind, count in plan.treatments()]
    data = plan.data if plan.data and plan.data.rows_used else None
    calibration = f"{data.line()} (fingerprint {data.fingerprint})" if data else "none"
    lines.append(f"- {'Training data' if stages else 'Calibration'}: {calibration}")
    if quality:
        other = f"the teacher, {Path(plan.teacher.name).name}" if isinstance(plan, Course) else "the original"
        lines.append(
            f"- Against {other}, on {quality.tokens:,} held-out tokens from {quality.text}: "
            f"KL divergence {quality.kl:.4f}, perplexity {quality.base_perplexity:.2f} to {quality.perplexity:.2f}, "
            f"the same top token {quality.top1:.1%} of the time"
        )
    else:
        lines.append("- Quality was not measured")
    if any(layer.quantization and layer.quantization.signed for layer in plan.steps.active):
        lines.append("- Some weight scales are negative, so a converter must not assume that they are all positive")
    if plan.options.sparse_format:
        lines.append("- Stored with bitmasks: open it with `workbench.load` or `workbench.decompress`")
    parts = [
        f"---\n{yaml.safe_dump(metadata, allow_unicode=True)}---",
        f"# {Path(source).name}, compressed",
        f"{_MARK}." + (f" The original's card is [{BASE_CARD}]({BASE_CARD})." if base.is_file() else ""),
        "\n".join(lines),
        f"```yaml\n{plan.recipe.to_yaml().strip()}\n```",
    ]
    card.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _inherited(card: Path) -> dict[str, Any]:
    text = card.read_text(encoding="utf-8-sig", errors="replace") if card.is_file() else ""
    header = re.match(r"---\n(.*?)\n---", text, re.DOTALL)
    try:
        metadata = yaml.safe_load(header[1]) if header else None
    except yaml.YAMLError:
        return {}
    return {key: metadata[key] for key in _INHERITED if key in metadata} if isinstance(metadata, dict) else {}
