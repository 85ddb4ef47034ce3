"""The keys that no translation took. Only those known to leave the result alone are called not needed."""

import re
from typing import Any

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


def why_not_needed(key: str, value: Any) -> str | None:
    if (
        key == "plugins"
        and isinstance(value, list)
        and all(_SPEED_PLUGIN.fullmatch(str(one)) for one in value)
    ):
        return next(iter(_NOT_NEEDED))
    if _OFF_BY_DEFAULT.fullmatch(key) and str(value).lower() == "false":
        return "switched off"
    return next((reason for reason, keys in _NOT_NEEDED.items() if re.fullmatch(keys, key)), None)
