"""Small sums over all ranks. Those of the host's values go through gloo, so they never wait for a device."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from datetime import timedelta

import numpy as np
import safetensors.numpy
import torch
import torch.distributed as dist

from rayft.batch import Example, Image, RankBatch, Sequence

_LONGEST_WAIT = timedelta(days=7)  # it is the driver that tells a slow rank from a hung one


class Ranks:
    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.count = dist.get_world_size()
        self._group = None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(values, group=self._group)
        return values

    def gather(self, *values: float) -> torch.Tensor:
        """A row for each value, with a column for each rank."""
        table = torch.zeros(len(values), self.count, dtype=torch.float64)
        table[:, self.rank] = torch.tensor(values, dtype=torch.float64)
        return self.sum(table)

    def gather_from_device(self, sums: torch.Tensor, *values: float) -> torch.Tensor:
        """As `gather`, with the device's sums first. It waits for the device once, and for no host."""
        table = sums.new_zeros(len(sums) + len(values), self.count)
        own = torch.tensor(values, dtype=sums.dtype)
        own = own if sums.is_cpu else own.pin_memory().to(sums.device, non_blocking=True)
        table[:, self.rank] = torch.cat([sums, own])
        if self.count > 1:
            dist.all_reduce(table)
        return table.cpu()

    def each(self, values: torch.Tensor) -> list[torch.Tensor]:
        """Every rank's whole numbers, however many each has."""
        sizes = self.gather(len(values))[0].long().tolist()
        parts = (table := torch.zeros(sum(sizes), dtype=torch.int64)).split(sizes)
        parts[self.rank].copy_(values)
        self.sum(table)
        return list(parts)

    def each_bytes(self, content: bytes) -> list[bytes]:
        words = np.frombuffer(content + bytes(-len(content) % 8), np.int64)
        parts = self.each(torch.from_numpy(np.append(len(content), words)))
        return [part[1:].numpy().tobytes()[: int(part[0])] for part in parts]

    def whole_batch(self, batch: RankBatch) -> list[Example]:
        """The examples of all ranks, in the step's order. Other ranks' images are only digests."""
        arrays = {
            f"{position}/{number}/{name}": np.ascontiguousarray(array)
            for position, example in zip(batch.positions, batch.examples, strict=True)
            for number, sequence in enumerate(example)
            for name, array in _arrays(sequence).items()
        }
        found: dict[int, dict[int, dict[str, np.ndarray]]] = defaultdict(lambda: defaultdict(dict))
        for part in self.each_bytes(safetensors.numpy.save(arrays)):
            for key, array in safetensors.numpy.load(part).items():
                position, number, name = key.split("/", 2)
                found[int(position)][int(number)][name] = array
        step = {at: tuple(_sequence(each[one]) for one in sorted(each)) for at, each in found.items()}
        step.update(zip(batch.positions, batch.examples, strict=True))
        return [step[at] for at in sorted(step)]

    def all(self, condition: bool) -> bool:
        return bool(self.gather(condition).all())

    @contextlib.contextmanager
    def raising_together(self, kind: type[Exception]) -> Iterator[None]:
        """If any rank meets such an error in the block, which may hold no collective, all raise the first.

        At its end a rank waits for the others, however long their own work takes.
        """
        message = ""
        try:
            yield
        except kind as error:
            message = str(error)
        dist.barrier(self._group, timeout=_LONGEST_WAIT)
        if messages := list(filter(None, self.each_bytes(message.encode(errors="replace")))):
            raise kind(messages[0].decode())


def _arrays(sequence: Sequence) -> dict[str, np.ndarray]:
    fields = {name: getattr(sequence, name) for name in ("input_ids", "labels", "is_chosen", "weights")}
    fields |= {f"values/{name}": one for name, one in sequence.values.items()}
    if sequence.images:  # a rank needs the pixels only of its own examples
        fields["images"] = np.frombuffer(" ".join(one.digest for one in sequence.images).encode(), np.uint8)
    return {name: np.asarray(one) for name, one in fields.items() if one is not None}


def _sequence(arrays: dict[str, np.ndarray]) -> Sequence:
    def below(part: str) -> dict[str, np.ndarray]:
        return {name.removeprefix(part): one for name, one in arrays.items() if name.startswith(part)}

    is_chosen = bool(arrays["is_chosen"].item()) if "is_chosen" in arrays else None
    return Sequence(
        arrays["input_ids"],
        arrays["labels"],
        is_chosen,
        arrays.get("weights"),
        below("values/"),
        images=tuple(map(Image, bytes(arrays.get("images", b"")).decode().split())),
    )
