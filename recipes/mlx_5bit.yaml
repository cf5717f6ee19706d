# 5-bit MLX
# For mlx-lm, where there is memory to spare. Needs calibration data.

default_stage:
  quantization_modifiers:
    GPTQModifier:
      scheme: MLX_5BIT
