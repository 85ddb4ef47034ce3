"""Faults in gradients that other trainers have had. Most raise no error."""

import math

import pytest
import torch
from torch import nn

from rayft.checkpoint.shards import CheckpointReader
from rayft.config.sections import OptimizerConfig
from rayft.engine import loop
from rayft.engine.device import squared_norm
from rayft.errors import NotFiniteError
from rayft.sharding.backend import Placement
from rayft.sharding.optimizer import ParamGroup
from tests.support.hub_models import FLAN_T5
from tests.support.plain_loop import assert_same_steps, load_model, mean_loss, train_plainly, with_adapter
from tests.support.ranks import RankError, on_ranks, run_engine, train_bare
from tests.support.tiny import save_model, tiny_config, token_rows

ONE_AND_NINE_TARGETS = [
    {"input_ids": list(range(10, 20)), "labels": [-100] * 9 + [19]},
    {"input_ids": list(range(30, 40)), "labels": list(range(30, 40))},
]


def saved(run, kind):
    step = run.store.steps()[-1]
    manifest = run.store.checked(step)
    with CheckpointReader(run.store.folder(step), manifest) as reader:
        return {
            name: reader.read(name, 0, math.prod(shape), kind).view(shape)
            for name, shape in reader.shapes.items()
        }


@pytest.mark.parametrize(("workers", "tokens"), [(1, 100), (1, 10), (2, 100), (3, 100)])
def test_each_target_weighs_the_same_in_any_micro_batch_and_with_idle_ranks(llama, tmp_path, workers, tokens):
    config = tiny_config(llama, tmp_path, "lora=null", f"parallel.micro_batch_tokens={tokens}")
    run = train_bare(config, ONE_AND_NINE_TARGETS, workers)
    assert_same_steps(run.steps, train_plainly(load_model(llama), ONE_AND_NINE_TARGETS, config))
    assert run.steps[0]["target_tokens"] == 10


def test_a_short_last_step_is_a_plain_batch_of_the_remaining_rows(llama, tmp_path):
    rows, config = token_rows(6), tiny_config(llama, tmp_path, "lora=null", "optimizer.lr=0")
    [alone] = train_plainly(load_model(llama), rows[4:], config)
    assert_same_steps(train_bare(config, rows, 2).steps[1:], [{**alone, "step": 2}])


def test_the_norm_of_a_large_gradient_is_exact_however_it_is_sliced():
    gradient = torch.full((1 << 25,), 0.125)
    for count in (1, 3):
        assert squared_norm(list(gradient.chunk(count))).item() == pytest.approx(1 << 19, rel=1e-12)


def counting_sums_between_replicas(send, job, feed):
    """It looks ahead to the next step's data too, as on a GPU."""
    loop.runs_behind_the_host = lambda _: True
    all_reduce, sizes = torch.distributed.all_reduce, []

    def counted(tensor, *args, **options):
        sizes.append(tensor.dtype == torch.float32 and len(tensor) > 1)
        return all_reduce(tensor, *args, **options)

    torch.distributed.all_reduce = counted
    run_engine(send, job, feed)
    return sum(sizes)


@pytest.mark.parametrize(("reshard", "units"), [(True, 2), (False, 1)])
@pytest.mark.slow
def test_replicas_meet_once_a_step_however_many_passes_it_has(llama, tmp_path, reshard, units):
    model, rows = with_adapter(load_model(llama), tmp_path / "adapter", r=2), token_rows(22)
    settings = [f"lora.init_from={tmp_path / 'adapter'}", "lora.r=2", "train.batch_size=12"]
    settings += ["parallel.hybrid=true", f"parallel.reshard={reshard}", "parallel.micro_batch_tokens=1"]
    config = tiny_config(llama, tmp_path, *settings)
    run = train_bare(config, rows, 4, node_sizes=(2, 2), function=counting_sums_between_replicas)
    assert_same_steps(run.steps, train_plainly(model, rows, config))
    assert run.results == [units * (2 + 2)] * 4  # the start-up check's two gradients, and the steps'


class OneWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(2, device="meta"))

    def forward(self):
        return self.weight.float().sum()


def hundred_steps_in_bf16(_, strategy):
    from rayft.sharding.fsdp import FsdpBackend
    from rayft.sharding.zero3 import Zero3Backend

    placement = Placement(torch.device("cpu"), torch.bfloat16, 0, 1, 1, offload=False)
    groups = dict.fromkeys(dict((model := OneWeight()).named_parameters()), ParamGroup(1.0, 0.0))
    backend = {"fsdp": FsdpBackend, "zero3": Zero3Backend}[strategy](
        model, [], placement, OptimizerConfig(), groups
    )
    [part] = backend.trained.values()
    part.value.fill_(1.0)
    backend.filled(0)
    for _ in range(100):
        backend.backward(backend.forward())
        backend.update(1e-4, 1.0)
    return part.value[0].item(), backend.forward().item() / 2


