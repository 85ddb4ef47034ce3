"""The YAML of TRL's command line. It does not say which command it is for, so its keys must."""

from typing import Any

from rayft.importing import training_arguments as common
from rayft.importing.sources import set_sources, sources_of
from rayft.importing.translation import Keys, Translation

_SUPERVISED_LOSSES = ("nll", "chunked_nll", "dft")
_OTHER_TASKS = {
    "reward_funcs": "reinforcement learning",
    "num_generations": "reinforcement learning",
    "reward_model_name_or_path": "reinforcement learning",
    "center_rewards_coefficient": "reward models",
}


def translate(work: Translation, command: str | None) -> None:
    keys = work.keys
    for key, what in _OTHER_TASKS.items():
        if key in keys.left:
            work.lacks(key, keys.left[key], what)
    common.place(work)
    work.carry("model_name_or_path", "model.name")
    work.carry("model_revision", "model.revision")
    work.carry("chat_template_path", "model.chat_template")
    common.precision(work)
    _adapter(work)
    is_supervised = _objective(work, command) == "sft"
    _data(work, is_supervised)
    common.batch(
        work,
        keys.take("per_device_train_batch_size", int, 8),
        keys.take("gradient_accumulation_steps", int, 1),
    )
    common.packing(work, "packing")
    common.duration(work, "num_train_epochs", 3)
    common.optimizer(work, "optim", 2e-5 if is_supervised else 1e-6)
    common.schedule(work, "lr_scheduler_type", "linear")
    common.intervals(work)
    common.reporting(work, "huggingface")


def _adapter(work: Translation) -> None:
    keys = work.keys
    if keys.take("use_peft", bool):
        work.carry("lora_r", "lora.r", int, 16)
        work.carry("lora_alpha", "lora.alpha", float, 32)
        work.carry("lora_dropout", "lora.dropout", float, 0.05)
        modules = keys.take_list("lora_target_modules")
        targets = "all-linear" if modules == ["all-linear"] else modules or ["q_proj", "v_proj"]
        work.set("lora.targets", targets, "" if modules else "PEFT's usual ones")
        common.experts(work, keys.take_list("lora_target_parameters"))
        work.set("lora.train_modules", keys.take_list("lora_modules_to_save"))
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
    if not command and (loss == "kto" or keys.left.keys() & {"desirable_weight", "undesirable_weight"}):
        command = "kto"
    elif not command:
        command = "dpo" if "beta" in keys.left or loss not in ("", *_SUPERVISED_LOSSES) else "sft"
    if command == "sft":
        work.set("objective.name", "sft", remark)
        if loss == "dft":
            work.differs("loss_type", loss, "rayft uses the plain cross-entropy.")
        return command
    common.preference(work, "loss_type", loss or command)
    work.remarks["objective.name"] = remark
    names = ("beta", "label_smoothing", "desirable_weight", "undesirable_weight")
    common.objective_settings(work, {**dict(zip(names, names, strict=True)), "sft_weight": "rpo_alpha"})
    return command


def _data(work: Translation, is_supervised: bool) -> None:
    keys = work.keys
    text = keys.take("dataset_text_field", str, "text")
    columns = {} if text == "text" else {"text": text}
    datasets = [
        Keys(one, f"datasets[{index}].") for index, one in enumerate(keys.take("datasets", list[Any], []))
    ]
    test_split = keys.take("dataset_test_split", str, "test")
    if not datasets:
        named = {"path": keys.take("dataset_name"), "name": keys.take("dataset_config")}
        datasets = [Keys({**named, "split": keys.take("dataset_train_split")}, "dataset_name.")]
        if keys.left.get("eval_strategy", "no") != "no":
            set_sources(work, "data.eval", sources_of(work, Keys({**named, "split": test_split}), columns))
    set_sources(
        work, "data.train", [one for dataset in datasets for one in sources_of(work, dataset, columns)]
    )
    for dataset in datasets:
        work.leave(dataset)
    common.held_out(work, "test_split_size")
    work.carry(
        "max_seq_length" if "max_seq_length" in keys.left else "max_length", "data.max_length", int, 1024
    )
    if not is_supervised or keys.take("assistant_only_loss", bool):
        return
    if (only_completion := keys.take("completion_only_loss", bool)) is False:
        work.set("data.train_on", "all")
    elif not only_completion:
        how = "On rows of messages TRL then trains on every turn. Here that is data.train_on=all."
        work.differs("assistant_only_loss", False, how)
