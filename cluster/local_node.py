"""One worker node of local.sh's cluster, with one CPU. On SIGTERM it drains, as a pod does.

`ray start` makes a worker node only in the mode where Ray listens on every interface.
"""

import os
import time

from ray._private.node import Node
from ray._private.parameter import RayParams


def start_node(address: str) -> Node:
    settings = RayParams(
        gcs_address=address,
        node_ip_address="127.0.0.1",
        num_cpus=1,
        num_gpus=0,
        object_store_memory=200_000_000,
        min_worker_port=0,  # any free one, since the nodes share this machine's ports
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        # A node deletes a job's working directory before it unpacks it, even one that another node is using.
        runtime_env_dir_name=f"node-{os.getpid()}/runtime_resources",
    )
    return Node(settings, head=False)


if __name__ == "__main__":
    node = start_node(os.environ["RAY_ADDRESS"])
    print("Ray runtime started.", flush=True)
    while node.remaining_processes_alive():
        time.sleep(1)
