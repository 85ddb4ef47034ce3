# A run on EKS. eks.yaml, rayjob.yaml and raycluster.yaml are generated from it.
name: support-bot
storage: s3://YOUR-BUCKET/runs
model:
  name: meta-llama/Llama-3.1-8B-Instruct # gated: HF_TOKEN goes in the Secret `rayft`
data:
  train: s3://YOUR-BUCKET/data/train.jsonl
train:
  batch_size: 128
parallel:
  workers: [8, 32] # one to four nodes
mlflow:
  uri: http://mlflow:5000
