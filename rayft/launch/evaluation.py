"""`rayft.evaluate`: a run's scores beside the base model's. It changes nothing in the run's folder."""

import contextlib
import dataclasses
import math
import os
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from rayft.batch import Prompt
from rayft.config.data import STORED_PREFIX
from rayft.config.rules import check_combinations
from rayft.config.sections import Config, as_rewards
from rayft.data.feeding.feed import LocalFeed
from rayft.data.preparing.executors import JoinCluster
from rayft.data.preparing.prompts import eval_prompts
from rayft.data.store.prepared import PreparedData
from rayft.engine.job import Job
from rayft.errors import ConfigError, TrainingError, damage_explained, storage_errors
from rayft.inference.answer_file import json_line, new_file
from rayft.inference.eval_inputs import EvalData, eval_config
from rayft.inference.scoring import BeforeAndAfter, score
from rayft.launch.cluster.connection import connection
from rayft.launch.in_process import process_group
from rayft.models.forward.limits import check_length
from rayft.objectives.choice import answers_per_prompt, objective_of, trains_on_samples, with_samples
from rayft.packages import check_this_machine
from rayft.process import Signals
from rayft.run.inputs.functions import LOSS, REWARDS, checked_rewards, stored_loss
from rayft.run.inputs.model_checks import check_model, check_takes_images
from rayft.run.inputs.teacher import check_teacher_reads, check_teacher_sees, stored_teacher
from rayft.run.inputs.vocabulary import end_ids_of, vocabulary_for, with_lengths
from rayft.run.snapshot import StepChoice
from rayft.run.stored_run import Location, StoredRun, open_run
from rayft.tracking.console.quiet import quiet_libraries

_SPARE_TOKENS = 18  # with the end token, twice
_LARGEST_EXPONENT = 700.0  # beyond it a perplexity is no longer a float


@dataclass(frozen=True, kw_only=True)
class Scores:
    loss: float | None
    """None for a run that learned from rewards."""
    perplexity: float | None
    exact_match: float | None
    """The share of answers that equal the expected one, if answers were asked for."""
    metrics: dict[str, float] = field(default_factory=dict)
    """`token_accuracy`, or a preference objective's, under which perplexity is the chosen answers'.

    Each named set adds `loss/NAME`, and the others likewise. Rewards add `reward` and `reward/NAME`,
    and any answers `completions/mean_length` and `completions/clipped_ratio`.
    """


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    step: int
    examples: int
    answered: int
    """How many of the examples `exact_match` covers."""
    trained: Scores
    base: Scores


def evaluate(
    run: Location,
    overrides: Iterable[str] = (),
    *,
    step: StepChoice = None,
    answers: Location | None = None,
    rows: int = 100,
    rewards: Any = None,
    on_notice: Callable[[str], None] = lambda text: None,
) -> Evaluation:
    """Score a run on its evaluation data, or on what an override such as `data.eval=test.jsonl` names.

    With `answers`, both models also answer the first `rows` examples, into that new JSON Lines file.
    `rewards` replaces the run's, and takes functions too.
    """
    if rows < 1:
        raise ConfigError(f"rows is {rows}, but must be at least 1.")
    stored = open_run(run)
    config = eval_config(stored, overrides := list(overrides))
    config = config if rewards is None else dataclasses.replace(config, rewards=rewards)
    if rewards:
        check_combinations(config)
    if objective_of(config).uses_rewards and not config.rewards:
        raise ConfigError(f"objective.name={config.objective.name} is evaluated by its rewards. Give some.")
    _check_named(config)
    functions = checked_rewards(config)
    # Workers get the functions with the job, and need only their names in the config.
    config = dataclasses.replace(
        config, rewards=tuple(one for one, _ in functions.functions) if functions else ()
    )
    stored = dataclasses.replace(stored, record=dataclasses.replace(stored.record, config=config))
    answers_place = None if answers is None else new_file(os.fspath(answers), "--answers")
    check_this_machine(config.parallel.strategy)
    signals = Signals()
    with signals.handled(), quiet_libraries(), damage_explained(), contextlib.ExitStack() as stack:
        snapshot = stack.enter_context(stored.held_snapshot(step, on_notice))
        with connection(config, signals) as cluster:
            stored.check_base()
            loss, teacher = stored_loss(stored.record), stored_teacher(stored.record, stored.model)
            sources = EvalData(config, stored)
            model = check_model(config, stored.model, has_begun=True).model
            if cluster:
                cluster.open()
            data = sources.prepare(on_notice, on_cluster=bool(cluster))
            check_length(model, longest := with_samples(config, data.longest))
            if teacher:
                check_teacher_reads(teacher, longest)
            if data.has_images:
                check_takes_images(config, stored.model)
                if teacher:
                    check_teacher_sees(teacher, stored.model)
            prompts = _prompts(
                config, stored, data, rows if answers_place else 0, cluster.open if cluster else None
            )
            if functions:
                functions.check(prompts)
            if (most := config.train.eval_prompts) and most <= len(prompts) < data.eval_examples:
                on_notice(
                    f"Only the first {most:,} prompts of each set are answered. "
                    "For all of them, add train.eval_prompts=null."
                )
            is_set = any(one.startswith("sampling.max_tokens=") for one in overrides)
            has_limit = is_set or bool(functions) or trains_on_samples(config)
            job = Job(
                config=_showing(config, rows, prompts, stored.model.tokenizer, has_limit),
                run_uri=snapshot.uri,
                steps_per_epoch=1,
                longest=longest,
                has_eval=True,
                resume_step=0,
                group_id="eval",
                node_sizes=(1,),
                loss=loss,
                teacher=teacher,
                has_images=data.has_images,
                end_ids=end_ids_of(stored.record, vocabulary_for(stored.model)),
                prompts=tuple(prompts),
                rewards=functions,
            )
            if cluster:
                from rayft.launch.scoring_group import score_on_workers  # Ray Train takes a second to import

                found = score_on_workers(
                    job, snapshot, data, stored.inputs, on_notice, is_one_machine=cluster.is_one_machine
                )
            else:
                with process_group(config):
                    found = score(job, snapshot, LocalFeed(data, config, 0, 1))
        if not math.isfinite(found.base.get("loss", 0) + found.trained.get("loss", 0)):
            raise TrainingError(
                f"A loss is not finite in {config.model.precision}. Add model.precision=fp32."
            )
    answered = list(_side_by_side(found, rows, answers_per_prompt(config))) if answers_place else []
    if answers_place:
        with storage_errors(f"write {answers}"):
            answers_place[0].write(answers_place[1], b"".join(map(json_line, answered)))
    return Evaluation(
        step=snapshot.step,
        examples=data.eval_examples,
        answered=sum(one["match"] is not None for one in answered),
        trained=_scores(config, found.trained, [one["match"] for one in answered]),
        base=_scores(config, found.base, [one["base_match"] for one in answered]),
    )


