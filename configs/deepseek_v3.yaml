# The shape of DeepSeek-V3, 671B parameters, on 64 machines with eight 80 GB GPUs each. It has not
# run on a GPU. The plan predicts 54 GiB for each GPU of the largest stage. Start it with
# launch/slurm.sbatch.
#
#   build/bin/switchyard plan configs/deepseek_v3.yaml --gpu h100 --world-size 512
#
# To start from the published weights, add --model.path deepseek-ai/DeepSeek-V3 and your own
# --data.train. Their layer for multi-token prediction is left out.

job:
  dump_folder: outputs/deepseek_v3

model:
  config:
    model_type: deepseek_v3
    vocab_size: 129280
    hidden_size: 7168
    num_hidden_layers: 61
    num_attention_heads: 128
    num_key_value_heads: 128
    q_lora_rank: 1536
    kv_lora_rank: 512
    qk_nope_head_dim: 128
    qk_rope_head_dim: 64
    v_head_dim: 128
    first_k_dense_replace: 3
    intermediate_size: 18432
    n_routed_experts: 256
    n_shared_experts: 1
    num_experts_per_tok: 8
    moe_intermediate_size: 2048
    n_group: 8
    topk_group: 4
    norm_topk_prob: true
    routed_scaling_factor: 2.5
    max_position_embeddings: 163840
    rope_theta: 10000
    rope_scaling:
      rope_type: yarn
      factor: 40
      original_max_position_embeddings: 4096
      beta_fast: 32
      beta_slow: 1
      mscale: 1.0
      mscale_all_dim: 1.0

data:                           # This project's own text, as bytes: put yours and its tokeniser here.
  train: [build/corpus/train.txt]

training:
  steps: 100
  seq_len: 4096
  global_batch_size: 2048

optimizer:
  lr: 1e-5
  no_decay: [norm]

lr_scheduler:
  warmup_steps: 10

moe:
  load_balance_coeff: 0.001
  aux_loss_coeff: 0.000725      # The paper's 0.0001, times 58 layers, over 8 choices.
  max_rows_per_round: 65536

parallelism:
  pipeline_parallel_degree: 8
  expert_parallel_degree: 64    # The rest of a stage is sharded over the same 64 ranks.

activation_checkpoint:
  mode: full

comm:
  init_timeout_seconds: 7200    # One rank writes the final model's 1.3 TB.

checkpoint:                     # 8 TB each.
  interval_minutes: 120
  keep_latest_k: 2
  export_dtype: bfloat16
