"""LLaMA-Factory's config, with the datasets that it names in dataset_info.json."""

import json
import posixpath
import re
from pathlib import Path
from typing import Any

from rayft.errors import ConfigError
from rayft.importing import training_arguments as common
from rayft.importing.translation import PREFERENCE_COLUMNS, Keys, Translation, set_sources

_COLUMNS = {"prompt": "prompt", "query": "input", "response": "completion"}
_COLUMNS |= {name: name for name in ("messages", "system", "tools", "chosen", "rejected")}
_COLUMNS |= {"kto_tag": "label", "images": "images"}
_OTHER_OPTIMIZERS = ("use_muon", "use_galore", "use_apollo", "use_badam", "use_adam_mini")
_EPOCH_ENDS = {"interleave_under": "one dataset", "interleave_over": "every dataset"}
_USUAL_TAGS = {"role", "content", "user", "assistant", "system", "tool", "from", "value", "human", "gpt"}
_USUAL_TAGS |= {"observation", "function_call"}
_USUAL_PIXELS = 768 * 768
_MIRRORS = ("ms_hub_url", "om_hub_url")


def translate(work: Translation) -> None:
    keys = work.keys
    if not keys.take("do_train", bool, False):
        raise ConfigError(
            "It has no `do_train: true`, so it does not train. See rayft export, eval and generate."
        )
    common.place(work)
    work.carry("model_name_or_path", "model.name")
    work.carry("model_revision", "model.revision")
    if keys.take("pure_bf16", bool):
        keys.left["bf16"] = "true"
    common.precision(work)
    if keys.take("train_from_scratch", bool):
        work.set("model.pretrained", False)
    work.set("model.add_tokens", keys.take_list("add_special_tokens"))
    _template(work)
    stage = keys.take("stage", str, "sft")
    _objective(work, stage)
    _adapter(work)
    _data(work, stage)
    common.batch(
        work,
        keys.take("per_device_train_batch_size", int, 8),
        keys.take("gradient_accumulation_steps", int, 1),
    )
    is_neat = keys.take("neat_packing", bool)
    if is_neat:
        keys.left["packing"] = "true"
    common.packing(work, "packing", attends_across=not is_neat)
    common.duration(work, "num_train_epochs", 3)
    common.optimizer(work, "optim", 5e-5, _OTHER_OPTIMIZERS)
    if common.schedule(work, "lr_scheduler_type", "linear"):
        common.warmup(work)
    common.lora_plus(work)
    common.intervals(work)
    common.patience(work, "early_stopping_steps")
    common.reporting(work, "llamafactory")


def _template(work: Translation) -> None:
    template, thinking = work.keys.take("template"), work.keys.take("enable_thinking", bool)
    if thinking is not None:
        work.set("model.template_arguments", {"enable_thinking": thinking})
    if thinking is False:
        work.differs("enable_thinking", False, "Thoughts in the data are removed there, and learned here.")
    if template == "chatml":
        work.set("model.chat_template", template)
    elif template:
        work.differs("template", template, "rayft uses the model's own, unless model.chat_template is set.")


def _adapter(work: Translation) -> None:
    keys = work.keys
    kind = keys.take("finetuning_type", str, "lora")
    if kind == "lora":
        work.carry("lora_rank", "lora.r", int, 8)
        work.carry("lora_alpha", "lora.alpha", float, 2 * work.settings["lora.r"])
        common.lora_dropout(work)
        targets = keys.take_list("lora_target")
        common.targets(work, ["all-linear"] if targets in ([], ["all"]) else targets, [])
        work.set("lora.train_modules", keys.take_list("additional_target"))
        common.tied_embeddings(work, "additional_target", common.trained_embeddings(work))
        if "lora.train_modules" not in work.settings:  # new tokens then have both trained
            common.tied_embeddings(work, "add_special_tokens", work.settings.get("model.add_tokens", []))
        work.carry("use_rslora", "lora.rslora", bool)
        work.carry("use_dora", "lora.dora", bool)
        _prior_adapter(work)
    else:
        work.settings["lora"] = None
        if kind != "full":
            work.lacks("finetuning_type", kind, "tuning other than full, LoRA and DoRA")
    common.quantization(work, "quantization_bit", keys.take("quantization_bit", int))
    for key, usual in (("quantization_method", ("bnb", "bitsandbytes")), ("quantization_type", ("nf4",))):
        if keys.left.get(key) in usual:
            del keys.left[key]


