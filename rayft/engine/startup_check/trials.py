"""Running the model on a little text, and telling a wrong result from one that is only rounded differently.

How far rounding moves a loss or a gradient differs a hundredfold between models. So it is measured: the
model's own code runs once more, on values that are nudged by their last bit.

Most of that noise is rounding that the later blocks magnify, and in 8 bits it would hide a gradient of zero.
So a trial of gradients gives each block that rayft can fuse the same input as the model's own block had.
In a mixture of such blocks, a token also keeps its experts in all trials: rounding would flip a near tie.
"""

import contextlib
import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from rayft.batch import Sequence
from rayft.engine.ranks import Ranks
from rayft.errors import LOST_PEER, OUT_OF_MEMORY, InputError
from rayft.execution import ExecutionPlan, Margin
from rayft.models.forward.collate import MicroBatch, moved
from rayft.models.forward.fused.block import can_fuse, has_experts
from rayft.models.forward.fused.mixture import router_of
from rayft.models.forward.wrapper import ModelWrapper
from rayft.models.names import plain_name
from rayft.models.opened import OpenedModel
from rayft.sharding.backend import Backend, Placement, Slice
from rayft.text import first_line

# On random tokens a trained model is far more sensitive to rounding.
_SENTENCES = (
    "The ferry leaves the harbour at seven in the morning and reaches the island before noon.",
    "Most of the people on board are going to work, and only a few of them carry luggage.",
    "When the weather is bad, the captain waits in the bay until the wind has dropped.",
    "Last winter the town built a new school, because the old one had become too small.",
    "The children learn to read and write there, and in the summer they learn to swim.",
    "A doctor comes twice a week, and she sees her patients in a room behind the post office.",
    "There is one shop, which sells bread, milk, tools and almost everything else.",
    "Its owner says that prices have gone up, but that nobody has moved away so far.",
    "In the evening the boats come back with fish, which is packed in ice and sent to the city.",
    "After dark the streets are quiet, and the only light comes from the tower on the hill.",
)
LOSS = "loss"
_TIMES_THE_NOISE = 3.0
_MOST_MEASUREMENTS = 4  # one may miss a rare event, such as a token that goes to another expert
_FEWEST_DISTINCT_TOKENS = 8  # in a sentence, from a tokenizer that can spell English
# Smaller differences need no measurement to pass: those of losses, and those of gradients.
_LEAST_TOLERANCE = {torch.float32: (2e-5, 2e-3), torch.float16: (1e-3, 1e-2), torch.bfloat16: (3e-3, 3e-2)}
_FP8 = torch.float8_e4m3fn
_SAMPLED = 2048
# Of all gradients' norm, added to each kind's own: that of a key's bias is nothing but rounding.
_FLOOR = 0.02
_LEAST_LOSS_SCALE = 2.0**-12
_ADAPTERS_SHARE = 0.15  # of each layer's output: enough to show in the gradients, too little to garble text
_NORMALS = 65521  # a prime, so that no two rows of a matrix get the same ones


@dataclass(frozen=True)
class Subject:
    """A loaded model that is to be tried. Without `trained`, only its backend's forward pass is used."""

    opened: OpenedModel
    model: ModelWrapper
    blocks: list[nn.Module]
    backend: Backend
    placement: Placement
    ranks: Ranks
    trained: Mapping[str, Slice]  # in the backend's order


class Results(NamedTuple):
    losses: torch.Tensor
    gradients: list[torch.Tensor] | None = None  # a sample of each trained parameter's


