name: parcels
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  max_image_pixels: 262144  # one tile of 512 x 512. By itself the processor makes 17 of any picture
data:
  train: parcels/train.jsonl
train:
  batch_size: 4
  epochs: 1
optimizer:
  lr: 1.0e-3
