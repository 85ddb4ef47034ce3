"""Counts and errors in words."""

from rayft.redaction import without_secrets

_LONGEST_CAUSE = 300


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_one_line(error: BaseException) -> str:
    """Libraries wrap an import error in advice that hides it, so this takes the innermost."""
    while isinstance(error, ImportError) and error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(without_secrets(str(error)).split())}"[:_LONGEST_CAUSE]
