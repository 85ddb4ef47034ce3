"""From a group's first sign of failure to a verdict: save what is left, find the cause, confirm it, judge."""

import dataclasses
from collections.abc import Callable

from rayft.config.sections import Config
from rayft.launch.policy import orders
from rayft.launch.policy.faults.failures import Cause, Failure, first_cause, smaller_passes_could_help
from rayft.launch.policy.faults.memory_backoff import backoff_event
from rayft.launch.policy.faults.retries import Retries
from rayft.launch.policy.group import Group
from rayft.launch.policy.nodes.capacity import Capacity
from rayft.launch.policy.nodes.roster import Node, Roster
from rayft.launch.policy.observations import ClusterSeen
from rayft.tracking.log.events import Failed

_RESCUE_S = 120.0
_KEEPER_SILENCE_S = 8.0
_CONFIRMED_BY_DRIVER = ("damaged", "input", "disk")
_MAY_BE_A_MOUNT = ("damaged", "input", "disk", "storage")
_LEAVES_NO_SURVIVOR = ("node lost", "killed", "frozen")


class Recovery:
    def __init__(
        self,
        config: Config,
        resource: str,
        backoffs: int,
        roster: Roster,
        capacity: Capacity,
        order: Callable[[orders.Order], None],
    ) -> None:
        self.retries = Retries(config.parallel.max_failures)
        self.backoffs = backoffs  # times that memory ran out
        self.not_before = 0.0  # for the next group
        self._config, self._resource = config, resource
        self._roster, self._capacity, self._order = roster, capacity, order

    def attend(self, group: Group, cluster: ClusterSeen, saved_step: int, now: float) -> Cause | None:
        """The cause, once the group has nothing more to give."""
        if group.cause is None and (failures := group.diagnosis(self._roster, now)):
            if cluster.control_fault:  # the workers leave when the mailbox or the controller has gone
                failures = [one for one in failures if one.kind not in ("killed", "orphaned", "ray")]
                failures.append(Failure(None, "ray", cluster.control_fault, group.step + 1))
            group.failures, group.cause = failures, first_cause(failures, group.node_of_rank())
        if not group.is_ended:
            if self._is_rescuing(group, cluster, saved_step, now) or group.cause is None:
                return None
            self._end(group, group.cause, now)
        assert group.cause is not None
        first = group.cause.first
        if first.kind in _CONFIRMED_BY_DRIVER and group.is_confirmed is None:
            return None
        if not group.is_confirmed and any(node.is_rechecked for node in self._blamed(group, group.cause)):
            return None
        if first.kind == "damaged" and not group.is_confirmed:
            text = f"A worker misread a checkpoint that is whole for the driver: {first.text}."
            return dataclasses.replace(group.cause, first=dataclasses.replace(first, kind="error", text=text))
        return group.cause

    def judge(
        self, group: Group | None, cause: Cause, saved_step: int, now: float, *, may_give_up: bool
    ) -> None:
        first, planned = cause.first, group and group.planned
        redone = group.step - saved_step if group else 0
        self._order(
            orders.ReportFailure(
                Failed(
                    step=first.step,
                    cause=first.text,
                    ranks=cause.ranks,
                    nodes=cause.nodes,
                    steps_redone=redone,
                ),
                "".join(
                    f"--- rank {one.rank}, step {one.step}: {one.text}\n{one.details}\n"
                    for one in (group.failures if group else [first])
                ),
            )
        )
        blamed, spare = self._blamed(group, cause) if group else [], self._capacity.spare_nodes(now)
        has_others = self._capacity.can_grow() or (group and len(self._roster.nodes) > len(group.chosen))
        if first.kind == "disk" and has_others:  # one of them may soon take the place of a full one
            spare |= {node.seen.name: node for node in blamed}
        is_unfit = not all(node.is_wanted for node in blamed)
        is_everywhere = group is not None and len(cause.nodes) == len(group.chosen) > 1 and not is_unfit
        if group and group.stepping_since is not None and first.kind == "input":
            is_everywhere = False  # it worked before, so a shared disk may only have been away
        verdict = self.retries.after(
            cause,
            set(spare),
            can_back_off=bool(planned and planned.can_back_off)
            and smaller_passes_could_help(first, self._resource),
            is_confirmed=bool(group and group.is_confirmed) or is_everywhere,
            nodes_are_unfit=is_unfit,
        )
        if not verdict.retry and may_give_up:
            self._order(orders.GiveUp(cause, verdict.reason))
            return
        self.not_before = now + verdict.delay_s
        if verdict.back_off and planned:
            self.backoffs += 1
            self._order(backoff_event(self._config, first.step, self.backoffs, planned))
        if verdict.avoid_node:
            self._roster.ban(spare[verdict.avoid_node], "keeps failing", now)
        for node in blamed if first.kind == "device" else []:
            node.has_bad_device = True
            self._roster.ban(node, "has a faulty device", now)

    def _is_rescuing(self, group: Group, cluster: ClusterSeen, saved_step: int, now: float) -> bool:
        """Asks for the last logged step, and again if a later one is heard of meanwhile.

        The fault may have cut off a survivor's copy of that step. It then still has the one before.
        """
        assert group.failed is not None
        if cluster.control_fault or now - group.failed > _RESCUE_S:
            return False
        gone = {one.rank for one in group.failures if one.kind in _LEAVES_NO_SURVIVOR or one.is_fatal}
        beating = {rank for rank, pulse in cluster.pulses.items() if pulse.silent_s < _KEEPER_SILENCE_S}
        for step in (group.step, group.step - 1):
            if step > saved_step and any(
                (rank, step) not in group.declined for rank in group.keepers & beating - gone
            ):
                if group.requests.rescue != step:
                    group.requests = dataclasses.replace(group.requests, rescue=step)
                    self._order(group.requests)
                return True
        return False

    def _end(self, group: Group, cause: Cause, now: float) -> None:
        group.is_ended = True
        self._roster.end_workers(now)
        if cause.first.kind in _CONFIRMED_BY_DRIVER:
            self._order(orders.Confirm(cause.first))
        if cause.first.kind in _MAY_BE_A_MOUNT:
            self._roster.recheck([node.seen.id for node in self._blamed(group, cause)], now)

    def _blamed(self, group: Group, cause: Cause) -> list[Node]:
        return self._roster.among({one.node_id for one in group.workers if one.rank in cause.ranks})
