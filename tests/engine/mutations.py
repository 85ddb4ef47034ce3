"""`make mutations`: does the start-up check catch each fused gradient when it is made wrong?

python -m tests.engine.mutations [deep | qwen3_moe | gpt_oss | smollm] [lora.r=16 | lora=null] [sound | wrong]

A figure is the trial's largest difference over its tolerance, so above 1 the trial fails. A run in fp8 must
pass the trial in bf16 and then the one in fp8.
"""

import contextlib
import dataclasses
import functools
import math
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

from torch import nn

from benchmarks.widened_bf16 import widen_products
from rayft.engine.job import Job
from rayft.engine.loading import load
from rayft.engine.ranks import Ranks
from rayft.engine.startup_check.kernels import StartupCheck
from rayft.engine.startup_check.trials import Results, Subject
from rayft.execution import ExecutionPlan
from rayft.models.forward import cpu, head
from rayft.models.forward.fused import fp8, mixture, pointwise, projections
from rayft.models.forward.fused.block import has_experts
from rayft.models.opened import OpenedModel
from tests.support.hub_models import SMOLLM
from tests.support.ranks import in_this_process
from tests.support.tiny import save_model, tiny_config

FACTORS = {"bf16": (0.5, 1.5, 0, -1), "fp8": (0, -1)}
LORA, FULL = "lora.r=16", "lora=null"
PARTS = ("sound", "wrong")
_PRODUCT = fp8.product
# There the residual sum and the norm are one step.
_AS_ON_A_GPU = mock.patch.object(
    pointwise, "compiled", types.SimpleNamespace(is_worth_compiling=lambda _: True)
)


def scaled(owner, name, chosen=None, applies=lambda *_, **__: True):
    """Multiplies what a function returns, or the `chosen` slice of that, by a factor."""

    def patch(factor):
        right = getattr(owner, name)

        def wrong(*arguments, **options):
            result = right(*arguments, **options)
            if chosen is None:
                return result * factor if applies(*arguments, **options) else result
            result = list(result)
            result[chosen] = [None if one is None else one * factor for one in result[chosen]]
            return tuple(result)

        return mock.patch.object(owner, name, wrong)

    return patch


def as_on_a_gpu(mutation):
    @contextlib.contextmanager
    def patch(factor):
        with _AS_ON_A_GPU, mutation(factor):
            yield

    return patch


def layers(kind):
    return scaled(projections._Projections, "backward", slice(4 + kind, None, 4))


MUTATIONS = {
    LORA: {
        "rotation": scaled(pointwise.Rotation, "backward", slice(0, 1)),
        "norm's input": scaled(pointwise._RmsNorm, "backward", slice(0, 1)),
        "summing norm's input": as_on_a_gpu(scaled(pointwise._StreamNorm, "backward", slice(0, 1))),
        "summing norm's addition": as_on_a_gpu(scaled(pointwise._StreamNorm, "backward", slice(1, 2))),
        "gate": scaled(projections, "gated_backward", slice(1, 2)),
        "up": scaled(projections, "gated_backward", slice(2, 3)),
        "layer's input": scaled(projections._Projections, "backward", slice(2, 3)),
        "adapter's input": scaled(projections.LoraDown, "rows_gradient"),
        "adapter's A": layers(2),
        "adapter's B": layers(3),
        "head's input": scaled(head._HeadLoss, "backward", slice(0, 1)),
        "fp8 product": scaled(fp8, "product", applies=lambda *_, of_gradient: of_gradient),
    },
    FULL: {
        "layer's weight": layers(0),
        "layer's bias": layers(1),
        "norm's weight": scaled(pointwise._RmsNorm, "backward", slice(1, 2)),
        "summing norm's weight": as_on_a_gpu(scaled(pointwise._StreamNorm, "backward", slice(2, 3))),
        "head's weight": scaled(head._HeadLoss, "backward", slice(1, 2)),
    },
}


def experts(*places):
    return scaled(mixture._Experts, "backward", slice(*places))


OF_EXPERTS = {
    LORA: {
        "experts' input": experts(2, 3),
        "routing weights": experts(3, 4),
        "experts' A": experts(6, None, 3),
        "experts' B": experts(7, None, 3),
    },
    FULL: {
        "routing weights": experts(3, 4),
        "experts' bias": experts(4, 5),
        "experts' weights": experts(5, None, 3),
    },
}


def save_mixture(folder, kind="qwen3_moe", blocks=8):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "initializer_range": 0.125, "head_dim": 16}
    sizes |= {"moe_intermediate_size": 32, "num_local_experts": 16, "num_experts_per_tok": 4}
    return save_model(folder, kind, num_hidden_layers=blocks, **sizes)


def save_deep(folder, blocks=32, width=64):
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "initializer_range": width**-0.5}
    return save_model(folder, num_hidden_layers=blocks, attention_bias=True, **sizes)


MODELS = {
    "deep": save_deep,
    "qwen3_moe": save_mixture,
    "gpt_oss": functools.partial(save_mixture, kind="gpt_oss"),
    "smollm": lambda _: SMOLLM,
}


