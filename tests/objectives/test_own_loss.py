"""`objective.loss`, and `parallel.in_process`, in which one debugs it."""

import bdb
import copy
import re
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch

import rayft
from rayft.objectives.choice import check_objective
from rayft.run.inputs.functions import checked_loss
from tests.objectives.plain import pair_rows
from tests.run.conftest import Workshop
from tests.support.bare_driver import train_without_ray
from tests.support.plain_loop import assert_same_steps, load_model, logits_and_targets, with_adapter
from tests.support.ranks import batch_of, train_bare
from tests.support.tiny import tiny_config, tiny_settings, token_rows

EXAMPLES = Path(__file__).parents[2] / "examples" / "losses.py"
PLAIN = ["optimizer.schedule=constant", "data.shuffle=false", "train.max_steps=5"]
FULL_RATE = 3e-4  # at LoRA's, full tuning of the tiny model is chaotic
IN_PROCESS = "parallel.in_process=true"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    shop = Workshop(tmp_path_factory.mktemp("shop"))
    shop.adapted = with_adapter(load_model(shop.base), shop.folder / "prior")
    return shop


def target_logprobs(model, row):
    logits, targets = logits_and_targets(model, row)
    return logits.log_softmax(dim=1)[targets != -100].gather(1, targets[targets != -100][:, None])[:, 0]


def plain_focal(model, _, batch):
    probabilities = torch.cat([target_logprobs(model, row) for row in batch]).exp()
    return -((1 - probabilities).square() * probabilities.log()).mean()


def plain_hinge(model, reference, batch):
    def gain(row):
        return target_logprobs(model, row).sum() - target_logprobs(reference, row).sum().detach()

    return torch.stack(
        [torch.relu(1 - (gain(row["chosen"]) - gain(row["rejected"])) / 10) for row in batch]
    ).mean()


def train_by_hand(model, rows, step_loss, lr=3e-3):
    model, reference, steps = copy.deepcopy(model), copy.deepcopy(model), []
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr, eps=1e-6, weight_decay=0)
    for step in range(1, 6):
        (loss := step_loss(model, reference, batch_of(rows, 4, step))).backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, 1.0)
        steps.append({"step": step, "loss": loss.item(), "grad_norm": norm.item(), "lr": lr})
        optimizer.step()
        optimizer.zero_grad()
    return steps


@pytest.mark.parametrize(
    ("loss", "layout", "workers"),
    [
        ("focal", IN_PROCESS, 1),
        ("focal", "parallel.strategy=zero3", 1),
        ("focal", "parallel.reshard=true", 3),
        ("hinge", IN_PROCESS, 1),
        ("hinge", "parallel.strategy=zero3", 3),
        ("hinge", "parallel.sequence=2", 2),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("focal", "parallel.strategy=zero3", 3),
                ("focal", "parallel.reshard=true", 1),
                ("hinge", "parallel.strategy=zero3", 1),
                ("hinge", "parallel.reshard=true", 1),
                ("hinge", "parallel.reshard=true", 3),
            ]
        ),
    ],
)
def test_the_example_losses_equal_a_plain_loop(shop, tmp_path, loss, layout, workers):
    settings = [*tiny_settings(shop.base, tmp_path, shop.rows), *PLAIN, layout]
    settings += [f"lora.init_from={shop.folder}/prior", f"objective.loss={EXAMPLES}:{loss}"]
    steps = train_without_ray(*settings, *shop.dpo * (loss == "hinge"), workers=workers)[1]
    rows, by_hand = (token_rows(12), plain_focal) if loss == "focal" else (pair_rows(12), plain_hinge)
    assert_same_steps(steps, train_by_hand(shop.adapted, rows, by_hand))
    assert loss == "focal" or (steps[0]["past_the_margin"], steps[-1]["past_the_margin"] > 0) == (0, True)


