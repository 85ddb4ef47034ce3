"""transformers' continuous batching: a paged cache, and a new prompt begun whenever another has ended.

All use of its private parts is here. They let rayft draw the tokens, and take the steps in the caller's
thread, where an error is raised instead of being logged beside a partial result.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional

from rayft.errors import TrainingError
from rayft.models.forward.attention import Documents, attend
from rayft.models.forward.gpu import flash
from rayft.sampling.draws import Draft, Drawing

# The engine builds no mask for a "flash" attention. With one, it would compare each query with all samples.
_ATTENTION = "rayft_flash_like"
_PAGE = 16
_SLIDING = "sliding_attention"


def samples_at_once(on_cpu: bool) -> int:
    return 64 if on_cpu else 256


def tokens_at_once(on_cpu: bool) -> int:
    return 1024 if on_cpu else 4096


def has_own_window(text: Any) -> bool:
    """False where a config has a `sliding_window` that only the engine, and not the model, would heed."""
    return hasattr(type(text), "sliding_window") or not getattr(text, "sliding_window", None)


def write(model: Any, groups: Sequence[list[Draft]], drawing: Drawing, cache_tokens: int) -> Iterator[None]:
    """Complete each prompt's drafts. It yields after each pass."""
    with _varying_lengths(model):
        manager = _manager(model, groups, cache_tokens)
        drafts: dict[str, Draft] = {}
        for number, group in enumerate(groups):
            manager.num_return_sequences = len(group)  # they are forked before the prompt's last token
            manager.add_request(
                group[0].prompt, str(number), group[0].limit, eos_token_id=list(drawing.end_ids)
            )
            names = [str(number), *(f"{number}__child#{child}" for child in range(len(group) - 1))]
            drafts.update(zip(names, group, strict=True))
        place = {name: at for at, name in enumerate(drafts)}.__getitem__
        manager.logit_processor = _Choice(drafts, drawing)
        with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):  # it reseeds torch
            engine = manager._get_batch_processor()
        if model.device.type != "cpu":
            torch.accelerator.synchronize()  # it computes on a stream of its own
        while engine.prepare_next_batch():
            engine._generation_step(model)
            engine.update_batch()
            _check_results(manager)
            # It puts forks last. Beside their parent they attend with it, and wait behind no later prompt.
            active = engine.scheduler.active_requests
            engine.scheduler.active_requests = {name: active[name] for name in sorted(active, key=place)}
            yield
        _check_results(manager)


