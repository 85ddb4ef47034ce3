"""From one row to its token ids and labels."""

import bisect
import dataclasses
import functools
import itertools
import re
from array import array
from collections.abc import Collection, Set
from dataclasses import dataclass
from typing import Any

from rayft.batch import IGNORED, Image
from rayft.data.encoding.content import Preference, Side, Text, TokenIds
from rayft.data.encoding.conversation import THOUGHT, Conversation, Message, SpelledImage
from rayft.data.encoding.image_cells import MARK
from rayft.data.encoding.image_tokens import spelled_out
from rayft.data.encoding.labelling.labeller import Labelled, Labeller, untemplated
from rayft.data.encoding.recipe import LONGEST, Recipe
from rayft.data.encoding.template import PLAIN_TEMPLATE, TAG, ChatTemplate
from rayft.data.encoding.text_tokenizer import ESCAPE, TextTokenizer, any_of, escaped
from rayft.data.reading.row_format import CONVERSATIONS, UNTEMPLATED
from rayft.data.reading.rows import MAX_ROW_SIZE, BadRow, shown
from rayft.errors import ModelError

_MOST_SPLIT_MESSAGES = 100_000


@dataclass(frozen=True)
class Encoded:
    ids: Any  # a list, or for plain text an array, which takes a tenth of the memory
    labels: list[int] | None  # None when the ids are their own labels
    cut: bool = False
    unknown: str = ""  # characters of its answers that the tokenizer lacks
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class EncodedRow:
    examples: list[Encoded]
    remarks: Set[str] = frozenset()  # what `Tally.warnings` reports
    unused: Set[str] = frozenset()  # keys inside the row's cells that play no part


