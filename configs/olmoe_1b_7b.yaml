# The shape of OLMoE-1B-7B, 6.9B parameters, on one machine with eight 80 GB GPUs. It has not run on
# a GPU. The plan predicts 32 GiB for each, of which weights, gradients and moments take 13.
#
#   build/bin/switchyard plan configs/olmoe_1b_7b.yaml --gpu h100 --world-size 8
#   build/bin/switchyard launch --nproc-per-node 8 train configs/olmoe_1b_7b.yaml
#
# To start from the published weights, add --model.path allenai/OLMoE-1B-7B-0924 and your own
# --data.train.

job:
  dump_folder: outputs/olmoe_1b_7b

model:
  config:
    model_type: olmoe
    vocab_size: 50304
    hidden_size: 2048
    num_hidden_layers: 16
    num_attention_heads: 16
    num_key_value_heads: 16
    num_experts: 64
    num_experts_per_tok: 8
    intermediate_size: 1024
    norm_topk_prob: false
    max_position_embeddings: 4096
    rope_theta: 10000

data:                           # This project's own text, as bytes: put yours and its tokeniser here.
  train: [build/corpus/train.txt]

training:
  steps: 100
  seq_len: 4096
  global_batch_size: 64
  local_batch_size: 2

optimizer:
  lr: 1e-4

lr_scheduler:
  warmup_steps: 10

moe:
  aux_loss_coeff: 0.01
  z_loss_coeff: 0.001

parallelism:
  expert_parallel_degree: 8

activation_checkpoint:
  mode: selective

checkpoint:
  export_dtype: bfloat16
