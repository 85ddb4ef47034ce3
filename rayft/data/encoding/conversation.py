"""The one type that every chat-like format becomes."""

import re
from dataclasses import dataclass, field
from typing import Any

from rayft.data.encoding.tools import calls_from, has_null, result_from, tools_from
from rayft.data.encoding.values import as_flag, as_list, as_text, decoded, is_empty, is_missing, optional_text
from rayft.data.reading.row_format import MEDIA
from rayft.data.reading.rows import BadRow, has_lost_null, shown

MAX_MESSAGES = 10_000
THOUGHT = "reasoning_content"
THOUGHT_KEYS = (THOUGHT, "thinking", "reasoning", "thought", "tool_plan")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_THOUGHT_PARTS = ("thinking", "reasoning")
_PART_KEYS = ("text", "value", "content", *_THOUGHT_PARTS)
# Each key, and the value with which it keeps a message out of the loss.
_FLAGS = {"weight": False, "loss_weight": False, "train": False, "training": False, "masked": True}
_MEDIA_FILE = re.compile(
    r"^data:|\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|webm|avi|wav|flac|ogg)$", re.IGNORECASE
)

Message = dict[str, Any]
_Turn = tuple[Message, bool]  # and whether it is learned


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # every content is a string, and a thought is under THOUGHT
    answers: list[int]  # the assistant messages to learn
    tools: list[Any] | None = None
    remarks: set[str] = field(default_factory=set)  # keys of the tally's wording
    unused: set[str] = field(default_factory=set)  # keys that hold something and play no part

    def ending_with(self, answer: int) -> "Conversation":
        return Conversation(self.messages[: answer + 1], [answer], self.tools)


def conversation_from(cells: dict[str, Any]) -> Conversation:
    """`cells` holds a row's values by the part that they play."""
    _check_text_only(cells, "it")
    reader = _TurnReader()
    reader.unused.update(name for name in MEDIA if not is_empty(cells.get(name)))
    if not is_empty(label := cells.get("label")) and str(label).lower() != "true":
        reader.unused.add("label")
    turns = reader.history(cells.get("history"))
    if "messages" in cells:
        turns += reader.turns(cells["messages"], "messages")
    else:
        turns += [(message, False) for message, _ in reader.side(cells["prompt"], "prompt", "user")]
        if extra := optional_text(cells.get("input"), "input"):
            turns[-1][0]["content"] += f"\n\n{extra}"
        turns += reader.side(cells["completion"], "completion", "assistant")
    if system := optional_text(cells.get("system"), "system"):
        if turns[0][0]["role"] != "system":
            turns.insert(0, ({"role": "system", "content": system}, False))
        elif system.strip() not in turns[0][0]["content"]:
            reader.remarks.add("second_system")
    if has_lost_null(cells.get("tools")):
        reader.remarks.add("lost_null")
    messages = [message for message, _ in turns]
    if not any(message["role"] == "assistant" for message in messages):
        raise BadRow("it has no assistant message, so there is nothing to learn. Add the answer")
    if any(message["role"] == "user" and not message["content"].strip() for message in messages):
        reader.remarks.add("empty_question")
    answers = [i for i, (message, learned) in enumerate(turns) if learned and message["role"] == "assistant"]
    return Conversation(messages, answers, tools_from(cells.get("tools")), reader.remarks, reader.unused)


def role_of(message: Any) -> str | None:
    speaker = (message.get("role") or message.get("from")) if isinstance(message, dict) else None
    return _ROLES.get(speaker.strip().lower()) if isinstance(speaker, str) else None


def is_marked_bad(cells: dict[str, Any]) -> bool:
    """As data for KTO marks an answer. A label of 0 is more likely a class."""
    label = cells.get("label")
    return label is False or (isinstance(label, str) and label.strip().lower() == "false")


def _check_text_only(fields: dict[str, Any], what: str) -> None:
    for name in MEDIA:
        value = fields.get(name)
        # An `image` may as well be a container's.
        is_name = isinstance(value, str) and not name.endswith("s") and not _MEDIA_FILE.search(value)
        if value is not None and not is_name and not is_empty(value):
            raise BadRow(f"{what} has {name}, and rayft trains on text only. Remove the row or its {name}")


