import copy
import dataclasses
import functools
import math
import random
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch
from pyarrow import parquet

from rayft.batch import IGNORED, Prompt, RankBatch, Sequence
from rayft.engine.step_samples import StepSamples
from rayft.errors import ConfigError, SetupError
from rayft.models.forward.wrapper import ModelWrapper
from rayft.objectives.choice import check_objective
from rayft.run.inputs.functions import checked_loss, checked_rewards
from tests.support.nf4 import rounded
from tests.support.plain_loop import assert_same_steps, load_model, with_adapter
from tests.support.ranks import ListFeed, RankError, run_engine, train_bare
from tests.support.tiny import save_model, tiny_config, token_rows

MAX_TOKENS, PER_PROMPT = 6, 4
END_IDS = tuple(range(2, 45))  # so many that a random model's answers differ in length
ROWS = token_rows(10)  # with batches of 4, the third step is short


def evenness(completion_ids, number, **_):
    """Every third prompt's samples are all equal, and the second prompt's first is left unscored."""
    scores = [
        0.1 if row % 3 == 0 else statistics.fmean(token % 2 == 0 for token in ids)
        for ids, row in zip(completion_ids, number, strict=True)
    ]
    return [None, *scores[1:]] if number[0] == 1 else scores


def length(completion_ids, number, **_):
    return [None if number[0] in (0, 1, 3, 6, 9) else len(ids) for ids in completion_ids]


def luck(completions, **_):
    return [random.SystemRandom().random() for _ in completions]


def constant(completions, **_):
    return [1.0] * len(completions)


def undecided(completions, **_):
    return [None] * len(completions)


def reinforce(sequence):
    assert sequence.advantage.shape == ()
    drift = sequence.logprobs.detach() - sequence.sampler_logprobs
    return {"loss": -(sequence.advantage + 0.5) * sequence.logprobs.sum(), "drift": drift.abs().sum()}


class PromptFeed(ListFeed):
    def _own(self, batch):
        own = super()._own(batch)
        prompts = [
            Prompt(batch[at]["input_ids"], "text", columns={"number": ROWS.index(batch[at])})
            for at in own.positions
        ]
        examples = [
            (Sequence(np.array(one.ids), np.full(len(one.ids), IGNORED), prompt=one),) for one in prompts
        ]
        return RankBatch(examples, own.positions, own.batch_size)


def on_prompts(rewards, send, job, feed):
    """Returns how many tokens each of this rank's training passes was fed."""
    job = dataclasses.replace(job, rewards=rewards, end_ids=END_IDS, longest=job.longest + MAX_TOKENS)
    fed, batch = [], ModelWrapper.batch

    def counting(model, sequences, device, seeds=None):
        made = batch(model, sequences, device, seeds)
        fed.extend([made.inputs["input_ids"].numel()] * bool(seeds and "/" in seeds[0]))
        return made

    ModelWrapper.batch = counting
    run_engine(send, job, PromptFeed(**vars(feed)))
    return fed


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


def config_for(model, folder, *more):
    rewards = f"rewards=[{__file__}:evenness, {{function: {__file__}:length, weight: 0.25}}]"
    sampling = f"sampling.max_tokens={MAX_TOKENS}", f"sampling.per_prompt={PER_PROMPT}"
    steps = "optimizer.schedule=constant", "train.max_steps=3"
    return tiny_config(model, folder, "objective.name=grpo", rewards, *sampling, *steps, *more)


def train(config, workers=1):
    function = functools.partial(on_prompts, checked_rewards(config))
    return train_bare(config, ROWS, workers, function=function, loss=checked_loss(config)[0])


def stored_file(config, step):
    return Path(config.storage, config.name, "samples", f"step-{step:06d}.parquet")


def stored(config, step):
    return parquet.read_table(stored_file(config, step)).to_pylist()


