# 6-bit MLX
# For mlx-lm, with very little loss. Needs calibration data.

default_stage:
  quantization_modifiers:
    GPTQModifier:
      scheme: MLX_6BIT
