# 8-bit MLX
# For mlx-lm, with next to no loss. Needs no data.

default_stage:
  quantization_modifiers:
    QuantizationModifier:
      scheme: MLX_8BIT
