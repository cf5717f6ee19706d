"""Steps and settings of llm-compressor that Workbench lacks, so that they are refused as such and not as typos."""

_LEGACY = "It belongs to the quantization that preceded compressed-tensors; use 'scheme' or 'config_groups'."
_ROTATION = "SpinQuantModifier has the rotations that can be folded into the weights."
_DISTILLING = "LogitDistillationModifier and OutputDistillationModifier train against a teacher."
_RATE = "Set learning_rate and lr_scheduler_type on the step that trains."
_PER_BLOCK = "Give 'sparsity' one number per block instead."

STEPS = {
    "QuIPModifier": _ROTATION,
    "TransformModifier": _ROTATION,
    "REAPModifier": "Whole experts cannot be removed.",
    "REAPPruningModifier": "Whole experts cannot be removed.",
    "MoNePruningModifier": "Whole experts cannot be removed.",
    "QADModifier": "Write LogitDistillationModifier after a step that quantizes.",
    "LegacyQuantizationModifier": _LEGACY,
    "GMPruningModifier": "MagnitudePruningModifier takes the same schedule.",
    "GlobalMagnitudePruningModifier": "MagnitudePruningModifier prunes each layer by itself.",
    "OBSPruningModifier": "SparseGPTModifier is the nearest step.",
    "DistillationModifier": _DISTILLING,
    "EpochRangeModifier": "Set num_train_epochs on the step that trains.",
    "LearningRateFunctionModifier": _RATE,
    "SetLearningRateModifier": _RATE,
}
"""What to tell the user about each step, beyond that it is not available."""

SETTINGS = {
    "scheme_overrides": _LEGACY,
    "post_oneshot_calibration": _LEGACY,
    "bypass_divisibility_checks": (
        "A group size that does not divide a layer's width makes a checkpoint that cannot be loaded; "
        "choose one that divides it, or ignore the layer."
    ),
    "num_calibration_steps": "Pass num_calibration_samples to oneshot instead.",
    "calibration_function": "Calibration uses the model's own forward pass; remove it.",
    "smooth_layer_quantization": "The search weighs only the rounding of the balance layers; remove it.",
    "learnable": "Rotations are fixed Hadamard matrices; remove it.",
    "randomize": "Every block gets the same rotations; remove it.",
    "transform_config": "Say what to rotate with 'rotations', 'transform_type' and 'transform_block_size'.",
    "sparsity_profile": _PER_BLOCK,
    "owl_m": _PER_BLOCK,
    "owl_lmbda": _PER_BLOCK,
}
"""The same for settings. Each is accepted while it is null or false, as recipes saved by llm-compressor have it."""

OBSERVERS = ("nvfp4_expanded_mse", "nvfp4_expanded_imatrix", "fouroversix")

OBSERVER_SETTINGS = {
    "averaging_constant": (1, "No observer keeps a moving average; remove it."),
    "expand": (1, "Ranges are only shrunk; remove it."),
    "magnitude_normalization": (False, "Errors are weighted by the inputs alone; remove it."),
    "triton_error_buffer": (1, "The search is the same on every device; remove it."),
}
"""Keys of `observer_kwargs`, each with the value at which it does nothing and is accepted."""
