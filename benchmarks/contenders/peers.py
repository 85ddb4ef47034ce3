"""transformers' Trainer and TRL's SFTTrainer and DPOTrainer."""

import dataclasses
import gc
import tempfile
import traceback
from collections.abc import Iterator
from typing import Any

import peft
import torch
import transformers

from benchmarks import machine
from benchmarks.contenders.settings import Setting
from benchmarks.contenders.trial import (
    LORA_ALPHA,
    LORA_R,
    MAX_GRAD_NORM,
    Failure,
    Result,
    Row,
    Trial,
    token_count,
)
from rayft.batch import IGNORED
from rayft.data.store.order import spread

_OUT_OF_MEMORY = "out of memory"


def train(peer: str, setting: Setting, *trials: Trial) -> Iterator[Result | Failure]:
    for trial in trials:
        yield _attempt(peer, setting, trial)


def sweep(peer: str, settings: list[Setting], trial: Trial, compiles: bool) -> Iterator[Result | Failure]:
    """Try each setting, again with checkpointing if none fits, and then perhaps compile the fastest."""
    outcomes: dict[Setting, Result | Failure] = {}

    def attempt(setting: Setting) -> Result | Failure:
        outcomes[setting] = _attempt(peer, setting, trial)
        return outcomes[setting]

    yield from map(attempt, settings)
    if all(isinstance(one, Failure) and one.error == _OUT_OF_MEMORY for one in outcomes.values()):
        yield from (attempt(dataclasses.replace(setting, checkpointing=True)) for setting in settings)
    speeds = {
        setting: one.tokens_per_s(trial) for setting, one in outcomes.items() if isinstance(one, Result)
    }
    if compiles and speeds:
        yield attempt(dataclasses.replace(max(speeds, key=speeds.__getitem__), compile=True))


def _attempt(peer: str, setting: Setting, trial: Trial) -> Result | Failure:
    gc.collect()  # the last attempt's model
    if machine.take_device().type != "cpu":
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats()
    try:
        return _train(peer, setting, trial)
    except torch.OutOfMemoryError:
        return Failure(str(setting), _OUT_OF_MEMORY)
    except Exception:
        return Failure(str(setting), traceback.format_exc(limit=-6))


