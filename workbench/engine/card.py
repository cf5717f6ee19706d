"""The model card of a compressed checkpoint. The source's card describes other weights, and is kept beside it."""

import re
from collections.abc import Sequence
from pathlib import Path

import yaml

from workbench.checkpoint.local_paths import is_local
from workbench.checkpoint.model_card import card_metadata
from workbench.checkpoint.names import BASE_CARD, CARD, RUN_FILES
from workbench.checkpoint.side_files import content_of
from workbench.engine.outputs import BASE_CARD_LINK, Inputs
from workbench.engine.planning.course import Course
from workbench.engine.planning.plan import Plan
from workbench.engine.private import last_name
from workbench.engine.record import StageResult
from workbench.quality.evaluate import Quality
from workbench.units import counted

_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_MARK = "Compressed with Workbench"
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\w+:|//)|(?<=www)\.")


def described_by(inputs: Inputs) -> list[str]:
    """The files in which a run will describe itself, and the one to which it will move the source's card."""
    is_moved = CARD in inputs.files and BASE_CARD not in inputs.files and not _is_ours(inputs.files[CARD])
    return [*RUN_FILES, CARD, *[BASE_CARD] * is_moved]


def _is_ours(card: bytes | Path) -> bool:
    return _MARK.encode() in content_of(card)


def write_card(folder: Path, plan: Plan, quality: Quality | None, stages: Sequence[StageResult] = ()) -> None:
    card, base = folder / CARD, folder / BASE_CARD
    if card.is_file() and not base.exists() and not _is_ours(card):
        card.rename(base)
    source = plan.skeleton.checkpoint.name
    on_hub, stated = "/" in source and not is_local(source), card_metadata(base)
    metadata = {key: stated[key] for key in _INHERITED if key in stated} | {"library_name": "transformers"}
    metadata |= {"base_model": source} if on_hub else {}
    metadata |= {"tags": ["compressed-tensors"]} if "quantization_config" in plan.output.config else {}

    lines = [f"- {stage.name}: {stage.description}" for stage in stages]
    lines += [f"- {counted(count, 'layer')}: {kind}" for kind, count in plan.treatments()]
    data = plan.data if plan.data and plan.data.rows_used else None
    calibration = f"{data.line()} (fingerprint {data.fingerprint})" if data else "none"
    lines.append(f"- {'Training data' if stages else 'Calibration'}: {calibration}")
    if quality:
        other = f"the teacher, {last_name(plan.teacher.name)}" if isinstance(plan, Course) else "the original"
        lines.append(
            f"- Against {other}, on {quality.tokens:,} held-out tokens from {quality.text}: "
            f"KL divergence {quality.kl:.4f}, perplexity {quality.base_perplexity:.2f} to {quality.perplexity:.2f}, "
            f"the same top token {quality.top1:.1%} of the time"
        )
    else:
        lines.append("- Quality was not measured")
    lines += [f"- {label}: {fact}" for label, fact in plan.readers.facts()]
    lines = [_as_text(line) for line in lines]
    if any(layer.quantization and layer.quantization.signed for layer in plan.steps.active):
        lines.append("- Some weight scales are negative, so a converter must not assume that they are all positive")
    if plan.options.sparse_format:
        lines.append("- Stored with bitmasks: open it with `workbench.load` or `workbench.decompress`")
    recipe = plan.recipe.to_yaml().strip()
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", recipe)))
    parts = [
        f"---\n{yaml.safe_dump(metadata, allow_unicode=True)}---",
        f"# {_as_text(last_name(source))}, compressed",
        f"{_MARK}." + BASE_CARD_LINK * base.is_file(),
        "\n".join(lines),
        f"{fence}yaml\n{recipe}\n{fence}",
    ]
    card.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _as_text(text: str) -> str:
    """One line of Markdown that shows as it is written. Names of folders, files and stages are the user's."""
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", " ".join(text.splitlines()))