def _prior_adapter(work: Translation) -> None:
    key = "adapter_name_or_path"
    folders, is_merged = work.keys.take_list(key), work.keys.take("create_new_adapter", bool)
    if not folders:
        return
    common.prior_adapter(work, folders[0])
    remedy = "merge with `llamafactory-cli export`, and give the result as model_name_or_path"
    if folders[1:]:
        work.lacks(key, folders, f"way to start from several adapters; {remedy}")
    elif is_merged:
        work.differs("create_new_adapter", True, f"rayft trains the old adapter on. For a new one, {remedy}.")
    elif work.objective in common.WITH_REFERENCE and "ref_model" not in work.keys.left:
        how = "The reference model is the bare base there. Here it includes this adapter."
        work.differs(key, folders[0], how)


def _objective(work: Translation, stage: str) -> None:
    if stage == "dpo":
        common.preference(work, "pref_loss", work.keys.take("pref_loss", str, "sigmoid"))
    elif stage not in ("sft", "pt"):
        common.preference(work, "stage", stage)
    names = {"beta": "pref_beta", "sft_weight": "pref_ftx", "gamma": "simpo_gamma"}
    names |= {"label_smoothing": "dpo_label_smoothing"}
    weights = {"desirable_weight": "kto_chosen_weight", "undesirable_weight": "kto_rejected_weight"}
    common.objective_settings(work, names | weights)
    how = "The supervised loss counts each answer the same there, and each token here."
    if work.objective == "orpo":
        work.differs("pref_loss", "orpo", how)
    elif weight := work.settings.get("objective.sft_weight"):
        work.differs("pref_ftx", weight, how)


def _data(work: Translation, stage: str) -> None:
    keys = work.keys
    folder, most = keys.take("dataset_dir", str, "data"), keys.take("max_samples", int)
    media, has_images = keys.take("media_dir", str, folder), False
    for key, setting in (("dataset", "data.train"), ("eval_dataset", "data.eval")):
        names = keys.take_list(key)
        sources = [_source(work, folder, name, stage, most, key == "eval_dataset") for name in names]
        for source in (one for one in sources if "images" in one.get("columns", ())):
            has_images = True
            if media != "ONLINE" and media != posixpath.dirname(source.get("path", "")):
                source["image_folder"] = media
        if key == "dataset":
            _mix(work, sources)
        if key == "eval_dataset" and keys.take("eval_on_each_dataset", bool):
            for source, name in zip(sources, names, strict=True):
                source["name"] = re.sub(r"[^\w-]", "_", name)[-64:]
        set_sources(work, setting, sources)
    if has_images:
        _vision(work)
    common.held_out(work, "val_size")
    work.carry("cutoff_len", "data.max_length", int, 2048)
    if stage == "pt":
        work.set("data.join_text", keys.take("packing", bool, True))
    else:
        how = "A longer example loses the ends of both its prompt and its answer there, and its own end here."
        work.differs("cutoff_len", work.settings["data.max_length"], how)
    if not work.settings.get("data.join_text"):
        work.set("data.too_long", "cut")
    if keys.take("disable_shuffling", bool):
        work.set("data.shuffle", False)
    if keys.take("train_on_prompt", bool):
        work.set("data.train_on", "all")
    if keys.take("mask_history", bool):
        work.set("data.train_on", "last_answer")


def _vision(work: Translation) -> None:
    work.carry("image_max_pixels", "model.max_image_pixels", int, _USUAL_PIXELS)
    tower, projector = (
        not work.keys.take(f"freeze_{part}", bool, True) for part in ("vision_tower", "multi_modal_projector")
    )
    work.set("model.train_vision", tower or projector or None)
    if tower != projector:
        how = "rayft tunes the vision tower and its projector together. To tune neither, remove train_vision."
        work.differs("freeze_vision_tower", not tower, how)
    if work.keys.take("freeze_language_model", bool):
        work.lacks("freeze_language_model", True, "tuning of the vision tower alone")


