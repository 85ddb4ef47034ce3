"""rayft's own blocks, shared beginnings and the ways of saving memory, against transformers and PEFT."""

import copy
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from rayft.batch import Sequence
from rayft.execution import ExecutionPlan
from rayft.models.forward import cpu
from rayft.models.forward.collate import distinct_tokens
from rayft.models.forward.dropout import place_dropout, token_keys
from rayft.models.forward.fused.projections import project
from rayft.models.forward.wrapper import ModelWrapper
from tests.support.plain_loop import assert_same_steps, load_model, mean_loss, train_plainly, with_adapter
from tests.support.ranks import run_engine, train_bare
from tests.support.tiny import rows_that_begin_alike, save_model, tiny_config, token_rows

FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {},
    "qwen3": {"head_dim": 12},
}


@pytest.mark.parametrize(
    ("family", "targets", "workers", "settings"),
    [
        ("llama", "all-linear", 1, ["parallel.reshard=false"]),
        ("llama", None, 3, ["parallel.reshard=false", "parallel.micro_batch_tokens=40"]),
        ("mistral", ["v_proj", "up_proj"], 2, ["parallel.reshard=false", "parallel.micro_batch_tokens=40"]),
        ("qwen2", ["down_proj"], 2, ["parallel.activation_checkpointing=true"]),
        ("qwen3", "all-linear", 2, ["parallel.strategy=zero3"]),
    ],
)
def test_examples_that_begin_alike_equal_the_plain_loop(tmp_path, family, targets, workers, settings):
    folder, rows = save_model(tmp_path / "model", family, **FAMILIES[family]), rows_that_begin_alike(14)
    model, tuning = load_model(folder), ["lora=null"]
    if targets:
        model = with_adapter(model, tmp_path / "adapter", target_modules=targets, r=2)
        tuning = [f"lora.init_from={tmp_path / 'adapter'}", "lora.r=2", f"lora.targets={targets}"]
    config = tiny_config(folder, tmp_path, *tuning, *settings, "train.batch_size=8", "train.epochs=2")
    run = train_bare(config, rows, workers)
    assert (run.plan.fused_blocks, run.notices) == (True, [])
    assert_same_steps(run.steps, train_plainly(model, rows, config))


def counting_lanes(send, job, feed):
    torch.set_num_threads(int(job.config.name.removeprefix("t")))
    run_engine(send, job, feed)
    return sum(thread.name.startswith("lane") for thread in threading.enumerate())


@pytest.mark.parametrize(
    ("threads", "workers", "settings", "lanes"),
    [
        (2, 1, [], 2),
        (6, 2, ["parallel.activation_checkpointing=true"], 3),
        (2, 1, ["parallel.micro_batch_tokens=20"], 0),
    ],
)
def test_lanes_equal_the_plain_loop(llama, tmp_path, threads, workers, settings, lanes):
    rows, eval_rows = rows_that_begin_alike(21), token_rows(7, seed=1)
    model = with_adapter(load_model(llama), tmp_path / "adapter", r=1)
    tuning = [
        f"lora.init_from={tmp_path / 'adapter'}",
        "lora.r=1",
        "parallel.reshard=false",
        f"name=t{threads}",
    ]
    sizes = ["train.batch_size=10", "parallel.micro_batch_tokens=120"]
    config = tiny_config(llama, tmp_path, *tuning, *sizes, *settings)
    run = train_bare(config, rows, workers, eval_rows, function=counting_lanes)
    assert min(run.results) >= lanes
    assert any(run.results) == bool(lanes)
    assert_same_steps(run.steps, train_plainly(model, rows, config))
    assert run.steps[-1]["eval_loss"] == pytest.approx(mean_loss(model, eval_rows), rel=1e-4)


@pytest.mark.parametrize("setting", ["lora.dropout=0.1", "lora.r=3"])
def test_there_are_no_lanes_with_dropout_or_much_to_train(llama, tmp_path, setting):
    config = tiny_config(llama, tmp_path, "name=t2", "lora.r=1", "parallel.reshard=false", setting)
    assert train_bare(config, token_rows(4), function=counting_lanes).results == [0]


def test_in_bf16_lanes_repeat_exactly(llama, tmp_path):
    settings = [
        "name=t2",
        "model.precision=bf16",
        "lora.r=1",
        "parallel.reshard=false",
        "train.batch_size=10",
    ]
    first, second = (
        train_bare(tiny_config(llama, tmp_path / name, *settings), token_rows(40), function=counting_lanes)
        for name in "ab"
    )
    assert first.results == [2]
    assert_same_steps(first.steps, second.steps, tolerance=0)


