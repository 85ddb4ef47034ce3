"""A distillation's teacher: a second model, frozen, and sharded by FSDP whatever the student's backend is."""

import functools
import itertools

import numpy as np
import torch

from rayft.batch import Example, Sequence
from rayft.config.sections import Config
from rayft.engine.job import Heartbeat, Job
from rayft.engine.micro_batches import FILLER, Splitter
from rayft.engine.ranks import Ranks
from rayft.engine.tower_backend import add_frozen_tower
from rayft.execution import ExecutionPlan
from rayft.framing import framing_of
from rayft.models.forward.head import TeacherLogits
from rayft.models.forward.wrapper import ModelWrapper
from rayft.models.initial_weights import InitialWeights
from rayft.models.opened import OpenedModel
from rayft.models.skeleton import Skeleton, build_skeleton
from rayft.objectives.choice import objective_of, training_temperature
from rayft.sharding.backend import Placement
from rayft.sharding.fsdp import FsdpBackend


def teacher_skeleton(
    own: Config | None, dtype: torch.dtype, *, with_files: bool = False, with_tower: bool = False
) -> Skeleton | None:
    """`own` has the teacher as its model, if the run has one."""
    if own is None:
        return None
    skeleton = build_skeleton(
        OpenedModel(own.model), own.lora, dtype, with_files=with_files, with_tower=with_tower
    )
    skeleton.model.requires_grad_(False)
    return skeleton


class Teacher:
    """Every rank must call each method, in the same order."""

    def __init__(
        self, job: Job, skeleton: Skeleton, placement: Placement, ranks: Ranks, heartbeat: Heartbeat
    ) -> None:
        assert job.teacher is not None
        self._config, self._vocabulary = job.config, job.teacher.vocabulary
        self._device, self._ranks, self._heartbeat = placement.device, ranks, heartbeat
        self._framing = framing_of(skeleton.model.config)
        self._last_id = len(skeleton.model.get_input_embeddings().weight) - 1
        weights = InitialWeights(job.teacher.config, skeleton, placement.device)
        weights.load_buffers()
        if tower := skeleton.tower:
            tower.take_out()
        self.model = ModelWrapper(skeleton.model, skeleton.blocks, tower=tower).eval()
        self.backend = FsdpBackend(self.model, skeleton.blocks, placement, job.config.optimizer, {})
        if tower:
            add_frozen_tower(self.backend, tower, placement)
        names = skeleton.parameter_names()
        for parameter, part in self.backend.frozen.items():
            part.value.copy_(weights.read(names[parameter][0], part.start, part.stop))

    def follow(self, plan: ExecutionPlan) -> None:
        self.model.follow(plan)
        self.model.temperature = training_temperature(self._config)
        self._splitter = Splitter(plan, self._ranks, self._framing, in_lanes=False)

    def logits(self, sequences: list[Sequence]) -> TeacherLogits:
        """At each of their targets. Only the head's input is kept, and not a row of the vocabulary."""
        hidden = torch.cat(self._outputs(sequences, before_the_head=True))
        head = self.model.model.get_output_embeddings()  # FSDP leaves it gathered
        is_reverse = objective_of(self._config).is_reverse_kl
        return TeacherLogits(hidden, head, self.model.logit_transform, self._vocabulary, is_reverse)

    def with_logprobs(self, examples: list[Example]) -> list[Example]:
        """The examples with each sequence's `teacher_logprobs`."""
        losses = iter(self._outputs([one for each in examples for one in each], before_the_head=False))

        def attached(one: Sequence) -> Sequence:
            return one.with_values("teacher_logprobs", -next(losses).cpu().numpy())

        return [tuple(map(attached, each)) for each in examples]

    @torch.no_grad()
    def _outputs(self, sequences: list[Sequence], before_the_head: bool) -> list[torch.Tensor]:
        """For each sequence, its targets' hidden states or their losses."""
        split = self._splitter.split([(self._known(one),) for one in sequences])
        found: dict[int, torch.Tensor] = {}
        for _, group in itertools.zip_longest(range(split.passes), split.lanes[0]):
            fed = split.sequences(group) if group else [FILLER]
            batch = self.model.batch(fed, self._device)
            if before_the_head:
                [outputs] = self.backend.forward(functools.partial(self.model.hidden_states, batch))
            else:
                _, outputs, _ = self.backend.forward(batch)
            lengths = [len(self._framing.targets(one.labels)) for one in fed]
            found.update(zip(group or (), outputs.split(lengths), strict=False))
            self._heartbeat()
        return [found[at] for at in range(len(sequences))]

    def _known(self, sequence: Sequence) -> Sequence:
        """A student with more padding rows than its teacher may sample one of them."""
        ids, labels = (np.minimum(one, self._last_id) for one in (sequence.input_ids, sequence.labels))
        return Sequence(ids, labels, images=sequence.images)
