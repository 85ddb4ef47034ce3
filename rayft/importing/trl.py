"""The YAML of TRL's command line. It does not say which command it is for, so its keys must."""

from typing import Any

from rayft.errors import ConfigError
from rayft.importing import training_arguments as common
from rayft.importing.translation import Keys, Translation, set_sources, sources_of

_SUPERVISED_LOSSES = ("nll", "chunked_nll", "dft")
_OTHER_TASKS = {
    "reward_model_name_or_path": "reward models; call yours from a function in `rewards`",
    "center_rewards_coefficient": "reward models",
}
_TRLS_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
_REWARD_SCALES = {"true": "group", "group": "group", "batch": "step", "false": "none", "none": "none"}


def translate(work: Translation, command: str | None) -> None:
    keys = work.keys
    for key, what in _OTHER_TASKS.items():
        if key in keys.left:
            work.lacks(key, keys.left[key], what)
    common.place(work)
    work.carry("model_name_or_path", "model.name")
    work.carry("model_revision", "model.revision")
    _template(work)
    common.precision(work)
    command = _objective(work, command)
    is_supervised, samples = command == "sft", command in ("grpo", "distillation")
    _adapter(work, samples)
    _data(work, is_supervised, samples)
    accumulation = keys.take("gradient_accumulation_steps", int, 1)
    common.batch(work, keys.take("per_device_train_batch_size", int, 8), accumulation)
    if samples:
        _sampling(work, accumulation)
    common.packing(work, "packing")
    common.duration(work, "num_train_epochs", 3)
    common.optimizer(work, "optim", 2e-5 if is_supervised else 1e-6)
    if common.schedule(work, "lr_scheduler_type", "linear"):
        common.warmup(work)
    if weight := keys.take("router_aux_loss_coef", float, None if samples else 0.001):
        how = "For a mixture of experts TRL adds this much of the router's loss, and rayft none."
        work.differs("router_aux_loss_coef", weight, how)
    common.intervals(work)
    common.reporting(work, "huggingface")


def _template(work: Translation) -> None:
    path = work.keys.take("chat_template_path", str, "")
    if path.endswith((".jinja", ".j2")):
        work.set("model.chat_template", path)
    elif path:
        how = (
            "rayft uses the model's own. Give that model's template file as model.chat_template, and its "
            "special tokens as model.add_tokens."
        )
        work.differs("chat_template_path", path, how)


def _adapter(work: Translation, samples: bool) -> None:
    keys = work.keys
    if keys.take("use_peft", bool):
        work.carry("lora_r", "lora.r", int, 16)
        work.carry("lora_alpha", "lora.alpha", float, 32)
        has_dropout = not keys.take("disable_dropout", bool, not samples)
        if not samples:
            common.lora_dropout(work, 0.05, in_preferences=has_dropout)
        elif (share := keys.take("lora_dropout", float, 0.05)) and has_dropout:
            work.differs(
                "lora_dropout", share, "Left out, so that the model that trains is the one that samples."
            )
        common.targets(work, keys.take_list("lora_target_modules"), keys.take_list("lora_target_parameters"))
        work.set("lora.train_modules", keys.take_list("lora_modules_to_save"))
        common.tied_embeddings(work, "lora_modules_to_save", common.trained_embeddings(work))
        work.carry("use_rslora", "lora.rslora", bool)
        work.carry("use_dora", "lora.dora", bool)
    else:
        work.settings["lora"] = None
    common.quantization(work, "load_in_4bit", 4 if keys.take("load_in_4bit", bool) else None)
    common.quantization(work, "load_in_8bit", 8 if keys.take("load_in_8bit", bool) else None)


def _objective(work: Translation, command: str | None) -> str:
    keys = work.keys
    loss = "+".join(keys.take_list("loss_type"))
    remark = "" if command else "guessed from the keys; --trl-command says which"
    if not command and "teacher_model_name_or_path" in keys.left:
        command = "distillation"
    elif not command and keys.left.keys() & {"reward_funcs", "num_generations", "max_completion_length"}:
        command = "grpo"
    elif not command and (loss == "kto" or keys.left.keys() & {"desirable_weight", "undesirable_weight"}):
        command = "kto"
    elif not command:
        command = "dpo" if "beta" in keys.left or loss not in ("", *_SUPERVISED_LOSSES) else "sft"
    if command in ("grpo", "distillation"):
        work.set("objective.name", "grpo" if command == "grpo" else "distill", remark)
        _grpo(work, loss) if command == "grpo" else _distillation(work)
        return command
    if command == "sft":
        work.set("objective.name", "sft", remark)
        if loss == "dft":
            work.differs("loss_type", loss, "rayft uses the plain cross-entropy.")
        return command
    common.preference(work, "loss_type", loss or command)
    work.remarks["objective.name"] = remark
    names = ("beta", "desirable_weight", "undesirable_weight")
    common.objective_settings(work, {**dict(zip(names, names, strict=True)), "sft_weight": "rpo_alpha"})
    common.trl_label_smoothing(work, "label_smoothing")
    return command


