"""`rayft.generate`: a run's answer to one prompt."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from rayft.config.data import listed
from rayft.config.loading import load_config
from rayft.data.encoding.encoders import prompt_for
from rayft.errors import ConfigError, DataError, damage_explained
from rayft.inference.eval_inputs import check_keys
from rayft.inference.local_model import LocalModel
from rayft.run.inputs.vocabulary import vocabulary_for
from rayft.run.snapshot import StepChoice
from rayft.run.stored_run import Location, StoredRun, open_run
from rayft.sampling.request import room_to_answer
from rayft.tracking.console.quiet import quiet_libraries

_KEYS = ("sampling.temperature", "seed", "model.precision", "parallel.device")

Speaker = Literal["base", "trained"]


@dataclass(frozen=True, kw_only=True)
class Generation:
    step: int
    answer: str
    base_answer: str | None
    """The answer of the model that the run began from, if it was asked for."""


def generate(
    run: Location,
    prompt: str,
    overrides: Iterable[str] = (),
    *,
    images: Iterable[Location] = (),
    system: str | None = None,
    base: bool = False,
    step: StepChoice = None,
    max_new_tokens: int = 256,
    on_text: Callable[[Speaker, str], None] = lambda speaker, text: None,
    on_notice: Callable[[str], None] = lambda text: None,
) -> Generation:
    """Answer a prompt that is framed as in training. `on_text` gets each piece as it is written.

    `images` are files. They go where the prompt says `<image>`, or else before it.
    """
    if max_new_tokens < 1:
        raise ConfigError(f"max_new_tokens is {max_new_tokens}, but must be at least 1.")
    stored = with_settings(open_run(run), overrides, _KEYS)
    with stored.held_snapshot(step, on_notice) as snapshot, quiet_libraries(), damage_explained():
        stored.check_base()
        data_format = stored.record.resolved.data_format
        paths = [os.fspath(one) for one in ([images] if isinstance(images, str | os.PathLike) else images)]
        asked = prompt_for(prompt, stored.config, vocabulary_for(stored.model), data_format, system, paths)
        if not (ids := asked.ids):
            raise DataError("The prompt is empty. Give the text that the model should continue.")
        if not (prompt.strip() or paths):
            on_notice("The prompt is empty.")
        limit = min(max_new_tokens, room_to_answer(stored.model.architecture, len(ids)))
        model = LocalModel(stored, stored.config.parallel.device, with_tower=bool(paths))
        request = dataclasses.replace(model.request(ids, 0, asked.images), max_tokens=limit)

        def answer(speaker: Speaker) -> str:
            stream = _Stream(functools.partial(model.text, ids), functools.partial(on_text, speaker))
            ((_, (sample,)),) = model.sampler.sample([request], stream.add)
            stream.send(text := model.text(ids, sample.token_ids))
            if sample.finish_reason == "length":
                on_notice(f"The {speaker} model's answer was cut off after {limit} tokens.")
            return text

        base_answer = answer("base") if base else None
        model.take(snapshot)
        return Generation(step=snapshot.step, answer=answer("trained"), base_answer=base_answer)


def with_settings(run: StoredRun, overrides: Iterable[str], keys: Sequence[str]) -> StoredRun:
    """The run with its config for generating. Where it ran and how it sampled to train do not carry over."""
    check_keys(overrides := list(overrides), keys, "this kind of generating")
    config, fresh = run.config, ["parallel.workers=auto", "parallel.device=auto", "parallel.sequence=auto"]
    fresh += [f"sampling.{key}=null" for key in ("per_prompt", "temperature", "cache_tokens")]
    if own_columns := listed(config.data.train)[0].columns:
        config = dataclasses.replace(config, data=dataclasses.replace(config.data, columns=own_columns))
    config = load_config(None, [*fresh, *overrides], defaults=config)
    if (config.sampling.per_prompt or 1) > 1 and not config.sampling.temperature:
        raise ConfigError(
            f"sampling.per_prompt is {config.sampling.per_prompt}, but greedy answers would all be equal. "
            "Add sampling.temperature=1."
        )
    return dataclasses.replace(run, record=dataclasses.replace(run.record, config=config))


class _Stream:
    """Decodes from the start each time, because a token's text can depend on its neighbours."""

    def __init__(self, decode: Callable[[list[int]], str], on_text: Callable[[str], None]) -> None:
        self._decode, self._on_text = decode, on_text
        self._ids: list[int] = []
        self._sent = 0

    def add(self, token_id: int) -> None:
        self._ids.append(token_id)
        self.send(self._decode(self._ids).rstrip("\ufffd"))  # the rest of that character may follow

    def send(self, text: str) -> None:
        if len(text) > self._sent:
            self._on_text(text[self._sent :])
            self._sent = len(text)
