import contextlib
import dataclasses
import errno
import itertools
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rayft.checkpoint import shards
from rayft.checkpoint.manifest import CheckpointManifest, Progress, StoredParameter
from rayft.checkpoint.shards import CheckpointReader, write_shard
from rayft.checkpoint.store import CheckpointStore, pinned
from rayft.config.sections import CheckpointConfig
from rayft.errors import DamagedCheckpointError, SetupError
from rayft.storage.location import LocalFolder
from tests.checkpoint.saves import read_back, tensor_of, write_shards


@pytest.fixture
def store(tmp_path):
    return CheckpointStore(LocalFolder(tmp_path))


class Died(BaseException):
    pass


class MortalFolder(LocalFolder):
    """Dies at a chosen change to the storage."""

    def __init__(self, path, lives):
        super().__init__(path)
        self._lives = lives

    def __truediv__(self, name):
        return MortalFolder(self.path / name, self._lives)

    def open_write(self, name):
        self._go_on()
        return super().open_write(name)

    def delete(self, name):
        self._go_on()
        super().delete(name)

    def delete_all(self):
        self._go_on()
        super().delete_all()

    def _go_on(self):
        if next(self._lives, None) is None:
            raise Died


@settings(max_examples=12)
@given(
    saves=st.lists(st.tuples(st.integers(1, 3), st.none() | st.floats(0, 9)), min_size=2, max_size=4),
    keep=st.integers(1, 2),
)
def test_stopped_at_any_operation_the_newest_and_the_best_commit_stay_whole(saves, keep):
    for lives in itertools.count():
        with tempfile.TemporaryDirectory() as place:
            mortal, committed, survived = (
                CheckpointStore(MortalFolder(Path(place), iter(range(lives)))),
                {},
                False,
            )
            with contextlib.suppress(Died):
                for step, (ranks, eval_loss) in enumerate(saves, start=1):
                    mortal.commit(write_shards(mortal, step, ranks, eval_loss=eval_loss))
                    committed[step] = eval_loss
                    mortal.prune(CheckpointConfig(keep=keep), step)
                survived = True
            store = CheckpointStore(LocalFolder(Path(place)))
            for step in store.steps():
                assert torch.equal(read_back(store, step), tensor_of(step, 11))
            scored = sorted((loss, step) for step, loss in committed.items() if loss is not None)
            needed = {*sorted(committed)[-keep:], *(step for _, step in scored[:1])}
            assert needed <= set(store.steps())
            if survived:
                assert needed == set(store.steps())
                return


@given(writers=st.integers(1, 5), numel=st.sampled_from([1, 7, 2**18, 2**19 + 3]), data=st.data())
def test_any_range_is_read_back_whatever_the_number_of_writers(writers, numel, data):
    start = data.draw(st.integers(0, numel))
    part = torch.empty(data.draw(st.integers(0, numel - start)))
    with tempfile.TemporaryDirectory() as place:
        store = CheckpointStore(LocalFolder(Path(place)))
        with CheckpointReader(store.folder(1), write_shards(store, 1, writers, numel)) as reader:
            reader.fill([("w", "value", start, part)])
            assert torch.equal(part, reader.read("w", start, start + len(part)))
    assert torch.equal(part, tensor_of(1, numel)[start : start + len(part)])


def test_many_small_tensors_take_few_reads_and_damage_to_one_is_still_found(store):
    """They are asked for in another order than they were written in, and a large one is not wanted."""
    tensors = {str(at): tensor_of(at, 2**19 if at == 50 else 99) for at in range(100)}
    file = write_shard(store.folder(1), "shard", {f"{name}/value": one for name, one in tensors.items()})
    layout = {name: StoredParameter(tuple(one.shape), len(one)) for name, one in tensors.items()}
    store.commit(CheckpointManifest(Progress(1), layout, [file]))
    halves = {name: torch.empty(50) for name in sorted(tensors) if name != "50"}

    def fill():
        with CheckpointReader(store.folder(1), store.checked(1)) as reader:
            reader.fill((name, "value", 49, half) for name, half in halves.items())

    with mock.patch.object(shards, "read_elements", wraps=shards.read_elements) as read:
        fill()
    assert read.call_count == 2
    assert all(torch.equal(half, tensors[name][49:]) for name, half in halves.items())
    content = bytearray(store.folder(1).read("shard"))
    content[-500] ^= 1
    store.folder(1).write("shard", bytes(content))
    with pytest.raises(DamagedCheckpointError, match="98/value fails") as raised:
        fill()
    assert store.confirms(1, raised.value.piece)


def test_a_change_to_any_byte_of_any_file_is_noticed(store):
    store.commit(write_shards(store, 4))
    for path in store.folder(4).local_path.iterdir():
        content = path.read_bytes()
        for place in range(len(content)):
            path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
            with pytest.raises(DamagedCheckpointError):
                read_back(store, 4)
        path.write_bytes(content)
    assert torch.equal(read_back(store, 4), tensor_of(4, 11))


def test_retention_does_not_count_a_damaged_checkpoint_as_one_that_is_kept(store):
    for step in (2, 4):
        store.commit(write_shards(store, step))
    store.folder(4).delete("shard-1-a.safetensors")
    store.prune(CheckpointConfig(keep=1), 4)
    assert 2 in store.steps()


