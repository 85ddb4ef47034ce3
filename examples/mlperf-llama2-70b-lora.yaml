# python jobs/mlperf_llama2_70b_lora.py examples/mlperf-llama2-70b-lora.yaml
# The recipe comes from the job. The data is the task's pre-tokenized Parquet, in blocks of 8,192 tokens.
name: mlperf-llama2-70b-lora
storage: s3://my-bucket/runs
model:
  name: meta-llama/Llama-2-70b-hf
  precision: bf16
data:
  train: s3://my-bucket/mlperf/train-00000-of-00001.parquet
  eval: s3://my-bucket/mlperf/validation-00000-of-00001.parquet
parallel:
  workers: 8
