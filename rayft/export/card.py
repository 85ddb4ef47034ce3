"""The model card. It may be published, so it names no path, address or row of data."""

import json
import re
from pathlib import PurePath

import torch
import yaml
from torch import nn

from rayft.config.sections import Config
from rayft.export.adapter import auto_suffix
from rayft.models.classes import empty_model, renaming
from rayft.models.names import is_transposed, shortest_names
from rayft.models.opened import OpenedModel
from rayft.models.precision import working_dtype
from rayft.models.skeleton import build_skeleton
from rayft.run.record import RunRecord
from rayft.run.snapshot import Snapshot

CARD = "README.md"
_DEQUANTIZING = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}
_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)  # the values of --max-lora-rank, from its default up
_NOT_PLAIN = re.compile(r"[^\w .,/+=:@()-]")


def model_card(record: RunRecord, opened: OpenedModel, snapshot: Snapshot, *, is_adapter: bool) -> str:
    config = record.config
    from_hub = (
        record.resolved.contents.get("model.name") is None and not PurePath(config.model.name).is_absolute()
    )
    base = config.model.name if from_hub else PurePath(config.model.name).name
    task = "image-text-to-text" if opened.processor else "text-generation"
    metadata = {
        **({"base_model": base} if from_hub and config.model.pretrained else {}),
        "library_name": "peft" if is_adapter else "transformers",
        **({"pipeline_tag": task} if opened.framing.is_causal else {}),
        "tags": ["rayft", *(["lora"] if config.lora else [])],
    }
    if not config.model.pretrained:
        what = f"A model trained from random weights, with the architecture of {_code(base)}."
    elif config.lora:
        what = f"A LoRA adapter {'for' if is_adapter else 'merged into'} {_code(base)}."
    else:
        what = f"A fine-tune of all weights of {_code(base)}."
    if config.lora and config.lora.quantize_base:
        what += " It was trained on the base in 4 bits (QLoRA), " + (
            "and fits those weights best." if is_adapter else "and holds those weights, dequantized."
        )
    rows = "".join(f"| {name} | {value} |\n" for name, value in _facts(record, snapshot).items() if value)
    return (
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n\n# {_NOT_PLAIN.sub('?', config.name)}\n\n"
        f"{what} Made with rayft. The base model's licence applies.\n\n"
        f"```python\n{_loading_code(config, opened, is_adapter)}```\n\n"
        f"{_serving(config, opened) if is_adapter else ''}{_prompting(record, opened)}{_on_images(opened)}"
        f"| Training | |\n| --- | --- |\n{rows}"
    )


def _loading_code(config: Config, opened: OpenedModel, is_adapter: bool) -> str:
    library, auto = ("peft", "AutoPeftModel") if is_adapter else ("transformers", "AutoModel")
    if (suffix := auto_suffix(opened)) == opened.framing.auto_suffix or not is_adapter:
        auto += suffix
    imports, settings, arguments = "AutoTokenizer", "", "place"
    if is_adapter and opened.quantization and opened.quantization.method in _DEQUANTIZING:
        kind = _DEQUANTIZING[opened.quantization.method]  # transformers takes no second quantization
        imports += f", {kind}"
        arguments += f", quantization_config={kind}(dequantize=True)"
    elif is_adapter and config.lora and config.lora.quantize_base:
        dtype = str(working_dtype(config.model.precision)).removeprefix("torch.")
        imports += ", BitsAndBytesConfig"
        settings = (
            'nf4 = BitsAndBytesConfig(\n    load_in_4bit=True,\n    bnb_4bit_quant_type="nf4",\n'
            f'    bnb_4bit_compute_dtype="{dtype}",\n'
            f"    llm_int8_skip_modules={json.dumps(_unquantized_layers(config, opened))},\n)\n"
        )
        arguments += f', quantization_config=nf4, dtype="{dtype}"'
    return (
        f"from {library} import {auto}\nfrom transformers import {imports}\n\n"
        f'place = "."  # this folder, or its hub id\n{settings}'
        f"model = {auto}.from_pretrained({arguments})\ntokenizer = AutoTokenizer.from_pretrained(place)\n"
    )


