"""Finding where a template puts each thing that a conversation says, without searching a user's text.

A copy of the conversation gets a mark in each text. If its rendering, less the marks, is the real one, the
marks give the places, and one that is absent shows what the template dropped. Marks are made of digits,
which pass unchanged through escaping and changes of case.
"""

import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from rayft.data.encoding.conversation import THOUGHT, Conversation, Message
from rayft.data.encoding.template import ADVICE, TAG
from rayft.data.reading.rows import BadRow, shown

_NUMBER_DIGITS = 8
# Templates look for tags and switches at a text's ends, so marks go inside those.
_LEADING = re.compile(rf"(?:\s|{TAG})*+")
_TRAILING = re.compile(rf"(?:{TAG}|/\w+)\Z")

Kind = Literal["beginning", "end", "thought", "call", "argument"]  # the first two are a content's

# A message, or -1 for none, and its lost "thought", "inline_thought", "aside", "name", "stop" or "schema".
Losses = set[tuple[int, str]]
_SIGN = "931527468"


@dataclass(frozen=True)
class Mark:
    message: int
    kind: Kind
    name: str = ""  # of the function that is called


@dataclass(frozen=True)
class Found:
    text: str  # without the marks
    places: dict[int, int]  # where each mark first stood, in the order of the text


class Marked:
    def __init__(self, messages: list[Message], text: str) -> None:
        """`text` is their rendering."""
        # A sign's first digit occurs once in it, so no neighbouring digits can make another of it.
        signs = (f"9{number:o}8" for number in itertools.count(0o3152746))
        self._sign = next(sign for sign in signs if sign not in text)
        self.marks: list[Mark] = []
        self._between: dict[int, str] = {}
        self.messages = [self._message(message, index) for index, message in enumerate(messages)]

    def found_in(self, rendering: str) -> Found:
        first, *pieces = rendering.split(self._sign)
        texts, places, at = [first], dict[int, int](), len(first)
        for piece in pieces:
            number = piece[:_NUMBER_DIGITS]
            if number.isdecimal() and int(number) < len(self.marks):
                places.setdefault(int(number), at)
            texts.append(piece[_NUMBER_DIGITS:])
            at += len(texts[-1])
        return Found("".join(texts), places)

    def between(self, beginning: int) -> str:
        """A content's text from that mark to the next, which is its end."""
        return self._between[beginning]

    def _mark(self, mark: Mark) -> str:
        self.marks.append(mark)
        return f"{self._sign}{len(self.marks) - 1:0{_NUMBER_DIGITS}d}"

    def _message(self, message: Message, index: int) -> Message:
        marked = dict(message)
        if THOUGHT in message:
            thought, at = message[THOUGHT], _after_leading(message[THOUGHT])
            marked[THOUGHT] = thought[:at] + self._mark(Mark(index, "thought")) + thought[at:]
        marked["content"] = self._content(message, index)
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(call, index) for call in message["tool_calls"]]
        return marked

    def _content(self, message: Message, index: int) -> str:
        text, role = message["content"], message["role"]
        start, end = _after_leading(text), len(text.rstrip())
        while role != "assistant" and (tag := _TRAILING.search(text, max(start, end - 64), end)):
            end = len(text[: tag.start()].rstrip())
        if start < end:
            self._between[len(self.marks)] = text[start:end]
            first, last = self._mark(Mark(index, "beginning")), self._mark(Mark(index, "end"))
            return text[:start] + first + text[start:end] + last + text[end:]
        if role == "system" or ("tool_calls" in message and not text.strip()):
            return text  # a template may ask whether there is any
        end = len(text.rstrip()) or len(text)
        return text[:end] + self._mark(Mark(index, "end")) + text[end:]

    def _call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        name = call["function"]["name"]
        function = {
            "name": self._mark(Mark(index, "call", name)) + name,
            "arguments": self._argument(call["function"]["arguments"], Mark(index, "argument", name)),
        }
        return {**call, "function": function}

    def _argument(self, value: Any, mark: Mark) -> Any:
        if isinstance(value, dict):
            return {key: self._argument(item, mark) for key, item in value.items()}
        if isinstance(value, list):
            return [self._argument(item, mark) for item in value]
        if isinstance(value, str) and (end := len(value.rstrip())):
            return value[:end] + self._mark(mark) + value[end:]
        return value


def _after_leading(text: str) -> int:
    match = _LEADING.match(text)
    return match.end() if match else 0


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
            losses.discard((mark.message, "inline_thought"))
            losses.add((mark.message, "aside"))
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
