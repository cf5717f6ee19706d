# 8-bit GGUF (Q8_0)
# For llama.cpp, Ollama and LM Studio, with next to no loss. Needs no data.

default_stage:
  quantization_modifiers:
    QuantizationModifier:
      scheme: Q8_0
