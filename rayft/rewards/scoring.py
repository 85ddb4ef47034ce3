"""Calling reward functions as TRL does, once for each prompt's group, while the caller goes on sampling."""

import asyncio
import concurrent.futures
import copy
import functools
import inspect
import math
import queue
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rayft.batch import Prompt
from rayft.config.sections import Reward
from rayft.errors import RewardError
from rayft.text import counted, in_one_line, without_secrets

if TYPE_CHECKING:  # it needs cloudpickle, which the engine otherwise does without
    from rayft.user_code import UserFunction

_EXPECTED = "expected"
_TRLS_OWN = ("prompt", "completion")  # columns that TRL does not pass on
_POLL_S = 0.2
_LONGEST_SHOWN = 200


@dataclass(frozen=True)
class Score:
    total: float | None  # the weighted sum of those that are not None
    by_name: dict[str, float | None]


def mean_scores(scores: Iterable[Score]) -> dict[str, float]:
    """`reward` and each `reward/NAME`, over the samples that have one."""
    values: dict[str, list[float]] = defaultdict(list)
    for score in scores:
        for key, value in as_metrics(score).items():
            values[key] += [] if value is None else [value]
    return {key: math.fsum(known) / len(known) for key, known in values.items() if known}


def as_metrics(score: Score) -> dict[str, float | None]:
    return {"reward": score.total, **{f"reward/{name}": value for name, value in score.by_name.items()}}


def _error(reward: Reward, prompt: Prompt, fault: str) -> RewardError:
    row = prompt.place or "a row"
    return RewardError(without_secrets(f"{RewardError.start}{reward.title}, for {row}, {fault}"))


@dataclass(eq=False)
class _Call:
    reward: Reward
    function: Callable[..., Any]
    secrets: set[str]
    prompt: Prompt
    arguments: dict[str, list[Any]]
    returned: concurrent.futures.Future[Any] = field(default_factory=concurrent.futures.Future)

    def make(self) -> Any:
        taken = _parameters(self.function)[1]
        return self.function(**{key: one for key, one in self.arguments.items() if key in (taken or [key])})

    def fail(self, error: BaseException) -> None:
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        place = f" (line {own[0].lineno}, in {own[0].name})" if own else ""
        cause = in_one_line(error, *self.secrets)
        fault = f"raised {cause}{place}. Mend it, or let it give None for what it cannot judge."
        self.returned.set_exception(_error(self.reward, self.prompt, fault))

    def values(self) -> list[float | None]:
        """What it returned, once that is known to be a reward for each completion."""
        returned, count = self.returned.result(), len(self.arguments["completions"])
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple):
            fault = f"{type(returned).__name__} instead of a list"
        elif len(values) != count:
            fault = f"{counted(len(values), 'value')} for {counted(count, 'completion')}"
        elif wrong := [value for value in values if not _is_a_reward(value)]:
            fault = without_secrets(repr(wrong[0]), *self.secrets)[:_LONGEST_SHOWN]
        else:
            return [None if one is None or math.isnan(one) else float(one) for one in values]
        remedy = "Return a list with a finite number or None for each completion."
        raise _error(self.reward, self.prompt, f"returned {fault}. {remedy}")


def _is_a_reward(value: Any) -> bool:
    """To TRL, NaN is None."""
    try:
        return value is None or not math.isinf(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


class _Caller:
    """Plain functions run one at a time, so they need not be safe for threads. Async ones run side by side.

    The threads are daemons: a call that hangs must not keep the process from ending.
    """

    def __init__(self) -> None:
        self.due: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        self._deadlines: dict[_Call, float] = {}
        threading.Thread(target=self._call_in_turn, name="rewards", daemon=True).start()

    def check_time(self) -> None:
        """Of all calls, since the one that is awaited may be queued behind the one that hangs."""
        for call, deadline in self._deadlines.copy().items():
            if time.monotonic() > deadline and not call.returned.done():
                fault = f"did not return within {call.reward.timeout_s:g} s. Mend it, or raise its timeout_s."
                raise _error(call.reward, call.prompt, fault)

    def _call_in_turn(self) -> None:
        while call := self.due.get():
            self._deadlines[call] = time.monotonic() + call.reward.timeout_s
            call.returned.add_done_callback(functools.partial(self._deadlines.pop, call))
            try:
                returned = call.make()
            except BaseException as error:  # also `sys.exit`
                call.fail(error)
                continue
            if inspect.isawaitable(returned):
                asyncio.run_coroutine_threadsafe(self._await(call, returned), self._loop)
            else:
                call.returned.set_result(returned)

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """The same for all calls, since a client's connections belong to one."""
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="async rewards", daemon=True).start()
        return loop

    async def _await(self, call: _Call, returned: Awaitable[Any]) -> None:
        try:
            call.returned.set_result(await returned)
        except BaseException as error:
            call.fail(error)


