# python jobs/chat_sft.py examples/chat-8b-sft.yaml
# The template and its tokens come from the job.
name: chat-8b
storage: s3://my-bucket/runs
model:
  name: meta-llama/Llama-3.1-8B
data:
  train: s3://my-bucket/data/conversations.jsonl
  eval_fraction: 0.01
  max_length: 4096
train:
  batch_size: 64
  eval_every: 200
optimizer:
  lr: 1e-4
  warmup_steps: 20
parallel:
  workers: [8, 16]
