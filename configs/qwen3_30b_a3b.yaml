# The shape of Qwen3-30B-A3B, 30.5B parameters, on one machine with eight 80 GB cards.
# It has not run on a GPU: the figures below are sums on paper.
#
#   export PYTORCH_ALLOC_CONF=expandable_segments:True   # Routed buffers vary, and would fragment.
#   build/bin/switchyard launch --nproc-per-node 8 train configs/qwen3_30b_a3b.yaml
#
# To start from the published weights, add --model.path FOLDER and your own --data.train.
#
# Memory is tight. Of each card's 79.6 GiB:
#
#   Master weights, gradients and moments, 16 bytes a parameter over eight ranks      56.9 GiB
#   The bfloat16 copy of the rank's 16 experts of each layer                           6.8 GiB
#   The embedding and the head, gathered, with their gradients                         3.5 GiB
#   The inputs of 48 blocks, for 8,192 tokens                                          1.5 GiB
#   One block's recomputation and backward, at max_rows_per_round                      2.5 GiB
#   CUDA itself and NCCL's buffers                                                     3.0 GiB
#                                                                                     74.2 GiB
#
# That leaves 5 GiB for the loss, which goes in chunks, and for fragmentation. If it runs out, set
# local_batch_size to 1. An expert degree of 4 frees most of the bfloat16 copy, and gathers the
# experts' weights in its place. Sixteen cards halve the first two lines.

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
  expert_parallel_degree: 8     # The rest of the model is sharded over the same ranks.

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
