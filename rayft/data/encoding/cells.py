"""The one way from a row to what it holds. No tokenizer takes part."""

import dataclasses
import itertools
import json
import shlex
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from rayft.batch import ExampleKind
from rayft.data.encoding.content import (
    NO_ANSWER,
    Content,
    LeftOut,
    Preference,
    Side,
    Text,
    TokenIds,
    sides_of,
)
from rayft.data.encoding.conversation import CellReader, Conversation, Message, Turn, messages_in
from rayft.data.encoding.image_cells import media_in
from rayft.data.encoding.values import (
    ABSENT,
    as_flag,
    as_list,
    as_text,
    at,
    inside,
    is_empty,
    is_missing,
    letters,
    structure_in,
    token_ids_from,
)
from rayft.data.reading.row_format import (
    MEDIA,
    PAIRS,
    WHOLE_TEXTS,
    RowFormat,
    folded,
    has_rejected_answers,
    looks_like,
)
from rayft.data.reading.rows import BadRow, shown

_NEEDED = ("input_ids", "messages", "prompt", "completion", "text")
_COMPARED_PIECES = 256  # each is searched for in the whole row
_MEANINGS = {"input": "context", "completion": "answer", "messages": "conversation", "text": "content"}

_SIDES = ("chosen", "rejected")
_CANDIDATES = {"preferred": "chosen", "non-preferred": "rejected"}


@dataclass(frozen=True)
class Row:
    format: str  # how it was read, for the summary
    content: Content
    unused: set[str]  # columns and keys that hold something and play no part


def read_row(row: dict[str, Any], row_format: RowFormat, kind: ExampleKind) -> Row:
    cells, columns, left = _sorted_cells(row, row_format)
    reader = CellReader(cells)
    if kind == "sequences" and as_flag(cells.get("label")) is False and not _is_marked_bad(cells):
        raise BadRow(
            "its label of 0 may mark a bad answer. If so, set objective.name=kto, or write false to leave "
            f"the row out. To learn it all the same, set {_without(row_format, columns['label'])}"
        )
    content = _supervised(reader) if kind == "sequences" else _preference_from(reader, kind)
    sides: list[Any] = [content] if isinstance(content, LeftOut) else sides_of(content)
    said = [side for side in sides if isinstance(side, Conversation)]
    if isinstance(sides[0], Text | TokenIds):
        _check_no_media(cells, columns, row_format)
        left |= {columns[part]: cells[part] for part in MEDIA if not is_empty(cells.get(part))}
    name, unused = row_format.name, {*left, *(columns[part] for part in reader.passed_over)}
    if name == PAIRS and isinstance(sides[0], TokenIds):
        name = "pre-tokenized"
    elif name == PAIRS and isinstance(sides[0], Text):
        name = WHOLE_TEXTS
        _check_nothing_else(row_format, [*left])
    elif unused and not isinstance(content, LeftOut):
        _check_passed_over(reader.passed_over, columns, row_format, said)
        _check_left(left, row_format, said)
    for roles in ([message["role"] for message in side.messages] for side in said):
        asks_for_pair = roles[-1] == "user" and has_rejected_answers([*row_format.unused, *left])
        if asks_for_pair or "assistant" not in roles:
            content = NO_ANSWER
    return Row(name, content, unused | _unread_inside(row, row_format))


def read_prompt(row: dict[str, Any], row_format: RowFormat) -> tuple[Side | Preference, bool]:
    """What the row holds, with a blank answer if it has none; and whether it gives its prompt as text.

    Other columns are for reward functions, so only one that looks like more of the prompt is refused.
    """
    cells, columns, left = _sorted_cells(row, row_format, needed=set(_NEEDED) - {"completion"})
    if "input_ids" in cells:
        _check_no_media(cells, columns, row_format)
        return TokenIds(*token_ids_from(cells)), True
    if "text" in cells:
        cells["prompt"] = cells.pop("text")
    reader = CellReader(cells)
    content = _preference_from(reader, "labelled") if _has_sides(cells) else _asked(reader)
    assert not isinstance(content, LeftOut)
    said = [side for side in sides_of(content) if isinstance(side, Conversation)]
    _check_passed_over(reader.passed_over, columns, row_format, said)
    more = {name: left[name] for name in left if looks_like(name, row_format.name) in ("prompt", "input")}
    _check_left(more, row_format, said)
    prompt = cells.get("prompt")
    return content, not (
        is_missing(prompt) or "messages" in cells or messages_in(prompt, ends_in_answer=False)
    )


