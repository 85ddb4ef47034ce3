"""What a template left out of a conversation: some things are counted, and the rest make a bad row."""

import json
from collections.abc import Callable
from typing import Any

from rayft.data.encoding.conversation import Conversation
from rayft.data.encoding.labelling.marks import Found, Marked
from rayft.data.encoding.template import ADVICE
from rayft.data.reading.rows import BadRow, shown

# A message, or -1 for none, and its lost "thought", "inline_thought", "aside", "name", "stop" or "schema".
Losses = set[tuple[int, str]]
_SIGN = "931527468"


def omissions(conversation: Conversation, marked: Marked, found: Found) -> Losses:
    messages, losses = conversation.messages, set[tuple[int, str]]()
    absent = [mark for number, mark in enumerate(marked.marks) if number not in found.places]
    for mark in absent:
        if mark.kind in ("call", "argument"):
            what = "the call" if mark.kind == "call" else "an argument"
            raise BadRow(f"the chat template does not write {what} of {shown(mark.name)}. {ADVICE}")
    for mark in absent:
        message = messages[mark.message]
        if mark.kind != "end":
            losses.add((mark.message, "thought" if mark.kind == "thought" else "inline_thought"))
        elif "tool_calls" in message:
            losses = losses - {(mark.message, "inline_thought")} | {(mark.message, "aside")}
        else:
            raise dropped(mark.message, message["role"])
    for number, mark in enumerate(marked.marks):
        start, end = found.places.get(number), found.places.get(number + 1)
        if mark.kind == "beginning" and messages[mark.message]["role"] == "assistant" and start and end:
            given = marked.between(number)
            if found.text[start:end] != given and _letters(found.text[start:end]) < _letters(given):
                losses.add((mark.message, "inline_thought"))
    for index, message in enumerate(messages):
        if message["role"] != "tool" and message.get("name", "") not in found.text:
            losses.add((index, "name"))
    for tool in conversation.tools or []:
        if (name := _name_of(tool)) and not _is_written(name, found.text):
            raise BadRow(f"the chat template does not write the tool {shown(name)}. {ADVICE}")
    return losses


def drops_schemas(tools: list[Any], render: Callable[[list[Any]], str]) -> bool:
    """A tool's name is also in its calls, so the schemas are rendered under other names."""
    signs = {number: f"{_SIGN}{number:06d}" for number, tool in enumerate(tools) if _name_of(tool)}
    try:
        text = render([_renamed(tool, signs[i]) if i in signs else tool for i, tool in enumerate(tools)])
    except BadRow:  # the template looks each call up among them
        return False
    return not all(sign in text for sign in signs.values())


def _name_of(tool: Any) -> str | None:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None


def _renamed(tool: dict[str, Any], sign: str) -> dict[str, Any]:
    if "function" in tool:
        return tool | {"function": tool["function"] | {"name": tool["function"]["name"] + sign}}
    return tool | {"name": tool["name"] + sign}


def check_unmarked_arguments(calls: list[dict[str, Any]], answer: str) -> None:
    """Numbers and the like can carry no mark."""
    for function in (call["function"] for call in calls):
        arguments = function["arguments"]
        for name, value in arguments.items() if isinstance(arguments, dict) else ():
            if value is not None and not (_is_written(name, answer) or _is_written(value, answer)):
                what = f"the argument {shown(name)} of {shown(function['name'])}"
                raise BadRow(f"the chat template does not write {what}. {ADVICE}")


def dropped(index: int, role: str) -> BadRow:
    return BadRow(f"the chat template drops message {index + 1} ({role}). {ADVICE}")


def _is_written(value: Any, text: str) -> bool:
    return str(value) in text or json.dumps(value, default=str).strip('"') in text


def _letters(text: str) -> int:
    return sum(map(len, text.split()))
