"""One generated history, and the rules that hold in every one."""

import dataclasses
import itertools
import random

from rayft.config.loading import load_config
from rayft.errors import Interrupted
from rayft.launch.policy.sizing import Supply
from rayft.run.lease import LeaseLostError
from rayft.run.live.ledger import NoCheckpointError
from rayft.tracking.log.events import Failed
from tests.launch.simulation import faults
from tests.launch.simulation.cluster import Machine
from tests.launch.simulation.driver import Driver
from tests.launch.simulation.storage import Storage
from tests.launch.simulation.timeline import TICK_S, Timeline
from tests.launch.simulation.workers import STEP_S

_CONFIG = load_config(None, ["model.name=m", "data.train=d", "model.precision=bf16", "train.batch_size=64"])
_FAULTY_S = 70
_TO_RECOVER_S = 200  # from each fault, at most: the longest wait that one needs, and a restart


class BrokenRule(AssertionError):
    pass


class World:
    def __init__(self, seed):
        self.seed, self.random, self.timeline = seed, (luck := random.Random(seed)), Timeline()
        self.storage = Storage(self.timeline, self.require)
        self.machines, self.drivers, self.pids = {}, [], itertools.count(1)
        self.heard, self.story, self.starts = [], [], []
        self.node_size, nodes = luck.choice([1, 2, 4]), luck.randint(2, 4)
        self.has_autoscaler = luck.random() < 0.5
        self.state_is_small, self.collectives_raise = luck.random() < 0.6, luck.random() < 0.5
        self.save_every = luck.choice([3, 8, 1000])
        self.least = self.node_size * luck.choice([1, 1, 2])
        self.needed_by_model = luck.choice([1, 1, 1, 2 * self.node_size])
        most = max(self.needed_by_model, self.least, self.node_size * luck.randint(1, nodes))
        self.config = dataclasses.replace(
            _CONFIG,
            train=dataclasses.replace(_CONFIG.train, max_steps=luck.randint(20, 40)),
            parallel=dataclasses.replace(
                _CONFIG.parallel, workers=(self.least, most), max_wait_s=150, max_failures=6
            ),
            checkpoint=dataclasses.replace(_CONFIG.checkpoint, keep=luck.randint(1, 2)),
        )
        self.supply = Supply("GPU", 8 * self.node_size if self.has_autoscaler else None, self.node_size)
        self.mail_is_late_until = self.mail_is_unsound_until = 0.0
        self.never_places = self.base_has_changed = self.next_start_fails = False
        self.step_that_raises, self.backoffs_needed = None, 0
        self.true_cause = None  # set by a fault that nothing can cure
        self.faults = faults.drawn(luck)
        self.pausing, self.nodes_on_order = None, 0
        for _ in range(nodes):
            self.add_machine(after_s=luck.choice([0, 0, 0, 20]))

    @property
    def now(self):
        return self.timeline.now

    def least_that_fit(self, memory_bytes, per_node):
        return self.needed_by_model

    def require(self, condition, rule):
        if not condition:
            heard = [f"{event.kind}: {event.cause}" for event in self.heard if event.kind != "save"]
            endings = [repr(driver.ending) for driver in self.drivers]
            raise BrokenRule(
                "\n  ".join([f"History {self.seed} breaks: {rule}", *self.story, *heard, *endings])
            )

    def after(self, seconds, work):
        self.timeline.at(self.now + seconds, work)

    def add_machine(self, after_s):
        def arrive():
            self.nodes_on_order -= 1
            self.machines[name] = Machine(name := f"node-{next(self.pids)}", self.node_size)

        self.nodes_on_order += 1
        self.after(after_s, arrive)

    def add_driver(self):
        self.drivers.append(Driver(self))

    def note_start(self, order, job):
        self.require(sum(order.workers.values()) >= self.needed_by_model, "the model fits")
        self.starts.append((self.now, order.workers))

    def play(self):
        try:
            self._play()
        finally:
            for driver in self.drivers:
                driver.clock.is_killed = True
            self.timeline.close()

    def _play(self):
        chosen = self.faults
        for fault in chosen:
            self.after(self.random.uniform(12, _FAULTY_S), lambda fault=fault: self._cause(fault))
        self.add_driver()
        work_s = self.config.train.max_steps * STEP_S
        deadline = self.now + _FAULTY_S + work_s + (work_s + _TO_RECOVER_S) * (1 + len(chosen))
        deadline += 1800 * chosen.count(faults.read_task_freezes)  # the limit on a first read
        while not self._has_ended():
            self.require(self.now < deadline, "a run finishes, or ends with its cause, within a bound")
            self.timeline.run_for(TICK_S)
            self._tick()
        self._check_the_end(chosen)

    def _cause(self, fault):
        driver = next((one for one in self.drivers if one.cluster), None)
        if driver and self.machines and not self.true_cause:
            self.story.append(f"{self.now:.0f} s: {fault.__name__}")
            fault(self, driver)

    def _tick(self):
        for machine in [one for one in self.machines.values() if one.gone_since]:
            if self.now - machine.gone_since > 20:
                del self.machines[machine.name]
        for driver in self.drivers:
            if cluster := driver.cluster:
                cluster.tick()
                if self.has_autoscaler and cluster.demand and self.true_cause != faults.NO_NODES:
                    self._scale(cluster.demand)

    def _scale(self, demand):
        counted = sum(one.gone_since is None and not one.draining for one in self.machines.values())
        wanted = min(demand.wanted + demand.held_by_others, self.supply.limit)
        if (counted + self.nodes_on_order) * self.node_size < wanted:
            self.add_machine(after_s=self.random.uniform(5, 40))

    def _has_ended(self):
        """The command is run again, as KubeRay would, after any end that asks for no more than that."""
        endings = [driver.ending for driver in self.drivers]
        for driver in self.drivers:
            if isinstance(driver.ending, Exception) and not self._is_passing(driver):
                self.require(self.true_cause, "a fault that passes does not end the run")
                self.require(self.true_cause in str(driver.ending), "a hopeless run ends with its true cause")
                return True
        if all(endings) and "finished" not in endings and self.now >= self.storage.failing_until:
            self.drivers.clear()
            self.add_driver()
        return "finished" in endings

    def _is_passing(self, driver):
        ending = driver.ending
        return (
            isinstance(ending, Interrupted | LeaseLostError)
            or "is being trained by" in str(ending)
            or "Input/output error" in str(ending)  # before or after supervision
            or (isinstance(ending, NoCheckpointError) and "half_copied" in str(self.story))
            or (driver.left_no_step and "does not see what" in str(ending))
        )

    def _check_the_end(self, chosen):
        storage, total = self.storage, self.config.train.max_steps
        if any(driver.ending == "finished" for driver in self.drivers):
            self.require(
                [one["step"] for one in storage.steps] == [*range(1, total + 1)], "each step stands once"
            )
            self.require(total in storage.whole_steps(), "the last step is saved")
        failures = [event for event in self.heard if isinstance(event, Failed)]
        self.require(len(failures) <= 8 * len(self.story), "nothing fails without a fault")
        if len(chosen) == 1 and self.story:
            self._check_a_lone_fault(chosen[0], failures)

    def _check_a_lone_fault(self, fault, failures):
        if fault in faults.WITH_NOTICE:
            self.require(not failures, "a fault with notice is no failure")
        for failure in failures if fault in faults.CAUSES else []:
            self.require(
                any(words in failure.cause for words in faults.CAUSES[fault]), "a failure has its true cause"
            )
        if (
            fault in faults.OF_ONE_PLACE
            and self.state_is_small
            and all(len(nodes) > 1 for _, nodes in self.starts)
        ):
            self.require(not any(one.steps_redone for one in failures), "with a survivor, no step is redone")
        if self.pausing:
            name, since = self.pausing
            rejoined = sum(when > since and name in nodes for when, nodes in self.starts)
            self.require(rejoined <= 1, "a node that keeps pausing is left out")
        if fault is faults.device_fails:
            self.require(len(failures) <= 1, "a faulty device is not used again")
