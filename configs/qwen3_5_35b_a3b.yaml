# The language model of Qwen3.5-35B-A3B, 34.7B parameters and 0.8B in its prediction layer, on two
# machines with eight 80 GB GPUs each. It has not run on a GPU.
#
#   build/bin/switchyard plan configs/qwen3_5_35b_a3b.yaml --gpu h100 --world-size 16
#
# The plan predicts 51 GiB for each GPU. On each machine:
#
#   build/bin/switchyard launch --nnodes 2 --node-rank R --master-addr HOST --nproc-per-node 8 \
#       train configs/qwen3_5_35b_a3b.yaml
#
# To start from the published weights, add --model.path FOLDER and your own --data.train. The result
# then has the vision tower too.

job:
  dump_folder: outputs/qwen3_5_35b_a3b

model:
  config:
    model_type: qwen3_5_moe
    vocab_size: 248320
    hidden_size: 2048
    num_hidden_layers: 40
    num_attention_heads: 16
    num_key_value_heads: 2
    head_dim: 256
    full_attention_interval: 4  # The other layers are gated delta networks.
    linear_num_key_heads: 16
    linear_num_value_heads: 32
    linear_key_head_dim: 128
    linear_value_head_dim: 128
    num_experts: 256
    num_experts_per_tok: 8
    moe_intermediate_size: 512
    shared_expert_intermediate_size: 512
    max_position_embeddings: 262144
    rope_theta: 10000000

data:                           # This project's own text, as bytes: put yours and its tokeniser here.
  train: [build/corpus/train.txt]

training:
  steps: 100
  seq_len: 4096
  global_batch_size: 64
  local_batch_size: 2

optimizer:
  lr: 1e-4
  no_decay: [norm, A_log, dt_bias]

lr_scheduler:
  warmup_steps: 10

mtp:
  loss_coeff: 0.1               # Keeps the layer for speculative decoding in step with the model.

moe:
  aux_loss_coeff: 0.001
  max_rows_per_round: 131072    # Twice an even share. Worse skew costs time, not memory.

parallelism:
  expert_parallel_degree: 8     # Tokens stay within a machine, and two ranks shard each expert.

activation_checkpoint:
  mode: full

compile:
  enable: true

comm:
  init_timeout_seconds: 1800    # Loading and saving move 72 GB.

checkpoint:                     # 426 GB each, and three while a new one replaces the oldest.
  interval_minutes: 60
  keep_latest_k: 2
  export_dtype: bfloat16
