"""Pretrain a Llama from random weights, on plain text joined into full blocks.

    ray job submit -- python jobs/llama_pretrain.py [CONFIG] [key=value ...]

Only the config and the tokenizer of `model.name` are used. As it stands the model has four small
layers; `examples/llama-7b-pretrain.yaml` gives the full size.
"""

from pathlib import Path

import rayft

TICKETS = Path(__file__).resolve().parents[1] / "examples" / "tickets"

config = rayft.Config(
    name="llama-pretrain",
    model=rayft.ModelConfig(
        name="HuggingFaceTB/SmolLM2-135M-Instruct",
        pretrained=False,
        overrides={
            "num_hidden_layers": 4,
            "hidden_size": 128,
            "intermediate_size": 384,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
        },
    ),
    lora=None,
    data=rayft.DataConfig(train=str(TICKETS / "text.jsonl"), join_text=True, max_length=128),
    train=rayft.TrainConfig(batch_size=8, epochs=3),
    optimizer=rayft.OptimizerConfig(lr=3e-3, betas=(0.9, 0.95), weight_decay=0.1, warmup_steps=5),
)

if __name__ == "__main__":
    rayft.main(config)
