"""Fine-tune a Llama with LoRA under DeepSpeed ZeRO-3.

    ray job submit -- python jobs/llama_zero3.py [CONFIG] [key=value ...]

As it stands it trains SmolLM2-135M-Instruct on the example tickets. Add `lora=null` to train all
weights, or `examples/llama-70b-zero3.yaml` for the full size.
"""

from pathlib import Path

import rayft

TICKETS = Path(__file__).resolve().parents[1] / "examples" / "tickets"

config = rayft.Config(
    name="llama-zero3",
    model=rayft.ModelConfig(name="HuggingFaceTB/SmolLM2-135M-Instruct"),
    data=rayft.DataConfig(train=str(TICKETS / "train.jsonl")),
    train=rayft.TrainConfig(batch_size=8),
    optimizer=rayft.OptimizerConfig(lr=5e-4),
    parallel=rayft.ParallelConfig(strategy="zero3"),
)

if __name__ == "__main__":
    rayft.main(config)
