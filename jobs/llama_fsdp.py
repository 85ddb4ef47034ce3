"""Fine-tune a Llama with LoRA under FSDP2.

    ray job submit -- python jobs/llama_fsdp.py [CONFIG] [key=value ...]

As it stands it teaches SmolLM2-135M-Instruct to file support tickets as JSON. For Llama-3.1-8B, add:

    name=llama-8b model.name=meta-llama/Llama-3.1-8B-Instruct data.train=s3://bucket/train.jsonl
    storage=s3://bucket/runs train.batch_size=32 optimizer.lr=2e-4
"""

from pathlib import Path

import rayft

TICKETS = Path(__file__).resolve().parents[1] / "examples" / "tickets"

config = rayft.Config(
    name="llama-fsdp",
    model=rayft.ModelConfig(name="HuggingFaceTB/SmolLM2-135M-Instruct"),
    lora=rayft.LoraConfig(r=16, alpha=32),
    data=rayft.DataConfig(train=str(TICKETS / "train.jsonl")),
    train=rayft.TrainConfig(batch_size=8),
    optimizer=rayft.OptimizerConfig(lr=2e-3, schedule="linear", warmup_steps=3),
    parallel=rayft.ParallelConfig(strategy="fsdp"),
)

if __name__ == "__main__":
    rayft.main(config)
