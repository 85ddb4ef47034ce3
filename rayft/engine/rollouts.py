"""A step of an objective that trains on its own samples: sampled and rewarded once, stored, then replayed.

Each rank samples its own prompts. All ranks then hold the whole step, and the passes are dealt out anew.
"""

import dataclasses
import json
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from rayft.batch import Feed, Image, Prompt, RankBatch, Sequence
from rayft.engine.job import Heartbeat, Job
from rayft.engine.learner import Learner
from rayft.engine.micro_batches import StepBatch
from rayft.engine.saving import Saver
from rayft.engine.step_samples import Rollout, StepSamples
from rayft.errors import RewardError
from rayft.models.initial_weights import derived_seed
from rayft.objectives.choice import samples_per_prompt, training_temperature, trains_on_samples
from rayft.rewards.scoring import Score, as_metrics
from rayft.sampling.request import Request
from rayft.storage.checkpoint_paths import sampled_steps, samples_name
from rayft.storage.location import open_folder

_SHOWN_AT_EACH_END = 500  # characters


class Rollouts:
    """Every rank must call each method."""

    def __init__(self, job: Job, learner: Learner, saver: Saver, heartbeat: Heartbeat) -> None:
        self._job, self._learner, self._saver, self._heartbeat = job, learner, saver, heartbeat
        self._run, self._replays = open_folder(job.run_uri), True

    def step_batch(self, prompts: RankBatch) -> StepBatch:
        """The next step, from this rank's part of its prompts."""
        learner, began = self._learner, time.monotonic()
        step, objective = learner.progress.step + 1, learner.objective
        self._heartbeat.begin(step, "sampling")
        stored = self._stored(step) if self._replays else None
        samples = stored or self._sampled_and_stored(step, prompts)
        metrics = _length_metrics(samples.rollouts) | {"examples": prompts.batch_size}
        metrics |= {"sampling_s": time.monotonic() - began, "replayed": int(stored is not None)}
        advantages = None
        if objective.uses_rewards:
            rewards = np.array([one.reward for one in samples.rollouts], float).reshape(
                prompts.batch_size, -1
            )
            advantages = objective.advantages(rewards).ravel()
            metrics |= _reward_metrics(samples.rollouts, rewards)
        images = self._everyones_images(prompts) if self._job.has_images else {}
        sequences = _sequences(learner, samples.rollouts, advantages, images)
        per_prompt = len(sequences) // prompts.batch_size
        batch = learner.deal([sequences[at : at + per_prompt] for at in range(0, len(sequences), per_prompt)])
        metrics["frac_skipped"] = 1 - sum(map(objective.has_gradient, sequences)) / len(sequences)
        if objective.uses_reference:
            with self._saver.changing(slowly=False):
                batch = learner.with_reference(batch)
        return dataclasses.replace(batch, metrics=metrics)

    def _everyones_images(self, prompts: RankBatch) -> dict[int, tuple[Image, ...]]:
        """A rank may be dealt the samples of another's prompt, and then reads its images from the store."""
        own = _images_of(prompts)
        told = [(group, [(one.digest, one.uri) for one in images]) for group, images in own.items()]
        heard = map(json.loads, self._learner.ranks.each_bytes(json.dumps(told).encode()))
        return {group: tuple(Image(*one) for one in images) for part in heard for group, images in part} | own

    def _stored(self, step: int) -> StepSamples | None:
        """One rank reads, so that all agree. A damaged step is sampled again."""
        ranks, name, content = self._learner.ranks, samples_name(step), b""
        if ranks.rank == 0 and self._run.exists(name):
            content = self._run.read(name)
        content = ranks.each_bytes(content)[0]
        return StepSamples.read(content, f"{self._run}/{name}") if content else None

    def _sampled_and_stored(self, step: int, prompts: RankBatch) -> StepSamples:
        ranks = self._learner.ranks
        own = _sampled(self._job, self._learner, prompts, step, self._heartbeat)
        samples = StepSamples.joined(ranks.each_bytes(StepSamples(own).as_bytes()))
        is_unscored = all(one.reward is None for one in samples.rollouts)
        if step == 1 and self._learner.objective.uses_rewards and is_unscored:
            raise RewardError(
                f"{RewardError.start}returned None for every sample of step 1, so there is "
                "nothing to learn from. Return a number for each answer that can be judged."
            )
        if ranks.rank == 0:  # the update needs this rank's gradients, so it cannot come first
            for later in sampled_steps(self._run) if self._replays else ():
                if later > step:  # it followed from samples that are lost
                    self._run.delete(samples_name(later))
            self._run.write(samples_name(step), samples.as_bytes())
        self._replays = False
        return samples


def eval_batches(job: Job, learner: Learner, feed: Feed) -> Iterator[RankBatch]:
    """What a loss is evaluated on. Prompts get the model's samples, which are not stored."""
    if not trains_on_samples(job.config):
        yield from feed.eval_batches()
        return
    per_prompt, before = samples_per_prompt(job.config), 0
    for prompts in feed.eval_batches():
        # A batch's size depends on the workers, so seeds follow from a prompt's place among all of them.
        among_all = dataclasses.replace(prompts, positions=[before + at for at in prompts.positions])
        own = _sampled(job, learner, among_all, 0, Heartbeat())
        yield RankBatch(
            [(one,) for one in _sequences(learner, own, None, _images_of(among_all))],
            [(one.group - before) * per_prompt + one.sample for one in own],
            prompts.batch_size * per_prompt,
            prompts.set_name,
        )
        before += prompts.batch_size


