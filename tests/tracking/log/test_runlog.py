import errno
import itertools
import json
import math
import resource
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayft.errors import Interrupted, SetupError, StorageOutageError
from rayft.storage.location import LocalFolder, open_folder
from rayft.tracking.log import journal, runlog
from rayft.tracking.log.events import Event, Failed, Stopping
from rayft.tracking.log.runlog import RunLog
from tests.tracking.object_store import Store


def stored(folder, name="metrics.jsonl"):
    return [json.loads(line, parse_constant=pytest.fail) for line in folder.read(name).splitlines()]


def numbered(*steps):
    return [{"step": step} for step in steps]


def write_steps(folder, *steps):
    log = RunLog(folder)
    for metrics in numbered(*steps):
        log.add_step(metrics)
        log.flush()
    return log


@pytest.fixture(params=["disk", "object store"])
def folder(request, tmp_path):
    return LocalFolder(tmp_path / "run") if request.param == "disk" else Store().folder()


def test_a_redone_step_stands_once(folder):
    write_steps(folder, 1, 2, 3, 4)
    log = RunLog(folder)
    log.cut_back(2)
    assert log.steps() == numbered(1, 2)
    for metrics in ({"step": 3, "loss": 1.0}, {"step": 4}, {"step": 3, "loss": 2.0}):
        log.add_step(metrics)
    log.close()
    assert stored(folder) == [*numbered(1, 2), {"step": 3, "loss": 2.0}]
    assert list(folder.files()) == ["metrics.jsonl"]


def test_lines_are_strict_json_without_secrets(folder, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", 'quo"ted-value')
    log = RunLog(folder)
    log.add_step({"step": 1, "loss": math.nan, "grad_norm": math.inf})
    log.add_event(Failed(step=1, cause='bad quo"ted-value\n\udc80', nodes=["https://me:pw@host"]))
    log.close()
    assert stored(folder) == [{"step": 1, "loss": None, "grad_norm": None}]
    (event,) = stored(folder, "events.jsonl")
    assert event.pop("time") > 1e9
    assert event == {
        "event": "failure",
        "cause": "bad ***\n\udc80",
        "nodes": ["https://***@host"],
        "step": 1,
        "ranks": [],
        "steps_redone": 0,
        "details": None,
    }


def test_events_of_a_later_release_are_read_as_far_as_they_are_known(folder):
    lines = [
        {"event": "eclipse", "time": 1, "moons": 2},
        {"event": "stopping", "time": 2, "step": 3, "by": "x"},
    ]
    folder.write("events.jsonl", "".join(json.dumps(line) + "\n" for line in lines).encode())
    assert RunLog(folder).events() == [Event(time=1), Stopping(time=2, step=3)]


def test_reading_writes_nothing(folder):
    log = RunLog(folder)
    assert log.steps() == log.events() == []
    log.close()
    assert folder.files() == {}


def test_a_disk_has_each_line_as_it_happens(tmp_path):
    log = RunLog(LocalFolder(tmp_path))
    for step in (1, 2, 3):
        log.add_step({"step": step})
        assert stored(LocalFolder(tmp_path))[-1] == {"step": step}


@pytest.mark.parametrize("tail", [b'{"step": 3, "lo', b'{"step": 3}', b"\0\0\0\0\n"])
def test_a_torn_line_is_skipped_by_readers_and_mended_by_the_next_writer(tmp_path, tail):
    folder, content = LocalFolder(tmp_path), b'{"step": 1}\n{"step": 2}\n' + tail
    folder.write("metrics.jsonl", content)
    assert RunLog(folder).steps() == numbered(1, 2)
    assert folder.read("metrics.jsonl") == content
    write_steps(folder, 3)
    assert stored(folder) == numbered(1, 2, 3)


def test_a_disk_that_fills_mid_line_fails_the_flush_and_loses_nothing_once_there_is_room(tmp_path):
    folder = LocalFolder(tmp_path)
    log = write_steps(folder, 1, 2)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (folder.files()["metrics.jsonl"] + 5, limits[1]))
    try:
        log.add_step({"step": 3})
        with pytest.raises(SetupError, match=r"metrics\.jsonl.*has room"):
            log.flush()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    log.flush()
    assert stored(folder) == numbered(1, 2, 3)


def test_segments_are_written_every_few_seconds_and_stay_few(monkeypatch):
    store, clock = Store(), [1000.0]
    monkeypatch.setattr(runlog.time, "monotonic", lambda: clock[0])
    log, most = RunLog(store.folder()), 0
    for step in range(1, 502):
        log.add_step({"step": step})
        log.tick()
        clock[0] += 1
        most = max(most, len(store.objects))
        if step == 20:
            assert len(store.objects) == 4
            assert RunLog(store.folder()).steps() == numbered(*range(1, 17))
    assert most <= journal.MOST_SEGMENTS
    assert RunLog(store.folder()).steps() == numbered(*range(1, 502))


