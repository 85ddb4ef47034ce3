"""A conversation's text, the stretches of it to learn, and what the template left out."""

import functools
import re
from dataclasses import dataclass, field

from rayft.data.encoding.conversation import THOUGHT, Conversation, Message
from rayft.data.encoding.labelling.bounds import Answer, Bounds, Span, answer_by_prefix
from rayft.data.encoding.labelling.dialect import Dialect
from rayft.data.encoding.labelling.marks import (
    Losses,
    Marked,
    check_unmarked_arguments,
    dropped,
    drops_schemas,
    omissions,
)
from rayft.data.encoding.template import STAND_INS, ChatTemplate, stand_ins
from rayft.data.reading.rows import BadRow

_OPENING = re.compile(r"([<\[])([\w:]{1,40}[>\]])(\s*)\Z")


@dataclass(frozen=True)
class Labelled:
    text: str
    spans: dict[int, list[Span]]  # of each answer to learn
    losses: Losses = field(default_factory=set)

    def lost(self) -> set[str]:
        """The remarks on what the template left out. A prompt would also lose that of an unlearned answer."""
        kinds = {what for index, what in self.losses if what in ("name", "schema") or index in self.spans}
        return {f"lost_{what.removeprefix('inline_')}" for what in kinds}


@dataclass(frozen=True)
class _Frame:
    """The template's own text around plain messages."""

    pieces: list[str]
    margins: dict[int, tuple[int, int]]  # how much of it, before and after each answer, belongs to that
    missing_stop: str


def untemplated(conversation: Conversation, ends: tuple[str, ...]) -> Labelled:
    """The messages end to end. An answer that has none of those end tokens gets the first."""
    if conversation.tools or any(len(message) > 2 for message in conversation.messages):
        raise BadRow("it has tools, calls, thoughts or names, which take a template. Remove template: false")
    text, spans = "", {}
    for index, message in enumerate(conversation.messages):
        content = message["content"]
        if message["role"] == "assistant":
            content += "" if content.rstrip().endswith(ends) else "".join(ends[:1])
            spans[index] = [(len(text), len(text) + len(content.rstrip()))]
        text += content
    return Labelled(text, {index: spans[index] for index in conversation.answers})


