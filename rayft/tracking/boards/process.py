"""The process that delivers steps to one board. After an error the driver starts another."""

import importlib
import threading

from rayft.tracking.boards.board import Board, Target
from rayft.tracking.child import Parent
from rayft.words import in_one_line

_NOT_NUMBERS = ("step", "time")


def main() -> None:
    parent = Parent()
    try:
        _deliver(parent, Target(**parent.messages.get()))
        parent.reply({"closed": True})
    except Exception as error:
        parent.reply({"problem": in_one_line(error)})
    threading.Event().wait()  # for the driver, which ends this process


def _deliver(parent: Parent, target: Target) -> None:
    board: Board = importlib.import_module(f"{__package__}.{target.board}").Opened(target)
    parent.reply({"link": board.link})
    last_step = board.last_step
    while "close" not in (message := parent.messages.get()):
        for step in message["steps"]:
            if step["step"] > last_step:  # a redone step keeps its first values
                numbers = {key: value for key, value in step.items() if isinstance(value, int | float)}
                last_step = step["step"]
                board.write(
                    last_step, step["time"], {key: numbers[key] for key in numbers if key not in _NOT_NUMBERS}
                )
        board.flush()
    board.close(message["close"])