def _train(peer: str, setting: Setting, trial: Trial) -> Result:
    model, clock = model_for(trial), Clock()
    with tempfile.TemporaryDirectory() as folder:
        build = _dpo_trainer if trial.is_dpo else _sft_trainer if peer == "trl" else _trainer
        trainer = build(model, setting, trial, trainer_arguments(setting, trial, folder))
        trainer.add_callback(clock)
        trainer.train()
    return Result(
        setting=str(setting),
        began=clock.began,
        step_ends=clock.step_ends,
        losses=[entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        peak_memory_bytes=machine.peak_memory_bytes(),
        eval_loss=_eval_loss(model, trial) if trial.eval_rows else None,
    )


def save_adapter(trial: Trial) -> Iterator[str | None]:
    """Where all contenders begin. Each would draw other first weights, and their losses would drift apart."""
    torch.manual_seed(0)
    model_for(dataclasses.replace(trial, init_from=None)).save_pretrained(trial.init_from)
    yield trial.init_from


def model_for(trial: Trial) -> Any:
    # Trained weights stay in fp32, under autocast: in bf16 they would lose small updates.
    dtype = machine.DTYPES[trial.precision] if trial.lora else torch.float32
    device = machine.take_device()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        trial.model, dtype=dtype, device_map=None if device.type == "cpu" else {"": device}
    )
    model.config.use_cache = False  # with a cache, flattened examples would attend to each other
    if trial.init_from:
        return peft.PeftModel.from_pretrained(model, trial.init_from, is_trainable=True)
    if not trial.lora:
        return model
    targets: dict[str, Any] = {"target_modules": "all-linear"}
    if getattr(model.config, "num_experts", 0):  # what rayft adapts in a mixture
        targets["target_modules"] = [f"{name}_proj" for name in "qkvo"]
        targets["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(r=LORA_R, lora_alpha=LORA_ALPHA, task_type="CAUSAL_LM", **targets)
    return peft.get_peft_model(model, lora)


def trainer_arguments(setting: Setting, trial: Trial, folder: str) -> dict[str, Any]:
    on_cpu = machine.take_device().type == "cpu"
    renamed = hasattr(transformers.TrainingArguments, "activation_checkpointing")
    return {
        "output_dir": folder,
        "max_steps": len(trial.steps),
        "per_device_train_batch_size": 1 if setting.packing else setting.micro_batch,
        "gradient_accumulation_steps": len(trial.steps[0]) // setting.micro_batch,
        "train_sampling_strategy": "sequential",
        "optim": "adamw_torch_fused",
        "learning_rate": trial.lr,
        "lr_scheduler_type": "constant",
        "weight_decay": 0.0,
        "max_grad_norm": MAX_GRAD_NORM,
        "bf16": trial.precision == "bf16",
        "use_cpu": on_cpu,
        "dataloader_pin_memory": not on_cpu,
        "activation_checkpointing" if renamed else "gradient_checkpointing": setting.checkpointing,
        "torch_compile": setting.compile,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,  # it waits for the device after every pass
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _trainer(model: Any, setting: Setting, trial: Trial, arguments: dict[str, Any]) -> Any:
    def pad(rows: list[Row]) -> dict[str, torch.Tensor]:
        """As DataCollatorForSeq2Seq does, without a tokenizer."""
        width = max(len(row["input_ids"]) for row in rows)
        width += -width % 128 if setting.few_shapes else 0
        columns = {
            "input_ids": ([row["input_ids"] for row in rows], 0),
            "labels": ([row["labels"] for row in rows], IGNORED),
            "attention_mask": ([[1] * len(row["input_ids"]) for row in rows], 0),
        }
        return {
            name: torch.tensor([one + [filler] * (width - len(one)) for one in values])
            for name, (values, filler) in columns.items()
        }

    return transformers.Trainer(
        model=model,
        args=transformers.TrainingArguments(**arguments, remove_unused_columns=False),
        train_dataset=_rows(setting, trial),
        data_collator=transformers.DataCollatorWithFlattening() if setting.padding_free else pad,
    )


def _sft_trainer(model: Any, setting: Setting, trial: Trial, arguments: dict[str, Any]) -> Any:
    import datasets
    import trl

    config = trl.SFTConfig(
        **arguments,
        **({"pad_to_multiple_of": 128} if setting.few_shapes else {}),
        padding_free=setting.padding_free,
        packing=setting.packing,
        max_length=setting.micro_batch * trial.longest if setting.packing else None,
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    return trl.SFTTrainer(
        model=model,
        args=config,
        train_dataset=datasets.Dataset.from_list(_rows(setting, trial)),
        processing_class=transformers.AutoTokenizer.from_pretrained(trial.model),
    )


def _dpo_trainer(model: Any, setting: Setting, trial: Trial, arguments: dict[str, Any]) -> Any:
    import datasets
    import trl

    class OnTokens(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

    def parted(row: Row) -> Row:
        """TRL learns all that follows the prompt, so what a template adds after the last target must go."""
        parts = {}
        for side, sequence in row.items():
            targets = [at for at, label in enumerate(sequence["labels"]) if label != IGNORED]
            parts["prompt_ids"] = sequence["input_ids"][: targets[0]]
            parts[f"{side}_ids"] = sequence["input_ids"][targets[0] : targets[-1] + 1]
        return parts

    return OnTokens(
        model=model,
        args=trl.DPOConfig(**arguments, max_length=None),
        train_dataset=datasets.Dataset.from_list(list(map(parted, _rows(setting, trial)))),
        processing_class=transformers.AutoTokenizer.from_pretrained(trial.model),
    )


def _rows(setting: Setting, trial: Trial) -> list[Row]:
    if setting.packing:
        return [row for step in trial.steps for row in _packed(step, len(step) // setting.micro_batch)]
    if setting.by_length:
        return [row for step in trial.steps for row in sorted(step, key=lambda row: -token_count([row]))]
    return trial.rows


def _packed(step: list[Row], count: int) -> Iterator[Row]:
    """Rows as TRL's `pack_dataset` makes them. That one would move examples into other steps."""
    lengths = [len(row["input_ids"]) for row in step]
    for places in spread(lengths, count):
        joined = {key: [token for at in places for token in step[at][key]] for key in ("input_ids", "labels")}
        yield joined | {"seq_lengths": [lengths[at] for at in places]}


@torch.no_grad()
def _eval_loss(model: Any, trial: Trial) -> float:
    """Each target weighs the same, whereas `Trainer.evaluate` averages over batches."""
    device, loss_sum, targets = machine.take_device(), 0.0, 0
    model.eval()
    for row in trial.eval_rows:
        count = sum(label != IGNORED for label in row["labels"][1:])
        with torch.autocast(device.type, torch.bfloat16, enabled=trial.precision == "bf16"):
            loss = model(**{key: torch.tensor([row[key]], device=device) for key in row}).loss
        loss_sum, targets = loss_sum + loss.item() * count, targets + count
    return loss_sum / targets


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.began = 0.0
        self.step_ends: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.began = machine.now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step_ends.append(machine.now())
