"""A run's model in this process, to generate from: first as it began, then as it was trained."""

import functools
from collections.abc import Sequence

import torch

from rayft.batch import Example, Image
from rayft.engine.device import has_fast_bf16
from rayft.errors import SetupError
from rayft.export.base_files import generation_config
from rayft.host import ControlGroup
from rayft.models.forward.wrapper import ModelWrapper
from rayft.models.initial_weights import InitialWeights, derived_seed
from rayft.models.names import named_weights
from rayft.models.precision import working_dtype
from rayft.models.skeleton import build_skeleton
from rayft.run.snapshot import Snapshot, trained_weights
from rayft.run.stored_run import StoredRun
from rayft.sampling.request import Request, framing_ids, spoken
from rayft.sampling.sampler import Sampler
from rayft.sharding.backend import allocate

_USABLE_SHARE = 0.85


class LocalModel:
    """Adapters stay beside their weights, as in training. Until `take` they add nothing."""

    def __init__(self, run: StoredRun, device: str = "auto", *, with_tower: bool = False) -> None:
        """`device` is as `parallel.device`. With `auto`, a model that no GPU holds goes to the CPU."""
        self._config = config = run.config
        dtype = working_dtype(config.model.precision)
        build = functools.partial(build_skeleton, run.model, config.lora, with_tower=with_tower)
        self._device, self._dtype = _place(build(dtype).model.num_parameters(), dtype, device)
        self._skeleton = build(self._dtype, with_files=True)
        self._tokenizer = run.model.tokenizer
        self.model = self._skeleton.model
        initial = InitialWeights(config, self._skeleton, self._device)
        initial.load_buffers()
        allocate(self.model.parameters(), self._device, frozen=self._dtype, trained=self._dtype)
        for name, parameter in named_weights(self.model).items():
            parameter.detach().copy_(initial.whole(name))
        self.model.to(self._device).eval()
        self.model.generation_config = settings = generation_config(run.record, run.model)
        ends, sampling = settings.eos_token_id or (), config.sampling
        self._unspoken = {*framing_ids(self.model.config, settings, self._tokenizer), settings.pad_token_id}
        self.sampler = Sampler(
            self.model,
            ends,
            temperature=sampling.temperature or 0.0,
            cache_tokens=sampling.cache_tokens,
            tower=self._skeleton.tower,
        )

    @torch.no_grad()
    def take(self, snapshot: Snapshot) -> None:
        weights = named_weights(self.model)
        with trained_weights(snapshot, self._skeleton) as trained:
            for name in trained.shapes:
                weights[name].copy_(trained.whole(name))

    @torch.no_grad()
    def loss(self, examples: Sequence[Example]) -> float:
        wrapper = ModelWrapper(self.model, tower=self._skeleton.tower)
        losses = torch.cat([wrapper(wrapper.batch(list(example), self._device))[1] for example in examples])
        return losses.double().mean().item()

    def request(self, prompt: list[int], row: int, images: tuple[Image, ...]) -> Request:
        """The seeds follow from the prompt's place among the rows, not from who answers it or when."""
        sampling, seed = self._config.sampling, self._config.seed
        seeds = tuple(derived_seed(seed, "generate", row, one) for one in range(sampling.per_prompt or 1))
        return Request(prompt, seeds, sampling.max_tokens, images)

    def text(self, prompt: list[int], answer: Sequence[int]) -> str:
        return spoken(self._tokenizer, answer, self._unspoken, prompt)


def _place(parameters: int, dtype: torch.dtype, device: str) -> tuple[torch.device, torch.dtype]:
    accelerator = None if device == "cpu" else torch.accelerator.current_accelerator(check_available=True)
    needed, room = parameters * dtype.itemsize, 0.0
    if accelerator and accelerator.type != "mps":  # training does not use Apple's devices either
        room = _USABLE_SHARE * torch.accelerator.get_memory_info()[0]
        if needed < room:
            return accelerator, dtype
    if device not in ("auto", "cpu"):
        raise SetupError(
            f"Generating needs the whole model on one {device.upper()}: {needed / 1e9:.1f} GB, and there is "
            f"room for {room / 1e9:.1f} GB. Set parallel.device=cpu, or serve the result of rayft export."
        )
    cpu, free = torch.device("cpu"), ControlGroup().available_bytes()
    is_slow = dtype == torch.float16 or not has_fast_bf16(cpu)
    if is_slow and parameters * torch.float32.itemsize < _USABLE_SHARE * free:
        return cpu, torch.float32
    if needed > free:
        raise SetupError(
            f"Generating needs the whole model in one place: {needed / 1e9:.1f} GB, and this machine has "
            f"{free / 1e9:.1f} GB free. Use a larger one, or serve the result of rayft export."
        )
    return cpu, dtype
