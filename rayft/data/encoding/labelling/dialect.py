"""Handing a conversation to a template in the form that it expects. Templates do not agree on one."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

from rayft.data.encoding.conversation import THOUGHT, THOUGHT_KEYS, Conversation, Message
from rayft.data.encoding.template import PROBE_TOOL, ChatTemplate, stand_ins
from rayft.data.reading.rows import BadRow

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")  # Mistral's templates take no other
_NO_PARAMETERS = {"type": "object", "properties": {}}


@dataclasses.dataclass(frozen=True)
class _CallForm:
    text_arguments: bool = False
    null_content: bool = False  # for a message that only calls
    writes_ids: bool = False


class Dialect:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def attempts(self, conversation: Conversation) -> Iterator[Conversation]:
        """The conversation as it is, and then, for a template that refuses that, with its gaps filled."""
        messages, tools = conversation.messages, conversation.tools
        if calls := [call for message in messages for call in message.get("tool_calls", ())]:
            if self._calls.text_arguments:
                messages = list(map(_with_text_arguments, messages))
            if not self._calls.writes_ids or all("id" in call for call in calls):  # no new id is learned
                messages = _linked(messages, short=False)
        yield dataclasses.replace(conversation, messages=messages)
        if calls or tools:
            messages, tools = _linked(messages, short=True), tools and list(map(_described, tools))
            yield dataclasses.replace(conversation, messages=messages, tools=tools)
            yield dataclasses.replace(
                conversation, messages=list(map(_thinking_aloud, messages)), tools=tools
            )

    def render(self, messages: list[Message], tools: Any, *, prompt: bool = False) -> str:
        return self._template.render(list(map(self._spoken, messages)), tools, prompt=prompt)

    def _spoken(self, message: Message) -> Message:
        if THOUGHT in message and self._wants_thought_parts:
            return _with_thought_part(message)
        if THOUGHT in message:
            message = message | dict.fromkeys(THOUGHT_KEYS, message[THOUGHT])
        if "tool_calls" in message and not message["content"] and self._calls.null_content:
            message = message | {"content": None}
        return message

    def _tried(self, messages: list[Message], tools: Any = None) -> str:
        try:
            return self._template.render(messages, tools)
        except BadRow:
            return ""

    @functools.cached_property
    def _wants_thought_parts(self) -> bool:
        question, answer, thought = stand_ins("user", "assistant", "assistant")
        text = thought["content"]
        answer |= dict.fromkeys(THOUGHT_KEYS, text)
        in_parts = self._tried([question, _with_thought_part(answer)])
        return text not in self._tried([question, answer]) and text in in_parts and "thinking" not in in_parts

    @functools.cached_property
    def _calls(self) -> _CallForm:
        question, result = stand_ins("user", "tool")
        arguments, identity = {"harbour": "Ys"}, "Kx7Qw2Zp9"
        working = {}
        for as_text, as_null in itertools.product((False, True), repeat=2):
            function = {"name": "tides", "arguments": '{"harbour": "Ys"}' if as_text else arguments}
            call = {"id": identity, "type": "function", "function": function}
            answer = {"role": "assistant", "content": None if as_null else "", "tool_calls": [call]}
            messages = [question, answer, result | {"tool_call_id": identity, "name": "tides"}]
            text = self._tried(messages, [PROBE_TOOL])
            if "Ys" in text and repr(arguments) not in text:
                working[_CallForm(as_text, as_null, identity in text)] = text
        # Some templates write a turn of its own for a content that is empty.
        ends = {form: sum(map(text.count, self._template.stops)) for form, text in working.items()}
        return min(ends, key=ends.__getitem__, default=_CallForm())


def _with_text_arguments(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": call["function"]["arguments"].as_json()}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def _with_thought_part(message: Message) -> Message:
    parts = [{"type": "thinking", "thinking": message[THOUGHT]}, {"type": "text", "text": message["content"]}]
    return {key: value for key, value in message.items() if key not in THOUGHT_KEYS} | {"content": parts}


def _linked(messages: list[Message], *, short: bool) -> list[Message]:
    """Every call with an id, and every result with its call's: by that id, its name, or else their order."""
    linked, numbers = [], itertools.count(1)
    waiting: list[tuple[Any, dict[str, Any]]] = []  # calls without a result, and the ids that they came with
    for message in messages:
        if "tool_calls" in message:
            waiting = []
            for call in message["tool_calls"]:
                given = call.get("id")
                fits = given is not None and (not short or _SHORT_ID.fullmatch(str(given)))
                waiting.append((given, call if fits else call | {"id": f"call{next(numbers):05d}"}))
            message = message | {"tool_calls": [call for _, call in waiting]}
        elif message["role"] == "tool" and waiting:
            by_id = [i for i, (given, _) in enumerate(waiting) if str(given) == message.get("tool_call_id")]
            names = [call["function"]["name"] for _, call in waiting]
            by_name = [i for i, name in enumerate(names) if name == message.get("name")]
            _, call = waiting.pop((by_id or by_name or [0])[0])
            named = {"name": call["function"]["name"]} if short else {}
            message = named | message | {"tool_call_id": call["id"]}
        linked.append(message)
    return linked


def _described(tool: Any) -> Any:
    """The tool with the fields that a schema may leave out and a template may count on."""
    if not isinstance(tool, dict) or not isinstance(function := tool.get("function"), dict):
        return tool
    parameters = function.get("parameters") or _NO_PARAMETERS
    if isinstance(parameters, dict) and isinstance(properties := parameters.get("properties", {}), dict):
        properties = {
            name: item | {"description": item.get("description", "")} if isinstance(item, dict) else item
            for name, item in properties.items()
        }
        parameters = parameters | {"properties": properties, "required": parameters.get("required", [])}
    filled = {"description": function.get("description", ""), "parameters": parameters}
    return tool | {"function": function | filled}


def _thinking_aloud(message: Message) -> Message:
    """gpt-oss has one place for what comes before a call, and refuses both a thought and a content."""
    if "tool_calls" in message and THOUGHT in message and message["content"]:
        return message | {"content": "", THOUGHT: f"{message[THOUGHT]}\n\n{message['content']}"}
    return message