def _manager(model: Any, groups: Sequence[list[Draft]], cache_tokens: int) -> Any:
    from transformers import ContinuousBatchingConfig, GenerationConfig

    on_cpu = model.device.type == "cpu"
    pages = [(len(one.prompt) + one.limit) // _PAGE + 2 for group in groups for one in group]
    pages.sort(reverse=True)
    # Beside the samples in a pass, those of the prompts that were last begun wait for their turn.
    needed = sum(pages[: 2 * samples_at_once(on_cpu)])
    settings = ContinuousBatchingConfig(
        page_size=_PAGE,
        num_blocks=max(pages[0], min(needed, cache_tokens // _PAGE)),
        max_batch_tokens=tokens_at_once(on_cpu),
        max_requests_per_batch=samples_at_once(on_cpu),
        max_blocks_per_request=0,
        use_cuda_graph=False,
        use_async_batching=False,
        auto_switch_to_flash=False,
        disable_nccl_graph_mixing=False,
        seed=0,
    )
    return model.init_continuous_batching(GenerationConfig(do_sample=False, eos_token_id=-1), settings)


def _check_results(manager: Any) -> None:
    results = manager.output_router.output_queue
    while not results.empty():
        if error := results.get().error:
            raise TrainingError(f"transformers' continuous batching gave up on a sample: {error}")


class _Choice:
    """Stands in for the engine's logits processors. The engine is greedy, and is shown one best token."""

    do_processing, tensors_required = True, 0

    def __init__(self, drafts: dict[str, Draft], drawing: Drawing) -> None:
        self._drafts, self._drawing = drafts, drawing
        self._due: list[Draft] = []

    def check_kwargs(self, _: Any) -> None:
        """Requests have none."""

    def fill_defaults(self, _: torch.Tensor) -> None:
        """It keeps nothing in the engine's tensors."""

    def prepare_tensor_args(self, requests_in_batch: list[Any], arg_storage: torch.Tensor) -> None:
        self._due = [self._drafts[one.state.request_id] for one in requests_in_batch if one.has_new_token]

    def __call__(self, _: torch.Tensor, logits: torch.Tensor, __: torch.Tensor) -> torch.Tensor:
        if rows := len(self._due):  # the others belong to prompts that are not yet read to their end
            logits[:rows].scatter_(1, self._drawing.extend(self._due, logits[:rows]), torch.inf)
        return logits


@contextlib.contextmanager
def _varying_lengths(model: Any) -> Iterator[None]:
    from transformers import AttentionInterface

    AttentionInterface.register(_ATTENTION, _attend)
    configs = model.config, model.config.get_text_config()
    own = [config._attn_implementation_internal for config in configs]
    try:
        for config in configs:
            config._attn_implementation_internal = _ATTENTION
        with model.register_forward_pre_hook(_with_documents, with_kwargs=True):
            yield
    finally:
        for config, name in zip(configs, own, strict=True):
            config._attn_implementation_internal = name


def _with_documents(_: Any, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Reads the lengths from the device once for a pass, for each kind of layer."""
    if "cu_seq_lens_q" not in inputs:
        return args, inputs

    def lengths(edges: torch.Tensor) -> list[int]:
        return [end - start for start, end in itertools.pairwise(edges.tolist())]

    queries = lengths(inputs["cu_seq_lens_q"])
    by_kind = {
        kind: Documents(queries, key_lengths=lengths(edges))
        for kind, edges in inputs["cu_seq_lens_k"].items()
    }
    return args, inputs | {"documents": by_kind}


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    documents: dict[str, Documents] | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    if documents is None:  # the engine's first pass only looks at the shapes
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None
    kind = module.config.layer_types[module.layer_idx] if len(documents) > 1 else next(iter(documents))
    window = module.config.sliding_window if kind == _SLIDING else 0
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    if not softcap and s_aux is None and not flash.suits(query, value):
        return _attend_by_prompt(query, key, value, documents[kind], scale, window)[None], None
    return attend(query, key, value, documents[kind], scale, window, 0.0, softcap, s_aux)[None], None


def _attend_by_prompt(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    documents: Documents,
    scale: float,
    window: int,
) -> torch.Tensor:
    """For a device with no kernel that takes all lengths at once, such as a CPU or a T4.

    Neighbours that add one token to as many keys, as a prompt's samples do, go in one call.
    Such a token sees all the keys that it is given, so heads that share keys can go as the rows of one.
    """
    assert documents.key_lengths is not None
    outputs, first_query, first_key = [], 0, 0
    for (fed, seen), alike in itertools.groupby(zip(documents.lengths, documents.key_lengths, strict=True)):
        count = len(list(alike))
        own = query[first_query : (first_query := first_query + count * fed)]
        span = slice(first_key, first_key := first_key + count * seen)
        if fed == 1:
            keys, values = (part[span].unflatten(0, (count, seen)).transpose(1, 2) for part in (key, value))
            rows = own.unflatten(1, (key.shape[1], -1))
            outputs.append(
                functional.scaled_dot_product_attention(rows, keys, values, scale=scale).flatten(1, 2)
            )
        elif fed:
            these = Documents([fed] * count, key_lengths=[seen] * count)
            outputs.append(attend(own, key[span], value[span], these, scale, window, 0.0))
    return torch.cat(outputs)
