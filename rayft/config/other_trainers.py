"""Recognising the config files of other trainers, and their names for rayft's settings."""

from collections.abc import Collection
from typing import Literal

Trainer = Literal["axolotl", "LLaMA-Factory", "TRL"]

_LLAMA_FACTORY_KEYS = {"stage", "finetuning_type", "template", "cutoff_len", "dataset", "lora_rank"}
OTHER_NAMES = {
    "model.name": ("base_model", "model_name_or_path"),
    "storage": ("output_dir",),
    "data.train": ("datasets", "dataset", "dataset_name"),
    "data.max_length": ("max_seq_length", "sequence_len", "cutoff_len"),
    "data.eval_fraction": ("val_set_size", "val_size"),
    "lora.r": ("rank", "lora_r", "lora_rank"),
    "lora.alpha": ("lora_alpha",),
    "lora.dropout": ("lora_dropout",),
    "lora.targets": ("target_modules", "lora_target_modules", "lora_target"),
    "lora.train_modules": ("modules_to_save", "lora_modules_to_save"),
    "lora.quantize_base": ("load_in_4bit", "quantization_bit"),
    "train.epochs": ("num_epochs", "num_train_epochs"),
    "train.eval_every": ("eval_steps",),
    "train.patience": ("early_stopping_patience", "early_stopping_steps"),
    "optimizer.lr": ("learning_rate",),
    "optimizer.lora_b_lr_factor": ("loraplus_lr_ratio",),
    "optimizer.embedding_lr_factor": ("embedding_lr", "embedding_lr_scale"),
    "optimizer.warmup_fraction": ("warmup_ratio",),
    "optimizer.schedule": ("lr_scheduler", "lr_scheduler_type", "scheduler"),
    "parallel.activation_checkpointing": ("gradient_checkpointing",),
    "checkpoint.every_steps": ("save_steps",),
    "checkpoint.keep": ("save_total_limit",),
}


def trainer_of(keys: Collection[str]) -> Trainer | None:
    """Whose config has these keys at its top."""
    if "base_model" in keys:
        return "axolotl"
    if "model_name_or_path" in keys:
        return "TRL" if _LLAMA_FACTORY_KEYS.isdisjoint(keys) else "LLaMA-Factory"
    return None
