"""Models whose config gives no warning: only trying them shows that the fast path would be wrong."""

import dataclasses
import json
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from transformers.models.llama import modeling_llama as llama_code

from rayft.engine import loading
from rayft.engine.ranks import Ranks
from rayft.engine.startup_check.trials import Trials
from rayft.execution import CheckResult, ExecutionPlan
from rayft.models.forward.fused import pointwise, projections
from rayft.sharding.fsdp import FsdpBackend
from tests.engine import mutations
from tests.support.plain_loop import assert_same_steps, load_model, train_plainly, with_adapter
from tests.support.ranks import RankError, on_ranks, run_engine, train_bare
from tests.support.tiny import save_model, tiny_config

_MLP, _MODEL = llama_code.LlamaMLP.forward, llama_code.LlamaForCausalLM.forward


def mixing_neighbours(self, hidden):
    return _MLP(self, hidden + 0.01 * hidden.cumsum(dim=1))


def bending_logits(self, *arguments, **options):
    output = _MODEL(self, *arguments, **options)
    output.logits = output.logits.clamp(max=50)  # far above what the trials' own examples reach
    return output


def dropping_options(self, input_ids, **_):
    return _MODEL(self, input_ids, use_cache=False)


QUIRKS = {
    "mixes": (llama_code.LlamaMLP, mixing_neighbours, "padded, loss on targets only"),
    "bends": (llama_code.LlamaForCausalLM, bending_logits, "packed, full logits"),
    "raises": (llama_code.LlamaForCausalLM, dropping_options, "padded, loss on targets only"),
}


def run_with_quirk(send, job, feed):
    owner, forward, _ = QUIRKS[job.config.name]
    owner.forward = forward
    return run_engine(send, job, feed)


@pytest.mark.parametrize(
    ("quirk", "strategy"), [("mixes", "fsdp"), ("bends", "zero3"), ("raises", "fsdp"), ("raises", "zero3")]
)
@pytest.mark.slow
def test_the_run_falls_back_with_a_notice_and_stays_right(
    llama, rows, tmp_path, monkeypatch, quirk, strategy
):
    owner, forward, path = QUIRKS[quirk]
    config = tiny_config(llama, tmp_path, "lora=null", f"name={quirk}", f"parallel.strategy={strategy}")
    run = train_bare(config, rows, 2, function=run_with_quirk)
    assert (run.plan.path, len(run.notices)) == (path, 1)
    monkeypatch.setattr(owner, "forward", forward)
    assert_same_steps(run.steps, train_plainly(load_model(llama), rows, config))


def run_with_a_wrong_derivative(send, job, feed):
    """The forward pass is right. A new adapter's B is zero, so A's first real gradient is too."""
    if job.config.name == "rotation":
        pointwise.Rotation.backward = staticmethod(lambda _, grad: (grad, None, None))
    else:
        right = projections.LoraDown.a_gradients
        projections.LoraDown.a_gradients = lambda *all: list(map(torch.neg, right(*all)))
    return run_engine(send, job, feed)


@pytest.mark.parametrize(
    ("fault", "settings"),
    [
        ("rotation", ["parallel.strategy=zero3", "parallel.offload=true"]),
        ("adapter", ["parallel.reshard=false", "model.precision=bf16"]),
    ],
)
@pytest.mark.slow
def test_a_wrong_gradient_costs_the_fused_blocks_and_nothing_else(llama, rows, tmp_path, fault, settings):
    config = tiny_config(llama, tmp_path, "lora.r=2", f"name={fault}", *settings)
    run = train_bare(config, rows, 2, function=run_with_a_wrong_derivative)
    assert (run.plan.path, run.plan.fused_blocks) == ("packed, loss on targets only", False)
    [notice] = run.notices
    assert "another gradient" in notice
    sound = train_bare(tiny_config(llama, tmp_path / "sound", "lora.r=2"), rows).steps
    assert_same_steps(run.steps[:1], sound[:1], 1e-4 if fault == "rotation" else 2e-2)


@pytest.mark.slow
def test_each_wrong_gradient_of_a_deep_model_is_caught_and_the_sound_ones_pass(tmp_path):
    model = mutations.save_deep(tmp_path, blocks=12, width=32)
    for tuning in mutations.MUTATIONS:
        [(sound, wrong)] = on_ranks(1, mutations.figures, model, tuning, 3, on_message=print)
        assert max(sound["bf16"] + sound["fp8"]) <= 1
        assert mutations.missed(wrong) == []


