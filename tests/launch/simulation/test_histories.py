"""Every rule holds in a thousand histories, and known faults of the driver would break one."""

import pytest

from rayft.checkpoint.store import CheckpointStore
from rayft.errors import DamagedCheckpointError
from rayft.launch.policy.recovery import Retries
from rayft.launch.policy.roster import Roster
from rayft.run import lease
from rayft.run.live import ledger
from rayft.storage.checkpoint_paths import begun_steps
from rayft.tracking.log.events import Failed, Recovered
from tests.launch.simulation import faults
from tests.launch.simulation.storage import MemoryFolder
from tests.launch.simulation.workers import LOADING_S
from tests.launch.simulation.world import BrokenRule, World

SEEDS = range(1000)
# Several faults at once, found by `make histories`.
RARE = (3371, 4230, 4477, 4850, 5474, 6062, 8032, 8054, 8289)
RARE += (9267, 16652, 20000, 22314, 62318, 75519, 99670)


def test_a_thousand_histories_keep_every_rule_and_meet_every_fault():
    met = set()
    for seed in (*SEEDS, *RARE):
        (world := World(seed)).play()
        met |= {line.rpartition(" ")[2] for line in world.story}
    assert met == {fault.__name__ for fault in faults.PASSING + faults.HOPELESS}


def never_sees_that_it_was_replaced(patch):
    exists = MemoryFolder.exists
    patch.setattr(
        MemoryFolder, "exists", lambda folder, name: lease._REPLACED not in name and exists(folder, name)
    )


def deletes_what_it_cannot_read(patch):
    def last_good(run, *_):
        store = CheckpointStore(run)
        for step in reversed(begun_steps(run)):
            try:
                return store.checked(step), {}
            except (DamagedCheckpointError, FileNotFoundError):
                for name in store.folder(step).files():
                    store.folder(step).delete(name)
        return None, {}

    patch.setattr(ledger, "_last_good", last_good)


def forgets_pauses(patch):
    patch.setattr(Roster, "_note_absence", lambda *_: None)


def remembers_errors_for_ever(patch):
    def saved(retries, step):
        retries._failures *= step <= retries._saved_step
        retries._saved_step = step

    patch.setattr(Retries, "saved", saved)
    patch.setattr(Retries, "stepped", lambda _: None)


@pytest.mark.parametrize(
    ("put_back", "fault", "rule"),
    [
        (never_sees_that_it_was_replaced, faults.lease_write_stalls, "one writer"),
        (deletes_what_it_cannot_read, faults.folder_is_half_copied, "never lost|never starts anew"),
        (forgets_pauses, faults.node_keeps_pausing, "keeps pausing is left out|does not end the run"),
        (remembers_errors_for_ever, faults.next_start_fails, "(?s)does not end the run.*happened twice"),
    ],
)
def test_a_fault_that_is_put_back_breaks_a_rule(monkeypatch, put_back, fault, rule):
    put_back(monkeypatch)
    with pytest.raises(BrokenRule, match=rule):
        for world in map(World, SEEDS):
            if set(world.faults) == {fault}:
                world.play()


def test_nodes_that_pause_in_turn_are_left_even_before_the_first_step():
    world = World(3371)
    assert world.faults == [faults.node_keeps_pausing] * 3
    world.play()


def played_with(fault):
    for world in map(World, range(20)):
        world.faults = [fault]
        world.play()
        yield from world.heard


def test_an_overloaded_node_neither_fails_nor_is_left_out():
    heard = played_with(faults.node_is_overloaded)
    assert not [event for event in heard if isinstance(event, Failed) or "left out" in event.cause]


def test_a_recoverys_phases_add_up_and_show_what_was_slow():
    recoveries = [event for event in played_with(faults.worker_freezes) if isinstance(event, Recovered)]
    assert {"a signal" in event.cause for event in recoveries} == {True, False}
    for event in recoveries:
        assert sum(event.phases.values()) == pytest.approx(event.seconds)
        assert min(event.phases.values()) >= 0
        noticing_s = event.phases["noticing"]
        assert 2 < noticing_s < 7 if "a signal" in event.cause else noticing_s > 7
        assert event.phases["loading"] == pytest.approx(LOADING_S, abs=1)
