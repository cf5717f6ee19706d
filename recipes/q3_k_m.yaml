# 3-bit GGUF (Q3_K_M)
# For llama.cpp and Ollama, when 4 bits do not fit. Needs calibration data.

default_stage:
  quantization_modifiers:
    GPTQModifier:
      scheme: Q3_K_M
