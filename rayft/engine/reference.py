"""The log-probabilities of sequences under the run's own policy at step 0.

They are computed before the first step, so no second model is ever held, and kept in the run's folder.
"""

import hashlib
import io
import json
from collections.abc import Iterable

import numpy as np
import torch

from rayft.batch import IGNORED, Sequence, image_hashes
from rayft.engine.job import Job
from rayft.engine.ranks import Ranks
from rayft.storage.folder import Folder
from rayft.storage.location import open_folder
from rayft.storage.tensors import as_bytes, read_elements, read_header, write_tensors

FORMAT_VERSION = 1
FOLDER = "reference"
_FOR_IMAGES = ("max_image_pixels", "train_vision")  # unless they are set, they are not in the name


class ReferenceLogprobs:
    """Every rank has all of them. The evaluation data counts as step 0."""

    def __init__(self, folder: Folder | None = None, resume_step: int = 0, by_target: bool = False) -> None:
        """rayft's objectives need only each sequence's sum. The user's own loss gets each target's value."""
        self._folder, self._resume_step, self._by_target = folder, resume_step, by_target
        self._keys, self._logprobs = np.empty(0, np.int64), np.empty(0, np.float64)
        self._unshared: dict[int, float] = {}
        self.next_step = 0  # all before it are known, or have been trained on
        self._take(self._stored(folder) if folder else [])

    @classmethod
    def of(cls, job: Job, precision: str) -> "ReferenceLogprobs":
        """A run may still change until its first step, so the folder is named after all that decides it."""
        config = job.config
        # Without the paths, so that a run can move: `job.contents` stands for what is there.
        model = {
            **vars(config.model),
            "precision": precision,
            "name": config.model.revision and config.model.name,
        }
        model = {name: one for name, one in model.items() if one or name not in _FOR_IMAGES}
        lora = config.lora and {**vars(config.lora), "init_from": None}
        order = config.seed, config.data.shuffle, config.data.max_length, config.train.batch_size
        basis = FORMAT_VERSION, job.contents, model, lora, config.objective.name, order
        name = hashlib.sha256(json.dumps(basis, sort_keys=True, default=str).encode()).hexdigest()[:16]
        return cls(
            open_folder(job.run_uri) / FOLDER / (job.reference or name),
            job.resume_step,
            by_target=bool(job.loss),
        )

    def has(self, sequence: Sequence) -> bool:
        return (key := _key(sequence)) in self._unshared or self._place(key) is not None

    def attached(self, sequence: Sequence) -> Sequence:
        """The sequence with its `reference_logprobs`. Where only their sum is kept, they are equal."""
        place, count = self._place(_key(sequence)), np.count_nonzero(sequence.labels[1:] != IGNORED)
        assert place is not None
        values = (
            self._logprobs[place : place + count]
            if self._by_target
            else np.full(count, self._logprobs[place] / count)
        )
        return sequence.with_values("reference_logprobs", values)

    def add(self, sequence: Sequence, logprobs: np.ndarray) -> None:
        """A target's key is its sequence's, plus its number."""
        self._unshared.update(
            enumerate(logprobs.tolist() if self._by_target else [logprobs.sum()], _key(sequence))
        )

    def share(self, ranks: Ranks, last_step: int) -> None:
        """Gives every rank what each has added, which completes the steps up to that one, and stores it."""
        bits = np.array(list(self._unshared.values()), np.float64).view(np.int64)
        own = np.stack([np.array(list(self._unshared), np.int64), bits], axis=1)
        table = torch.cat(ranks.each(torch.from_numpy(own).flatten())).view(-1, 2)
        if self._folder and ranks.rank == 0:
            content, steps = io.BytesIO(), f"{self.next_step:09d}-{last_step:09d}"
            about = {"format_version": str(FORMAT_VERSION), "sha256": _digest(table)}
            write_tensors(content, {"keys_and_bits": table}, about)
            self._folder.write(f"{steps}.safetensors", content.getvalue())
        self._take([table])
        self._unshared, self.next_step = {}, self._step_after(last_step)

    def _step_after(self, step: int) -> int:
        return max(step, self._resume_step) + 1

    def _stored(self, folder: Folder) -> Iterable[torch.Tensor]:
        """From a missing or damaged file on, they are computed again."""
        for name in sorted(folder.files()):
            first, _, last = name.removesuffix(".safetensors").partition("-")
            if not (first.isdigit() and last.isdigit() and int(first) <= self.next_step <= int(last)):
                continue
            try:
                header = read_header(content := io.BytesIO(folder.read(name)))
                entry = header.entries["keys_and_bits"]
                table = read_elements(content, entry, 0, entry.numel).view(-1, 2)
            except (ValueError, KeyError):
                continue
            if header.metadata.get("sha256") == _digest(table):
                self.next_step = self._step_after(int(last))
                yield table

    def _take(self, tables: Iterable[torch.Tensor]) -> None:
        known = np.stack([self._keys, self._logprobs.view(np.int64)], axis=1)
        table = np.concatenate([known, *(one.numpy() for one in tables)])
        self._keys, first = np.unique(table[:, 0], return_index=True)
        self._logprobs = table[first, 1].view(np.float64)

    def _place(self, key: int) -> int | None:
        place = int(np.searchsorted(self._keys, key))
        return place if place < len(self._keys) and self._keys[place] == key else None


def _key(sequence: Sequence) -> int:
    content = np.concatenate([sequence.input_ids, sequence.labels]).astype("<i8").tobytes()
    content += image_hashes(sequence)
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)


def _digest(table: torch.Tensor) -> str:
    return hashlib.sha256(as_bytes(table)).hexdigest()
