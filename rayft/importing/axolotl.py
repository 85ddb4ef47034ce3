"""axolotl's config."""

import re
from pathlib import Path
from typing import Any

from rayft.importing import training_arguments as common
from rayft.importing.translation import PREFERENCE_COLUMNS, Keys, Translation, set_sources, sources_of

_OTHER_TASKS = {
    "reward_model": "reward models",
    "process_reward_model": "reward models",
    "gptq": "training on GPTQ weights",
    "qat": "quantization-aware training",
    "diffusion": "diffusion objective",
    "kd_trainer": "distillation from stored log-probabilities; see objective.teacher",
    "unfrozen_parameters": "training of chosen layers without LoRA; see lora.train_modules",
}
_COLUMNS = {"field_messages": "messages", "field_tools": "tools", "field_system": "system"}
_COLUMNS |= {f"field_{part}": part for part in ("prompt", "completion", "chosen", "rejected", "label")}
_COLUMNS |= {"field_instruction": "prompt", "field_input": "input", "field_output": "completion"}
_FORMATS = {f"{part}_format" for part in ("prompt", "completion", "chosen", "rejected")}
_USUAL_WARMUP, _LONGEST_USUAL_WARMUP = 0.03, 100
_HUB_ID = re.compile(r"[\w-]+/(?!.*\.(jsonl?|csv|parquet|arrow|txt)\b)[\w.-]+")
# What rayft reads without being told.
_USUAL_FIELDS = {
    "field_thinking": ("reasoning_content", "thinking"),
    "template_thinking_key": ("reasoning_content", "thinking"),
    "message_field_role": ("role", "from"),
    "message_field_content": ("content", "value"),
    "message_property_mappings": (
        {"role": "role", "content": "content"},
        {"role": "from", "content": "value"},
    ),
    "roles": ({role: [role] for role in ("system", "user", "assistant")},),
    "roles_to_train": (["assistant"],),
    "train_on_eos": ("turn",),
    "ds_type": ("json", "csv", "parquet", "arrow", "text"),
}


def translate(work: Translation) -> None:
    keys = work.keys
    for key, what in _OTHER_TASKS.items():
        if (value := keys.left.pop(key, "false")) not in ("false", "False"):
            work.lacks(key, value, what)
    common.place(work)
    _model(work)
    _objective(work)
    _adapter(work)
    _data(work, has_images := bool(keys.take("processor_type")))
    if has_images:
        _vision(work)
    _batch(work)
    common.duration(work, "num_epochs", 1)
    _optimizer(work)
    _schedule(work)
    common.intervals(work)
    common.patience(work, "early_stopping_patience")
    common.samples(work, "eval_table_size")
    work.carry("wandb_project", "wandb.project")
    work.carry("wandb_entity", "wandb.entity")
    work.carry("use_tensorboard", "tensorboard", bool)
    work.carry("mlflow_tracking_uri", "mlflow.uri")
    work.carry("mlflow_experiment_name", "mlflow.experiment")


def _model(work: Translation) -> None:
    keys = work.keys
    work.carry("base_model", "model.name")
    work.carry("revision_of_model", "model.revision")
    common.precision(work)
    if keys.take("reinit_weights", bool):
        work.set("model.pretrained", False)
    work.set(
        "model.add_tokens", keys.take_list("tokens") if isinstance(keys.left.get("tokens"), list) else None
    )
    work.carry("chat_template_kwargs", "model.template_arguments", dict[str, Any])
    work.carry("chat_template_jinja", "model.chat_template")
    template = keys.take("chat_template", str, "tokenizer_default")
    if template == "chatml":
        work.set("model.chat_template", template)
    elif template != "jinja" and not template.startswith("tokenizer_default"):
        work.differs(
            "chat_template", template, "rayft uses the model's own, unless model.chat_template is set."
        )
    special = Keys(keys.left.pop("special_tokens", {}), "special_tokens.")
    special.left.pop("pad_token", None)  # rayft trains on no padding
    work.leave(special)


