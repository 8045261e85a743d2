# A small Qwen3.5 with experts, trained on this project's own text as bytes.
#
#   build/bin/switchyard train configs/small/qwen3_5_moe.yaml

job:
  dump_folder: outputs/small_qwen3_5_moe

model:
  config:
    model_type: qwen3_5_moe
    hidden_size: 128
    num_hidden_layers: 4
    num_attention_heads: 4
    max_position_embeddings: 128
    num_key_value_heads: 2
    head_dim: 32
    full_attention_interval: 4  # The other layers are gated delta networks.
    linear_num_key_heads: 2
    linear_num_value_heads: 4
    linear_key_head_dim: 32
    linear_value_head_dim: 32
    num_experts: 16
    num_experts_per_tok: 4
    moe_intermediate_size: 64
    shared_expert_intermediate_size: 64
    router_aux_loss_coef: 0.01

data:
  train: [build/corpus/train.txt]
  validation: [build/corpus/validation.txt]

training: {steps: 300, seq_len: 128, global_batch_size: 16}
optimizer: {lr: 3e-3, no_decay: [norm, A_log, dt_bias]}
lr_scheduler: {warmup_steps: 30, decay_ratio: 0.5}

mtp:
  loss_coeff: 0.1               # Trains a layer for speculative decoding.
