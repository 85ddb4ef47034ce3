"""The launcher's decisions, which need no cluster."""

import errno
import itertools
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rayft.config.loading import load_config
from rayft.engine.job import Planned
from rayft.errors import DataError, NotFiniteError
from rayft.host import ControlGroup
from rayft.launch.messages import DeadWorker, GroupOrder, LastHeartbeat, Mailbox, NodeReport, Worker
from rayft.launch.policy.failures import (
    Failure,
    failure_from,
    failure_of_dead_worker,
    first_cause,
    smaller_micro_batches_could_help,
)
from rayft.launch.policy.group import HangDetector, WorkerGroup
from rayft.launch.policy.orders import AgentSeen, NodeSeen
from rayft.launch.policy.recovery import Retries, backoff_event, remembered_backoffs
from rayft.launch.policy.roster import Roster
from rayft.launch.policy.silence import Patience
from rayft.launch.policy.sizing import WorkerRange, choose_nodes, growth_repays, probation_s, worker_range
from rayft.tracking.log.events import Start, event_from

NODES = {rank: f"node-{rank // 4}" for rank in range(8)}
ECHO = RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:4321")


def cause_of(kind, text="it broke", step=5, ranks=(0,)):
    return first_cause([Failure(rank, kind, text, step) for rank in ranks], NODES)


@given(counts=st.lists(st.integers(0, 8), max_size=5), least=st.integers(1, 12), extra=st.integers(0, 12))
def test_the_group_is_the_largest_that_whole_nodes_make(counts, least, extra):
    slots, most = {f"node-{index}": count for index, count in enumerate(counts)}, least + extra
    subsets = (subset for size in range(6) for subset in itertools.combinations(counts, size))
    whole = [total for total in map(sum, subsets) if least <= total <= most]
    chosen = choose_nodes(slots, WorkerRange(least, most))
    if whole:
        assert sum(chosen.values()) == max(whole)
        assert all(count == slots[node] for node, count in chosen.items())
    else:
        assert sum(chosen.values()) == (most if sum(counts) >= least else 0)
        assert all(0 < count <= slots[node] for node, count in chosen.items())


@pytest.mark.parametrize(("workers", "expected"), [("auto", (1, 4)), ("[2,16]", (2, 4)), ("6", (6, 6))])
def test_rayft_picks_no_more_workers_than_a_step_has_examples(workers, expected):
    config = load_config(
        None, ["model.name=m", "data.train=d", "train.batch_size=4", f"parallel.workers={workers}"]
    )
    assert worker_range(config) == WorkerRange(*expected)


def test_it_grows_only_when_the_time_saved_exceeds_a_restart():
    assert growth_repays(8, 16, seconds_left=3600, restart_s=300)
    assert not growth_repays(8, 16, seconds_left=500, restart_s=300)
    assert not growth_repays(63, 64, seconds_left=3600, restart_s=300)


def test_each_flap_doubles_a_new_nodes_probation():
    assert [probation_s(20, flaps) for flaps in (0, 1, 2, 50)] == [20, 40, 80, 1800]


def test_one_cause_is_named_once_with_its_ranks_and_its_echoes_are_hidden():
    failures = [failure_from(ECHO, rank, 3) for rank in (0, 1, 2)]
    failures += [
        failure_from(torch.OutOfMemoryError(f"CUDA out of memory on GPU {rank}"), rank, 3)
        for rank in (3, 4, 5, 7)
    ]
    message = str(first_cause(failures, NODES).as_error())
    assert message.count("out of memory") == 1
    assert "On ranks 3-5, 7, nodes node-0, node-1." in message
    assert "micro_batch_tokens" in message
    assert "gloo" not in message


@pytest.mark.parametrize(
    ("error", "exit_code", "advice"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), 2, "Free some space"),
        (torch.distributed.DistBackendError("Watchdog caught collective operation timeout"), 1, "NCCL_DEBUG"),
        (NotFiniteError("loss", 7), 1, "lower optimizer.lr"),
        (DataError("train.jsonl, line 3: no text. Mend it."), 2, "Mend it"),
    ],
)
def test_each_kind_of_failure_has_its_advice_and_exit_code(error, exit_code, advice):
    reported = first_cause([failure_from(error, 0, 1)], NODES).as_error()
    assert (reported.exit_code, advice in str(reported)) == (exit_code, True)


def test_infrastructure_faults_use_up_a_budget_that_progress_refills():
    retries, lost = Retries(max_failures=2), cause_of("node lost")
    assert [retries.after(lost, set()).retry for _ in range(2)] == [True, True]
    retries.saved(1)
    assert [retries.after(lost, set()).retry for _ in range(3)] == [True, True, False]


