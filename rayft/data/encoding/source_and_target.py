"""Rows for an encoder-decoder model, which takes a source and a target and has no chat template."""

from rayft.data.encoding.conversation import Conversation
from rayft.data.encoding.encoder import Encoded, Encoder
from rayft.data.reading.rows import BadRow


class SourceAndTargetEncoder(Encoder):
    def prompt_ids(self, text: str, format_name: str, system: str | None = None) -> list[int]:
        joined = f"{system}\n\n{text}" if system else text
        return self._framed(self.recipe.prefix + joined, self.recipe.max_length)[0]

    def _given_labels(self, labels: list[int] | None, kept: list[bool]) -> tuple[list[int] | None, int]:
        if labels is None:
            raise BadRow("it has no labels. Add them")
        return labels, self.recipe.max_target_length

    def _conversation(self, conversation: Conversation) -> list[Encoded]:
        *context, answer = conversation.messages
        roles = [message["role"] for message in context]
        if roles not in (["user"], ["system", "user"]) or conversation.tools or "tool_calls" in answer:
            raise BadRow("an encoder-decoder model takes one prompt and one answer, without tools. Split it")
        source = self.recipe.prefix + "\n\n".join(message["content"] for message in context)
        ids, source_cut = self._framed(source, self.recipe.max_length)
        labels, target_cut = self._framed(answer["content"], self.recipe.max_target_length)
        self._check_ids(labels, "it")
        if not conversation.answers:
            return []
        if not answer["content"].strip():
            conversation.remarks.add("empty_answer")
        for message in conversation.messages:
            conversation.unused.update(
                f"{key} (of a message)" for key in message.keys() - {"role", "content"}
            )
        return [Encoded(ids, labels, source_cut or target_cut)]

    def _framed(self, text: str, limit: int) -> tuple[list[int], bool]:
        """As the tokenizer truncates: the special tokens at both ends stay."""
        tail = self._tail or self._eos
        ids = self._with_head(self._first_tokens(text, limit).ids)
        if tail and ids[-len(tail) :] == tail:
            ids = ids[: -len(tail)]
        room = max(limit - len(tail), 0)
        return (ids[:room] + tail)[:limit], len(ids) > room