def _adapter(work: Translation) -> None:
    keys = work.keys
    adapter = keys.take("adapter")
    if adapter not in ("lora", "qlora"):
        work.settings["lora"] = None
        if adapter:
            work.lacks("adapter", adapter, "adapters other than LoRA and DoRA")
    else:
        work.carry("lora_r", "lora.r", int, 8)
        work.carry("lora_alpha", "lora.alpha", float, 8)
        common.lora_dropout(work)
        modules = keys.take("lora_target_modules", str | tuple[str, ...], ())
        modules = [modules] if isinstance(modules, str) else list(modules)  # text is a regular expression
        if keys.take("lora_target_linear", bool):
            if others := [name for name in modules if not name.endswith(("_proj", "all-linear"))]:
                work.differs("lora_target_modules", others, "Only the blocks' linear layers are adapted.")
            modules = ["all-linear"]
        common.targets(work, modules, keys.take_list("lora_target_parameters"))
        work.set("lora.train_modules", keys.take_list("lora_modules_to_save"))
        if not keys.take("peft_ensure_weight_tying", bool):
            common.tied_embeddings(work, "lora_modules_to_save", common.trained_embeddings(work))
        work.carry("peft_use_rslora", "lora.rslora", bool)
        work.carry("peft_use_dora", "lora.dora", bool)
        common.prior_adapter(work, prior := keys.take("lora_model_dir"))
        if prior and work.objective in common.WITH_REFERENCE:
            how = f"Under {work.objective} axolotl ignores it and starts a new adapter. rayft starts from it."
            work.differs("lora_model_dir", prior, how)
    common.quantization(work, "load_in_4bit", 4 if keys.take("load_in_4bit", bool) else None)
    common.quantization(work, "load_in_8bit", 8 if keys.take("load_in_8bit", bool) else None)