@dataclass(frozen=True)
class PendingScores:
    _calls: list[_Call]
    _caller: _Caller

    def result(self, on_wait: Callable[[], None] = lambda: None) -> list[Score]:
        """A score for each completion. Raises RewardError."""
        while concurrent.futures.wait([call.returned for call in self._calls], _POLL_S).not_done:
            self._caller.check_time()
            on_wait()
        rewards, scores = [call.reward for call in self._calls], []
        for values in zip(*(call.values() for call in self._calls), strict=True):
            named = list(zip(rewards, values, strict=True))
            terms = [reward.weight * value for reward, value in named if value is not None]
            scores.append(Score(sum(terms) if terms else None, {one.title: value for one, value in named}))
        return scores


class Rewards:
    """A run's reward functions. They can be sent to another process."""

    def __init__(self, functions: Sequence[tuple[Reward, "UserFunction"]]) -> None:
        self.functions = functions
        self._secrets = {secret for _, function in functions for secret in function.secrets()}
        self.names = tuple(reward.title for reward, _ in functions)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rewards, (self.functions,)

    def submit(
        self, prompt: Prompt, completions: list[str], completion_ids: list[list[int]]
    ) -> PendingScores:
        """Begin to score a prompt's group, and return at once."""
        calls = [
            _Call(
                reward,
                function.function,
                self._secrets,
                prompt,
                _arguments(prompt, completions, completion_ids),
            )
            for reward, function in self.functions
        ]
        for call in calls:
            self._caller.due.put(call)
        return PendingScores(calls, self._caller)

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuse rows that lack what a function asks for, without calling it."""
        for reward, function in self.functions:
            needed = _parameters(function.function)[0]
            for prompt in prompts:
                given = ["completions", "completion_ids", *_row(prompt)]
                if lacking := needed.difference(given):
                    fault = f"needs {min(lacking)!r}, and is given {', '.join(given)}."
                    raise _error(reward, prompt, f"{fault} Add that column, or give the parameter a default.")
            if _EXPECTED in needed and prompts and all(_row(one)[_EXPECTED] is None for one in prompts):
                fault = f"needs the row's own answer, and no row has one. Call its column {_EXPECTED}."
                raise _error(reward, prompts[0], fault)

    @functools.cached_property
    def _caller(self) -> _Caller:
        return _Caller()


def _row(prompt: Prompt) -> dict[str, Any]:
    columns = {name: value for name, value in prompt.columns.items() if name not in _TRLS_OWN}
    return {_EXPECTED: prompt.answer, **columns, "prompts": prompt.content}


def _arguments(prompt: Prompt, completions: list[str], ids: list[list[int]]) -> dict[str, list[Any]]:
    """Copies, since a function may change what it is given."""
    arguments = {name: [copy.deepcopy(value) for _ in completions] for name, value in _row(prompt).items()}
    is_text = isinstance(prompt.content, str)
    spoken = [text if is_text else [{"role": "assistant", "content": text}] for text in completions]
    return arguments | {"completions": spoken, "completion_ids": list(map(list, ids))}


def _parameters(function: Callable[..., Any]) -> tuple[set[str], set[str] | None]:
    """The names that it must be given, and those that it can be: None if any."""
    parameters = inspect.signature(function).parameters.values()
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    takes_any = any(one.kind == one.VAR_KEYWORD for one in parameters)
    needed = {one.name for one in named if one.default is one.empty}
    return needed, None if takes_any else {one.name for one in named}
