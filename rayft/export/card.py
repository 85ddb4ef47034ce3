"""The model card. It may be published, so it names no path, address or row of data."""

import re
from pathlib import PurePath

import yaml

from rayft.engine.job import total_steps
from rayft.export.snapshot import Snapshot
from rayft.models.hub import load_architecture
from rayft.run.record import RunRecord

CARD = "README.md"
_NOT_PLAIN = re.compile(r"[^\w .,/+=:@()-]")


def model_card(record: RunRecord, snapshot: Snapshot, *, is_adapter: bool) -> str:
    config = record.config
    from_hub = (
        record.resolved.contents.get("model.name") is None and not PurePath(config.model.name).is_absolute()
    )
    base = config.model.name if from_hub else PurePath(config.model.name).name
    encoder_decoder = load_architecture(config.model).is_encoder_decoder
    metadata = {
        **({"base_model": base} if from_hub and config.model.pretrained else {}),
        "library_name": "peft" if is_adapter else "transformers",
        **({} if encoder_decoder else {"pipeline_tag": "text-generation"}),
        "tags": ["rayft", *(["lora"] if config.lora else [])],
    }
    if not config.model.pretrained:
        what = f"A model trained from random weights, with the architecture of {_code(base)}."
    elif config.lora:
        what = f"A LoRA adapter {'for' if is_adapter else 'merged into'} {_code(base)}."
    else:
        what = f"A fine-tune of all weights of {_code(base)}."
    library, auto = ("peft", "AutoPeftModel") if is_adapter else ("transformers", "AutoModel")
    auto += "ForSeq2SeqLM" if encoder_decoder else "ForCausalLM"
    rows = "".join(f"| {name} | {value} |\n" for name, value in _facts(record, snapshot).items() if value)
    return (
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n\n# {_NOT_PLAIN.sub('?', config.name)}\n\n"
        f"{what} Made with rayft. The base model's licence applies.\n\n"
        f"```python\nfrom {library} import {auto}\nfrom transformers import AutoTokenizer\n\n"
        'place = "."  # this folder, or its hub id\n'
        f"model = {auto}.from_pretrained(place)\ntokenizer = AutoTokenizer.from_pretrained(place)\n```\n\n"
        f"{_prompting(record, encoder_decoder)}| Training | |\n| --- | --- |\n{rows}"
    )


def _prompting(record: RunRecord, encoder_decoder: bool) -> str:
    if prefix := record.config.data.prefix:
        return f"Begin each input with {_code(prefix)}.\n\n"
    if encoder_decoder or record.resolved.data_format in ("text", "pre-tokenized"):
        return ""
    return "Frame prompts as training did, with `tokenizer.apply_chat_template`.\n\n"


def _facts(record: RunRecord, snapshot: Snapshot) -> dict[str, str | None]:
    config, resolved = record.config, record.resolved
    lora, optimizer = config.lora, config.optimizer
    variants = lora and ", rank-stabilised" * lora.rslora + ", DoRA" * lora.dora
    return {
        "Base revision": config.model.revision and _code(config.model.revision),
        "Step": f"{snapshot.step} of {total_steps(config, resolved.steps_per_epoch)}",
        "Evaluation loss": None if snapshot.eval_loss is None else f"{snapshot.eval_loss:.4f}",
        "Data": f"{resolved.data_format} rows, digest {_code(str(resolved.contents.get('data.train')))}",
        "Batch": f"{config.train.batch_size} examples of up to {config.data.max_length} tokens",
        "Optimizer": f"AdamW at {optimizer.lr:g}, {optimizer.schedule} schedule",
        "LoRA": f"rank {lora.r}, alpha {lora.alpha:g}{variants}" if lora else None,
        "Precision": config.model.precision,
        "Seed": str(config.seed),
    }


def _code(text: str) -> str:
    return f"`{_NOT_PLAIN.sub('?', text)}`"
