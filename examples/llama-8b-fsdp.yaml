# rayft train examples/llama-8b-fsdp.yaml
name: llama-8b
storage: s3://my-bucket/runs
model:
  name: meta-llama/Llama-3.1-8B-Instruct
data:
  train: s3://my-bucket/data/train.jsonl
  eval_fraction: 0.01
train:
  batch_size: 32
  eval_every: 200
optimizer:
  lr: 2e-4
  warmup_steps: 20
parallel:
  workers: [8, 32]
