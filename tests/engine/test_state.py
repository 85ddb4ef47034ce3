"""What a rank saves and restores, and when."""

import shutil
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from rayft.checkpoint.shards import CheckpointReader
from rayft.engine import loop, saving
from rayft.engine.loading import load
from rayft.engine.ranks import Ranks
from rayft.engine.saving import Saver
from rayft.sharding.fsdp import FsdpBackend
from tests.engine.test_gradients import saved
from tests.support.plain_loop import assert_same_steps, load_model, train_plainly
from tests.support.ranks import QueueReporter, train_bare
from tests.support.tiny import save_model, tiny_config


def load_and_save_again(send, job, _):
    learner, _ = load(job, Ranks())
    with Saver(job, learner, QueueReporter(send)) as saver:
        saver.progress = type(learner.progress)(learner.progress.step + 1)
        saver.save("test")


@pytest.mark.slow
def test_weights_and_moments_come_back_exactly_under_another_backend_and_size(llama, rows, tmp_path):
    settings = ["lora=null", "model.precision=bf16"]
    first = train_bare(tiny_config(llama, tmp_path, *settings), rows, 2)
    before = {kind: saved(first, kind) for kind in ("value", "exp_avg", "exp_avg_sq")}
    for strategy, workers in [("zero3", 3), ("fsdp", 1)]:
        config = tiny_config(llama, tmp_path, *settings, f"parallel.strategy={strategy}")
        again = train_bare(config, rows, workers, function=load_and_save_again)
        assert len(again.store.checked(again.store.steps()[-1]).files) == workers
        torch.testing.assert_close({kind: saved(again, kind) for kind in before}, before, rtol=0, atol=0)


def bytes_read_in_restoring(send, job, feed):
    """As the kernel counts them."""
    counts, enter, leave = [], CheckpointReader.__enter__, CheckpointReader.__exit__
    CheckpointReader.__enter__ = lambda self: (
        counts.append(psutil.Process().io_counters().read_chars),
        enter(self),
    )[1]
    CheckpointReader.__exit__ = lambda *all: (
        counts.append(psutil.Process().io_counters().read_chars),
        leave(*all),
    )[1]
    loop.run(job, feed, QueueReporter(send))
    return counts[1] - counts[0]


@pytest.mark.skipif(not psutil.LINUX, reason="counts bytes through /proc")
@pytest.mark.slow
def test_the_bytes_that_a_rank_writes_and_reads_fall_with_the_number_of_ranks(rows, tmp_path):
    folder, written, read = save_model(tmp_path / "model", hidden_size=256, intermediate_size=512), {}, {}
    for workers in (1, 3):
        first = train_bare(
            tiny_config(folder, tmp_path, "lora=null", "train.stop_after_step=1"), rows, workers
        )
        written[workers] = max(first.store.folder(1).files().values())
        config = tiny_config(folder, tmp_path, "lora=null")
        read[workers] = max(train_bare(config, rows, workers, function=bytes_read_in_restoring).results)
        shutil.rmtree(tmp_path / "tiny")
    state_bytes = 12 * sum(weight.numel() for weight in load_model(folder).parameters())
    for counts in (written, read):
        assert counts == pytest.approx({1: state_bytes, 3: state_bytes / 3}, rel=0.15)


class HurriedInStepThree(QueueReporter):
    """Holds step 3, after its first pass of the kind that the run's name gives, until a save is written."""

    def __init__(self, send, activity):
        self._written, self._calls, self._activity = threading.Event(), 0, activity
        super().__init__(lambda message: (send(message), hasattr(message, "file") and self._written.set()))

    def advance(self, step, activity):
        self._calls += (step, activity) == (3, self._activity)
        if self._calls == 2 and not self.hurry.is_set():
            self.hurry.set()
            assert self._written.wait(60)
            raise InterruptedError


def killed_in_step_three(send, job, feed):
    with pytest.raises(InterruptedError):
        loop.run(job, feed, HurriedInStepThree(send, job.config.name))


def killed_while_saving_in_place(send, job, feed):
    saving._LEAST_BYTES_IN_PLACE = 0
    killed_in_step_three(send, job, feed)


@pytest.mark.parametrize(
    ("strategy", "activity", "function"),
    [
        ("fsdp", "step", killed_in_step_three),
        ("zero3", "step", killed_while_saving_in_place),
        ("fsdp", "step", killed_while_saving_in_place),
        ("fsdp", "evaluation", killed_while_saving_in_place),
    ],
)
@pytest.mark.slow
def test_a_hurried_save_in_the_middle_of_a_step_keeps_the_step_before(
    llama, rows, tmp_path, strategy, activity, function
):
    settings = ["lora=null", "train.max_steps=5", "checkpoint.every_steps=100", "train.eval_every=3"]
    config = tiny_config(llama, tmp_path, *settings, f"parallel.strategy={strategy}", f"name={activity}")
    first = train_bare(config, rows, 2, rows[:2], function=function)
    assert first.store.steps() == [2]
    assert_same_steps(
        first.steps + train_bare(config, rows).steps, train_plainly(load_model(llama), rows, config)
    )