def _check_named(config: Config) -> None:
    """Of a function that was given as an object, the run's record has only the name."""
    rewards = [reward.function for reward in as_rewards(config.rewards)]
    for key, functions, form in ((REWARDS, rewards, "[{}]"), (LOSS, [config.objective.loss], "{}")):
        names = [one for one in functions if isinstance(one, str)]
        if lost := [one.removeprefix(STORED_PREFIX) for one in names if one.startswith(STORED_PREFIX)]:
            setting = form.format(", ".join(one.replace(STORED_PREFIX, "FILE.py:") for one in names))
            raise ConfigError(
                f"{key}: {lost[0]} was given as a Python object, and a run keeps no code. "
                f"Name its file: add {shlex.quote(f'{key}={setting}')}."
                + " In Python, evaluate(run, rewards=[...]) takes functions."
                * (key == REWARDS)
            )


def _prompts(
    config: Config, run: StoredRun, data: PreparedData, shown: int, join: JoinCluster
) -> list[Prompt]:
    """Rewards score as many as in training. Without them, only those that are `shown` are answered."""
    if not (config.rewards or shown):
        return []
    most = config.train.eval_prompts if config.rewards else shown
    prompts = eval_prompts(with_lengths(config, run.model), vocabulary_for(run.model), data, most, join)
    return prompts if config.rewards else prompts[:shown]


def _showing(config: Config, rows: int, prompts: list[Prompt], tokenizer: Any, has_limit: bool) -> Config:
    """For exact match alone, an answer need only be long enough that a wrong one can be read too."""
    sampling = config.sampling
    if not has_limit and (expected := [prompt.answer for prompt in prompts if prompt.answer]):
        longest = max(map(len, tokenizer(expected, add_special_tokens=False)["input_ids"]))
        sampling = dataclasses.replace(sampling, max_tokens=2 * longest + _SPARE_TOKENS)
    train = dataclasses.replace(config.train, eval_samples=rows)
    return dataclasses.replace(config, sampling=sampling, train=train)


def _side_by_side(found: BeforeAndAfter, rows: int, per_prompt: int) -> Iterator[dict[str, Any]]:
    """Of a prompt's samples, the first."""
    pairs = list(zip(found.trained["samples"], found.base["samples"], strict=True))
    for own, base in pairs[::per_prompt][:rows]:
        expected = (own["expected"] or "").strip() or None
        line = {key: own[key] for key in ("source", "prompt") if key in own} | {"expected": expected}
        for prefix, row in (("", own), ("base_", base)):
            rewards = {name: value for name, value in row.items() if name.startswith("reward")}
            scores = {"answer": row["answer"], "match": expected and row["answer"] == expected, **rewards}
            line |= {prefix + name: value for name, value in scores.items()}
        yield line


def _scores(config: Config, metrics: dict[str, Any], matches: list[bool | None]) -> Scores:
    loss, known = metrics.get("loss"), [match for match in matches if match is not None]
    surprise = None if trains_on_samples(config) else metrics.get("nll_loss", loss)
    return Scores(
        loss=loss,
        perplexity=None if surprise is None else math.exp(min(surprise, _LARGEST_EXPONENT)),
        metrics={name: value for name, value in metrics.items() if name not in ("loss", "samples")},
        exact_match=sum(known) / len(known) if known else None,
    )