def _batch(work: Translation) -> None:
    keys = work.keys
    per_device, whole = keys.take("micro_batch_size", int, 1), keys.take("batch_size", int, 0)
    accumulation = keys.take("gradient_accumulation_steps", int, max(whole // max(per_device, 1), 1))
    context = keys.take("context_parallel_size", int, keys.take("sequence_parallel_degree", int, 1))
    sharing = max(context * keys.take("tensor_parallel_size", int, 1), 1)
    common.batch(work, per_device, accumulation, sharing)
    common.packing(work, "sample_packing")
    if work.objective == "sft" and work.gpus // sharing > 1:
        how = "axolotl's loss is the mean of each GPU's mean. In rayft's, every token counts the same."
        work.differs("--gpus", work.gpus, how)


def _optimizer(work: Translation) -> None:
    keys = work.keys
    if work.has_adapter and "loraplus_lr_ratio" in keys.left:
        common.lora_plus(work)
        if keys.take("weight_decay", float):
            work.remarks["optimizer.lora_b_lr_factor"] = "no weight decay, which axolotl's LoRA+ ignores"
    common.optimizer(work, "optimizer", None)
    # Where the embeddings are not trained, their keys are left.
    if not work.has_adapter or common.trained_embeddings(work) or "model.add_tokens" in work.settings:
        factor, rate = keys.take("embedding_lr_scale", float), work.settings.get("optimizer.lr")
        if rate and not factor:
            factor = float(f"{keys.take('embedding_lr', float, 0) / rate:.12g}")
        work.set("optimizer.embedding_lr_factor", factor or None)


def _schedule(work: Translation) -> None:
    if common.schedule(work, "lr_scheduler", "cosine"):
        _warmup(work)
    if work.settings["optimizer.schedule"] == "cosine":
        floor = work.keys.take("cosine_min_lr_ratio", float, 0.0)
        if floor == 1:
            work.set("optimizer.schedule", "constant", "a cosine that never falls")
        elif floor:
            work.set("optimizer.min_lr_fraction", floor)


def _warmup(work: Translation) -> None:
    """axolotl rounds a share of the steps down, caps its default, and turns one step into two."""
    steps, ratio = work.keys.take("warmup_steps", float), work.keys.take("warmup_ratio", float)
    if steps and steps < 1:  # a share, as in transformers
        work.set("optimizer.warmup_fraction", steps)
        return
    total, remark = work.settings.get("train.max_steps"), ""
    if steps is None and total and ratio != 0:
        steps = int(ratio * total) if ratio else min(int(_USUAL_WARMUP * total), _LONGEST_USUAL_WARMUP)
        remark = "axolotl's share of max_steps" if ratio else "axolotl's default: 3%, and at most 100"
        if work.objective == "sft":
            remark += "; fewer there if num_epochs has fewer steps"
        else:
            how = "Here the warm-up is a share of these. axolotl takes it of the steps in num_epochs."
            work.differs("max_steps", total, how)
    if steps is not None:
        work.set("optimizer.warmup_steps", 2 if steps == 1 else int(steps), remark)
    elif ratio != 0:
        work.set(
            "optimizer.warmup_fraction",
            ratio or _USUAL_WARMUP,
            "rayft rounds it up to whole steps, axolotl down",
        )
    if steps is None and ratio is None:
        how = (
            "axolotl then warms up for 3% of the steps, but at most 100. If `rayft plan` shows over 3,333 "
            "steps, write warmup_steps: 100 in place of warmup_fraction."
        )
        work.differs("warmup_steps", None, how)


def _objective(work: Translation) -> None:
    if not (name := work.keys.take("rl")):
        return
    if name == "dpo":
        common.preference(work, "dpo_loss_type", "+".join(work.keys.take_list("dpo_loss_type")) or name)
    else:
        common.preference(work, "rl", name)
    beta = next((key for key in ("rl_beta", "dpo_beta", "orpo_alpha") if key in work.keys.left), "rl_beta")
    weights = {f"{kind}_weight": f"kto_{kind}_weight" for kind in ("desirable", "undesirable")}
    sft_weight = "cpo_alpha" if name == "simpo" else "rpo_alpha"
    common.objective_settings(
        work, {"beta": beta, "gamma": "simpo_gamma", "sft_weight": sft_weight, **weights}
    )
    common.trl_label_smoothing(work, "dpo_label_smoothing")
    if name == "simpo":  # TRL's CPO trainer runs it
        work.settings.setdefault("objective.sft_weight", 1.0)
    if name == "orpo":
        work.differs("rl", name, "Its supervised loss includes the prompt there, and only the answer here.")
    elif work.settings.get("objective.sft_weight"):
        how = "That loss is a mean over each micro-batch there, and over the step's tokens here."
        work.differs(sft_weight, work.settings["objective.sft_weight"], how)


def _data(work: Translation, has_images: bool) -> None:
    keys = work.keys
    pretrains = "pretraining_dataset" in keys.left
    sources: list[dict[str, Any]] = []
    for key, setting in (
        ("pretraining_dataset" if pretrains else "datasets", "data.train"),
        ("test_datasets", "data.eval"),
    ):
        listed = keys.take(key, str | list[Any], [])
        entries = [{"path": listed}] if isinstance(listed, str) else listed
        datasets = (Keys(entry, f"{key}[{index}].") for index, entry in enumerate(entries))
        found = [source for dataset in datasets for source in _sources(work, dataset)]
        for source in found if key == "test_datasets" else ():
            if _HUB_ID.fullmatch(source["path"] or "") and not Path(source["path"]).exists():
                source.setdefault("split", "test")
        for source in found if has_images else ():
            source["image_folder"] = "."  # axolotl opens a path from the working directory
        set_sources(work, setting, found)
        sources += found
    if pretrains:
        work.set("data.join_text", True)
        how = (
            "rayft tokenizes all of it first, so slice it with split. It joins the texts into full blocks, "
            "in which they see each other."
        )
        work.differs("pretraining_dataset", "streamed", how)
    common.held_out(work, "val_set_size")
    work.carry("sequence_len", "data.max_length", int, 512)
    if has_images:
        work.settings["data.max_length"] = None
        work.remarks["data.max_length"] = "the model's context: axolotl does not limit examples with images"
    if not pretrains:
        _too_long(work, ["text" in source.get("columns", ()) for source in sources])
    if work.objective == "sft" and keys.take("train_on_inputs", bool):
        work.set("data.train_on", "all")


def _vision(work: Translation) -> None:
    keys = work.keys
    if size := keys.take("image_size", int | tuple[int, int]):
        work.set("model.max_image_pixels", size * size if isinstance(size, int) else size[0] * size[1])
        how = "rayft has the model's processor scale an image to about that many pixels, and adds no padding."
        work.differs("image_size", size, how)
    if keys.take("freeze_mm_modules", bool):
        return
    if not work.has_adapter:
        work.set("model.train_vision", True, "as without freeze_mm_modules")
    elif "language_model" not in str(work.settings.get("lora.targets")):
        how = (
            "axolotl also adapts the vision layers that the targets match. For that, set model.train_vision."
        )
        work.differs("freeze_mm_modules", False, how)


def _too_long(work: Translation, is_text: list[bool]) -> None:
    """Whatever the strategy, axolotl goes on with a long plain text in further examples."""
    strategy = work.keys.take("excess_length_strategy", str, "drop")
    cuts = strategy == "truncate" and not all(is_text)
    work.set("data.too_long", "cut" if cuts else "drop")
    if cuts and any(is_text):
        work.differs(
            "excess_length_strategy", strategy, "rayft then also cuts plain text, and loses the rest."
        )
    elif strategy == "raise":
        work.differs("excess_length_strategy", strategy, "rayft leaves a longer example out, and counts it.")


def _sources(work: Translation, dataset: Keys) -> list[dict[str, Any]]:
    kind = dataset.take("type", str | dict[str, Any], "")
    columns, is_joined = _columns(dataset), False
    if isinstance(kind, dict):
        own = Keys(kind, f"{dataset.prefix}type.")
        is_joined = work.objective != "sft" and _FORMATS.isdisjoint(own.left)
        if is_joined:
            own.left.pop("field_system", None)  # only a format would use it
        else:
            how = "The rows are put in the model's chat template, in place of this format."
            work.differs(f"{dataset.prefix}type", "a format of its own", how)
        columns |= _columns(own)
        work.leave(own)
    elif kind in ("completion", "pretrain"):
        columns["text"] = dataset.take("field", str, dataset.take("text_column", str, "text"))
    elif work.objective != "sft" and kind in ("", "passthrough.default"):
        common.trl_plain_strings(work, f"{dataset.prefix}path", dataset.left.get("path"))
    elif kind.startswith("alpaca"):
        how = "The rows are read, but put in the model's chat template and not in Alpaca's wording."
        work.differs(f"{dataset.prefix}type", kind, how)
    elif kind.partition(".")[0] not in ("", "chat_template"):
        how = (
            "rayft tells the format from the columns, and uses the model's chat template and not this "
            "type's wording. Check it with `rayft data preview`."
        )
        work.differs(f"{dataset.prefix}type", kind, how)
    for key, usual in _USUAL_FIELDS.items():
        if dataset.left.get(key) in usual:
            del dataset.left[key]
    if columns.get("messages") in ("messages", "conversations", "conversation"):
        del columns["messages"]
    sources = sources_of(work, dataset, columns)
    work.leave(dataset)
    return [{**source, "template": False} for source in sources] if is_joined else sources


def _columns(dataset: Keys) -> dict[str, str]:
    named = {part: dataset.take(key) for key, part in _COLUMNS.items() if key in dataset.left}
    return {part: name for part, name in named.items() if name != part or part not in PREFERENCE_COLUMNS}