def with_one_writer_stuck(send, job, feed):
    """Rank 1's first write ends only with the last step, and rank 0 would like to save after every step."""
    last_step, write = threading.Event(), saving.write_shard

    class Reporter(QueueReporter):
        def advance(self, step, activity):
            if step == job.total_steps:
                last_step.set()

    def slow_write(*arguments):
        assert dist.get_rank() == 0 or last_step.wait(30)
        return write(*arguments)

    saving.write_shard, saving.interval_s, saving._SHORTEST_INTERVAL_S = slow_write, lambda *_: 0, 0
    return loop.run(job, feed, Reporter(send))


def test_training_does_not_wait_for_a_slow_writer(llama, rows, tmp_path):
    run = train_bare(
        tiny_config(llama, tmp_path, "train.max_steps=6"), rows, 2, function=with_one_writer_stuck
    )
    assert run.store.steps() == [1, 6]


def with_a_late_writer_in_place(send, job, feed):
    """The first write begins only when the next step is about to change the weights."""
    about_to_update, write, shared = threading.Event(), saving.write_shard, []
    update = FsdpBackend.update

    class Reporter(QueueReporter):
        def advance(self, step, activity):
            if (step, activity) == (2, "save"):
                about_to_update.set()

    def noting_the_weights(backend, *arguments):
        shared.append(next(iter(backend.trained.values())).value.data_ptr())
        update(backend, *arguments)

    def late_write(folder, name, tensors):
        assert about_to_update.wait(30)
        time.sleep(0.2)
        in_place.append(next(iter(tensors.values())).data_ptr() in shared)
        return write(folder, name, tensors)

    in_place, saving._LEAST_BYTES_IN_PLACE = [], 0
    saving.write_shard, FsdpBackend.update = late_write, noting_the_weights
    loop.run(job, feed, Reporter(send))
    return in_place


def test_weights_that_are_written_in_place_stay_unchanged_until_they_are_written(llama, rows, tmp_path):
    config = tiny_config(llama, tmp_path, "lora=null", "train.max_steps=3", "checkpoint.every_steps=1")
    first = train_bare(config, rows, function=with_a_late_writer_in_place)
    assert first.results == [[True, False, False]]  # after holding up a step, it copies
    for step in (2, 3):
        shutil.rmtree(str(first.store.folder(step)))
    resumed = train_bare(config, rows).steps
    assert_same_steps(first.steps[:1] + resumed, train_plainly(load_model(llama), rows, config))


def test_a_step_that_improves_the_evaluation_loss_is_saved_and_a_target_ends_the_run(llama, rows, tmp_path):
    settings = ["lora=null", "train.max_steps=12", "train.eval_every=2", "checkpoint.every_steps=100"]
    whole = train_bare(tiny_config(llama, tmp_path / "whole", *settings), rows, eval_rows=rows[:3])
    losses = {step["step"]: step["eval_loss"] for step in whole.steps if "eval_loss" in step}
    records = [
        step for step in losses if all(losses[step] < losses[before] for before in losses if before < step)
    ]
    assert whole.store.steps() == sorted({*records, 12})
    target = f"train.target_eval_loss={losses[6] + 1e-3}"
    early = train_bare(tiny_config(llama, tmp_path / "early", *settings, target), rows, eval_rows=rows[:3])
    assert (early.steps[-1]["step"], early.results) == (6, ["finished"])


def zero_stage_and_sizes(_, job, __):
    learner, _ = load(job, Ranks())
    engine, weights = learner.backend.engine, list(learner.model.parameters())
    held = sum(weight.numel() + weight.ds_tensor.numel() for weight in weights)
    share = held / sum(weight.ds_numel for weight in weights) * dist.get_world_size()
    from rayft.sharding.zero3 import check_partitioned

    learner.model.register_parameter("stray", torch.nn.Parameter(torch.zeros(3)))
    with pytest.raises(Exception, match="unpartitioned, the first being stray"):
        check_partitioned(learner.model)
    return engine.zero_optimization_stage(), type(engine.optimizer).__name__, share


def test_zero3_is_a_real_stage_3_engine_whose_ranks_each_hold_their_share(llama, rows, tmp_path):
    config = tiny_config(llama, tmp_path, "parallel.strategy=zero3")
    for stage, optimizer, share in train_bare(config, rows, 3, function=zero_stage_and_sizes).results:
        assert (stage, optimizer) == (3, "DeepSpeedZeroOptimizer_Stage3")
        assert share == pytest.approx(1, abs=0.02)
