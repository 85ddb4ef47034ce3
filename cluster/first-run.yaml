# The walk-through of docs/guides/kubernetes.md: a small model on one cheap GPU.
name: first-run
storage: s3://YOUR-BUCKET/runs
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: s3://YOUR-BUCKET/data/train.jsonl
mlflow:
  uri: http://mlflow:5000
k8s:
  image: YOUR-IMAGE
  region: YOUR-REGION
  instance_type: g6.2xlarge # one L4 with 24 GB
  spot: false
