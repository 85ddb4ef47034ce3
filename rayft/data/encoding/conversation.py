"""The one type that every chat-like format becomes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rayft.batch import Image
from rayft.data.encoding.image_cells import MARK, ImageSource, RowImages, media_in, medium_of, not_for_rayft
from rayft.data.encoding.tools import calls_from, has_null, result_from, result_message, tools_from
from rayft.data.encoding.values import (
    as_flag,
    as_list,
    as_text,
    decoded,
    inside,
    is_empty,
    is_missing,
    letters,
    optional_text,
    structure_in,
)
from rayft.data.reading.row_format import MEDIA
from rayft.data.reading.rows import BadRow, has_lost_null, shown

MAX_MESSAGES = 10_000
THOUGHT = "reasoning_content"
THOUGHT_KEYS = (THOUGHT, "thinking", "reasoning", "thought", "tool_plan")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bot", "model", "function_call", "tool_call"), "assistant"
    ),
    **dict.fromkeys(
        ("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"
    ),
}
_CONTENT_KEYS = ("content", "value", "parts")
_TEXT_TYPES = ("text", "input_text", "output_text")
_THOUGHT_TYPES = ("thinking", "reasoning")
# What a part of a content is, by the key that holds it in OpenAI's, Bedrock's or Vertex's format.
_PARTS = {
    **dict.fromkeys(("text", "value", "content"), "text"),
    **dict.fromkeys((*_THOUGHT_TYPES, "reasoningContent"), "thought"),
    **dict.fromkeys(("toolUse", "functionCall", "function_call"), "call"),
    **dict.fromkeys(("toolResult", "functionResponse", "function_response"), "result"),
}
# Each key, and the value with which it keeps a message out of the loss.
_FLAGS = dict.fromkeys(("weight", "loss_weight", "loss", "loss_scale", "train", "training"), False)
_FLAGS["masked"] = True

Message = dict[str, Any]
Turn = tuple[Message, bool]  # and whether it is learned


class SpelledImage(NamedTuple):
    image: Image
    spelling: str  # what the model's processor writes for it


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # a content is a string with a MARK for each image. A thought is under THOUGHT
    answers: list[int]  # the assistant messages to learn
    tools: list[Any] | None = None
    remarks: set[str] = field(default_factory=set)  # what `Tally.warnings` reports
    unused: set[str] = field(default_factory=set)  # keys that hold something and play no part
    sources: tuple[ImageSource, ...] = ()  # of its images, as the row gives them
    images: tuple[SpelledImage, ...] = ()  # once they are read

    def ending_with(self, answer: int) -> "Conversation":
        messages = self.messages[: answer + 1]
        count = sum(len(MARK.findall(message["content"])) for message in messages) if self.images else 0
        return Conversation(messages, [answer], self.tools, images=self.images[:count])


def messages_in(cell: Any, *, ends_in_answer: bool) -> list[Any] | None:
    """Text counts only if it is nothing but messages, which end as a prompt or an answer does."""
    items = structure_in(cell)
    if not isinstance(items, list) or not items or not all(isinstance(item, dict) for item in items):
        return None
    if items is cell:
        return items if any(item.keys() & {"role", "from"} for item in items) else None
    is_whole = all(_role_of(item) and item.keys() & {*_CONTENT_KEYS, "tool_calls"} for item in items)
    return items if is_whole and (_role_of(items[-1]) == "assistant") == ends_in_answer else None


def _role_of(message: dict[str, Any]) -> str | None:
    return _ROLES.get(str(message.get("role") or message.get("from")).strip().lower())


class CellReader:
    """Reads messages from a row's cells, which are given by the part that they play."""

    def __init__(self, cells: dict[str, Any]) -> None:
        self.cells, self._images = cells, RowImages(cells)
        self.remarks: set[str] = set()
        self.unused: set[str] = set()
        self.passed_over: dict[str, Any] = {}  # cells for which the messages have something of their own

    def conversation(self, turns: list[Turn] | None = None) -> Conversation:
        """The row's own turns, or those given, with what the row has around them."""
        cells = self.cells
        self.unused.update({name for name in MEDIA if not is_empty(cells.get(name))} - {*media_in(cells)})
        if turns is None and "messages" in cells:
            turns = self.turns(cells["messages"], "messages")
        elif turns is None:
            turns = self.answered(self.prompt(), cells["completion"], "completion")
        turns = self._history(cells.get("history")) + turns
        if system := self._system(cells.get("system")):
            if turns[0][0]["role"] != "system":
                turns.insert(0, ({"role": "system", "content": system}, False))
            elif system != turns[0][0]["content"]:
                self.passed_over["system"] = system
        if has_lost_null(cells.get("tools")):
            self.remarks.add("lost_null")
        messages, sources = self._images.placed([message for message, _ in turns])
        if any(message["role"] == "user" and not message["content"].strip() for message in messages):
            self.remarks.add("empty_question")
        answers = [
            i for i, (message, learned) in enumerate(turns) if learned and message["role"] == "assistant"
        ]
        tools = tools_from(cells.get("tools"))
        return Conversation(messages, answers, tools, set(self.remarks), self.unused, sources)

    def prompt(self) -> list[Turn]:
        value, context = self.cells.get("prompt"), optional_text(self.cells.get("input"), "input")
        if items := messages_in(value, ends_in_answer=False):
            messages = [message for message, _ in self.turns(items, "prompt")]
        else:
            text = "" if context and is_missing(value) else as_text(value, "the prompt")
            messages = [{"role": "user", "content": text}]
        if context:
            messages[-1]["content"] = "\n\n".join(filter(str.strip, (messages[-1]["content"], context)))
        return [(message, False) for message in messages]

    def answered(self, prompt: list[Turn], answer: Any, what: str) -> list[Turn]:
        """The prompt and then the answer, with the prompt once if the answer's messages repeat it."""
        if items := messages_in(answer, ends_in_answer=True):
            turns = self.turns(items, what)
            if not prompt or all(message["role"] != "user" for message, _ in turns):
                return prompt + turns
            if end := _end_of_repeat(prompt, turns):
                system = [turn for turn in prompt if turn[0]["role"] == "system" and turn[0] != turns[0][0]]
                return system + [(message, False) for message, _ in turns[:end]] + turns[end:]
            if turns[0][0]["role"] == "assistant" or prompt[-1][0]["role"] != "user":
                return prompt + turns
            # JSON text is then a dialogue that the prompt asks for.
            if not isinstance(answer, str) or answer.startswith("[{'"):
                self.pass_over("prompt", "input")
                return turns
        text = "" if is_missing(answer) else as_text(answer, f"the {what}")
        return [*prompt, ({"role": "assistant", "content": text}, True)]

    def pass_over(self, *parts: str) -> None:
        self.passed_over |= {part: self.cells[part] for part in parts if not is_empty(self.cells.get(part))}

    def turns(self, value: Any, what: str) -> list[Turn]:
        items = as_list(value, what)
        _check_count(len(items))
        turns: list[Turn] = []
        for number, item in enumerate(items, 1):
            self._add(turns, decoded(item, f"message {number}"), f"message {number}")
        return turns

    def _system(self, value: Any) -> str:
        """Text, Bedrock's list of parts, or Vertex's object around one."""
        stored = structure_in(value)
        parts = stored.get("parts") if isinstance(stored, dict) else stored
        if not isinstance(parts, list) or (isinstance(value, str) and not parts):
            return optional_text(value, "system")
        if all(isinstance(part, dict) and "text" in part for part in parts):
            value = "".join(self._parts(parts, "the system message")["text"])
        return optional_text(value, "system")

    def _history(self, value: Any) -> list[Turn]:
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

    def _add(self, turns: list[Turn], item: Any, what: str) -> None:
        """Each key is taken out of `fields` as it is used."""
        if not isinstance(item, dict):
            raise BadRow(f"{what} is {shown(item)}. Write it as an object with role and content")
        fields = {key: value for key, value in item.items() if not is_missing(value)}
        role, speaker = _role_of(fields), fields.pop("role" if "role" in fields else "from", None)
        content = fields.pop(next((key for key in _CONTENT_KEYS if key in fields), ""), None)
        if "candidates" in fields:
            raise BadRow(f"{what} holds candidates. In a last message, objective.name=dpo learns from those")
        for name in media_in(fields):
            if name.startswith("image"):
                raise BadRow(f"{what} has {name} beside its content. Give images as parts, or in a column")
            raise not_for_rayft(what, name)
        if speaker in ("function_call", "tool_call"):
            content, given = None, content
        else:
            given = fields.pop("function_call" if is_empty(fields.get("tool_calls")) else "tool_calls", None)
        if role == "tool":
            content = result_from(content, _TEXT_TYPES)
        parts = self._parts("" if role == "assistant" and content is None else content, what)
        for result in parts["result"]:  # each is a message of its own
            self._add(turns, result_message(result, what), what)
        if parts["result"] and not parts["text"] and not parts["call"]:
            return
        if role is None:
            raise BadRow(f"{what} has the role {shown(speaker)}. Use system, user, assistant or tool")
        message: Message = {"role": role, "content": "".join(parts["text"])}
        if not is_empty(given := parts["call"] or given):
            message["tool_calls"] = calls = calls_from(given, what, self.unused)
            if any(has_null(call["function"]["arguments"]) for call in calls):
                self.remarks.add("null_argument")
            if has_lost_null(given):
                self.remarks.add("lost_null")
        for key in ("name", "tool_call_id"):
            if key in fields:
                message[key] = as_text(fields.pop(key), f"{key} of {what}")
        thoughts = [
            optional_text(fields.pop(key) or None, f"{key} of {what}")
            for key in THOUGHT_KEYS
            if key in fields
        ]
        if thought := "\n\n".join(dict.fromkeys(filter(str.strip, parts["thought"] + thoughts))):
            message[THOUGHT] = thought
        learned = self._is_learned(fields, role, what)
        self.unused.update(f"{key} (of a message)" for key, value in fields.items() if not is_empty(value))
        # ms-swift writes each call of one answer as a message.
        if speaker == "tool_call" and turns and (turns[-1][0]["role"], turns[-1][1]) == (role, learned):
            turns[-1][0].setdefault("tool_calls", []).extend(message.get("tool_calls", ()))
        else:
            turns.append((message, learned))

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

    def _parts(self, content: Any, what: str) -> dict[str, list[Any]]:
        """A content's texts, thoughts, calls and results."""
        parts: dict[str, list[Any]] = {"text": [], "thought": [], "call": [], "result": []}
        for part in content if isinstance(content, list) else [as_text(content, f"the content of {what}")]:
            kind = "text"
            if isinstance(part, dict):
                kind, part = self._part(part, what)
            elif not isinstance(part, str | bytes):  # joined, [12, 7] would be learned as 127
                raise BadRow(f"the content of {what} is {shown(content)}, not text. Store it as a string")
            parts[kind].append(as_text(part, f"a part of {what}") if kind in ("text", "thought") else part)
        return parts

    def _part(self, part: dict[str, Any], what: str) -> tuple[str, Any]:
        if (medium := medium_of(part)) == "image":
            return "text", self._images.mark_for(part, what)
        if medium:
            raise not_for_rayft(what, medium)
        key = next((key for key in _PARTS if not is_missing(part.get(key))), None)
        if key is None or (part.get("type") or "text") not in _TEXT_TYPES + _THOUGHT_TYPES:
            raise BadRow(f"{what} has the part {shown(part)}, which is neither text nor an image. Remove it")
        others = (name for name, value in part.items() if not is_empty(value))
        self.unused.update(f"{name} (of a part)" for name in others if name not in ("type", "thought", key))
        value = part[key]
        if key == "reasoningContent":
            value = inside(inside(value).get("reasoningText")).get("text")
        is_thought = part.get("type") in _THOUGHT_TYPES or part.get("thought") is True
        return "thought" if is_thought else _PARTS[key], value


def _end_of_repeat(prompt: list[Turn], turns: list[Turn]) -> int:
    """Where the turns have said again, in its order, all that the prompt says. 0 if they do not."""
    said = enumerate(((message["role"], letters(message["content"])) for message, _ in turns), 1)
    end = 0
    for asked in ((one["role"], letters(one["content"])) for one, _ in prompt if one["role"] != "system"):
        if not (end := next((number for number, again in said if again == asked), 0)):
            break
    return end


def _check_count(messages: int) -> None:
    if not 0 < messages <= MAX_MESSAGES:
        raise BadRow(f"it has {messages:,} messages. A conversation has from 1 to {MAX_MESSAGES:,}")
