# 5.5-bit GGUF (Q5_K_M)
# For llama.cpp, Ollama and LM Studio, where there is memory to spare. Needs calibration data.

default_stage:
  quantization_modifiers:
    GPTQModifier:
      scheme: Q5_K_M
