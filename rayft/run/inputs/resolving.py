"""Makes a config explicit: absolute paths, and the settings that it leaves to rayft.

A run's record holds those settings, so that the run goes on with its own when a default changes.
"""

import dataclasses
import functools
import glob
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rayft.config.data import listed
from rayft.config.sections import USUAL_LORA, Config, as_rewards
from rayft.config.validation import plain
from rayft.data.reading.sources import with_absolute_sources
from rayft.models.hub import is_folder
from rayft.objectives.choice import check_objective, with_learning_rate
from rayft.run.directory import lasting_directory, lasting_path
from rayft.run.inputs.content import adapter_of, with_inputs
from rayft.run.inputs.init_from import with_adapter_settings
from rayft.run.inputs.teacher import with_teacher_pinned
from rayft.run.record import RunRecord
from rayft.run.results import resolve_final
from rayft.storage.location import open_folder
from rayft.user_code import with_located_file

_SECTIONS = ("model", "lora", "objective", "data", "optimizer")


def with_defaults(config: Config) -> Config:
    """A new run's config with every default but its data's. A `final/` becomes the result that it shows."""
    check_objective(config)
    config, adapter = with_teacher_pinned(config), adapter_of(config)
    config = with_adapter_settings(with_inputs(config, config.model.name, adapter and resolve_final(adapter)))
    model = resolve_final(config.model.name) if is_folder(config.model) else config.model.name
    return with_learning_rate(with_inputs(config, model, adapter_of(config)))


def requested(given: Config, settled: Config) -> dict[str, Any]:
    """What was given for each setting that rayft has settled."""
    return {
        f"{name}.{key}": plain(value)
        for name in _SECTIONS
        if (section := getattr(given, name))
        for key, value in vars(section).items()
        if value != getattr(getattr(settled, name), key)
    }


def input_paths(record: RunRecord) -> list[object]:
    """The places of a run's inputs, as they were given and as they were settled."""
    config, asked = record.config, record.resolved.requested
    sources = [source.path for source in (*listed(config.data.train), *listed(config.data.eval))]
    adapter = config.lora and config.lora.init_from
    settled = [config.model.name, adapter, config.objective.teacher, *sources]
    return [*settled, *map(asked.get, ("model.name", "lora.init_from", "objective.teacher"))]


def inheriting(config: Config, stored: RunRecord) -> Config:
    """The config with the run's own value for each setting that is given as it was at the run's start."""
    asked = stored.resolved.requested
    sections = {}
    for name in _SECTIONS:
        if (section := getattr(config, name)) and (own := getattr(stored.config, name)):
            keys = [key for key, value in vars(section).items() if _defers(f"{name}.{key}", value, asked)]
            sections[name] = dataclasses.replace(section, **{key: getattr(own, key) for key in keys})
    return with_learning_rate(dataclasses.replace(config, **sections))


def _defers(key: str, value: Any, asked: dict[str, Any]) -> bool:
    is_open = value is None and (key == "model.revision" or key.removeprefix("lora.") in USUAL_LORA)
    return (
        is_open
        or (key, value) == ("model.precision", "auto")
        or (key in asked and asked[key] == plain(value))
    )


def with_absolute_paths(config: Config, known: Collection[object] = ()) -> Config:
    """The config with paths that mean the same in every process, whatever its working directory.

    A relative path at which nothing is left is still a path if it is `known`, as a run's input.
    """
    locate = functools.partial(_located, known=known)
    model, lora, mlflow = config.model, config.lora, config.mlflow
    model = dataclasses.replace(model, name=locate(model.name))
    if model.chat_template and "{" not in model.chat_template:
        model = dataclasses.replace(model, chat_template=locate(model.chat_template))
    if lora and lora.init_from:
        lora = dataclasses.replace(lora, init_from=locate(lora.init_from))
    if mlflow.uri and mlflow.uri.startswith("sqlite:///"):
        mlflow = dataclasses.replace(
            mlflow, uri=f"sqlite:///{lasting_path(mlflow.uri.removeprefix('sqlite:///'))}"
        )
    train = config.train
    if train.branch_from:  # it need not be there any more
        train = dataclasses.replace(train, branch_from=_folder_uri(train.branch_from))
    data = with_absolute_sources(config.data, locate)
    return dataclasses.replace(
        config,
        storage=_folder_uri(config.storage),
        model=model,
        lora=lora,
        data=data,
        objective=dataclasses.replace(
            config.objective,
            loss=with_located_file(config.objective.loss, locate),
            teacher=config.objective.teacher and locate(config.objective.teacher),
        ),
        rewards=tuple(
            dataclasses.replace(reward, function=with_located_file(reward.function, locate))
            for reward in as_rewards(config.rewards)
        ),
        train=train,
        mlflow=mlflow,
    )


def _folder_uri(location: str) -> str:
    return open_folder(location if "://" in location else lasting_path(location)).uri


def _located(name: str, known: Collection[object]) -> str:
    """An absolute path if something is there, else the text as it is: it may be a hub id or a URI."""
    if "://" in name or not name:
        return name
    # Ray uploads neither ignored files nor those outside the working directory, so look in both places.
    for root in (Path.cwd(), lasting_directory()):
        expanded = os.path.expanduser(name)  # noqa: PTH111 (Path.expanduser raises on an unknown user)
        if os.path.lexists(root / expanded) or any(glob.iglob(expanded, root_dir=root, recursive=True)):  # noqa: PTH207
            return os.path.normpath(root / expanded)
    return path if (path := os.path.normpath(lasting_directory() / expanded)) in known else name
