# 2-bit MLX
# The smallest for mlx-lm. Only large models bear it. Needs calibration data.

default_stage:
  quantization_modifiers:
    GPTQModifier:
      scheme: MLX_2BIT
      effort: best
