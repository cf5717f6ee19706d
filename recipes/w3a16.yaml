# 3-bit weights (GPTQ at its best effort)
# Pick it when w4a16 is still too large. It loses far more, and fewer runtimes read it. Needs calibration data.

default_stage:
  quantization_modifiers:
    GPTQModifier:
      scheme: W3A16
      effort: best
      targets: [Linear]
      ignore: [lm_head]
