"""One `rayft train` command: the real lease, attempt, ledger and supervisor, on simulated parts."""

from types import SimpleNamespace

from rayft.errors import Interrupted, RayftError
from rayft.launch.supervisor import Supervisor
from rayft.process import Signals
from rayft.run import lease
from rayft.run.live.attempt import Attempt
from rayft.run.live.ledger import Ledger, check_can_continue
from rayft.run.record import Resolved
from tests.launch.simulation.cluster import SimulatedCluster
from tests.launch.simulation.storage import MemoryFolder, MemoryTracker
from tests.launch.simulation.timeline import Killed, ProcessClock


class SimulatedAttempt(Attempt):
    """Without a model, data, a console or MLflow."""

    def __init__(self, world, folder, held, tracker):
        self._world, self.folder, self.lease, self.tracker = world, folder, held, tracker
        resolved = Resolved("id", {}, {}, 1, 1000, "messages", [])
        self.record = SimpleNamespace(
            config=world.config, resolved=resolved, write=lambda folder: folder.write("config.yaml", b"")
        )
        self._data, self.console = (
            SimpleNamespace(longest=9, eval_examples=0, end_of_turn_ids=[], has_images=False),
            SimpleNamespace(say=len),
        )
        self._loss, self._teacher, self._rewards, self._prompts = None, None, None, ()
        self.total_steps = self.last_step = world.config.train.max_steps
        self.ledger = Ledger(folder, world.config.checkpoint, tracker, held.check)

    def base_has_changed(self):
        return self._world.base_has_changed


class Driver:
    def __init__(self, world):
        self.world, self.clock, self.signals = world, ProcessClock(world.timeline, world.random), Signals()
        self.cluster = self.ending = None
        self.lease_stalls_until, self.left_no_step = 0.0, False
        self.began = world.now
        world.timeline.at(world.now, self._run)

    def _run(self):
        try:
            self.ending = self._train()
        except (RayftError, OSError) as error:
            self.ending, self.left_no_step = error, not self.world.storage.steps
        except Killed:
            self.ending = "killed"
        finally:
            if self.cluster:
                self.cluster.free_all()
            self.cluster = None

    def _train(self):
        world, folder = self.world, MemoryFolder(self.world.storage, self)
        me = lease.Driver(f"elsewhere-{next(world.pids)}", 1, "", 0, 0)
        with lease.Lease(folder, self.clock, me) as held:
            check_can_continue(folder, world.storage.events)
            held.check()
            tracker = MemoryTracker(world.storage, folder, self, world.heard)
            attempt = SimulatedAttempt(world, folder, held, tracker)
            attempt.begin()
            held.check()
            tracker.flush()
            self.cluster = SimulatedCluster(world, self)
            Supervisor(
                attempt, self.signals, self.cluster, world.supply, world.least_that_fit, self.clock
            ).run()
            self._check_workers_were_ended()
            held.check()
            tracker.flush()
            return "finished" if attempt.has_finished() else Interrupted(self.signals.cause)

    def _check_workers_were_ended(self):
        workers, watches = self.cluster.workers, self.cluster.watches
        for process in workers.processes if workers and workers.outcome != "finished" else []:
            watch = watches.get(process.machine.name)
            if process.is_alive and process.is_watched and process.machine.answers:
                self.world.require(watch and watch.end, "nothing stays reserved")
