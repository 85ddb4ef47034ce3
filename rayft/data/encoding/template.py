"""Rendering a conversation, and finding its answers in the text, for any chat template.

Nothing is ever searched for in a user's text. A stand-in takes an answer's place, and what the template
writes before and after the stand-in says where the real answer begins and ends.
"""

import datetime
import functools
import re
from collections.abc import Iterator
from os.path import commonprefix
from typing import Any

from rayft.data.encoding.conversation import Conversation
from rayft.data.reading.rows import BadRow, shown
from rayft.errors import ModelError

PLAIN_TEMPLATE = (
    "{% if tools %}{{ 'Tools: ' + tools | tojson + '\n\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ message.role | capitalize + ': ' + message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}"
    "{% if not loop.last or add_generation_prompt %}{{ '\n\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}"
)
# Some templates write today's date, which would make the same data differ from day to day.
_TODAY = datetime.datetime(2025, 1, 1)
_STAND_IN = "\ue000{}\ue001"
_STAND_INS = re.compile("\ue000([0-9]+)\ue001")
_ADVICE = "Change the row, or give another template in model.chat_template"

Span = tuple[int, int]
Bounds = tuple[int | None, int | None]  # a span, where known


def compile_template(source: str) -> Any:
    """The template in transformers' own sandbox. Its public renderer cannot be given a fixed date."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    template = _compile_jinja_template(source)
    template.globals = dict(template.globals)  # Jinja copies its ChainMap for each rendering, slowly
    return template


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str], added_tokens: list[str]) -> None:
        self._variables: dict[str, Any] = {
            **special_tokens,
            "documents": None,
            "strftime_now": _TODAY.strftime,
        }
        self._frame = functools.lru_cache(maxsize=256)(self._frame_of)
        try:
            self._template = compile_template(source)
            self._header, self._opening = self._find_beginnings()
            self.closings = self._find_closings(added_tokens)
        except Exception as error:
            cause = str(error).removesuffix(f". {_ADVICE}")
            raise ModelError(
                f"The chat template cannot render a simple conversation: {cause}. "
                "Give a working one in model.chat_template."
            ) from None

    def render(self, messages: list[dict[str, Any]], tools: Any = None, *, prompt: bool = False) -> str:
        try:
            return self._template.render(
                messages=messages, tools=tools, add_generation_prompt=prompt, **self._variables
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRow(f"the chat template refuses it ({str(error)[:200]}). {_ADVICE}") from None

    def answer_spans(self, conversation: Conversation, text: str) -> Iterator[Span]:
        """Where in `text`, the conversation's rendering, each answer lies, with its end of turn."""
        messages = conversation.messages
        if conversation.tools is None and all(len(message) == 2 for message in messages):
            if spans := self._spans_by_frame(messages, text):
                return (spans[index] for index in conversation.answers)
        else:
            for message in messages:
                _check_names_are_written("call of", message.get("tool_calls"), text)
            _check_names_are_written("tool", conversation.tools, text)
        return (self._span(conversation, index, text) for index in conversation.answers)

    def _find_beginnings(self) -> tuple[str, str]:
        """The role header, and what the model itself writes after it, such as an empty thought."""
        question = _stand_ins("user")
        prompt = self.render(question, prompt=True)
        before, found, _ = self.render(_stand_ins("user", "assistant")).partition(_STAND_IN.format(1))
        if not found:
            raise BadRow("it does not write the assistant's message")
        header = prompt[len(_shared_start(prompt, self.render(question))) :]
        return header, before[len(prompt) :] if header and before.startswith(prompt) else ""

    def _find_closings(self, added_tokens: list[str]) -> list[str]:
        """What ends the last answer and, if that differs, an earlier one. Empty if nothing does."""
        pieces = _STAND_INS.split(self.render(_stand_ins("user", "assistant", "user", "assistant")))
        after = dict(zip(pieces[1::2], pieces[2::2], strict=True))
        earlier, last = after.get("1", ""), after["3"]
        names = "|".join(map(re.escape, sorted(filter(str.strip, added_tokens), key=len, reverse=True)))
        token = re.compile(rf"\s*(?:{names or '(?!)'})")
        closings = [match[0] if (match := token.match(last)) else last.rstrip() or last]
        with_eos = closings[0] + self._variables.get("eos_token", "")
        if last.startswith(with_eos) and earlier.startswith(
            with_eos
        ):  # one token ends the text, one the turn
            closings = [with_eos]
        if not earlier.startswith(closings[0]):
            # A lone token between an answer and the next question is that question's header.
            if (match := token.match(earlier)) and token.search(earlier, match.end()):
                closings.append(match[0])
            elif not match:
                closings.append(_shared_start(earlier, closings[0]).rstrip())
        return [closing for closing in closings if closing]

    def _margins(self, before: str, after: str) -> tuple[int, int]:
        """How much of the template's text on each side of an answer belongs to it."""
        closing = max((len(closing) for closing in self.closings if after.startswith(closing)), default=0)
        return len(self._opening) if before.endswith(self._opening) else 0, closing

    def _frame_of(self, roles: tuple[str, ...]) -> list[str] | None:
        """The template's own text around messages with these roles, if it writes each once, in order."""
        try:
            pieces = _STAND_INS.split(self.render(_stand_ins(*roles)))
        except BadRow:
            return None
        written = [int(number) for number in pieces[1::2]]
        if dropped := sorted(set(range(len(roles))) - set(written)):
            raise BadRow(f"the chat template drops message {dropped[0] + 1} ({roles[dropped[0]]}). {_ADVICE}")
        return pieces[::2] if written == list(range(len(roles))) else None

    def _spans_by_frame(self, messages: list[dict[str, Any]], text: str) -> list[Span] | None:
        """The usual case, with no further rendering: the text is the frame with the contents put in."""
        frame = self._frame(tuple(message["role"] for message in messages))
        if frame is None:
            return None
        for change in (str, str.strip):
            contents = [change(message["content"]) for message in messages]
            if text == frame[0] + "".join(map(str.__add__, contents, frame[1:])):
                spans, at = [], 0
                for before, content, after in zip(frame, contents, frame[1:], strict=False):
                    opening, closing = self._margins(before, after)
                    at += len(before) + len(content)
                    spans.append((at - len(content) - opening, at + closing))
                return spans
        return None

    def _span(self, conversation: Conversation, index: int, text: str) -> Span:
        message = conversation.messages[index]
        start, end = self._bounds_by_stand_in(conversation, index, text)
        if start is None or end is None:
            start, end = self._bounds_by_prefix(conversation, index, text, start)
        if start is None or end is None or start > end:
            raise BadRow(f"cannot tell where the chat template puts message {index + 1}. {_ADVICE}")
        _check_names_are_written("call of", message.get("tool_calls"), text[start:end])
        return start, end

    def _bounds_by_stand_in(self, conversation: Conversation, index: int, text: str) -> Bounds:
        # The stand-in's number has more digits than any that the text may hold.
        digits = max(map(len, _STAND_INS.findall(text)), default=0) + 1
        stand_in = _STAND_IN.format("0" * digits)
        messages = list(conversation.messages)
        messages[index] = {"role": "assistant", "content": stand_in}
        try:
            before, after = self.render(messages, conversation.tools).split(stand_in)
        except (BadRow, ValueError):
            return None, None
        opening, closing = self._margins(before, after)
        start: int | None = len(before) - opening
        if not text.startswith(before[:start]):
            # A header may end in an empty thought, which a real one replaces.
            same = len(_shared_start(before, text))
            start = self._end_of_prompt(conversation, index, text)
            if start is None and len(before) - opening - same < len(self._header):
                start = same
        if not text.endswith(after[closing:]) or self._hides_result(
            messages, index, conversation.tools, stand_in
        ):
            return start, None
        return start, len(text) - len(after) + closing

    def _hides_result(self, messages: list[dict[str, Any]], index: int, tools: Any, stand_in: str) -> bool:
        """Some templates write a tool's result only beside its call, where it would pass for the answer."""
        if index + 1 == len(messages) or messages[index + 1]["role"] != "tool":
            return False
        marked = [
            *messages[: index + 1],
            {**messages[index + 1], "content": stand_in},
            *messages[index + 2 :],
        ]
        return self.render(marked, tools).count(stand_in) < 2

    def _bounds_by_prefix(
        self, conversation: Conversation, index: int, text: str, start: int | None
    ) -> Bounds:
        """For templates in which other turns depend on this one, as a tool's result may on its call."""
        messages, tools = conversation.messages, conversation.tools
        if start is None:
            start = self._end_of_prompt(conversation, index, text)
        through = self.render(messages[: index + 1], tools).rstrip()
        return start, len(through) if text.startswith(through) else None

    def _end_of_prompt(self, conversation: Conversation, index: int, text: str) -> int | None:
        prompt = self.render(conversation.messages[:index], conversation.tools, prompt=True)
        return len(prompt) if text.startswith(prompt) else None


def _stand_ins(*roles: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": _STAND_IN.format(index)} for index, role in enumerate(roles)]


def _shared_start(one: str, other: str) -> str:
    return commonprefix([one, other])  # noqa: RUF071 - these are not paths


def _check_names_are_written(what: str, functions: list[Any] | None, text: str) -> None:
    """A template that knows no tools drops them without a word, and the model would learn empty answers."""
    for item in functions or []:
        function = item.get("function", item) if isinstance(item, dict) else None
        name = function.get("name") if isinstance(function, dict) else None
        if isinstance(name, str) and name not in text:
            raise BadRow(f"the chat template does not write the {what} {shown(name)}. {_ADVICE}")
