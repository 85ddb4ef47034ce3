"""The vocabulary that a run's data is tokenized for."""

from rayft.data.encoding.recipe import Vocabulary
from rayft.models.opened import OpenedModel


def vocabulary_for(opened: OpenedModel) -> Vocabulary:
    size = opened.architecture.get_text_config().vocab_size
    size = max(size, len(opened.tokenizer)) if opened.settings.add_tokens else size
    return Vocabulary(
        opened.tokenizer, size, opened.framing, opened.settings.template_arguments, opened.edition
    )