@pytest.mark.slow
def test_each_target_has_its_own_id_and_reference_with_a_trained_head(shop, tmp_path):
    def odd_ones(chosen, rejected):
        ratios = chosen.logprobs - chosen.reference_logprobs
        return -(chosen.logprobs * (chosen.target_ids % 2)).sum() + ratios.square().sum()

    def by_hand(model, reference, batch):
        losses = []
        for row in (pair["chosen"] for pair in batch):
            logprobs, is_odd = target_logprobs(model, row), [one % 2 for one in row["labels"] if one >= 0]
            ratios = logprobs - target_logprobs(reference, row).detach()
            losses.append(ratios.square().sum() - logprobs @ torch.tensor(is_odd).float())
        return torch.stack(losses).mean()

    settings = [*tiny_settings(shop.base, tmp_path), *PLAIN, *shop.dpo, IN_PROCESS, "lora=null"]
    config = rayft.load_config(None, [*settings, f"optimizer.lr={FULL_RATE}"])
    steps = []
    objective = rayft.ObjectiveConfig(name="dpo", loss=odd_ones)
    rayft.train(rayft.Config(**vars(config) | {"objective": objective}), on_step=steps.append)
    assert_same_steps(steps, train_by_hand(load_model(shop.base), pair_rows(12), by_hand, FULL_RATE))


def test_a_targets_weight_multiplies_its_loss(shop, tmp_path):
    rows = token_rows(12)
    for row in rows:
        row["weights"] = [(at % 3) / 2 for at, label in enumerate(row["labels"][1:]) if label >= 0]

    def by_hand(model, _, batch):
        return -torch.cat(
            [target_logprobs(model, row) * torch.tensor(row["weights"]) for row in batch]
        ).mean()

    config = tiny_config(
        shop.base, tmp_path, *PLAIN, "lora=null", f"optimizer.lr={FULL_RATE}", "parallel.sequence=2"
    )
    assert_same_steps(
        train_bare(config, rows, 2).steps, train_by_hand(load_model(shop.base), rows, by_hand, FULL_RATE)
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("-sequence.logprobs", r"losses\.py:2\) returns a `loss` of shape \[5\]"),
        ("-sequence.logprobs.sum().item()", "without a gradient"),
        ("None", "returns NoneType"),
        ("__import__('sys').exit()", r"raised SystemExit.*\n.*losses\.py:3"),
        ("{'sum': sequence.logprobs.sum()}", "without `loss`"),
        ("{'loss': sequence.logprobs.sum(), 'lr': 1}", "named 'lr'"),
        ("sequence.logprobs.log().sum()", "not finite"),
        ("(sequence.logprobs * torch.rand(5)).sum()", "two results"),
        ("sequence.reference_logprobs.sum()", r"losses\.py:3: return sequence\.reference_logprobs"),
    ],
)
def test_a_loss_that_could_not_train_is_refused_before_anything_is_written(shop, tmp_path, body, message):
    (tmp_path / "losses.py").write_text(f"import torch\ndef mine(sequence):\n    return {body}\n")
    with pytest.raises(rayft.InputError, match=message):
        shop.train("refused", f"objective.loss={tmp_path}/losses.py:mine")
    assert not (shop.runs / "refused").exists()


