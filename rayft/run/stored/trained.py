"""A snapshot's trained parameters, read a slice at a time under the names that the model uses."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from rayft.checkpoint.manifest import Manifest
from rayft.checkpoint.shards import CheckpointReader
from rayft.errors import DamagedCheckpointError, ModelError
from rayft.run.stored.snapshot import Snapshot
from rayft.models.lora import ADAPTER_KEY_PREFIX
from rayft.models.skeleton import Skeleton
from rayft.models.weights.stored import StoredWeights, TensorFiles
from rayft.storage.folder import Folder
from rayft.storage.location import open_folder
from rayft.storage.tensor_file import read_elements, read_header

Read = Callable[[str, int, int], torch.Tensor]
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class TrainedWeights:
    shapes: Shapes
    read: Read
    """Elements `start` to `stop` of the flattened parameter."""

    def whole(self, name: str) -> torch.Tensor:
        return self.read(name, 0, math.prod(self.shapes[name])).view(self.shapes[name])


@contextlib.contextmanager
def trained_weights(snapshot: Snapshot, skeleton: Skeleton, shapes: Shapes) -> Iterator[TrainedWeights]:
    """`shapes` has what the run trains, and the snapshot must hold just that."""
    folder = open_folder(snapshot.uri)
    with contextlib.ExitStack() as stack:
        if snapshot.manifest:
            found = _in_checkpoint(
                stack.enter_context(CheckpointReader(folder, snapshot.manifest)), snapshot.manifest
            )
        elif skeleton.adapter:
            found = _in_adapter(_FolderTensors(folder), shapes)
        else:
            found = _in_model(StoredWeights(skeleton.model, _FolderTensors(folder)), shapes)
        if different := set(found.shapes.items()) ^ set(shapes.items()):
            raise ModelError(
                f"{folder} and the model disagree about {min(different)[0]}. "
                "Use the model and the package versions that the run's config.yaml names."
            )
        yield found


def trained_shapes(skeleton: Skeleton) -> Shapes:
    return {name: skeleton.shapes[name] for name in skeleton.trainable}


def _in_checkpoint(reader: CheckpointReader, manifest: Manifest) -> TrainedWeights:
    def read(name: str, start: int, stop: int) -> torch.Tensor:
        part = torch.empty(stop - start, dtype=torch.float32)
        reader.read_into(part, name, "value", start)
        return part

    return TrainedWeights({name: item.shape for name, item in manifest.parameters.items()}, read)


def _in_adapter(files: TensorFiles, wanted: Shapes) -> TrainedWeights:
    entries = {name: files.entries.get(ADAPTER_KEY_PREFIX + name) for name in wanted}
    return TrainedWeights(
        {name: entry.shape for name, entry in entries.items() if entry},
        lambda name, start, stop: files.read(ADAPTER_KEY_PREFIX + name, start, stop),
    )


def _in_model(stored: StoredWeights, wanted: Shapes) -> TrainedWeights:
    return TrainedWeights(
        {name: stored.shape(name) or shape for name, shape in wanted.items() if name in stored}, stored.read
    )


class _FolderTensors(TensorFiles):
    """The safetensors files of a folder that may be in an object store."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._file_names: dict[str, str] = {}
        self.entries = {}
        for name, size in folder.files().items():
            if not name.endswith(".safetensors"):
                continue
            try:
                with folder.open_read(name) as file:
                    header = read_header(file)
                if header.file_size != size:
                    raise ValueError("it ends early")
            except ValueError as error:
                raise DamagedCheckpointError(f"{folder}/{name} is damaged: {error}") from None
            self.entries |= header.entries
            self._file_names |= dict.fromkeys(header.entries, name)

    def read(self, key: str, start: int, stop: int) -> torch.Tensor:
        with self._folder.open_read(self._file_names[key]) as file:
            return read_elements(file, self.entries[key], start, stop)
