"""`make recipes`: runs the manual's recipes as a reader would, each in an empty folder.

    python -m tests.docs.recipes [--real] [PAGE ...]

A recipe is the tutorial, or a guide's section whose heading begins with "Recipe". Its `sh` blocks run as they
are written, in one shell. rayft prefers a folder to a hub id, so a small random model under each id's name
stands in for the real one, unless --real is given.
"""

import argparse
import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

DOCS = Path(__file__).parents[2] / "docs"
HUB_ID = re.compile(r"HuggingFaceTB/[\w.-]+")
SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
}


def commands(page: Path) -> str:
    text = page.read_text()
    if page.name != "tutorial.md":
        text = "".join(
            part for part in re.split(r"^(?=## )", text, flags=re.M) if part.startswith("## Recipe")
        )
    return "".join(re.findall(r"^```sh\n(.*?)^```$", text, flags=re.M | re.S))


def recipes() -> dict[str, str]:
    return {page.stem: script for page in sorted(DOCS.rglob("*.md")) if (script := commands(page))}


def save_stand_in(name: str, folder: Path) -> None:
    """The model's own tokenizer, template and processor, with few and random weights."""
    import transformers
    from huggingface_hub import hf_hub_download

    real = Path(hf_hub_download(name, "config.json")).parent
    config = transformers.AutoConfig.from_pretrained(real)
    has_images = hasattr(config, "vision_config")
    (transformers.AutoProcessor if has_images else transformers.AutoTokenizer).from_pretrained(name)
    folder.mkdir(parents=True)
    for file in real.iterdir():
        if file.suffix in (".json", ".txt", ".jinja"):
            shutil.copyfile(file, folder / file.name)
    for part in (config.text_config, config.vision_config) if has_images else (config,):
        part.update({key: size for key, size in SMALL.items() if hasattr(part, key)})
    kind = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
    kind.from_config(config).save_pretrained(folder)


def environment(home: Path) -> dict[str, str]:
    """A home of its own takes Ray's token, and keeps Ray on loopback and from asking who hosts it."""
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),
        **{name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "MLFLOW_"))},
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }


def passes(script: str, real: bool) -> bool:
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as place:  # short, for Ray
        home, folder = Path(place), Path(place) / "work"
        folder.mkdir()
        for name in () if real else set(HUB_ID.findall(script)):
            save_stand_in(name, folder / name)
        (home / "recipe.sh").write_text(script)
        shell = subprocess.Popen(
            ["bash", "-euvo", "pipefail", home / "recipe.sh"],
            cwd=folder,
            env=environment(home),
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        try:
            shell.communicate(b"continue\n" * 4)  # for the debugger's four stops
        finally:
            end_session(shell.pid)
        return shell.returncode == 0


def end_session(session: int) -> None:
    """A recipe may leave a cluster running, and `ray stop` would end every other one on the machine too."""
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session:
                process.kill()


def main() -> None:
    known = recipes()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", metavar="PAGE", help=f"of {', '.join(known)}; by default all")
    parser.add_argument("--real", action="store_true", help="train the models that the recipes name")
    arguments = parser.parse_args()
    failed = []
    for name in arguments.pages or known:
        began = time.monotonic()
        if not passes(known[name], arguments.real):
            failed.append(name)
        verdict = "FAILED" if name in failed else "passed"
        print(f"== {name} {verdict} in {time.monotonic() - began:.0f} s", flush=True)
    sys.exit(f"These recipes failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
