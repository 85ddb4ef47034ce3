"""A folder in S3, or in any store that speaks its protocol, which waits out throttling and outages."""

import atexit
import contextlib
import ctypes
import errno
import functools
import io
import logging
import mmap
import os
import posixpath
import random
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, Literal, TypeVar
from urllib.parse import urlsplit

import pyarrow
from pyarrow.fs import (
    AwsDefaultS3RetryStrategy,
    FileInfo,
    FileSelector,
    FileType,
    S3FileSystem,
    ensure_s3_finalized,
    ensure_s3_initialized,
    resolve_s3_region,
)

from rayft.errors import ConfigError, SetupError, StorageOutageError
from rayft.storage.folder import Folder, read_in_ranges
from rayft.text import printable

T = TypeVar("T")
Access = Literal["list", "read", "write"]

OUTAGE_PATIENCE_S = 180.0
FIRST_CONTACT_PATIENCE_S = 10.0
# The SDK's pauses double from 50 ms, so these many retries last under a second and about 100 s.
_QUICK_RETRIES = 4
_PATIENT_RETRIES = 12
_LONGEST_COPY_S = 900  # the server may send nothing while it copies

# Arrow gives the SDK's error only as text, and in two spellings.
_REFUSED = re.compile(
    r"AWS Error [^:]*(ACCESS_?DENIED|INVALID_?ACCESS_?KEY|SIGNATURE_?DOES_?NOT|INVALID_?SIGNATURE"
    r"|MISSING_?AUTHENTICATION|AuthorizationHeader|InvalidToken|ExpiredToken|HTTP status 40[13])",
    re.IGNORECASE,
)
_NO_BUCKET = re.compile(r"AWS Error [^:]*NO_?SUCH_?BUCKET", re.IGNORECASE)
_NO_KEY = re.compile(r"AWS Error [^:]*NO_?SUCH_?KEY during GetObject", re.IGNORECASE)
_UNACCEPTABLE = re.compile(r"AWS Error [^:]*HTTP status (30\d|400|405|41\d|501)")
_PASSING = re.compile(r"IncompleteBody|BadDigest|RequestTimeout\b|Throttl|KMS\.KMSInternal", re.IGNORECASE)

_log = logging.getLogger(__name__)
_jitter = random.SystemRandom()  # ranks seed the global generator alike, and must not retry in step

_BUCKET_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_BYTES_IN_FLIGHT = 80 << 20  # eight of Arrow's parts, which it sends side by side
_LARGEST_COPY = 5 * 10**9  # that S3 makes in one request, which is all that Arrow can ask for


