# 4-bit GGUF (Q4_0)
# The plainest type, which the most llama.cpp back ends speed up. iq4_nl loses less. Needs calibration data.

default_stage:
  quantization_modifiers:
    GPTQModifier:
      scheme: Q4_0
