"""axolotl's config."""

import math
from typing import Any

from rayft.config.sections import OptimizerConfig
from rayft.importing import training_arguments as common
from rayft.importing.sources import set_sources, sources_of
from rayft.importing.translation import Keys, Translation

_OTHER_TASKS = {
    "reward_model": "reward models",
    "process_reward_model": "reward models",
    "processor_type": "training on images or sound; for the text of such a model, remove this key",
    "gptq": "training on GPTQ weights",
    "qat": "quantization-aware training",
    "diffusion": "diffusion objective",
    "kd_trainer": "distillation",
    "unfrozen_parameters": "training of chosen layers without LoRA; see lora.train_modules",
}
_COLUMNS = {"field_messages": "messages", "field_tools": "tools", "field_system": "system"}
_OWN_FORMAT_COLUMNS = {"field_instruction": "prompt", "field_input": "input", "field_output": "completion"}
# What rayft reads without being told.
_USUAL_FIELDS = {
    "field_chosen": ("chosen",),
    "field_rejected": ("rejected",),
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
    _adapter(work)
    _objective(work)
    _data(work)
    per_device, whole = keys.take("micro_batch_size", int, 1), keys.take("batch_size", int, 0)
    accumulation = keys.take("gradient_accumulation_steps", int, max(whole // max(per_device, 1), 1))
    sharing = math.prod(keys.take(f"{kind}_parallel_size", int, 1) for kind in ("context", "tensor"))
    common.batch(work, per_device, accumulation, sharing)
    common.packing(work, "sample_packing")
    common.duration(work, "num_epochs", 1)
    common.optimizer(work, "optimizer", None)
    common.schedule(work, "lr_scheduler", "cosine", usual_warmup=0.0 if "warmup_steps" in keys.left else 0.03)
    if work.settings["optimizer.schedule"] == "cosine":
        floor = keys.take("cosine_min_lr_ratio", float, 0.0)
        if floor == 1:
            work.set("optimizer.schedule", "constant", "a cosine that never falls")
        elif floor:
            work.set("optimizer.min_lr_fraction", floor)
    common.lora_plus(work)
    _embedding_rate(work)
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
        work.carry("lora_dropout", "lora.dropout", float)
        modules = keys.take("lora_target_modules", str | tuple[str, ...], ())
        modules = [modules] if isinstance(modules, str) else list(modules)  # text is a regular expression
        if keys.take("lora_target_linear", bool) or modules == ["all-linear"]:
            work.set("lora.targets", "all-linear")
            if others := [name for name in modules if not name.endswith(("_proj", "all-linear"))]:
                work.differs("lora_target_modules", others, "Only the blocks' linear layers are adapted.")
        else:
            work.set("lora.targets", modules or ["q_proj", "v_proj"], "" if modules else "PEFT's usual ones")
        common.experts(work, keys.take_list("lora_target_parameters"))
        work.set("lora.train_modules", keys.take_list("lora_modules_to_save"))
        work.carry("peft_use_rslora", "lora.rslora", bool)
        work.carry("peft_use_dora", "lora.dora", bool)
        work.carry("lora_model_dir", "lora.init_from")
    common.quantization(work, "load_in_4bit", 4 if keys.take("load_in_4bit", bool) else None)
    common.quantization(work, "load_in_8bit", 8 if keys.take("load_in_8bit", bool) else None)


def _embedding_rate(work: Translation) -> None:
    """Where the embeddings are not trained, the keys are left."""
    settings, keys = work.settings, work.keys
    named = any(name.endswith(("embed_tokens", "lm_head")) for name in settings.get("lora.train_modules", ()))
    if settings.get("lora", True) is None or named or "model.add_tokens" in settings:
        rate, factor = keys.take("embedding_lr", float), keys.take("embedding_lr_scale", float)
        if rate and not factor:
            factor = float(f"{rate / (settings.get('optimizer.lr') or OptimizerConfig.lr):.12g}")
        work.set("optimizer.embedding_lr_factor", factor or None)


def _objective(work: Translation) -> None:
    if not (name := work.keys.take("rl")):
        return
    if name == "dpo":
        common.preference(work, "dpo_loss_type", "+".join(work.keys.take_list("dpo_loss_type")) or name)
    else:
        common.preference(work, "rl", name)
    beta = next((key for key in ("rl_beta", "dpo_beta", "orpo_alpha") if key in work.keys.left), "rl_beta")
    weights = {f"{kind}_weight": f"kto_{kind}_weight" for kind in ("desirable", "undesirable")}
    smoothing = {"label_smoothing": "dpo_label_smoothing"}
    sft_weight = "cpo_alpha" if name == "simpo" else "rpo_alpha"
    common.objective_settings(
        work, {"beta": beta, "gamma": "simpo_gamma", "sft_weight": sft_weight, **smoothing, **weights}
    )
    if name == "simpo":  # TRL's CPO trainer runs it
        work.settings.setdefault("objective.beta", 0.1)
        work.settings.setdefault("objective.sft_weight", 1.0)


def _data(work: Translation) -> None:
    keys = work.keys
    pretrains = "pretraining_dataset" in keys.left
    for key, setting in (
        ("pretraining_dataset" if pretrains else "datasets", "data.train"),
        ("test_datasets", "data.eval"),
    ):
        listed = keys.take(key, str | list[Any], [])
        entries = [{"path": listed}] if isinstance(listed, str) else listed
        datasets = (Keys(entry, f"{key}[{index}].") for index, entry in enumerate(entries))
        set_sources(work, setting, [source for dataset in datasets for source in _sources(work, dataset)])
    if pretrains:
        work.set("data.join_text", True)
        work.differs(
            "pretraining_dataset", "streamed", "rayft tokenizes all of it first. Slice it with split."
        )
    common.held_out(work, "val_set_size")
    work.carry("sequence_len", "data.max_length", int, 512)
    if keys.take("excess_length_strategy", str, "drop") != "truncate" and not work.settings.get(
        "data.join_text"
    ):
        work.remarks["data.max_length"] = "axolotl drops a longer example; rayft cuts its end off"
    if keys.take("train_on_inputs", bool):
        work.set("data.train_on", "all")


def _sources(work: Translation, dataset: Keys) -> list[dict[str, Any]]:
    kind = dataset.take("type", str | dict[str, Any], "")
    columns = {part: dataset.take(key) for key, part in _COLUMNS.items() if key in dataset.left}
    if isinstance(kind, dict):
        own = Keys(kind, f"{dataset.prefix}type.")
        columns |= {
            part: own.take(key) for key, part in (_COLUMNS | _OWN_FORMAT_COLUMNS).items() if key in own.left
        }
        work.leave(own)
    elif kind in ("completion", "pretrain"):
        columns["text"] = dataset.take("field", str, dataset.take("text_column", str, "text"))
        if kind == "completion":
            work.set("data.join_text", True, "axolotl cuts a long text into several examples")
    elif kind.startswith("alpaca"):
        how = "The rows are read, but put in the model's chat template and not in Alpaca's wording."
        work.differs(f"{dataset.prefix}type", kind, how)
    elif kind.partition(".")[0] not in ("", "chat_template"):
        how = "rayft tells the format from the columns. Check it with `rayft data preview`."
        work.differs(f"{dataset.prefix}type", kind, how)
    for key, usual in _USUAL_FIELDS.items():
        if dataset.left.get(key) in usual:
            del dataset.left[key]
    if columns.get("messages") in ("messages", "conversations", "conversation"):
        del columns["messages"]
    sources = sources_of(work, dataset, columns)
    work.leave(dataset)
    return sources