@given(
    st.lists(st.sampled_from(["step", "step", "flush", "flush", 1, 3, "restart"]), min_size=15, max_size=50),
    st.sampled_from([0, 12]),
)
def test_a_writer_stopped_at_any_storage_operation_leaves_a_view_that_it_flushed(actions, earlier):
    store, expected, losses = Store(), numbered(*range(1, earlier + 1)), itertools.count()
    write_steps(store.folder(), *range(1, earlier + 1)).close()
    log = RunLog(store.folder())

    def check_and_continue_from_a_copy():
        copy = Store(store.objects).folder()
        assert RunLog(copy).steps() == expected
        write_steps(copy, len(expected) + 1).close()
        assert stored(copy) == [*expected, {"step": len(expected) + 1}]

    store.after_change = check_and_continue_from_a_copy
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(journal, "MOST_SEGMENTS", 4)
        patch.setattr(journal, "FEW_LINES", 3)
        for action in actions:
            if action == "step":
                expected.append({"step": len(expected) + 1, "loss": next(losses)})
                log.add_step(expected[-1])
            elif action == "flush":
                log.flush()
            elif action == "restart":
                log = RunLog(store.folder())
                expected[:] = log.steps()
            else:
                del expected[-action:]
                log.cut_back(len(expected))
        log.close()
    assert RunLog(store.folder()).steps() == expected


@pytest.mark.parametrize("moment", range(6))
def test_a_reader_is_right_when_the_writer_cuts_and_folds_under_it(moment):
    store, reads = Store(), itertools.count()
    log = write_steps(store.folder(), 1, 2, 3)

    def interfere():
        if next(reads) == moment:
            log.cut_back(1)
            log.add_step({"step": 2, "loss": 1.0})
            log.close()

    store.before_read = interfere
    assert RunLog(store.folder()).steps() == [{"step": 1}, {"step": 2, "loss": 1.0}]


@pytest.mark.parametrize("hook", ["before_change", "after_change"])
def test_a_write_that_reports_failure_is_made_good_whether_or_not_it_was_stored(hook):
    def fail():
        raise OSError(errno.EIO, "unreachable")

    store = Store()
    log = write_steps(store.folder(), 1)
    setattr(store, hook, fail)
    log.add_step({"step": 2})
    log.tick()
    with pytest.raises(SetupError, match="unreachable"):
        log.flush()
    setattr(store, hook, lambda: None)
    log.add_step({"step": 3})
    log.close()
    assert list(store.objects) == ["metrics.jsonl"]
    assert stored(store.folder()) == numbered(1, 2, 3)


def test_a_long_log_costs_little_to_write_and_to_follow(monkeypatch):
    monkeypatch.setattr(journal, "FEW_LINES", 50)
    monkeypatch.setattr(journal, "_TAIL_BYTES", 64)
    store, written = Store(), {}
    store.after_change = lambda: written.update({id(one): one for one in store.objects.values()})
    log = journal.open_journal(store.folder(), "log")
    for step in range(4000):
        log.append(b'{"step": %d}\n' % step)
        log.write()
        assert len(store.objects) <= journal.MOST_SEGMENTS
    assert sum(map(len, written.values())) < 10 * sum(map(len, log.lines))  # whole rewrites: 60 times
    assert journal.read_lines(store.folder(), "log") == log.lines
    for index in range(0, 4000, 37):
        offset = sum(map(len, log.lines[:index]))
        assert journal.read_lines(store.folder(), "log", index, offset, log.lines[index]) == log.lines[index:]


@pytest.mark.parametrize("error", [StorageOutageError("no answer"), Interrupted("Stopped by SIGINT.")])
def test_an_outage_or_a_signal_during_a_flush_is_not_called_bad_input(error):
    def fail():
        raise error

    store = Store()
    log, store.before_change = RunLog(store.folder()), fail
    log.add_step({"step": 1})
    with pytest.raises(type(error)):
        log.flush()


def test_a_run_copied_from_an_object_store_continues_on_a_disk(tmp_path):
    store, folder = Store(), LocalFolder(tmp_path)
    write_steps(store.folder(), 1, 2)
    for name, content in store.objects.items():
        folder.write(name, content)
    write_steps(folder, 3, 4)
    assert stored(folder) == RunLog(folder).steps() == numbered(1, 2, 3, 4)


def test_a_killed_writer_on_a_real_s3_server_is_continued_and_ends_as_one_file(s3):
    folder = open_folder(s3.new_uri())
    write_steps(folder, *range(1, 41))
    assert RunLog(folder).steps() == numbered(*range(1, 41))
    write_steps(folder, 30, 31).close()
    assert stored(folder) == numbered(*range(1, 32))
    assert list(folder.files()) == ["metrics.jsonl"]
