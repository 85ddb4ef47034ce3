"""`rayft import`: from another trainer's file to the text of a config."""

import dataclasses
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rayft.config.loading import as_yaml, read_yaml_file
from rayft.config.sections import Config
from rayft.config.validation import trainer_of, validated
from rayft.errors import ConfigError
from rayft.importing import axolotl, llama_factory, trl
from rayft.importing.translation import Keys, Translation, shown
from rayft.text import printable, without_secrets

_WIDTH = 110
_SECTIONS = [field.name for field in dataclasses.fields(Config)]

_NOT_NEEDED = {
    "rayft chooses kernels and memory settings itself; see `parallel` and `rayft plan`": (
        r"attn_implementation|(flash|sdp|flex|xformers|eager)_(attn|attention|optimum)\w*|fused_attn_kernel"
        r"|liger_\w+|use_liger_kernel|enable_liger_kernel|cut_cross_entropy|lora_\w+_kernel|use_unsloth\w*"
        r"|use_(\w+_)?kernels|use_(scatter|sonic)moe|experts_implementation|tiled_mlp|torch_compile\w*|tf32"
        r"|(disable_)?gradient_checkpointing(_kwargs)?|use_reentrant_gc|activation_offloading|low_cpu_mem_usage"
        r"|pad_to_(sequence_len|multiple_of)|padding_free|eval_(sample_)?packing|(per_device_)?eval_batch_size"
        r"|experimental_skip_move_to_device|device_map|precompute_ref_\w+|fp8_(backend|enable_fsdp\w+)"
    ),
    "the result is the same on any workers; `parallel` spreads the model over them": (
        r"deepspeed|fsdp\w*|ddp\w*|dp_(shard|replicate)_size|expert_parallel_size|use_ray|ray_\w+|local_rank"
    ),
    "rayft caches tokenized data by itself": (
        r"dataset_(prepared_path|num_proc|processes)|preprocessing_\w+|dataloader_(num_workers|pin_memory"
        r"|prefetch_factor)|overwrite_cache|tokenized_path|remove_unused_columns|skip_prepare_dataset"
    ),
    "rayft logs every step; see docs/guides/tracking.md": (
        r"logging_\w+|log_level|(use_)?(wandb|swanlab|comet|tensorboard|mlflow|otel)\w*|report_to|run_name"
        r"|log_completions|num_completions_to_print|plot_loss|compute_accuracy|debug|strict|include_\w*tokens\w*"
    ),
    "rayft saves by itself, and the same command continues a run": (
        r"saves_per_epoch|save_(steps|strategy|only_model|safetensors|first_step)|overwrite_output_dir"
        r"|auto_resume_from_checkpoints"
    ),
    "rayft evaluates at the end, and as train.eval_every or train.evals_per_epoch says": (
        r"evals_per_epoch|eval(uation)?_(strategy|steps)"
    ),
    "rayft samples on its own workers, with the weights that they train": (
        r"use_vllm|vllm_(?!structured)\w+|ds3_gather_for_generation|cache_implementation"
        r"|(use_)?transformers_(continuous_batching\w*|paged)"
    ),
    "rayft reads no video or audio": r"(video|audio)_(m(ax|in)_pixels|fps|maxlen|sampling_rate)",
    "with one update for each step's samples, clipping never acts": r"epsilon(_high)?|delta",
    "a constant schedule has no warm-up there either": r"warmup_(steps|ratio)",
    "rayft finds these from the model's files, and runs none of its code": (
        r"(model|tokenizer)_type|tokenizer_use_fast|trust_remote_code|eot_tokens|lora_fan_in_fan_out"
        r"|base_model_ignore_patterns"
    ),
    "use HF_TOKEN, and `rayft export` to publish": r"hub_\w+|push_to_hub|hf_(hub_token|use_auth_token)",
}
_SPEED_PLUGIN = re.compile(r"axolotl\.integrations\.(liger|cut_cross_entropy|kernels|swanlab)\.\w+")
_OFF_BY_DEFAULT = re.compile(r"use_\w+|group_by_length|streaming|drop_system_message")


