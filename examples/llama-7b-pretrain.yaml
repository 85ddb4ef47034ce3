# python jobs/llama_pretrain.py examples/llama-7b-pretrain.yaml
name: llama-7b-pretrain
storage: s3://my-bucket/runs
model:
  name: meta-llama/Llama-2-7b-hf
  pretrained: false
  overrides:
    num_hidden_layers: 32
    hidden_size: 4096
    intermediate_size: 11008
    num_attention_heads: 32
    num_key_value_heads: 32
lora: null
data:
  train: s3://my-bucket/corpus/
  join_text: true
  max_length: 4096
train:
  batch_size: 256
  max_steps: 5000
optimizer:
  lr: 3e-4
  betas: [0.9, 0.95]
  weight_decay: 0.1
  warmup_steps: 200
parallel:
  workers: [16, 64]
  hybrid: true
