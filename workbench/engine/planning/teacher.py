"""The model that a training learns from, and that its result is measured against."""

from dataclasses import dataclass
from typing import Any

from workbench.engine.options import Options
from workbench.engine.original import original_of
from workbench.engine.planning.survey import Survey, inspect
from workbench.errors import ModelError, WorkbenchError


@dataclass(frozen=True)
class Teacher:
    survey: Survey
    source: Any = None
    """A Hub id, a folder or a loaded model; None for the model that is being trained, as it was given."""
    revision: str | None = None

    @property
    def name(self) -> str:
        return self.survey.skeleton.checkpoint.name


def find_teacher(student: Survey, options: Options, distills: bool) -> Teacher:
    """The one that is named; or else, to distil from, the model that the student was compressed from."""
    source, revision = options.teacher, None
    if source is None and distills and (original := original_of(student.skeleton.checkpoint)):
        source, revision = original.name, original.revision
    if source is None or (isinstance(source, str) and source in ("self", "disable")):
        return Teacher(student)
    try:
        survey = inspect(source, revision=revision, trust_remote_code=options.trust_remote_code)
    except WorkbenchError as error:
        if options.teacher is not None:
            raise ModelError(f"distill_teacher: {error}") from error
        raise ModelError(
            f"This model was compressed from {source}, which would be its teacher, but cannot be opened: {error} "
            "Name the original with distill_teacher (--teacher)."
        ) from error
    teacher = Teacher(survey, source, revision)
    require_same(student, teacher, "vocab_size", "Choose one with the same tokenizer.")
    return teacher


def require_same(student: Survey, teacher: Teacher, size: str, remedy: str) -> None:
    own, other = (getattr(x.skeleton.model.config.get_text_config(), size) for x in (student, teacher.survey))
    if own != other:
        raise ModelError(f"The teacher {teacher.name} has a {size} of {other:,}, and the model {own:,}. {remedy}")
