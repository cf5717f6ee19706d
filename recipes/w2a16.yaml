# 2-bit weights (GPTQ at its greatest effort)
# Pick it when nothing else fits. Only large models bear it, and few runtimes read it. Needs calibration data, and time.

default_stage:
  quantization_modifiers:
    GPTQModifier:
      effort: max
      ignore: [lm_head]
      config_groups:
        all:
          targets: [Linear]
          weights: {num_bits: 2, group_size: 32}
