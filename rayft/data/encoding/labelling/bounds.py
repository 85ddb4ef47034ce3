"""Where an answer lies in a rendering: from its generation prompt through the token that stops it."""

import itertools
from dataclasses import dataclass

from rayft.data.encoding.conversation import Conversation, Message
from rayft.data.encoding.labelling.dialect import Dialect
from rayft.data.encoding.labelling.marks import Found, Marked
from rayft.data.encoding.template import ADVICE, ChatTemplate
from rayft.data.reading.rows import BadRow

Span = tuple[int, int]


@dataclass(frozen=True)
class Answer:
    spans: list[Span]  # two, where a template puts a call's result before the message's content
    prompt_end: str = ""  # the end of the answer's generation prompt
    unwritten: str = ""  # as much of that as the rendering lacks, such as the tag that opens a thought
    missing_stop: str = ""  # to add at the end of the rendering, where the next header would stand


class Bounds:
    """Only the template's own text is examined: the gaps between one message's marks and another's."""

    def __init__(
        self,
        template: ChatTemplate,
        dialect: Dialect,
        conversation: Conversation,
        marked: Marked,
        found: Found,
    ) -> None:
        self._template, self._dialect, self._conversation = template, dialect, conversation
        self._marked, self._text = marked, found.text
        self._order = list(found.places.items())
        self._runs: dict[int, list[range]] = {}  # of each message: its stretches of `_order`
        owners = [marked.marks[number].message for number, _ in self._order]
        for owner, group in itertools.groupby(range(len(owners)), owners.__getitem__):
            members = list(group)
            self._runs.setdefault(owner, []).append(range(members[0], members[-1] + 1))
        self._prompt_ends: dict[tuple[str, str], str | None] = {}

    def answer(self, index: int) -> Answer:
        runs = self._runs[index]
        start, prompt_end, unwritten = self._start(index, runs[0].start)
        spans, missing = list[Span](), ""
        for run in runs:
            end, missing = self._end(index, run, is_parted=len(runs) > 1)
            spans.append((self._order[run.start][1] if spans else start, end))
        return Answer(spans, prompt_end, unwritten, missing)

    def _start(self, index: int, first: int) -> tuple[int, str, str]:
        template, messages = self._template, self._conversation.messages
        anchor, at = self._order[first - 1] if first else (None, 0)
        gap = self._text[at : self._order[first][1]]
        # Equal gaps have equal prompts, which saves a long conversation a rendering for each answer.
        key = messages[index - 1]["role"], gap
        if key not in self._prompt_ends:
            self._prompt_ends[key] = self._after(anchor, self._marked.messages[:index], prompt=True)
        tail = self._prompt_ends[key]
        shared = 0 if tail is None else template.shared_start(tail, gap)
        if tail is not None and shared == len(tail):
            return at + shared + len(template.lead) * gap.startswith(template.lead, shared), tail, ""
        if tail is not None and (not template.header or len(tail) - shared < len(template.header)):
            return at + shared, tail, tail[shared:]
        # What precedes the header differs in a prompt, or there can be no prompt.
        header = template.header or template.lead
        matches = [(template.shared_start(header, gap[place:]), place) for place in _all(header[:1], gap)]
        length, place = max(matches, default=(0, len(gap)))
        if not length and "tool_calls" in messages[index]:
            raise unplaced(index)
        return at + (place + length if length else len(gap)), header, header[length:]

    def _end(self, index: int, run: range, *, is_parted: bool) -> tuple[int, str]:
        template, (last, at) = self._template, self._order[run[-1]]
        is_last = run.stop == len(self._order)
        gap = self._text[at : None if is_last else self._order[run.stop][1]]
        if any(self._marked.marks[self._order[place][0]].kind == "call" for place in run):
            length, missing = self._end_of_calls(index, last, gap, is_last=is_last, is_parted=is_parted)
            return at + length, missing
        content = self._conversation.messages[index]["content"]
        space = template.shared_start(content[len(content.rstrip()) :] if content.strip() else "", gap)
        for kept in range(space, -1, -1):
            if lengths := [len(closing) for closing in template.closings if gap.startswith(closing, kept)]:
                return at + kept + max(lengths), ""
        if template.ends_at_next_header:
            if header := template.token.match(gap):
                return at + header.end(), ""
            if is_last and not gap.strip():
                return len(self._text) + len(template.stops[0]), template.stops[0]
        return at + (self._through_first_stop(gap) or space), ""

    def _end_of_calls(
        self, index: int, last: int, gap: str, *, is_last: bool, is_parted: bool
    ) -> tuple[int, str]:
        """A call ends where it would end the conversation. What follows that belongs to its result."""
        template, messages = self._template, self._marked.messages
        through = [*messages[:index], messages[index] | {"content": ""} if is_parted else messages[index]]
        if (tail := self._after(last, through)) is None:
            raise unplaced(index)
        tail = tail.removesuffix(template.trailer)
        own = gap[: template.shared_start(tail, gap)].rstrip()
        if not template.ends_at_next_header:
            # A template may write more of a call, such as its id, once it is answered.
            return self._through_first_stop(own if own == tail.rstrip() else gap) or len(own), ""
        if not is_last:
            header = template.token.match(gap, len(own))
            return header.end() if header else len(own), ""
        result = {"role": "tool", "content": "", "tool_call_id": messages[index]["tool_calls"][0].get("id")}
        header = template.token.match(self._after(last, [*through, result]) or "", len(own))
        stop = header[1] if header else template.stops[0]
        return len(gap) + len(stop), stop

    def _through_first_stop(self, text: str) -> int:
        return min((text.index(stop) + len(stop) for stop in self._template.stops if stop in text), default=0)

    def _after(self, mark: int | None, messages: list[Message], *, prompt: bool = False) -> str | None:
        """What follows a mark when only these messages are rendered."""
        try:
            rendering = self._dialect.render(messages, self._conversation.tools, prompt=prompt)
        except BadRow:
            return None
        found = self._marked.found_in(rendering)
        at = 0 if mark is None else found.places.get(mark)
        return None if at is None else found.text[at:]


def answer_by_prefix(
    template: ChatTemplate, dialect: Dialect, conversation: Conversation, index: int, text: str
) -> Answer:
    """Finds an answer without marks, which disturb a template that writes a message's length, say."""
    messages, tools = conversation.messages, conversation.tools
    prompt = dialect.render(messages[:index], tools, prompt=True)
    through = dialect.render(messages[: index + 1], tools).rstrip()
    start = template.shared_start(prompt, text)
    if len(prompt) - start >= max(len(template.header), 1):
        raise unplaced(index)
    last_stop = max(
        (through.rfind(stop) + len(stop) for stop in template.stops if stop in through), default=0
    )
    end = last_stop if last_stop > start and not text.startswith(through) else len(through)
    if not text.startswith(through[:end]):
        raise unplaced(index)
    missing = ""
    if template.ends_at_next_header and (header := template.token.match(text, end)):
        end = header.end()
    elif template.ends_at_next_header and not text[end:].strip():
        end, missing = len(text) + len(template.stops[0]), template.stops[0]
    return Answer([(start, max(start, end))], prompt, prompt[start:], missing)


def unplaced(index: int) -> BadRow:
    return BadRow(f"cannot tell where the chat template puts message {index + 1}. {ADVICE}")


def _all(character: str, text: str) -> list[int]:
    return [place for place, other in enumerate(text) if other == character]