class Labeller:
    def __init__(self, template: ChatTemplate) -> None:
        self.template, self._dialect = template, Dialect(template)
        self._frame = functools.lru_cache(maxsize=256)(self._frame_of)

    def labelled(self, conversation: Conversation) -> Labelled:
        messages = conversation.messages
        if conversation.tools is None and all(len(message) == 2 for message in messages):
            text = self.template.render(messages)
            return self._by_frame(conversation, text) or self._by_marks(conversation, text)
        faults = []
        for attempt in self._dialect.attempts(conversation):
            try:
                return self._by_marks(attempt, self._dialect.render(attempt.messages, attempt.tools))
            except BadRow as fault:
                faults.append(fault)
        raise faults[-1]

    def prompt(self, asked: Conversation) -> str:
        """The messages, and then the generation prompt."""
        faults, lead = [], self.template.lead.rstrip(" ")  # a space is part of the answer's first token
        if asked.tools is None and all(len(message) == 2 for message in asked.messages):
            # This refuses a message that the template would leave out.
            self._frame((*(message["role"] for message in asked.messages), "assistant"))
        for attempt in self._dialect.attempts(asked):
            try:
                return self._dialect.render(attempt.messages, attempt.tools, prompt=True) + lead
            except BadRow as fault:
                faults.append(fault)
        raise faults[-1]

    def _by_marks(self, conversation: Conversation, text: str) -> Labelled:
        template, dialect, messages = self.template, self._dialect, conversation.messages
        marked = Marked(messages, text)
        found = marked.found_in(dialect.render(marked.messages, conversation.tools))
        losses = omissions(conversation, marked, found)
        if conversation.tools and drops_schemas(
            conversation.tools, functools.partial(dialect.render, messages)
        ):
            losses.add((-1, "schema"))
        if found.text == text:
            find = Bounds(template, dialect, conversation, marked, found).answer
        else:
            find = functools.partial(answer_by_prefix, template, dialect, conversation, text=text)
        answers = {index: find(index) for index in conversation.answers}
        for index, answer in answers.items():
            if calls := messages[index].get("tool_calls"):
                start, end = answer.spans[0]
                check_unmarked_arguments(calls, text[start:end])
                if template.stops and not answer.missing_stop and not template.ends_in_token(text[start:end]):
                    losses.add((index, "stop"))
        whole = text + "".join(answer.missing_stop for answer in answers.values())
        last = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
        kind = next((kind for kind in ("thought", "inline_thought") if (last, kind) in losses), None)
        if kind and last in answers:
            inline = kind == "inline_thought"
            if restored := _with_thought(template, whole, answers[last], messages[last], inline=inline):
                whole, answers[last] = restored
                losses.remove((last, kind))
        return Labelled(whole, {index: answer.spans for index, answer in answers.items()}, losses)

    def _frame_of(self, roles: tuple[str, ...]) -> _Frame | None:
        """The template's text around such messages. None unless it writes each of them once, in order."""
        messages = stand_ins(*roles)
        try:
            text = self.template.render(messages)
        except BadRow:
            return None
        contents = list(STAND_INS.finditer(text))
        written = [int(content[1]) for content in contents]
        if absent := sorted(set(range(len(roles))) - set(written)):
            raise dropped(absent[0], roles[absent[0]])
        if written != list(range(len(roles))):
            return None
        answers = [index for index, role in enumerate(roles) if role == "assistant"]
        labelled = self._by_marks(Conversation(messages, answers), text)
        margins = {
            index: (contents[index].start() - spans[0][0], spans[0][1] - contents[index].end())
            for index, spans in labelled.spans.items()
        }
        return _Frame(STAND_INS.split(text)[::2], margins, labelled.text[len(text) :])

    def _by_frame(self, conversation: Conversation, text: str) -> Labelled | None:
        """The usual case, with no further rendering: the text is the frame with the contents put in."""
        messages = conversation.messages
        frame = self._frame(tuple(message["role"] for message in messages))
        if frame is None:
            return None
        for change in (str, str.strip):
            contents = [change(message["content"]) for message in messages]
            if text == frame.pieces[0] + "".join(map(str.__add__, contents, frame.pieces[1:])):
                spans, at = {}, 0
                for index, (before, content) in enumerate(zip(frame.pieces, contents, strict=False)):
                    at += len(before) + len(content)
                    if margins := frame.margins.get(index):
                        if self._repeats_prompt(content):
                            return None
                        spans[index] = [(at - len(content) - margins[0], at + margins[1])]
                return Labelled(text + frame.missing_stop, {i: spans[i] for i in conversation.answers})
        return None

    def _repeats_prompt(self, answer: str) -> bool:
        """Whether it begins with the tag that the generation prompt ends with, as a thought does."""
        return bool(self.template.opener) and answer.startswith(self.template.opener)


def _with_thought(
    template: ChatTemplate, text: str, answer: Answer, message: Message, *, inline: bool
) -> tuple[str, Answer] | None:
    """The text as the model sees and writes it, and the answer's place there. None if no thought opens."""
    opening = _OPENING.search(answer.prompt_end[-100:])
    if not opening or len(answer.spans) > 1:
        return None
    opener, closer = opening[1] + opening[2], f"{opening[1]}/{opening[2]}"
    is_header = opener not in answer.unwritten and closer not in template.source
    if is_header or any(closer in closing for closing in template.closings):
        return None
    if inline:
        thought, found, rest = message["content"].rpartition(closer)
        if not found:
            return None
        thought = thought.lstrip().removeprefix(opener)
        thought = (
            (thought.lstrip() if opening[3] else thought) + closer + rest[: len(rest) - len(rest.lstrip())]
        )
    else:
        line_end = "\n" * ("\n" in opening[3])
        thought = message[THOUGHT].strip() + line_end + closer + 2 * line_end
    ((start, end),) = answer.spans
    empty = re.compile(rf"\s*(?:(?:{re.escape(opener)})?\s*{re.escape(closer)}\s*)?").match(text, start, end)
    resumes = empty.end() if empty else start
    prompt = text[:start] + answer.unwritten
    span = len(prompt), len(prompt) + len(thought) + end - resumes
    return prompt + thought + text[resumes:], Answer([span])