def subject_of(model, *settings):
    """And the plan that the start-up check chose for it in bf16."""
    with tempfile.TemporaryDirectory() as folder:
        config = tiny_config(model, folder, "model.precision=bf16", "parallel.reshard=false", *settings)
        learner, notices = load(Job(config, folder, 1, 256, False, 0, "bare", (1,)), Ranks())
    assert learner.plan.fused_blocks, notices
    parts = learner.skeleton.blocks, learner.backend, learner.placement, learner.ranks, learner.trained
    return Subject(OpenedModel(config.model), learner.model, *parts), learner.plan


def figure(trials, plan):
    trials.margins.clear()
    fault = trials.fault_in_training("", plan)
    assert not trials.raised, fault
    used = max(margin.used for margin in trials.margins)
    assert bool(fault) == (used > 1)
    return used


def sound_figure(trials, plan):
    """The check stops measuring noise once a trial passes. A close one is given all that a failure gets."""
    if (used := figure(trials, plan)) <= 0.6:
        return used
    for own in (trials.own, Results(trials.own_losses)):
        assert trials.difference("", own._replace(losses=own.losses * math.inf), own, plan.fp8_products)
    return figure(trials, plan)


def figures(send, model, tuning, seeds, parts=PARTS):
    """For each precision, the sound path's figure under each seed, and each mutation's under each factor."""
    subject, plan = subject_of(model, tuning)
    plans, mutations = {"bf16": plan, "fp8": dataclasses.replace(plan, fp8_products=True)}, MUTATIONS[tuning]
    if has_experts(subject.blocks[0]):
        plans, mutations = {"bf16": plan}, OF_EXPERTS[tuning]  # mixtures are refused in fp8
    has_biases = any(name.endswith("bias") for name in subject.trained)
    mutations = {name: one for name, one in mutations.items() if has_biases or not name.endswith("bias")}
    sound, wrong = {precision: [] for precision in plans}, {}
    for seed in range(seeds if "sound" in parts else 1):
        # The model's own results and its noise are found once, for all trials under this seed.
        trials = StartupCheck(subject, ExecutionPlan(), 256, seed).trials
        with trials.with_random_lora_b(0):
            for precision in plans:
                with _AS_ON_A_GPU if seed % 2 else contextlib.nullcontext():
                    sound[precision].append(sound_figure(trials, plans[precision]))
            send(f"sound, seed {seed}: {', '.join(f'{one} {sound[one][-1]:.2f}' for one in plans)}")
            for name, mutation in mutations.items() if seed == 0 and "wrong" in parts else ():
                cases = [(one, factor) for one in plans for factor in FACTORS[one]]
                cases = [case for case in cases if name != "fp8 product" or case[0] == "fp8"]
                for precision, factor in cases:
                    with mutation(factor):
                        wrong[name, precision, factor] = figure(trials, plans[precision])
                send(f"{name}: {', '.join(f'{p} x{f} {wrong[name, p, f]:.2f}' for p, f in cases)}")
    return sound, wrong


def missed(wrong):
    return [
        (name, precision, factor)
        for (name, precision, factor), used in wrong.items()
        if max(used, wrong.get((name, "bf16", factor), 0)) <= 1
    ]


# No trial changes a large weight, and a CPU would spend most of each on converting those again.


def widened_once(tensor):
    whole = tensor if tensor._base is None else tensor._base
    if not isinstance(whole, nn.Parameter) or whole.numel() < 100_000:
        return tensor.float()
    if "wide" not in vars(whole):
        whole.wide = whole.detach().float()
    start = tensor.storage_offset() - whole.storage_offset()
    return whole.wide.as_strided(tensor.shape, tensor.stride(), start)


def product_with_kept_weights(rows, layer, matrix, *, of_gradient):
    if "held_in_fp8" not in vars(layer):
        both = fp8._forward_weight(matrix), fp8._backward_weight(matrix)
        vars(layer)["held_in_fp8"] = [one._replace(values=one.values.float()) for one in both]
    return _PRODUCT(rows, layer, matrix, of_gradient=of_gradient)


def main(words):
    if unknown := set(words) - {*MODELS, *MUTATIONS, *PARTS}:
        sys.exit(f"{min(unknown)} is not among the choices.\n\n{__doc__}")
    names, tunings, parts = (
        [one for one in all if one in words] or all for all in (MODELS, MUTATIONS, PARTS)
    )
    # On any CPU, each product then has factors in bf16 and is rounded once, as on a GPU.
    widen_products(widened_once)
    cpu.cpu_is_faster_in_bf16, fp8.product = lambda: True, product_with_kept_weights
    faults, show = [], functools.partial(print, " ", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            model = MODELS[name](Path(folder, name))
            for tuning in tunings:
                print(f"\n{name}, {tuning}")
                [(sound, wrong)] = in_this_process(1, figures, model, tuning, 10, parts, on_message=show)
                faults += [f"{name}, {tuning}: {case} passes" for case in missed(wrong)]
                faults += [f"{name}, {tuning}: sound {one} fails" for one in sound if max(sound[one]) > 1]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main(sys.argv[1:])
