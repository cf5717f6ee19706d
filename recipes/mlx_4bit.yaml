# 4-bit MLX
# Start here for mlx-lm and LM Studio on a Mac. Needs calibration data.

default_stage:
  quantization_modifiers:
    GPTQModifier:
      scheme: MLX_4BIT
