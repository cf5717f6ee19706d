# 4.5-bit GGUF (IQ4_NL)
# For llama.cpp and Ollama: the size of q4_0, on a grid that loses less. Needs calibration data.

default_stage:
  quantization_modifiers:
    GPTQModifier:
      scheme: IQ4_NL
