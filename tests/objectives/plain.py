"""The preference objectives as their papers give them, in a plain loop, one sequence at a time."""

import copy
import random

import torch
from torch.nn.functional import logsigmoid

from tests.support.plain_loop import summed_loss
from tests.support.ranks import batch_of
from tests.support.tiny import VOCABULARY


def pair_rows(count, seed=0):
    generator = random.Random(seed)

    def ids(least, most):
        return [generator.randrange(7, VOCABULARY) for _ in range(generator.randint(least, most))]

    prompts = [ids(2, 9) for _ in range(count)]
    return [{side: joined(prompt, ids(1, 8)) for side in ("chosen", "rejected")} for prompt in prompts]


def labelled_rows(count, seed=0):
    """Good answers, bad answers and pairs."""
    kept = [("chosen",), ("rejected",), ("chosen", "rejected"), ("rejected",), ("rejected",)]
    return [{side: row[side] for side in kept[at % 5]} for at, row in enumerate(pair_rows(count, seed))]


def joined(prompt, answer):
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def step_loss(model, reference, batch, settings):
    """The loss, and each answer's gain over the reference."""
    beta = settings.beta or (2.0 if settings.name == "simpo" else 0.1)

    def scored(row):
        loss, length = summed_loss(model, row)
        with torch.no_grad():
            before = summed_loss(reference, row)[0]
        return {"logp": -loss.double(), "gain": (before - loss).double(), "length": length}

    scores = [{side: scored(sequence) for side, sequence in row.items()} for row in batch]
    if settings.name == "kto":
        drift = max(
            0.0, sum(gains := [scored(row)["gain"].item() for row in _mismatched(batch)]) / len(gains)
        )
        losses = [
            _kto(side, one["gain"], drift, beta, settings) for row in scores for side, one in row.items()
        ]
    else:
        losses = [_pair(row["chosen"], row["rejected"], beta, settings) for row in scores]
    good = [row["chosen"] for row in scores if "chosen" in row]
    nll = -sum(one["logp"] for one in good) / max(1, sum(one["length"] for one in good))
    return sum(losses) / len(losses) + (settings.sft_weight + (settings.name == "orpo")) * nll, scores


def _pair(good, bad, beta, settings):
    means = [one["logp"] / one["length"] for one in (good, bad)]
    if settings.name == "ipo":
        return (good["gain"] / good["length"] - bad["gain"] / bad["length"] - 1 / (2 * beta)) ** 2
    if settings.name == "orpo":
        odds = [mean.exp() / (1 - mean.exp()) for mean in means]
        return -beta * logsigmoid((odds[0] / odds[1]).log())
    simple = settings.name == "simpo"
    margin = beta * (means[0] - means[1]) - settings.gamma if simple else beta * (good["gain"] - bad["gain"])
    return -(1 - settings.label_smoothing) * logsigmoid(margin) - settings.label_smoothing * logsigmoid(
        -margin
    )


def _kto(side, gain, drift, beta, settings):
    if side == "chosen":
        return settings.desirable_weight * (1 - torch.sigmoid(beta * (gain - drift)))
    return settings.undesirable_weight * (1 - torch.sigmoid(beta * (drift - gain)))


def _mismatched(batch):
    for row, following in zip(batch, batch[1:] + batch[:1], strict=True):
        own = next(iter(row.values()))
        for other in following.values():
            answer = [label for label in other["labels"] if label != -100]
            yield own | joined(own["input_ids"][: own["labels"].count(-100)], answer)


def prefer_plainly(model, rows, config, eval_rows=()):
    """At a constant rate. The last step has the evaluation's loss, and its scores."""
    settings, reference = config.optimizer, copy.deepcopy(model).eval()
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, steps = torch.optim.AdamW(weights, settings.lr, settings.betas, settings.eps, 0.0), []
    for step in range(1, config.train.max_steps + 1):
        loss, _ = step_loss(model, reference, batch_of(rows, config.train.batch_size, step), config.objective)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, settings.max_grad_norm)
        steps.append({"step": step, "loss": loss.item(), "grad_norm": norm.item(), "lr": settings.lr})
        optimizer.step()
        optimizer.zero_grad()
    if eval_rows:
        loss, scores = step_loss(model, reference, list(eval_rows), config.objective)
        steps[-1] |= {"eval_loss": loss.item(), "scores": scores}
    return steps
