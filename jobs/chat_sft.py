"""Teach a model a chat format of your own: a template, its special tokens, and rank-stabilised LoRA.

    ray job submit -- python jobs/chat_sft.py [CONFIG] [key=value ...]

The embeddings grow to hold the new tokens and are trained beside the adapters. Add `lora.dora=true`
for DoRA, or `examples/chat-8b-sft.yaml` for the full size.
"""

from pathlib import Path

import rayft

TICKETS = Path(__file__).resolve().parents[1] / "examples" / "tickets"
TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|done|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

config = rayft.Config(
    name="chat-sft",
    model=rayft.ModelConfig(
        name="HuggingFaceTB/SmolLM2-135M-Instruct",
        chat_template=TEMPLATE,
        add_tokens=("<|turn|>", "<|done|>"),
    ),
    lora=rayft.LoraConfig(r=16, alpha=8, rslora=True),
    data=rayft.DataConfig(train=str(TICKETS / "train.jsonl")),
    train=rayft.TrainConfig(batch_size=8),
    optimizer=rayft.OptimizerConfig(lr=1e-3, warmup_steps=2),
)

if __name__ == "__main__":
    rayft.main(config)
