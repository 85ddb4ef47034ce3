"""The module that the backends shard: a language model that returns its loss."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from rayft.batch import Sequence
from rayft.execution import ExecutionPlan
from rayft.models.forward import attention
from rayft.models.forward.collate import MicroBatch, collate
from rayft.models.forward.cpu import Lanes, side_by_side
from rayft.models.forward.dropout import place_dropout
from rayft.models.forward.fused.block import fused_forward
from rayft.models.forward.gpu import compiled, flash
from rayft.models.forward.head import LogitTransform, Losses, head_loss
from rayft.models.forward.images import with_images
from rayft.models.forward.recomputing import in_tiles, recomputed
from rayft.models.forward.sequence_parallel import SequenceParallel, own_part, with_own_loss_weights
from rayft.models.skeleton import find_blocks
from rayft.models.tower import Tower


class ModelWrapper(nn.Module):
    def __init__(
        self,
        model: Any,
        blocks: Iterable[nn.Module] = (),
        own_dropout: bool = False,
        tower: Tower | None = None,
    ) -> None:
        super().__init__()
        self.model, self._own_dropout, self._tower = model, own_dropout, tower
        self.plan = ExecutionPlan()
        self.temperature = 1.0  # divides the logits
        self._own_attention = model.config.get_text_config()._attn_implementation
        self._own_forwards = {block: block.forward for block in blocks}
        self._tower_forwards: dict[nn.Module, Any] = {}
        if tower and tower.is_trained:
            self._tower_forwards = {block: block.forward for block in find_blocks(tower.module)}
            model.get_input_embeddings().register_forward_hook(_with_a_gradient)
        self._sequence_parallel: SequenceParallel | None = None
        # An encoder-decoder's layers see the tokens of two sequences, and do not say which.
        self._keys = None if model.config.is_encoder_decoder else place_dropout(model)
        for name, module in model.named_modules():
            if name.endswith(".experts") and isinstance(module, nn.ModuleDict):
                module.register_forward_hook(_with_idle_experts)

    def train(self, mode: bool = True) -> "ModelWrapper":
        """Without its own dropout, the model stays in evaluation mode, which stops all of its noise."""
        super().train(mode and self._own_dropout)
        self.training = mode
        for layer in (module for module in self.modules() if hasattr(module, "lora_dropout")):
            layer.training = mode
            layer.get_submodule("lora_dropout").train(mode)
        return self

    def follow(self, plan: ExecutionPlan) -> None:
        """Run by that plan from now on. Every rank must call it."""
        if plan.sequence != (self._sequence_parallel.degree if self._sequence_parallel else 1):
            self._sequence_parallel = SequenceParallel.formed(plan.sequence) if plan.sequence > 1 else None
        attention.register()
        flash.use_version_3(plan.flash_3)
        compiled.expect_rows(plan.compiled_for)
        _select_attention(self.model, attention.IMPLEMENTATION if plan.is_packed else self._own_attention)
        tiling = functools.partial(in_tiles, keys=self._keys) if plan.mlp_in_tiles else None
        for index, (block, own) in enumerate(self._own_forwards.items()):
            fused = functools.partial(fused_forward, block, plan.fp8_products, tiling)
            forward = fused if plan.fused_blocks else own
            # Inside the backend's hooks, so that weights are not gathered twice. The first blocks are
            # the ones to recompute: by their turn, the others' activations are gone.
            if index < plan.recomputed_blocks:
                forward = functools.partial(recomputed, forward, index < plan.offloaded_blocks)
            block.forward = forward
        for block, own in self._tower_forwards.items():
            block.forward = functools.partial(recomputed, own, False) if plan.recomputed_blocks else own
        self.plan = plan

    def batch(
        self, sequences: list[Sequence], device: torch.device, seeds: list[str] | None = None
    ) -> MicroBatch:
        """To train on it, give each sequence a seed, from which its adapters' dropout follows."""
        plan, seeds = self.plan, seeds if self._keys else None
        if self._sequence_parallel:
            batch = own_part(sequences, self._sequence_parallel, device, seeds, plan)
        else:
            batch = collate(sequences, plan.arrangement, self.model, device, plan.reuses_prefixes, seeds)
        if plan.is_packed:
            batch.inputs["documents"].uses_flex = plan.flex
            batch.inputs["documents"].uses_cudnn = plan.cudnn
            # Without a mask, transformers waits for the device to look for packed sequences.
            batch.inputs["attention_mask"] = torch.ones_like(batch.inputs["input_ids"])
        return batch

    def forward(
        self, batch: MicroBatch | Lanes[MicroBatch] | Callable[[], Any], scale: float = 1.0
    ) -> tuple[torch.Tensor, ...]:
        """The loss to differentiate, each target's own loss, and how many targets are the likeliest token.

        The first is `scale` times the sum of the targets' weighted losses. Workers that split a micro-batch
        each get their part of the first and the last, and the losses of all targets.
        Given a function, it calls that, which may then run the model with the backend gathering its weights.
        """
        if self._keys:  # only a batch that is trained on has any
            self._keys.tokens = batch.dropout_keys if isinstance(batch, MicroBatch) else None
        if callable(batch):
            return batch() or ()
        if not isinstance(batch, MicroBatch):
            trained = [one for one in self.parameters() if one.requires_grad]
            return side_by_side(functools.partial(self._forward_in_a_lane, scale), batch, trained)
        batch = with_own_loss_weights(batch)
        if self.plan.fused_head:
            loss, losses, correct = self._with_head(batch, functools.partial(self._head_loss, scale, batch))
        else:
            loss, losses, correct = self._through_all_logits(batch, scale)
        return loss, batch.own_targets.whole(losses) if batch.own_targets else losses, correct

    def hidden_states(self, batch: MicroBatch) -> tuple[torch.Tensor]:
        """The head's input at each target. Have `forward` call it."""
        return (self._with_head(batch, functools.partial(_at_targets, batch)),)

    def logits_from(self, batch: MicroBatch, head_output: torch.Tensor) -> tuple[torch.Tensor]:
        """What the model makes of that, if its head puts it out. Have `forward` call it."""
        with _head_replaced(self.model.get_output_embeddings(), lambda _: head_output, head_output):
            return (self.model(**self._inputs(batch)).logits,)

    def _inputs(self, batch: MicroBatch) -> dict[str, Any]:
        if not batch.images:
            return batch.inputs
        assert self._tower is not None, "a job with images says so, and gets a tower"
        return with_images(batch, self._tower, self.plan)

    def _through_all_logits(self, batch: MicroBatch, scale: float) -> Losses:
        logits = self.model(**self._inputs(batch)).logits.flatten(0, -2)[batch.positions]
        logits = LogitTransform(1 / self.temperature)(logits.float())
        losses = functional.cross_entropy(logits, batch.targets, reduction="none")
        likeliest_ids, weights = logits.detach().argmax(dim=1), batch.loss_weights
        own = batch.teacher.divergences(logits) if batch.teacher else losses
        weighed = own if weights is None else own * (weights(own) if callable(weights) else weights)
        losses = torch.stack([losses, own], dim=1) if batch.teacher else losses
        return weighed.sum() * scale, losses.detach(), (likeliest_ids == batch.targets).sum()

    def _with_head(self, batch: MicroBatch, forward: Callable[[torch.Tensor], Any]) -> Any:
        """What `forward` gives in the head's place."""
        head = self.model.get_output_embeddings()
        no_logits = torch.zeros(1, 1, head.out_features, device=batch.targets.device)
        with _head_replaced(head, forward, no_logits) as outputs:
            self.model(**self._inputs(batch))
        [output] = outputs
        return output

    def _forward_in_a_lane(self, scale: float, batch: MicroBatch) -> Losses:
        """Lanes share the modules, so none may replace the head. With fused blocks, none has to."""
        return self._head_loss(scale, batch, self.model.base_model(**self._inputs(batch)).last_hidden_state)

    def _head_loss(self, scale: float, batch: MicroBatch, hidden: torch.Tensor) -> Losses:
        at_targets, head = _at_targets(batch, hidden), self.model.get_output_embeddings()
        return head_loss(
            at_targets, head, batch.targets, self.logit_transform, scale, batch.loss_weights, batch.teacher
        )

    @property
    def logit_transform(self) -> LogitTransform:
        """From the head's output to the logits, with the temperature."""
        cap, temperature = self.plan.logit_cap, self.temperature
        return LogitTransform(self.plan.logit_scale / temperature, cap and cap / temperature)


