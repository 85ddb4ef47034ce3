"""The module that the backends shard: a language model that returns its loss."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from rayft.batch import Example
from rayft.models.forward import attention, compiled
from rayft.models.forward.collate import Arrangement, MicroBatch, collate
from rayft.models.forward.dropout import place_dropout
from rayft.models.forward.fused.block import fused_forward
from rayft.models.forward.head import LogitTransform, head_loss, likeliest
from rayft.models.forward.lanes import Lanes, side_by_side
from rayft.models.forward.long.pieces import Sharing, own_part, with_own_slopes
from rayft.models.forward.long.recomputing import in_tiles, recomputed


@dataclass(frozen=True)
class ForwardPath:
    arrangement: Arrangement
    head: LogitTransform | None  # None: the model computes all its logits itself
    fused: bool = False
    shares_prefixes: bool = False
    fp8: bool = False
    compiled_for: int = 0  # tokens in a full pass; 0 compiles nothing
    flex: bool = False
    flash_3: bool = False
    sharing: Sharing | None = None  # for packed examples
    mlp_in_tiles: bool = False  # in fused blocks
    offloaded_blocks: int = 0  # of those that are recomputed

    def __str__(self) -> str:
        return f"{self.arrangement}, {'loss on targets only' if self.head else 'full logits'}"


OWN_PATH = ForwardPath("single", None)


class ModelWrapper(nn.Module):
    def __init__(
        self,
        model: Any,
        blocks: Sequence[nn.Module] = (),
        recomputed_blocks: int = 0,
        places_dropout: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        self.path = OWN_PATH
        self._own_attention = model.config.get_text_config()._attn_implementation
        self._own_forwards = {block: block.forward for block in blocks}
        self.recomputed_blocks = recomputed_blocks  # from the next `take` on
        # An encoder-decoder's layers see the tokens of two sequences, and do not say which.
        self._keys = place_dropout(model) if places_dropout and not model.config.is_encoder_decoder else None
        for name, module in model.named_modules():
            if name.endswith(".experts") and isinstance(module, nn.ModuleDict):
                module.register_forward_hook(_with_idle_experts)

    def take(self, path: ForwardPath) -> None:
        attention.register()
        attention.use_flash_attention_3(path.flash_3)
        compiled.expect_rows(path.compiled_for)
        _select_attention(
            self.model, attention.IMPLEMENTATION if path.arrangement == "packed" else self._own_attention
        )
        tiling = functools.partial(in_tiles, keys=self._keys) if path.mlp_in_tiles else None
        for index, (block, own) in enumerate(self._own_forwards.items()):
            forward = functools.partial(fused_forward, block, path.fp8, tiling) if path.fused else own
            # Inside the backend's hooks, so that weights are not gathered twice. The first blocks are
            # the ones to recompute: by their turn, the others' activations are gone.
            if index < self.recomputed_blocks:
                forward = functools.partial(recomputed, forward, index < path.offloaded_blocks)
            block.forward = forward
        self.path = path

    def batch(
        self, examples: Sequence[Example], device: torch.device, seeds: Sequence[str] = ()
    ) -> MicroBatch:
        """To train on it, give each example a seed, from which its adapters' dropout follows."""
        path, seeds = self.path, seeds if self._keys else ()
        if path.sharing:
            batch = own_part(examples, path.sharing, device, seeds, path.flex)
        else:
            batch = collate(examples, path.arrangement, self.model, device, path.shares_prefixes, seeds)
        if path.arrangement == "packed":
            batch.inputs["documents"].uses_flex = path.flex
            # Without a mask, transformers waits for the device to look for packed examples.
            batch.inputs["attention_mask"] = torch.ones_like(batch.inputs["input_ids"])
        return batch

    def forward(
        self, batch: MicroBatch | Lanes, weight: float = 1.0, head_output: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`weight` times the summed loss, and each target's own loss.

        Workers that share the pass each get their part of that sum, and the losses of all targets.
        With `head_output`, that and the logits which the model makes of it instead.
        """
        if not isinstance(batch, MicroBatch):
            trained = [one for one in self.parameters() if one.requires_grad]
            return side_by_side(functools.partial(self._forward_in_a_lane, weight), batch, trained)
        if self._keys:
            self._keys.tokens = batch.dropout_keys
        head = self.model.get_output_embeddings()
        if head_output is not None:
            with _head_replaced(head, lambda _: head_output, head_output):
                return head_output, self.model(**batch.inputs).logits
        loss, losses = self._through_the_head(with_own_slopes(batch), head, weight)
        return loss, batch.part.whole(losses) if batch.part else losses

    def _through_the_head(
        self, batch: MicroBatch, head: Any, weight: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.path.head is None:
            logits = self.model(**batch.inputs).logits.flatten(0, -2)[batch.positions]
            losses = functional.cross_entropy(logits.float(), batch.targets, reduction="none")
            if batch.on_likeliest:
                batch.on_likeliest(logits.argmax(dim=1))
            if batch.on_hits:
                batch.on_hits((logits.detach().argmax(dim=1) == batch.targets).sum())
            weighed = losses * batch.slopes(losses) if batch.slopes else losses
            return weighed.sum() * weight, losses.detach()
        no_logits = torch.zeros(1, 1, head.out_features, device=batch.targets.device)
        with _head_replaced(head, functools.partial(self._loss, weight, batch), no_logits) as outputs:
            self.model(**batch.inputs)
        [(loss, losses)] = outputs
        return loss, losses

    def _forward_in_a_lane(self, weight: float, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """Lanes share the modules, so none may replace the head. With fused blocks, none has to."""
        return self._loss(weight, batch, self.model.get_decoder()(**batch.inputs).last_hidden_state)

    def _loss(
        self, weight: float, batch: MicroBatch, hidden: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.path.head is not None
        # Unlike indexing, this sums the gradients of a shared position in a fixed order.
        at_targets = functional.embedding(batch.positions, hidden.flatten(0, -2))
        head = self.model.get_output_embeddings()
        if batch.on_likeliest:
            batch.on_likeliest(likeliest(at_targets, head))
        return head_loss(at_targets, head, batch.targets, self.path.head, weight, batch.slopes, batch.on_hits)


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


def _with_idle_experts(experts: nn.Module, _: Any, output: torch.Tensor) -> torch.Tensor:
    """Gives those that got no token a gradient of zero: ranks must all reduce the same gradients."""
    return output + sum(weight.flatten()[0] * 0 for weight in experts.parameters() if weight.requires_grad)
