"""Writes docs/reference/config.md from the config's types: python -m tests.config.reference"""

import ast
import dataclasses
import inspect
import itertools
import json
import typing
from pathlib import Path

from rayft.config.data import Columns, Source
from rayft.config.sections import USUAL_LORA, Config, LoraConfig, Reward
from rayft.config.validation import plain

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "config.md"
INTRODUCTION = """\
# Config

<!-- Written from rayft/config by `python -m tests.config.reference`. -->

Settings come from a script's `rayft.Config`, then a YAML file, then `key=value` overrides. Later ones win.

```sh
rayft train run.yaml optimizer.lr=1e-4 lora=null 'parallel.workers=[2,8]'
```

A value is read by its key's type, so `1e-4` is a number and `name=007` is text. `null` unsets a key.
A file may be UTF-8 or UTF-16, up to 1 MiB. Relative paths start at the working directory.
[Training](../guides/training.md#continuing-a-run) says what may change when a run is continued.
"""


def descriptions(kind):
    [definition] = ast.parse(inspect.getsource(kind)).body
    return {
        field.target.id: " ".join(text.value.value.split())
        for field, text in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def choices(hint):
    if typing.get_origin(hint) is typing.Literal and len(typing.get_args(hint)) > 1:
        return f" One of {', '.join(f'`{choice}`' for choice in typing.get_args(hint))}."
    return ""


def table(title, kind):
    lines = ["", f"## {title}", "", "| Key | Default | Meaning |", "| --- | --- | --- |"]
    hints, described = typing.get_type_hints(kind), descriptions(kind)
    for field in (field for field in dataclasses.fields(kind) if field.name in described):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        default = USUAL_LORA.get(field.name, default) if kind is LoraConfig else default
        shown = "required" if default is dataclasses.MISSING else f"`{json.dumps(plain(default))}`"
        shown = "see below" if dataclasses.is_dataclass(default) else shown
        lines.append(f"| `{field.name}` | {shown} | {described[field.name]}{choices(hints[field.name])} |")
    return lines


def page():
    lines = table("Top level", Config)
    for name, hint in typing.get_type_hints(Config).items():
        if dataclasses.is_dataclass(section := (typing.get_args(hint) or [hint])[0]):
            lines += table(f"`{name}`", section)
        if name == "rewards":
            lines += table("A reward in `rewards`", Reward)
        if name == "data":
            lines += table("`data.columns`", Columns) + table(
                "A source in `data.train` or `data.eval`", Source
            )
    return INTRODUCTION + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
