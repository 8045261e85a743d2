# A small GLM-5, trained on this project's own text as bytes.
#
#   build/bin/switchyard train configs/small/glm_moe_dsa.yaml

job:
  dump_folder: outputs/small_glm_moe_dsa

model:
  config:
    model_type: glm_moe_dsa
    hidden_size: 128
    num_hidden_layers: 4
    num_attention_heads: 4
    max_position_embeddings: 128
    q_lora_rank: 64
    kv_lora_rank: 32
    qk_nope_head_dim: 32
    qk_rope_head_dim: 16
    v_head_dim: 32
    index_n_heads: 4
    index_head_dim: 32
    index_topk: 128             # All keys, since nothing trains a new indexer.
    first_k_dense_replace: 1
    intermediate_size: 256
    n_routed_experts: 16
    n_shared_experts: 1
    num_experts_per_tok: 4
    moe_intermediate_size: 64

data:
  train: [build/corpus/train.txt]
  validation: [build/corpus/validation.txt]

training: {steps: 300, seq_len: 128, global_batch_size: 16}
optimizer: {lr: 3e-3, no_decay: [norm]}
lr_scheduler: {warmup_steps: 30, decay_ratio: 0.5}

moe:
  load_balance_coeff: 0.005     # A short run needs a quicker bias.
