"""An export's config, tokenizer and processor files: the base's own, changed only where the run changed them.

Written anew by this transformers, they would be misread by older ones and by other programs.
"""

import contextlib
import copy
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rayft.data.encoding.encoders import prompt_ids
from rayft.data.encoding.template import PLAIN_TEMPLATE
from rayft.data.reading.row_format import CONVERSATIONS
from rayft.models.opened import OpenedModel
from rayft.run.inputs.vocabulary import end_ids_of, vocabulary_for
from rayft.run.record import RunRecord

_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
_PROCESSORS_TEMPLATE = "chat_template.json"  # which a processor prefers
# Where there is a tokenizer.json these only repeat it, and would contradict a changed one.
_VOCABULARY = ("special_tokens_map.json", "added_tokens.json", "tekken.json")


def copy_base_files(record: RunRecord, opened: OpenedModel, small: Path) -> None:
    """Copies the base's small files but for its config, and edits those that the run changed."""
    for name, path in opened.small_files.items():
        if name != "config.json":
            (small / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, small / name)
    if opened.settings.max_image_pixels and opened.processor:
        for name, content in opened.processor.settings_files.items():
            (small / name).write_bytes(content)
    _update_tokenizer(record, opened, small)
    generation, path = generation_config(record, opened), small / "generation_config.json"
    if not path.exists():
        generation.to_json_file(path)
    with _edited(path) as values:
        own = values.get("eos_token_id")
        if set(own if isinstance(own, list) else [own]) != set(generation.eos_token_id or [None]):
            values["eos_token_id"] = generation.eos_token_id
        if generation.decoder_start_token_id is not None:
            values["decoder_start_token_id"] = generation.decoder_start_token_id


def write_config(
    opened: OpenedModel, class_name: str, dtype: torch.dtype, is_untied: bool, small: Path
) -> None:
    architecture, settings = opened.architecture, opened.settings
    with _edited(shutil.copyfile(opened.small_files["config.json"], small / "config.json")) as values:
        values |= {
            architecture.attribute_map.get(key, key): value for key, value in settings.overrides.items()
        }
        if settings.overrides and "layer_types" in values:
            values["layer_types"] = architecture.layer_types
        if not settings.pretrained or not values.get("architectures"):
            values["architectures"] = [class_name]
        text = _text_part(architecture, values)
        if settings.add_tokens:
            text["vocab_size"] = architecture.get_text_config().vocab_size
        if is_untied:
            values["tie_word_embeddings"] = text["tie_word_embeddings"] = False
            if hasattr(architecture, "scale_decoder_outputs"):  # T5 would infer it from that flag
                values["scale_decoder_outputs"] = architecture.scale_decoder_outputs
        _state_type(values, str(dtype).removeprefix("torch."))
        if not {"dtype", "torch_dtype"} & values.keys():
            values["dtype"] = str(dtype).removeprefix("torch.")


def _text_part(architecture: Any, values: dict[str, Any]) -> dict[str, Any]:
    text = architecture.get_text_config()
    parts = (values.get(key) for key in architecture.sub_configs if getattr(architecture, key, None) is text)
    return next(filter(None, parts), values)


def _state_type(values: dict[str, Any], dtype: str) -> None:
    values.pop("quantization_config", None)
    for key, value in values.items():
        if key in ("dtype", "torch_dtype") and value:
            values[key] = dtype
        elif isinstance(value, dict):
            _state_type(value, dtype)


def _update_tokenizer(record: RunRecord, opened: OpenedModel, small: Path) -> None:
    tokenizer, settings = trained_tokenizer(record, opened), opened.settings
    if settings.chat_template:
        _remove(small, _PROCESSORS_TEMPLATE)
    if settings.add_tokens:
        _remove(small, *_TEMPLATES, *_VOCABULARY)
        tokenizer.save_pretrained(small)
    elif settings.chat_template or tokenizer.chat_template != opened.tokenizer.chat_template:
        _remove(small, *_TEMPLATES)
        (small / "chat_template.jinja").write_text(tokenizer.chat_template, encoding="utf-8")
        if (small / "tokenizer_config.json").exists():
            with _edited(small / "tokenizer_config.json") as values:
                values.pop("chat_template", None)


def _remove(small: Path, *patterns: str) -> None:
    for pattern in patterns:
        for path in small.glob(pattern):
            path.unlink()


@contextlib.contextmanager
def _edited(path: Path) -> Iterator[dict[str, Any]]:
    values = json.loads(path.read_bytes())
    yield values
    if values != json.loads(path.read_bytes()):
        path.write_text(json.dumps(values, indent=2) + "\n")


def trained_tokenizer(record: RunRecord, opened: OpenedModel) -> Any:
    """The run's tokenizer. One without a chat template gets rayft's plain one, if the run learned that."""
    config, vocabulary = record.config, vocabulary_for(opened)
    tokenizer = copy.copy(opened.tokenizer)
    formats = CONVERSATIONS.intersection(record.resolved.data_format.split(", "))
    if formats and opened.framing.is_causal and not tokenizer.chat_template:
        trained = prompt_ids("a", config, vocabulary, min(formats))
        head = "".join(tokenizer.convert_ids_to_tokens(prompt_ids("", config, vocabulary, "text")))
        # SentencePiece puts a space before a text, but not after a special token.
        for opening in (f"{head} ", head):
            tokenizer.chat_template = opening + PLAIN_TEMPLATE
            question = [{"role": "user", "content": "a"}]
            if (
                head
                and tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
                == trained
            ):
                break
    return tokenizer


def generation_config(record: RunRecord, opened: OpenedModel) -> Any:
    """The model's own generation config, which also stops where the trained answers end."""
    return opened.generation_config(end_ids_of(record, vocabulary_for(opened)))
