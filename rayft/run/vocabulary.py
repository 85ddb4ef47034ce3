"""The vocabulary that a run's data is tokenized for."""

from rayft.config.sections import Config
from rayft.data.preparing.prepare import Vocabulary
from rayft.models.hub import load_architecture
from rayft.models.tokenizer import load_tokenizer


def vocabulary_for(config: Config) -> Vocabulary:
    architecture = load_architecture(config.model)
    tokenizer = load_tokenizer(config.model)
    size = architecture.get_text_config().vocab_size
    size = max(size, len(tokenizer)) if config.model.add_tokens else size
    return Vocabulary(tokenizer=tokenizer, size=size, encoder_decoder=architecture.is_encoder_decoder)
