"""What `lora.init_from` brings with it: the settings that its adapter was trained with."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import torch

from rayft.config.sections import Config, LoraConfig, ModelConfig
from rayft.data.encoding.template import PLAIN_TEMPLATE
from rayft.data.reading.row_format import WHOLE_TEXTS
from rayft.errors import ConfigError, ModelError
from rayft.models.classes import empty_model, vision_parts
from rayft.models.hub import is_folder, load_architecture, local_source, small_files_in
from rayft.models.names import ADAPTER_KEY_PREFIX, shortest_names
from rayft.models.opened import OpenedModel
from rayft.models.prior_adapter import prior_config, prior_settings, spellings
from rayft.models.skeleton import build_skeleton
from rayft.models.tensor_files import prior_files
from rayft.models.tokenizer import chat_template_text, load_tokenizer
from rayft.run.inputs.content import INPUTS, MODEL, Inputs, model_fingerprint, run_that_holds, with_inputs
from rayft.run.record import RunRecord, has_record, read_record
from rayft.storage.folder import Folder

# A value that is unset or empty is inherited. Whether the given ones fit shows in the adapter's files.
_LORA_KEYS = ("r", "alpha", "rslora", "dora", "targets", "experts", "train_modules", "train_tokens")
_MODEL_KEYS = ("chat_template", "template_arguments", "add_tokens", "overrides", "max_image_pixels")
_UNTEMPLATED = {"text", "pre-tokenized", WHOLE_TEXTS}
_PROBE = " It's a Café,  2024:\n\t½ 語"  # shows case, spacing, digits and Unicode forms


def with_adapter_settings(config: Config) -> Config:
    """Fills in the adapter's settings, and refuses contrary ones. The config's paths are absolute."""
    if not (config.lora and (source := config.lora.init_from)):
        return config
    run, record = _run_of(source)
    if run and record and run_that_holds(config.model.name):  # its `final/` may show a later result by now
        for with_tokenizer in (True, False):
            with contextlib.suppress(ModelError):
                base = Inputs(run, record).model(config.model.name, with_tokenizer=with_tokenizer)
                config = with_inputs(config, base, source)
                break
    model, lora = (record.config.model, record.config.lora) if record else _as_saved(source, config.model)
    inherited = _inheriting(config.model, model, _MODEL_KEYS)
    if model.train_vision:
        inherited = dataclasses.replace(inherited, train_vision=True)
    if inherited.name == model.name and inherited.revision is None:
        inherited = dataclasses.replace(inherited, revision=model.revision)
    if record and inherited.chat_template is None:
        inherited = dataclasses.replace(inherited, chat_template=_template_unlike_bases(source, inherited))
    _check_tokens_and_template(inherited, model, source, record)
    if lora and lora.experts == "peft":  # what PEFT chose shows in the tensors, which `auto` follows
        lora = dataclasses.replace(lora, experts="auto")
    return dataclasses.replace(config, model=inherited, lora=_inheriting(config.lora, lora, _LORA_KEYS))


def base_of(source: str) -> str:
    """The model that an adapter was trained on."""
    record = _run_of(source)[1]
    return record.config.model.name if record else prior_config(source).get("base_model_name_or_path") or ""


def check_same_base(config: Config) -> list[str]:
    """Refuses a run's adapter on another base. Where only a name is known, returns a notice."""
    if not (config.lora and (source := config.lora.init_from)):
        return []
    (run, record), model = _run_of(source), config.model
    named = base_of(source)
    if not (run and record):
        notice = f"lora.init_from names {named} as its base. It is taken to fit {model.name}."
        return [] if named in (model.name, "") else [notice]
    first = record.config.model
    if (fingerprint := record.resolved.contents.get(MODEL)) is None:
        is_same = (first.name, first.revision) == (model.name, model.revision)
        is_same = is_same or model_fingerprint(first) == model_fingerprint(model)
    elif is_folder(model):
        is_same = not Inputs(run, record).difference(MODEL, model.name)
    else:
        is_same = fingerprint == model_fingerprint(model)
    if not is_same:
        revision = f" model.revision={first.revision}" * bool(first.revision)
        raise ModelError(
            f"lora.init_from: {source} was trained on {named}, and {model.name} has another config or other "
            f"weights. Set model.name={named}{revision}. To put it on another base on purpose, export the "
            "adapter and start from that folder."
        )
    # The same files can give another class of tokenizer beside a model's config than without it.
    if is_folder(model) and (theirs := _tokenizer_in(source, config=load_architecture(model))):
        ours = load_tokenizer(dataclasses.replace(model, add_tokens=first.add_tokens))
        if _behaviour(ours) != _behaviour(theirs):
            copy = f" That run has a copy, in {run / INPUTS}." * (MODEL in record.resolved.files)
            raise ModelError(
                f"lora.init_from: {source} was trained with another tokenizer than {model.name} has. "
                f"Put the tokenizer's files back.{copy} To change it on purpose, export the adapter and "
                "start from that folder."
            )
    return []


