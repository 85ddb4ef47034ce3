"""The digest gives what the whole logs give, without reading them."""

import itertools
import json
import random
import statistics

import pytest

from rayft.storage.location import LocalFolder
from rayft.tracking.log import history, runlog
from rayft.tracking.log.digest import DIGEST, StepTotals
from rayft.tracking.log.events import CheckpointRemoved, Failed, Saved, Start
from rayft.tracking.log.runlog import METRICS, RunLog
from tests.tracking.drivers import metrics
from tests.tracking.object_store import Store


def assert_adds_up(folder):
    reader = RunLog(folder)
    digest, steps, events = reader.digest(), reader.steps(), reader.events()
    totals, start = digest.steps, history.last_event(events, Start)
    assert totals.recent == steps[-50:]
    assert totals.losses() == [(step["step"], step["loss"]) for step in steps]
    assert totals.eval_loss == next((step["eval_loss"] for step in steps[::-1] if "eval_loss" in step), None)
    groups = [list(group) for _, group in itertools.groupby(steps, lambda step: step["workers"])]
    assert totals.spans == [[one[0]["step"], one[-1]["step"], one[0]["workers"]] for one in groups]
    assert totals.busy_s == sum(step["step_s"] for step in steps if start and step["time"] >= start.time)
    current = digest.current.events
    assert history.kept_checkpoints(current) == history.kept_checkpoints(events)
    assert [one for one in current if type(one) is Failed] == [one for one in events if type(one) is Failed]
    assert current[-1:] == events[-1:]


@pytest.mark.parametrize("seed", range(6))
def test_it_is_right_at_every_moment_of_a_troubled_run(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(runlog, "LINES_PER_DIGEST", 5)
    folder = Store().folder() if seed else LocalFolder(tmp_path)
    chance, log, step, workers, kept = random.Random(seed), None, 0, 2, [0]
    for now in range(1, 160):
        if log is None or chance.random() < 0.04:  # a new driver, which may find the last save damaged
            log, kept = RunLog(folder), kept[: chance.choice([1, 2])]
            log.take_over()
            log.cut_back(step := kept[-1])
            log.add_event(Start(time=now, step=step, total_steps=999))
            log.flush()
        elif (draw := chance.random()) < 0.06:
            log.add_event(Failed(time=now, step=step))
            log.cut_back(step := kept[-1])
            workers = chance.randint(1, 3)
        elif draw < 0.25 and step > kept[-1]:
            log.flush()
            log.add_event(Saved(time=now, step=step, uri="a"))
            for old in kept[:-1]:
                log.add_event(CheckpointRemoved(time=now, step=old))
            kept = [kept[-1], step]
        else:
            evaluation = {"eval_loss": draw} if draw > 0.97 else {}
            log.add_step(metrics(step := step + 1, draw, time=now, workers=workers, **evaluation))
        assert_adds_up(folder)
    assert json.loads(folder.read(DIGEST))["steps"]["position"]["index"] > 5


def test_a_reader_parses_no_more_of_an_old_run_than_of_a_young_one(monkeypatch):
    store = Store()
    log, parsed, loads = RunLog(store.folder()), [], json.loads
    for step in range(1, 5001):
        log.add_step(metrics(step))
        if step % 10 == 0:
            log.flush()
            log.add_event(Saved(step=step, uri="a"))
            log.add_event(CheckpointRemoved(step=step - 10))
    monkeypatch.setattr(json, "loads", lambda text: parsed.append(text) or loads(text))
    assert RunLog(store.folder()).digest().steps.recent[-1]["step"] == 4990 + 10
    assert len(parsed) < 1100
    assert len(store.objects[DIGEST]) < len(store.objects[METRICS]) / 10
    store.objects[DIGEST] = b"{"
    assert RunLog(store.folder()).digest().steps.spans == [[1, 5000, 2]]


def test_a_long_curve_is_the_mean_over_equal_stretches():
    totals = StepTotals()
    totals.add((metrics(step, step**0.5) for step in range(1, 3002)), None)
    first, *_, last = totals.losses()
    assert first == (1, pytest.approx(statistics.fmean(step**0.5 for step in (1, 2, 3, 4))))
    assert last == (3001, 3001**0.5)
