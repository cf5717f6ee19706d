"""An adapter's config as checked data, and the kinds of adapter that cannot be merged."""

import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, ValidationError, field_validator

from workbench.errors import CheckpointError, ModelError, RecipeError
from workbench.recipe.limits import MAX_REGEXES
from workbench.recipe.matching import check_pattern, matches_regex
from workbench.storage.adapter import MERGEABLE_ADAPTERS
from workbench.storage.side_files import ADAPTER_CONFIG

MERGE_WITH_PEFT = "Merge it with peft's merge_and_unload(), and pass the merged model."
_COMPRESS_THE_BASE = "Compress its base model, and load the adapter onto the result."

_NOT_IN_THE_WEIGHTS = (
    *("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "ADAPTION_PROMPT", "CPT", "CARTRIDGE"),
    *("XLORA", "POLY"),
)
_DEPENDS_ON_THE_INPUT = {
    "alora_invocation_tokens": "an activated LoRA (aLoRA), which acts only after its invocation tokens",
    "arrow_config": "an Arrow adapter, which chooses among several LoRAs for each token",
}
_KNOWN_SWITCHES = ("use_dora", "use_rslora", "runtime_config", "eva_config")
_SETTINGS_OF_A_START = ("loftq_config", "corda_config", "astra_config", "lora_ga_config")
_STARTS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")

_Rank = Annotated[int, Field(ge=1, le=1 << 20)]


class Settings(BaseModel):
    """The entries of adapter_config.json that a merge depends on. The tensors say which layers are adapted."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    task_type: str | None = None
    auto_mapping: dict[str, Any] = {}
    r: _Rank = 8
    lora_alpha: FiniteFloat = 8
    rank_pattern: dict[str, _Rank] = Field(default={}, max_length=MAX_REGEXES)
    alpha_pattern: dict[str, FiniteFloat] = Field(default={}, max_length=MAX_REGEXES)
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: bool | str = True
    modules_to_save: list[str] = []
    target_parameters: list[str] = []
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] = []
    token_indices: list[NonNegativeInt] = []
    ensure_weight_tying: bool = False

    @field_validator("rank_pattern", "alpha_pattern")
    @classmethod
    def _are_patterns(cls, values: dict[str, Any]) -> dict[str, Any]:
        for key in values:
            check_pattern(_as_regex(key))
        return values

    def rank_and_scale(self, names: list[str]) -> tuple[int, float]:
        """Those of a layer, which has several `names` if transformers has renamed it."""
        rank = _first_match(self.rank_pattern, names, self.r)
        alpha = _first_match(self.alpha_pattern, names, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def tokens_of(self, module: str) -> list[int]:
        """The rows of a table that are trained."""
        indices = self.trainable_token_indices or self.token_indices
        if isinstance(indices, list):
            return indices
        # peft also saves the rows for a tied head, which the config does not name.
        of_tied_table = next(iter(indices.values()))
        return next((rows for target, rows in indices.items() if is_named(module, [target])), of_tied_table)


def is_named(name: str, targets: Iterable[str]) -> bool:
    """Whether one of a config's targets is the name, or its last parts."""
    return any(name == target or name.endswith(f".{target}") for target in targets)


def _as_regex(key: str) -> str:
    return rf"re:(.*\.)?({key})$"


def _first_match(values: Mapping[str, Any], names: list[str], default: Any) -> Any:
    try:
        return next((values[key] for name in names for key in values if matches_regex(_as_regex(key), name)), default)
    except RecipeError as error:
        raise CheckpointError(f"In the adapter's rank_pattern or alpha_pattern, {error}") from None


def read_settings(config: Mapping[str, Any], name: str) -> Settings:
    """Those of an adapter that is in files. It raises unless its merge can be computed from the base's files."""
    require_mergeable(config, name)
    try:
        settings = Settings.model_validate({key: value for key, value in config.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        fault = f"{first['loc'][0]}: {first['msg']}"
        raise CheckpointError(f"The {ADAPTER_CONFIG} of {name} is malformed ({fault}). Restore the file.") from None
    if isinstance(start := settings.init_lora_weights, str) and start.lower() not in _STARTS_THAT_KEEP_THE_BASE:
        raise ModelError(
            f"{name} began with init_lora_weights={start!r}, which changes the base's weights too, and those changes "
            "are not in its files. Load it with peft, and pass the PeftModel."
        )
    return settings


def require_mergeable(config: Mapping[str, Any], name: str) -> None:
    kind = getattr(config.get("peft_type"), "value", config.get("peft_type"))
    if not isinstance(kind, str):
        raise CheckpointError(f"{name} is an adapter whose {ADAPTER_CONFIG} has no peft_type. Restore the file.")
    if kind in _NOT_IN_THE_WEIGHTS:
        raise ModelError(f"{name} is of the kind {kind}, which no change of the weights can hold. {_COMPRESS_THE_BASE}")
    if kind not in MERGEABLE_ADAPTERS:
        raise ModelError(f"{name} is of the kind {kind}, and only LoRA can be read. {MERGE_WITH_PEFT}")
    for key, what in _DEPENDS_ON_THE_INPUT.items():
        if config.get(key):
            raise ModelError(f"{name} is {what}, so no change of the weights can hold it. {_COMPRESS_THE_BASE}")
    if config.get("layer_replication"):
        raise ModelError(f"{name} repeats blocks of its base (layer_replication). {_COMPRESS_THE_BASE}")
    # peft turns each variant of LoRA on with such a key, so one that it adds later is refused too.
    for key, value in config.items():
        is_variant = key.startswith("use_") or key.endswith("_config")
        if value and is_variant and key not in (*_KNOWN_SWITCHES, *_SETTINGS_OF_A_START):
            raise ModelError(f"{name} is a variant of LoRA ({key}) that cannot be read. {MERGE_WITH_PEFT}")