def test_the_same_error_at_the_same_step_twice_stops_the_run_and_confirmed_bad_input_at_once():
    retries = Retries(max_failures=9)
    steps = [retries.after(cause_of("error", f"bad size {step}", step), set()).retry for step in (5, 6, 6)]
    assert steps == [True, True, False]
    assert not Retries(max_failures=9).after(cause_of("input"), set(), is_confirmed=True).retry


def test_the_first_retry_is_at_once_and_later_ones_wait_ever_longer():
    retries = Retries(max_failures=9)
    assert [retries.after(cause_of("node lost"), set()).delay_s for _ in range(7)] == [
        0,
        5,
        10,
        20,
        40,
        80,
        120,
    ]


def test_a_node_that_keeps_failing_is_left_out_unless_it_works_well_between():
    retries, on_second_node = Retries(max_failures=9), cause_of("killed", ranks=(5,))
    assert retries.after(on_second_node, {"node-1"}).avoid_node is None
    retries.ran_well()
    assert retries.after(on_second_node, {"node-1"}).avoid_node is None
    assert retries.after(on_second_node, {"node-1"}).avoid_node == "node-1"
    assert retries.after(on_second_node, set()).avoid_node is None  # the run cannot do without it


@given(st.lists(st.integers(0, 8), max_size=5), st.integers(1, 3), st.integers(0, 9), st.integers(1, 9))
def test_workers_that_share_come_in_whole_groups(counts, fewest, extra, degree):
    slots = {f"node-{index}": count for index, count in enumerate(counts)}
    chosen = choose_nodes(slots, WorkerRange(fewest * degree, (fewest + extra) * degree, degree))
    groups, rest = divmod(sum(chosen.values()), degree)
    assert not rest and (fewest <= groups <= fewest + extra if sum(counts) >= fewest * degree else not chosen)
    assert all(0 < count <= slots[node] for node, count in chosen.items())


def watch_with_steps(seconds, count=5, patience=None):
    watch = HangDetector(patience=patience)
    for _ in range(count):
        watch.observe(seconds)
    return watch


def judged(watch, heartbeats, state="idle"):
    watch.hear(heartbeats, dict.fromkeys(heartbeats, state))
    return watch.failures(heartbeats)


def seconds_until_frozen(watch, state_at):
    beats = ((second, {0: LastHeartbeat(second, 0, 9, "step")}) for second in range(1000))
    return next(second for second, silent in beats if judged(watch, silent, state_at(second)))


def test_silence_counts_only_from_when_a_worker_last_waited_for_a_core_but_not_for_ever():
    def starved_until(last):
        return seconds_until_frozen(watch_with_steps(1), lambda at: "starved" if at <= last else "idle")

    assert [starved_until(last) for last in (0, 40, 999)] == [9, 49, 121]


def test_a_stopped_worker_is_given_up_sooner_however_slow_its_steps_unless_one_has_come_back_before():
    assert seconds_until_frozen(watch_with_steps(20), lambda _: "idle") == 61
    assert seconds_until_frozen(watch := watch_with_steps(20), lambda _: "stopped") == 4
    assert not judged(watch, {0: LastHeartbeat(0.1, 0, 9, "step")})
    assert seconds_until_frozen(watch, lambda _: "stopped") == 9


def test_the_last_report_of_a_busy_node_that_has_hung_does_not_keep_excusing_its_workers():
    roster, report = Roster(lambda _: None), NodeReport(None, {}, states={77: "starved"})
    group = WorkerGroup(1, {"a": 1}, {"a": "a"}, 0, watch_with_steps(1), 0.0, [Worker(0, "a", 77)])

    def state_at(second):
        roster.update([NodeSeen("a", "a", 1, 1, 0, agent=AgentSeen(second, report=report))], second)
        return group.states(roster).get(0, "idle")

    assert seconds_until_frozen(group.hangs, state_at) == 39


@pytest.mark.parametrize(
    ("state", "beats_again", "next_limit"), [("idle", False, 8), ("idle", True, 18), ("running", False, 16)]
)
def test_a_false_alarm_lengthens_the_limit_for_later_groups(state, beats_again, next_limit):
    first, second = (watch_with_steps(1, patience=patience) for patience in [Patience()] * 2)
    assert seconds_until_frozen(first, lambda _: state) == 9
    if beats_again:
        first.hear({0: LastHeartbeat(0.1, 0, 9, "step")}, {})
    assert seconds_until_frozen(second, lambda _: "idle") == next_limit + 1


