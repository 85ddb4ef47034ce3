"""Notices, and how a command ends on an error: one message, no traceback, the right exit code."""

import contextlib
import sys
from collections.abc import Iterator

from rayft.errors import RayftError
from rayft.redaction import printable
from rayft.streams import drop_unread_output, fill_closed_streams


@contextlib.contextmanager
def errors_as_exit_codes() -> Iterator[None]:
    fill_closed_streams()
    try:
        yield
    except RayftError as error:
        label = "" if error.exit_code > 128 else "error: "
        with contextlib.suppress(OSError):  # the terminal may have gone
            print(f"{label}{printable(str(error))}", file=sys.stderr)
        drop_unread_output()
        raise SystemExit(error.exit_code) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def print_notice(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
