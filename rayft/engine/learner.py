"""The learner: one rank's part of a sharded model and its optimizer, and all that can be done with them."""

import contextlib
import dataclasses
import functools
import itertools
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from rayft.batch import Example, RankBatch, Sequence
from rayft.checkpoint.manifest import Progress
from rayft.checkpoint.shards import CheckpointReader
from rayft.checkpoint.store import CheckpointStore
from rayft.engine.device import squared_norm
from rayft.engine.job import Heartbeat, Job
from rayft.engine.micro_batches import FILLER, Split, Splitter, StepBatch
from rayft.engine.ranks import Ranks
from rayft.engine.reference import ReferenceLogprobs
from rayft.engine.sampling import LiveSampler
from rayft.engine.teacher import Teacher
from rayft.engine.tower_backend import WithTrainedTower
from rayft.errors import ModelError, NotFiniteError
from rayft.execution import CheckResult, ExecutionPlan
from rayft.framing import framing_of
from rayft.models.forward.collate import MicroBatch, moved
from rayft.models.forward.cpu import Lanes
from rayft.models.forward.head import LossWeights
from rayft.models.forward.limits import context_length
from rayft.models.forward.wrapper import ModelWrapper
from rayft.models.initial_weights import derived_seed
from rayft.models.skeleton import Skeleton
from rayft.objectives.choice import objective_of
from rayft.objectives.objective import Divisor
from rayft.objectives.own_loss import OwnLoss
from rayft.objectives.scored import Scored
from rayft.sampling.request import Request, Sample
from rayft.sharding.backend import Backend, Placement
from rayft.storage.location import open_folder

_STEPS_BEFORE_RAISING_SCALE = 1000
_CPU = torch.device("cpu")


class _Outputs(NamedTuple):
    logprobs: torch.Tensor  # of every target, in the order of `Split.sequences`
    correct: torch.Tensor  # how many of this rank's targets are the likeliest token
    divergences: torch.Tensor | None  # from a teacher, at every target


