"""The settings that all three trainers have from transformers' TrainingArguments and PEFT."""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from rayft.importing.translation import Translation

_SCHEDULES = {name: name for name in ("constant", "linear", "cosine")} | {"constant_with_warmup": "constant"}
_PLAIN_ADAMW = re.compile(r"(paged_)?adamw_(torch(_fused|_xla|_npu_fused)?|hf|apex_fused|32bit)")
_ROUNDED_ADAMW = re.compile(
    r"(paged_|ao_)?adamw_((bnb_|torch_)?[48]bit|fp8|anyprecision)|(optimi|flash)_adamw"
)
WITH_REFERENCE = ("dpo", "ipo", "kto")


def place(work: Translation) -> None:
    folder = work.keys.take("output_dir", str, "").rstrip("/")
    parent, _, name = folder.rpartition("/")
    if re.fullmatch(r"\w[\w.+-]{0,98}\w", name):
        work.set("name", name)
        work.set("storage", parent if "://" in parent else str(PurePosixPath(folder).parent))
    else:
        work.set("storage", folder or None)
    work.carry("seed", "seed", int, 42)


def precision(work: Translation) -> None:
    bf16, fp16 = (work.keys.take(key, str, "").lower() for key in ("bf16", "fp16"))
    if work.keys.take("fp8", bool):
        work.set("model.precision", "fp8")
    elif bf16 in ("true", "yes", "full"):
        work.set("model.precision", "bf16")
    elif fp16 in ("true", "yes"):
        work.set("model.precision", "fp16")
    elif bf16 in ("false", "no"):
        work.set("model.precision", "fp32")