def _asked(reader: CellReader) -> Conversation:
    cells, answer = reader.cells, reader.cells.get("completion")
    turns = reader.turns(cells["messages"], "messages") if "messages" in cells else reader.prompt()
    if "messages" not in cells:
        if turns[-1][0]["role"] == "assistant":
            raise BadRow("its prompt ends in an assistant's message. Remove that, or make it the answer")
        if not isinstance(answer, list | dict) or messages_in(answer, ends_in_answer=True):
            turns = reader.answered(turns, answer, "completion")
    if turns[-1][0]["role"] != "assistant":
        turns.append(({"role": "assistant", "content": ""}, False))
    return reader.conversation([*turns[:-1], (turns[-1][0], turns[-1][1] and not _is_marked_bad(cells))])


def _supervised(reader: CellReader) -> Content:
    cells = reader.cells
    if "input_ids" in cells:
        return TokenIds(*token_ids_from(cells))
    if "text" in cells:
        text = "" if is_missing(cells["text"]) else as_text(cells["text"], "the text")
        return Text(text, cells.get("opens", True), cells.get("closes", True))
    if _is_marked_bad(cells):
        return LeftOut("marked_bad")
    if not as_flag(cells.get("label")) and not is_empty(cells.get("label")):
        reader.unused.add("label")
    return reader.conversation()


def _is_marked_bad(cells: dict[str, Any]) -> bool:
    """Whether its label is false, as in data for KTO. A label of 0 may as well be a class."""
    return str(cells.get("label")).strip().lower() == "false"


def _sorted_cells(
    row: dict[str, Any], row_format: RowFormat, needed: Collection[str] = _NEEDED
) -> tuple[dict[str, Any], dict[str, str], dict[str, Any]]:
    """The value and the column of each part, and the other columns that hold something."""
    cells, columns, left = {}, dict(row_format.columns), {}
    for part, name in columns.items():
        value = at(row, row_format.paths[name]) if name in row_format.paths else row.get(name, ABSENT)
        if value is ABSENT and part in needed and row_format.name != PAIRS:
            raise BadRow(f"it has no column {shown(name)}, which {row_format.name} rows need. Add it")
        cells[part] = None if value is ABSENT else value
    for name in [name for name in row if name not in row_format.read]:
        if (later := row_format.optional.get(folded(name))) and is_empty(cells.get(later)):
            cells[later], columns[later] = row[name], name
        elif not is_empty(row[name]):
            left[name] = row[name]
    # A column of that name is often put together from the others.
    if columns.get("prompt") == "prompt" and not row_format.mapping.input:
        prompt, context = cells["prompt"], cells.get("input")
        if isinstance(prompt, str) and isinstance(context, str) and context.strip() in prompt:
            del cells["input"]
    return cells, columns, left


def _check_no_media(cells: dict[str, Any], columns: dict[str, str], row_format: RowFormat) -> None:
    for name in (columns[part] for part in media_in(cells)):
        raise BadRow(
            f"plain text and token ids have no place for its column {shown(name)}. To learn from images, "
            f"give a prompt and a completion, or messages. To do without it, set {_without(row_format, name)}"
        )


def _check_nothing_else(row_format: RowFormat, left: list[str]) -> None:
    """Two texts beside another column are more likely answers to it."""
    later = [name for name in left if looks_like(name, PAIRS) and not row_format.ignores(name)]
    if others := list(row_format.spare) or later:
        raise BadRow(
            f"it has no prompt, unless that is its column {shown(others[0])}. If so, set "
            f"{_settings(prompt=others[0])}. If each answer is a whole text with the prompt in it, set "
            f"{_without(row_format, *others[:30])}"
        )


def _check_passed_over(
    values: dict[str, Any], columns: dict[str, str], row_format: RowFormat, said: list[Conversation]
) -> None:
    """Parts for which the row's messages have something of their own."""
    for part, value in values.items():
        if not _repeats(value, part, said):
            remedy = _without(row_format, columns[part])
            if "completion" in columns and part != "system":
                remedy = _settings(messages=columns["completion"])
            raise BadRow(
                f"its messages and its column {shown(columns[part])} say different things. "
                f"To learn the messages alone, set {remedy}"
            )


def _check_left(left: dict[str, Any], row_format: RowFormat, said: list[Conversation]) -> None:
    """Naming a column for a part in `data.columns` settles it for those that look like the same part."""
    named, columns = row_format.mapping, row_format.columns
    if named.messages or named.text:
        return
    settled = {part for part in ("prompt", "input", "completion") if getattr(named, part)}
    if named.prompt or named.completion or named.chosen:
        settled |= {"messages", "text"}
    parts = {
        name: part
        for name, value in left.items()
        if (part := looks_like(name, row_format.name)) and part not in settled
        if not (row_format.ignores(name) or _repeats(value, part, said))
    }
    if parts:
        name, part = next(iter(parts.items()))
        keep = _settings(text=columns["text"]) if "text" in columns else _without(row_format, *parts)
        use = f"set {_using(name, part, left, row_format)}"
        # A prompt has room for one text beside it.
        fits = "input" not in columns and isinstance(left[name], str) and [*parts.values()].count("input") < 2
        if part == "input" and not fits:
            use = "put it in the prompt with a transform"
        raise BadRow(
            f"read as {row_format.name}, it leaves out the column {shown(name)}, which looks like its "
            f"{_MEANINGS.get(part, part)}. To use that, {use}. To do without it, set {keep}"
        )