class Learner:
    """`loading.load` makes one. Every rank must call each method, in the same order."""

    checked: CheckResult

    def __init__(
        self,
        job: Job,
        skeleton: Skeleton,
        model: ModelWrapper,
        backend: Backend,
        placement: Placement,
        ranks: Ranks,
        heartbeat: Heartbeat,
    ) -> None:
        self._job, self._heartbeat, self._device = job, heartbeat, placement.device
        self.skeleton, self.model, self.backend = skeleton, model, backend
        self.placement, self.ranks = placement, ranks
        self.framing = framing_of(skeleton.model.config)
        self._names = names = skeleton.parameter_names()
        self.trained = {names[parameter][0]: part for parameter, part in backend.trained.items()}
        kind = objective_of(job.config)
        own_loss = OwnLoss(job.loss, kind, may_stop=job.config.parallel.in_process) if job.loss else None
        self.objective = kind(job.config.objective, own_loss)
        self.reference = ReferenceLogprobs()
        self.start: dict[str, torch.Tensor] = {}  # the trained slices at step 0, as a reference for samples
        self.teacher: Teacher | None = None
        self.progress = Progress(eval_data=job.eval_data)
        self.scales_loss = placement.dtype == torch.float16

    # A step.

    def split(self, batch: RankBatch) -> StepBatch:
        """Into micro-batches, with the step's counts over all ranks."""
        return self._with_teacher_logprobs(self._splitter.step_batch(batch))

    def forward_backward(self, batch: StepBatch) -> torch.Tensor:
        """Accumulate the gradient of the next step's loss, without waiting for the device.

        Returns this rank's parts of the sums that `all_reduce` takes.
        """
        step, seed = self.progress.step + 1, self._job.config.seed
        if self.scales_loss and self.progress.steps_at_this_scale >= _STEPS_BEFORE_RAISING_SCALE:
            self._rescale(2)
        torch.manual_seed(derived_seed(seed, "dropout", step, self.ranks.rank))
        baseline, split = self._baseline(batch.own), batch.split

        def micro_batch(group: list[int]) -> MicroBatch:
            seeds = [f"{seed}/{step}/{batch.own.positions[at]}" for at in group for _ in split.examples[at]]
            weights = self._loss_weights(split.sequences(group), baseline, batch.counts)
            plain = self.model.batch(split.sequences(group), self._device, seeds)
            return dataclasses.replace(plain, loss_weights=weights)

        self._set_training(True)
        scale, outputs = self._loss_scale * self.ranks.count, []  # the backends average over ranks
        for number, (fed, is_real) in enumerate(
            self._micro_batches(split, micro_batch, [str(seed)], is_taught=True), start=1
        ):
            loss, *output = self.backend.forward(fed, scale if is_real else 0.0)
            self.backend.backward(loss, last=number == split.passes)
            outputs += [output] * is_real
            del loss, output  # the spent graph would split the heap that the next pass needs
            self._heartbeat()
        sums = self._sums(split.sequences(), self._joined(outputs), baseline)
        squares = (
            squared_norm(self.backend.gradients()) if self.placement.in_first_replica else sums.new_zeros(())
        )
        return torch.cat([squares.to(self._device, non_blocking=True)[None] / self._loss_scale**2, sums])

    def all_reduce(
        self, sums: torch.Tensor, batch: StepBatch, votes: Iterable[float] = ()
    ) -> tuple[dict[str, float] | None, list[float]]:
        """Wait for the device, once. Returns the step's metrics, and the highest of all ranks' `votes`.

        After an overflow in fp16 there are no metrics, and the step is to be redone: skipping it would lose
        its examples.
        """
        table = self.ranks.gather_from_device(sums, *votes)
        squares, *totals = table[: len(sums)].sum(dim=1).tolist()
        metrics = self._metrics(totals, batch.counts) | {"grad_norm": math.sqrt(squares)}
        if not math.isfinite(metrics["loss"]):
            raise NotFiniteError("loss", self.progress.step + 1)
        if math.isfinite(squares):
            return metrics, table[len(sums) :].amax(dim=1).tolist()
        if self._loss_scale <= 1:
            raise NotFiniteError("gradient", self.progress.step + 1)
        self.backend.discard_gradients()
        self._rescale(1 / 2)
        return None, []

    def optim_step(self, lr: float, grad_norm: float) -> None:
        limit, progress = self._job.config.optimizer.max_grad_norm, self.progress
        clipping = min(1.0, limit / (grad_norm + 1e-6)) if limit else 1.0  # as torch's clip_grad_norm_
        self.backend.update(lr, clipping / self._loss_scale)
        self.progress = dataclasses.replace(
            progress,
            step=progress.step + 1,
            eval_loss=None,
            cost=None,
            steps_at_this_scale=progress.steps_at_this_scale + 1,
        )
        if isinstance(self.backend, WithTrainedTower):
            skipped = self.backend.steps_without_images
            self.progress = dataclasses.replace(self.progress, steps_without_images=skipped)

    # Without gradients.

    def logprobs(self, examples: list[Example]) -> list[tuple[Sequence, torch.Tensor]]:
        """Each sequence, in any order, with its targets' log-probabilities under the weights as they are."""
        split = self._splitter.split(examples)
        return list(zip(split.sequences(), self._logprobs_of_each(split), strict=True))

    def evaluate(self, batches: Iterable[RankBatch]) -> dict[str, float]:
        """The metrics of all the batches, and those of each named set as `METRIC/NAME`."""
        zeros = torch.zeros(len(self.objective.divisors) + 1, dtype=torch.float64, device=self._device)
        sums: dict[str | None, torch.Tensor] = defaultdict(zeros.clone)
        counts: dict[str | None, Counter[Divisor]] = defaultdict(Counter)
        for given in batches:
            batch = self.split(given)
            baseline = self._baseline(batch.own)
            own = self._sums(batch.split.sequences(), self._forward(batch.split, is_taught=True), baseline)
            for name in dict.fromkeys([None, given.set_name]):
                sums[name] += own
                counts[name].update(batch.counts)
        metrics: dict[str, float] = {}
        for name, own in sums.items():
            found = self._metrics(self.ranks.gather(*own.tolist()).sum(dim=1).tolist(), counts[name])
            metrics |= {f"{key}/{name}" if name else key: value for key, value in found.items()}
        return metrics

    def add_to_reference(self, batch: RankBatch) -> None:
        """Scores, with the weights as they are, all that the batch will ask the reference for."""
        batch = self._splitter.of_the_group(batch)
        wanted = [*batch.examples, *self._baseline_examples(batch)]
        lacks = self._splitter.any_in_the_group([not all(map(self.reference.has, one)) for one in wanted])
        for sequence, logprobs in self.logprobs(list(itertools.compress(wanted, lacks))):
            self.reference.add(sequence, logprobs.double().numpy())

    # Samples.

    def sample(self, requests: list[Request], temperature: float) -> Iterator[tuple[int, list[Sample]]]:
        """This rank's requests, by their numbers, as each one's samples end. Every rank must run it out."""
        return self._sampler.sample(requests, temperature)

    def text_of(self, token_ids: list[int], after: list[int] | None = None) -> str:
        """An answer, which comes `after` a prompt, is given without what only frames it."""
        return self._sampler.text_of(token_ids, after)

    def deal(self, groups: list[list[Sequence]]) -> StepBatch:
        """As `split`, for a step of samples that every rank has whole, with a list for each prompt."""
        return self._with_teacher_logprobs(self._splitter.dealt(groups, self.objective.has_gradient))

    def with_reference(self, batch: StepBatch) -> StepBatch:
        """The samples with their `reference_logprobs`, for which `start` stands in for the weights awhile."""
        with self._at_the_start():
            logprobs = self._logprobs_of_each(batch.split)
        examples = list(batch.split.examples)
        for at, values in zip(batch.split.order(), logprobs, strict=True):
            examples[at] = (examples[at][0].with_values("reference_logprobs", values.numpy()),)
        return batch.with_examples(examples)

    # Setting it up.

    def follow(self, plan: ExecutionPlan, in_lanes: bool = False) -> None:
        """Run by that plan from now on. Lanes are threads, in which the user's own loss is never called."""
        self.plan = plan
        self.model.follow(plan)
        in_lanes &= self._device == _CPU and self.backend.gathers_at_once and not self.objective.own_loss
        in_lanes &= plan.fused_blocks and plan.fused_head and plan.sequence == 1
        self._splitter = Splitter(plan, self.ranks, self.framing, in_lanes)

    @torch.no_grad()
    def read_checkpoint(self, step: int) -> None:
        """Fill the trained slices and the optimizer. Once it is loaded, do so while `overwriting`."""
        store = CheckpointStore(open_folder(self._job.run_uri))
        manifest = store.checked(step)
        saved = {(name, parameter.shape) for name, parameter in manifest.parameters.items()}
        if different := saved ^ {(name, self.skeleton.shapes[name]) for name in self.trained}:
            raise ModelError(
                f"{store.folder(step)} and the model disagree about {min(different)[0]}. "
                "Use the package versions in the run's config.yaml, or start a run under another name."
            )
        with CheckpointReader(store.folder(step), manifest) as reader:
            reader.fill(
                (name, kind, part.start, tensor)
                for name, part in self.trained.items()
                for kind, tensor in part.tensors.items()
            )
        self.progress = manifest.progress.on(self._job.eval_data)
        if isinstance(self.backend, WithTrainedTower):
            self.backend.steps_without_images = self.progress.steps_without_images

    @contextlib.contextmanager
    def overwriting(self) -> Iterator[None]:
        """Write into the slices only in this block: a forward pass leaves some weights gathered."""
        self.backend.recover()
        yield
        self.backend.filled(self.progress.step)

    def _with_teacher_logprobs(self, batch: StepBatch) -> StepBatch:
        """The user's own loss gets those, in place of the teacher's whole distribution."""
        if not (self.teacher and self.objective.own_loss):
            return batch
        return batch.with_examples(self.teacher.with_logprobs(batch.split.examples))

    @contextlib.contextmanager
    def _at_the_start(self) -> Iterator[None]:
        self.backend.recover()
        self._swap_with_start()
        try:
            self.backend.filled(self.progress.step)
            yield
            self.backend.recover()
        finally:  # after a fault too, since the slices may still be saved
            self._swap_with_start()
        self.backend.filled(self.progress.step)

    @torch.no_grad()
    def _swap_with_start(self) -> None:
        for name, part in self.trained.items():
            held = part.value.to(_CPU, copy=True)
            part.value.copy_(self.start[name])
            self.start[name] = held

    @functools.cached_property
    def _sampler(self) -> LiveSampler:
        parts = self.backend.frozen | self.backend.trained
        slices = {self._names[parameter][0]: part for parameter, part in parts.items()}
        return LiveSampler(
            self._job,
            self.skeleton,
            self.model,
            self.backend,
            slices,
            self.placement,
            self.ranks,
            self._heartbeat,
        )

    @property
    def _loss_scale(self) -> float:
        return self.progress.loss_scale if self.scales_loss else 1.0

    def _rescale(self, factor: float) -> None:
        scale = self.progress.loss_scale * factor
        self.progress = dataclasses.replace(self.progress, loss_scale=scale, steps_at_this_scale=0)

    def _loss_weights(
        self, sequences: list[Sequence], baseline: float, counts: Mapping[Divisor, int]
    ) -> LossWeights:
        """A target's loss is minus its log-probability, so its weight is minus the gradient by that."""
        if self.objective.is_linear:  # known beforehand, which spares a trained head a second pass
            scored = self._scored(sequences, _CPU, baseline)
            zeros = torch.zeros(sum(map(len, scored.target_ids)))
            return moved(-self.objective.gradient(scored.with_logprobs(zeros), counts), self._device, None)
        scored = self._scored(sequences, self._device, baseline)
        return lambda losses: -self.objective.gradient(scored.with_logprobs(-losses), counts)

    def _scored(self, sequences: list[Sequence], device: torch.device, baseline: float) -> Scored:
        """All but their log-probabilities."""
        if self.objective.uses_reference and not self.start:
            sequences = list(map(self.reference.attached, sequences))
        targets = [self.framing.targets(one.labels) for one in sequences]
        return Scored.of(sequences, targets, baseline, functools.partial(moved, device=device, dtype=None))

    @torch.no_grad()
    def _sums(self, sequences: list[Sequence], outputs: _Outputs, baseline: float) -> torch.Tensor:
        """Workers that split a micro-batch all have its log-probabilities, so only one of them counts."""
        scored = self._scored(sequences, self._device, baseline).with_logprobs(outputs.logprobs)
        scored = dataclasses.replace(scored, token_divergences=outputs.divergences)
        sums = torch.stack(list(self.objective.terms(scored).values())) * self._splitter.leads_its_group
        return torch.cat([sums, outputs.correct[None]])

    def _metrics(self, sums: list[float], counts: Mapping[Divisor, int]) -> dict[str, float]:
        """From sums and counts that are added up over all ranks."""
        *totals, correct = sums
        terms = zip(self.objective.divisors.items(), totals, strict=True)
        metrics = self.objective.metrics(
            {name: total / counts[by] for (name, by), total in terms if counts[by]}
        )
        if self.objective.reports_token_accuracy and counts["chosen_targets"]:
            metrics["token_accuracy"] = correct / counts["chosen_targets"]
        return metrics

    def _baseline(self, batch: RankBatch) -> float:
        if not self.objective.uses_baseline:
            return 0.0
        split = self._splitter.split(self._baseline_examples(batch))
        scored = self._scored(split.sequences(), self._device, 0.0)
        log_ratios = scored.with_logprobs(self._forward(split).logprobs).log_ratios
        total, count = self.ranks.gather(log_ratios.sum().item(), len(log_ratios)).sum(dim=1).tolist()
        return float(total / count)

    def _baseline_examples(self, batch: RankBatch) -> list[Example]:
        if not self.objective.uses_baseline:
            return []
        once = batch if self._splitter.leads_its_group else RankBatch([], [], batch.batch_size)
        step = self.ranks.whole_batch(once)
        limits = self._job.config.data.max_length, context_length(self.skeleton.model.config), sys.maxsize
        limit = min(filter(None, limits))
        return [tuple(self.objective.baseline_sequences(step, at, limit)) for at in batch.positions]

    def _logprobs_of_each(self, split: Split) -> tuple[torch.Tensor, ...]:
        logprobs = self._forward(split).logprobs.cpu()
        lengths = [len(self.framing.targets(one.labels)) for one in split.sequences()]
        return logprobs.split(lengths) if lengths else ()

    @torch.no_grad()
    def _forward(self, split: Split, is_taught: bool = False) -> _Outputs:
        def plain(group: list[int]) -> MicroBatch:
            return self.model.batch(split.sequences(group), self._device)

        self._set_training(False)
        outputs = []
        for fed, is_real in self._micro_batches(split, plain, None, is_taught):
            outputs += [self.backend.forward(fed)[1:]] * is_real
            self._heartbeat()
        return self._joined(outputs)

    def _micro_batches(
        self,
        split: Split,
        make: Callable[[list[int]], MicroBatch],
        filler_seeds: list[str] | None,
        is_taught: bool,
    ) -> Iterator[tuple[MicroBatch | Lanes[MicroBatch], bool]]:
        """What each pass is fed, and whether it counts. Each is made while the device runs the one before."""
        teacher = self.teacher if is_taught and not self.objective.own_loss else None

        def taught(batch: MicroBatch, sequences: list[Sequence]) -> MicroBatch:
            return dataclasses.replace(batch, teacher=teacher.logits(sequences)) if teacher else batch

        if len(split.lanes) > 1:
            yield Lanes([list(map(make, lane)) for lane in split.lanes], self._heartbeat), True
        else:
            yield from ((taught(make(group), split.sequences(group)), True) for group in split.lanes[0])
        for _ in range(split.passes - (1 if len(split.lanes) > 1 else len(split.lanes[0]))):
            yield taught(self.model.batch([FILLER], self._device, filler_seeds), [FILLER]), False

    def _joined(self, outputs: list[Any]) -> _Outputs:
        none = torch.zeros(0, device=self._device)
        losses, correct = [none, *(one[0] for one in outputs)], [none, *(one[1][None] for one in outputs)]
        joined, divergences = torch.cat(losses), None
        if joined.ndim > 1:
            joined, divergences = joined.unbind(dim=1)
        return _Outputs(-joined, torch.cat([one.double() for one in correct]).sum(), divergences)

    def _set_training(self, training: bool) -> None:
        if self.model.training != training:  # it walks every module
            self.model.train(training)