def _sampled(job: Job, learner: Learner, batch: RankBatch, step: int, heartbeat: Heartbeat) -> list[Rollout]:
    """A group's rewards are computed in the background, while the other groups are sampled."""
    config, per_prompt = job.config, samples_per_prompt(job.config)
    prompts: list[Prompt] = [one.prompt for (one,) in batch.examples if one.prompt]
    requests = [
        Request(
            prompt.ids,
            tuple(derived_seed(config.seed, "sample", step, position, k) for k in range(per_prompt)),
            min(config.sampling.max_tokens, job.longest - len(prompt.ids)),
            prompt.images,
        )
        for prompt, position in zip(prompts, batch.positions, strict=True)
    ]
    rewards, groups = job.rewards if learner.objective.uses_rewards else None, []
    for at, samples in learner.sample(requests, training_temperature(config)):
        prompt, ids = prompts[at], [one.token_ids for one in samples]
        texts, prompt_ids = [learner.text_of(one, after=prompt.ids) for one in ids], np.array(prompt.ids)
        group = [
            Rollout(
                step=step,
                group=batch.positions[at],
                sample=number,
                source=prompt.place,
                prompt=_as_text(prompt),
                completion=texts[number],
                finish_reason=one.finish_reason,
                prompt_ids=prompt_ids,
                completion_ids=np.array(one.token_ids),
                logprobs=np.array(one.logprobs),
            )
            for number, one in enumerate(samples)
        ]
        groups.append((group, rewards and rewards.submit(prompt, texts, ids)))
    with learner.ranks.raising_together(RewardError):
        for group, pending in sorted(groups, key=lambda pair: pair[0][0].group):
            for one, score in zip(group, pending.result(heartbeat), strict=True) if pending else ():
                one.reward, one.rewards = score.total, score.by_name
    return [one for group, _ in groups for one in group]


def _images_of(prompts: RankBatch) -> dict[int, tuple[Image, ...]]:
    return {group: one.images for group, (one,) in zip(prompts.positions, prompts.examples, strict=True)}


def _as_text(prompt: Prompt) -> str:
    if isinstance(prompt.content, str):
        return prompt.content
    return "\n".join(f"{message.get('role')}: {_said(message.get('content'))}" for message in prompt.content)


def _said(content: Any) -> str:
    if not isinstance(content, list):
        return str(content)
    return "".join(part.get("text", "<image>") for part in content)


def _sequences(
    learner: Learner,
    rollouts: list[Rollout],
    advantages: np.ndarray | None,
    images: dict[int, tuple[Image, ...]],
) -> list[Sequence]:
    sequences, tower = [], learner.skeleton.tower
    for at, one in enumerate(rollouts):
        values = {"sampler_logprobs": one.logprobs}
        if advantages is not None:
            values["advantage"] = np.full(len(one.logprobs), advantages[at])
        plain = learner.framing.exchange(one.prompt_ids.tolist(), one.completion_ids.tolist())
        if tower and plain.input_ids[-1] in tower.processor.token_ids:
            plain.input_ids[-1] = 0  # it stays a target, but as an input it would ask for an image
        sequences.append(dataclasses.replace(plain, values=values, images=images.get(one.group, ())))
    return sequences


def _length_metrics(rollouts: list[Rollout]) -> dict[str, Any]:
    lengths = [len(one.completion_ids) for one in rollouts]
    return {
        "completions/mean_length": sum(lengths) / len(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": sum(one.finish_reason == "length" for one in rollouts) / len(lengths),
        # The mean surprise at a drawn token estimates it without bias, and needs no pass.
        "entropy": -float(np.concatenate([one.logprobs for one in rollouts]).mean(dtype=float)),
    }


def _reward_metrics(rollouts: list[Rollout], rewards: np.ndarray) -> dict[str, Any]:
    """`rewards` has a row for each group, and NaN for a sample that no function scored."""
    columns = {("reward", "reward_std"): rewards.ravel()}
    for name in rollouts[0].rewards:
        values = np.array([one.rewards[name] for one in rollouts], float)
        columns[f"rewards/{name}/mean", f"rewards/{name}/std"] = values
    metrics: dict[str, Any] = {}
    for (mean, std), values in columns.items():
        if len(known := values[~np.isnan(values)]):
            metrics |= {mean: float(known.mean()), std: float(known.std(ddof=len(known) > 1))}
    differs = np.fmax.reduce(rewards, axis=1) > np.fmin.reduce(rewards, axis=1)
    metrics["frac_reward_zero_std"] = 1 - float(differs.mean())
    if "reward" in metrics:
        extremes = {
            "train/best": rollouts[np.nanargmax(rewards)],
            "train/worst": rollouts[np.nanargmin(rewards)],
        }
        metrics["samples"] = [
            {"set": name, "prompt": _shown(one.prompt), "answer": _shown(one.completion)}
            | as_metrics(Score(one.reward, one.rewards))
            for name, one in extremes.items()
        ]
    return metrics


def _shown(text: str) -> str:
    """Every step logs some, so the middle of a long text is left to the stored samples."""
    return (
        text
        if len(text) <= 2 * _SHOWN_AT_EACH_END
        else f"{text[:_SHOWN_AT_EACH_END]} [...] {text[-_SHOWN_AT_EACH_END:]}"
    )
