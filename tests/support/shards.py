"""Reading whole tensors from a checkpoint, which rayft itself never does."""

import torch

from rayft.checkpoint import shards


class ShardReader(shards.ShardReader):
    def whole(self, name, kind="value"):
        tensor = torch.empty(self._manifest.parameters[name].shape)
        self.read_into(tensor.view(-1), name, kind, 0)
        return tensor
