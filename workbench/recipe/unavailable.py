"""The steps and other names of llm-compressor that Workbench does not have, each with a remedy."""

from workbench.errors import WorkbenchError

LEGACY = "It belongs to the quantization that preceded compressed-tensors; use 'scheme' or 'config_groups'."
_ROTATION = "SpinQuantModifier has the rotations that can be folded into the weights."
_EXPERTS = "REAPPruningModifier removes whole experts."
_RATE = "Set learning_rate and lr_scheduler_type on the step that trains."
UNAVAILABLE_STEPS = {
    "QuIPModifier": _ROTATION,
    "TransformModifier": _ROTATION,
    "REAPModifier": _EXPERTS,
    "MoNePruningModifier": _EXPERTS,
    "QADModifier": "Write LogitDistillationModifier after a step that quantizes.",
    "LegacyQuantizationModifier": LEGACY,
    "GMPruningModifier": "MagnitudePruningModifier takes the same schedule.",
    "GlobalMagnitudePruningModifier": "MagnitudePruningModifier prunes each layer by itself.",
    "OBSPruningModifier": "SparseGPTModifier is the nearest step.",
    "DistillationModifier": "LogitDistillationModifier and OutputDistillationModifier train against a teacher.",
    "EpochRangeModifier": "Set num_train_epochs on the step that trains.",
    "LearningRateFunctionModifier": _RATE,
    "SetLearningRateModifier": _RATE,
}

_ONE_FAMILY = "It patches one model for llm-compressor; remove it and the line that uses it."
UNAVAILABLE_NAMES = UNAVAILABLE_STEPS | {
    "ExpertPruner": _EXPERTS,
    "get_higgs_config": "wb.fit(model, size) finds a recipe of mixed precision for a given size.",
    "SpinQuantConverter": "Pass SpinQuantModifier to oneshot, which streams a folder or a Hub id.",
    "KimiK3ForConditionalGeneration": "transformers lacks this class. Try the Hub id with trust_remote_code=True.",
    "fast_pos_embed_interpolate": _ONE_FAMILY,
    "patch_kimi_k3_ignore": _ONE_FAMILY,
    "prepare_cohere2_moe_for_spinquant": _ONE_FAMILY,
    "modify_save_pretrained": "The model that was passed to oneshot saves itself compressed; remove it, and save that.",
    "create_session": "Every call is a run of its own; remove it.",
    "reset_session": "Every call is a run of its own; remove it.",
    "calculate_offload_device_map": "Load with device_map='auto_offload' inside load_context.",
    "SparseAutoModelForCausalLM": "Use wb.load, or AutoModelForCausalLM.",
}


class UnavailableName(WorkbenchError, ImportError):
    """This is no AttributeError, because `from workbench import ...` would replace the message of one."""


def refusal(name: str) -> str:
    return f"{name} is not available in Workbench. {UNAVAILABLE_NAMES[name]}"