def test_a_pause_while_loading_does_not_lengthen_the_limit_in_a_step():
    watch = HangDetector()
    for silent_s in (25, 0):
        assert not judged(watch, {0: LastHeartbeat(silent_s, 0, 0, "loading")})
    watch.observe(1)
    assert seconds_until_frozen(watch, lambda _: "idle") == 9


def test_time_in_which_the_mailbox_was_held_up_is_nobodys_silence():
    now = 0
    mailbox = Mailbox(lambda: now)
    mailbox.order(GroupOrder(1, ["node"], {}, b""))
    mailbox.expect(1, 1)
    now = 60
    assert mailbox.collect().heartbeats[0].silent_s <= 2
    assert mailbox.beat(1, 0, 0.0, 1, "step") is not None, "the worker would take its driver for dead"


def test_the_limits_for_silence_and_for_stalling_follow_the_step_time():
    silent = {0: LastHeartbeat(0.1, 20, 9, "step"), 1: LastHeartbeat(20, 0, 9, "step")}
    assert [(failure.rank, failure.kind) for failure in judged(watch_with_steps(1), silent)] == [
        (1, "frozen")
    ]
    assert not judged(watch_with_steps(30), silent)
    stalled = dict.fromkeys((0, 1), LastHeartbeat(0.1, 100, 9, "step"))
    assert [failure.kind for failure in watch_with_steps(1).failures(stalled)] == ["stalled"]
    assert not watch_with_steps(30).failures(stalled)


@pytest.mark.parametrize(
    ("activity", "steps", "slow_s"),
    [
        ("loading", 0, 5000),
        ("step", 0, 1500),
        ("long step", 5, 1500),
        ("evaluation", 5, 500),
        ("save", 5, 3000),
        ("data", 5, 200),
        ("data", 0, 1500),
    ],
)
def test_slow_work_with_a_heartbeat_is_no_hang_but_has_a_limit(activity, steps, slow_s):
    def hangs(idle_s):
        heartbeats = {0: LastHeartbeat(0.1, idle_s, 1, activity), 1: LastHeartbeat(0.1, idle_s, 1, "step")}
        return len(watch_with_steps(0.1, steps).failures(heartbeats))

    assert (hangs(slow_s), hangs(2 * slow_s)) == (0, 1)


WATCHDOG = "Process group watchdog thread terminated with exception: "
NCCL = "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"


@pytest.mark.parametrize(
    ("line", "kind", "smaller_micro_batches_help"),
    [
        ("CUDA error: uncorrectable ECC error encountered", "device", False),
        ("CUDA error: uncorrectable NVLink error detected during the execution", "device", False),
        ("CUDA error: unspecified launch failure", "error", False),
        ("CUDA error: an illegal memory access was encountered", "error", False),
        ("CUDA error: out of memory", "memory", True),
        ("Triton Error [CUDA]: out of memory", "memory", True),
        (NCCL + "Cuda failure 2 'out of memory'", "memory", True),
        (NCCL + "Cuda failure 'out of memory'", "memory", True),
        (NCCL + "Failed to CUDA calloc 10485760 bytes", "memory", True),
        (NCCL + "Cuda failure 999 'unknown error'", "error", False),
        (
            "NCCL error: remote process exited or there was a network error\nncclRemoteError",
            "collective",
            False,
        ),
    ],
)
def test_a_gpus_error_means_the_same_whether_it_is_raised_or_the_watchdog_aborts(
    line, kind, smaller_micro_batches_help
):
    aborted = failure_of_dead_worker(0, 1, DeadWorker(f"{WATCHDOG}{line}\n*** SIGABRT received"), "")
    for failure in (failure_from(RuntimeError(line), 0, 1), aborted):
        assert (failure.kind, smaller_micro_batches_could_help(failure, "GPU")) == (
            kind,
            smaller_micro_batches_help,
        )


@pytest.mark.parametrize(
    ("error_output", "report", "advice"),
    [
        ("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)\n*** SIGABRT", "", "NCCL_DEBUG"),
        ("*** SIGSEGV received at time=1", "", "crashed (SIGSEGV)"),
        ("ActorDiedError: ... or (3) the worker crashed unexpectedly due to SIGSEGV", "", "was killed"),
        ("", "Task was killed due to the node running low on memory", "micro_batch_tokens"),
        ("", "The actor died unexpectedly", "dmesg"),
    ],
)
def test_a_dead_worker_is_explained_by_its_last_words(error_output, report, advice):
    failure = failure_of_dead_worker(1, 5, DeadWorker(error_output), report)
    assert advice in str(first_cause([failure], NODES).as_error())