def _behaviour(tokenizer: Any) -> tuple[object, ...]:
    """What tells two tokenizers apart, however their files were saved."""
    return tokenizer.get_vocab(), tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.encode(_PROBE)


def _template_unlike_bases(source: str, base: ModelConfig) -> str | None:
    """The template that a run's adapter took from its base, if the base has another by now."""
    theirs = (tokenizer := _tokenizer_in(source)) and tokenizer.chat_template
    if not theirs or theirs == (bases := load_tokenizer(base).chat_template):
        return None
    if not isinstance(theirs, str):
        raise ModelError(
            f"lora.init_from: {source} was trained with other chat templates than {base.name} has. "
            "Copy the adapter's templates back into the model's folder."
        )
    return None if not bases and theirs.endswith(PLAIN_TEMPLATE) else theirs


def _run_of(source: str) -> tuple[Folder | None, RunRecord | None]:
    prior_config(source)  # refuses what is no adapter
    record = read_record(run) if (run := run_that_holds(source)) and has_record(run) else None
    return run, record if record and record.config.lora else None


def _inheriting(given: Any, first: Any, keys: tuple[str, ...]) -> Any:
    unset = [key for key in keys if getattr(given, key) in (None, "auto", (), {})]
    return dataclasses.replace(given, **{key: getattr(first, key) for key in unset})


def _check_tokens_and_template(
    model: ModelConfig, first: ModelConfig, source: str, record: RunRecord | None
) -> None:
    if model.add_tokens[: len(first.add_tokens)] != first.add_tokens:
        raise ConfigError(
            f"model.add_tokens is {list(model.add_tokens)}, but lora.init_from={source} has trained rows for "
            f"{list(first.add_tokens)}, in that order. Leave model.add_tokens out."
        )
    if record and set(record.resolved.data_format.split(", ")) <= _UNTEMPLATED:
        return  # it has learned no template
    theirs = first.chat_template or (record and (found := _tokenizer_in(source)) and found.chat_template)
    if theirs and model.chat_template and chat_template_text(model.chat_template) != theirs:
        raise ConfigError(
            f"model.chat_template is not the one that lora.init_from={source} was trained with. "
            "Leave it out. To change the template, merge the adapter with rayft export --merge, "
            "and give that as model.name."
        )


def _as_saved(source: str, base: ModelConfig) -> tuple[ModelConfig, LoraConfig]:
    """The settings of an adapter that is not in its run's folder, from its own files."""
    saved, plain = prior_config(source), ModelConfig(name=base.name, revision=base.revision)
    rows = saved.get("trainable_token_indices") or {}
    ids = sorted({one for some in (rows.values() if isinstance(rows, dict) else [rows]) for one in some})
    whole = tuple(saved.get("modules_to_save") or ())
    model = ModelConfig(name=str(saved.get("base_model_name_or_path")), revision=saved.get("revision"))
    tokens = ()
    if ids or _tokenizer_in(source):
        bases = load_tokenizer(plain)
        theirs = _tokenizer_in(source) or bases
        added = theirs.convert_ids_to_tokens(range(len(bases), len(theirs))) if ids or whole else ()
        template = theirs.chat_template if theirs.chat_template != bases.chat_template else None
        model = dataclasses.replace(
            model, add_tokens=tuple(added), chat_template=template if isinstance(template, str) else None
        )
        tokens = tuple(filter(None, theirs.convert_ids_to_tokens(ids)))
    layers, trains_tower = _adapted_layers(source, base)
    targets = (*layers, *(saved.get("target_parameters") or ()))
    return dataclasses.replace(model, train_vision=trains_tower), LoraConfig(
        **prior_settings(saved), targets=targets or "all-linear", train_modules=whole, train_tokens=tokens
    )


def _adapted_layers(source: str, base: ModelConfig) -> tuple[list[str], bool]:
    """The layers that the adapter has tensors for, and whether any is a vision tower's.

    Training on text alone leaves those with a B of zero, and they then do not count.
    """
    opened, files = OpenedModel(dataclasses.replace(base, add_tokens=())), prior_files(source)
    whole = empty_model(opened.architecture, torch.float32)
    in_tower = tuple(f"{ADAPTER_KEY_PREFIX}{part}." for part in vision_parts(whole))
    trains_tower = any(
        files.whole(key).any() for key in files.shapes if key.startswith(in_tower) and ".lora_B." in key
    )
    model = whole if trains_tower else build_skeleton(opened, None).model
    layers = {name for name, module in model.named_modules() if hasattr(module, "weight")}
    paths = {key.partition(".lora_")[0] for key in files.shapes if ".lora_" in key}
    adapted = layers.intersection(name for path in paths for name in spellings(path, model))
    return shortest_names(adapted, [name for name, _ in model.named_modules()]), trains_tower


def _tokenizer_in(source: str, **options: Any) -> Any:
    from transformers import AutoTokenizer

    folder = Path(local_source(source))
    if "tokenizer_config.json" in small_files_in(folder):
        with contextlib.suppress(OSError, ValueError):
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)
    return None