def _mix(work: Translation, sources: list[dict[str, Any]]) -> None:
    """`concat` and `interleave_once` use each row once, as sources without weights do."""
    strategy = work.keys.take("mix_strategy", str, "concat")
    if strategy not in _EPOCH_ENDS or len(sources) < 2:
        return
    weights = work.keys.take_list("interleave_probs") or ["1"] * len(sources)
    if len(weights) != len(sources):
        raise ConfigError(f"interleave_probs must have one number for each of the {len(sources)} datasets.")
    for source, weight in zip(sources, weights, strict=True):
        source["weight"] = Keys({"interleave_probs": weight}).take("interleave_probs", float)
    extreme = "largest" if strategy == "interleave_over" else "smallest"
    how = (
        f"There an epoch ends when {_EPOCH_ENDS[strategy]} is used up: its length is the {extreme} of each "
        "dataset's rows divided by its share. Here it is the sum of their rows, unless "
        "train.max_steps sets the length."
    )
    work.differs("mix_strategy", strategy, how)


def _source(
    work: Translation, folder: str, name: str, stage: str, most: int | None, evaluates: bool
) -> dict[str, Any]:
    entry = Keys({"hf_hub_url": name} if folder == "ONLINE" else _described(folder, name), f"{name}.")
    is_alpaca = entry.take("formatting", str, "alpaca") == "alpaca" and stage != "pt"
    for key in ("ranking", *_MIRRORS):  # the columns tell the format
        entry.left.pop(key, None)
    file, cloud = entry.take("file_name"), entry.take("cloud_file_name")
    source = {
        "path": entry.take("hf_hub_url") or cloud or (file and f"{folder}/{file}"),
        "config": entry.take("subset"),
    }
    if not source["path"]:
        work.lacks("dataset", name, "loading scripts, and no hub but Hugging Face's")
    split = entry.take("split", str, "train")
    is_implied = split == "train" and bool(file or cloud or not evaluates)
    source["split"] = f"{split}[:{most}]" if most else None if is_implied else split
    if set(entry.take("tags", dict[str, str], {}).values()) - _USUAL_TAGS:
        work.differs(
            f"{name}.tags", "unusual roles or keys", "Rename them, or `rayft data preview` will refuse."
        )
    columns = Keys(entry.left.pop("columns", {}), f"{name}.columns.")
    if media := columns.left.keys() & {"videos", "audios"}:
        work.lacks("dataset", name, f"training on {min(media)}")
    if is_alpaca and (not columns.left or "query" in columns.left):
        how = "An input follows its instruction on the next line there, and after a blank line here."
        work.differs("dataset", name, how)
    if stage == "pt":
        columns.left.setdefault("prompt", "instruction")
    parts = {"prompt": "text"} if stage == "pt" else _COLUMNS
    named = {part: columns.take(key) for key, part in parts.items() if key in columns.left}
    usual = {(part, part) for part in PREFERENCE_COLUMNS} | {
        ("messages", "messages"),
        ("messages", "conversations"),
    }
    source["columns"] = {part: column for part, column in named.items() if (part, column) not in usual}
    if columns.left.get("history") == "history":
        del columns.left["history"]
    work.leave(columns)
    work.leave(entry)
    return {key: value for key, value in source.items() if value}


def _described(folder: str, name: str) -> Any:
    path = Path(folder, "dataset_info.json")
    try:
        return json.loads(path.read_bytes())[name]
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"Cannot read {path}, which describes the dataset {name}: {getattr(error, 'strerror', error)}. "
            "Run this in the folder where you run LLaMA-Factory, or make dataset_dir a folder here."
        ) from None
    except (KeyError, TypeError):
        raise ConfigError(f"{path} has no dataset {name}. Add it there, or correct the name.") from None
