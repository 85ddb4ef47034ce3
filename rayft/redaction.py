"""Making text safe to store or show."""

import os
import re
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


def is_secret_name(variable: str) -> bool:
    return bool(_SECRET_NAME.search(variable))


def without_secrets(text: str) -> str:
    """The text without credentials in URLs, and without the values of secret environment variables."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and is_secret_name(name):
            text = text.replace(value, "***")
    return _URL_SECRET_PARAMETER.sub(r"\1***", _URL_CREDENTIALS.sub("***", text))


def printable(text: str) -> str:
    """The text without secrets, and with control characters spelt out so that a terminal obeys none."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], without_secrets(text))


def printable_on(stream: TextIO, text: str) -> str:
    """As `printable`, and with the characters spelt out that the stream cannot encode."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)
