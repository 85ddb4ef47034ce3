name: fsdp
storage: /stored/storage
seed: 0
model:
  name: /stored/model
  revision: null
  precision: fp32
  pretrained: true
  overrides: {}
  chat_template: null
  add_tokens: []
lora:
  r: 2
  alpha: 32.0
  dropout: 0.0
  targets: all-linear
  init_from: /stored/adapter
  rslora: false
  dora: false
  train_modules: []
data:
  train: /stored/train.jsonl
  eval: /stored/eval.jsonl
  eval_fraction: null
  columns:
    messages: null
    tools: null
    system: null
    prompt: null
    input: null
    completion: null
    text: null
    input_ids: null
    labels: null
  train_on: answers
  max_length: 2048
  max_target_length: 256
  prefix: ''
  join_text: false
  shuffle: true
  skip_bad_rows: false
train:
  batch_size: 4
  epochs: 1
  max_steps: 7
  eval_every: 3
  target_eval_loss: null
  stop_after_step: 3
optimizer:
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-06
  weight_decay: 0.0
  max_grad_norm: 1.0
  schedule: cosine
  warmup_steps: 1
  step_decay: 0.85
parallel:
  strategy: fsdp
  workers: 2
  micro_batch_tokens: auto
  activation_checkpointing: auto
  hybrid: false
  offload: false
  max_wait_s: 1800.0
  max_failures: 5
checkpoint:
  every_steps: null
  keep: 2
  keep_best: true
mlflow:
  uri: null
  experiment: rayft
  register_as: null
k8s:
  image: rayft:0.1.0
  instance_type: p5.48xlarge
  spot: true
  service_account: rayft
  secret: rayft
  env: {}
  volume_claim: null
resolved:
  format_version: 1
  run_id: 09866c741471e7de4e9fe961789d66dc
  requested_revision: null
  contents:
    model.name: 2ac887bfb8b5967c
    lora.init_from: 93af1c715257a29a
    data.train: b8ceba6f6961d3c8bc4a4008b1f76d2f
    data.eval: 1f9ca8cdea55388d321d7bdfe7805a15
  order_version: 1
  steps_per_epoch: 2
  data_format: prompt/completion
  end_of_turn_ids:
  - 2
  packages:
    python: 3.11.7
    rayft: 0.1.0
    torch: 2.13.0+cpu
    transformers: 5.27.1
    peft: 0.22.0
    accelerate: 1.16.0
    deepspeed: 0.20.3
    ray: 2.61.0
    tokenizers: 0.23.3
    safetensors: 0.8.0
    huggingface-hub: 2.8.0
    datasets: 5.2.0
    pyarrow: 26.0.1
    numpy: 2.4.6
    mlflow: 3.18.2
