"""Text for people: without secrets, safe for a terminal, and with counts, sizes and tables spelt out."""

import functools
import os
import re
import sys
from collections.abc import Sequence
from typing import TextIO

_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|_PASS|_PWD|(API|ACCESS|SECRET|PRIVATE)_?KEY(_ID)?)$",
    re.IGNORECASE,
)
_SHORTEST_SECRET = 6
# People do not escape their passwords, so after `user:` one may hold any character up to the last @.
_URL_CREDENTIALS = re.compile(r"(?<=://)(?:[^\s/:]{0,256}:\S{0,4096}|[^\s/]{1,4096})(?=@)")
_URL_SECRET_PARAMETER = re.compile(
    r"(?i)([?&;](?:[\w-]{0,40}(?:token|secret|passw|pwd|key|signature|credential)[\w-]{0,40}"
    r"|pass|sig|auth|odbc_connect)=)(?:[^\s&'\"]|['\"](?=\w))+"
)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_LONGEST_CAUSE = 300


@functools.cache
def is_secret_name(variable: str) -> bool:
    return bool(_SECRET_NAME.search(variable))


def without_secrets(text: str, *known: str) -> str:
    """Remove credentials in URLs, the values of secret environment variables, and those that are `known`."""
    for value in (*known, *(value for name, value in os.environ.items() if is_secret_name(name))):
        if len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "***")
    return _URL_SECRET_PARAMETER.sub(r"\1***", _URL_CREDENTIALS.sub("***", text))


def printable(text: str) -> str:
    """Remove secrets, and spell out control characters so that a terminal obeys none."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], without_secrets(text))


def printable_on(stream: TextIO, text: str) -> str:
    """Do as `printable` does, and also spell out the characters that the stream cannot encode."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_line(text: str | Exception) -> str:
    return str(text).strip().partition("\n")[0].rstrip(".")


def in_one_line(error: BaseException, *secrets: str) -> str:
    """Describe an error in one line. Of an import error it takes the innermost, which libraries hide."""
    while isinstance(error, ImportError) and error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(without_secrets(str(error), *secrets).split())}"[
        :_LONGEST_CAUSE
    ]


def aligned(rows: Sequence[Sequence[str]], indent: str = "  ") -> str:
    """Lay rows out as lines of text, in columns. No line is wrapped, and no cell is read as markup."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*map(Text, row))
    lines = Console(width=sys.maxsize, height=1).render_lines(table, pad=False)
    return "\n".join(indent + "".join(part.text for part in line).rstrip() for line in lines)


def shown_size(size: float) -> str:
    """Write a count of bytes in GiB, or in MiB where GiB would round the figure away."""
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"


def place(file_name: str, position: int) -> str:
    """A position is a line's number, or minus a row's number."""
    return f"{file_name}:{position}" if position > 0 else f"{file_name}, row {-position}"
