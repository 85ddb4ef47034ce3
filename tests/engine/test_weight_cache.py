"""Weights that were slow to make are made once on a node."""

import time

import pytest
import torch

from rayft.config.sections import ModelConfig
from rayft.engine.weight_cache import cached
from rayft.errors import SetupError
from rayft.storage import node_cache
from rayft.storage.node_cache import NodeCache, cache_folder
from rayft.storage.tensors import WeightSource


class Source(WeightSource):
    def __init__(self):
        self.shapes, self.made = {"slow": (100,), "quick": (100,)}, []

    def read(self, name, start, stop):
        self.made.append((name, start, stop))
        until = time.thread_time() + 0.003 * (name == "slow")
        while time.thread_time() < until:
            pass
        return VALUES[start:stop]


RUN, KILLED, OTHER = "a" * 16, "b" * 16, "c" * 16
VALUES = torch.arange(100, dtype=torch.int32)


@pytest.fixture(autouse=True)
def held(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYFT_WEIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(node_cache, "_SHARE_LEFT_FREE", 0)
    monkeypatch.chdir(tmp_path)
    (model := tmp_path / "model").mkdir()
    for name in ("config.json", "model.safetensors"):
        (model / name).write_text("{}")
    return NodeCache(RUN)


def made_by_a_new_group(*reads):
    weights = cached(source := Source(), ModelConfig(name="model"), RUN, 1)
    for name, start, stop in reads:
        assert weights.read(name, start, stop).tolist() == list(range(start, stop))
    return source.made


def test_a_group_of_any_size_makes_only_what_no_earlier_one_kept():
    made_by_a_new_group(("slow", 20, 40), ("slow", 30, 60), ("quick", 0, 100))
    assert made_by_a_new_group(("slow", 25, 55), ("quick", 0, 100)) == [("quick", 0, 100)]
    assert made_by_a_new_group(("slow", 0, 100)) == [("slow", 0, 20), ("slow", 60, 100)]
    assert made_by_a_new_group(("slow", 0, 100)) == []


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-1] + b"x", lambda data: b""])
def test_a_damaged_file_is_made_anew(damage):
    made_by_a_new_group(("slow", 0, 100))
    [file] = cache_folder(RUN).iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert made_by_a_new_group(("slow", 0, 100)) == [("slow", 0, 100)]


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_what_was_made_from_a_copy_that_has_since_been_repaired_is_made_anew(tmp_path, name):
    made_by_a_new_group(("slow", 0, 100))
    (tmp_path / "model" / name).write_text("{ }")
    assert made_by_a_new_group(("slow", 0, 100)) == [("slow", 0, 100)]


def test_it_keeps_to_its_budget(monkeypatch):
    monkeypatch.setenv("RAYFT_WEIGHT_CACHE_GB", "3e-7")  # 300 bytes
    made_by_a_new_group(("slow", 0, 50), ("slow", 50, 100))
    assert made_by_a_new_group(("slow", 0, 100)) == [("slow", 50, 100)]
    monkeypatch.setenv("RAYFT_WEIGHT_CACHE_GB", "lots")
    with pytest.raises(SetupError, match="RAYFT_WEIGHT_CACHE_GB"):
        NodeCache(OTHER)


def test_a_folder_goes_when_nobody_holds_it(held):
    cache_folder(KILLED).mkdir()
    cache_folder("backup").mkdir()  # a user's
    NodeCache(OTHER).close()
    assert [cache_folder(name).exists() for name in (RUN, KILLED, OTHER)] == [True, False, False]
    assert cache_folder("backup").exists()
    held.close()
    assert not cache_folder(RUN).exists()
