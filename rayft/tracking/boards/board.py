"""What a board must do, and which ones a config asks for."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Protocol

from rayft.config.sections import Config
from rayft.errors import SetupError
from rayft.tracking.log.runlog import LogLine

TITLES = {"wandb": "Weights & Biases", "tensorboard": "TensorBoard"}  # by package, module and extra


@dataclass(frozen=True)
class Target:
    board: str
    name: str
    folder: str
    run_id: str
    parameters: dict[str, str]
    project: str | None
    entity: str | None


class Board(Protocol):
    last_step: int
    """The latest that it held when it was opened."""
    link: str | None

    def write(self, step: int, time: float, numbers: dict[str, float]) -> None: ...

    def flush(self) -> None: ...

    def close(self, end: LogLine | None) -> None: ...


def chosen_boards(config: Config) -> list[str]:
    """Refuses one whose package is missing."""
    chosen = [
        name for name, on in (("wandb", config.wandb.project), ("tensorboard", config.tensorboard)) if on
    ]
    for name in chosen:
        if not find_spec(name):
            raise SetupError(
                f"The config asks for {TITLES[name]}, which is not installed. Run: pip install {name}"
            )
    return chosen
