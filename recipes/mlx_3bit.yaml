# 3-bit MLX
# For mlx-lm, when 4 bits do not fit. Needs calibration data.

default_stage:
  quantization_modifiers:
    GPTQModifier:
      scheme: MLX_3BIT
