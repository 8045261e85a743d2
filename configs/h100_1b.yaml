# A Qwen3-MoE of 1.02B parameters, 0.35B of them in each token's products, for one 80 GB H100.
# It has not run on a GPU. bench/gpu-check times it.
#
#   build/bin/switchyard plan configs/h100_1b.yaml --gpu h100 --world-size 1
#   build/bin/switchyard train configs/h100_1b.yaml
#
# The plan predicts 33 GiB, with nothing recomputed. Every side is a multiple of 128, and an expert
# gets 8,192 rows a step on average, so the grouped matmuls fill the GPU. A step is 83 TFLOP as MFU
# counts them: 0.21 s at 40%.

job:
  dump_folder: outputs/h100_1b

model:
  config:
    model_type: qwen3_moe
    vocab_size: 32768
    hidden_size: 2048
    num_hidden_layers: 8
    num_attention_heads: 16
    num_key_value_heads: 4
    head_dim: 128
    num_experts: 16
    num_experts_per_tok: 4
    moe_intermediate_size: 1024
    norm_topk_prob: true
    max_position_embeddings: 4096

data:                           # This project's own text, as bytes: put yours and its tokeniser here.
  train: [build/corpus/train.txt]

training:
  steps: 200
  seq_len: 4096
  global_batch_size: 8          # One pass. On a smaller card, set local_batch_size to 4 or 2.

optimizer:
  lr: 3e-4
  no_decay: [norm]

lr_scheduler:
  warmup_steps: 20

moe:
  aux_loss_coeff: 0.01

activation_checkpoint:
  mode: none

compile:
  enable: true

metrics:
  log_freq: 10                  # The host waits for the card only to log.

checkpoint:
  export_dtype: bfloat16