def test_each_way_of_running_out_of_memory_is_recognised():
    with pytest.raises(RuntimeError) as refused:
        torch.empty(1 << 60, dtype=torch.uint8)
    raised = [refused.value, MemoryError(), OSError(errno.ENOMEM, "Cannot allocate memory")]
    dead = [DeadWorker("", kernel_killed_for_memory=True), DeadWorker("'std::bad_alloc'\n*** SIGABRT")]
    failures = [failure_from(error, 0, 1) for error in raised]
    failures += [failure_of_dead_worker(0, 1, worker, "") for worker in dead]
    assert [failure.kind for failure in failures] == ["memory"] * 5


@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/pod/ray", "pod/ray/memory.events"),
        ("0::/pod/ray", "memory.events"),
        ("5:cpu,cpuacct:/pod\n4:memory:/pod\n0::/", "memory/pod/memory.oom_control"),
    ],
)
def test_the_kernels_kills_are_read_from_either_version_of_control_groups(tmp_path, membership, file):
    (tmp_path / "cgroup").write_text(membership)
    assert ControlGroup(tmp_path / "cgroup", tmp_path).kills_for_memory() == 0
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("oom_kill_disable 0\noom 9\noom_kill 3\noom_group_kill 7\n")
    assert ControlGroup(tmp_path / "cgroup", tmp_path).kills_for_memory() == 3


@pytest.mark.parametrize(
    ("membership", "limit", "used", "unlimited"),
    [
        ("0::/job/step", "memory.max", "memory.current", "max"),
        ("4:memory:/", "memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", str(2**63 - 4096)),
    ],
)
def test_a_container_has_its_limit_less_what_it_cannot_give_back(
    tmp_path, membership, limit, used, unlimited
):
    (tmp_path / "memory").mkdir()
    (step := tmp_path / "job" / "step").mkdir(parents=True)  # the limit is its ancestor's
    (step / "memory.max").write_text("max")
    (step / "memory.current").write_text("100")
    stat = (tmp_path / limit).with_name("memory.stat")
    for file, text in {
        "cgroup": membership,
        limit: "9000",
        used: "5000",
        stat: "anon 1\n{0}inactive_file 700\n{0}active_file 30\n".format("total_" * ("bytes" in limit)),
    }.items():
        (tmp_path / file).write_text(text)
    assert ControlGroup(tmp_path / "cgroup", tmp_path).available_bytes() == 4730
    (tmp_path / limit).write_text(unlimited)
    assert 1e8 < ControlGroup(tmp_path / "cgroup", tmp_path).available_bytes() < 1e14


def test_out_of_memory_it_backs_off_for_as_long_as_it_can_and_then_tries_once_more():
    retries, short = Retries(max_failures=2), cause_of("memory")
    verdicts = [
        retries.after(short, set(), can_back_off) for can_back_off in (True, True, True, False, False)
    ]
    assert [(one.retry, one.back_off) for one in verdicts] == [(True, True)] * 3 + [
        (True, False),
        (False, False),
    ]
    assert not retries.after(cause_of("killed"), set(), can_back_off=True).back_off


def test_a_full_host_shrinks_the_passes_on_a_cpu_but_not_on_a_gpu():
    host = failure_from(MemoryError("can't allocate memory"), 0, 1)
    device = failure_from(torch.OutOfMemoryError("CUDA out of memory."), 0, 1)
    assert smaller_micro_batches_could_help(host, "CPU") and smaller_micro_batches_could_help(device, "GPU")
    assert not smaller_micro_batches_could_help(host, "GPU")


def test_out_of_memory_while_loading_is_tried_once_more_with_the_same_budget():
    retries, short = Retries(max_failures=9), cause_of("memory", step=0)
    verdicts = [retries.after(short, set()) for _ in range(2)]
    assert [(one.retry, one.back_off) for one in verdicts] == [(True, False), (False, False)]


@pytest.mark.parametrize(
    ("change", "next_start", "expected"),
    [
        ("checkpoint.keep=5", "resume", 2),
        ("parallel.max_wait_s=5", "resume", 2),
        ("parallel.workers=[2,8]", "resume", 0),
        ("parallel.offload=true", "resume", 0),
        ("checkpoint.keep=5", "new run", 0),
    ],
)
def test_backoffs_are_remembered_until_the_layout_changes(change, next_start, expected):
    settings = ["model.name=m", "data.train=d", "parallel.workers=[1,4]"]
    planned = Planned(768, 0, True)
    events = [Start(step=0, total_steps=9, cause="new run")]
    events += [backoff_event(load_config(None, settings), 1, count, planned) for count in (1, 2)]
    events += [Start(step=0, total_steps=9, cause=next_start)]
    stored = [event_from(json.loads(json.dumps(event.as_line()))) for event in events]
    assert remembered_backoffs(load_config(None, [*settings, change]), stored) == expected
