"""The engine on bare ranks, without Ray or MLflow. They are forked with their imports done."""

import functools
import math
import multiprocessing
import os
import queue
import secrets
import tempfile
import threading
import traceback
from dataclasses import dataclass, field
from importlib.util import find_spec

import numpy as np
import torch
import torch.distributed as dist

from rayft.batch import RankBatch, Sequence
from rayft.checkpoint.manifest import ShardCollector, ShardWritten, manifest_of
from rayft.checkpoint.store import CheckpointStore
from rayft.engine import loop
from rayft.engine.job import Job, Loaded, StepDone
from rayft.execution import CheckResult, ExecutionPlan
from rayft.objectives.choice import with_learning_rate
from rayft.storage.location import open_folder

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # ranks are forked, so asking must not initialise CUDA
multiprocessing.set_forkserver_preload(["tests.support.warm_imports"])
_PATIENCE_S = 600


class RankError(Exception):
    """Carries the exception that a rank raised, with its traceback as text."""

    def __init__(self, error, text):
        super().__init__(text)
        self.error = error


def on_ranks(count, function, *arguments, on_message=None, accelerator=False, start="forkserver"):
    """Call `function(send, *arguments)` on each rank of a new process group, and return the results."""
    # Importing torchao initialises CUDA, which a forked process then cannot use.
    context = multiprocessing.get_context("spawn" if accelerator and find_spec("torchao") else start)
    messages, results = context.Queue(), {}
    with tempfile.TemporaryDirectory() as meeting:
        # The fork server keeps the environment of its start, which may not name the tests' S3 server.
        s3 = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
        shared = (count, meeting, accelerator, s3, messages, function, arguments)
        processes = [context.Process(target=_rank_main, args=(rank, *shared)) for rank in range(count)]
        for process in processes:
            process.start()
        try:
            for kind, rank, content in _until_all_return(messages, processes):
                if kind == "error":
                    raise RankError(*content)
                if kind == "result":
                    results[rank] = content
                else:
                    on_message(content)
        finally:
            for process in processes:
                process.kill()
                process.join()
    return [results[rank] for rank in range(count)]


def in_this_process(count, function, *arguments, on_message=None, accelerator=False):
    """`on_ranks` for one rank, where the caller is a throwaway process itself."""
    assert count == 1 and not accelerator
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        return [function(on_message, *arguments)]
    finally:
        dist.destroy_process_group()


def _until_all_return(messages, processes):
    running, silent_s = len(processes), 0
    while running:
        try:
            message = messages.get(timeout=1)
        except queue.Empty:
            silent_s += 1
            if silent_s > _PATIENCE_S or any(process.exitcode for process in processes):
                raise RankError(None, f"exit codes: {[process.exitcode for process in processes]}") from None
            continue
        running, silent_s = running - (message[0] == "result"), 0
        yield message


def _rank_main(rank, count, meeting, accelerator, s3, messages, function, arguments):
    os.environ.update(s3, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    torch.set_num_threads(max(1, min(os.cpu_count() or 1, 4) // count))
    try:
        backend = "gloo"
        if accelerator:
            torch.accelerator.set_device_index(rank)
            backend = dist.get_default_backend_for_device(torch.accelerator.current_accelerator())
        dist.init_process_group(backend, f"file://{meeting}/store", rank=rank, world_size=count)
        result = function(lambda message: messages.put(("message", rank, message)), *arguments)
        messages.put(("result", rank, result))
    except Exception as error:
        messages.put(("error", rank, (type(error), traceback.format_exc())))
    threading.Event().wait()  # leaving would break the other ranks' connections


@dataclass
class ListFeed:
    """Rows in order, dealt out in turn."""

    rows: list
    eval_rows: list
    batch_size: int

    def train_batches(self, first_step, last_step):
        return (
            self._own(batch_of(self.rows, self.batch_size, step)) for step in range(first_step, last_step + 1)
        )

    def eval_batches(self):
        starts = range(0, len(self.eval_rows), self.batch_size)
        return (self._own(self.eval_rows[start : start + self.batch_size]) for start in starts)

    def _own(self, batch):
        positions = list(range(dist.get_rank(), len(batch), dist.get_world_size()))
        return RankBatch([as_example(batch[at]) for at in positions], positions, len(batch))


def as_example(row):
    if "input_ids" in row:
        return (as_sequence(row),)
    return tuple(as_sequence(row[side], side == "chosen") for side in ("chosen", "rejected") if side in row)


def as_sequence(row, is_chosen=None):
    weights = np.array(row["weights"]) if "weights" in row else None
    ids, labels = np.array(row["input_ids"]), np.array(row["labels"])
    return Sequence(ids, labels, is_chosen, weights, images=tuple(row.get("images", ())))


def batch_of(rows, batch_size, step):
    start = (step - 1) % math.ceil(len(rows) / batch_size) * batch_size
    return rows[start : start + batch_size]


@dataclass
class QueueReporter:
    send: object
    stop: threading.Event = field(default_factory=threading.Event)
    hurry: threading.Event = field(default_factory=threading.Event)
    rescues: queue.SimpleQueue = field(default_factory=queue.SimpleQueue)

    def advance(self, step, activity):
        pass


@dataclass
class BareRun:
    store: CheckpointStore
    steps: list = field(default_factory=list)
    plan: ExecutionPlan | None = None
    notices: list = field(default_factory=list)
    checked: CheckResult | None = None
    results: list = field(default_factory=list)  # what each rank returned


def run_engine(send, job, feed):
    if job.config.parallel.strategy != "zero3":
        return loop.run(job, feed, QueueReporter(send))
    import deepspeed

    step, stages = deepspeed.DeepSpeedEngine.step, set()

    def noting_the_stage(engine):
        stages.add(engine.zero_optimization_stage())
        step(engine)

    deepspeed.DeepSpeedEngine.step = noting_the_stage
    outcome = loop.run(job, feed, QueueReporter(send))
    assert stages == {3}, "no stage-3 engine took the steps"
    return outcome


def train_bare(
    config,
    rows,
    workers=1,
    eval_rows=(),
    node_sizes=None,
    function=run_engine,
    accelerator=False,
    launch=on_ranks,
    loss=None,
):
    """Train from the last checkpoint, committing new ones as the driver would."""
    folder = open_folder(config.storage) / config.name
    run, collector = BareRun(CheckpointStore(folder)), ShardCollector()
    job = Job(
        config=with_learning_rate(config),
        loss=loss,
        run_uri=folder.uri,
        steps_per_epoch=math.ceil(len(rows) / config.train.batch_size),
        longest=max(len(one.input_ids) for row in [*rows, *eval_rows] for one in as_example(row)),
        has_eval=bool(eval_rows),
        resume_step=max(run.store.steps(), default=0),
        group_id=secrets.token_hex(4),
        node_sizes=node_sizes or (workers,),
        has_images=any(one.images for row in [*rows, *eval_rows] for one in as_example(row)),
    )
    feed = ListFeed(list(rows), list(eval_rows), config.train.batch_size)
    on_message = functools.partial(_record, run, collector)
    run.results = launch(workers, function, job, feed, on_message=on_message, accelerator=accelerator)
    return run


def _record(run, collector, message):
    if isinstance(message, Loaded):
        run.plan, run.notices, run.checked = message.plan, message.notices, message.checked
    elif isinstance(message, StepDone):
        run.steps.append(message.metrics)
    elif isinstance(message, ShardWritten) and (parts := collector.add(message)):
        run.store.commit(manifest_of(parts))