def imported(path: Path, gpus: int = 1, trl_command: str | None = None) -> str:
    values = read_yaml_file(path)
    trainer = trainer_of(values)
    if trainer is None:
        raise ConfigError(
            f"{path} has neither base_model nor model_name_or_path, so it is not a config of axolotl, "
            "LLaMA-Factory or TRL."
        )
    work = Translation(Keys(values), gpus)
    try:
        if trainer == "TRL":
            trl.translate(work, trl_command)
        else:
            (axolotl if trainer == "axolotl" else llama_factory).translate(work)
        if work.lacking:
            raise ConfigError("\n  ".join(["It asks for what rayft cannot do:", *work.lacking]))
        _drop_credentials(work)
        validated(_nested(work.settings))
    except ConfigError as error:
        raise ConfigError(f"{path}, read as {trainer}'s: {error}") from None
    heading = _comment(
        f"Imported from {path.name}, a config of {trainer}. "
        "docs/guides/importing.md lists what differs in every import."
    )
    return "\n".join([*heading, *_setting_lines(work), *_closing_comments(work)]) + "\n"


def _drop_credentials(work: Translation) -> None:
    if (uri := work.settings.get("mlflow.uri")) and without_secrets(uri) != uri:
        del work.settings["mlflow.uri"]
        work.differs("mlflow_tracking_uri", uri, "It holds a credential. Give it as MLFLOW_TRACKING_URI.")


def _nested(settings: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.partition(".")
        values[section] = {**values.get(section, {}), name: value} if name else value
    return values


def _setting_lines(work: Translation) -> Iterator[str]:
    for section, content in sorted(_nested(work.settings).items(), key=lambda item: _SECTIONS.index(item[0])):
        if not isinstance(content, dict):
            yield from _setting(section, content, work.remarks.get(section), "")
            continue
        yield f"{section}:"
        for name, value in content.items():
            yield from _setting(name, value, work.remarks.get(f"{section}.{name}"), "  ")


def _setting(name: str, value: Any, remark: str | None, indent: str) -> list[str]:
    first, *rest = (indent + line for line in as_yaml([{name: value}]).removesuffix("\n").split("\n"))
    return [f"{first}  # {remark}" if remark else first, *rest]


def _closing_comments(work: Translation) -> Iterator[str]:
    unneeded: dict[str, list[str]] = {}
    unknown = []
    for key, value in work.keys.left.items():
        if not work.has_adapter and key.startswith("lora_"):
            unneeded.setdefault("this run has no adapter", []).append(key)
        elif reason := _why_not_needed(key, value):
            unneeded.setdefault(reason, []).append(key)
        else:
            unknown.append(shown(key, value))
    for heading, items in (
        ("Carried over with a difference:", work.differences),
        ("No equivalent, and may change the result:", unknown),
        ("Not needed:", [f"{', '.join(keys)}: {reason}." for reason, keys in unneeded.items()]),
    ):
        if items:
            yield from ("", f"# {heading}")
            for item in items:
                yield from _comment(item, "- ")


def _comment(text: str, bullet: str = "") -> list[str]:
    """The file's own text must not end the comment, whatever characters it holds."""
    return textwrap.wrap(
        " ".join(printable(text).split()),
        _WIDTH,
        initial_indent=f"# {bullet}",
        subsequent_indent="# " + " " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _why_not_needed(key: str, value: Any) -> str | None:
    if (
        key == "plugins"
        and isinstance(value, list)
        and all(_SPEED_PLUGIN.fullmatch(str(one)) for one in value)
    ):
        return next(iter(_NOT_NEEDED))
    if _OFF_BY_DEFAULT.fullmatch(key) and str(value).lower() == "false":
        return "switched off"
    return next((reason for reason, keys in _NOT_NEEDED.items() if re.fullmatch(keys, key)), None)