class Bucket:
    """The connection to one bucket, which knows the failures that are worth waiting out."""

    def __init__(self, name: str, endpoint: str | None) -> None:
        self._name = name
        self._server = endpoint or "AWS"
        self._granted: set[tuple[Access, str]] = set()
        if endpoint or os.environ.get("AWS_ACCESS_KEY_ID"):
            # Otherwise the SDK asks EC2's metadata address for a region and a role.
            os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
        prevent_hang_at_exit()
        self._connect = connect = functools.partial(
            S3FileSystem,
            **_location(name, endpoint),
            connect_timeout=5,
            request_timeout=30,
            allow_delayed_open=True,  # a small file then takes one request, not three
        )
        self.filesystem = connect(retry_strategy=AwsDefaultS3RetryStrategy(_QUICK_RETRIES))
        self.patient_filesystem = connect(retry_strategy=AwsDefaultS3RetryStrategy(_PATIENT_RETRIES))
        self._check_presence()

    @functools.cached_property
    def copying_filesystem(self) -> S3FileSystem:
        retries = AwsDefaultS3RetryStrategy(_QUICK_RETRIES)
        return self._connect(retry_strategy=retries, request_timeout=_LONGEST_COPY_S)

    def with_retries(self, path: str, access: Access, action: Callable[[], T]) -> T:
        """Repeat `action` through throttling and outages. `path` is `bucket/key`.

        When the SDK cannot renew its credentials it sends requests unsigned, so a refusal is believed at
        once only at a first contact: before this kind of access to this top folder has ever worked.
        """
        grant = (access, "".join(path.split("/")[1:2]))
        try:
            result = self._repeated(path, action, OUTAGE_PATIENCE_S, grant in self._granted or _in_cluster())
        except FileNotFoundError:
            self._granted.add(grant)
            raise
        except _RefusalError as refusal:
            if grant not in self._granted:
                raise
            raise StorageOutageError(
                f"{str(refusal).splitlines()[0]}\nIt had worked before, and has not for "
                f"{OUTAGE_PATIENCE_S:.0f} s. Check whether the credentials have expired or the policy has "
                "changed, then run the same command again."
            ) from None
        self._granted.add(grant)
        return result

    def _repeated(self, path: str, action: Callable[[], T], patience_s: float, doubt_refusals: bool) -> T:
        # The patience counts from the first failure, which may come late in a long upload.
        deadline, pause_s = None, 0.25
        while True:
            try:
                return action()
            except FileNotFoundError:
                raise
            except OSError as error:
                cause = self._cause(path, str(error))
            refusal = self._refusal(path, cause)
            if refusal and not doubt_refusals:
                raise refusal
            if deadline is None:
                deadline = time.monotonic() + patience_s
                _log.warning(printable(f"s3://{path}: {cause}. Trying again for {patience_s:.0f} s."))
            if time.monotonic() >= deadline:
                raise refusal or StorageOutageError(
                    f"s3://{path}: {self._server} kept failing for {patience_s:.0f} s: {cause}.\n"
                    "Check the server, the network and AWS_ENDPOINT_URL, then run the same command again."
                )
            time.sleep(pause_s * _jitter.uniform(0.5, 1.5))
            pause_s = min(2 * pause_s, 4.0)

    def _cause(self, path: str, message: str) -> str:
        """Return the SDK's part of the message, or raise if it says that the key or bucket is missing."""
        cause = message[max(message.find("AWS Error"), 0) :].strip().rstrip(".")
        if _NO_KEY.match(cause):
            raise FileNotFoundError(f"s3://{path}") from None
        if _NO_BUCKET.match(cause):
            raise self._missing() from None
        return cause

    def _refusal(self, path: str, cause: str) -> "_RefusalError | None":
        if _REFUSED.match(cause):
            return _RefusalError(
                f"s3://{path}: {self._server} refused access: {cause}.\nSet AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY on every node, or use a role, with the right to list, read, write "
                "and delete there."
            )
        if _UNACCEPTABLE.match(cause) and not _PASSING.search(cause):
            return _RefusalError(
                f"s3://{path}: {self._server} rejected the request: {cause}.\n"
                "Check the URI, AWS_REGION and AWS_ENDPOINT_URL."
            )
        return None

    def _check_presence(self) -> None:
        """Refuse a missing bucket, which would otherwise read as an empty one."""
        patience_s = OUTAGE_PATIENCE_S if _in_cluster() else FIRST_CONTACT_PATIENCE_S
        try:
            found = self._repeated(
                self._name, lambda: self.filesystem.get_file_info(self._name), patience_s, False
            )
        except _RefusalError:
            return  # a policy may grant one prefix and nothing on the bucket; the next request tells
        except StorageOutageError as error:
            if _in_cluster():
                raise
            raise SetupError(str(error)) from None
        if found.type == FileType.NotFound:
            raise self._missing()

    def _missing(self) -> SetupError:
        return SetupError(
            f"s3://{self._name}: there is no such bucket at {self._server}. "
            "Create it, or check its name and AWS_ENDPOINT_URL."
        )


class _RefusalError(SetupError):
    """The server answered, and said no."""


def _in_cluster() -> bool:
    """Where a user has just typed the address, silence or a refusal most likely means that it is wrong. In
    a process that Ray started it may well be an outage, which must not end the run for good."""
    return "RAY_RAYLET_PID" in os.environ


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