def _grpo(work: Translation, loss: str) -> None:
    keys = work.keys
    if loss not in ("", "dapo"):
        work.differs(
            "loss_type",
            loss,
            "rayft's loss is TRL's `dapo`: the sum over the step's sampled tokens, divided by their count.",
        )
    work.set("objective.beta", keys.take("beta", float) or None)
    scale = keys.take("scale_rewards", bool | str, "group")
    work.set("objective.scale_rewards", _REWARD_SCALES.get(str(scale).lower(), scale))
    names = keys.take_list("reward_funcs")
    weights = keys.take("reward_weights", tuple[float, ...], (1.0,) * len(names))
    if len(weights) != len(names):
        raise ConfigError(f"reward_weights must have a number for each of the {len(names)} reward_funcs.")
    if not names:
        work.lacks(
            "reward_funcs", None, "GRPO without a reward function. Name yours there, as module.function"
        )
    rewards = []
    for name, weight in zip(names, weights, strict=True):
        module, _, function = (
            f"trl.rewards.{name}".rpartition(".") if name in _TRLS_REWARDS else name.rpartition(".")
        )
        if not module:
            work.lacks(
                "reward_funcs",
                name,
                "such reward function. Write it in a module, and name it as module.function",
            )
        rewards.append(
            f"{module}:{function}" if weight == 1 else {"function": f"{module}:{function}", "weight": weight}
        )
    work.set(
        "rewards", rewards, "those of trl.rewards need TRL on every node" * bool({*names} & {*_TRLS_REWARDS})
    )
    if (count := keys.take("num_iterations", int, 1)) > 1:
        work.differs("num_iterations", count, "rayft updates once on each step's samples.")


def _distillation(work: Translation) -> None:
    keys = work.keys
    teacher, revision = keys.take("teacher_model_name_or_path"), keys.take("teacher_model_revision")
    work.set("objective.teacher", f"{teacher}@{revision}" if teacher and revision else teacher)
    work.set("objective.on_policy", True)
    if (beta := keys.take("beta", float, 1.0)) != 1:
        work.differs("beta", beta, "On the student's samples rayft takes the reverse KL, which is beta: 1.")


def _sampling(work: Translation, accumulation: int) -> None:
    """Call it after the batch is set, which TRL counts in samples and rayft in prompts."""
    keys, samples = work.keys, work.settings["train.batch_size"]
    if work.objective == "grpo":
        work.carry("num_generations", "sampling.per_prompt", int, 8)
        per_prompt = max(1, work.settings["sampling.per_prompt"])
        if samples % per_prompt:
            how = f"A step of {samples} samples holds no whole number of groups. Check --gpus."
            work.differs("num_generations", per_prompt, how)
        remark = f"prompts with {per_prompt} samples each, from {work.remarks['train.batch_size']}"
        work.set("train.batch_size", max(1, samples // per_prompt), remark)
    for key, usual in (("steps_per_generation", accumulation), ("generation_batch_size", samples)):
        if (given := keys.take(key, int, usual)) != usual:
            work.differs(key, given, "rayft samples for one update at a time.")
    work.carry("max_completion_length", "sampling.max_tokens", int)
    work.carry("temperature", "sampling.temperature", float)
    work.carry("chat_template_kwargs", "model.template_arguments", dict[str, Any])
    work.set("data.shuffle", None if keys.take("shuffle_dataset", bool, True) else False)


def _data(work: Translation, is_supervised: bool, samples: bool) -> None:
    keys = work.keys
    text = keys.take("dataset_text_field", str, "text")
    columns = {} if text == "text" else {"text": text}
    datasets = [
        Keys(one, f"datasets[{index}].") for index, one in enumerate(keys.take("datasets", list[Any], []))
    ]
    test_split = keys.take("dataset_test_split", str, "test")
    if datasets:
        common.held_out(work, "test_split_size")
    else:
        named = {"path": keys.take("dataset_name"), "name": keys.take("dataset_config")}
        datasets = [Keys({**named, "split": keys.take("dataset_train_split")}, "dataset_name.")]
        if keys.left.get("eval_strategy", "no") != "no":
            set_sources(work, "data.eval", sources_of(work, Keys({**named, "split": test_split}), columns))
    sources = [one for dataset in datasets for one in sources_of(work, dataset, columns)]
    set_sources(work, "data.train", sources)
    for dataset in datasets:
        work.leave(dataset)
    if not samples:
        _length(work)
    order = keys.left.get("train_sampling_strategy", "sequential" if work.objective == "kto" else "random")
    if order in ("sequential", "random"):
        keys.take("train_sampling_strategy")
    if order == "sequential":
        work.set("data.shuffle", False, "as train_sampling_strategy says, or by default under kto")
    if is_supervised and keys.take("assistant_only_loss", bool):
        return  # which needs messages
    if not columns:
        common.trl_plain_strings(work, "dataset", ", ".join(str(source["path"]) for source in sources))
    if is_supervised and keys.take("completion_only_loss", bool) is False:
        work.set("data.train_on", "all")
    elif is_supervised and not columns:
        how = "On rows of messages TRL then trains on every turn. Here that is data.train_on=all."
        work.differs("assistant_only_loss", False, how)


def _length(work: Translation) -> None:
    key = "max_seq_length" if "max_seq_length" in {*work.keys.left, *work.keys.nulls} else "max_length"
    if key in work.keys.nulls:
        work.settings["data.max_length"] = None
        work.remarks["data.max_length"] = "the model's context; a longer example is left out"
    else:
        work.carry(key, "data.max_length", int, 1024)
        work.set("data.too_long", "cut")
