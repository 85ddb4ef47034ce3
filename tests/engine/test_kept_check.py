"""The start-up check runs once, and again whenever anything that it depends on has changed."""

import contextlib
import dataclasses
import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import rayft
from rayft.engine import loop
from rayft.engine.job import Job
from rayft.engine.loading import load
from rayft.engine.ranks import Ranks
from rayft.engine.startup_check import kept as kept_check
from rayft.errors import ModelError
from rayft.models.forward.wrapper import ModelWrapper
from tests.support.plain_loop import assert_same_steps
from tests.support.ranks import QueueReporter, on_ranks, train_bare
from tests.support.tiny import save_model, tiny_config, token_rows


def job_of(model, storage, *overrides):
    config = tiny_config(model, storage, *overrides)
    return Job(
        config, f"{storage}/tiny", 1, 20, False, 0, "group", (), contents="files", checks=f"{storage}/.checks"
    )


def start(job):
    """Whether it ran the model, as only the check does; or else why it was refused."""
    job = dataclasses.replace(job, node_sizes=(dist.get_world_size(),))
    with mock.patch.object(
        ModelWrapper, "forward", autospec=True, side_effect=ModelWrapper.forward
    ) as forward:
        try:
            load(job, Ranks())[0].backend.recover()  # which a run may do before its first pass
        except ModelError as error:
            return str(error)
    dist.barrier()  # rank 0 has stored it
    return "checked" if forward.called else "kept"


def starts(_, *jobs):
    return list(map(start, jobs))


def with_one_weight_changed(model, folder):
    """In the middle of a tensor, by the least that it can be."""
    tensors = load_file(file := Path(save_model(folder), "model.safetensors"))
    assert file.read_bytes() == Path(model, file.name).read_bytes()
    tensors["model.layers.1.mlp.up_proj.weight"].view(torch.int32)[20, 7] += 1
    save_file(tensors, folder / "changed")
    return (folder / "changed").read_bytes()


@contextlib.contextmanager
def installed(folder, content):
    (info := folder / "flash_attn_3-3.0.0.dist-info").mkdir(parents=True)
    (info / "RECORD").write_text(f"flash_attn_interface.py,sha256={content},9\n")
    with mock.patch.object(sys, "path", [*sys.path, str(folder)]):
        yield


@contextlib.contextmanager
def written(file, content):
    earlier = file.read_bytes()
    file.write_bytes(content)
    yield
    file.write_bytes(earlier)


def test_the_code_that_it_depends_on_is_the_whole_package():
    assert Path(rayft.__file__).parent == kept_check._OWN_CODE


def after_each_change(_, model, folder, other_weights):
    job, outcomes = job_of(model, folder), {}
    (source := folder / "code" / "block.py").parent.mkdir()
    source.write_text("a = 1")
    kept_check._OWN_CODE = source.parent
    (kept_check._GPU_DRIVER, driver) = [folder / "driver"] * 2
    driver.write_text("NVRM version: 570.1")
    outcomes["first"], outcomes["nothing"] = start(job), start(job)
    [file] = (folder / ".checks").iterdir()
    record, weights = json.loads(file.read_text()), Path(model, "model.safetensors")
    passing = record | {"result": record["result"] | {"is_lasting": False}}
    surroundings = {
        "a kernel's package": installed(folder / "site", "one"),
        "another build of it": installed(folder / "other-site", "two"),
        "rayft's code": written(source, b"a = 2"),
        "device kind": mock.patch("rayft.engine.device.device_name", return_value="NVIDIA B200"),
        "driver": written(driver, b"NVRM version: 580.1"),
        "switch": mock.patch.dict(os.environ, NVIDIA_TF32_OVERRIDE="1"),
        "damaged record": written(file, file.read_bytes()[:-9]),
        "later format": written(file, json.dumps(record | {"format": 2}).encode()),
        "passing fault": written(file, json.dumps(passing).encode()),
        "weights, unannounced": written(weights, other_weights),
    }
    for name, change in surroundings.items():
        with change:
            outcomes[name] = start(job)
    with written(weights, other_weights):
        outcomes["weights"] = start(dataclasses.replace(job, contents="other files"))
    outcomes["longest"] = start(dataclasses.replace(job, longest=90))
    for setting in (*MATTER, *DO_NOT_MATTER):
        outcomes[setting] = start(job_of(model, folder, setting))
    return outcomes