def _using(name: str, part: str, left: dict[str, Any], row_format: RowFormat) -> str:
    """The settings under which a column that looks like that part is read."""
    columns = row_format.columns
    others = {looks_like(other, row_format.name): other for other in left} | {part: name}
    is_context = row_format.name == PAIRS or ("prompt" in columns and "input" not in columns)
    if part == "messages" or (part == "text" and not is_context):
        return _settings(**{part: name})
    if "prompt" in columns:
        return _settings(completion=name) if part == "completion" else _settings(input=name)
    if "text" not in columns and (part == "input" or "completion" not in others):
        return _settings(system=name)
    own = columns.get("text") or columns["messages"]
    prompt = others.get("prompt") or others.get("input") or own
    return _settings(prompt=prompt, completion=others.get("completion", own))


def _without(row_format: RowFormat, *names: str) -> str:
    return _settings(unused=json.dumps([*row_format.mapping.unused, *names], ensure_ascii=False))


def _settings(**columns: str) -> str:
    """The overrides of `data.columns`, as they are typed in a shell."""
    quoted = {
        part: shlex.quote(name if name.isprintable() else ascii(name)) for part, name in columns.items()
    }
    return " ".join(f"data.columns.{part}={name[:1000]}" for part, name in quoted.items())


def _repeats(value: Any, part: str, said: list[Conversation]) -> bool:
    """Whether the messages hold all that a cell says, or it holds them, as Alpaca's `text` does.

    What only the last answer repeats is no copy of the prompt: it may be a text to correct, or an option.
    """
    end = None if part in ("completion", "messages") else -1
    texts = list(map(letters, itertools.islice(_texts(structure_in(value)), _COMPARED_PIECES)))
    for conversation in said:
        everything = letters("".join(_texts(conversation.messages[:end])))
        if all(text in everything for text in texts):
            return True
        spoken = "\n\n".join(one["content"] for one in conversation.messages if one["role"] != "system")
        pieces = spoken.split("\n\n")[:_COMPARED_PIECES]  # a blank line also parts a prompt from its context
        if len(texts) == 1 and all(letters(piece) in texts[0] for piece in pieces):
            return True
    return False


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("role", "from", "type", "weight")]
    if isinstance(value, list):
        yield from (text for item in value for text in _texts(item))
    elif not is_missing(value):
        yield str(value)


def _unread_inside(row: dict[str, Any], row_format: RowFormat) -> set[str]:
    """What lies beside the paths that reach into the row's columns."""
    paths = row_format.paths.values()
    passed = {path[:length] for path in paths for length in range(1, len(path))}
    reached = {*passed, *paths, *((name,) for name in row_format.columns.values())}
    return {
        ".".join((*path, key))
        for path in passed
        if ".".join(path) not in row_format.columns.values()
        for key, item in inside(at(row, path)).items()
        if (*path, key) not in reached and not is_empty(item)
    }


def _preference_from(reader: CellReader, kind: ExampleKind) -> Preference | LeftOut:
    cells = reader.cells
    if cells.keys().isdisjoint(_SIDES):
        cells |= _candidates(cells.get("messages"))
    if cells.keys().isdisjoint(_SIDES):
        return Preference(_labelled_side(reader, kind))
    given = {name: cells[name] for name in _SIDES if not is_missing(cells.get(name))}
    return Preference(_pair(reader, given)) if len(given) >= (1 if kind == "labelled" else 2) else NO_ANSWER


def _has_sides(cells: dict[str, Any]) -> bool:
    return any(not is_missing(cells.get(name)) for name in _SIDES) or bool(_candidates(cells.get("messages")))


def _candidates(messages: Any) -> dict[str, Any]:
    """The cells of a pair whose last message holds both answers, as Nova's does."""
    messages = structure_in(messages)
    last = messages[-1] if isinstance(messages, list) and messages else None
    if not isinstance(last, dict) or is_empty(last.get("candidates")):
        return {}
    given = [dict(one) for one in as_list(last["candidates"], "candidates") if isinstance(one, dict)]
    labels = [str(one.pop("preferenceLabel", None)) for one in given]
    if sorted(labels) != sorted(_CANDIDATES):
        raise BadRow(f"its candidates are labelled {shown(labels)}. Give one preferred and one non-preferred")
    sides = {
        _CANDIDATES[label]: one | {"role": "assistant"} for label, one in zip(labels, given, strict=True)
    }
    return {"messages": messages[:-1], **sides}


