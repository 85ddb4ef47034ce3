"""Letting a process that has used S3 exit, under a role that comes from a web identity token (EKS's IRSA).

With such a role, Arrow's shutdown of the AWS SDK waits for ever if any S3 filesystem is still referred to
(apache/arrow 50188). A traceback or the user's own code may hold one, so the shutdown is left out.
"""

import atexit
import ctypes
import functools
import os

from pyarrow.fs import ensure_s3_finalized, ensure_s3_initialized


def prevent_hang_at_exit() -> None:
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