def _unquantized_layers(config: Config, opened: OpenedModel) -> list[str]:
    """The linear layers that transformers must be told to leave as they are, as training did."""
    skeleton, published = build_skeleton(opened, config.lora), empty_model(opened.architecture, torch.float32)
    quantized = set(map(renaming(skeleton.model, published), skeleton.quantized))
    modules = dict(published.named_modules())
    linear = [name for name, layer in modules.items() if isinstance(layer, nn.Linear) or is_transposed(layer)]
    return shortest_names([name for name in linear if f"{name}.weight" not in quantized], modules)


def _serving(config: Config, opened: OpenedModel) -> str:
    """What vLLM needs, by the source of its release 0.36."""
    if not (lora := config.lora) or not opened.framing.is_causal:
        return ""
    adapter = (
        build_skeleton(opened, lora).adapter if "experts" in opened.architecture.to_json_string() else None
    )
    on_experts = [one.rank for one in adapter.experts.values()] if adapter else []
    rank = max([lora.r, *on_experts])
    refused = {
        "added tokens": config.model.add_tokens,
        "trained token rows": lora.train_tokens,
        "fully trained modules": lora.train_modules,
        "DoRA": lora.dora,
        f"a rank above {_VLLM_RANKS[-1]}": rank > _VLLM_RANKS[-1],
    }
    merging = "serve the model that `rayft export RUN FOLDER --merge` writes"
    if causes := [cause for cause, applies in refused.items() if applies]:
        return f"vLLM takes no adapter with {' or '.join(causes)}, so {merging}.\n\n"
    limit = next(one for one in _VLLM_RANKS if one >= rank)
    flags = "--enable-lora --lora-modules tuned=." + f" --max-lora-rank {limit}" * (limit > _VLLM_RANKS[0])
    text = f"To serve it with vLLM, run `vllm serve BASE_MODEL {flags}` in this folder."
    if parts := ["routed experts"] * bool(on_experts) + ["vision tower"] * config.model.train_vision:
        text += f" If vLLM cannot adapt this model's {' or '.join(parts)}, {merging}."
    elif lora.quantize_base:
        text += f" For the weights that it was trained on, {merging}."
    return f"{text}\n\n"


def _prompting(record: RunRecord, opened: OpenedModel) -> str:
    if prefix := record.config.data.prefix:
        return f"Begin each input with {_code(prefix)}.\n\n"
    if not opened.framing.is_causal or record.resolved.data_format in ("text", "pre-tokenized"):
        return ""
    given = ", ".join(f"{key}={value}" for key, value in record.config.model.template_arguments.items())
    arguments = given and f" and {_code(given)}"
    return f"Frame prompts as training did, with `tokenizer.apply_chat_template`{arguments}.\n\n"


def _on_images(opened: OpenedModel) -> str:
    if not opened.processor:
        return ""
    limit = opened.settings.max_image_pixels
    scaling = f" It is set as in training, where `model.max_image_pixels` was {limit:,}." if limit else ""
    return (
        f"For images, use `AutoProcessor.from_pretrained(place)` in the tokenizer's place.{scaling} "
        "Training saw each image upright, and with transparent parts on white.\n\n"
    )


def _facts(record: RunRecord, snapshot: Snapshot) -> dict[str, str | None]:
    config, resolved = record.config, record.resolved
    lora, optimizer = config.lora, config.optimizer
    variants = lora and ", rank-stabilised" * lora.rslora + ", DoRA" * lora.dora + ", NF4 base" * bool(
        lora.quantize_base
    )
    return {
        "Base revision": config.model.revision and _code(config.model.revision),
        "Objective": config.objective.name.upper() + ", with a loss of its own" * bool(config.objective.loss),
        "Step": f"{snapshot.step} of {record.total_steps}",
        "Evaluation loss": None if snapshot.eval_loss is None else f"{snapshot.eval_loss:.4f}",
        "Data": f"{resolved.data_format} rows, digest {_code(str(resolved.contents.get('data.train')))}",
        "Batch": f"{config.train.batch_size} examples"
        + (f" of up to {config.data.max_length} tokens" if config.data.max_length else ""),
        "Optimizer": f"AdamW at {optimizer.lr:g}, {optimizer.schedule} schedule",
        "LoRA": f"rank {lora.r}, alpha {lora.alpha:g}{variants}" if lora else None,
        "Vision tower": "tuned too" if config.model.train_vision else None,
        "Precision": config.model.precision,
        "Seed": str(config.seed),
    }


def _code(text: str) -> str:
    return f"`{_NOT_PLAIN.sub('?', text)}`"