@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_updates_too_small_for_bf16_add_up_in_the_master_weights(strategy):
    [(master, working)] = on_ranks(1, hundred_steps_in_bf16, strategy)
    assert master == pytest.approx(0.99, abs=1e-5)
    assert working == torch.tensor(0.99).bfloat16().item()


class WithIdleBlock(OneWeight):
    """As a model's vision layers are, when it trains on text."""

    def __init__(self):
        super().__init__()
        self.idle = OneWeight()


def two_passes_without_resharding(_):
    from rayft.sharding.fsdp import FsdpBackend

    model = WithIdleBlock()
    placement = Placement(torch.device("cpu"), torch.bfloat16, 0, 1, 1, offload=False, reshard=False)
    groups = dict.fromkeys(dict(model.named_parameters()), ParamGroup(1.0, 0.0))
    backend = FsdpBackend(model, [model.idle], placement, OptimizerConfig(), groups)
    for last in (False, True):
        backend.backward(backend.forward(), last)
    return [gradient.tolist() for gradient in backend.gradients()]


def test_a_block_that_never_runs_gets_a_zero_gradient_without_resharding():
    assert on_ranks(1, two_passes_without_resharding) == [[[2, 2], [0, 0]]]


def test_a_small_adapter_update_reaches_the_output_in_bf16(tmp_path):
    """Each entry of the update is under half a bf16 step of its weight: folding it in would lose it."""
    folder, rows = save_model(tmp_path / "model", hidden_size=256, initializer_range=0.02), token_rows(4)
    base = load_model(folder)
    with torch.no_grad():
        base.lm_head.weight.copy_(base.lm_head.weight.sign() * 0.02)
    base.bfloat16().save_pretrained(folder)
    gradient = load_model(folder)
    sum(
        gradient(input_ids=torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]])).loss
        for row in rows
    ).backward()
    model = with_adapter(
        load_model(folder), tmp_path / "adapter", r=256, lora_alpha=256, target_modules=["lm_head"]
    )
    with torch.no_grad():
        model.lm_head.lora_A.default.weight.copy_(torch.eye(256))
        model.lm_head.lora_B.default.weight.copy_(gradient.lm_head.weight.grad.sign() * -3e-5)
    model.save_pretrained(tmp_path / "adapter")
    settings = ["model.precision=bf16", "lora.r=256", "lora.alpha=256", "lora.targets=lm_head"]
    before = train_bare(tiny_config(folder, tmp_path / "a", *settings), rows).steps[0]["loss"]
    adapted = tiny_config(folder, tmp_path / "b", *settings, f"lora.init_from={tmp_path / 'adapter'}")
    gain = before - train_bare(adapted, rows).steps[0]["loss"]
    assert gain == pytest.approx(mean_loss(load_model(folder), rows) - mean_loss(model, rows), rel=0.25)


@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
@pytest.mark.slow
def test_activation_checkpointing_leaves_gradients_as_they_are_even_with_dropout(llama, tmp_path, strategy):
    moments = []
    for checkpointing in ("true", "false"):
        settings = [f"parallel.activation_checkpointing={checkpointing}", f"parallel.strategy={strategy}"]
        settings += ["lora.dropout=0.3", "lora.targets=[qkv_proj,o_proj,up_proj]"]
        run = train_bare(tiny_config(llama, tmp_path / checkpointing, *settings), token_rows(4), 2)
        assert (run.plan.recomputed_blocks > 0) is (checkpointing == "true")
        moments.append(saved(run, "exp_avg"))  # after one step, a tenth of the gradient
    torch.testing.assert_close(*moments, rtol=1e-5, atol=1e-9)
    assert min(moment.abs().max() for name, moment in moments[0].items() if "lora_B" in name) > 0


@pytest.mark.hub
@pytest.mark.slow
def test_flan_t5_has_the_same_gradients_with_activation_checkpointing(tmp_path):
    rows, moments = (
        [{"input_ids": row["input_ids"], "labels": row["input_ids"][:4]} for row in token_rows(4)],
        [],
    )
    for checkpointing in ("true", "false"):
        config = tiny_config(
            FLAN_T5, tmp_path / checkpointing, f"parallel.activation_checkpointing={checkpointing}"
        )
        moments.append(saved(train_bare(config, rows, 2), "exp_avg"))
    torch.testing.assert_close(*moments, rtol=1e-5, atol=1e-9)
    assert min(moment.abs().max() for name, moment in moments[0].items() if "lora_B" in name) > 0


def test_a_loss_that_is_not_finite_reaches_no_checkpoint(tmp_path):
    folder, rows = save_model(tmp_path / "model"), token_rows(12)
    model = load_model(folder)
    with torch.no_grad():
        model.get_input_embeddings().weight[1] = torch.nan
    model.save_pretrained(folder)
    rows[9]["input_ids"][0] = 1
    config = tiny_config(folder, tmp_path, "checkpoint.every_steps=1")
    with pytest.raises(RankError, match="loss of step 3 is not finite") as caught:
        train_bare(config, rows, 2)
    assert caught.value.error is NotFiniteError
    assert max(tmp_path.glob("tiny/checkpoints/step-*")).name == "step-000002"
