"""The yardstick: transformers and PEFT in one process, one example at a time."""

import math

import peft
import pytest
import torch
import transformers

from tests.support.ranks import batch_of


def load_model(folder, **options):
    """As the class that its config names."""
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    return kind.from_pretrained(folder, **{"dtype": torch.float32, "attn_implementation": "eager", **options})


def with_adapter(model, folder, **settings):
    """Give the model a stock adapter and save it, so that rayft can start from the same values."""
    torch.manual_seed(1)
    settings = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear", **settings}
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings))
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:  # at zero, the first step would not test A's gradient
                parameter.normal_(std=0.02)
    adapted.save_pretrained(folder)
    return adapted


def logits_and_targets(model, row):
    ids, labels = torch.tensor([row["input_ids"]]), torch.tensor([row["labels"]])
    if model.config.is_encoder_decoder:
        shift = getattr(model, "prepare_decoder_input_ids_from_labels", lambda _: None)  # as collators do
        logits = model(input_ids=ids, labels=labels.clone(), decoder_input_ids=shift(labels.clone())).logits[
            0
        ]
        targets = labels[0]
    else:
        more = {name: torch.tensor(values) for name, values in row.get("inputs", {}).items()}
        logits, targets = model(input_ids=ids, **more, use_cache=False).logits[0, :-1], labels[0, 1:]
    return logits, targets


def summed_loss(model, row):
    logits, targets = logits_and_targets(model, row)
    return torch.nn.functional.cross_entropy(logits.float(), targets, reduction="sum"), int(
        (targets != -100).sum()
    )


@torch.no_grad()
def mean_loss(model, rows):
    sums, counts = zip(*(summed_loss(model.eval(), row) for row in rows), strict=True)
    return float(sum(sums)) / sum(counts)


@torch.no_grad()
def token_accuracy(model, rows):
    pairs = [logits_and_targets(model.eval(), row) for row in rows]
    hits = torch.cat([(logits.argmax(dim=1) == targets)[targets != -100] for logits, targets in pairs])
    return hits.double().mean().item()


def train_plainly(model, rows, config, groups=None):
    """`groups` are the optimizer's, if its parameters are not all treated alike."""
    settings, batch_size = config.optimizer, config.train.batch_size
    per_epoch = math.ceil(len(rows) / batch_size)
    total = config.train.max_steps or per_epoch * config.train.epochs
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(
        groups or weights, settings.lr, settings.betas, settings.eps, settings.weight_decay
    )
    if settings.schedule == "step":
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, per_epoch, settings.step_decay)
    else:
        kind = {"constant": "constant_with_warmup"}.get(settings.schedule, settings.schedule)
        schedule = transformers.get_scheduler(kind, optimizer, settings.warmup_steps, total)
    steps = []
    for step in range(1, total + 1):
        sums, counts = zip(
            *(summed_loss(model.train(), row) for row in batch_of(rows, batch_size, step)), strict=True
        )
        loss = sum(sums) / sum(counts)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, settings.max_grad_norm or math.inf)
        steps.append(
            {"step": step, "loss": loss.item(), "grad_norm": norm.item(), "lr": schedule.get_last_lr()[0]}
        )
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return steps


def assert_same_steps(found, expected, tolerance=1e-4, keys=("loss", "grad_norm", "lr")):
    assert found, "no step was taken"
    assert [step["step"] for step in found] == [step["step"] for step in expected]
    for key in keys:
        values, wanted = ([step[key] for step in steps] for steps in (found, expected))
        assert values == pytest.approx(wanted, rel=tolerance), f"{key}: {values}, not {wanted}"
