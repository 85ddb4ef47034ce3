"""A row's images, in whichever form it gives them, and their places in its messages.

A content stays a string, with a mark where each image goes. The marks look like tags, so that labelling
keeps its own marks off them, and hold no letter, so that texts compare as they would without.
"""

import base64
import contextlib
import re
from typing import Any

from rayft.batch import Image
from rayft.data.encoding.values import is_empty, structure_in
from rayft.data.reading.row_format import MEDIA
from rayft.data.reading.rows import BadRow, shown
from rayft.text import counted

ImageSource = str | bytes  # a path, or a file's bytes

PLACEHOLDER = "<image>"
_PART, _WRITTEN = "<\ufdd0>", "<\ufdd1>"  # where the row had a part, and where it had the placeholder
MARK = re.compile("<[\ufdd0\ufdd1]>")
_FIRST_NUMBER = 0xF0000  # until a row is read whole, a part's mark has its number as a private character
_UNFILLED = re.compile(f"{PLACEHOLDER}|<\ufdd2([\U000f0000-\U000fffff]?)>")
_SEPARATOR = re.compile(rf"(?<={_WRITTEN})\n|\n(?={_WRITTEN}\s*\Z)")

_BASE64_KEYS = ("bytes", "base64", "data")
_FILE_KEYS = ("inlineData", "inline_data", "fileData", "file_data")  # Vertex's, for any medium
_SOURCE_KEYS = (
    *(*_BASE64_KEYS, "image", "image_url", "source", "s3Location", *_FILE_KEYS),
    *("url", "uri", "fileUri", "file_uri", "path"),
)
_MEDIUM = re.compile(r"(?:input_)?(image|video|audio)(?:_url|/.*)?")
_BASE64 = re.compile(r"data:|(/9j/|iVBORw0K|R0lGOD|UklGR)[\w+/]{32}")  # JPEG, PNG, GIF and WebP
_VIDEO_OR_AUDIO = re.compile(r"^data:(video|audio)|\.(mp[34]|mov|mkv|webm|avi|wav|flac|ogg)$", re.IGNORECASE)
_IMAGE = re.compile(  # also those that the decoder will refuse
    r"^(https?|s3|file)://|\.(png|jpe?g|jfif|jp2|jxl|gif|webp|avif|hei[cf]|bmp|tiff?|p[gp]m|svg|pdf|dcm)$",
    re.IGNORECASE,
)


def media_in(fields: dict[str, Any]) -> list[str]:
    """The keys that hold images, video or audio. An `image` may as well be a container's name."""
    found = []
    for name in MEDIA:
        value = fields.get(name)
        is_name = isinstance(value, str) and not name.endswith("s") and not _is_file(value.strip())
        if value is not None and not is_name and not is_empty(value):
            found.append(name)
    return found


def medium_of(part: dict[str, Any]) -> str | None:
    """Whether a content's part is an "image", "video" or "audio"."""
    keys = [key for key, value in part.items() if value is not None]
    files = [part[key] for key in keys if key in _FILE_KEYS and isinstance(part[key], dict)]
    kinds = [file.get("mimeType") or file.get("mime_type") or "image" for file in files]
    matches = (
        _MEDIUM.fullmatch(str(name)) for name in ([part["type"]] if part.get("type") else kinds + keys)
    )
    return next((match[1] for match in matches if match), None)


def not_for_rayft(what: str, medium: str) -> BadRow:
    return BadRow(
        f"{what} has {medium}, and rayft trains on text and images only. Remove the row or its {medium}"
    )