def plain_advantages(rows, scale):
    """From the samples' tokens, and not from their stored rewards."""
    groups = []
    for start in range(0, len(rows), PER_PROMPT):
        ids = [row["completion_ids"] for row in rows[start : start + PER_PROMPT]]
        number = [[row["input_ids"] for row in ROWS].index(rows[start]["prompt_ids"])] * PER_PROMPT
        pairs = zip(evenness(ids, number), length(ids, number), strict=True)
        groups.append([None if one is None else one + 0.25 * (other or 0) for one, other in pairs])
    everyone, advantages = [one for group in groups for one in group if one is not None], []
    for group in groups:
        known = [one for one in group if one is not None]
        spread = 1 if scale == "none" else statistics.stdev(known if scale == "group" else everyone) + 1e-4
        advantages += [0 if one is None else (one - statistics.mean(known)) / spread for one in group]
    return advantages, everyone


def logprobs(model, row, temperature):
    logits = model(torch.tensor([row["prompt_ids"] + row["completion_ids"]])).logits[0]
    predicting = logits[len(row["prompt_ids"]) - 1 : -1] / temperature
    return predicting.log_softmax(dim=1).gather(1, torch.tensor(row["completion_ids"])[:, None])[:, 0]


def reinforce_plainly(model, config):
    """One sample at a time, on those that the run stored. The policy gradient is written as -A log p."""
    start, temperature = copy.deepcopy(model), config.sampling.temperature or 1
    weights, settings = [one for one in model.parameters() if one.requires_grad], config.optimizer
    optimizer, steps = torch.optim.AdamW(weights, settings.lr, settings.betas, settings.eps, 0), []
    for step in range(1, config.train.max_steps + 1):
        rows, loss, kl = stored(config, step), 0, 0
        advantages, rewards = plain_advantages(rows, config.objective.scale_rewards)
        tokens, beta = sum(len(row["completion_ids"]) for row in rows), config.objective.beta or 0
        for row, advantage in zip(rows, advantages, strict=True):
            own = logprobs(model, row, temperature)
            assert row["logprobs"] == pytest.approx(own.tolist(), abs=1e-4), "it sampled with other weights"
            ahead = (own - logprobs(start, row, temperature)).detach().double()
            kl += ((-ahead).exp() + ahead - 1).sum().item() / tokens
            advantage += 0.5 * bool(config.objective.loss)
            # The gradient of the reverse KL is the expectation of its log-ratio times that of log p.
            ((beta * ahead - advantage) * own).sum().div(tokens).backward()
            loss -= advantage * (own.sum().item() if config.objective.loss else len(own)) / tokens
        norm = torch.nn.utils.clip_grad_norm_(weights, settings.max_grad_norm).item()
        steps.append({"step": step, "loss": loss + beta * kl, "grad_norm": norm, "lr": settings.lr, "kl": kl})
        steps[-1] |= {"reward": statistics.mean(rewards), "reward_std": statistics.stdev(rewards)}
        optimizer.step()
        optimizer.zero_grad()
    return steps


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("tuning", "workers", "strategy", "beta", "more"),
    [
        ("lora", 1, "fsdp", 0, ["parallel.reshard=false"]),
        ("full", 3, "fsdp", 0.3, ["sampling.temperature=0.7", "parallel.micro_batch_tokens=40"]),
        ("lora", 3, "zero3", 0.3, ["objective.scale_rewards=step"]),
        slow("full", 1, "zero3", 0, ["objective.scale_rewards=none"]),
        slow("lora", 3, "fsdp", 0, ["parallel.sequence=3"]),
        slow("lora", 1, "fsdp", 0.3, ["parallel.reshard=false", f"objective.loss={__file__}:reinforce"]),
        slow("qlora", 3, "zero3", 0, []),
        slow("qlora", 1, "fsdp", 0.3, []),
        slow("full", 1, "zero3", 0.3, []),
    ],
)
def test_it_equals_the_plain_loop_on_the_same_samples(tuning, workers, strategy, beta, more, llama, tmp_path):
    model, settings = load_model(llama), [f"parallel.strategy={strategy}", f"objective.beta={beta}", *more]
    if tuning == "qlora":
        settings.append("lora.quantize_base=nf4")
        for layer in (one for one in model.model.layers.modules() if isinstance(one, torch.nn.Linear)):
            layer.weight.data = rounded(layer.weight)
    if tuning != "full":
        model = with_adapter(model, tmp_path / "prior")
    way = "lora=null" if tuning == "full" else f"lora.init_from={tmp_path / 'prior'}"
    config = config_for(llama, tmp_path, way, *settings)
    steps, expected = train(config, workers).steps, reinforce_plainly(model, config)
    assert_same_steps(steps, expected, keys=("loss", "grad_norm", "lr", "reward", "reward_std"))
    if beta:
        assert [step["kl"] for step in steps] == pytest.approx([one["kl"] for one in expected], 1e-3, 1e-9)
        assert steps[-1]["kl"] > 1e-3
    assert all(step["sampling/sampling_logp_difference/mean"] < 1e-4 for step in steps)


