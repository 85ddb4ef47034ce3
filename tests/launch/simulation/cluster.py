"""Machines, and what Ray and the nodes' agents do on them for one driver."""

from dataclasses import dataclass, field

from rayft.errors import SetupError
from rayft.launch.messages import (
    DeadWorker,
    GroupFailed,
    GroupOrder,
    Mailbox,
    NodeReady,
    NodeReport,
    Requests,
)
from rayft.launch.policy import orders
from rayft.launch.policy.orders import AgentSeen, ClusterSeen, NodeSeen
from tests.launch.simulation.workers import Workers

MEMORY_BYTES = 80 << 30


@dataclass(eq=False)
class Machine:
    name: str
    size: int
    gone_since: float | None = None  # Ray lists it for a while yet
    draining: bool = False
    is_paused: bool = False
    is_overloaded: bool = False  # its workers get no core
    agent_lags: bool = False
    is_mounted: bool = True
    has_room: bool = True
    has_bad_device: bool = False
    held_by_others: int = 0
    reserved: dict = field(default_factory=dict)  # by cluster
    processes: list = field(default_factory=list)

    @property
    def answers(self):
        return self.gone_since is None and not self.is_paused

    @property
    def free(self):
        return max(0, self.size - self.held_by_others - sum(self.reserved.values()))


@dataclass
class Agent:
    ready_at: float
    answered: float
    seen: AgentSeen = field(default_factory=AgentSeen)


class SimulatedCluster:
    weight_cache = "none"

    def __init__(self, world, driver):
        self.world, self.driver = world, driver
        self.agents, self.watches = {}, {}
        self.demand = self.workers = self._job = None
        self._renew_control()

    def look(self):
        now, nodes = self.world.now, []
        for name, machine in self.world.machines.items():
            agent = self.agents.get(name)
            seen = agent and self._ask(agent, machine, now)
            nodes.append(NodeSeen(name, name, 8, machine.size, machine.free, machine.draining, seen))
        if self.control_broke is not None:
            return ClusterSeen(
                nodes, control_fault="The mailbox ended." if now > self.control_broke else None
            )
        if now < self.world.mail_is_late_until:
            return ClusterSeen(nodes)
        mail = self.mailbox.collect()
        return ClusterSeen(nodes, mail.messages, mail.heartbeats)

    def start(self, order, job):
        world, machines = self.world, [self.world.machines.get(name) for name in order.workers]
        for machine in filter(None, machines):
            watched = [one for one in machine.processes if one.is_watched and one.owner is self]
            world.require(not any(one.is_alive for one in watched), "old workers have freed their devices")
        world.note_start(order, job)
        node_ids = [name for name, count in order.workers.items() for _ in range(count)]
        self.mailbox.order(GroupOrder(order.number, node_ids, order.threads, b""))
        self._job = job

    def carry_out(self, order):
        now = self.world.now
        match order:
            case orders.Prepare(name) if name in self.agents:
                self.agents[name].ready_at, self.agents[name].seen.ready = now + 1, None
            case orders.Prepare(name):
                self.agents[name] = Agent(now + self.world.random.uniform(1, 6), now)
            case orders.Dismiss(name):
                del self.agents[name]
            case orders.SetWatch(name, watch):
                self.watches[name] = watch
            case orders.Demand():
                self.demand = order
            case Requests():
                self.mailbox.request(order)
            case orders.ReplaceControl():
                self.free_all()
                self._renew_control()

    def tick(self):
        """What the driver's second thread, Ray Train's controller and the workers do in a second."""
        now = self.world.now
        if now >= self.driver.clock.frozen_until:
            self.mailbox.driver_lives()
        if self.control_broke is None and (order := self.mailbox.claim()[0]):
            self.free_all()
            self._placing = order, now
        if self._placing:
            self._place(*self._placing)
        elif self.workers:
            self.workers.tick()

    def post(self, number, message):
        world = self.world
        luck = world.random.random() if world.now < world.mail_is_unsound_until else 1
        for _ in range(0 if luck < 0.1 else 2 if luck < 0.5 else 1):
            self.mailbox.post(number, message)

    def free_all(self):
        for machine in self.world.machines.values():
            machine.reserved.pop(self, None)
        for process in self.workers.processes if self.workers else []:
            process.kill()
        self.workers = self._placing = None

    def _renew_control(self):
        self.mailbox, self.control_broke, self._placing = Mailbox(lambda: self.world.now), None, None

    def _place(self, order, since):
        machines = [self.world.machines.get(name) for name in order.node_ids]
        has_room = all(one and one.answers and one.free >= machines.count(one) for one in machines)
        if has_room and not self.world.never_places:
            for machine in machines:
                machine.reserved[self] = machines.count(machine)
            self.workers, self._placing = Workers(self, order.number, self._job, machines), None
        elif self.world.now - since > 15:
            self.post(order.number, GroupFailed("The worker group startup timed out", unplaced=True))
            self._placing = None

    def _ask(self, agent, machine, now):
        seen = agent.seen
        if machine.answers and not (seen.died or machine.agent_lags):
            agent.answered, watch, dead = now, self.watches.get(machine.name), {}
            for process in machine.processes if watch else []:
                if process.pid in watch.pids:
                    process.is_watched = True
                    if watch.end:
                        process.end_soon()
                    if not process.is_alive:
                        dead[process.pid] = DeadWorker(process.error_output)
            starved = [one.pid for one in machine.processes if machine.is_overloaded and not one.is_frozen]
            # Every other frozen process was stopped by a signal, and the rest are deadlocked.
            stopped = [one.pid for one in machine.processes if one.is_frozen and one.pid % 2]
            states = dict.fromkeys(starved, "starved") | dict.fromkeys(stopped, "stopped")
            seen.report = NodeReport(watch, dead, states=states)
            if seen.ready is None and now >= agent.ready_at:
                unfit = SetupError(f"Node {machine.name}: storage: it does not see what the driver wrote.")
                seen.ready = NodeReady(8, None, False, MEMORY_BYTES) if machine.is_mounted else unfit
        return AgentSeen(now - agent.answered, seen.ready, seen.report, now - agent.answered, seen.died)