def faults_where_every_tie_flips(_, model):
    """With the routing kept and with it free. Tiles and recomputed blocks each route again."""
    subject, plan = mutations.subject_of(model, "lora=null")
    plan = dataclasses.replace(plan, recomputed_blocks=1, mlp_in_tiles=True)
    kept, free = (Trials(subject, ExecutionPlan(), [13, 7]) for _ in range(2))
    while free.routers:
        free.routers.pop().register_forward_hook(
            lambda _, __, own: (*own[:2], (own[2] + subject.model.plan.fused_blocks) % 16)
        )
    return [trials.fault_in_training("", plan) for trials in (kept, free)]


def test_a_token_that_would_change_experts_does_not_count_against_a_kernel(tmp_path):
    model = mutations.save_mixture(tmp_path, blocks=2)
    [(kept, free)] = on_ranks(1, faults_where_every_tie_flips, model)
    assert kept is None and free.startswith("a trial gave")


def run_measuring_noise_in_the_first_trial(send, job, feed):
    """As where sums have no fixed order, so that the same tokens give slightly other losses."""
    real = Trials.difference

    def difference(trials, name, found, *others):
        if name == "later tokens":
            found = found._replace(losses=found.losses * (1 + 1.5e-5))
        return real(trials, name, found, *others)

    Trials.difference = difference
    return run_engine(send, job, feed)


def test_what_is_measured_before_the_adapters_are_drawn_is_not_used_after(llama, rows, tmp_path):
    config = tiny_config(llama, tmp_path, "train.max_steps=1")
    run = train_bare(config, rows, function=run_measuring_noise_in_the_first_trial)
    assert (run.plan.fused_blocks, run.notices) == (True, [])


def test_a_tokenizer_that_cannot_spell_english_does_not_leave_one_token_to_try(tmp_path):
    model = save_model(tmp_path)
    core = Tokenizer(models.WordLevel({"<unk>": 0, "A": 1}, unk_token="<unk>"))
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(model)
    [ids] = on_ranks(1, ids_that_are_tried, model)
    assert len(set(ids)) > 5


def ids_that_are_tried(_, model):
    return Trials(mutations.subject_of(model)[0], ExecutionPlan(), [13]).examples[0].input_ids.tolist()


def run_with_a_wrong_fp8_product(send, job, feed):
    with mutations.MUTATIONS[mutations.LORA]["fp8 product"](0):
        return run_engine(send, job, feed)


def test_fp8_is_refused_if_its_own_trial_fails(llama, rows, tmp_path):
    config = tiny_config(llama, tmp_path, "model.precision=fp8")
    with pytest.raises(RankError, match=r"ModelError: model.precision=fp8 .* another gradient .* Use bf16"):
        train_bare(config, rows, function=run_with_a_wrong_fp8_product)


class Breaking(torch.autograd.Function):
    forward = staticmethod(lambda _, hidden: hidden.view_as(hidden))

    @staticmethod
    def backward(*_):
        raise AssertionError("Guard failed")


def run_with_every_trial_broken_first(send, job, feed):
    """Each trial raises between the two blocks, forward and then backward, before it is run for real."""
    real, broken = Trials.fault, []

    def raising(*_):
        raise AssertionError("Guard failed")

    def fault(trials, name, plan, run, expected):
        hooks = {"forward": raising, "backward": lambda _, __, hidden: Breaking.apply(hidden)}
        for direction in ["forward", "backward"] if expected.gradients else ["forward"]:
            with trials._subject.blocks[0].register_forward_hook(hooks[direction]):
                assert (
                    real(trials, name, plan, run, expected) == "a trial raised AssertionError: Guard failed"
                )
            broken.append((name, direction))
        return real(trials, name, plan, run, expected)

    Trials.fault = fault
    run_engine(send, job, feed)
    return broken