@pytest.fixture(scope="module")
def lucky(llama, tmp_path_factory):
    """A run with a random reward, whose last checkpoint is lost, and the steps that it had logged."""
    settings = (
        f"rewards=[{__file__}:luck]",
        "train.max_steps=4",
        "checkpoint.every_steps=2",
        "objective.beta=0.1",
    )
    config = config_for(llama, tmp_path_factory.mktemp("lucky"), *settings)
    run = train(config)
    run.store.remove(4)
    return config, run


def test_after_a_fault_other_workers_replay_the_stored_steps_with_their_random_rewards(lucky):
    config, first = lucky
    files = [stored_file(config, step).read_bytes() for step in (3, 4)]
    again = train(config, 3)
    again.store.remove(4)
    assert_same_steps(again.steps, first.steps[2:], keys=("loss", "grad_norm", "reward", "kl"))
    assert [step["batch_digest"] for step in again.steps] == [one["batch_digest"] for one in first.steps[2:]]
    assert [step["replayed"] for step in (*first.steps, *again.steps)] == [0, 0, 0, 0, 1, 1]
    assert files == [stored_file(config, step).read_bytes() for step in (3, 4)]


def test_a_damaged_step_is_sampled_again_and_so_are_those_after_it(lucky):
    config, first = lucky
    before, content = stored(config, 3), stored_file(config, 3).read_bytes()
    stored_file(config, 3).write_bytes(content[: len(content) // 2])
    again = train(config, 2)
    again.store.remove(4)
    assert [step["replayed"] for step in again.steps] == [0, 0]
    assert again.steps[0]["reward"] != first.steps[2]["reward"]
    assert [row["completion_ids"] for row in stored(config, 3)] == [row["completion_ids"] for row in before]


def test_a_changed_token_or_a_later_format_is_not_replayed(lucky, tmp_path):
    file = stored_file(lucky[0], 1)
    content, column = bytearray(file.read_bytes()), parquet.read_metadata(file).row_group(0).column(9)
    assert column.path_in_schema.startswith("completion_ids") and StepSamples.read(bytes(content))
    content[column.dictionary_page_offset + column.total_compressed_size - 2] ^= 1
    assert StepSamples.read(bytes(content)) is None
    later = parquet.read_table(file).replace_schema_metadata({"rayft_samples_version": "2"})
    parquet.write_table(later, tmp_path / "later")
    with pytest.raises(SetupError, match="Upgrade rayft"):
        StepSamples.read((tmp_path / "later").read_bytes())


def test_datasets_reads_the_samples_and_the_metrics_are_theirs(lucky, tmp_path):
    import datasets

    config, run = lucky
    table = datasets.Dataset.from_parquet(str(stored_file(config, 1).with_name("*")), cache_dir=str(tmp_path))
    assert len(table) == (4 + 4 + 2 + 4) * PER_PROMPT
    rows, step = [row for row in table if row["step"] == 1], run.steps[0]
    ids = [row["completion_ids"] for row in rows]
    cut = [one[-1] not in END_IDS for one in ids]
    assert [row["finish_reason"] == "length" for row in rows] == cut and 0 < sum(cut) < len(cut)
    expected = {
        "examples": 4,
        "target_tokens": sum(map(len, ids)),
        "completions/mean_length": statistics.mean(map(len, ids)),
        "completions/clipped_ratio": statistics.fmean(cut),
        "entropy": -statistics.mean(one for row in rows for one in row["logprobs"]),
        "rewards/luck/mean": statistics.mean(row["rewards/luck"] for row in rows),
        "frac_reward_zero_std": 0,
    }
    assert {key: step[key] for key in expected} == pytest.approx(expected)
    ranked = sorted(rows, key=lambda row: row["reward"])
    assert [one["answer"] for one in step["samples"]] == [ranked[-1]["completion"], ranked[0]["completion"]]


def test_a_prompt_is_computed_once_and_only_for_samples_that_have_a_gradient(llama, tmp_path):
    config = config_for(llama, tmp_path, "train.max_steps=1", "train.batch_size=10")
    run, rows = train(config, 2), stored(config, 1)
    trained = [row for row, one in zip(rows, plain_advantages(rows, "group")[0], strict=True) if one]
    assert run.steps[0]["frac_skipped"] == pytest.approx(1 - len(trained) / len(rows))
    assert run.steps[0]["frac_reward_zero_std"] == pytest.approx(0.4)
    wholes = [tuple(row["prompt_ids"] + row["completion_ids"]) for row in trained]
    fed = list(map(sum, run.results))
    assert sum(fed) == len({ids[:end] for ids in wholes for end in range(1, len(ids))})
    assert min(fed) > 0.7 * max(fed)


@pytest.mark.parametrize("layout", ["parallel.reshard=false", slow("parallel.strategy=zero3")])
def test_a_step_whose_rewards_are_all_equal_runs_no_sample(layout, llama, tmp_path):
    run = train(config_for(llama, tmp_path, f"rewards=[{__file__}:constant]", layout), 2)
    assert [(step["loss"], step["grad_norm"], step["frac_skipped"]) for step in run.steps] == [(0, 0, 1)] * 3
    assert run.results == [[], []]


def test_rewards_that_score_nothing_end_the_run_before_a_step_is_stored(llama, tmp_path):
    config = config_for(llama, tmp_path, f"rewards=[{__file__}:undecided]")
    with pytest.raises(RankError, match="None for every sample of step 1"):
        train(config)
    assert not stored_file(config, 1).exists()


def test_a_token_that_the_sampler_found_far_less_likely_counts_twice_at_most(llama, tmp_path):
    config = config_for(llama, tmp_path, "train.max_steps=1")
    first = train(config)
    first.store.remove(1)
    samples = StepSamples.read(stored_file(config, 1).read_bytes())
    for one in samples.rollouts:
        one.logprobs = one.logprobs - math.log(5)
    stored_file(config, 1).write_bytes(samples.as_bytes())
    [step] = train(config).steps
    assert step["grad_norm"] == pytest.approx(2 * first.steps[0]["grad_norm"], rel=1e-4)
    assert step["sampling/sampling_logp_difference/mean"] == pytest.approx(math.log(5), rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["rewards=[]"], "there are none"),
        (["sampling.per_prompt=1"], "per_prompt above 1"),
        (["sampling.temperature=0"], "draws none"),
        (["objective.gamma=1"], "gamma does nothing"),
        (["objective.name=dpo", "objective.beta=0"], "learns nothing"),
        (["objective.name=dpo", "objective.scale_rewards=none"], "use grpo"),
    ],
)
def test_settings_under_which_nothing_is_learned_are_refused(settings, words, tmp_path):
    with pytest.raises(ConfigError, match=words):
        check_objective(config_for("model", tmp_path, *settings))
