# 2-bit GGUF (Q2_K)
# The smallest file for llama.cpp and Ollama. Only large models bear it. Needs calibration data.

default_stage:
  quantization_modifiers:
    GPTQModifier:
      scheme: Q2_K
      effort: best
