"""The recipe of MLPerf's Llama-2-70B LoRA task: train until the evaluation loss reaches a target.

    ray job submit -- python jobs/mlperf_llama2_70b_lora.py [CONFIG] [key=value ...]

As it stands it runs the recipe on SmolLM2-135M-Instruct and the example tickets. For the task itself,
with its model, its Parquet files and bf16, add `examples/mlperf-llama2-70b-lora.yaml`.
"""

from pathlib import Path

import rayft

TICKETS = Path(__file__).resolve().parents[1] / "examples" / "tickets"

config = rayft.Config(
    name="mlperf-lora",
    model=rayft.ModelConfig(name="HuggingFaceTB/SmolLM2-135M-Instruct"),
    # One adapter on q, k and v together, as on the task's fused projection.
    lora=rayft.LoraConfig(r=16, alpha=32, dropout=0.1, targets=("qkv_proj", "o_proj")),
    data=rayft.DataConfig(
        train=str(TICKETS / "train.jsonl"), eval=str(TICKETS / "eval.jsonl"), max_length=8192
    ),
    train=rayft.TrainConfig(batch_size=8, max_steps=1024, eval_every=48, target_eval_loss=0.925),
    optimizer=rayft.OptimizerConfig(lr=4e-4, schedule="cosine", weight_decay=1e-4, max_grad_norm=0.3),
    parallel=rayft.ParallelConfig(strategy="zero3", activation_checkpointing=True),
)

if __name__ == "__main__":
    rayft.main(config)