class RowImages:
    """Gathers the images of one row's parts, and matches the rest of its placeholders to its column."""

    def __init__(self, cells: dict[str, Any]) -> None:
        self._cells, self._has_parts = cells, False
        self._of_parts: list[ImageSource] = []

    def mark_for(self, part: dict[str, Any], what: str) -> str:
        """Equal images get equal marks, since both sides of a pair may repeat the prompt."""
        if not is_empty(part.get("text")):
            raise BadRow(f"{what} has a part with both an image and a text. Make it two parts")
        self._has_parts = True
        if (source := _source_of(part)) is None:
            return "<\ufdd2>"
        if source not in self._of_parts:
            self._of_parts.append(source)
        return f"<\ufdd2{chr(_FIRST_NUMBER + self._of_parts.index(source))}>"

    def placed(self, messages: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], tuple[ImageSource, ...]]:
        """The messages with a mark for each image, and the images in that order."""
        listed = self._column()
        if not (listed or self._has_parts):
            _check_none_is_meant(messages)
            return messages, ()
        users = [message for message in messages if message["role"] == "user"]
        asked = [message["content"] for message in messages if message["role"] != "assistant"]
        if len(users) == 1 and not any(map(_UNFILLED.search, asked)):  # there is only one place for them
            first = users[0] | {"content": "<\ufdd2>" * len(listed) + users[0]["content"]}
            messages = [first if message is users[0] else message for message in messages]
        sources, waiting, wanted = list[ImageSource](), iter(listed), 0

        def filled(match: re.Match[str]) -> str:
            nonlocal wanted
            if match[1] and (number := ord(match[1]) - _FIRST_NUMBER) < len(self._of_parts):
                sources.append(self._of_parts[number])
            else:
                sources.append(next(waiting, ""))
                wanted += 1
            return _WRITTEN if match[0] == PLACEHOLDER else _PART

        marked = []
        for number, message in enumerate(messages, 1):
            content = message["content"]
            if MARK.search(content):
                raise BadRow(f"message {number} holds U+FDD0 or U+FDD1, which are not for text. Remove that")
            if message["role"] != "assistant":
                content = _UNFILLED.sub(filled, content)
            elif "<\ufdd2" in content:
                raise BadRow(f"message {number} is an answer with an image, which no model writes. Remove it")
            marked.append(message | {"content": content})
        if wanted != len(listed):
            raise _mismatch(wanted, len(listed))
        return marked, tuple(sources)

    def _column(self) -> list[ImageSource]:
        names = media_in(self._cells)
        if others := [name for name in names if not name.startswith("image")]:
            raise not_for_rayft("it", others[0])
        if len(names) > 1:
            raise BadRow("it has two columns of images. Keep one, or list the other in data.columns.unused")
        value = structure_in(self._cells[names[0]]) if names else []
        sources = []
        for item in value if isinstance(value, list) else [value]:
            if (source := _source_of(item)) is not None:
                sources.append(source)
            elif isinstance(item, dict) and not all(map(is_empty, item.values())):
                raise _no_image(item)
        return sources


def in_parts(content: str) -> list[dict[str, str]]:
    """As chat templates take it. They add the line break that LLaVA's rows put beside a placeholder."""
    pieces = re.split(f"({MARK.pattern})", _SEPARATOR.sub("", content))
    return [
        {"type": "image"} if at % 2 else {"type": "text", "text": piece}
        for at, piece in enumerate(pieces)
        if piece
    ]


def as_written(content: str) -> str:
    return content.replace(_WRITTEN, PLACEHOLDER).replace(_PART, "")


def without_bytes(value: Any, sources: tuple[ImageSource, ...]) -> Any:
    """A copy of a row, with the hash of each of those images in place of its bytes."""
    if isinstance(value, dict):
        return {key: without_bytes(item, sources) for key, item in value.items()}
    if isinstance(value, list):
        return [without_bytes(item, sources) for item in value]
    with contextlib.suppress(BadRow):
        content = _from_base64(value) if isinstance(value, str) else value
        if isinstance(content, bytes) and content in sources:
            return f"sha256:{Image.of(content).digest}"
    return value


def _source_of(value: Any, is_base64: bool = False) -> ImageSource | None:
    """Vendors nest it in their own ways. Bytes come before a path, which may be only where they once were."""
    if isinstance(value, dict):
        key = next((key for key in _SOURCE_KEYS if not is_empty(value.get(key))), None)
        return _source_of(value[key], key in _BASE64_KEYS) if key else None
    if isinstance(value, bytes):
        return value
    if is_empty(value):
        return None
    if not isinstance(value, str):
        raise _no_image(value)
    if _VIDEO_OR_AUDIO.search(value := value.strip()):
        raise not_for_rayft("it", "video or audio")
    return _from_base64(value) if is_base64 or _BASE64.match(value) else value


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text.rpartition(",")[2])
    except ValueError:
        raise BadRow(f"its image {shown(text)} is not valid base64. Encode it again") from None


def _is_file(text: str) -> bool:
    return bool(_BASE64.match(text) or _IMAGE.search(text) or _VIDEO_OR_AUDIO.search(text))


def _check_none_is_meant(messages: list[dict[str, Any]]) -> None:
    """Inside a sentence, or with its closing tag, the placeholder is more likely markup."""
    for message in messages:
        if PLACEHOLDER in message["content"] and message["role"] != "assistant":
            text = message["content"].strip()
            if (text.startswith(PLACEHOLDER) or text.endswith(PLACEHOLDER)) and "</image>" not in text:
                raise _mismatch(text.count(PLACEHOLDER), 0)


def _mismatch(placeholders: int, images: int) -> BadRow:
    naming = "" if images else ", or name their column in data.columns.images"
    return BadRow(
        f"it has {counted(images, 'image')} and {counted(placeholders, 'placeholder')}. Give one image for "
        f'each {PLACEHOLDER} or {{"type": "image"}} in its questions{naming}'
    )


def _no_image(value: Any) -> BadRow:
    return BadRow(f"its image is {shown(value)}. Give a path, a data URL, bytes or a PIL image")
