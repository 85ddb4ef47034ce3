"""The generation config of a trained model."""

from typing import Any

from rayft.models.hub import load_architecture
from rayft.run.record import RunRecord


def generation_config(record: RunRecord) -> Any:
    """The model's own, but stopping also where the trained answers end."""
    from transformers import GenerationConfig

    model = record.config.model
    try:
        generation = GenerationConfig.from_pretrained(model.name, revision=model.revision)
    except OSError:
        generation = GenerationConfig.from_model_config(load_architecture(model))
    own = generation.eos_token_id
    own = [] if own is None else [own] if isinstance(own, int) else own
    generation.eos_token_id = list(dict.fromkeys([*record.resolved.end_of_turn_ids, *own])) or None
    return generation