@pytest.mark.parametrize(("keep_samples", "first_kept"), [(None, 1), (7, 3), (0, 7)])
def test_old_samples_go_but_none_that_a_restart_could_replay(keep_samples, first_kept, tmp_path):
    run = LocalFolder(tmp_path)
    store = CheckpointStore(run)
    for step in range(1, 12):
        run.write(f"samples/step-{step:06d}.parquet", b"")
    run.write("samples/notes.txt", b"")
    for step in (3, 6, 9):
        store.commit(write_shards(store, step))
    store.prune(CheckpointConfig(keep=2, keep_samples=keep_samples), 9)
    kept = [f"step-{step:06d}.parquet" for step in range(first_kept, 12)]
    assert (run / "samples").children() == ["notes.txt", *kept]


def test_no_file_of_a_group_that_died_while_saving_is_read_or_kept(store):
    write_shards(store, 4, ranks=2, numel=99, group_id="dead")
    store.folder(4).delete("shard-1-dead.safetensors")
    assert store.steps() == []
    store.commit(write_shards(store, 4, ranks=1, group_id="retry"))
    assert torch.equal(read_back(store, 4), tensor_of(4, 11))
    assert store.folder(4).children() == ["manifest.json", "shard-0-retry.safetensors"]


def test_shards_that_the_driver_cannot_see_are_not_committed(store, tmp_path):
    elsewhere = write_shards(CheckpointStore(LocalFolder(tmp_path / "another-disk")), 1)
    with pytest.raises(SetupError, match="all nodes share"):
        store.commit(elsewhere)
    assert store.steps() == []


def test_the_safetensors_library_reads_a_shard(store):
    write_shards(store, 1, ranks=1)
    tensors = safetensors.torch.load_file(store.folder(1).local_path / "shard-0-a.safetensors")
    assert torch.equal(tensors["w/value"], tensor_of(1, 11))


def test_a_newer_format_is_refused_and_not_taken_for_damage(store):
    store.commit(write_shards(store, 1))
    manifest = json.loads(store.folder(1).read("manifest.json"))
    store.folder(1).write("manifest.json", json.dumps({**manifest, "format_version": 99}).encode())
    with pytest.raises(SetupError, match="Upgrade rayft"):
        store.prune(CheckpointConfig(), 9)
    assert store.steps() == [1]


def test_a_failing_disk_is_not_taken_for_damage(store, monkeypatch):
    def failing(path):
        raise OSError(errno.EIO, "Input/output error", path)

    store.commit(write_shards(store, 1))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(os, "scandir", failing)
        store.prune(CheckpointConfig(), 9)
    assert store.steps() == [1]


def test_damage_that_only_a_worker_sees_is_not_confirmed(store):
    store.commit(write_shards(store, 1))
    path = store.folder(1).local_path / "shard-1-a.safetensors"
    content = path.read_bytes()
    path.write_bytes(content[:-1] + b"?")
    with pytest.raises(DamagedCheckpointError) as caught:
        read_back(store, 1)
    assert store.confirms(1, caught.value.piece)
    path.write_bytes(content)
    assert not store.confirms(1, caught.value.piece)


def test_a_pinned_checkpoint_is_kept_until_its_reader_is_done(store, tmp_path):
    for step in (1, 2, 3):
        store.commit(write_shards(store, step))
    with pinned(LocalFolder(tmp_path), 1):
        assert store.prune(CheckpointConfig(keep=1), 3) == [2]
    assert store.prune(CheckpointConfig(keep=1), 3) == [1]


def test_what_cannot_be_read_stays_while_it_may_be_the_best(store):
    for step, eval_loss in ((1, 0.5), (2, 0.9), (3, 0.8)):
        manifest = write_shards(store, step)
        store.commit(dataclasses.replace(manifest, progress=Progress(step, eval_loss, 0.5, cost=eval_loss)))
    store.folder(1).delete("manifest.json")
    assert store.prune(CheckpointConfig(keep=1), 3) == [2]
    assert store.prune(CheckpointConfig(keep=1, keep_best=False), 3) == [1]


def test_a_save_reads_one_manifest_however_many_are_kept(store, monkeypatch):
    reads, read = [], LocalFolder.read
    monkeypatch.setattr(LocalFolder, "read", lambda folder, name: reads.append(name) or read(folder, name))
    for step in range(1, 31):
        store.commit(write_shards(store, step, ranks=1))
        store.prune(CheckpointConfig(keep=20), step)
    assert (len(reads), store.steps()) == (30, list(range(11, 31)))


@pytest.mark.parametrize("name", ["shard-1-a.safetensors", "manifest.json"])
def test_retention_notices_damage_to_a_checkpoint_that_it_has_seen_whole(store, name):
    for step in (1, 2):
        store.commit(write_shards(store, step))
        store.prune(CheckpointConfig(keep=2), step)
    store.folder(2).write(name, b"cut")
    store.commit(write_shards(store, 3))
    assert store.prune(CheckpointConfig(keep=2), 3) == []


def test_a_users_file_in_a_checkpoint_outlives_it(store):
    store.folder(1).write("shard-notes.txt", b"mine")
    store.commit(write_shards(store, 1))
    store.remove(1)
    assert store.folder(1).files() == {"shard-notes.txt": 4}
