"""A run's `config.yaml`: its settings, and what they were found to stand for."""

import dataclasses
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from rayft.config.loading import RECORD, RECORD_KEY
from rayft.config.sections import Config, total_steps
from rayft.config.validation import flattened, plain, validated
from rayft.errors import ConfigError, SetupError, refuse_a_later_format
from rayft.run.migration import migrate
from rayft.storage.folder import Folder
from rayft.text import without_secrets

FORMAT_VERSION = 4
NO_DATA = "none"
_NO_PARAMETERS = ("k8s.", *(f"{RECORD_KEY}.{key}" for key in ("requested", "files", "shards", "notices")))


@dataclass(frozen=True)
class Resolved:
    run_id: str
    requested: dict[str, Any]  # what was given for each setting that rayft settled, such as a null rate
    contents: dict[str, str | None]  # a digest of what each setting that names files stood for
    order_version: int
    steps_per_epoch: int
    data_format: str
    end_of_turn_ids: list[int] | None  # None leaves them to the template
    packages: dict[str, str] = field(default_factory=dict)
    steps_on_other_data: int = 0  # of the runs that it branched from: its own data begins after them
    first_eval: str | None = None  # what `evaluation` was at first, once it has changed
    files: dict[str, dict[str, str]] = field(default_factory=dict)  # hashes, of the base and `lora.init_from`
    parent: str | None = None  # a digest of the checkpoint that it branched from
    reference: str | None = None  # the folder of its reference scores, where that is not named for `contents`
    shards: list[dict[str, Any]] | None = None  # the Origin of each corpus, if that is known
    notices: list[str] = field(default_factory=list)  # to be said when the run next trains

    @property
    def evaluation(self) -> str:
        """Stands for all that makes two steps' scores comparable: the data, and any metric but the loss."""
        data, metric = self.contents.get("data.eval"), self.contents.get("train.best_metric")
        return f"{data}-{metric}" if data and metric else data or NO_DATA

    @property
    def eval_data(self) -> str:
        """The name that checkpoints and the log have for the present evaluation data."""
        return "" if self.first_eval in (None, self.evaluation) else self.evaluation


@dataclass(frozen=True)
class RunRecord:
    config: Config
    resolved: Resolved

    @property
    def total_steps(self) -> int:
        return total_steps(self.config, self.resolved.steps_per_epoch, self.resolved.steps_on_other_data)

    def values(self) -> dict[str, Any]:
        values = plain(self.config)
        values["train"]["branch_digest"] = self.resolved.parent
        values["k8s"]["env"] = {}  # people put tokens there
        values["mlflow"]["tags"] = {key: without_secrets(tag) for key, tag in self.config.mlflow.tags.items()}
        if uri := values["mlflow"]["uri"]:
            # A masked address would not work as a config, so one with credentials is left out.
            values["mlflow"]["uri"] = uri if without_secrets(uri) == uri else None
        return {**values, RECORD_KEY: {"format_version": FORMAT_VERSION, **plain(self.resolved)}}

    def parameters(self) -> dict[str, str]:
        flat = flattened(self.values())
        return {
            key: without_secrets(str(value))
            for key, value in flat.items()
            if not key.startswith(_NO_PARAMETERS)
        }

    def write(self, run: Folder) -> None:
        run.write(RECORD, yaml.safe_dump(self.values(), sort_keys=False, allow_unicode=True).encode())


def has_record(folder: Folder) -> bool:
    """Whether the folder's `config.yaml` is a run's, even a damaged one, and not a user's own file."""
    text = folder.read(RECORD).decode(errors="replace") if folder.exists(RECORD) else ""
    return bool(re.search(rf"(?ms)^{RECORD_KEY}:.*format_version", text))


def read_record(run: Folder) -> RunRecord | None:
    place = f"{run}/{RECORD}"
    try:
        values = yaml.safe_load(run.read(RECORD))
        resolved = values.pop(RECORD_KEY)
        refuse_a_later_format(place, "run", resolved["format_version"], FORMAT_VERSION)
        migrate(values, resolved)
        known = {
            item.name: resolved[item.name] for item in dataclasses.fields(Resolved) if item.name in resolved
        }
        return RunRecord(validated(values), Resolved(**known))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ConfigError) as error:
        detail = f" ({error})" if isinstance(error, ConfigError) else ""
        raise SetupError(
            f"{place} is not a run's record as rayft writes it{detail}. Restore it, or use another name."
        ) from None
