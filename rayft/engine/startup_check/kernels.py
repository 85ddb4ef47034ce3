"""Choosing the fastest kernels that give the real model's own results, by trying."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from rayft.batch import Sequence
from rayft.engine.job import Job
from rayft.engine.learner import Learner
from rayft.engine.planning import MemoryPlanner
from rayft.engine.startup_check.images import right_for_images
from rayft.engine.startup_check.trials import Results, Subject, Trials
from rayft.errors import ModelError
from rayft.execution import Arrangement, CheckResult, ExecutionPlan
from rayft.models.forward import attention
from rayft.models.forward.fused.block import can_fuse
from rayft.models.forward.gpu import compiled, flash, flex
from rayft.models.forward.head import LogitTransform
from rayft.models.forward.limits import fastest_arrangement
from rayft.models.opened import OpenedModel
from rayft.models.tower import Tower
from rayft.objectives.choice import trains_on_samples
from rayft.text import first_line

_ARRANGEMENTS: list[Arrangement] = ["packed", "padded", "single"]
_LENGTHS = {True: (13, 7), False: (139, 67)}  # on a CPU and off it, where they must cross a kernel's tiles
# Of the mean loss, by how much the losses may move when only other examples' tokens change.
_LEAK = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 3e-3}


@dataclass(frozen=True)
class _Gain:
    """One way in which a plan is faster than the model's own."""

    name: str
    fields: dict[str, Any]  # of the plan
    without: str  # what happens instead
    needs_packing: bool = False


def checked_plan(
    job: Job,
    learner: Learner,
    opened: OpenedModel,
    start: ExecutionPlan,
    planner: MemoryPlanner,
    earlier: CheckResult | None,
) -> tuple[ExecutionPlan, list[str], CheckResult]:
    """The plan with the kernels that pass and the memory settings for those, its notices, and what was found.

    Given what an `earlier` check of this model on such a device found, it tries only what that left open.
    """
    config, has_pairs = job.config, learner.objective.most_sequences > 1
    own = dataclasses.replace(start, recomputed_blocks=planner.expected.recomputed_blocks)
    parts = learner.backend, learner.placement, learner.ranks, learner.trained
    subject = Subject(opened, learner.model, learner.skeleton.blocks, *parts)
    with contextlib.ExitStack() as stack:

        @functools.cache
        def check() -> StartupCheck:
            made = StartupCheck(subject, own, job.longest, config.seed)
            if not job.resume_step:
                made.check_it_writes()
            stack.enter_context(made.trials.with_random_lora_b(job.resume_step))
            return made

        found = earlier
        # With more tokens in a micro-batch, more steps are compiled.
        if found is None or 0 < found.most_tokens < planner.most_tokens:
            shares_prompts = has_pairs or trains_on_samples(config)
            tower = learner.skeleton.tower if job.has_images else None
            found = check().choose(planner.most_tokens, shares_prompts, config.model.own_dropout, tower)
        kernels = dataclasses.replace(own, **found.kernels)
        kernels = dataclasses.replace(kernels, compiled_for=kernels.compiled_for and planner.most_tokens)
        plan, notices, asked = planner.for_kernels(kernels), [*found.notices], config.parallel.sequence
        if plan.sequence > 1 and (degree := str(plan.sequence)) not in found.split_faults:
            trials = check().trials
            trials.margins, trials.raised = [*found.margins], 0
            faults = {**found.split_faults, degree: trials.fault_in_training(f"split over {degree}", plan)}
            is_lasting = found.is_lasting and not trials.raised
            found = dataclasses.replace(
                found, margins=trials.margins, split_faults=faults, is_lasting=is_lasting
            )
    fault = found.split_faults.get(str(plan.sequence))
    if not plan.is_packed and asked not in ("auto", 1):
        fault = "it cannot be packed"
    if fault and asked != "auto":
        raise ModelError(
            f"parallel.sequence is {asked}, but workers cannot split this model's examples, since {fault}. "
            f"{' '.join([*notices, 'Set parallel.sequence=auto.'])}"
        )
    if fault:
        notices.append(f"Workers do not split long examples, since {fault}.")
        plan = planner.for_kernels(kernels, can_split=False)
    if has_pairs and plan.arrangement == "single":
        raise ModelError(
            f"objective.name={config.objective.name} needs both answers in one micro-batch. "
            f"{' '.join(notices)} Use another model, or a smaller data.max_length if that is the cause."
        )
    return plan, notices, found


