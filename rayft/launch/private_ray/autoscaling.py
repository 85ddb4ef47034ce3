"""Asking the autoscaler for nodes, through the coordinator that Ray Train and Ray Data share.

The coordinator adds up every job's request, and the autoscaler drops a sum that it cannot meet. So a request
is cut to what the others leave, inside the coordinator, where no other can change meanwhile.
"""

import contextlib
import secrets
import time
from typing import Any

import ray

_RENEWAL_S = 5.0
_EXPIRY_S = 180.0  # a killed driver's request lasts this long, as Ray Train's does
_CANCEL_S = 5.0


def autoscaler_node_size(resource: str) -> int:
    """How much of it the largest node has that the autoscaler may bring."""
    from ray._private.state import state

    config = state.get_cluster_config()
    groups = [group for group in config.node_group_configs if group.max_count] if config else []
    return max([1, *(int(group.resources.get(resource, 0)) for group in groups)])


class NodeRequest:
    def __init__(self, resource: str, limit: int | None) -> None:
        from ray.data._internal.cluster_autoscaler import default_autoscaling_coordinator as module

        self._coordinator = module.get_or_create_autoscaling_coordinator()
        self._priority = module.ResourceRequestPriority.HIGH
        self._resource, self._limit = resource, limit
        self._name = f"rayft-{secrets.token_hex(8)}"
        self._sent: tuple[int, int] | None = None
        self._sent_at = 0.0

    def renew(self, wanted: int, held_by_others: int) -> None:
        """Call it often. It never waits."""
        if self._sent == (wanted, held_by_others) and time.monotonic() - self._sent_at < _RENEWAL_S:
            return
        self._sent, self._sent_at = (wanted, held_by_others), time.monotonic()
        name, resource, limit, priority, expiry_s = (
            self._name,
            self._resource,
            self._limit,
            self._priority,
            _EXPIRY_S,
        )

        def request(coordinator: Any) -> None:  # sent by value: the coordinator may not have rayft
            with coordinator._lock:
                coordinator._purge_expired_requests()
                others = [one for key, one in coordinator._ongoing_reqs.items() if key != name]
                asked = sum(one.requested_resources_sum().get(resource, 0) for one in others)
                total = wanted + max(asked, held_by_others)  # what others hold may be what they asked for
                count = int(min(total, limit or total) - asked)
                coordinator.request_resources(name, [{resource: 1}] * count, expiry_s, priority=priority)

        self._coordinator.__ray_call__.remote(request)

    def cancel(self) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(self._coordinator.cancel_request.remote(self._name), timeout=_CANCEL_S)
