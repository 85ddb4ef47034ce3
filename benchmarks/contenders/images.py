"""TRL's SFTTrainer on images."""

import functools
import itertools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

from benchmarks import machine
from benchmarks.captions import SIDE
from benchmarks.contenders.peers import Clock, trainer_arguments
from benchmarks.contenders.settings import Setting
from benchmarks.contenders.trial import LORA_ALPHA, LORA_R, Result, Row, Trial
from rayft.batch import IGNORED
from rayft.config.sections import ModelConfig
from rayft.models.opened import OpenedModel

_LOADERS_FOR_A_GPU = 4


def train(trial: Trial, micro_batches: list[int]) -> Iterator[Result]:
    """Once for each number of examples in a pass."""
    # The model's own processor, set to as many tiles as rayft's.
    processor = OpenedModel(ModelConfig(name=trial.model, max_image_pixels=SIDE**2)).processor
    assert processor, f"{trial.model} takes no images"
    rows = [
        {"images": row["images"], "prompt": row["messages"][:-1], "completion": row["messages"][-1:]}
        for step in trial.steps
        for row in sorted(step, key=lambda row: -len(str(row["messages"])))
    ]
    data = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    loaders = 0 if machine.take_device().type == "cpu" else _LOADERS_FOR_A_GPU
    for size in micro_batches:
        setting, clock = Setting(size, by_length=size > 1), Clock()
        with tempfile.TemporaryDirectory() as folder:
            arguments = trainer_arguments(setting, trial, folder)
            trainer = trl.SFTTrainer(
                model=peft.PeftModel.from_pretrained(_base(trial), trial.init_from, is_trainable=True),
                args=trl.SFTConfig(**arguments, max_length=None, dataloader_num_workers=loaders),
                train_dataset=data,
                processing_class=processor.own,
                callbacks=[clock],
            )
            trainer.data_collator = functools.partial(
                _to_the_end_of_turn, trainer.data_collator, processor.own
            )
            trainer.train()
        steps = [entry for entry in trainer.state.log_history if "loss" in entry]
        so_far = [0, *(step["num_tokens"] for step in steps)]
        yield Result(
            setting=str(setting),
            began=clock.began,
            step_ends=clock.step_ends,
            losses=[step["loss"] for step in steps],
            peak_memory_bytes=machine.peak_memory_bytes(),
            logged=[{"tokens": after - before} for before, after in itertools.pairwise(so_far)],
        )
        del trainer


def save_adapter(trial: Trial) -> Iterator[str | None]:
    """Where both trainers begin."""
    model = _base(trial)
    linear = {layer for layer in model.get_decoder().modules() if isinstance(layer, torch.nn.Linear)}
    targets = [name for name, layer in model.named_modules() if layer in linear]
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=LORA_R, lora_alpha=LORA_ALPHA, target_modules=targets)
    peft.get_peft_model(model, lora).save_pretrained(trial.init_from)
    yield trial.init_from


def _to_the_end_of_turn(collate: Callable[[list[Row]], Any], processor: Any, rows: list[Row]) -> Any:
    """TRL also learns the line break that a template puts after an answer's end. No model writes that."""
    batch = collate(rows)
    for labels in batch["labels"]:
        last = (labels != IGNORED).nonzero().max()
        if processor.decode(labels[last]).isspace():
            labels[last] = IGNORED
    return batch


def _base(trial: Trial) -> Any:
    device = machine.take_device()
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        trial.model,
        dtype=machine.DTYPES[trial.precision],
        device_map=None if device.type == "cpu" else {"": device},
    )
    model.config.get_text_config().use_cache = model.config.use_cache = False
    return model