@pytest.mark.parametrize(
    "layout",
    [
        "lora=null parallel.sequence=2",
        "lora=null parallel.reshard=false",
        "lora=null parallel.strategy=zero3",
        "parallel.activation_checkpointing=true",
        "parallel.reshard=false",  # flat buffers
        "parallel.strategy=zero3 parallel.offload=true parallel.sequence=2",
    ],
)
@pytest.mark.slow
def test_trials_that_raise_leave_the_run_equal_to_the_plain_loop(llama, rows, tmp_path, layout):
    model, settings = load_model(llama), layout.split()
    if "lora=null" not in settings:
        model = with_adapter(model, tmp_path / "adapter", r=2)
        settings += [f"lora.init_from={tmp_path / 'adapter'}", "lora.r=2"]
    config = tiny_config(llama, tmp_path, *settings)
    run = train_bare(config, rows, 2, function=run_with_every_trial_broken_first)
    assert len(run.results[0]) == 5 + 3 * ("sequence" in layout)
    assert (run.plan.fused_blocks, run.notices, run.checked.is_lasting) == (True, [], False)
    assert_same_steps(run.steps, train_plainly(model, rows, config))


def run_with_a_backward_pass_that_raises(send, job, feed):
    pointwise._RmsNorm.backward = Breaking.backward
    return run_engine(send, job, feed)


@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_a_kernel_that_raises_inside_a_block_costs_only_itself(llama, rows, tmp_path, strategy):
    config = tiny_config(llama, tmp_path, "lora=null", f"parallel.strategy={strategy}")
    run = train_bare(config, rows, 2, function=run_with_a_backward_pass_that_raises)
    assert (run.plan.path, run.plan.fused_blocks) == ("packed, loss on targets only", False)
    assert len(run.notices) == 1
    assert_same_steps(run.steps, train_plainly(load_model(llama), rows, config))


def load_while_a_peer_leaves(_, job, __):
    if dist.get_rank() == 1:
        pointwise.Rotation.forward = lambda *_: os._exit(0)
    loading.load(job, Ranks())


def test_a_lost_peer_ends_the_check_in_the_pass_that_lost_it(llama, rows, tmp_path):
    with pytest.raises(RankError, match="gloo") as raised:
        train_bare(tiny_config(llama, tmp_path), rows, 2, function=load_while_a_peer_leaves)
    assert "found = run()" in str(raised.value) and "in agreed" not in str(raised.value)


def always_dropping(self, hidden):
    return _MLP(self, torch.nn.functional.dropout(hidden, 0.1))


def run_with_noise_that_no_mode_stops(send, job, feed):
    llama_code.LlamaMLP.forward = always_dropping
    return run_engine(send, job, feed)


def test_noise_that_cannot_be_turned_off_is_refused_unless_it_is_asked_for(llama, rows, tmp_path):
    with pytest.raises(RankError, match=r"draws random numbers .* set model.own_dropout=true"):
        train_bare(tiny_config(llama, tmp_path), rows, function=run_with_noise_that_no_mode_stops)
    config = tiny_config(llama, tmp_path, "model.own_dropout=true")
    assert train_bare(config, rows, function=run_with_noise_that_no_mode_stops).steps


@pytest.mark.parametrize("own_dropout", [False, True])
def test_prefixes_are_reused_just_when_two_seeds_agree(rows, tmp_path, own_dropout):
    folder = save_model(tmp_path / "model", attention_dropout=0.1)
    plan = train_bare(tiny_config(folder, tmp_path, f"model.own_dropout={own_dropout}"), rows).plan
    assert (plan.fused_blocks, plan.reuses_prefixes) == (True, not own_dropout)


def checks_that_follow_one_another(_, job, __):
    """The passes that each takes, given the one before as stored: alike, split over both workers, again."""
    stored, found, real, forward = None, [], loading.checked_plan, FsdpBackend.forward
    loading.checked_plan = lambda *given: real(
        *given[:5], stored and CheckResult.from_json(json.loads(stored))
    )
    for sequence in (1, 1, 2, 2):
        parallel = dataclasses.replace(job.config.parallel, sequence=sequence)
        with mock.patch.object(FsdpBackend, "forward", autospec=True, side_effect=forward) as passes:
            config = dataclasses.replace(job.config, parallel=parallel)
            learner, _ = loading.load(dataclasses.replace(job, config=config), Ranks())
        stored = json.dumps(learner.checked.to_json())
        found.append((passes.call_count, learner.plan))
    return found


def test_an_earlier_result_spares_every_pass_but_those_for_a_new_way_of_splitting(llama, rows, tmp_path):
    run = train_bare(tiny_config(llama, tmp_path), rows, 2, function=checks_that_follow_one_another)
    passes, plans = zip(*run.results[0], strict=True)
    assert passes[0] > passes[2] > passes[1] == passes[3] == 0
    assert plans[0] == plans[1] and plans[2] == plans[3] and plans[3].fused_blocks and plans[3].sequence == 2
