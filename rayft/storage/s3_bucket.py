"""The connection to one bucket: where it is, and which of its failures are worth waiting out."""

import contextlib
import functools
import logging
import os
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import urlsplit

from pyarrow.fs import AwsDefaultS3RetryStrategy, FileType, S3FileSystem, resolve_s3_region

from rayft.errors import SetupError, StorageOutageError
from rayft.redaction import printable

T = TypeVar("T")

OUTAGE_PATIENCE_S = 180.0
FIRST_CONTACT_PATIENCE_S = 10.0
# The SDK's pauses double from 50 ms, so these many retries last under a second and about 100 s.
_QUICK_RETRIES = 4
_PATIENT_RETRIES = 12

# Arrow gives the SDK's error only as text, and in two spellings.
_REFUSED = re.compile(
    r"AWS Error [^:]*(ACCESS_?DENIED|INVALID_?ACCESS_?KEY|SIGNATURE_?DOES_?NOT|INVALID_?SIGNATURE"
    r"|MISSING_?AUTHENTICATION|AuthorizationHeader|InvalidToken|HTTP status 40[13])",
    re.IGNORECASE,
)
_NO_BUCKET = re.compile(r"AWS Error [^:]*NO_?SUCH_?BUCKET", re.IGNORECASE)
_NO_KEY = re.compile(r"AWS Error [^:]*NO_?SUCH_?KEY during GetObject", re.IGNORECASE)
_UNACCEPTABLE = re.compile(r"AWS Error [^:]*HTTP status (30\d|400|405|41\d|501)")

_log = logging.getLogger(__name__)
_jitter = random.SystemRandom()  # ranks seed the global generator alike, and must not retry in step


class Bucket:
    def __init__(self, name: str, endpoint: str | None) -> None:
        self._name = name
        self._server = endpoint or "AWS"
        if endpoint or os.environ.get("AWS_ACCESS_KEY_ID"):
            # Otherwise the SDK asks EC2's metadata address for a region and a role.
            os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
        connect = functools.partial(
            S3FileSystem,
            **_location(name, endpoint),
            connect_timeout=5,
            request_timeout=30,
            allow_delayed_open=True,  # a small file then takes one request, not three
        )
        self.filesystem = connect(retry_strategy=AwsDefaultS3RetryStrategy(_QUICK_RETRIES))
        self.patient_filesystem = connect(retry_strategy=AwsDefaultS3RetryStrategy(_PATIENT_RETRIES))
        self._check_presence()

    def with_retries(self, path: str, action: Callable[[], T], patience_s: float | None = None) -> T:
        """Repeat `action` through throttling and outages. `path` is what an error names."""
        patience_s = OUTAGE_PATIENCE_S if patience_s is None else patience_s
        deadline, pause_s = None, 0.25
        while True:
            try:
                return action()
            except FileNotFoundError:
                raise
            except OSError as error:
                cause = self._passing_cause(path, str(error))
            if deadline is None:
                deadline = time.monotonic() + patience_s
                _log.warning(printable(f"s3://{path}: {cause}. Trying again for {patience_s:.0f} s."))
            if time.monotonic() >= deadline:
                raise StorageOutageError(
                    f"s3://{path}: {self._server} kept failing for {patience_s:.0f} s: {cause}.\n"
                    "Check the server, the network and AWS_ENDPOINT_URL, then run the same command again."
                )
            time.sleep(pause_s * _jitter.uniform(0.5, 1.5))
            pause_s = min(2 * pause_s, 4.0)

    def _passing_cause(self, path: str, message: str) -> str:
        """The cause of a failure that may pass. Any other is raised."""
        cause = message[max(message.find("AWS Error"), 0) :].strip().rstrip(".")
        if _NO_KEY.match(cause):
            raise FileNotFoundError(f"s3://{path}") from None
        if _NO_BUCKET.match(cause):
            raise self._missing() from None
        if _REFUSED.match(cause):
            raise _AccessError(
                f"s3://{path}: {self._server} refused access: {cause}.\nSet AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY on every node, or use a role, with the right to list, read, write "
                "and delete there."
            ) from None
        if _UNACCEPTABLE.match(cause):
            raise SetupError(
                f"s3://{path}: {self._server} rejected the request: {cause}.\n"
                "Check the URI, AWS_REGION and AWS_ENDPOINT_URL."
            ) from None
        return cause

    def _check_presence(self) -> None:
        """A missing bucket would otherwise read as an empty one."""
        # Where a user has just typed the address, silence most likely means that it is wrong. In a
        # process that Ray started it may well be an outage, which must not end the run for good.
        in_worker = "RAY_RAYLET_PID" in os.environ
        try:
            found = self.with_retries(
                self._name,
                lambda: self.filesystem.get_file_info(self._name),
                None if in_worker else FIRST_CONTACT_PATIENCE_S,
            )
        except _AccessError:
            return  # a policy may grant one prefix and nothing on the bucket
        except StorageOutageError as error:
            if in_worker:
                raise
            raise SetupError(str(error)) from None
        if found.type == FileType.NotFound:
            raise self._missing()

    def _missing(self) -> SetupError:
        return SetupError(
            f"s3://{self._name}: there is no such bucket at {self._server}. "
            "Create it, or check its name and AWS_ENDPOINT_URL."
        )


class _AccessError(SetupError):
    """The credentials are missing, wrong or too weak."""


def open_bucket(name: str) -> Bucket:
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or None
    return _shared_bucket(name, endpoint, os.environ.get("AWS_ACCESS_KEY_ID"), os.getpid())


@functools.cache
def _shared_bucket(name: str, endpoint: str | None, *_identity: object) -> Bucket:
    return Bucket(name, endpoint)


def _location(bucket: str, endpoint: str | None) -> dict[str, str | None]:
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if endpoint is None:
        # The bucket need not be in the machine's region. If the look-up fails, the next request says why.
        with contextlib.suppress(OSError):
            region = resolve_s3_region(bucket)
        return {"region": region}
    try:
        parts = urlsplit(endpoint)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise SetupError(
            f"The S3 endpoint {endpoint!r} is not a URL. Set AWS_ENDPOINT_URL to one like http://host:8333."
        )
    address = parts.netloc + parts.path.rstrip("/")
    return {"region": region or "us-east-1", "scheme": parts.scheme, "endpoint_override": address}
