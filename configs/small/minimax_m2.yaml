# A small MiniMax-M2, trained on this project's own text as bytes.
#
#   build/bin/switchyard train configs/small/minimax_m2.yaml

job:
  dump_folder: outputs/small_minimax_m2

model:
  config:
    model_type: minimax_m2
    hidden_size: 128
    num_hidden_layers: 4
    num_attention_heads: 4
    max_position_embeddings: 128
    num_key_value_heads: 2
    head_dim: 32
    rotary_dim: 16
    num_local_experts: 16
    num_experts_per_tok: 4
    intermediate_size: 64

data:
  train: [build/corpus/train.txt]
  validation: [build/corpus/validation.txt]

training: {steps: 300, seq_len: 128, global_batch_size: 16}
optimizer: {lr: 3e-3, no_decay: [norm]}
lr_scheduler: {warmup_steps: 30, decay_ratio: 0.5}

moe:
  load_balance_coeff: 0.005     # A short run needs a quicker bias.
