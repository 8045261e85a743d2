# A small OLMoE, trained on this project's own text as bytes.
#
#   build/bin/switchyard train configs/small/olmoe.yaml

job:
  dump_folder: outputs/small_olmoe

model:
  config:
    model_type: olmoe
    hidden_size: 128
    num_hidden_layers: 4
    num_attention_heads: 4
    max_position_embeddings: 128
    num_experts: 16
    num_experts_per_tok: 4
    intermediate_size: 64

data:
  train: [build/corpus/train.txt]
  validation: [build/corpus/validation.txt]

training: {steps: 300, seq_len: 128, global_batch_size: 16}
optimizer: {lr: 3e-3, no_decay: [norm]}
lr_scheduler: {warmup_steps: 30, decay_ratio: 0.5}

moe:
  z_loss_coeff: 0.001
