"""A process that has used S3 exits, with the variables that EKS sets for a service account's role."""

import os
import subprocess
import sys

import pytest

from rayft.storage.s3 import S3Folder

HOLDING_ON = """
import ctypes, sys, rayft
from rayft.storage.s3 import S3Folder
folder = S3Folder(sys.argv[1])
held = folder.arrow_filesystem(), folder.open_read("events.jsonl")
ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))  # as a library's global or a daemon thread would
print(rayft.status(sys.argv[1]).state, end="")
"""


@pytest.mark.parametrize(("ending", "code"), [("", 0), ("sys.exit(7)", 7), ("folder.read('absent')", 1)])
def test_a_script_exits_with_its_code_and_its_output(s3, web_identity, ending, code):
    folder = S3Folder(s3.new_uri())
    folder.write("events.jsonl", b"")
    command = [sys.executable, "-c", HOLDING_ON + ending, folder.uri]
    result = subprocess.run(
        command, env=os.environ | web_identity, capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, result.stdout) == (code, "dead")
    assert "FinalizeS3" not in result.stderr