MATTER = (
    "model.precision=bf16",
    "lora.dropout=0.1",
    "model.overrides.hidden_act=gelu",
    "parallel.activation_checkpointing=true",
)
DO_NOT_MATTER = ("optimizer.lr=1", "train.batch_size=9")


@pytest.mark.slow
def test_a_kept_result_is_used_only_where_it_holds(tmp_path):
    other_weights = with_one_weight_changed(model := save_model(tmp_path / "model"), tmp_path / "other")
    [outcomes] = on_ranks(1, after_each_change, model, tmp_path, other_weights)
    assert "not those that the same files gave at an earlier start" in outcomes.pop("weights, unannounced")
    kept = ("nothing", *DO_NOT_MATTER)
    assert outcomes == {name: "kept" if name in kept else "checked" for name in outcomes}


@pytest.mark.parametrize(
    "layout", ["parallel.reshard=true", pytest.param("parallel.strategy=zero3", marks=pytest.mark.slow)]
)
def test_it_holds_for_another_number_of_workers_that_split_the_weights_otherwise(tmp_path, layout):
    job = job_of(save_model(tmp_path / "model"), tmp_path, layout, "model.precision=bf16")
    assert [on_ranks(count, starts, job) for count in (2, 3)] == [[["checked"]] * 2, [["kept"]] * 3]


def with_an_odd_node(_, job, other_weights):
    def is_odd(change):
        return change if dist.get_rank() == 1 else contextlib.nullcontext()

    with is_odd(written(Path(job.config.model.name, "copy"), other_weights)):
        files = [Path(job.config.model.name, "copy")]
        with is_odd(mock.patch("rayft.models.opened.weight_files", return_value=files)):
            damaged = start(job)
    alike = start(job)
    with is_odd(mock.patch("rayft.engine.device.device_name", return_value="NVIDIA B200")):
        return damaged, alike, start(job)


def test_one_node_of_another_kind_makes_all_check_again_and_one_with_other_weights_is_refused(tmp_path):
    other_weights = with_one_weight_changed(model := save_model(tmp_path / "model"), tmp_path / "other")
    Path(model, "copy").touch()
    job = job_of(model, tmp_path, "parallel.reshard=false", "lora.r=2")
    for damaged, *later in on_ranks(2, with_an_odd_node, job, other_weights):
        assert "not those that other workers have read" in damaged
        assert later == ["checked", "checked"]


def keeping_the_check(send, job, feed):
    job = dataclasses.replace(job, checks=f"{job.config.storage}/.checks")
    with (
        mock.patch("rayft.engine.startup_check.kernels.StartupCheck", None)
        if job.resume_step
        else contextlib.nullcontext()
    ):
        return loop.run(job, feed, QueueReporter(send))


def test_a_run_that_goes_on_without_the_check_takes_the_same_steps_in_the_same_way(tmp_path):
    model, rows = save_model(tmp_path / "model", attention_dropout=0.5), token_rows(16)
    settings = ["parallel.reshard=false", "lora.r=2", "lora.dropout=0.1"]
    whole = train_bare(tiny_config(model, tmp_path / "whole", *settings), rows)
    first, second = (
        train_bare(tiny_config(model, tmp_path, *settings, pause), rows, workers, function=keeping_the_check)
        for workers, pause in [(2, "train.stop_after_step=2"), (1, "train.stop_after_step=null")]
    )
    assert_same_steps(first.steps + second.steps, whole.steps)
    assert second.plan.kernels() == whole.plan.kernels()
