# A small GPT-OSS, trained on this project's own text as bytes.
#
#   build/bin/switchyard train configs/small/gpt_oss.yaml

job:
  dump_folder: outputs/small_gpt_oss

model:
  config:
    model_type: gpt_oss
    hidden_size: 128
    num_hidden_layers: 4
    num_attention_heads: 4
    max_position_embeddings: 128
    num_key_value_heads: 2
    head_dim: 32
    sliding_window: 32          # In every other layer.
    rope_scaling: {rope_type: default}
    num_local_experts: 8
    num_experts_per_tok: 2
    intermediate_size: 128
    router_aux_loss_coef: 0.01

data:
  train: [build/corpus/train.txt]
  validation: [build/corpus/validation.txt]

training: {steps: 300, seq_len: 128, global_batch_size: 16}
optimizer: {lr: 3e-3, no_decay: [norm]}
lr_scheduler: {warmup_steps: 30, decay_ratio: 0.5}
