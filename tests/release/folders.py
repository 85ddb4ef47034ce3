"""Stored folders name no machine: a placeholder stands for the place where they were made."""

import json
import shutil
from pathlib import Path

STORED = Path(__file__).parent / "stored"
ROOT = "/stored"


def replace_in_text_files(folder, replacements):
    """Leaves prepared shards alone, since their manifests carry a checksum."""
    for path in folder.rglob("*"):
        if path.suffix in (".json", ".jsonl", ".yaml") and ".shards" not in path.parts:
            text = path.read_text()
            for old, new in replacements.items():
                text = text.replace(old, new)
            path.write_text(text)


def placed(name, tmp_path):
    """A copy of the run FOLDER/storage/RUN, with its model and data, and what is expected of it."""
    folder, run = name.split("/storage/")
    root = shutil.copytree(STORED / folder, tmp_path / folder)
    replace_in_text_files(root, {ROOT: str(root)})
    return tmp_path / name, json.loads((root / f"expected-{run}.json").read_text())


def logged_steps(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