class Encoder:
    """For a causal model."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.tokenizer = recipe, TextTokenizer(recipe)
        self._eos_text = recipe.special_tokens.get("eos_token", "")
        eos = self.tokenizer.id_of(self._eos_text)
        self._eos = [] if eos is None else [eos]
        self._image_token = any_of([recipe.image_token])
        self._labellers: dict[tuple[str, str], Labeller] = {}

    def encode(self, content: Side | Preference, use_template: bool = True) -> EncodedRow:
        if isinstance(content, TokenIds):
            return self._pre_tokenized(content)
        if isinstance(content, Text):
            row = self._continued(self._text(content), self.tokenizer.head)
        else:
            assert isinstance(content, Conversation)
            row = EncodedRow(self._conversation(content, use_template), content.remarks, content.unused)
        for encoded in row.examples if self.tokenizer.size > self.recipe.vocabulary_size else ():
            self.check_ids(encoded.ids, "it")
        return row

    def is_plain(self, format_name: str) -> bool:
        """Whether a model that learned from such rows is prompted without a template."""
        is_text = format_name == "text" or (format_name == "pre-tokenized" and not self.recipe.templates)
        return is_text or format_name.endswith(UNTEMPLATED)

    def prompt_ids(self, text: str, format_name: str, system: str | None = None) -> list[int]:
        if self.is_plain(format_name):
            joined = f"{system}\n\n{text}" if system else text
            return self._with_head(self.tokenizer.tokens(escaped(joined, self._image_token), LONGEST).ids)
        opening = [{"role": "system", "content": system}] if system else []
        return self.prompt(Conversation([*opening, {"role": "user", "content": text}], []))

    def prompt(self, asked: Conversation, use_template: bool = True) -> list[int]:
        """The ids that training has before an answer to those messages."""
        if use_template and self.template.is_in_prompt(asked.messages):
            asked.remarks.add("templated_prompt")
        if use_template:
            labelled = Labelled(self._labeller_for(asked).prompt(self._as_text(asked)), {})
        else:
            labelled = self._untemplated(asked)
        if asked.images:
            labelled, _ = spelled_out(labelled, asked.images, self._placeholder)
        ids = self.tokenizer.tokens(labelled.text, LONGEST).ids
        return self._with_head(ids) if self._needs_head(use_template, asked.images) else ids

    def taught(self, said: Conversation, use_template: bool = True) -> str:
        """What training has a model write for the last message, with its thought and calls but no end."""
        at, content = len(said.messages) - 1, self._without_end(said.messages[-1]["content"])
        if not (use_template and self.recipe.framing.is_causal):
            return content
        labelled = self._labeller_for(said).labelled(self._as_text(said).ending_with(at))
        text = "".join(labelled.text[start:end] for start, end in labelled.spans[at]).rstrip()
        ends = itertools.chain(self._ends, self.tokenizer.added.values())  # a call may have an end of its own
        text = text.removesuffix(next(filter(text.endswith, ends), ""))
        text = text.replace(ESCAPE, "")
        return content if text.strip() == content.strip() else text

    def end_of_turn_ids(self, formats: Collection[str]) -> tuple[int, ...]:
        """What ends a final answer or a text. What ends an earlier answer may also end a mere thought."""
        has_answers = self.recipe.uses_template(name.removesuffix(UNTEMPLATED) for name in formats)
        ends = self.final_stop if has_answers else []
        only_answers = ends and CONVERSATIONS.issuperset(formats)
        return tuple(dict.fromkeys(ends if only_answers else ends + self._eos))

    @functools.cached_property
    def final_stop(self) -> list[int]:
        """The token with which the template ends the last answer, if it does so with one."""
        last = self.tokenizer.tokens("".join(self.template.closings[:1])).ids[-1:]
        if not last or last == [self.tokenizer.unknown_id]:
            return []
        is_marker = last[0] in self.tokenizer.added or re.fullmatch(TAG, self.tokenizer.spelling_of(last[0]))
        return last if is_marker else []

    @property
    def template(self) -> ChatTemplate:
        return self._labeller_for(Conversation([], [])).template

    def _labeller_for(self, said: Conversation) -> Labeller:
        """Rows with images get the processor's template, as they will when the model is served."""
        templates, placeholder = self.recipe.templates, self._placeholder if said.images else ""
        if said.images and self.recipe.processor and self.recipe.has_own_template:
            own = self.recipe.processor.own.chat_template
            templates = {"default": own} if isinstance(own, str) else own or templates
        if not templates and not self._eos:
            raise ModelError("The tokenizer has no chat template and no EOS token. Set model.chat_template.")
        source = (said.tools and templates.get("tool_use")) or templates.get("default", PLAIN_TEMPLATE)
        if (source, placeholder) not in self._labellers:
            variables = self.recipe.special_tokens | self.recipe.template_arguments
            template = ChatTemplate(source, variables, list(self.tokenizer.added.values()), placeholder)
            self._labellers[source, placeholder] = Labeller(template)
        return self._labellers[source, placeholder]

    @property
    def _placeholder(self) -> str:
        assert self.recipe.processor
        return self.recipe.processor.placeholder

    def _untemplated(self, said: Conversation) -> Labelled:
        messages = escaped(said.messages, self._image_token) if self.recipe.image_token else said.messages
        if said.images:
            messages = [one | {"content": MARK.sub(self._placeholder, one["content"])} for one in messages]
        return untemplated(dataclasses.replace(said, messages=messages), self._ends)

    def _needs_head(self, use_template: bool, images: tuple[SpelledImage, ...]) -> bool:
        """A processor adds it where its template has not, as LLaVA's has not. A tokenizer does not."""
        return bool(images) or not (use_template and self.recipe.templates)

    def _with_head(self, ids: list[int]) -> list[int]:
        head = self.tokenizer.head
        return ids if ids[: len(head)] == head else head + ids

    @functools.cached_property
    def _ends(self) -> tuple[str, ...]:
        """The spellings of the tokens that end an answer, the usual one first."""
        stops = self.template.stops if self.recipe.framing.is_causal and self.final_stop else []
        return tuple(filter(None, [*stops, self._eos_text]))

    @functools.cached_property
    def _boundaries(self) -> re.Pattern[str]:
        """Finds the spelling of a token that opens or ends a turn or a text, or stands for an image."""
        turns = self.template.turn_tokens if self.recipe.framing.is_causal else ()
        return any_of({*turns, *self._ends, *self.recipe.boundary_tokens, self.recipe.image_token})

    def _as_text(self, conversation: Conversation) -> Conversation:
        """The conversation, such that nothing that it says can open or end a turn."""
        boundaries = self._boundaries
        if not boundaries.search(repr((conversation.messages, conversation.tools))):
            return conversation
        is_bare = self.recipe.framing.is_causal and not self.template.marks_roles
        messages = []
        for message in conversation.messages:
            is_answer = message["role"] == "assistant"
            if is_answer and (content := self._without_end(message["content"])) != message["content"]:
                message = message | {"content": content}
                conversation.remarks.add("own_end")
            messages.append(escaped(message, self._image_token if is_bare and not is_answer else boundaries))
        tools = escaped(conversation.tools, boundaries)
        return dataclasses.replace(conversation, messages=messages, tools=tools)

    def _without_end(self, answer: str) -> str:
        """Much data ends each answer with the end token. HTML's </s> after an <s> is not that."""
        text = answer.rstrip()
        end = next((end for end in self._ends if text.endswith(end)), "")
        rest = text.removesuffix(end)
        return rest if end and rest.strip() and end.replace("/", "") not in rest else answer

    def _conversation(self, given: Conversation, use_template: bool) -> list[Encoded]:
        remarks, train_on, learned = given.remarks, self.recipe.train_on, given.answers
        remarks.discard("flagged_question" if train_on == "all" else "flagged_answer")
        if train_on == "all":
            learned = [index for index, one in enumerate(given.messages) if one["role"] == "assistant"]
        elif train_on == "last_answer":
            learned = learned[-1:]
        if any(_is_blank(given.messages[index]) for index in learned):
            remarks.add("empty_answer")
        if use_template and self.template.is_in_prompt(given.messages):
            remarks.add("templated_prompt")
        if use_template and not self.final_stop:
            remarks.add("lost_stop")

        whole = self._as_text(given) if use_template else given
        labeller = self._labeller_for(given)
        label = labeller.labelled if use_template else self._untemplated
        if train_on != "each_answer":
            labelled = label(Conversation(whole.messages, learned, whole.tools, images=whole.images))
            lost = labelled.lost()
            # Templates keep the thought of a last answer, and some take the text beside a call for one.
            curable = lost.intersection(("lost_thought", "lost_aside")).difference(self.recipe.keep_rows_with)
            if not (curable and len(learned) > 1 and self.recipe.kind == "sequences"):
                remarks.update(lost)
                return [self._labelled(labelled, use_template, whole.images)]
            remarks.add("split")
        examples = []
        for part in _one_for_each(whole, learned):
            labelled = label(part)
            remarks.update(labelled.lost())
            examples.append(self._labelled(labelled, use_template, part.images))
        return examples

    def _labelled(self, labelled: Labelled, use_template: bool, images: tuple[SpelledImage, ...]) -> Encoded:
        labelled, places = spelled_out(labelled, images, self._placeholder) if images else (labelled, [])
        limit, text, added = self.recipe.max_length, labelled.text, self.tokenizer.added
        tokens = self.tokenizer.tokens(text, limit)
        ids, span_of = tokens.ids, tokens.token_to_chars  # a list of all offsets is slow to make
        labels = [IGNORED] * len(ids)
        for start, end in itertools.chain.from_iterable(labelled.spans.values()):
            first = bisect.bisect_right(range(len(ids)), start, key=lambda at: span_of(at)[1])
            if first >= min(limit, len(ids)):
                continue
            if span_of(first)[0] < start and ids[first] in added:
                # A header's token may swallow the white space that an answer begins with.
                first += added[ids[first]] in text[span_of(first)[0] : start]
            last = bisect.bisect_left(range(len(ids)), end, first, key=lambda at: span_of(at)[0])
            labels[first:last] = ids[first:last]
        unknown = self.tokenizer.unknown_characters(text, tokens, labels)
        if self._needs_head(use_template, images):
            ids = self._with_head(ids)
            labels = [IGNORED] * (len(ids) - len(labels)) + labels
        is_cut, learns_all = len(ids) > limit, self.recipe.train_on == "all"
        if not images:
            return Encoded(ids[:limit], None if learns_all else labels[:limit], is_cut, unknown)
        labels, whole, own = list(ids) if learns_all else labels, [], range(len(tokens.ids))
        for (start, end), (image, _) in zip(places, images, strict=True):
            first = bisect.bisect_right(own, start, key=lambda at: span_of(at)[1]) + len(ids) - len(own)
            last = bisect.bisect_left(own, end, key=lambda at: span_of(at)[0]) + len(ids) - len(own)
            if last > limit:  # an image is never cut
                limit = min(limit, first)
                break
            labels[first:last] = [IGNORED] * (last - first)
            whole.append(image)
        return Encoded(ids[:limit], labels[:limit], is_cut, unknown, tuple(whole))

    def _text(self, given: Text) -> Any:
        text, ids = given.text, array("i")
        text = escaped(text, self._image_token) if self.recipe.image_token else text
        if given.opens and given.closes and not text.strip():
            return ids
        if given.closes and self._eos and text.rstrip().endswith(self._eos_text):
            text = text.rstrip()  # a rendered template has a line break after its last end token
        for piece in self.tokenizer.pieces(text):
            ids.extend(self._with_head(piece.ids) if given.opens and not ids else piece.ids)
        if given.closes and ids[-1:].tolist() != self._eos:
            ids.extend(self._eos)
        return ids

    def _continued(self, ids: Any, head: list[int]) -> EncodedRow:
        """A text's examples. Each further one begins with `head`, as the model expects."""
        limit = self.recipe.max_length
        if self.recipe.join_text or len(ids) <= limit:
            return EncodedRow([Encoded(ids, None)])
        if self.recipe.too_long == "cut":
            return EncodedRow([Encoded(ids[:limit], None, cut=True)])
        opening = array("i", head[: limit - 1])
        step = limit - len(opening)
        parts = [ids[:limit], *(opening + ids[at : at + step] for at in range(limit, len(ids), step))]
        if len(parts[-1]) == 1:  # nothing would predict the end token
            parts[-1] = ids[-2:]
        return EncodedRow([Encoded(part, None) for part in parts], {"continued"})

    def _pre_tokenized(self, given: TokenIds) -> EncodedRow:
        ids = list(itertools.compress(given.ids, given.kept))
        labels, limit = self.given_labels(given.labels, given.kept)
        self.check_given_ids(ids)
        if labels is None:
            return self._continued(array("i", ids), [])
        self.check_ids([label for label in labels if label != IGNORED], "labels")
        cut = len(ids) > self.recipe.max_length or len(labels) > limit
        return EncodedRow([Encoded(ids[: self.recipe.max_length], labels[:limit], cut)])

    def given_labels(self, labels: list[int] | None, kept: list[bool]) -> tuple[list[int] | None, int]:
        """The labels that go with the ids that are kept, and how many there may be."""
        if labels is not None and len(labels) != len(kept):
            raise BadRow(f"it has {len(kept)} input_ids and {len(labels)} labels. Give one label for each id")
        return labels and list(itertools.compress(labels, kept)), self.recipe.max_length

    def check_given_ids(self, ids: list[int]) -> None:
        self.check_ids(ids, "input_ids")
        if self.recipe.image_token and self.tokenizer.id_of(self.recipe.image_token) in ids:
            raise BadRow(
                f"input_ids has the token {self.recipe.image_token}, which needs an image. Give the row as "
                "messages with their images"
            )

    def check_ids(self, ids: list[int], what: str) -> None:
        size = self.recipe.vocabulary_size
        if ids and (min(ids) < 0 or max(ids) >= size):
            wrong = next(number for number in ids if not 0 <= number < size)
            raise BadRow(
                f"{what} has the token id {shown(wrong)}, but the model's ids run from 0 to {size - 1}. "
                "Use the model's own tokenizer"
            )


def _one_for_each(conversation: Conversation, answers: list[int]) -> list[Conversation]:
    """Each answer with the turns before it. Their size grows with the square of the conversation's."""
    sizes = list(itertools.accumulate(len(repr(message)) for message in conversation.messages))
    size = sum(sizes[answer] for answer in answers) + len(answers) * len(repr(conversation.tools))
    if len(answers) > 1 and (sum(answers) + len(answers) > _MOST_SPLIT_MESSAGES or size > MAX_ROW_SIZE):
        raise BadRow(
            f"an example for each of its {len(answers):,} answers would take more than "
            f"{_MOST_SPLIT_MESSAGES:,} messages or {MAX_ROW_SIZE:,} characters in all. "
            "Divide the conversation, or set data.train_on=last_answer"
        )
    return [conversation.ending_with(answer) for answer in answers]


def _is_blank(answer: Message) -> bool:
    return not (answer["content"].strip() or "tool_calls" in answer or THOUGHT in answer)
