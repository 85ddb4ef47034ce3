"""LLaMA-Factory's config, with the datasets that it names in dataset_info.json."""

import json
import re
from pathlib import Path
from typing import Any

from rayft.errors import ConfigError
from rayft.importing import training_arguments as common
from rayft.importing.sources import set_sources
from rayft.importing.translation import Keys, Translation

_COLUMNS = {"prompt": "prompt", "query": "input", "response": "completion"}
_COLUMNS |= {name: name for name in ("messages", "system", "tools")}
_USUAL_COLUMNS = {"chosen": "chosen", "rejected": "rejected", "kto_tag": "label", "history": "history"}
_USUAL_TAGS = {"role", "content", "user", "assistant", "system", "tool", "from", "value", "human", "gpt"}
_USUAL_TAGS |= {"observation", "function_call"}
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
    _adapter(work)
    stage = keys.take("stage", str, "sft")
    _objective(work, stage)
    _data(work, stage)
    common.batch(
        work,
        keys.take("per_device_train_batch_size", int, 8),
        keys.take("gradient_accumulation_steps", int, 1),
    )
    for key in ("packing", "neat_packing"):
        common.packing(work, key)
    common.duration(work, "num_train_epochs", 3)
    common.optimizer(work, "optim", 5e-5)
    common.schedule(work, "lr_scheduler_type", "linear")
    common.lora_plus(work)
    common.intervals(work)
    common.patience(work, "early_stopping_steps")
    common.reporting(work, "llamafactory")


def _template(work: Translation) -> None:
    template, thinking = work.keys.take("template"), work.keys.take("enable_thinking", bool)
    if thinking is not None:
        work.set("model.template_arguments", {"enable_thinking": thinking})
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
        work.carry("lora_dropout", "lora.dropout", float)
        targets = keys.take_list("lora_target")
        work.set("lora.targets", "all-linear" if targets in ([], ["all"]) else targets)
        common.experts(work, [])
        work.set("lora.train_modules", keys.take_list("additional_target"))
        work.carry("use_rslora", "lora.rslora", bool)
        work.carry("use_dora", "lora.dora", bool)
        if "," not in str(keys.left.get("adapter_name_or_path")):  # several are merged first
            work.carry("adapter_name_or_path", "lora.init_from")
    else:
        work.settings["lora"] = None
        if kind != "full":
            work.lacks("finetuning_type", kind, "tuning other than full, LoRA and DoRA")
    common.quantization(work, "quantization_bit", keys.take("quantization_bit", int))
    for key, usual in (("quantization_method", ("bnb", "bitsandbytes")), ("quantization_type", ("nf4",))):
        if keys.left.get(key) in usual:
            del keys.left[key]


def _objective(work: Translation, stage: str) -> None:
    if stage == "dpo":
        common.preference(work, "pref_loss", work.keys.take("pref_loss", str, "sigmoid"))
    elif stage not in ("sft", "pt"):
        common.preference(work, "stage", stage)
    if "objective.name" in work.settings:
        work.carry("pref_beta", "objective.beta", float, 0.1)
    names = {"sft_weight": "pref_ftx", "gamma": "simpo_gamma", "label_smoothing": "dpo_label_smoothing"}
    weights = {"desirable_weight": "kto_chosen_weight", "undesirable_weight": "kto_rejected_weight"}
    common.objective_settings(work, names | weights)


def _data(work: Translation, stage: str) -> None:
    keys = work.keys
    folder, most = keys.take("dataset_dir", str, "data"), keys.take("max_samples", int)
    weights = (
        keys.take_list("interleave_probs") if keys.take("mix_strategy", str, "concat") != "concat" else []
    )
    for key, setting in (("dataset", "data.train"), ("eval_dataset", "data.eval")):
        names = keys.take_list(key)
        sources = [_source(work, folder, name, stage, most) for name in names]
        for source, weight in zip(sources, weights if key == "dataset" else [], strict=False):
            source["weight"] = weight
        if key == "eval_dataset" and keys.take("eval_on_each_dataset", bool):
            for source, name in zip(sources, names, strict=True):
                source["name"] = re.sub(r"[^\w-]", "_", name)[-64:]
        set_sources(work, setting, sources)
    common.held_out(work, "val_size")
    work.carry("cutoff_len", "data.max_length", int, 2048)
    if stage == "pt":
        work.set("data.join_text", keys.take("packing", bool, True))
    if keys.take("train_on_prompt", bool):
        work.set("data.train_on", "all")
    if keys.take("mask_history", bool):
        work.set("data.train_on", "last_answer")


def _source(work: Translation, folder: str, name: str, stage: str, most: int | None) -> dict[str, Any]:
    entry = Keys({"hf_hub_url": name} if folder == "ONLINE" else _described(folder, name), f"{name}.")
    for key in ("formatting", "ranking", *_MIRRORS):  # the columns tell the format
        entry.left.pop(key, None)
    file, cloud = entry.take("file_name"), entry.take("cloud_file_name")
    source = {
        "path": entry.take("hf_hub_url") or cloud or (file and f"{folder}/{file}"),
        "config": entry.take("subset"),
    }
    if not source["path"]:
        work.lacks("dataset", name, "loading scripts, and no hub but Hugging Face's")
    split = entry.take("split", str, "train")
    source["split"] = f"{split}[:{most}]" if most else None if split == "train" else split
    if set(entry.take("tags", dict[str, str], {}).values()) - _USUAL_TAGS:
        work.differs(
            f"{name}.tags", "unusual roles or keys", "Rename them, or `rayft data preview` will refuse."
        )
    columns = Keys(entry.left.pop("columns", {}), f"{name}.columns.")
    if media := columns.left.keys() & {"images", "videos", "audios"}:
        work.lacks("dataset", name, f"training on {min(media)}")
    parts = {"prompt": "text"} if stage == "pt" else _COLUMNS
    source["columns"] = {part: columns.take(key) for key, part in parts.items() if key in columns.left}
    if source["columns"].get("messages") in ("messages", "conversations"):
        del source["columns"]["messages"]
    columns.left = {key: value for key, value in columns.left.items() if _USUAL_COLUMNS.get(key) != value}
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
