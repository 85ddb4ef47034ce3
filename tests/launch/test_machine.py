"""What cannot work on this machine is refused in one message, before anything starts."""

import resource
import shutil

import pytest

import rayft
from rayft.launch.cluster.connection import Connection

CONFIG = rayft.load_config(None, ["model.name=m", "data.train=d"])


def test_ray_client_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:10001")
    with pytest.raises(rayft.InputError, match=r"(?s)Ray Client.*ray job submit"):
        Connection(CONFIG)


def test_too_few_open_files_are_refused(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (64, 64))
    with pytest.raises(rayft.InputError, match=r"may open 64 files.*ulimit -n"):
        Connection(CONFIG)


def test_full_temporary_folders_are_named(monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=4096)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(rayft.InputError, match=r"(?s)/tmp is full.*TMPDIR"):
        Connection(CONFIG)
