# A Qwen3-MoE of 1.9M parameters, trained on this project's own docs and sources and then
# quantised to 4 bits. `./run` starts it as
#
#   build/bin/switchyard launch --nproc-per-node 2 train configs/quickstart.yaml

job:
  dump_folder: outputs/quickstart

model:
  config:                       # The keys of Hugging Face's config.json.
    model_type: qwen3_moe
    hidden_size: 128
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 2
    num_experts: 8
    num_experts_per_tok: 2
    moe_intermediate_size: 128
    norm_topk_prob: true
    max_position_embeddings: 128

data:                           # The build gathers these. With no tokeniser named, bytes are tokens.
  train: [build/corpus/train.txt]
  validation: [build/corpus/validation.txt]

training:
  steps: 300
  seq_len: 128
  global_batch_size: 16

optimizer:
  lr: 4e-3
  no_decay: [norm]

lr_scheduler:
  warmup_steps: 30
  decay_ratio: 0.5

moe:
  aux_loss_coeff: 0.01

parallelism:
  expert_parallel_degree: 2     # Each of the two ranks holds four experts of every layer.

activation_checkpoint:
  mode: full

compile:
  enable: true

metrics:
  log_freq: 20

quantize:
  enable: true
  scheme: W4A16G32
