"""What a template left out of a conversation: a thought is counted, and anything else makes a bad row."""

import json
from typing import Any

from rayft.data.encoding.conversation import Conversation
from rayft.data.encoding.labelling.marks import Found, Marked
from rayft.data.encoding.template import ADVICE
from rayft.data.reading.rows import BadRow, shown

Losses = set[
    tuple[int, str]
]  # a message, and its lost "thought", "inline_thought", "aside", "name" or "stop"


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
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        name = function.get("name") if isinstance(function, dict) else None
        if isinstance(name, str) and not _is_written(name, found.text):
            raise BadRow(f"the chat template does not write the tool {shown(name)}. {ADVICE}")
    return losses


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
