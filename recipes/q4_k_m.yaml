# 4-bit GGUF (Q4_K_M)
# Start here for llama.cpp, Ollama and LM Studio. Needs calibration data.

default_stage:
  quantization_modifiers:
    GPTQModifier:
      scheme: Q4_K_M
