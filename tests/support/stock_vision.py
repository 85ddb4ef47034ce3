"""What stock transformers makes of a prompt with images."""

import torch

from tests.support.tiny_vision import picture


def asked(processor, seeds, question):
    """The processor's inputs for a question about the pictures of those seeds."""
    content = [*[{"type": "image"}] * len(seeds), {"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return processor(text=[text], images=[list(map(picture, seeds))] if seeds else None, return_tensors="pt")


def stock_logprobs(model, made, answer):
    """Of each token of the answer, after the processor's inputs for a prompt."""
    fed = torch.tensor([answer[:-1]], dtype=torch.int64)
    more = {"input_ids": fed, "attention_mask": torch.ones_like(fed)}
    more |= {name: torch.zeros_like(fed) for name in made if name.endswith("token_type_ids")}
    logits = model(**{**made, **{name: torch.cat([made[name], one], 1) for name, one in more.items()}}).logits
    return logits[0, -len(answer) :].log_softmax(dim=1)[range(len(answer)), answer]
