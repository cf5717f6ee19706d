# 2:4 sparsity, then distillation
# Pick it when sparse-2of4 alone loses too much. The pruned model is trained to predict as the original does.
# Needs data and time, and gains from more of both: raise max_steps.

default_stage:
  pruning_modifiers:
    SparseGPTModifier:
      mask_structure: '2:4'
      effort: best
  training_modifiers:
    LogitDistillationModifier:
      max_steps: 100
