"""A driver that was replaced while it was suspended must leave the run to its successor."""

import time

import pytest

from rayft.checkpoint.store import CheckpointStore
from rayft.config.loading import load_config
from rayft.errors import DamagedCheckpointError, StorageOutageError
from rayft.launch import ending
from rayft.process import Clock, Signals
from rayft.run import lease
from rayft.run.live.attempt import Attempt
from rayft.run.record import Resolved, RunRecord
from rayft.storage.location import LocalFolder
from rayft.tracking.console.terminal import Console
from rayft.tracking.log.runlog import RunLog
from tests.checkpoint.saves import write_shards
from tests.tracking.drivers import metrics

# With storage on S3, MLflow is off. The attempt is given a folder on a disk all the same.
SETTINGS = ["model.name=org/model", "data.train=a.jsonl", "train.max_steps=1", "storage=s3://bucket"]


class Driver:
    def __init__(self, folder, held, clock):
        self._clock = clock
        self.folder, self._held, self._left = folder, held, None

    def attempt(self):
        record = RunRecord(load_config(None, SETTINGS), Resolved("id", {}, {}, 1, 10, "messages", [2]))
        return Attempt(self.folder, self._held, record, None, Console(), None)

    def replace(self):
        """Leave the folder as a successor has it in the middle of a save."""
        self.folder.delete(self._held.file)
        self._clock.date = lambda: time.time() + lease.EXPIRY_S
        self.folder.write("config.yaml", b"the successor's")
        self.folder.write("final/adapter_config.json", b"the successor's")
        RunLog(self.folder).add_step(metrics(2))
        write_shards(CheckpointStore(self.folder), 2)
        self._left = self._contents()

    def assert_stops_without_writing(self, action):
        with pytest.raises(lease.LeaseLostError):
            action()
        assert self._contents() == self._left

    def _contents(self):
        return {name: self.folder.read(name) for name in self.folder.files()}


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Its last step is saved. Its lease is not renewed, as in a suspension."""
    monkeypatch.setattr(lease, "RENEWAL_S", 3600)
    folder = LocalFolder(tmp_path)
    store = CheckpointStore(folder)
    store.commit(write_shards(store, 1))
    RunLog(folder).add_step(metrics(1))
    with lease.Lease(folder, clock := Clock()) as held:
        yield Driver(folder, held, clock)


def test_replaced_while_tokenizing_it_opens_no_logs(driver):
    driver.replace()
    driver.assert_stops_without_writing(driver.attempt)


def test_replaced_before_it_begins_it_rewinds_nothing(driver):
    attempt = driver.attempt()
    driver.replace()
    driver.assert_stops_without_writing(attempt.begin)


def test_replaced_while_training_it_records_no_end(driver):
    (attempt := driver.attempt()).begin()
    driver.replace()
    driver.assert_stops_without_writing(lambda: attempt.end("failed", "a node was lost"))


def test_replaced_after_its_last_step_it_writes_no_final_model(driver):
    (attempt := driver.attempt()).begin()
    driver.replace()
    driver.assert_stops_without_writing(lambda: ending.conclusion(attempt, None, Signals()))


def test_replaced_while_it_reads_its_last_checkpoint_it_discards_nothing(driver, monkeypatch):
    def write_result(*_):
        driver.replace()
        raise DamagedCheckpointError("a shard is missing")

    monkeypatch.setattr(ending, "write_result", write_result)
    (attempt := driver.attempt()).begin()
    driver.assert_stops_without_writing(lambda: ending.conclusion(attempt, None, Signals()))


def test_an_outage_as_it_closes_does_not_hide_how_it_ended(driver, monkeypatch):
    def check():
        raise StorageOutageError("no answer")

    attempt = driver.attempt()
    monkeypatch.setattr(attempt.lease, "check", check)
    attempt.close(at_once=False)
