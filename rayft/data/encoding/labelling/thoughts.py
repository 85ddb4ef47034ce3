"""Putting back the last answer's thought, where a template opens one in its prompt and writes none."""

import re

from rayft.data.encoding.conversation import THOUGHT, Message
from rayft.data.encoding.labelling.bounds import Answer
from rayft.data.encoding.template import ChatTemplate

_OPENING = re.compile(r"([<\[])([\w:]{1,40}[>\]])(\s*)\Z")


def with_thought(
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