def _at_targets(batch: MicroBatch, hidden: torch.Tensor) -> torch.Tensor:
    """Unlike indexing, this sums the gradients of a reused position in a fixed order."""
    return functional.embedding(batch.positions, hidden.flatten(0, -2))


@contextlib.contextmanager
def _head_replaced(
    head: nn.Module, forward: Callable[[torch.Tensor], Any], logits: torch.Tensor
) -> Iterator[list[Any]]:
    """Run `forward` as the head, collect its outputs, and let the model go on with `logits`.

    Inside the head's own call its weights are gathered under either backend, and all that the model
    does before the head still happens.
    """
    outputs = []

    def collect(_: nn.Module, __: Any, output: Any) -> torch.Tensor:
        outputs.append(output)
        return logits

    own_forward, head.forward = head.forward, forward
    try:
        with head.register_forward_hook(collect):
            yield outputs
    finally:
        head.forward = own_forward


def _select_attention(model: Any, name: str) -> None:
    """Sets transformers' private field: the public setter inspects source files and may decline quietly."""
    if not model.config.is_encoder_decoder:
        model.config.get_text_config()._attn_implementation = name


def _with_a_gradient(_: nn.Module, __: Any, embeddings: torch.Tensor) -> torch.Tensor:
    """An image's features need one. Ranks that have none must still go backward in the same order."""
    needs_one = torch.is_grad_enabled() and not embeddings.requires_grad
    return embeddings.requires_grad_().clone() if needs_one else embeddings


def _with_idle_experts(experts: nn.Module, _: Any, output: torch.Tensor) -> torch.Tensor:
    """Gives those that got no token a gradient of zero: ranks must all reduce the same gradients."""
    return output + sum(weight.flatten()[0] * 0 for weight in experts.parameters() if weight.requires_grad)
