"""Everything but the data that decides what the tokens are, in a form that is light to send to a task."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from rayft.batch import ExampleKind
from rayft.config.data import DataConfig
from rayft.data.reading.row_format import CONVERSATIONS
from rayft.errors import ConfigError, ModelError
from rayft.framing import Framing
from rayft.images import Processor

LONGEST = 2**20  # tokens in an example, for a model that states no context
PREFERENCES = ("pairs", "labelled")
_FOR_IMAGES = ("processor", "image_token", "has_own_template")
_BOUNDARY_NAMES = ("bos_token", "eos_token", "pad_token", "unk_token", "cls_token", "sep_token")


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any
    size: int  # rows of the model's embedding
    framing: Framing
    template_arguments: dict[str, Any] = field(default_factory=dict)
    boundary_ids: tuple[int, ...] = ()  # what begins and ends a text, by the model's config
    processor: Processor | None = None  # of a model that takes images
    image_id: int | None = None  # the token that such a model replaces with a part of an image
    has_own_template: bool = True  # `model.chat_template` is not set


@dataclass(frozen=True)
class Recipe:
    tokenizer: str  # as the tokenizers library saves it, so that tasks need not import any model code
    split_special_tokens: bool
    special_tokens: dict[str, str]
    boundary_tokens: list[str]  # those that begin, end or pad a text
    templates: dict[str, str]  # "default" and perhaps "tool_use"; none for a base model
    template_arguments: dict[str, Any]
    vocabulary_size: int
    framing: Framing
    train_on: str
    max_length: int
    max_target_length: int
    too_long: str
    keep_rows_with: list[str]
    max_left_out: float
    prefix: str
    join_text: bool
    skip_bad_rows: bool
    kind: ExampleKind
    digest: str = ""  # of all above, which is all that matters to text
    processor: Processor | None = None
    image_token: str = ""
    has_own_template: bool = True

    @property
    def image_digest(self) -> str:
        """A digest of the settings that matter only to images."""
        return f"{self.processor and self.processor.digest} {self.image_token} {self.has_own_template}"

    def uses_template(self, formats: Iterable[str]) -> bool:
        return self.framing.is_causal and not CONVERSATIONS.isdisjoint(formats)


def recipe_for(data: DataConfig, vocabulary: Vocabulary, kind: ExampleKind = "sequences") -> Recipe:
    _check_settings(data, vocabulary.framing.is_causal, kind)
    tokenizer = vocabulary.tokenizer
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelError(
            f"The model's tokenizer ({type(tokenizer).__name__}) cannot say which text each token came from, "
            "which labels need. Use a copy of the model that has a tokenizer.json."
        )
    templates = tokenizer.chat_template or {}
    templates = {"default": templates} if isinstance(templates, str) else dict(templates)
    if templates and "default" not in templates:
        raise ModelError(
            f"The tokenizer has the chat templates {', '.join(templates)} and no default. "
            "Give one in model.chat_template."
        )
    _check_template_arguments(vocabulary.template_arguments, templates)
    # A tokenizer keeps the padding and truncation of its last call.
    saved = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    special = {name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)}
    ends = [token["content"] for token in saved["added_tokens"] if token["id"] in vocabulary.boundary_ids]
    recipe = Recipe(
        tokenizer=json.dumps(saved),
        split_special_tokens=bool(tokenizer.split_special_tokens),
        special_tokens=special,
        boundary_tokens=sorted({special[name] for name in _BOUNDARY_NAMES if name in special}.union(ends)),
        templates=templates,
        template_arguments=vocabulary.template_arguments,
        vocabulary_size=vocabulary.size,
        framing=vocabulary.framing,
        train_on=data.train_on,
        max_length=data.max_length or LONGEST,
        max_target_length=data.max_target_length or LONGEST,
        too_long=data.too_long,
        keep_rows_with=sorted(data.keep_rows_with),
        max_left_out=data.max_left_out,
        prefix=data.prefix,
        join_text=data.join_text,
        skip_bad_rows=data.skip_bad_rows,
        kind=kind,
        processor=vocabulary.processor,
        image_token="".join(
            one["content"] for one in saved["added_tokens"] if one["id"] == vocabulary.image_id
        ),
        has_own_template=vocabulary.has_own_template,
    )
    # Objectives that take pairs share their shards, and `max_left_out` changes no token.
    fields = {name: one for name, one in vars(recipe).items() if name not in _FOR_IMAGES}
    fields["max_left_out"] = None
    digest = hashlib.sha256(json.dumps(fields, sort_keys=True, default=str).encode()).hexdigest()
    return dataclasses.replace(recipe, digest=digest)


def _check_template_arguments(arguments: dict[str, Any], templates: dict[str, str]) -> None:
    for name in arguments:
        if name in ("messages", "tools", "add_generation_prompt"):
            raise ConfigError(f"model.template_arguments.{name} is set by rayft, from each row. Remove it.")
        if not any(re.search(rf"\b{re.escape(str(name))}\b", source) for source in templates.values()):
            raise ConfigError(
                f"model.template_arguments.{name} would have no effect: the model has no chat template "
                "that uses it. Check its spelling, or remove it."
            )


def _check_settings(data: DataConfig, is_causal: bool, kind: ExampleKind) -> None:
    setting = "data.join_text" if data.join_text else f"data.train_on={data.train_on}"
    if kind in PREFERENCES and not is_causal:
        raise ConfigError("This objective is for causal models, and this is an encoder-decoder.")
    if kind in PREFERENCES and (data.join_text or data.train_on not in ("answers", "last_answer")):
        raise ConfigError(f"This objective compares answers, so {setting} cannot apply. Remove it.")
    if kind == "prompts" and (data.join_text or data.train_on != "answers"):
        raise ConfigError(
            f"This objective learns from its own answers, so {setting} cannot apply. Remove it."
        )
    if not is_causal and (data.join_text or data.train_on == "all"):
        raise ConfigError(f"{setting} is for causal models, and this is an encoder-decoder. Remove it.")
    if is_causal and data.prefix:
        raise ConfigError(
            "data.prefix is for encoder-decoder models. Remove it, and put the text in a system message."
        )
    if is_causal and data.max_length == 1:
        raise ConfigError("data.max_length is 1, but one token predicts nothing. Raise it.")
