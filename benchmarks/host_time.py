"""The host's time for a step's gathering, reducing and updating, in which a GPU has next to nothing to do.

    python -m benchmarks.host_time

A Llama with the 448 adapter matrices of an 8B model, but so narrow that arithmetic takes no time, is trained
under FSDP and in flat buffers, in turns. The one pass is a sum of the adapters, which both pay alike.
"""

import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import transformers

import rayft
from benchmarks.architectures import LLAMA_8B
from rayft.models.opened import OpenedModel
from rayft.models.skeleton import build_skeleton
from rayft.sharding.backend import Placement
from rayft.sharding.flat import FlatBackend
from rayft.sharding.fsdp import FsdpBackend

_NARROW = LLAMA_8B | {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
_ROUNDS = 9


class _Sum(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model, self.layers = (
            model,
            [one for name, one in model.named_modules() if name.endswith(".default")],
        )

    def forward(self) -> torch.Tensor:
        return torch.cat([layer.weight.view(-1) for layer in self.layers if hasattr(layer, "weight")]).sum()


def main() -> None:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    placement = Placement(torch.device("cpu"), torch.bfloat16, 0, 1, 1, offload=False, reshard=False)
    backends, seconds = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaConfig.from_dict(_NARROW).save_pretrained(folder)
        for kind in (FsdpBackend, FlatBackend):
            skeleton = build_skeleton(OpenedModel(rayft.ModelConfig(name=folder)), rayft.LoraConfig(r=1))
            backends[kind.__name__] = backend = kind(
                _Sum(skeleton.model), [], placement, rayft.OptimizerConfig()
            )
            for part in backend.trained.values():
                part.value.zero_()
    for _ in range(_ROUNDS):
        for name, backend in backends.items():
            began = time.perf_counter()
            backend.backward(backend.forward())
            torch._foreach_norm(backend.gradients())
            backend.update(1e-4, 0.5)
            seconds.setdefault(name, []).append(time.perf_counter() - began)
    for name, found in seconds.items():
        print(f"{name}: {statistics.median(found) * 1000:.0f} ms, the median of {_ROUNDS}")


if __name__ == "__main__":
    main()
