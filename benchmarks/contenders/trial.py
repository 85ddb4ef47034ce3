"""What a contender is asked to train, and what it reports."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Row = dict[str, Any]  # input_ids and labels, a chosen and a rejected row, a prompt, or messages
LORA_R, LORA_ALPHA, MAX_GRAD_NORM = 16, 32, 1.0


def sequences(rows: list[Row]) -> list[Row]:
    return [side for row in rows for side in ([row] if "input_ids" in row else row.values())]


def token_count(rows: list[Row]) -> int:
    return sum(len(row["input_ids"]) for row in sequences(rows))


@dataclass(frozen=True)
class Trial:
    model: str
    precision: str
    lora: bool
    steps: list[list[Row]]  # of equal size
    warmup_steps: int = 0  # the first ones, which are not timed
    lr: float = 2e-4
    init_from: str | None = None
    eval_rows: tuple[Row, ...] = ()  # evaluated after the last step
    overrides: tuple[str, ...] = ()  # for rayft alone, as key=value

    @property
    def rows(self) -> list[Row]:
        return [row for step in self.steps for row in step]

    @property
    def timed_rows(self) -> list[Row]:
        return [row for step in self.steps[self.warmup_steps :] for row in step]

    @property
    def longest(self) -> int:
        return max(len(row["input_ids"]) for row in sequences([*self.rows, *self.eval_rows]))

    @property
    def is_dpo(self) -> bool:
        return "chosen" in self.rows[0]

    @property
    def is_grpo(self) -> bool:
        return "prompt" in self.rows[0]

    @property
    def is_tokenized(self) -> bool:
        return self.is_dpo or "input_ids" in self.rows[0]

    def rayft_settings(self, storage: str) -> list[str]:
        """The work is fixed here. How to run it is left to rayft's defaults."""
        lora = [f"lora.r={LORA_R}", f"lora.alpha={LORA_ALPHA}", f"lora.init_from={self.init_from or 'null'}"]
        return [
            f"storage={storage}",
            f"model.name={self.model}",
            f"model.precision={self.precision}",
            *(lora if self.lora else ["lora=null"]),
            f"objective.name={'dpo' if self.is_dpo else 'grpo' if self.is_grpo else 'sft'}",
            "data.shuffle=false",
            f"data.max_length={self.longest if self.is_tokenized else 'null'}",
            f"train.batch_size={len(self.steps[0])}",
            f"train.max_steps={len(self.steps)}",
            f"optimizer.lr={json.dumps(self.lr)}",
            "optimizer.schedule=constant",
            f"optimizer.max_grad_norm={MAX_GRAD_NORM}",
            "parallel.workers=1",
            *self.overrides,
        ]


@dataclass(frozen=True)
class Result:
    setting: str
    began: float  # when the first step began; all times are `time.time()`
    step_ends: list[float]
    losses: list[float]
    peak_memory_bytes: int
    eval_loss: float | None = None
    cores_for_others: float | None = None  # used by all other processes of the command, in the timed steps
    notices: tuple[str, ...] = ()
    margins: tuple[str, ...] = ()  # of the start-up check
    logged: Sequence[dict[str, Any]] = ()  # unless the rows are tokenized, each step's metrics

    def timed_s(self, trial: Trial) -> float:
        """Wall time, so that whatever happens between two steps counts too."""
        return self.step_ends[-1] - [self.began, *self.step_ends][trial.warmup_steps]

    def tokens_per_s(self, trial: Trial) -> float:
        return token_count(trial.timed_rows) / self.timed_s(trial)


@dataclass(frozen=True)
class Failure:
    setting: str
    error: str
