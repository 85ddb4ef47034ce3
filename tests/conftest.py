"""Settings for every test: nothing that a test starts may reach beyond this machine."""

import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["tests.support.services", "tests.support.run_fixtures"]  # so that all tests share them

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("HF_HOME", str(_CACHE / "huggingface"))
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    GOMP_SPINCOUNT="1000",  # more threads than cores: one that spins keeps the other from its work
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",  # `make test` fetches the few real models first
    MLFLOW_DISABLE_TELEMETRY="true",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # despite its name: loopback only, on Linux too
    RAY_USAGE_STATS_ENABLED="0",
    TOKENIZERS_PARALLELISM="false",
)
for _name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
    os.environ.pop(_name, None)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that the libraries have imported


@pytest.fixture(scope="session", autouse=True)
def _private_home(tmp_path_factory):
    """A Ray head asks cloud metadata addresses who hosts it unless it finds this file in HOME."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        yield
