# The shape of Qwen3-30B-A3B, 30.5B parameters, on one machine with eight 80 GB GPUs and 512 GiB of
# host memory. It has not run on a GPU.
#
#   build/bin/switchyard plan configs/qwen3_30b_a3b.yaml --gpu h100 --world-size 8 --host-memory-gib 512
#   build/bin/switchyard launch --nproc-per-node 8 train configs/qwen3_30b_a3b.yaml
#
# The plan predicts 69 GiB for each GPU, of which weights, gradients and moments take 57. Saving in
# the background pins 341 GiB on the host; with less room than that, training waits for each save.
#
# An expert degree of 8 would gather no experts' weights, but keeps a bfloat16 copy of them that
# leaves too little room: choose it on larger GPUs, or on sixteen.
#
# To start from the published weights, add --model.path FOLDER and your own --data.train.

job:
  dump_folder: outputs/qwen3_30b_a3b

model:
  config:
    model_type: qwen3_moe
    vocab_size: 151936
    hidden_size: 2048
    num_hidden_layers: 48
    num_attention_heads: 32
    num_key_value_heads: 4
    head_dim: 128
    num_experts: 128
    num_experts_per_tok: 8
    moe_intermediate_size: 768
    norm_topk_prob: true
    max_position_embeddings: 40960
    rope_theta: 1000000

data:                           # This project's own text, as bytes: put yours and its tokeniser here.
  train: [build/corpus/train.txt]

training:
  steps: 100
  seq_len: 4096
  global_batch_size: 64
  local_batch_size: 2

optimizer:
  lr: 1e-4
  no_decay: [norm]

lr_scheduler:
  warmup_steps: 10

moe:
  aux_loss_coeff: 0.001
  max_rows_per_round: 131072    # Twice an even share. Worse skew costs time, not memory.

parallelism:
  expert_parallel_degree: 4     # Two ranks shard each expert, and all eight the rest of the model.

activation_checkpoint:
  mode: full

compile:
  enable: true

comm:
  init_timeout_seconds: 1800    # Loading and saving move 61 GB.

checkpoint:                     # 366 GB each, and three while a new one replaces the oldest.
  interval_minutes: 60
  keep_latest_k: 2
  async_mode: async
  export_dtype: bfloat16
