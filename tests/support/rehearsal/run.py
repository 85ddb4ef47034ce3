"""Two steps of the real loop as the first of any number of workers, beside the plan for them."""

import contextlib
import gc
import json
import queue
import tempfile
import threading
import warnings
from pathlib import Path

import numpy as np
import peft  # noqa: F401 (before the fork)
import torch
import torch.distributed as dist

from benchmarks.contenders.overrides import config_from
from rayft.batch import RankBatch, Sequence
from rayft.engine import device, loop, ranks, saving
from rayft.engine.job import Job, Loaded, StepDone
from rayft.engine.startup_check.kernels import StartupCheck
from rayft.engine.startup_check.trials import Trials
from rayft.host import ControlGroup
from rayft.models.forward.head import LogitTransform
from rayft.models.forward.limits import has_sinks
from rayft.models.initial_weights import InitialWeights
from rayft.plan.hardware import named_cluster
from rayft.plan.planning import make_plan
from tests.support.rehearsal import stand_ins
from tests.support.rehearsal.device import PretendedGpu
from tests.support.rehearsal.scenario import Outcome, node_sizes

_STEPS, _HOST_BYTES = 2, 2 << 40
gc.freeze()


def rehearse(scenario):
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(scenario.architecture))
        settings = [f"model.name={folder}", f"storage={folder}", "model.pretrained=false"]
        settings += [f"train.batch_size={scenario.batch_size}", f"train.max_steps={_STEPS}"]
        config = config_from([*settings, f"data.max_length={scenario.length}", *scenario.settings])
        hardware = named_cluster(f"{scenario.workers} {scenario.gpu}")
        [layout] = make_plan(config, hardware, lambda _: [scenario.workers], read_data=False).layouts
        gpu = PretendedGpu()
        stand_ins.pretend_cuda(gpu, scenario.gpu, hardware.free_bytes)
        stand_ins.pretend_compiler(gpu, scenario.compiles)
        if config.parallel.strategy == "zero3":
            stand_ins.pretend_for_deepspeed(scenario.workers)
        _do_without_values(scenario)
        _pretend_other_workers(gpu, scenario.workers)
        job = Job(config, folder, _STEPS, scenario.length, False, 0, "0", node_sizes(scenario.workers))
        feed, reporter = _Feed(scenario), _Reporter(gpu)
        with gpu:
            loop.run(job, feed, reporter)
    loading, *_, last = reporter.steps
    ready = {**reporter.loaded.plan.as_logged(), "notices": reporter.loaded.notices}
    shared = scenario.batch_size * scenario.length // scenario.workers
    tokens = feed.tokens if reporter.loaded.plan.sequence == 1 else shared
    return Outcome(ready, loading.peak_bytes, last, tokens, layout.memory.total, hardware.free_bytes)


def _do_without_values(scenario):
    InitialWeights.read = lambda _, name, start, stop, **__: torch.zeros(()).expand(stop - start)
    saving.Saver.save = stand_ins.nothing
    cap = scenario.architecture.get("final_logit_softcapping")
    StartupCheck._logit_transform = stand_ins.always(LogitTransform(cap=cap))
    if not scenario.probes:
        Trials.fault = Trials.fault_in_training = StartupCheck.check_it_writes = stand_ins.nothing
        Trials.losses, Trials.with_random_lora_b = stand_ins.always(torch.zeros(1)), _unchanged
        StartupCheck._unfit = _fits_untried


def _fits_untried(check, *_):
    """The trial would have seen whether attention needs its scores, which decides on FlexAttention."""
    model = check._model.model
    check._needs_scores = has_sinks(model) or bool(getattr(model.config, "attn_logit_softcapping", None))


@contextlib.contextmanager
def _unchanged(*_):
    yield


def _pretend_other_workers(gpu, count):
    """They say what this one says. PyTorch's fake process group sends nothing."""
    dist.init_process_group("fake", rank=0, world_size=count, store=dist.HashStore())
    new_group, gather = dist.new_group, ranks.Ranks.gather
    dist.new_group = lambda *args, backend=None, **options: new_group(*args, **options)
    ranks.Ranks.sum = lambda _, values: gpu.exchange_between_hosts() or values
    ranks.Ranks.whole_batch = lambda _, batch: batch.examples[:1] * batch.batch_size
    ControlGroup.available_bytes = stand_ins.always(_HOST_BYTES)
    ranks.Ranks.gather = lambda *args: gather(*args)[:, :1].repeat(1, count)
    connect = device.connect

    def connect_at_once(*args):
        """Pretended tensors are not safe for two threads."""
        (connected := connect(*args)).result()
        return connected

    device.connect = connect_at_once


class _Feed:
    def __init__(self, scenario):
        self._size, self._positions = scenario.batch_size, range(0, scenario.batch_size, scenario.workers)
        lengths = np.linspace(scenario.length, scenario.shortest or scenario.length, len(self._positions))
        generator = np.random.default_rng(0)
        self._rows = [generator.integers(3, 1000, int(length)) for length in lengths]
        self.tokens = sum(map(len, self._rows))

    def train_batches(self, first_step, last_step):
        """The first step only makes what lasts, so one example will do."""
        examples, positions = [(Sequence(row, row),) for row in self._rows], list(self._positions)
        return iter([RankBatch(examples[:count], positions[:count], self._size) for count in (1, None)])


class _Reporter:
    def __init__(self, gpu):
        self.stop, self.hurry, self.steps, self._gpu = threading.Event(), threading.Event(), [], gpu
        self.rescues = queue.SimpleQueue()

    def send(self, message):
        if isinstance(message, Loaded):
            self.loaded = message
        if isinstance(message, Loaded | StepDone):
            self.steps.append(self._gpu.next_step())

    def advance(self, step, activity):
        pass