class S3Folder(Folder):
    def __init__(self, uri: str) -> None:
        self._bucket_name, _, key = uri.removeprefix("s3://").partition("/")
        if not _BUCKET_NAME.fullmatch(self._bucket_name):
            raise ConfigError(
                f"{uri} does not name a bucket. Write s3://bucket/prefix; credentials go in "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and a server's address in AWS_ENDPOINT_URL."
            )
        self.path = (self._bucket_name + posixpath.normpath(f"/{key.lstrip('/')}")).rstrip("/")
        """`bucket/prefix`, as `arrow_filesystem()` takes it."""
        self.uri = f"s3://{self.path}"

    def __truediv__(self, name: str) -> "S3Folder":
        return S3Folder(f"{self.uri}/{name}")

    def arrow_filesystem(self) -> S3FileSystem:
        """Return a filesystem for Arrow's own readers.

        It retries through an outage, but a pickled copy of it does not: send the folder to another process
        instead.
        """
        return self._bucket.patient_filesystem

    def open_read(self, name: str) -> BinaryIO:
        file = self._request(name, "read", lambda filesystem, path: filesystem.open_input_file(path))
        return read_in_ranges(
            file.size(),
            lambda count, offset: self._request(name, "read", lambda *_: file.read_at(count, offset)),
        )

    def read(self, name: str) -> bytes:
        def read_whole(filesystem: S3FileSystem, path: str) -> bytes:
            # Arrow asks for the size and then for that many bytes, which cuts short a file replaced between.
            while True:
                content: bytes = filesystem.open_input_file(path).read()
                if filesystem.get_file_info(path).size == len(content):
                    return content

        return self._request(name, "read", read_whole)

    @contextlib.contextmanager
    def open_write(self, name: str) -> Iterator[BinaryIO]:
        # Arrow cannot abandon an upload: a dropped stream publishes what it holds. So nothing is sent
        # until the content is whole, which also lets an upload that the server lost begin again.
        with _staging_errors(f"{self}/{name}"), tempfile.TemporaryFile(prefix="rayft-upload-") as staged:
            with open(staged.fileno(), "wb", closefd=False) as file:
                yield file
            empty = not staged.seek(0, io.SEEK_END)
            content = b"" if empty else mmap.mmap(staged.fileno(), 0, access=mmap.ACCESS_READ)
        self._upload(name, pyarrow.py_buffer(content))

    def write(self, name: str, content: bytes) -> None:
        self._upload(name, pyarrow.py_buffer(content))

    def copy_from(self, source: Folder, name: str) -> None:
        """Within a bucket the server copies, so the bytes do not pass through this machine."""
        if isinstance(source, S3Folder) and source._bucket_name == self._bucket_name:
            size = source._request(name, "read", lambda filesystem, path: filesystem.get_file_info(path).size)
            if size and size <= _LARGEST_COPY:
                copying, original = self._bucket.copying_filesystem, (source / name).path
                self._request(name, "write", lambda _, path: copying.copy_file(original, path))
                return
        super().copy_from(source, name)

    def files(self) -> dict[str, int]:
        return {name: size for name, (size, _) in self.versions().items()}

    def versions(self) -> dict[str, tuple[int, int]]:
        """Return the size and the time of writing of every file at any depth, by name."""
        files = (entry for entry in self._listing(recursive=True) if entry.is_file)
        return {file.path[len(self.path) + 1 :]: (file.size, file.mtime_ns) for file in files}

    def size_and_etag(self, name: str) -> tuple[int, str]:
        file = self._request(name, "read", lambda filesystem, path: filesystem.open_input_file(path))
        return file.size(), file.metadata()["ETag"].decode().strip('"')

    def children(self) -> list[str]:
        return sorted({entry.base_name for entry in self._listing(recursive=False)})

    def exists(self, name: str) -> bool:
        return (
            self._request(name, "read", lambda filesystem, path: filesystem.get_file_info(path).type)
            == FileType.File
        )

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._request(name, "write", lambda filesystem, path: filesystem.delete_file(path))

    def delete_all(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self.path == self._bucket_name:
                self._request("", "write", lambda filesystem, path: filesystem.delete_dir_contents(path))
            else:
                self._request("", "write", lambda filesystem, path: filesystem.delete_dir(path))

    @property
    def _bucket(self) -> Bucket:
        return open_bucket(self._bucket_name)

    def _request(self, name: str, access: Access, action: Callable[[S3FileSystem, str], T]) -> T:
        bucket, path = self._bucket, (self / name).path
        return bucket.with_retries(path, access, lambda: action(bucket.filesystem, path))

    def _listing(self, *, recursive: bool) -> list[FileInfo]:
        selector = FileSelector(self.path, allow_not_found=True, recursive=recursive)
        return self._request("", "list", lambda filesystem, _: filesystem.get_file_info(selector))

    def _upload(self, name: str, content: pyarrow.Buffer) -> None:
        if content.size <= _BYTES_IN_FLIGHT:
            self._request(name, "write", lambda filesystem, path: _send(filesystem, path, content))
            return
        # The patient filesystem repeats one part rather than the file. Ctrl-C is raised in the main
        # thread only, so on another it cannot drop the stream half-way.
        patient = self.arrow_filesystem()
        with ThreadPoolExecutor(1) as thread:
            self._request(
                name, "write", lambda _, path: thread.submit(_send, patient, path, content).result()
            )


@contextlib.contextmanager
def _staging_errors(uri: str) -> Iterator[None]:
    """Explain a full staging disk. It stays an OSError, since the run may go on without this node."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        place = f"in {tempfile.gettempdir()}, where {uri} waits to be uploaded"
        raise OSError(error.errno, f"{error.strerror} {place}. Set TMPDIR to a larger disk") from None


def _send(filesystem: S3FileSystem, path: str, content: pyarrow.Buffer) -> None:
    with filesystem.open_output_stream(path, compression=None) as stream:
        for offset in range(0, content.size, _BYTES_IN_FLIGHT):
            stream.write(content[offset : offset + _BYTES_IN_FLIGHT])
            stream.flush()  # or Arrow queues a copy of the whole file in memory


def prevent_hang_at_exit() -> None:
    """Let the process exit under a role that comes from a web identity token (EKS's IRSA).

    With such a role, Arrow's shutdown of the AWS SDK waits for ever if any S3 filesystem is still referred to
    (apache/arrow 50188). A traceback or the user's own code may hold one, so the shutdown is left out.
    """
    if os.environ.get("AWS_WEB_IDENTITY_TOKEN_FILE"):
        _skip_shutdown()


@functools.cache
def _skip_shutdown() -> None:
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "on_exit"):  # glibc has it
        return
    atexit.unregister(ensure_s3_finalized)
    # A C++ destructor would try again. C's handlers run last first, after all of Python's own clean-up,
    # so this one ends the process with its exit code just ahead of that destructor.
    ensure_s3_initialized()
    libc.on_exit(libc._exit, None)
