# Adapters on every layer and expert of a pretrained MoE of 1.3B parameters. It runs on a laptop.
#
#   build/bin/switchyard train configs/pretrained/granite_lora.yaml --data.train chats.jsonl

job:
  dump_folder: outputs/granite_lora

model:
  path: ibm-granite/granite-3.1-1b-a400m-instruct

lora:
  r: 16
  alpha: 32

data:                           # This project's own text: put your chats here.
  train: [build/corpus/train.txt]

training:
  steps: 100
  seq_len: 512
  global_batch_size: 4
  local_batch_size: 1

optimizer:
  lr: 2e-4
  weight_decay: 0

lr_scheduler:
  warmup_steps: 10
