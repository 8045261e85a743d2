# A model of 130M parameters on two machines with four ranks each. Each machine shards a copy and
# splits its experts, so only one sum of gradient shards per step crosses the network. On machine
# I, from a checkout that ./run has built:
#
#   build/bin/switchyard launch --nnodes 2 --node-rank I --nproc-per-node 4 \
#       --master-addr FIRST_MACHINE train configs/two_nodes.yaml

job:
  # Every rank writes its part of a checkpoint, so all machines must share this folder.
  dump_folder: outputs/two_nodes

model:
  config:
    model_type: qwen3_moe
    hidden_size: 512
    num_hidden_layers: 10
    num_attention_heads: 8
    num_key_value_heads: 4
    num_experts: 32
    num_experts_per_tok: 4
    moe_intermediate_size: 256
    norm_topk_prob: true
    max_position_embeddings: 512

data:                           # This project's own text, which is small: put yours here.
  train: [build/corpus/train.txt]
  validation: [build/corpus/validation.txt]

training:
  steps: 200
  seq_len: 512
  global_batch_size: 32

optimizer:
  lr: 1e-3
  no_decay: [norm]

lr_scheduler:
  warmup_steps: 20

moe:
  aux_loss_coeff: 0.01

parallelism:
  data_parallel_replicate_degree: 2
  data_parallel_shard_degree: 4
  expert_parallel_degree: 4

activation_checkpoint:
  mode: selective