class StartupCheck:
    def __init__(self, subject: Subject, own: ExecutionPlan, longest: int, seed: int = 0) -> None:
        """`own` is the plan with none of rayft's kernels."""
        self._subject, self._own_plan, self._longest = subject, own, longest
        self._model, self._device, self._needs_scores = subject.model, subject.placement.device, False
        self._lengths = [min(size, longest + 1) for size in _LENGTHS[self._device.type == "cpu"]]
        self.trials = Trials(subject, own, self._lengths, seed)
        self._model.eval()

    def check_it_writes(self) -> None:
        """Refuses a model that needs more than text, or whose predictions change with later tokens."""
        # Trials of its own, since what they measure would not hold once the adapters have random values.
        trials = self.trials.anew(self._lengths)
        self._model.follow(self._own_plan)
        first, second = (example.input_ids for example in trials.examples)
        half = len(second) // 2
        rows = first[: len(second)], np.concatenate([first[:half], second[half:]])
        remedy = "Use a causal language model or an encoder-decoder."

        def early_losses(row: np.ndarray) -> Results:
            torch.manual_seed(0)
            return Results(trials.losses(trials.batch([Sequence(row, row)]), [1])[: half - 1])

        try:
            own, other = map(early_losses, rows)
        except (TypeError, ValueError) as error:
            raise ModelError(
                f"model.name: this model does not run on text alone. It says: {first_line(error)}. {remedy}"
            ) from error
        is_told = half > 1 and not self._model.model.config.is_encoder_decoder
        is_told = self._subject.ranks.all(is_told and bool(own.losses.isfinite().all()))
        if is_told and trials.difference("later tokens", other, own):
            raise ModelError(
                f"model.name: this model's tokens see those after them, so it cannot learn to write. {remedy}"
            )

    def choose(
        self, most_tokens: int, shares_prompts: bool, own_dropout: bool, tower: Tower | None
    ) -> CheckResult:
        """The kernels, with a notice for each way in which they are slower than the fastest."""
        if not own_dropout and self._draws_noise(training=False):
            raise ModelError(
                "model.name: this model draws random numbers even in evaluation mode, so its results would "
                "depend on the number of workers. Turn that off in its config, or set model.own_dropout=true."
            )
        # With noise, examples that begin alike do not stay alike.
        is_noisy = self.trials.batch(self.trials.examples[:1], ["any"]).dropout_keys is not None
        is_noisy = is_noisy or (own_dropout and self._draws_noise(training=True))
        plain, notices = self.by_losses()
        self.trials.raised = 0  # so far, only because of how the model is written
        gains = list(self._gains(plain, most_tokens, shares_prompts, is_noisy, notices))
        plan = functools.reduce(
            lambda plan, gain: dataclasses.replace(plan, **gain.fields), gains, self._own_plan
        )
        if gains and self.trials.fault_in_training(", ".join(gain.name for gain in gains), plan):
            plan = self._own_plan  # now one gain at a time, to lose only those that are at fault
            for gain in gains:
                if plan.is_packed or not gain.needs_packing:
                    faster = dataclasses.replace(plan, **gain.fields)
                    if fault := self.trials.fault_in_training(gain.name, faster):
                        notices.append(f"{gain.without}, since {fault}.")
                    else:
                        plan = faster
        if plan.precision == "fp8":
            plan = self._in_fp8(plan, notices)
        plan, compiled_for = self._with_cudnn(plan, notices), most_tokens * (self._device.type != "cpu")
        plan = self.for_images(tower, plan, notices) if tower else plan
        margins, is_lasting = self.trials.margins, not self.trials.raised
        return CheckResult(plan.kernels(), notices, margins, compiled_for, is_lasting=is_lasting)

    def for_images(self, tower: Tower, plan: ExecutionPlan, notices: list[str]) -> ExecutionPlan:
        trials = self.trials.anew(self._lengths)
        plan, more = right_for_images(trials, tower, self._own_plan, plan, bool(self._subject.trained))
        self.trials.raised += trials.raised
        notices += more
        return plan

    def by_losses(self) -> tuple[ExecutionPlan, list[str]]:
        """The head and the arrangement that suit the model, and notices. It takes only forward passes."""
        trials, notices = self.trials, []
        own, head = Results(trials.own_losses), self._logit_transform()
        with_head = dataclasses.replace(self._own_plan, **_head_fields(head)) if head else self._own_plan
        if head is None or trials.fault("head, forward", with_head, lambda: trials.forward(1), own):
            with_head = self._own_plan
            notices.append(
                "All logits are computed, since the model's output head is not a plain linear layer."
            )
        widest, reason = fastest_arrangement(self._model.model, self._longest)
        for arrangement in _ARRANGEMENTS[_ARRANGEMENTS.index(widest) :]:
            plan = dataclasses.replace(with_head, arrangement=arrangement)
            fault = arrangement != "single" and self._unfit(plan, own)
            if not fault:
                break
            reason = fault
        if plan.arrangement == "single" or (reason and not self._model.model.config.is_encoder_decoder):
            how = "padded" if plan.arrangement == "padded" else "run one at a time"
            notices.append(f"Examples are {how} rather than packed for this model, since {reason}.")
        return plan, notices

    def _gains(
        self, plain: ExecutionPlan, most_tokens: int, shares_prompts: bool, is_noisy: bool, notices: list[str]
    ) -> Iterator[_Gain]:
        model, device = self._model.model, self._device
        ranks, is_packed = self._subject.ranks, plain.is_packed
        if plain.fused_head:
            fields = _head_fields(LogitTransform(plain.logit_scale, plain.logit_cap))
            yield _Gain("head", fields, "All logits are computed")
        if plain.arrangement != "single":
            yield _Gain(
                plain.arrangement, {"arrangement": plain.arrangement}, "Examples are run one at a time"
            )
        if is_packed and can_fuse(model, self._subject.blocks):
            fields = {"fused_blocks": True, "reuses_prefixes": not is_noisy}
            yield _Gain("fused", fields, "The model's own, slower blocks are used rather than rayft's", True)
        elif is_packed and shares_prompts and not is_noisy:
            yield _Gain("prefixes", {"reuses_prefixes": True}, "A shared prompt is computed again", True)
        if device.type == "cpu":
            return
        takes_flash_3 = flash.has_version_3(device) and self._subject.placement.dtype.itemsize == 2
        takes_flash_3 &= not getattr(model.config.get_text_config(), "attention_dropout", 0)
        if ranks.all(is_packed and takes_flash_3):
            yield _Gain("flash 3", {"flash_3": True}, "FlashAttention 3 is installed but not used", True)
        takes_flex = ranks.all(is_packed and self._needs_scores and flex.is_available(device))
        vocabulary = model.config.get_text_config().vocab_size
        if not (takes_flex or compiled.could_pay(most_tokens, vocabulary)):
            return
        if fault := self.trials.agreed(compiled.why_nothing_compiles(device)):
            self.trials.raised += 1
            notices.append(f"No step is compiled, which costs speed and memory: {fault}.")
            return
        yield _Gain("compiled", {"compiled_for": most_tokens}, "No step is compiled")
        if takes_flex:
            without = "Attention keeps all its scores rather than use FlexAttention"
            yield _Gain("flex", {"flex": True}, without, True)

    def _in_fp8(self, plan: ExecutionPlan, notices: list[str]) -> ExecutionPlan:
        if not plan.fused_blocks:
            raise ModelError(f"model.precision=fp8 needs rayft's own blocks. {' '.join(notices)} Use bf16.")
        plan = dataclasses.replace(plan, fp8_products=True)
        fault = self.trials.fault_in_training("fp8", plan)
        if fault and plan.compiled_for:
            notices.append(f"No step is compiled in fp8, since {fault}.")
            plan = dataclasses.replace(plan, compiled_for=0)
            fault = self.trials.fault_in_training("fp8, uncompiled", plan)
        if fault:
            raise ModelError(
                f"model.precision=fp8 does not work for this model here, since {fault}. Use bf16."
            )
        return plan

    def _with_cudnn(self, plan: ExecutionPlan, notices: list[str]) -> ExecutionPlan:
        """It takes only examples of one round length, so it needs a trial of its own."""
        is_of_use = plan.is_packed and not self._needs_scores and self._longest % attention.ROUND_LENGTH == 0
        if not (is_of_use and self._device.type == "cuda" and self._subject.placement.dtype.itemsize == 2):
            return plan
        faster = dataclasses.replace(plan, cudnn=True)
        trials = self.trials.anew([attention.ROUND_LENGTH])
        fault = trials.fault_in_training("cuDNN", dataclasses.replace(faster, fp8_products=False))
        self.trials.raised += trials.raised
        if fault:
            notices.append(f"cuDNN's attention is not used, since {fault}.")
        return plan if fault else faster

    def _draws_noise(self, training: bool) -> bool:
        """Whether another seed gives other losses. Without a draw, a difference is only the order of sums."""
        self._model.follow(self._own_plan)
        self._model.train(training)
        example = self.trials.examples[-1]
        torch.manual_seed(1)
        untouched = self._generator_states()
        first = self._seeded_losses(example, 1)
        drew = not self._subject.ranks.all(torch.equal(untouched, self._generator_states()))
        differs = drew and bool(((first - self._seeded_losses(example, 2)).abs() > 0).any())
        self._model.eval()
        return not self._subject.ranks.all(not differs)

    def _generator_states(self) -> torch.Tensor:
        modules = [torch] if self._device.type == "cpu" else [torch, torch.get_device_module(self._device)]
        return torch.cat([module.get_rng_state() for module in modules])

    def _seeded_losses(self, example: Sequence, seed: int) -> torch.Tensor:
        torch.manual_seed(seed)
        return self.trials.losses(self.trials.batch([example]))

    def _unfit(self, plan: ExecutionPlan, own: Results) -> str | None:
        """Why examples cannot share a micro-batch in the plan's way."""
        trials, causes = self.trials, list[str]()
        first, second = trials.examples

        def together() -> Results:
            batch = trials.batch([first, second])
            losses = trials.losses(batch, [0, 1])
            # With the same shapes the arithmetic is the same, so this shows a leak far below the noise.
            other = Sequence(np.roll(first.input_ids, 1), np.roll(first.labels, 1))
            start = len(trials.batch([first]).targets)
            change = (
                (trials.losses(trials.batch([other, second]), [0, 1]) - losses)[start:].cpu().abs().mean()
            )
            if documents := batch.inputs.get("documents"):
                self._needs_scores = documents.needs_scores
                if documents.unsupported:
                    causes.append(f"its attention uses {', '.join(sorted(documents.unsupported))}")
                if documents.attention_calls < max(1, len(self._subject.blocks)):
                    causes.append("some of its blocks mix tokens without attention")
            if change > self._allowed_leak() * losses.cpu().mean():
                causes.append("one example's tokens change the next one's results")
            return Results(losses)

        fault = trials.fault(f"{plan.arrangement}, forward", plan, together, own)
        return trials.agreed(causes[0] if causes else fault)

    def _allowed_leak(self) -> float:
        """Under free routing, other examples' tokens change the shapes of products, and so their rounding."""
        dtype, names = self._subject.placement.dtype, (name for name, _ in self._model.named_modules())
        is_noise = dtype.itemsize == 2 and any(re.search("expert|moe", name) for name in names)
        return math.inf if is_noise and not self.trials.routers else _LEAK[dtype]

    @torch.no_grad()
    def _logit_transform(self) -> LogitTransform | None:
        """Measured, by letting the head put out a ramp: real logits may be too small to show a cap."""
        head = self._model.model.get_output_embeddings()
        if type(head) is not nn.Linear:
            return None
        ramp = torch.linspace(-100, 100, head.out_features, device=self._device)
        ramp[:2] = torch.tensor([2.0**-12, 2.0**24])
        self._model.follow(self._own_plan)
        batch = self.trials.batch(self.trials.examples[1:])
        run = functools.partial(self._model.logits_from, batch, ramp[None, None].clone())
        [logits] = self._subject.backend.forward(run)
        if logits.shape != (1, 1, len(ramp)):
            return None
        slope, far_slope = (logits[0, 0, :2] / ramp[:2]).tolist()
        transform = LogitTransform(slope, None if far_slope == slope else logits[0, 0, 1].item())
        return (
            transform if torch.allclose(transform(ramp), logits[0, 0].float(), rtol=1e-5, atol=1e-6) else None
        )


def _head_fields(transform: LogitTransform) -> dict[str, Any]:
    return {"fused_head": True, "logit_scale": transform.scale, "logit_cap": transform.cap}