def batch(work: Translation, per_device: int, accumulation: int, sharing: int = 1) -> None:
    """`sharing` GPUs work on the same examples."""
    replicas = max(work.gpus // sharing, 1)
    gpus = f"{replicas} groups of {sharing} GPUs" if sharing > 1 else f"{replicas} GPU{'s' * (replicas > 1)}"
    remark = f"{per_device} a device x {accumulation} accumulated x {gpus}"
    hint = "; --gpus N gives another count" if work.gpus == 1 else ""
    work.set("train.batch_size", per_device * accumulation * replicas, remark + hint)


def packing(work: Translation, key: str, *, attends_across: bool = False) -> None:
    if work.keys.take(key, bool) and not work.settings.get("data.join_text"):
        how = (
            "There the batch counts packed sequences, each of several examples. train.batch_size counts "
            "examples: multiply it by how many fit in data.max_length for steps of the same size."
        )
        work.differs(key, True, how + " Examples see each other there, and not here." * attends_across)


def duration(work: Translation, epochs_key: str, usual_epochs: int) -> None:
    given = epochs_key in work.keys.left
    epochs, steps = work.keys.take(epochs_key, float, usual_epochs), work.keys.take("max_steps", int, -1)
    if steps > 0:
        work.set("train.max_steps", steps)
        return
    work.set("train.epochs", math.ceil(epochs), "" if given else f"the default of {epochs_key}")
    if epochs % 1:
        work.differs(epochs_key, epochs, "Rounded up. For part of an epoch, set train.max_steps.")


def _evaluates(work: Translation) -> bool:
    return bool(work.settings.keys() & {"data.eval", "data.eval_fraction"})


def intervals(work: Translation) -> None:
    """A number below 1 is a share of the run. It is left for the comments."""
    keys, evaluates = work.keys, _evaluates(work)
    by_epoch = "epoch" in (keys.left.get("eval_strategy"), keys.left.get("evaluation_strategy"))
    if evaluates and (count := keys.take("evals_per_epoch", int, int(by_epoch))):
        work.set("train.evals_per_epoch", count)
        evaluates = False  # by no count of steps
    for key, setting in (("eval_steps", "train.eval_every"), ("save_steps", "checkpoint.every_steps")):
        if str(work.keys.left.get(key)).isdecimal() and (evaluates or key == "save_steps"):
            work.set(setting, work.keys.take(key, int) or None)
    work.set("checkpoint.keep", work.keys.take("save_total_limit", int) or None)


def patience(work: Translation, key: str) -> None:
    """Call it after `intervals`."""
    if not (count := work.keys.take(key, int)):
        return
    if not work.settings.keys() & {"train.eval_every", "train.evals_per_epoch"}:
        work.differs(key, count, "It needs evaluation data and train.eval_every. Then set train.patience.")
        return
    work.set("train.patience", count, "when it runs out, the result is the best step")


def samples(work: Translation, key: str) -> None:
    """Call it once the data is set."""
    settings = work.settings
    if not (_evaluates(work) and (count := work.keys.take(key, int))):
        return
    given = settings.get("data.eval", settings.get("data.train"))
    sources = given if isinstance(given, list) else [given]
    is_text = all(isinstance(source, dict) and "text" in source.get("columns", ()) for source in sources)
    if is_text or settings.get("data.join_text") or settings.get("data.train_on") == "all":
        work.differs(key, count, "Left out: train.eval_samples needs prompts, and every token is a target.")
    else:
        work.set("train.eval_samples", count)


def lora_plus(work: Translation) -> None:
    if work.has_adapter:
        work.carry("loraplus_lr_ratio", "optimizer.lora_b_lr_factor", float)


def reporting(work: Translation, usual_project: str) -> None:
    services = work.keys.take_list("report_to")
    work.set(
        "wandb.project", usual_project if "wandb" in services else None, "or the one in your WANDB_PROJECT"
    )
    work.set("tensorboard", "tensorboard" in services or None)


def held_out(work: Translation, key: str) -> None:
    size = work.keys.take(key, float, 0)
    if size >= 1:
        work.differs(key, int(size), "Nothing is held out. Give the share as data.eval_fraction.")
    elif size and "data.eval" not in work.settings:
        work.set("data.eval_fraction", size, "of whole prompts, and other ones than there")


def optimizer(work: Translation, key: str, usual_rate: float | None, switches: Iterable[str] = ()) -> None:
    """`switches` are the keys that turn on another optimizer, whatever `key` says."""
    keys = work.keys
    work.carry("max_grad_norm", "optimizer.max_grad_norm", float)
    _deepspeed(work)
    name = keys.take(key, str, "adamw_torch")
    others: dict[str, Any] = {switch: True for switch in switches if keys.take(switch, bool)}
    if _ROUNDED_ADAMW.fullmatch(name):
        work.differs(key, name, "rayft's AdamW keeps its state in 32 bits, sharded over the workers.")
    elif not _PLAIN_ADAMW.fullmatch(name):
        others[key] = name
    for other, value in others.items():
        how = (
            "rayft trains with AdamW. Another optimizer's learning rate, betas, epsilon and weight decay do "
            "not suit it, so they are left out, and rayft's defaults apply."
        )
        work.differs(other, value, how)
    if not others:
        _adamw(work, usual_rate)


def _deepspeed(work: Translation) -> None:
    """Its config can replace the trainer's optimizer, schedule and clipping. If not, the key is left."""
    if not (given := work.keys.left.get("deepspeed")):
        return
    try:
        settings = dict(given if isinstance(given, dict) else json.loads(Path(given).read_bytes()))
    except (OSError, ValueError, TypeError):
        how = "It cannot be read from here. An optimizer, schedule or clipping in it is not carried over."
    else:
        own = [key for key in ("optimizer", "scheduler") if key in settings]
        own += ["gradient_clipping"] * (settings.get("gradient_clipping", "auto") != "auto")
        if not own:
            return
        how = f"What it sets as {' and '.join(own)} is not carried over. Compare that with `optimizer` above."
    work.differs("deepspeed", work.keys.left.pop("deepspeed"), how)


def _adamw(work: Translation, usual_rate: float | None) -> None:
    keys = work.keys
    work.carry("learning_rate", "optimizer.lr", float, usual_rate)
    if keys.left.keys() & {"adam_beta1", "adam_beta2"}:
        work.set(
            "optimizer.betas", [keys.take("adam_beta1", float, 0.9), keys.take("adam_beta2", float, 0.999)]
        )
    work.carry("adam_epsilon", "optimizer.eps", float)
    if decay := keys.take("weight_decay", float):
        work.set("optimizer.weight_decay", decay)
        if not work.has_adapter or "lora.train_modules" in work.settings:
            work.set("optimizer.decay_norms_and_biases", False, "as in transformers' Trainer")


def schedule(work: Translation, key: str, usual: str) -> bool:
    """Returns whether it has a warm-up, which transformers' constant schedule does not."""
    given = key in work.keys.left
    name = work.keys.take(key, str, usual)
    nearest = _SCHEDULES.get(name, "cosine")
    work.set("optimizer.schedule", nearest, "" if given else f"the default of {key}")
    if name not in _SCHEDULES:
        work.differs(key, name, "rayft has no such schedule, so this is cosine.")
    return bool(name != "constant")


def warmup(work: Translation) -> None:
    ratio = work.keys.take("warmup_ratio", float, 0.0)
    length = work.keys.take("warmup_steps", float) or ratio
    if length >= 1:
        work.set("optimizer.warmup_steps", int(length))
    elif length:
        work.set("optimizer.warmup_fraction", length)


def lora_dropout(work: Translation, usual: float | None = None, *, in_preferences: bool = False) -> None:
    """Call it once the objective is set."""
    if work.objective == "sft" or in_preferences:
        work.carry("lora_dropout", "lora.dropout", float, usual)
    elif work.keys.take("lora_dropout", float):
        work.remarks["lora.r"] = "no dropout, which preference training switches off there too"


def prior_adapter(work: Translation, folder: str | None) -> None:
    """Call it after the other LoRA settings, which the adapter's own replace in every trainer."""
    if folder:
        for name in ("r", "alpha", "targets", "experts", "rslora", "dora"):
            work.settings.pop(f"lora.{name}", None)
        work.set("lora.init_from", folder, "it brings its rank, scale and targets; there, its dropout too")


def trained_embeddings(work: Translation) -> list[str]:
    """The embeddings and heads that are trained in full beside an adapter."""
    names = work.settings.get("lora.train_modules", ())
    return [
        name for name in names if name.endswith(("embed_tokens", "embed_in", "embed_out", "wte", "lm_head"))
    ]


def tied_embeddings(work: Translation, key: str, names: list[str]) -> None:
    if names:
        how = (
            "If the model ties its embeddings to its head, PEFT unties them and trains a copy of each that "
            "is named. rayft trains them as one matrix."
        )
        work.differs(key, names, how)


def quantization(work: Translation, key: str, bits: int | None) -> None:
    if bits == 4 and work.has_adapter:
        work.set("lora.quantize_base", "nf4")
    elif bits:
        work.differs(key, bits, "The base stays unquantized. lora.quantize_base=nf4 keeps it in 4 bits.")


def targets(work: Translation, modules: list[str], parameters: list[str]) -> None:
    """PEFT adapts a mixture's fused experts when they are named as parameters."""
    experts = [name for name in parameters if "experts" in name]
    if others := [name for name in parameters if name not in experts]:
        work.differs("lora_target_parameters", others, "Of bare parameters, rayft adapts only experts.")
    if modules == ["all-linear"]:
        work.set("lora.targets", "all-linear")
        remark = "" if experts else "true also adapts the experts, if the model is a mixture"
        work.set("lora.experts", bool(experts), remark)
    elif modules or experts:
        work.set("lora.targets", modules + experts)
    else:
        work.set("lora.targets", ["q_proj", "v_proj"], "PEFT's choice for Llama and most like it")


def preference(work: Translation, key: str, loss: str) -> None:
    name = {"sigmoid": "dpo"}.get(loss, loss)
    if name in ("dpo", "ipo", "simpo", "orpo", "kto"):
        work.set("objective.name", name)
    elif name == "grpo":
        work.lacks(key, loss, "importer for this trainer's GRPO; see docs/guides/reinforcement-learning.md")
    else:
        work.lacks(key, loss, "such objective; it has sft, dpo, ipo, simpo, orpo, kto, grpo and distill")
    if name == "kto":
        how = "rayft estimates the KL term over the whole step, and from other mismatched answers."
        work.differs(key, loss, how)


def objective_settings(work: Translation, keys: dict[str, str]) -> None:
    """`keys` gives the other trainer's name for each. Those that the objective ignores are left."""
    users = {"gamma": ["simpo"], "label_smoothing": ["dpo"]}
    users |= {"desirable_weight": ["kto"], "undesirable_weight": ["kto"]}
    for setting, key in keys.items():
        if work.objective != "sft" and work.objective in users.get(setting, [work.objective]):
            work.carry(key, f"objective.{setting}", float, 0.1 if setting == "beta" else None)


def trl_label_smoothing(work: Translation, key: str) -> None:
    """axolotl's DPO is TRL's too."""
    if work.objective == "dpo" and (share := work.keys.take(key, float)):
        how = (
            "Left out: in TRL 1.x the sigmoid loss ignores it. Up to 0.28 it used it, and for that set "
            f"objective.label_smoothing={share}."
        )
        work.differs(key, share, how)


def trl_plain_strings(work: Translation, key: str, value: Any) -> None:
    how = (
        "If its prompts and answers are strings and not messages, TRL joins them with no chat template, "
        "and rayft applies one. To join them, write the source as {path: ..., template: false}."
    )
    work.differs(key, value, how)
