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

from rayft.data.conversation import Conversation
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


def compile_template(source: str) -> Any:
    """The template in transformers' own sandbox. Its public renderer cannot be given a fixed date."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(source)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str], added_tokens: list[str]) -> None:
        self._variables = {**special_tokens, "documents": None, "strftime_now": _TODAY.strftime}
        self._frame = functools.lru_cache(maxsize=256)(self._frame_of)
        try:
            self._template = compile_template(source)
            self._opening = self._find_opening()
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
            _check_tools_are_written(conversation, text)
        return (self._span(conversation, index, text) for index in conversation.answers)

    def _find_opening(self) -> str:
        """What the model itself writes between the role header and an answer, such as an empty thought."""
        question = _stand_ins("user")
        prompt = self.render(question, prompt=True)
        before, found, _ = self.render(_stand_ins("user", "assistant")).partition(_STAND_IN.format(1))
        if not found:
            raise BadRow("it does not write the assistant's message")
        has_header = prompt != self.render(question)
        return before[len(prompt) :] if has_header and before.startswith(prompt) else ""

    def _find_closings(self, added_tokens: list[str]) -> list[str]:
        """What ends the last answer and, if that differs, an earlier one. Empty if nothing does."""
        pieces = _STAND_INS.split(self.render(_stand_ins("user", "assistant", "user", "assistant")))
        after = dict(zip(pieces[1::2], pieces[2::2], strict=True))
        earlier, last = after.get("1", ""), after["3"]
        names = "|".join(map(re.escape, sorted(filter(str.strip, added_tokens), key=len, reverse=True)))
        token = re.compile(rf"\s*(?:{names or '(?!)'})")
        closings = [match[0] if (match := token.match(last)) else last.rstrip() or last]
        if not earlier.startswith(closings[0]):
            # A lone token between an answer and the next question is that question's header.
            if (match := token.match(earlier)) and token.search(earlier, match.end()):
                closings.append(match[0])
            elif not match:
                closings.append(commonprefix([earlier, closings[0]]).rstrip())  # noqa: RUF071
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
        span = self._span_by_stand_in(conversation, index, text) or self._span_by_prefix(
            conversation, index, text
        )
        if span is None:
            raise BadRow(f"cannot tell where the chat template puts message {index + 1}. {_ADVICE}")
        return span

    def _span_by_stand_in(self, conversation: Conversation, index: int, text: str) -> Span | None:
        # The stand-in's number has more digits than any that the text may hold.
        digits = max(map(len, _STAND_INS.findall(text)), default=0) + 1
        stand_in = _STAND_IN.format("0" * digits)
        messages = list(conversation.messages)
        messages[index] = {"role": "assistant", "content": stand_in}
        try:
            before, after = self.render(messages, conversation.tools).split(stand_in)
        except (BadRow, ValueError):
            return None
        opening, closing = self._margins(before, after)
        start, end = len(before) - opening, len(text) - len(after) + closing
        fits = start <= end and text.startswith(before[:start]) and text.endswith(after[closing:])
        return (start, end) if fits else None

    def _span_by_prefix(self, conversation: Conversation, index: int, text: str) -> Span | None:
        """For templates in which other turns depend on this one, as a tool's result may on its call."""
        messages, tools = conversation.messages, conversation.tools
        prompt = self.render(messages[:index], tools, prompt=True)
        through = self.render(messages[: index + 1], tools).rstrip()
        fits = through.startswith(prompt) and text.startswith(through)
        return (len(prompt), len(through)) if fits else None


def _stand_ins(*roles: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": _STAND_IN.format(index)} for index, role in enumerate(roles)]


def _check_tools_are_written(conversation: Conversation, text: str) -> None:
    """A template that knows no tools drops them without a word, and the model would learn empty answers."""
    calls = [call for message in conversation.messages for call in message.get("tool_calls", ())]
    for what, items in (("call of", calls), ("tool", conversation.tools or [])):
        for item in items:
            function = item.get("function", item) if isinstance(item, dict) else None
            name = function.get("name") if isinstance(function, dict) else None
            if isinstance(name, str) and name not in text:
                raise BadRow(f"the chat template does not write the {what} {shown(name)}. {_ADVICE}")