def _labelled_side(reader: CellReader, kind: ExampleKind) -> dict[str, Side]:
    cells = reader.cells
    good = as_flag(cells.get("label"))
    if kind != "labelled":
        raise BadRow(
            f"this objective needs a chosen and a rejected answer, but it has one conversation. "
            "Name them with data.columns.chosen=COLUMN data.columns.rejected=COLUMN, or set "
            f"objective.name={'sft' if good is None else 'kto'}"
        )
    if good is None:
        raise BadRow(
            f"its label is {shown(cells.get('label'))}, and objective.name=kto needs true or false. "
            "Add it, or name its column in data.columns.label"
        )
    name = _SIDES[not good]
    if "input_ids" in cells:
        return {name: _tokenized_side(cells, "it")}
    return _after_prompt({name: reader.conversation()})


def _pair(reader: CellReader, given: dict[str, Any]) -> dict[str, Side]:
    cells = reader.cells
    stored = {name: structure_in(side) for name, side in given.items()}
    has_prompt = not cells.keys().isdisjoint(("prompt", "input", "messages"))
    tokenized = given if has_prompt else stored
    if all(isinstance(side, dict) and "input_ids" in side for side in tokenized.values()):
        return {name: _tokenized_side(side, name) for name, side in tokenized.items()}
    for name, side in given.items():  # one message, without a list around it
        listed = f"[{side}]" if isinstance(side, str) else [side]
        if isinstance(stored[name], dict) and messages_in(listed, ends_in_answer=True):
            given[name] = [stored[name]]
    is_bare = not has_prompt and all(is_empty(cells[part]) for part in cells.keys() - {*_SIDES, "label"})
    if is_bare and not any(messages_in(side, ends_in_answer=True) for side in given.values()):
        return {name: Text(as_text(text, name)) for name, text in given.items()}
    prompt = _prompt(reader, given)
    talks = {name: reader.answered(prompt, side, f"{name} answer") for name, side in given.items()}
    if not prompt:  # a side that is only an answer has the other's
        starts = {name: _after_last_question([one for one, _ in turns]) for name, turns in talks.items()}
        if not (prompt := max((talks[name][:start] for name, start in starts.items()), key=len)):
            raise BadRow("it has no prompt. Add one, or name its column in data.columns.prompt")
        talks = {name: turns if starts[name] else prompt + turns for name, turns in talks.items()}
    return _after_prompt({name: reader.conversation(turns) for name, turns in talks.items()})


def _prompt(reader: CellReader, given: dict[str, Any]) -> list[Turn]:
    """What the row has before its sides, if anything."""
    cells = reader.cells
    if not is_empty(cells.get("messages")):
        earlier = as_list(cells["messages"], "messages")
        sides = [messages_in(side, ends_in_answer=True) for side in given.values()]
        if not all(
            side and reader.turns(side[:1], "an answer")[0][0]["role"] != "assistant" for side in sides
        ):
            reader.pass_over("prompt", "input")
            turns = reader.turns(earlier, "messages")
            if turns[-1][0]["role"] == "assistant":  # the column holds one of the answers as well
                reader.unused.add("the last answer in messages")
                turns.pop()
            return turns
        reader.passed_over["messages"] = earlier[:-1]
    turns = reader.prompt() if any(not is_missing(cells.get(part)) for part in ("prompt", "input")) else []
    return turns if any(message["content"].strip() for message, _ in turns) else []


def _after_prompt(talks: dict[str, Conversation]) -> dict[str, Side]:
    """The sides, learned only from the first message in which they differ, or from the last question."""
    messages = [talk.messages for talk in talks.values()]
    start = _after_last_question(messages[0])
    if len(messages) == 2:
        pairs = list(zip(*messages, strict=False))
        start = next((index for index, (one, other) in enumerate(pairs) if one != other), len(pairs) - 1)
        if any(message["role"] in ("system", "user") for message in pairs[start]):
            raise BadRow(
                f"its two sides first differ in message {start + 1}, which is not an answer in both. "
                "Give them the same prompt"
            )
    return {
        name: dataclasses.replace(talk, answers=[index for index in talk.answers if index >= start])
        for name, talk in talks.items()
    }


def _after_last_question(messages: list[Message]) -> int:
    return max((index for index, message in enumerate(messages, 1) if message["role"] == "user"), default=0)


def _tokenized_side(side: dict[str, Any], what: str) -> TokenIds:
    if is_missing(side.get("labels")):
        raise BadRow(f"{what} has no labels to tell its answer from its prompt. Add them")
    return TokenIds(*token_ids_from({"mask": side.get("attention_mask"), **side}))
