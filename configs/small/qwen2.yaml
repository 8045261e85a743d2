# A small Qwen2, trained on this project's own text as bytes.
#
#   build/bin/switchyard train configs/small/qwen2.yaml

job:
  dump_folder: outputs/small_qwen2

model:
  config:
    model_type: qwen2
    hidden_size: 128
    num_hidden_layers: 4
    num_attention_heads: 4
    max_position_embeddings: 128
    num_key_value_heads: 2
    head_dim: 32
    intermediate_size: 384

data:
  train: [build/corpus/train.txt]
  validation: [build/corpus/validation.txt]

training: {steps: 300, seq_len: 128, global_batch_size: 16}
optimizer: {lr: 3e-3, no_decay: [norm]}
lr_scheduler: {warmup_steps: 30, decay_ratio: 0.5}