@pytest.mark.parametrize("native", [False, True])
def test_bf16_products_are_as_near_to_fp64_as_pefts(llama, tmp_path, monkeypatch, native):
    monkeypatch.setattr(cpu, "cpu_is_faster_in_bf16", lambda: native)
    layer = with_adapter(load_model(llama), tmp_path).model.model.layers[0].mlp.up_proj.bfloat16()
    rows = torch.randn(50, 32, generator=torch.Generator().manual_seed(0)).bfloat16()

    def results(forward, layer, rows):
        output = forward(layer, rows.requires_grad_())
        assert output.dtype == rows.dtype
        trained = [one for one in layer.parameters() if one.requires_grad]
        return output, *torch.autograd.grad(output.square().sum(), [rows, *trained])

    exact = results(nn.Module.__call__, copy.deepcopy(layer).double(), rows.double())
    pefts = results(nn.Module.__call__, layer, rows)
    ours = results(lambda layer, rows: project([layer], rows, fp8=False)[0], layer, rows)
    errors = [
        sum((a - b).norm() / b.norm() for a, b in zip(one, exact, strict=True)) for one in (ours, pefts)
    ]
    assert errors[0] <= errors[1]


@given(st.lists(st.lists(st.sampled_from([1, 2, 256, 257]), min_size=1, max_size=5), min_size=1, max_size=6))
def test_each_distinct_beginning_is_computed_exactly_once(rows):
    beginnings = [tuple(row[: end + 1]) for row in rows for end in range(len(row))]
    places, at_each_place = distinct_tokens([np.array(row) for row in rows])
    assert sorted(beginnings[place] for place in places) == sorted(set(beginnings))
    assert [beginnings[places[token]] for token in at_each_place] == beginnings


def test_a_system_prompt_is_fed_once(llama):
    model = ModelWrapper(load_model(llama))
    model.follow(ExecutionPlan(arrangement="packed", reuses_prefixes=True))
    rows = [np.array([5, 6, 7, 8, first, 9, 2]) for first in (10, 11, 12)]
    batch = model.batch([Sequence(row, row) for row in rows], torch.device("cpu"))
    assert batch.inputs["input_ids"].tolist() == [[5, 6, 7, 8, 10, 9, 11, 9, 12, 9]]


@pytest.mark.parametrize("gated", [False, True])
def test_with_dropout_the_gradients_are_pefts_under_the_same_masks(llama, tmp_path, gated):
    mlp = with_adapter(load_model(llama), tmp_path, lora_dropout=0.3).train().model.model.layers[0].mlp
    place_dropout(mlp).tokens = torch.from_numpy(token_keys(["any"], [9]))
    layers, results = [mlp.gate_proj, mlp.up_proj], []
    rows, times = (torch.randn(9, 32, requires_grad=True) for _ in range(2))
    inputs = [
        rows,
        *[times] * gated,
        *(one for one in nn.ModuleList(layers).parameters() if one.requires_grad),
    ]
    for forward in (
        lambda: project(layers, rows, times=times if gated else None, fp8=False),
        lambda: [layer(nn.functional.silu(rows) * times if gated else rows) for layer in layers],
    ):
        first, second = forward()
        results.append([first, second, *torch.autograd.grad((first * second).sum(), inputs)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("tiles", [False, True])
def test_a_recomputed_block_does_not_repeat_its_last_product(llama, tiles):
    def flops(**plan):
        own = load_model(llama)
        model, ids = ModelWrapper(own, own.model.layers), np.arange(7, 24)
        model.follow(ExecutionPlan(arrangement="packed", fused_blocks=True, **plan))
        loss = model(model.batch([Sequence(ids, ids)], torch.device("cpu")))[0]
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_flop_counts()["Global"][torch.ops.aten.mm], own.model.layers[0]

    (kept, block), (again, _) = flops(), flops(recomputed_blocks=1, mlp_in_tiles=tiles)
    in_attention = sum(weight.numel() for weight in block.self_attn.parameters())
    gate_and_up = 2 * block.mlp.up_proj.weight.numel()
    # In tiles they also run again in the second block, and in the first for seven of its eight tiles.
    assert again - kept == 2 * (16 * (in_attention + gate_and_up) + (16 + 14) * gate_and_up * tiles)


def counting_collectives(send, job, feed):
    with torch.profiler.profile() as profile:
        run_engine(send, job, feed)
    counts = {event.key: event.count for event in profile.key_averages()}
    return [
        sum(counts[key] for key in counts if key.startswith(f"c10d::_{name}"))
        for name in ("allgather", "reduce_scatter")
    ]


@pytest.mark.slow
def test_without_resharding_a_step_gathers_and_reduces_once_however_many_passes_it_has(llama, tmp_path):
    settings = ["lora.r=1", "parallel.reshard=auto", "parallel.micro_batch_tokens=1", "train.batch_size=6"]
    run = train_bare(
        tiny_config(llama, tmp_path, *settings), token_rows(18), 2, function=counting_collectives
    )
    assert (run.plan.reshard, run.results) == (False, [[2 + 3, 2 + 3]] * 2)  # the check's come first
