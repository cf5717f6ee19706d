pruning_stage:
  pruning_modifiers:
    SparseGPTModifier:
      mask_structure: '2:4'
training_stage:
  run_type: train
  training_modifiers:
    LogitDistillationModifier:
      max_steps: 2
quantization_stage:
  quantization_modifiers:
    GPTQModifier:
      ignore: [lm_head]
      config_groups:
        attention:
          weights:
            num_bits: 8
            strategy: channel
          targets: ['re:.*self_attn']
        rest:
          weights:
            num_bits: 4
            symmetric: false
            strategy: group
            group_size: 32
          targets: ['re:.*mlp']