def test_its_code_is_part_of_the_run_and_a_breakpoint_stops_in_the_calling_thread(
    shop, tmp_path, monkeypatch
):
    file, stops = tmp_path / "losses.py", []
    code = "POWER = 2\ndef mine(sequence):\n    return sequence.logprobs.abs().pow(POWER).sum()\n"
    settings = [f"objective.loss={file}:mine", f"data.eval={shop.rows}"]
    file.write_text(code)
    unbroken = shop.train("unbroken", *settings)
    shop.train("debugged", *settings, "train.stop_after_step=1")
    for changed in (code.replace("= 2", "= 3"), code.replace("abs()", "neg()")):
        file.write_text(changed)
        with pytest.raises(rayft.InputError, match=r"objective\.loss: its content has changed"):
            shop.train("debugged", *settings)
        with pytest.raises(rayft.InputError, match="not the loss that the run began with"):
            rayft.evaluate(shop.runs / "unbroken", [IN_PROCESS])

    file.write_text(code.replace("    return", "    breakpoint()  # here\n    return"))
    monkeypatch.setattr(sys, "breakpointhook", mock.Mock(side_effect=bdb.BdbQuit))  # pdb's `quit`
    with pytest.raises(rayft.Interrupted):
        shop.train("debugged", *settings, IN_PROCESS)
    assert rayft.status(shop.runs / "debugged").state == "interrupted"
    monkeypatch.setattr(
        sys, "breakpointhook", lambda: stops.append((threading.current_thread(), sys._getframe(1).f_locals))
    )
    shop.train("debugged", *settings, IN_PROCESS, "train.stop_after_step=2")
    assert {thread for thread, _ in stops} == {threading.current_thread()}
    assert stops[0][1]["sequence"].logprobs.requires_grad and stops[0][1]["sequence"].target_ids.min() >= 7
    scores = rayft.evaluate(shop.runs / "unbroken", [IN_PROCESS]).trained
    assert scores.loss == pytest.approx(unbroken[-1]["eval_loss"], rel=1e-5)

    stops.clear()  # on workers it would wait for a debugger
    assert_same_steps(shop.train("debugged", *settings), unbroken)
    assert not stops


_WITH_HELPERS = """
import functools, torch
RARE, TABLE, UNUSED = {100, 101}, torch.tensor([1.0, 4.0]), 7
@functools.cache
def boost(factor=2.5):
    return factor
class Weights:
    def __init__(self, floor):
        self.floor = floor
    def __call__(self, ids):
        return TABLE[(ids > self.floor).long()] + sum(boost() * (ids == one) for one in RARE)
weights = Weights(50)
def mine(sequence):
    return -(sequence.logprobs * weights(sequence.target_ids)).sum()
"""


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        *((old, new, False) for old, new in [("101", "102"), ("4.0", "5.0"), ("2.5", "3"), ("50", "60")]),
        ("ids > self", "ids >= self", False),
        (", 7", ", 8", True),
        (
            "    return -",
            "    'Why.'\n    if UNUSED > 9:\n        print(1); breakpoint()\n    return -",
            True,
        ),
    ],
)
def test_helpers_and_constants_count_where_the_made_up_example_hides_them(tmp_path, old, new, is_same):
    digests = set()
    for number, code in enumerate([_WITH_HELPERS, _WITH_HELPERS.replace(old, new)]):
        (file := tmp_path / f"losses{number}.py").write_text(code)
        digests.add(checked_loss(tiny_config("unused", tmp_path, f"objective.loss={file}:mine"))[1])
    assert len(digests) == (1 if is_same else 2)


def test_a_setting_of_the_replaced_formula_is_refused(tmp_path):
    settings = ["objective.name=dpo", f"objective.loss={EXAMPLES}:hinge", "objective.sft_weight=1"]
    check_objective(tiny_config("unused", tmp_path, *settings, "objective.label_smoothing=0.0"))
    with pytest.raises(rayft.InputError, match=r"set objective\.label_smoothing=0\.0"):
        check_objective(tiny_config("unused", tmp_path, *settings, "objective.label_smoothing=0.1"))


def test_an_error_on_a_real_example_names_the_users_line_and_keeps_the_run(shop, tmp_path):
    file = tmp_path / "losses.py"
    file.write_text(
        "def mine(sequence):\n    assert sequence.target_ids.max() < 5\n    return sequence.logprobs.sum()\n"
    )
    with pytest.raises(
        rayft.InputError, match=re.escape("losses.py:2: assert sequence.target_ids.max() < 5")
    ):
        shop.train("failing", f"objective.loss={file}:mine", IN_PROCESS)
    assert rayft.status(shop.runs / "failing").state == "failed"
