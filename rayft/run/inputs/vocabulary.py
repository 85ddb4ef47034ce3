"""The vocabulary that a run's data is tokenized for, and the data settings that follow from the model."""

import dataclasses
import itertools
import json
import re

from rayft.config.sections import Config
from rayft.data.encoding.encoder import Encoder
from rayft.data.encoding.encoders import encoder_for
from rayft.data.encoding.recipe import Vocabulary, recipe_for
from rayft.data.encoding.template import TAG
from rayft.data.preparing.corpus import TRAIN, find_corpora
from rayft.data.preparing.tokenizing import tokenize
from rayft.data.reading.chunks import read_chunks
from rayft.errors import ConfigError, ModelError
from rayft.models.end_tokens import never_written, with_tokens_trained
from rayft.models.forward.limits import context_length
from rayft.models.opened import OpenedModel
from rayft.models.tokenizer import CHATML_MARKERS, chat_template_text
from rayft.objectives.choice import objective_of
from rayft.run.record import RunRecord

_FIRST_BYTES = 2**12
# Every block of joined text is full, so a long context would make each step huge.
_JOINED_LENGTH = 2048


def with_data_defaults(config: Config, opened: OpenedModel, *, read_weights: bool = True) -> Config:
    """The config of a new run, with the lengths and tokens that its model and template call for.

    It may add to `model.add_tokens` and to what `lora` trains, so open the model again from the result.
    Only the weights can tell that a token was never trained, which changes no example.
    """
    config = with_lengths(config, opened)
    if not opened.framing.is_causal:
        return config
    encoder = encoder_for(recipe_for(config.data, vocabulary_for(opened), objective_of(config).examples))
    missing, lora = _missing_markers(config, encoder), config.lora
    if lora and (untrained := missing + (_untrained_ends(config, opened, encoder) if read_weights else [])):
        lora = with_tokens_trained(opened, lora, untrained)
    model = dataclasses.replace(config.model, add_tokens=(*config.model.add_tokens, *missing))
    return dataclasses.replace(config, model=model, lora=lora)


def with_lengths(config: Config, opened: OpenedModel) -> Config:
    """The config with the model's context for each length that is null. Where it states none, null stays."""
    data, architecture = config.data, opened.architecture
    context, target = context_length(architecture), data.max_target_length
    if not opened.framing.is_causal:
        context, target = context_length(architecture, "encoder"), target or context
    elif data.join_text:
        context = min(context or _JOINED_LENGTH, _JOINED_LENGTH)
    data = dataclasses.replace(data, max_length=data.max_length or context, max_target_length=target)
    return dataclasses.replace(config, data=data)


def vocabulary_for(opened: OpenedModel) -> Vocabulary:
    text = opened.architecture.get_text_config()
    size = max(text.vocab_size, len(opened.tokenizer)) if opened.settings.add_tokens else text.vocab_size
    named = [getattr(text, name, None) for name in ("bos_token_id", "eos_token_id")]
    ids = [number for one in named for number in (one if isinstance(one, list) else [one])]
    processor = opened.processor if opened.framing.is_causal else None
    return Vocabulary(
        opened.tokenizer,
        size,
        opened.framing,
        opened.settings.template_arguments,
        boundary_ids=tuple(number for number in ids if number is not None),
        processor=processor,
        image_id=getattr(opened.architecture, "image_token_id", None) if processor else None,
        has_own_template=opened.settings.chat_template is None,
    )


def end_ids_of(record: RunRecord, vocabulary: Vocabulary) -> tuple[int, ...]:
    """The tokens that end the run's answers: those in its record, or else those of its template."""
    if record.resolved.end_of_turn_ids is not None:
        return tuple(record.resolved.end_of_turn_ids)
    encoder = encoder_for(recipe_for(record.config.data, vocabulary))
    return encoder.end_of_turn_ids(record.resolved.data_format.split(", "))


def _missing_markers(config: Config, encoder: Encoder) -> list[str]:
    """What the template needs as tokens in order to stop. A template of the user's own is refused instead."""
    given = config.model.chat_template and chat_template_text(config.model.chat_template)
    if given == chat_template_text("chatml"):
        return [marker for marker in CHATML_MARKERS if encoder.tokenizer.id_of(marker) is None]
    if _final_stop(encoder) or "lost_stop" in config.data.keep_rows_with:
        return []
    if not encoder.recipe.uses_template(_first_formats(config, encoder)):
        return []
    template = encoder.template
    closing = "".join(template.closings[:1])
    markers = re.findall(TAG, closing)[-1:] if closing else re.findall(TAG, template.after_earlier_answer)[:1]
    if markers and not given:
        return markers
    if markers:
        raise ConfigError(
            f"The chat template ends an answer with {markers[0]}, which is no token of this tokenizer, so "
            "the model would not learn to stop. Make it one: "
            f"'model.add_tokens={json.dumps([*config.model.add_tokens, *markers], ensure_ascii=False)}'."
        )
    raise ConfigError(
        "The chat template ends an answer with no token, so the model would not learn to stop. Give one that "
        "writes {{ eos_token }} after each answer, or set model.chat_template=chatml. If the model need not "
        "stop, set 'data.keep_rows_with=[lost_stop]'."
    )


def _untrained_ends(config: Config, opened: OpenedModel, encoder: Encoder) -> list[str]:
    unwritten = never_written(opened, [*_final_stop(encoder), *encoder.end_of_turn_ids(["text"])])
    ends = encoder.end_of_turn_ids(_first_formats(config, encoder)) if unwritten else ()
    return [encoder.tokenizer.spelling_of(token) for token in ends if token in unwritten]


def _final_stop(encoder: Encoder) -> list[int]:
    try:
        return encoder.final_stop
    except ModelError:  # a broken template matters only to conversations, which report it
        return []


def _first_formats(config: Config, encoder: Encoder) -> list[str]:
    """The formats of each training source's first rows. Rows not yet computed count as conversations."""
    recipe = dataclasses.replace(encoder.recipe, skip_bad_rows=True)
    files = [file for corpus in find_corpora(config, [TRAIN]) for file in corpus.files]
    formats = []
    for file in {file.options.source: file for file in reversed(files)}.values():
        if not file.is_at_hand:
            formats.append("messages")
            continue
        for chunk in itertools.islice(read_chunks(file, 0, _FIRST_BYTES), 1):
            formats += tokenize(chunk, recipe).tally.formats
    return formats
