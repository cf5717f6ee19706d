# 6.5-bit GGUF (Q6_K)
# For llama.cpp, Ollama and LM Studio, with very little loss. Needs calibration data.

default_stage:
  quantization_modifiers:
    GPTQModifier:
      scheme: Q6_K
