# python jobs/llama_zero3.py examples/llama-70b-zero3.yaml
name: llama-70b
storage: s3://my-bucket/runs
model:
  name: meta-llama/Llama-3.3-70B-Instruct
data:
  train: s3://my-bucket/data/train.jsonl
  max_length: 4096
train:
  batch_size: 64
optimizer:
  lr: 1e-4
  warmup_steps: 20
parallel:
  strategy: zero3
  workers: [8, 32]
  activation_checkpointing: true
