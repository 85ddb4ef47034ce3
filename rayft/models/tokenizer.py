"""The tokenizer as a run uses it: the model's own, with the config's template and added tokens."""

from pathlib import Path
from typing import Any

from rayft.config.sections import ModelConfig
from rayft.errors import ConfigError, ModelError
from rayft.models.hub import stored_tokenizer


def load_tokenizer(model: ModelConfig) -> Any:
    tokenizer = stored_tokenizer(model)
    # Without its files, transformers builds a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise ModelError(f"{model.name} has no tokenizer files. Save the tokenizer beside the model.")
    if model.chat_template is not None:
        tokenizer.chat_template = chat_template_text(model.chat_template)
    if model.add_tokens:
        tokenizer.add_tokens(list(model.add_tokens), special_tokens=True)
    return tokenizer


def chat_template_text(template: str) -> str:
    """The template itself, whether the setting holds it or names a file."""
    if "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise ConfigError(
            f"model.chat_template: cannot read {template}: {cause}. Give a Jinja template or a file with one."
        ) from None
