# The shape of Mixtral-8x7B, 46.7B parameters, on two machines with eight 80 GB GPUs each. It has not
# run on a GPU. The plan predicts 57 GiB for each, of which weights, gradients and moments take 43.5.
#
#   build/bin/switchyard plan configs/mixtral_8x7b.yaml --gpu h100 --world-size 16
#
# On each machine:
#
#   build/bin/switchyard launch --nnodes 2 --node-rank R --master-addr HOST --nproc-per-node 8 \
#       train configs/mixtral_8x7b.yaml
#
# To start from the published weights, add --model.path mistralai/Mixtral-8x7B-v0.1 and your own
# --data.train.

job:
  dump_folder: outputs/mixtral_8x7b

model:
  config:
    model_type: mixtral
    vocab_size: 32000
    hidden_size: 4096
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    num_local_experts: 8
    num_experts_per_tok: 2
    intermediate_size: 14336
    max_position_embeddings: 32768
    rope_theta: 1000000

data:                           # This project's own text, as bytes: put yours and its tokeniser here.
  train: [build/corpus/train.txt]

training:
  steps: 100
  seq_len: 4096
  global_batch_size: 64
  local_batch_size: 2

optimizer:
  lr: 1e-5
  no_decay: [norm]

lr_scheduler:
  warmup_steps: 10

moe:
  aux_loss_coeff: 0.02

parallelism:
  expert_parallel_degree: 8     # Tokens stay within a machine, and the two shard each expert.

activation_checkpoint:
  mode: full

comm:
  init_timeout_seconds: 1800

checkpoint:                     # 560 GB each.
  interval_minutes: 60
  keep_latest_k: 2
  export_dtype: bfloat16
