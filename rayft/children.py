"""Starting one of rayft's modules in a process of its own."""

import json
import sys
from pathlib import Path


def python_running(module: str, *arguments: str | int) -> list[str]:
    """The command that calls the module's `main`. It gets this process's module path, so that it finds the
    same rayft, and nothing in the working directory."""
    path = [*filter(None, map(str, sys.path)), str(Path(__file__).parents[1])]
    code = f"import json, sys; sys.path[:], given = json.loads(sys.argv[1]); import {module} as m"
    return [sys.executable, "-P", "-c", f"{code}; m.main(*given)", json.dumps([path, arguments])]