class Trials:
    """Every rank must call each method, and gets the same answer."""

    def __init__(self, subject: Subject, own: ExecutionPlan, lengths: list[int], seed: int = 0) -> None:
        """`own` is the plan with none of rayft's kernels. There is an example of each length."""
        self._subject, self._own_plan, self._seed = subject, own, seed
        self._model, self._backend, self._ranks = subject.model, subject.backend, subject.ranks
        self.examples = [_text(subject, seed + 5 * at, size) for at, size in enumerate(lengths)]
        self.margins: list[Margin] = []
        self._noise: dict[tuple[bool, bool], list[dict[str, float]]] = defaultdict(list)
        self._pinned_blocks = subject.blocks if can_fuse(subject.model.model, subject.blocks) else []
        self._outputs: dict[nn.Module, torch.Tensor] = {}  # of the model's own blocks, a row for each token
        self.routers = [router_of(block.mlp) for block in self._pinned_blocks if has_experts(block)]
        self._choices: dict[nn.Module, torch.Tensor] = {}  # of each router, a row for each token
        self.raised, self._loss_scale = 0, 1.0

    def anew(self, lengths: list[int]) -> "Trials":
        """Trials that have measured nothing yet, and add their margins to these."""
        trials = Trials(self._subject, self._own_plan, lengths, self._seed)
        trials.margins = self.margins
        return trials

    @functools.cached_property
    def own_losses(self) -> torch.Tensor:
        """Of all examples, without the adapters' dropout."""
        self._model.follow(self._own_plan)
        return self._each_alone()

    @functools.cached_property
    def own(self) -> Results:
        self._model.follow(self._own_plan)
        outputs: dict[nn.Module, list[torch.Tensor]] = defaultdict(list)
        with _hooked(self._pinned_blocks, lambda block, rows: outputs[block].append(rows.detach()[0])):
            own = self.trained()
        self._outputs = {block: torch.cat(rows) for block, rows in outputs.items()}
        while self._overflowed(own) and self._loss_scale > _LEAST_LOSS_SCALE:
            self._loss_scale /= 16
            own = self.trained()
        return own

    def batch(self, examples: list[Sequence], seeds: list[str] | None = None) -> MicroBatch:
        return self._model.batch(examples, self._subject.placement.device, seeds)

    @torch.no_grad()
    def losses(self, batch: MicroBatch, group: Collection[int] = ()) -> torch.Tensor:
        """With the numbers of examples that are as long as the batch's, it is routed as those are."""
        with self._routed(group, batch):
            losses: torch.Tensor = self._backend.forward(batch)[1]
        return losses

    def trained(self) -> Results:
        """With the adapters' dropout. Where prefixes are reused, the first example is in the batch twice."""
        plan, count = self._model.plan, len(self.examples)
        if plan.arrangement == "single":
            groups = [([at], 1.0 if at else 2.0) for at in range(count)]
        else:
            groups = [([*range(count), 0], 1.0)] if count > 1 else [([0], 2.0)]
        losses = []
        for group, weight in groups:
            batch = self.batch([self.examples[at] for at in group], list(map(str, group)))
            # The backends average over ranks, and those that share a pass each have a part of its gradient.
            with self._routed(group, batch), self._pinned(group, batch):
                loss, own, _ = self._backend.forward(batch, weight * plan.sequence * self._loss_scale)
                self._backend.backward(loss, last=count - 1 in group)  # a recomputed block routes again
            losses.append(own)
        # An odd step does not keep to one column.
        parts = [grad[:: len(grad) // _SAMPLED | 1] for grad in self._backend.gradients()]
        sample = torch.cat(parts).cpu().double().split([len(part) for part in parts])
        self._backend.discard_gradients()
        return Results(torch.cat(losses), list(sample))

    def forward(self, count: int) -> Results:
        return Results(self.losses(self.batch(self.examples[:count]), range(count)))

    def fault_in_training(self, name: str, plan: ExecutionPlan) -> str | None:
        """And in evaluation, which has compiled kernels of its own and passes on each block's real output."""
        own, count = self.own, 1 if plan.arrangement == "single" else len(self.examples)
        if fault := self.fault(name, plan, self.trained, own):
            return fault
        if not (self._pinned_blocks or plan.compiled_for):
            return None
        return self.fault(f"{name}, forward", plan, lambda: self.forward(count), Results(self.own_losses))

    def fault(
        self, name: str, plan: ExecutionPlan, run: Callable[[], Results], expected: Results
    ) -> str | None:
        """Why that plan cannot be used, if running by it raises or does not give what is expected."""
        found = self.attempt(plan, run)
        return found if isinstance(found, str) else self.difference(name, found, expected, plan.fp8_products)

    def attempt(self, plan: ExecutionPlan, run: Callable[[], Results]) -> Results | str:
        """What running by that plan gives, or what it raises."""
        fault = None
        try:
            self._model.follow(plan)
            found = run()
        except Exception as error:  # models and compilers each have their own kinds
            if _is_the_machines(error):
                raise
            fault = f"a trial raised {type(error).__name__}: {first_line(error)[:200]}"
        if fault := self.agreed(fault):
            self._backend.recover()
            self.raised += 1
            return fault
        return found

    def distance(self, found: Results) -> float:
        """Of its losses from the model's own."""
        return self._differences(found, Results(self.own_losses))[LOSS]

    def difference(self, name: str, found: Results, expected: Results, in_fp8: bool = False) -> str | None:
        kind = expected.gradients is not None, in_fp8
        differences, noise = self._differences(found, expected), self._noise[kind]
        least = _LEAST_TOLERANCE[self._subject.placement.dtype]
        while True:
            margins = []
            for quantity, difference in differences.items():
                measured = (_TIMES_THE_NOISE * one.get(quantity, 0.0) for one in noise)
                margins.append(Margin(name, quantity, difference, max([least[quantity != LOSS], *measured])))
            is_clear = all(one.used <= (1 if noise else 0.5) for one in margins)
            if is_clear or len(noise) == _MOST_MEASUREMENTS:
                break
            noise.append(self._measured_noise(*kind, len(noise)))
        closest = [margins[0], *sorted(margins[1:], key=lambda one: (one.passes, -one.used))[:1]]
        self.margins += closest
        if not closest[0].passes:
            return "a trial gave other results than its own forward pass"
        if not closest[-1].passes:
            return f"a trial gave {closest[-1].quantity} another gradient than its own backward pass"
        return None

    def agreed(self, fault: str | None) -> str | None:
        return None if self._ranks.all(fault is None) else fault or "a trial differed on another rank"

    @contextlib.contextmanager
    def with_random_lora_b(self, steps_taken: int) -> Iterator[None]:
        """A B that is zero or small would hide any fault in its adapter, but for B's own gradient."""
        parts = {
            name: part for name, part in self._subject.trained.items() if name.endswith(".lora_B.weight")
        }
        if not parts:
            yield
            return
        sizes = self._sizes_for_b()
        normals = np.random.default_rng(self._seed).standard_normal(_NORMALS, dtype=np.float32)
        kept = [part.value.to("cpu", copy=True) for part in parts.values()]
        for number, (name, part) in enumerate(parts.items()):
            values = np.resize(np.roll(normals, -part.start - 7919 * number), len(part.value))
            part.value.copy_(torch.from_numpy(values * sizes.get(name, 0.01)))
        self._backend.filled(steps_taken)
        yield
        for part, value in zip(parts.values(), kept, strict=True):
            part.value.copy_(value)
        self._backend.filled(steps_taken)

    def _sizes_for_b(self) -> dict[str, float]:
        """From how much each adapted layer magnifies its input, which is known even if it is quantized."""
        sizes: dict[str, torch.Tensor] = {}

        def note(name: str, layer: Any, _: nn.Module, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
            into, out = (one.float().square().mean(dim=-1) for one in (inputs[0], output))
            gain = (out / into).sqrt().nan_to_num(0, 0, 0).mean()
            # As it is first drawn, A divides a mean square by 3.
            sizes[name] = _ADAPTERS_SHARE * gain / layer.scaling["default"] / (layer.r["default"] / 3) ** 0.5

        with contextlib.ExitStack() as hooks:
            for name, layer in self._model.model.named_modules():
                if getattr(layer, "lora_B", None) and not hasattr(layer, "parameter_name"):
                    hook = functools.partial(note, plain_name(f"{name}.lora_B.default.weight"), layer)
                    hooks.enter_context(layer.base_layer.register_forward_hook(hook))
            self._model.follow(self._own_plan)
            self.losses(self.batch(self.examples[-1:]))
        values = torch.stack(list(sizes.values())).nan_to_num(0).tolist() if sizes else []
        return dict(zip(sizes, values, strict=True))

    def _pinned(self, group: list[int], batch: MicroBatch) -> contextlib.AbstractContextManager[None]:
        """Each block's output gets the values of the model's own, and keeps its gradient."""
        if not self._outputs:
            return contextlib.nullcontext()
        places = self._places(group, batch)

        def pin(block: nn.Module, rows: torch.Tensor) -> torch.Tensor:
            own = functional.embedding((places - 1).clamp(min=0), self._outputs[block])
            return torch.where(places[..., None] > 0, own + (rows - rows.detach()), rows)

        return _hooked(self._pinned_blocks, pin)

    @contextlib.contextmanager
    def _routed(self, group: Collection[int], batch: MicroBatch) -> Iterator[None]:
        """Each token goes to the experts that it had in its first pass, with this pass's weights for them."""

        def route(places: torch.Tensor, router: nn.Module, given: tuple[Any, ...], output: Any) -> Any:
            (rows,), (logits, weights, chosen) = given, output
            own = places[rows.storage_offset() // rows.shape[-1] :][: len(rows)]  # the rows may be a tile
            count = 1 + sum(len(one.input_ids) for one in self.examples)
            kept = self._choices.setdefault(router, chosen.new_full((count, chosen.shape[1]), -1))
            kept[own] = torch.where(kept[own] < 0, chosen, kept[own])
            shares = logits.float().softmax(dim=1).gather(1, kept[own])
            if getattr(router, "norm_topk_prob", True):
                shares = shares / shares.sum(dim=1, keepdim=True)
            return logits, shares.to(weights.dtype), kept[own]

        with contextlib.ExitStack() as hooks:
            if group and self.routers:
                hook = functools.partial(route, self._places(group, batch).flatten())
                for router in self.routers:
                    hooks.enter_context(router.register_forward_hook(hook))
            yield

    def _places(self, group: Collection[int], batch: MicroBatch) -> torch.Tensor:
        """Numbers in place of the ids show where the plan puts each token. Padding is 0."""
        ends = np.cumsum([len(one.input_ids) for one in self.examples])
        each = np.split(1 + np.arange(ends[-1]), ends)
        if (distinct := getattr(batch.inputs.get("documents"), "places", None)) is not None:  # of prefixes
            return moved(np.concatenate([each[at][:-1] for at in group]), distinct.device)[distinct][None]
        places: torch.Tensor = self.batch([Sequence(each[at], each[at]) for at in group]).inputs["input_ids"]
        return places

    def _each_alone(self) -> torch.Tensor:
        return torch.cat([self.losses(self.batch([one]), [at]) for at, one in enumerate(self.examples)])

    def _overflowed(self, own: Results) -> bool:
        """Or came so close to it that a sound trial might."""
        has_room = bool((torch.cat(own.gradients or []).abs() < torch.finfo(torch.float16).max / 8).all())
        return self._subject.placement.dtype == torch.float16 and not self._ranks.all(has_room)

    def _measured_noise(self, trains: bool, in_fp8: bool, number: int) -> dict[str, float]:
        subject, own = self._subject, self.own if trains else Results(self.own_losses)
        generator = np.random.default_rng([self._seed, number])

        @functools.cache  # a recomputed block must get the same again
        def factors(_: nn.Module, width: int, step: float) -> torch.Tensor:
            return moved(1 + generator.uniform(-step, step, width), subject.placement.device, torch.float32)

        def nudged(layer: nn.Module, rows: torch.Tensor, kind: torch.dtype | None = None) -> torch.Tensor:
            if not torch.is_tensor(rows):  # ProphetNet's embedding of positions also returns them
                return rows
            step = torch.finfo(kind or subject.placement.dtype).eps / 2
            return (rows * factors(layer, rows.shape[-1], step)).to(rows.dtype)

        outputs = self._outputs
        self._outputs = {block: nudged(block, rows) for block, rows in outputs.items()}
        embeddings = [layer for layer in self._model.modules() if isinstance(layer, nn.Embedding)]
        # From the embeddings on, every later value is then rounded another way.
        with _hooked(embeddings, nudged), contextlib.ExitStack() as hooks:
            for name, layer in nn.ModuleList(subject.blocks if in_fp8 else []).named_modules():
                if hasattr(layer, "in_features") and "lora_" not in name and not hasattr(layer, "lora_B"):
                    hook = layer.register_forward_pre_hook(lambda at, given: nudged(at, given[0], _FP8))
                    hooks.enter_context(hook)
            self._model.follow(self._own_plan)
            found = self.trained() if trains else Results(self._each_alone())
        self._outputs = outputs
        return self._differences(found, own)

    def _differences(self, found: Results, expected: Results) -> dict[str, float]:
        """Relative ones: of the losses, and of each kind of parameter, such as every block's first norm."""
        count = min(len(found.losses), len(expected.losses))
        ours, theirs = (one.losses[:count].cpu().double() for one in (found, expected))
        error = ((ours - theirs).abs().sum() / theirs.sum().clamp(min=1e-30)).item()
        differences = {LOSS: self._ranks.gather(error).nan_to_num(math.inf).max().item()}
        if found.gradients is None or expected.gradients is None:
            return differences
        sums: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
        for name, ours, theirs in zip(
            self._subject.trained, found.gradients, expected.gradients, strict=True
        ):
            sums[re.sub(r"\.\d+\.", ".*.", name)] += torch.stack([ours - theirs, theirs]).square().sum(dim=1)
        errors, sizes = self._ranks.sum(torch.stack(list(sums.values()), dim=1)).sqrt()
        relative = errors / (sizes + _FLOOR * sizes.norm()).clamp(min=1e-30)
        return differences | dict(zip(sums, relative.tolist(), strict=True))


@contextlib.contextmanager
def _hooked(modules: list[Any], after: Callable[[nn.Module, torch.Tensor], Any]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(lambda at, _, output: after(at, output)))
        yield


def _text(subject: Subject, first_sentence: int, length: int) -> Sequence:
    sentences = range(first_sentence, first_sentence + 1 + length // 10)
    text = " ".join(_SENTENCES[at % len(_SENTENCES)] for at in sentences)
    ids = []
    with contextlib.suppress(InputError):  # a bare architecture has no tokenizer, and knows no language
        ids = subject.opened.tokenizer(text, verbose=False)["input_ids"]
    vocabulary = subject.opened.architecture.get_text_config().vocab_size
    # One unknown token over and over would give attention nothing to choose between.
    is_spelt = subject.ranks.all(len(set(ids)) >= _FEWEST_DISTINCT_TOKENS)
    row = np.resize(ids if is_spelt else list(text.encode()), length) % vocabulary
    return Sequence(row, row)


def _is_the_machines(error: Exception) -> bool:
    """A lost peer or a lack of memory says nothing about a kernel. gloo raises a plain RuntimeError."""
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError | torch.distributed.DistError)
    return is_typed or bool(LOST_PEER.search(first_line(error)) or OUT_OF_MEMORY.search(str(error)))