class _TurnReader:
    def __init__(self) -> None:
        self.remarks: set[str] = set()
        self.unused: set[str] = set()

    def history(self, value: Any) -> list[_Turn]:
        """Alpaca's earlier turns: pairs of a question and its answer, or messages."""
        if isinstance(value, str) and value.strip() and not value.lstrip().startswith("["):
            self.unused.add("history")  # a patient's, say
            return []
        items = [] if is_empty(value) else as_list(value, "history")
        if items and all(isinstance(item, dict) for item in items):
            return self.turns(items, "history")
        if not all(isinstance(item, list | tuple) and len(item) == 2 for item in items):
            raise BadRow(f"history is {shown(items)}. Write it as a list of [question, answer] pairs")
        _check_count(2 * len(items) + 1)
        return [
            ({"role": role, "content": as_text(text, "a turn of the history")}, True)
            for pair in items
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]

    def side(self, value: Any, what: str, role: str) -> list[_Turn]:
        if (
            isinstance(value, list)
            and value
            and isinstance(value[0], dict)
            and {"role", "from"} & value[0].keys()
        ):
            return self.turns(value, what)
        return [({"role": role, "content": as_text(value, f"the {what}")}, True)]

    def turns(self, value: Any, what: str) -> list[_Turn]:
        items = as_list(value, what)
        _check_count(len(items))
        return [self._turn(item, f"message {number}") for number, item in enumerate(items, 1)]

    def _turn(self, item: Any, what: str) -> _Turn:
        """Each key is taken out of `fields` as it is used."""
        item = decoded(item, what)
        if not isinstance(item, dict):
            raise BadRow(f"{what} is {shown(item)}. Write it as an object with role and content")
        fields = {key: value for key, value in item.items() if not is_missing(value)}
        role, speaker = role_of(fields), fields.pop("role" if "role" in fields else "from", None)
        if role is None:
            raise BadRow(f"{what} has the role {shown(speaker)}. Use system, user, assistant or tool")
        content = fields.pop("content" if "content" in fields else "value", None)
        if role == "tool":
            content = result_from(content, _TEXT_PARTS)
        if not fields and isinstance(content, str) and speaker != "function_call":
            return {"role": role, "content": content}, True
        _check_text_only(fields, what)
        if speaker == "function_call":
            content, given = None, content
        else:
            given = fields.pop("function_call" if is_empty(fields.get("tool_calls")) else "tool_calls", None)
        calls = [] if is_empty(given) else calls_from(given, what, self.unused)
        text, thoughts = ("", []) if calls and not content else self._content(content, what)
        thoughts += [optional_text(fields.pop(key, None) or None, f"{key} of {what}") for key in THOUGHT_KEYS]
        message: Message = {"role": role, "content": text}
        if calls:
            message["tool_calls"] = calls
            if any(has_null(call["function"]["arguments"]) for call in calls):
                self.remarks.add("null_argument")
            if has_lost_null(given):
                self.remarks.add("lost_null")
        for key in ("name", "tool_call_id"):
            if key in fields:
                message[key] = as_text(fields.pop(key), f"{key} of {what}")
        if thought := "\n\n".join(dict.fromkeys(filter(str.strip, thoughts))):
            message[THOUGHT] = thought
        learned = self._is_learned(fields, role, what)
        self.unused.update(f"{key} (of a message)" for key, value in fields.items() if not is_empty(value))
        return message, learned

    def _is_learned(self, fields: dict[str, Any], role: str, what: str) -> bool:
        learned = True
        for key, masks in _FLAGS.items():
            if key in fields:
                if (flag := as_flag(value := fields.pop(key))) is None:
                    choices = "1 to learn it or 0 not to" if "weight" in key else "true or false"
                    raise BadRow(f"{what} has the {key} {shown(value)}. Use {choices}")
                if role != "assistant" and flag and key.startswith("train"):
                    self.remarks.add("flagged_question")
                elif role == "assistant" and flag == masks:
                    self.remarks.add("flagged_answer")
                    learned = False
        return learned

    def _content(self, content: Any, what: str) -> tuple[str, list[str]]:
        """Its text, and the thoughts among its parts."""
        if not isinstance(content, list):
            return as_text(content, f"the content of {what}"), []
        texts: list[str] = []
        thoughts: list[str] = []
        for part in content:
            kind = "text"
            if isinstance(part, dict):
                if (kind := part.get("type") or "text") not in _TEXT_PARTS + _THOUGHT_PARTS:
                    raise BadRow(f"{what} has a part of type {shown(kind)}. rayft trains on text only")
                key = next((key for key in _PART_KEYS if not is_missing(part.get(key))), None)
                if key is None:
                    raise BadRow(f"a part of {what} has nothing under the key 'text'. Fill it in")
                self.unused.update(
                    f"{name} (of a part)"
                    for name, value in part.items()
                    if name not in ("type", key) and not is_empty(value)
                )
                part = part[key]
            elif not isinstance(part, str | bytes):  # joined, [12, 7] would be learned as 127
                raise BadRow(f"the content of {what} is {shown(content)}, not text. Store it as a string")
            (texts if kind in _TEXT_PARTS else thoughts).append(as_text(part, f"a part of {what}"))
        return "".join(texts), thoughts


def _check_count(messages: int) -> None:
    if not 0 < messages <= MAX_MESSAGES:
        raise BadRow(f"it has {messages:,} messages. A conversation has from 1 to {MAX_MESSAGES:,}")
