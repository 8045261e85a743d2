# The job of the checkpoint beside it. Its data is the ids i * i % 31, for i from 0 to 400.
job: {device: cpu}
model:
  config:
    model_type: qwen3_moe
    vocab_size: 31
    hidden_size: 8
    num_hidden_layers: 1
    num_attention_heads: 2
    num_key_value_heads: 2
    head_dim: 4
    num_experts: 4
    num_experts_per_tok: 2
    moe_intermediate_size: 4
    initializer_range: 0.2
training: {steps: 6, seq_len: 8, global_batch_size: 4}
optimizer: {lr: 0.02}
lr_scheduler: {warmup_steps: 2}
moe: {load_balance_coeff: 0.05}
compile: {enable: false}
metrics: {log_freq: 1}
