"""The one type that every chat-like format becomes."""

import ast
import datetime
import decimal
import math
import warnings
from dataclasses import dataclass
from typing import Any

from rayft.data.reading.rows import BadRow, Decimal, check_nesting, parse_json, shown

MAX_MESSAGES = 10_000
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]  # as chat templates take them; every content is a string
    answers: list[int]  # the assistant messages to learn
    tools: list[Any] | None = None


def conversation_from(cells: dict[str, Any]) -> Conversation:
    """`cells` holds a row's values by the part that they play."""
    if "messages" in cells:
        turns = _turns(cells["messages"], "messages")
    else:
        turns = [(message, False) for message, _ in _side(cells["prompt"], "prompt", "user")]
        if extra := _optional_text(cells.get("input"), "input"):
            turns[-1][0]["content"] += f"\n\n{extra}"
        turns += _side(cells["completion"], "completion", "assistant")
    if (system := _optional_text(cells.get("system"), "system")) and turns[0][0]["role"] != "system":
        turns.insert(0, ({"role": "system", "content": system}, False))
    messages = [message for message, _ in turns]
    if not any(message["role"] == "assistant" for message in messages):
        raise BadRow("it has no assistant message, so there is nothing to learn. Add the answer")
    answers = [i for i, (message, learned) in enumerate(turns) if learned and message["role"] == "assistant"]
    tools = None if is_missing(cells.get("tools")) or not cells["tools"] else as_list(cells["tools"], "tools")
    return Conversation(messages, answers, [_decoded(tool, "a tool") for tool in tools] if tools else None)


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN for none


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if is_missing(value):
        raise BadRow(f"{what} has no value. Fill it in")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Decimal):
        return value.text
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise BadRow(f"{what} holds bytes that are not UTF-8. Store it as text") from None
    raise BadRow(f"{what} is {shown(value)}, not text. Store it as a string")


def as_list(value: Any, what: str) -> list[Any]:
    items = _decoded(value, what)
    if not isinstance(items, list):
        raise BadRow(f"{what} is {shown(value)}, not a list. Correct it")
    return items


def _optional_text(value: Any, what: str) -> str:
    text = "" if is_missing(value) else as_text(value, what)
    return text if text.strip() else ""


def _decoded(value: Any, what: str) -> Any:
    """A structure that was stored in a cell, as JSON or as pandas prints it."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except BadRow as fault:
        try:
            with warnings.catch_warnings(action="ignore"):
                literal = ast.literal_eval(value.strip())
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            raise BadRow(f"{what} is text, and {fault}") from None
    check_nesting(literal)
    return literal


def _side(value: Any, what: str, role: str) -> list[tuple[dict[str, Any], bool]]:
    if isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]:
        return _turns(value, what)
    return [({"role": role, "content": as_text(value, f"the {what}")}, True)]


def _turns(value: Any, what: str) -> list[tuple[dict[str, Any], bool]]:
    items = as_list(value, what)
    if not 0 < len(items) <= MAX_MESSAGES:
        raise BadRow(f"it has {len(items):,} messages. A conversation has from 1 to {MAX_MESSAGES:,}")
    return [_turn(item, f"message {number}") for number, item in enumerate(items, 1)]


def _turn(item: Any, what: str) -> tuple[dict[str, Any], bool]:
    item = _decoded(item, what)
    if not isinstance(item, dict):
        raise BadRow(f"{what} is {shown(item)}. Write it as an object with role and content")
    fields = {key: value for key, value in item.items() if not is_missing(value)}
    speaker = fields.get("role", fields.get("from"))
    role = _ROLES.get(speaker.strip().lower()) if isinstance(speaker, str) else None
    if role is None:
        raise BadRow(f"{what} has the role {shown(speaker)}. Use system, user, assistant or tool")
    content, calls = fields.get("content", fields.get("value")), fields.get("tool_calls")
    if speaker == "function_call":
        content, calls = None, _decoded(content, what)
    calls = calls or fields.get("function_call")
    message: dict[str, Any] = {
        "role": role,
        "content": "" if calls and not content else _content(content, what),
    }
    if calls:
        calls = _decoded(calls, f"tool_calls of {what}")
        message["tool_calls"] = [
            _call(call, what) for call in (calls if isinstance(calls, list) else [calls])
        ]
    for key in ("name", "tool_call_id"):
        if key in fields:
            message[key] = as_text(fields[key], f"{key} of {what}")
    if reasoning := next((fields[key] for key in _REASONING if fields.get(key)), None):
        message["reasoning_content"] = message["thinking"] = as_text(reasoning, f"the reasoning of {what}")
    weight = fields.get("weight", 1)
    if weight not in (0, 1, "0", "1"):
        raise BadRow(f"{what} has the weight {shown(weight)}. Use 1 to learn it or 0 not to")
    return message, bool(int(weight))


def _content(content: Any, what: str) -> str:
    if not isinstance(content, list):
        return as_text(content, f"the content of {what}")
    texts = []
    for part in content:
        if isinstance(part, dict):
            if (kind := part.get("type") or "text") not in _TEXT_PARTS:
                raise BadRow(f"{what} has a part of type {shown(kind)}. rayft trains on text only")
            part = part.get("text")
        texts.append(as_text(part, f"a part of {what}"))
    return "".join(texts)


def _call(call: Any, what: str) -> dict[str, Any]:
    """Templates expect arguments as a mapping, while OpenAI's format has them as JSON text."""
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"a tool call in {what} has no function name. Add it")
    arguments = _decoded(function.get("arguments") or {}, f"the arguments of a tool call in {what}")
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
