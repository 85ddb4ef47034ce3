"""cluster/local.sh, whose nodes share a machine and must still behave like separate ones."""

import os
import subprocess
import tempfile

import pytest

from tests.support.clusters import BIN, PATIENCE_S
from tests.support.services import REPOSITORY, free_ports

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

# Only the worker node has a CPU, so the task ends after that node has unpacked the working directory.
JOB = """
import pathlib, ray
ray.init()
ray.get(ray.remote(num_cpus=1)(lambda: None).remote())
print("the driver read", pathlib.Path("rows.txt").read_text())
"""


def test_a_node_that_unpacks_the_working_directory_leaves_the_drivers_copy_alone(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    (tmp_path / "rows.txt").write_text("every row")
    port, dashboard_port = free_ports(2)
    script = """
        trap 'local.sh stop' EXIT
        local.sh start 1
        eval "$(local.sh env)"
        ray job submit --working-dir . -- python job.py
    """
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp") as state:  # short, for Ray's Unix sockets
        environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("RAY_")},
            "RAYFT_LOCAL_DIR": state,
            "RAYFT_LOCAL_PORT": str(port),
            "RAYFT_LOCAL_DASHBOARD_PORT": str(dashboard_port),
            "PATH": f"{BIN}:{REPOSITORY}/cluster:{os.environ['PATH']}",
        }
        result = subprocess.run(
            ["timeout", str(PATIENCE_S), "bash", "-ce", script],
            env=environment,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=False,
        )
    assert "the driver read every row" in result.stdout, result.stdout + result.stderr
