"""Small sums over all ranks. Those of the host's values go through gloo, so they never wait for a device."""

import torch
import torch.distributed as dist

from rayft.batch import Example, Share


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

    def whole_step(self, share: Share) -> list[Example]:
        """The examples of all ranks, in the step's order. They must be a causal model's."""
        places = [(at, len(one.input_ids)) for at, one in zip(share.positions, share.examples, strict=True)]
        own = [torch.tensor(part) for one in share.examples for part in (one.input_ids, one.labels)]
        positions, lengths = torch.cat(self.each(torch.tensor(places).flatten())).view(-1, 2).T
        tokens = torch.cat(self.each(torch.cat(own) if own else torch.zeros(0))).split((2 * lengths).tolist())
        return [Example(*tokens[at].view(2, -1).numpy()) for at in positions.argsort()]

    def all(self, condition: bool) -> bool:
        return bool(self.gather(condition).all())
