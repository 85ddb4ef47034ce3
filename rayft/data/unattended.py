"""Ray Data without the two actors that it starts for the dashboard and the autoscaler.

Each takes seconds to start, stays for as long as the cluster does, and wakes a hundred times a second.
No public setting leaves them out.
"""

import contextlib
import uuid
from collections.abc import Iterator
from typing import Any
from unittest import mock

import ray
from ray.data import ExecutionResources
from ray.data._internal import stats
from ray.data._internal.cluster_autoscaler import ClusterAutoscaler
from ray.data._internal.execution import streaming_executor

_REPORTS = ("register_dataset_to_stats_actor", "update_execution_metrics", "update_iteration_metrics")


class _ClusterAsItIs(ClusterAutoscaler):
    def __init__(self, *_: object, **__: object) -> None:
        self._resources = ExecutionResources.from_resource_dict(ray.cluster_resources())

    def try_trigger_scaling(self) -> None:
        pass

    def on_executor_shutdown(self) -> None:
        pass

    def get_total_resources(self) -> ExecutionResources:
        return self._resources


@contextlib.contextmanager
def unattended_datasets() -> Iterator[None]:
    """Within it, this process's datasets are not shown on the dashboard and ask for no more nodes."""
    replacements: dict[str, Any] = dict.fromkeys(_REPORTS, lambda *_, **__: None)
    with (
        mock.patch.multiple(stats._StatsManager, **replacements),
        mock.patch.object(stats._StatsManager, "gen_dataset_id_from_stats_actor", lambda: uuid.uuid4().hex),
        mock.patch.object(streaming_executor, "create_cluster_autoscaler", _ClusterAsItIs),
    ):
        yield
