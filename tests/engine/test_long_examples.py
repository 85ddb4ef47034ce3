"""Workers that share each pass, MLPs in tiles and inputs on the host change nothing but memory."""

import dataclasses
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from rayft.batch import Sequence
from rayft.engine import planning
from rayft.errors import ConfigError
from rayft.execution import ExecutionPlan
from rayft.models.forward import recomputing, sequence_parallel
from rayft.models.forward.sequence_parallel import Pieces
from tests.engine.test_dropout import RATE, drop_as_defined
from tests.support.plain_loop import assert_same_steps, load_model, mean_loss, train_plainly, with_adapter
from tests.support.ranks import RankError, on_ranks, run_engine, train_bare
from tests.support.tiny import checked_model, save_model, tiny_config, token_rows

SHORTEST = {"input_ids": [9, 8], "labels": [-100, 8]}  # one token is fed
WINDOWS = {
    "use_sliding_window": True,
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
}


@given(st.lists(st.integers(1, 60), min_size=1, max_size=4), st.integers(1, 7))
def test_each_token_has_one_worker_and_all_workers_have_equal_work(lengths, degree):
    pieces = Pieces(lengths, degree)
    places = [pieces.places(worker) for worker in range(degree)]
    earlier = np.concatenate([np.arange(size) for size in pieces.padded])
    assert sorted(np.concatenate(places)) == list(range(len(earlier)))
    assert len({(len(own), earlier[own].sum()) for own in places}) == 1


@pytest.mark.slow
def test_a_run_goes_from_one_worker_to_three_that_share_to_two_pairs_unchanged(tmp_path):
    folder, rows = save_model(tmp_path / "model", "qwen2", **WINDOWS), [*token_rows(8), SHORTEST]
    steps, eval_rows = [], [*token_rows(2, seed=1), SHORTEST]
    # Step 3 is the shortest row alone, so one of the two pairs has nothing to do.
    for workers, degree, last, backend in [(1, 1, 1, "fsdp"), (3, 3, 2, "zero3"), (4, 2, 4, "fsdp")]:
        settings = [
            f"parallel.sequence={degree}",
            f"train.stop_after_step={last}",
            f"parallel.strategy={backend}",
        ]
        config = tiny_config(
            folder, tmp_path, "lora=null", "train.max_steps=4", "parallel.micro_batch_tokens=14", *settings
        )
        run = train_bare(config, rows, workers, eval_rows)
        assert (run.plan.sequence, run.notices) == (degree, [])
        steps += run.steps
    model = load_model(folder)
    assert_same_steps(steps, train_plainly(model, rows, config))
    assert steps[-1]["eval_loss"] == pytest.approx(mean_loss(model, eval_rows), rel=1e-4)
    assert steps[2]["tokens"] == 2


def with_every_saving(send, job, feed):
    """`auto` would choose them only for examples that are too long for a test."""
    choose, recomputing.PINNED_PIECE_BYTES = planning.choose_plan, 400
    more = {"recomputed_blocks": 2, "mlp_in_tiles": True, "offloaded_blocks": 1}
    planning.choose_plan = lambda *all: (dataclasses.replace(choose(*all)[0], **more), False)
    return run_engine(send, job, feed)


def test_lora_with_dropout_shared_tiled_and_offloaded_equals_the_plain_loop(tmp_path, monkeypatch):
    folder, rows = save_model(tmp_path / "model", "qwen2", **WINDOWS), [SHORTEST, *token_rows(7)]
    model = with_adapter(load_model(folder), tmp_path / "adapter", r=2, lora_dropout=RATE)
    settings = [f"lora.init_from={tmp_path / 'adapter'}", "lora.r=2", f"lora.dropout={RATE}"]
    config = tiny_config(folder, tmp_path, *settings, "parallel.sequence=3", "parallel.reshard=false")
    run = train_bare(config, rows, 3, function=with_every_saving)
    assert (run.plan.fused_blocks, run.plan.mlp_in_tiles, run.plan.offloaded_blocks) == (True, True, 1)
    drop_as_defined(model, monkeypatch)
    assert_same_steps(run.steps, train_plainly(model, rows, config))


def test_a_mixture_with_sinks_equals_the_plain_loop(tmp_path):
    sizes = {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 8, "sliding_window": 5}
    folder, rows = save_model(tmp_path / "model", "gpt_oss", **sizes), token_rows(8)
    config = tiny_config(folder, tmp_path, "lora=null", "parallel.sequence=2")
    run = train_bare(config, rows, 2)
    assert run.plan.fused_blocks, run.notices
    assert_same_steps(run.steps, train_plainly(load_model(folder), rows, config))


def order_of_traffic(_):
    """Of one block's attention in three rounds: when each collective starts and is waited for."""
    events, attend = [], sequence_parallel.attend

    def noted(name, collective):
        def start(*args, **options):
            work = collective(*args, **options)
            events.append(name)
            return SimpleNamespace(wait=lambda: events.append(f"{name} done") or work.wait())

        return start

    dist.all_gather_into_tensor = noted("gather", dist.all_gather_into_tensor)
    dist.reduce_scatter_tensor = noted("reduce", dist.reduce_scatter_tensor)
    sequence_parallel.attend = lambda *args: events.append("attend") or attend(*args)
    ids, parallel = np.arange(9), sequence_parallel.SequenceParallel.formed(2)
    batch = sequence_parallel.own_part(
        [Sequence(ids, ids)], parallel, torch.device("cpu"), None, ExecutionPlan()
    )
    parts = [torch.randn(4, 3, 8, requires_grad=True) for _ in "qkv"]
    attend(*parts, batch.inputs["documents"], 1.0, 0, 0.0).sum().backward()
    return events


def test_traffic_is_under_way_whenever_a_round_attends():
    events, under_way, seen = on_ranks(2, order_of_traffic)[0], Counter(), []
    for event in events:
        name, _, done = event.partition(" ")
        under_way[name] += -1 if done else 1
        seen += [(under_way["gather"], under_way["reduce"])] * (name == "attend")
    forward, backward = [(1, 0), (1, 0), (0, 0)], [(1, 0), (1, 1), (0, 1)]
    assert seen[::2] == seen[1::2] == forward + backward  # a round attends for early and late pieces
    assert under_way["gather"] == under_way["reduce"] == 0


def losing_the_keys_gradient(send, job, feed):
    finish = sequence_parallel._Reducer.finish
    sequence_parallel._Reducer.finish = lambda reducer: finish(reducer) * 0
    return run_engine(send, job, feed)


def test_the_check_refuses_sharing_that_gives_other_gradients(llama, rows, tmp_path):
    with pytest.raises(RankError, match=r"cannot split this model's examples, since .* another gradient"):
        train_bare(
            tiny_config(llama, tmp_path, "parallel.sequence=2"), rows, 2, function=losing_the_keys_gradient
        )


def test_what_cannot_be_shared_is_refused_before_weights_load(llama, tmp_path):
    with pytest.raises(ConfigError, match=r"does not divide parallel\.workers=4"):
        tiny_config(llama, tmp_path, "parallel.sequence=3", "parallel.workers=4")
    with pytest.raises(ConfigError, match=r"workers=\[4, 5\] holds no multiple"):
        tiny_config(llama, tmp_path, "parallel.sequence=3", "parallel.workers=[4,5]")
    folder = save_model(tmp_path / "model", "lfm2", layer_types=["conv", "full_attention"])
    with pytest.raises(ConfigError, match="since it has conv layers"):
        checked_model(tiny_config(folder, tmp_path, "parallel.sequence=2"))
