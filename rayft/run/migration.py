"""Turns the record of an earlier release into today's, by stating what it left unsaid.

With `inputs/unnamed_shards.py`, this is the only code that knows how other releases trained.
"""

import hashlib
from typing import Any, get_args

from rayft.config.data import Flaw
from rayft.config.validation import flattened

_DEFAULTS_BEFORE_4 = {"optimizer.lr": 2e-4, "data.max_length": 2048, "data.max_target_length": 256}
DROPOUT_NOTICE = (
    "An earlier rayft began this run, and drew the masks of lora.dropout by worker. The run goes on from its "
    "checkpoint and with its own examples, but with today's masks, so its later losses differ a little."
)


def migrate(values: dict[str, Any], resolved: dict[str, Any]) -> None:
    """Changes the record's settings and its `resolved` part in place."""
    version = resolved["format_version"]
    edition = resolved.pop("edition", 1 if version == 1 else 2)  # 1 if the first release began the run
    if version == 3 and values["objective"]["name"] != "sft":
        resolved["reference"] = _reference_folder(values, resolved, edition)
    if version < 4:
        values["model"]["own_dropout"] = True
        values["data"] |= {"too_long": "cut", "keep_rows_with": list(get_args(Flaw))}
        resolved["requested"] = _requested(flattened(values), resolved["requested_revision"])
    if edition == 1:
        _state_first_release(values, resolved)


def _state_first_release(values: dict[str, Any], resolved: dict[str, Any]) -> None:
    """The first release left the model's class, its experts and their precision to the libraries."""
    requested, lora = resolved["requested"], values["lora"]
    requested["model.as_text_model"], values["model"]["as_text_model"] = False, True
    if lora:
        requested["lora.experts"], lora["experts"] = lora.get("experts", "auto"), "peft"
    if lora and lora.get("quantize_base"):
        requested["lora.quantize_experts"], lora["quantize_experts"] = True, False
    if lora and lora["dropout"]:
        resolved["notices"] = [DROPOUT_NOTICE]
    if len(resolved["end_of_turn_ids"]) > 1:  # some of them may end only a thought
        resolved["end_of_turn_ids"] = None


def _requested(settings: dict[str, Any], revision: str | None) -> dict[str, Any]:
    """What the command that began the run gives today, so that it continues it under changed defaults."""
    requested: dict[str, Any] = {
        "model.revision": revision,
        "model.own_dropout": False,
        "data.too_long": "drop",
        "data.keep_rows_with": [],
    }
    requested |= {key: None for key, value in _DEFAULTS_BEFORE_4.items() if settings[key] == value}
    if "<|im_start|>" in (settings["model.chat_template"] or ""):
        requested["model.chat_template"] = "chatml"
    if settings.get("lora.init_from"):
        requested["lora.experts"] = "auto"
    return requested


def _reference_folder(values: dict[str, Any], resolved: dict[str, Any], edition: int) -> str:
    """The folder of the reference's scores, which version 3 named for the `repr` of its settings."""

    def shown(kind: str, section: dict[str, Any] | None) -> str:
        fields = (
            f"{key}={tuple(one) if isinstance(one, list) else one!r}" for key, one in (section or {}).items()
        )
        return f"{kind}({', '.join(fields)})" if section else "None"

    data, contents = values["data"], repr(sorted(resolved["contents"].items()))
    order = values["seed"], data["shuffle"], data["max_length"], values["train"]["batch_size"]
    sections = f"{shown('ModelConfig', values['model'])}, {shown('LoraConfig', values['lora'])}"
    basis = f"(1, {edition}, {contents!r}, {sections}, {values['objective']['name']!r}, {order})"
    return hashlib.sha256(basis.encode()).hexdigest()[:16]
