# A model of 520M parameters on sequences of 8,192 tokens, on four machines with four ranks each.
# The machines form a pipeline, so only activations cross the network. Within one, the ranks split
# each sequence, the attention heads and the experts. On machine I, from a checkout that ./run has
# built:
#
#   build/bin/switchyard launch --nnodes 4 --node-rank I --nproc-per-node 4 \
#       --master-addr FIRST_MACHINE train configs/four_nodes_long_context.yaml

job:
  # Every rank writes its part of a checkpoint, so all machines must share this folder.
  dump_folder: outputs/four_nodes_long_context

model:
  config:
    model_type: qwen3_moe
    hidden_size: 1024
    num_hidden_layers: 8
    num_attention_heads: 8
    num_key_value_heads: 2
    num_experts: 40
    num_experts_per_tok: 4
    moe_intermediate_size: 512
    norm_topk_prob: true
    max_position_embeddings: 8192
    rope_theta: 1000000

data:                           # This project's own text, which is small: put yours here.
  train: [build/corpus/train.txt]

training:
  steps: 100
  seq_len: 8192
  global_batch_size: 16

optimizer:
  lr: 6e-4
  no_decay: [norm]

lr_scheduler:
  warmup_steps: 10

moe:
  aux_loss_coeff: 0.01
  max_rows_per_round: 16384     # Twice an even share. Worse skew costs time, not memory.

parallelism:
  pipeline_parallel_degree: 4
  pipeline_parallel_schedule: Interleaved1F1B
  context_parallel_degree: 2
  tensor_parallel_degree: 2
  expert_parallel_degree: 4

activation_checkpoint:
  mode: full

comm:
  init_timeout_seconds: 900     # A step is long on CPUs.
  train_timeout_seconds: 600
