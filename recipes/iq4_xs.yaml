# 4.25-bit GGUF (IQ4_XS)
# The smallest 4-bit file for llama.cpp and Ollama. Needs calibration data.

default_stage:
  quantization_modifiers:
    GPTQModifier:
      scheme: IQ4_XS
