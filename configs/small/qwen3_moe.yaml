# A small Qwen3-MoE, trained on this project's own text as bytes.
#
#   build/bin/switchyard train configs/small/qwen3_moe.yaml

job:
  dump_folder: outputs/small_qwen3_moe

model:
  config:
    model_type: qwen3_moe
    hidden_size: 128
    num_hidden_layers: 4
    num_attention_heads: 4
    max_position_embeddings: 128
    num_key_value_heads: 2
    num_experts: 8
    num_experts_per_tok: 2
    moe_intermediate_size: 128
    norm_topk_prob: true
    router_aux_loss_coef: 0.01
    mlp_only_layers: [0]        # A dense layer,
    intermediate_size: 256      # of this width.

data:
  train: [build/corpus/train.txt]
  validation: [build/corpus/validation.txt]

training: {steps: 300, seq_len: 128, global_batch_size: 16}
optimizer: {lr: 3e-3, no_decay: [norm]}
lr_scheduler: {warmup_steps: 30, decay_ratio: 0.5}
