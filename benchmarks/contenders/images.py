"""TRL's SFTTrainer on images."""

import itertools
import tempfile
from collections.abc import Iterator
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
from benchmarks.contenders.trial import LORA_ALPHA, LORA_R, Result, Trial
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
                model=_model(trial),
                args=trl.SFTConfig(**arguments, max_length=None, dataloader_num_workers=loaders),
                train_dataset=data,
                processing_class=processor.own,
                callbacks=[clock],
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


def _model(trial: Trial) -> Any:
    device = machine.take_device()
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        trial.model,
        dtype=machine.DTYPES[trial.precision],
        device_map=None if device.type == "cpu" else {"": device},
    )
    model.config.get_text_config().use_cache = model.config.use_cache = False
    linear = {layer for layer in model.get_decoder().modules() if isinstance(layer, torch.nn.Linear)}
    targets = [name for name, layer in model.named_modules() if layer in linear]
    return peft.get_peft_model(
        model, peft.LoraConfig(r=LORA_R, lora_alpha=LORA_ALPHA, target_modules=targets)
    )
