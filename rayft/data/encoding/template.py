"""A chat template, and what rendering stand-in messages shows of how it begins and ends an answer."""

import contextlib
import datetime
import functools
import itertools
import re
from os.path import commonprefix
from typing import Any

from rayft.data.encoding.image_cells import MARK, in_parts
from rayft.data.encoding.text_tokenizer import any_of
from rayft.data.reading.rows import BadRow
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
ADVICE = "Change the row, or give another template, such as model.chat_template=chatml"
TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]"  # what looks like a marker, whether or not it is a token
STAND_INS = re.compile("\ue000([0-9]+)\ue001")
_PARAMETERS = {"type": "object", "properties": {"harbour": {"type": "string", "description": "A port."}}}
PROBE_TOOL = {
    "type": "function",
    "function": {"name": "tides", "description": "Tides.", "parameters": _PARAMETERS | {"required": []}},
}


def compile_template(source: str) -> Any:
    """The template in transformers' own sandbox. Its public renderer cannot be given a fixed date."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    template = _compile_jinja_template(source)
    template.globals = dict(template.globals)  # Jinja copies its ChainMap for each rendering, slowly
    return template


class ChatTemplate:
    header: str  # what the generation prompt adds
    lead: str  # where it adds nothing: what is written before an answer all the same
    closings: list[str]  # what ends the last answer and, if that differs, an earlier one
    ends_at_next_header: bool  # as in GLM's template, where an answer has no end of its own

    def __init__(
        self, source: str, variables: dict[str, Any], added_tokens: list[str], placeholder: str = ""
    ) -> None:
        """With the `placeholder` that it writes for an image, it takes contents with images' marks."""
        self.source, self._placeholder = source, placeholder
        self._variables: dict[str, Any] = {"documents": None, "strftime_now": _TODAY.strftime, **variables}
        self.token = re.compile(rf"\s*({any_of(added_tokens).pattern})")
        self._piece = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
        try:
            self._template = compile_template(source)
            self._takes_parts, self._probe_tools = self._find_needs()
            self.header, self.lead = self._find_beginnings()
            self.after_earlier_answer, last = self._after_answers()
            self.closings, self.ends_at_next_header = self._find_closings(self.after_earlier_answer, last)
        except Exception as error:
            cause = str(error).removesuffix(f". {ADVICE}")
            raise ModelError(
                f"The chat template cannot render a simple conversation: {cause}. "
                "Give a working one in model.chat_template."
            ) from None
        self.opener = tag[1] if (tag := re.search(rf"({TAG})\s*\Z", self.header)) else ""
        markers = (self.token.findall(closing) or re.findall(TAG, closing) for closing in self.closings)
        self.stops = [found[-1] for found in markers if found]
        self._ends = (*self.stops, *added_tokens)
        self.trailer = last.removeprefix("".join(self.closings[:1]))  # ends every rendering
        first, before_answer, *others = *self._gaps("user", "assistant", "user"), "", ""
        with_system = self._gaps("system", "user", "assistant", "user")
        gaps = (with_system or [first, before_answer, *others]) + self._gaps("user", "assistant", "tool")[2:]
        # Tags like <think> and <tool_response> come in pairs, and a message may hold them.
        tags = {tag for one in added_tokens if one.startswith("</") for tag in (one, one.replace("/", "", 1))}
        self.turn_tokens = set(self.token.findall("".join(gaps))) - tags
        self.marks_roles = bool(before_answer.strip())
        bos, marker = self._variables.get("bos_token", ""), re.compile(rf"\s*(?:{TAG})|{self.token.pattern}")
        starts = [
            marker.match(gap.removeprefix(bos)) or marker.match(gap) for gap in (first, *with_system[:1])
        ]
        opening = any_of(start[0].strip() for start in starts if start and self.marks_roles).pattern
        self._opening = re.compile(rf"\s*(?:{re.escape(bos)})?\s*(?:{opening})")
        self._last_marker = re.compile(rf"(?:{marker.pattern})\s*\w*\Z")

    def render(self, messages: list[dict[str, Any]], tools: Any = None, *, prompt: bool = False) -> str:
        if self._placeholder:
            messages = list(map(self._with_images, messages))
        if self._takes_parts:
            messages = list(map(_in_parts, messages))
        try:
            return self._template.render(
                messages=messages, tools=tools, add_generation_prompt=prompt, **self._variables
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRow(f"the chat template refuses it ({str(error)[:200]}). {ADVICE}") from None

    def shared_start(self, one: str, other: str) -> int:
        """How far two texts agree, in whole markers and words: <think> and <tool> share nothing."""
        if one.startswith(other) or other.startswith(one):
            return min(len(one), len(other))
        pairs = zip(self._piece.finditer(one), self._piece.finditer(other), strict=False)
        return next(first.start() for first, second in pairs if first[0] != second[0])

    def ends_in_token(self, text: str) -> bool:
        return text.endswith(self._ends)

    def is_in_prompt(self, messages: list[dict[str, Any]]) -> bool:
        """Whether the first message begins as a rendering does, and ends with a marker or a header."""
        text = messages[0]["content"]
        opening = self._opening.match(text)
        return bool(opening and self._last_marker.search(text[opening.end() :].rstrip()[-100:]))

    def _with_images(self, message: dict[str, Any]) -> dict[str, Any]:
        content = message["content"]
        if not (isinstance(content, str) and MARK.search(content)):
            return message
        if self._takes_images:
            return message | {"content": in_parts(content)}
        return message | {"content": MARK.sub(lambda _: self._placeholder, content)}

    @functools.cached_property
    def _takes_images(self) -> bool:
        """Whether it writes the placeholder for a part. If not, the placeholder goes in the text."""
        (question,) = stand_ins("user")
        parts = [{"type": "image"}, {"type": "text", "text": question["content"]}]
        with contextlib.suppress(BadRow):
            text = self.render([question | {"content": parts}], self._probe_tools)
            return self._placeholder in text and question["content"] in text
        return False

    def _gaps(self, *roles: str) -> list[str]:
        """The template's own text before each of such messages, or nothing if it refuses them."""
        try:
            return STAND_INS.split(self.render(stand_ins(*roles), self._probe_tools))[:-1:2]
        except BadRow:
            return []

    def _find_needs(self) -> tuple[bool, list[Any] | None]:
        """A template for images may take contents only as parts, and one for tools may fail without any."""
        messages = stand_ins("user", "assistant")
        for self._takes_parts, tools in itertools.product((False, True), (None, [PROBE_TOOL])):
            with contextlib.suppress(BadRow):
                if messages[1]["content"] in self.render(messages, tools):
                    return self._takes_parts, tools
        return False, None

    def _find_beginnings(self) -> tuple[str, str]:
        question = stand_ins("user")
        prompt = self.render(question, self._probe_tools, prompt=True)
        messages = stand_ins("user", "assistant")
        before, found, _ = self.render(messages, self._probe_tools).partition(messages[1]["content"])
        if not found:
            raise BadRow("it does not write the assistant's message")
        header = prompt[self.shared_start(prompt, self.render(question, self._probe_tools)) :]
        return header, before[len(prompt) :] if not header and before.startswith(prompt) else ""

    def _after_answers(self) -> tuple[str, str]:
        pieces = STAND_INS.split(
            self.render(stand_ins("user", "assistant", "user", "assistant"), self._probe_tools)
        )
        after = dict(zip(pieces[1::2], pieces[2::2], strict=True))
        return after.get("1", ""), after["3"]

    def _find_closings(self, earlier: str, last: str) -> tuple[list[str], bool]:
        following = self.token.match(earlier)
        if following and not last.strip():
            return [following[0]], True
        closings = [match[0] if (match := self.token.match(last)) else last.rstrip() or last]
        with_eos = closings[0] + self._variables.get("eos_token", "")
        if last.startswith(with_eos) and earlier.startswith(with_eos):
            closings = [with_eos]  # one token ends the text, one the turn
        elif earlier.startswith(last.rstrip()) and "".join(self.token.findall(last)) == last.strip() != "":
            closings = [last.rstrip()]
        if not earlier.startswith(closings[0]):
            # A lone token between an answer and the next question is that question's header.
            if following and self.token.search(earlier, following.end()):
                closings.append(following[0])
            elif not following:
                closings.append(commonprefix([earlier, closings[0]]).rstrip())  # noqa: RUF071 - not paths
        return [closing for closing in closings if closing], False


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def stand_ins(*roles: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": f"\ue000{index}\ue001"} for index, role in enumerate(roles)]
