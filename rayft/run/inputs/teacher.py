"""A run's `objective.teacher`: the model that it names, whether that suits the student, and its identity."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator

from rayft.config.sections import Config, LoraConfig, ModelConfig
from rayft.engine.job import TeacherSource
from rayft.errors import ConfigError, InputError, ModelError
from rayft.models.forward.limits import check_length, check_precision, context_length
from rayft.models.hub import hub_commit, is_adapter, is_folder
from rayft.models.opened import OpenedModel
from rayft.models.skeleton import build_skeleton
from rayft.models.tower import trial_image
from rayft.run.inputs.content import hashes_of, json_digest
from rayft.run.inputs.init_from import base_of, check_same_base, with_adapter_settings
from rayft.run.inputs.model_checks import check_takes_images, check_weights
from rayft.run.record import RunRecord, has_record
from rayft.run.results import FINAL, resolve_final
from rayft.storage.location import open_folder

TEACHER, _BASE = "objective.teacher", "objective.teacher's base"
_COMMIT = re.compile("[0-9a-f]{40}")


def with_teacher_pinned(config: Config) -> Config:
    """A `final/` becomes the result that it shows, and a hub id gets its commit."""
    if not (name := config.objective.teacher):
        return config
    with _as_the_teachers():
        if not is_folder(model := _named(name)):
            name = name if is_adapter(model) else f"{model.name}@{hub_commit(model)}"
        elif has_record(open_folder(name)):
            raise ConfigError(f"{TEACHER}: {name} is a run. Give its result: {name}/{FINAL}.")
        else:
            name = resolve_final(name)
    return dataclasses.replace(config, objective=dataclasses.replace(config.objective, teacher=name))


def teacher_config(config: Config, stored: RunRecord | None = None) -> Config | None:
    """A config whose `model` is the teacher, or the teacher's base with its adapter as `lora.init_from`."""
    if not config.objective.teacher:
        return None
    with _as_the_teachers():
        model, lora = _named(config.objective.teacher), None
        if is_adapter(model):
            if model.revision:
                raise ConfigError(
                    f"{TEACHER}: an adapter takes no revision. Download it, and give its folder."
                )
            model, lora = ModelConfig(name=base_of(model.name)), LoraConfig(init_from=model.name)
        own = with_adapter_settings(Config(model=model, lora=lora, data=config.data, storage=config.storage))
        # Someone else's adapter names no commit of its base, so it keeps the one that the run began with.
        name, _, commit = ((stored and stored.resolved.contents.get(_BASE)) or "").partition("@")
        is_kept = lora and name == own.model.name and not _COMMIT.fullmatch(own.model.revision or "")
        revision = commit if is_kept else hub_commit(own.model)
        model = dataclasses.replace(
            own.model, revision=revision, max_image_pixels=config.model.max_image_pixels
        )
        return dataclasses.replace(own, model=model)


def checked_teacher(
    config: Config, student: OpenedModel, stored: RunRecord | None = None
) -> TeacherSource | None:
    """Refuses a teacher that does not load, or whose tokens are not the student's."""
    if (own := teacher_config(config, stored)) is None:
        return None
    with _as_the_teachers():
        check_same_base(own)
        opened = OpenedModel(own.model)
        check_precision(check_weights(own, opened).model, config.model.precision)
        tokens = opened.tokenizer.get_vocab()
        digest = _digest(own)
    if opened.framing != student.framing:
        raise ModelError(
            f"{TEACHER}: only one of {own.model.name} and {config.model.name} is an encoder-decoder. "
            "Choose a teacher of the student's kind."
        )
    if different := tokens.items() ^ student.tokenizer.get_vocab().items():
        token, number = min(different, key=lambda item: item[::-1])
        owner = "teacher" if tokens.get(token) == number else "student"
        raise ModelError(
            f"{TEACHER}: {own.model.name} has another vocabulary than {config.model.name}. Only the {owner} "
            f"has {token!r} as token {number}. Choose a teacher with the student's tokenizer. Or have it "
            "answer your prompts with rayft generate --data, and train on those answers."
        )
    rows = (one.architecture.get_text_config().vocab_size for one in (opened, student))
    return TeacherSource(own, min(max(tokens.values()) + 1, *rows), digest)


def teacher_contents(teacher: TeacherSource) -> dict[str, str]:
    """What the run's record knows it by."""
    base, contents = teacher.config.model, {TEACHER: teacher.digest}
    return contents | (
        {_BASE: f"{base.name}@{base.revision}"} if teacher.config.lora and base.revision else {}
    )


def stored_teacher(record: RunRecord, student: OpenedModel) -> TeacherSource | None:
    """The teacher that the record's config names, if it is the one that the run began with."""
    teacher = checked_teacher(record.config, student, record)
    if teacher and teacher.digest != record.resolved.contents.get(TEACHER):
        raise _changed(record.config.objective.teacher)
    return teacher


def check_teacher_unchanged(teacher: TeacherSource) -> None:
    """For a worker, since each node may have its own copy."""
    with _as_the_teachers():
        is_same = _digest(teacher.config) == teacher.digest
    if not is_same:
        raise _changed(teacher.config.lora.init_from if teacher.config.lora else teacher.config.model.name)


def check_teacher_reads(teacher: TeacherSource, longest: int) -> None:
    opened = OpenedModel(teacher.config.model)
    if longest > (limit := context_length(opened.architecture) or longest):
        raise ConfigError(
            f"{TEACHER}: the longest example has {longest:,} tokens, and the teacher takes {limit:,}. "
            f"Set data.max_length={limit}."
        )
    check_length(build_skeleton(opened, None).model, longest)


def check_teacher_sees(teacher: TeacherSource, student: OpenedModel) -> None:
    """The teacher encodes each image with its own tower, and reads the student's tokens for it."""
    opened, image = OpenedModel(teacher.config.model), trial_image()
    ids = [one.processor and one.processor.ids(image) for one in (opened, student)]
    if ids[0] != ids[1]:
        raise ModelError(
            f"{TEACHER}: the data has images, and {opened.settings.name} does not turn an image into the "
            "same tokens as the student. Choose a teacher with the student's processor. Or have it answer "
            "your prompts with rayft generate --data, and train on those answers."
        )
    with _as_the_teachers():
        check_takes_images(teacher.config, opened)


def _named(name: str) -> ModelConfig:
    repository, _, revision = name.partition("@")
    is_on_hub = not (is_folder(ModelConfig(name=name)) or name.startswith("/"))
    return ModelConfig(name=repository, revision=revision or None) if is_on_hub else ModelConfig(name=name)


def _digest(own: Config) -> str:
    return json_digest([own.model.revision, hashes_of(own)])[:16]


def _changed(place: str | None) -> ModelError:
    return ModelError(
        f"{TEACHER}: {place} is not the teacher that the run began with. "
        f"Put its files back, or set {TEACHER} to where they are now."
    )


@contextlib.contextmanager
def _as_the_teachers() -> Iterator[None]:
    """The teacher is opened as any model is, and those errors name the student's settings."""
    try:
        yield
    except InputError as error:
        error.args = (re.sub(r"^(model\.name|lora\.init_from)\b", TEACHER, str(error)),)
        raise
