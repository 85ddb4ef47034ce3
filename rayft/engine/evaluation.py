"""An evaluation: the objective's metrics, and answers to its prompts, scored by the rewards and shown."""

import itertools
import json
from collections import Counter
from typing import Any

from rayft.batch import Feed
from rayft.engine.job import Heartbeat, Job
from rayft.engine.learner import Learner
from rayft.engine.rollouts import eval_batches
from rayft.errors import RewardError
from rayft.models.initial_weights import derived_seed
from rayft.objectives.choice import answers_per_prompt
from rayft.rewards.scoring import Score, as_metrics, mean_scores
from rayft.sampling.request import Request

_USUALLY_SHOWN = 8  # prompts of each set


def evaluate(job: Job, learner: Learner, feed: Feed, heartbeat: Heartbeat) -> dict[str, Any]:
    """Every rank must call it, and gets the same. The table of answers is `samples`."""
    metrics = {} if learner.objective.uses_rewards else learner.evaluate(eval_batches(job, learner, feed))
    return metrics | (_answer_metrics(job, learner, heartbeat) if job.prompts else {})


def _answer_metrics(job: Job, learner: Learner, heartbeat: Heartbeat) -> dict[str, Any]:
    """The seeds do not change, so that steps compare fairly."""
    config, ranks = job.config, learner.ranks
    temperature, count = config.sampling.temperature or 0.0, answers_per_prompt(config)
    own, shown, groups = range(ranks.rank, len(job.prompts), ranks.count), _shown(job), []
    seeds = [tuple(derived_seed(config.seed, "answer", at, k) for k in range(count)) for at in own]
    requests = [
        Request(job.prompts[at].ids, each, config.sampling.max_tokens, job.prompts[at].images)
        for at, each in zip(own, seeds, strict=True)
    ]
    for number, samples in learner.sample(requests, temperature):
        ids, prompt = [one.token_ids for one in samples], job.prompts[own[number]]
        texts = [learner.text_of(one, after=prompt.ids) for one in ids]
        groups.append((own[number], samples, texts, job.rewards and job.rewards.submit(prompt, texts, ids)))

    found = []
    with ranks.raising_together(RewardError):
        for at, samples, texts, pending in sorted(groups, key=lambda group: group[0]):
            scores = pending.result(heartbeat) if pending else [Score(None, {})] * count
            found += [
                (at, len(one.token_ids), one.finish_reason, text if at in shown else None, vars(score))
                for one, text, score in zip(samples, texts, scores, strict=True)
            ]
    everyones = (one for part in ranks.each_bytes(json.dumps(found).encode()) for one in json.loads(part))
    numbers, lengths, endings, answers, values = zip(*sorted(everyones, key=lambda one: one[0]), strict=True)
    scores = [Score(**one) for one in values]
    means = mean_scores(scores) | {
        "completions/mean_length": sum(lengths) / len(lengths),
        "completions/clipped_ratio": endings.count("length") / len(endings),
    }
    rows = [
        _row(job, learner, at, answer) | (as_metrics(score) if job.rewards else {})
        for at, answer, score in zip(numbers, answers, scores, strict=True)
        if at in shown
    ]
    return means | {"samples": rows}


def _shown(job: Job) -> set[int]:
    seen, shown = Counter[str | None](), set()
    for at, prompt in enumerate(job.prompts):
        seen[prompt.set_name] += 1
        if seen[prompt.set_name] <= (job.config.train.eval_samples or _USUALLY_SHOWN):
            shown.add(at)
    return shown


def _row(job: Job, learner: Learner, at: int, answer: str) -> dict[str, Any]:
    """An image is shown as one placeholder, and the row's file and line tell which it is."""
    prompt, tower = job.prompts[at], learner.skeleton.tower
    parts = tower.processor.token_ids if tower else ()
    ids = [one for before, one in itertools.pairwise([-1, *prompt.ids]) if one != before or one not in parts]
    return {
        "set": prompt.set_name,
        **({"source": prompt.place} if job.has_images else {}),
        "prompt": learner.text_of(ids),
        "expected": prompt.answer,
        "answer": answer.strip(),
    }
