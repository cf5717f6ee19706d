"""Why a program would not read a checkpoint rightly."""

from dataclasses import dataclass

from workbench.engine.planning.steps import LayerPlan
from workbench.errors import Notice


@dataclass(frozen=True)
class Obstacle:
    what: str
    remedy: str = ""
    plan: LayerPlan | None = None
    setting: str | None = None
    """The one to change, in the step that quantizes `plan`."""
    is_certain: bool = True
    """False where it depends on the GPU, or is not known."""

    def warning(self, consequence: str = "") -> Notice:
        step = self.plan.quantization.step if self.plan and self.plan.quantization else None
        message = " ".join(f"{part}." for part in (self.what, consequence or self.remedy) if part)
        return Notice("warning", message, step, None if step is None else self.setting)
