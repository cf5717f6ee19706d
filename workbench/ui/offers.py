"""The presets and the schemes that the widget offers for each runtime. Nothing here loads torch."""

import re

from workbench.planning.runtimes import PRESETS, RUNTIMES
from workbench.recipe.draft import Step
from workbench.recipe.schemes import BLOCK_SCHEMES, USUAL_SCHEMES, runtime_of_scheme
from workbench.recipe.sources import Preset, presets


def runtime_of(step: Step) -> str | None:
    """Return the runtime that a step's scheme of GGUF or MLX is for."""
    scheme = step.settings.get("scheme")
    names = (str(name).upper() for name in (scheme if isinstance(scheme, dict) else [scheme]))
    return next(filter(None, map(runtime_of_scheme, names)), None)


def presets_for(runtime: str | None) -> list[Preset]:
    """Return those that the runtime reads, the usual one first. Without a runtime, that is all of them."""
    if not isinstance(runtime, str) or runtime not in RUNTIMES:
        return list(presets().values())
    own_format = runtime if runtime in PRESETS else None

    def is_read(preset: Preset) -> bool:
        widths = map(int, re.findall(r"(?:scheme: W|num_bits: )(\d)", preset.text))
        return runtime_of_scheme(preset.name.upper()) == own_format and all(x in RUNTIMES[runtime] for x in widths)

    return list(filter(is_read, presets().values()))


def schemes_for(runtime: str | None) -> tuple[str, ...]:
    return BLOCK_SCHEMES.get(runtime or "", USUAL_SCHEMES)
