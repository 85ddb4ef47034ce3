"""Small real packages that shadow installed ones when their folder comes first on the path."""

import os
import subprocess
import sys
from pathlib import Path


def install(site: Path, name: str, version: str, *requirements: str, code: str | None = None) -> Path:
    """Without `code` only the metadata is written, so `import` still finds the real package."""
    module = name.replace("-", "_")
    info = site / f"{module}-{version}.dist-info"
    info.mkdir(parents=True)
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    (info / "METADATA").write_text(
        "\n".join(lines + [f"Requires-Dist: {item}" for item in requirements]) + "\n"
    )
    if code is not None:
        (site / module).mkdir()
        (site / module / "__init__.py").write_text(code)
    return site


def rayft(*arguments: str, cwd: Path, **variables: object) -> subprocess.CompletedProcess:
    return subprocess.run(
        [sys.executable, "-c", "from rayft.cli.app import main; main()", *arguments],
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in variables.items()}},
        capture_output=True,
        text=True,
        timeout=600,
    )
