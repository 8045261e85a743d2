# A small Gemma 4, trained on this project's own text as bytes.
#
#   build/bin/switchyard train configs/small/gemma4.yaml

job:
  dump_folder: outputs/small_gemma4

model:
  config:
    model_type: gemma4
    hidden_size: 128
    num_hidden_layers: 4
    num_attention_heads: 4
    max_position_embeddings: 128
    num_key_value_heads: 2
    head_dim: 32
    global_head_dim: 64
    sliding_window: 32          # In all layers but the last.
    final_logit_softcapping: 30.0
    intermediate_size: 128
    enable_moe_block: true
    num_experts: 16
    top_k_experts: 4
    moe_intermediate_size: 64

data:
  train: [build/corpus/train.txt]
  validation: [build/corpus/validation.txt]

training: {steps: 300, seq_len: 128, global_batch_size: 16}
optimizer: {lr: 3e-3, no_decay: [norm]}
lr_scheduler: {warmup_steps: 30, decay_ratio: 0.5}
