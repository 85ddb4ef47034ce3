"""Small sums over all ranks. They go through gloo on the host, so they never wait for a device."""

import torch
import torch.distributed as dist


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

    def all(self, condition: bool) -> bool:
        return bool(self.gather(condition).all())
