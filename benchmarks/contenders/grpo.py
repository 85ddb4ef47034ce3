"""TRL's GRPOTrainer."""

import gc
import tempfile
from collections.abc import Iterator

import datasets
import transformers
import trl

from benchmarks import machine
from benchmarks.contenders.peers import Clock, model_for, trainer_arguments
from benchmarks.contenders.settings import Setting
from benchmarks.contenders.trial import Result, Trial
from benchmarks.sums import MAX_TOKENS, PER_PROMPT, right_sum

_PAGE = 16  # small enough that a prompt's samples share most of it


def train(trial: Trial, micro_batches: list[int], continuous: bool) -> Iterator[Result]:
    """Once for each number of samples in a training pass. It samples a whole step at once in any case."""
    for size in micro_batches:
        yield _train(trial, Setting(size), continuous)
        gc.collect()


def _train(trial: Trial, setting: Setting, continuous: bool) -> Result:
    clock, samples = Clock(), len(trial.steps[0]) * PER_PROMPT
    cache = {"page_size": _PAGE, "num_blocks": 8 * samples, "max_batch_tokens": 8 * samples}
    with tempfile.TemporaryDirectory() as folder:
        arguments = trainer_arguments(setting, trial, folder)
        arguments["gradient_accumulation_steps"] = samples // setting.micro_batch
        config = trl.GRPOConfig(
            **arguments,
            num_generations=PER_PROMPT,
            max_completion_length=MAX_TOKENS,
            shuffle_dataset=False,
            use_transformers_continuous_batching=continuous,
            transformers_continuous_batching_config=cache,
        )
        model = model_for(trial)
        model.config.use_cache = True
        trainer = trl.GRPOTrainer(
            model=model,
            reward_funcs=right_sum,
            args=config,
            train_dataset=datasets.Dataset.from_list(trial.rows),
            processing_class=transformers.AutoTokenizer.from_pretrained(trial.model, padding_side="left"),
            callbacks=[clock],
        )
        trainer.train()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    losses, memory = [step["loss"] for step in steps], machine.peak_memory_bytes()
    return Result(str(setting), clock.began, clock.step_ends, losses, memory, logged=steps)
