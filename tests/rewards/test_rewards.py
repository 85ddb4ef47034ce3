"""Reward functions are called as TRL calls them, and any fault of theirs names the function and the row."""

import asyncio
import pickle
import sys
import threading

import numpy as np
import pytest
import torch

import rayft
from rayft.batch import Prompt
from rayft.config.validation import validated
from rayft.errors import RewardError
from rayft.rewards import exact_match, last_number, valid_json
from rayft.rewards.scoring import Score, mean_scores
from rayft.run.inputs.functions import checked_rewards

MESSAGES = [{"role": "user", "content": "2 + 2?"}]
PROMPT = Prompt([5, 6], "2 + 2?", "4", {"prompt": "2 + 2?", "level": 3}, "sums.jsonl:12")
USUAL = ["model.name=m", "data.train=t.jsonl"]


def rewards_of(*rewards):
    config = rayft.Config(
        model=rayft.ModelConfig(name="m"),
        data=rayft.DataConfig(train="t.jsonl"),
        parallel=rayft.ParallelConfig(in_process=True),
        rewards=rewards,
    )
    return checked_rewards(validated(config))


def scored(rewards, prompt=PROMPT):
    return rewards.submit(prompt, ["4", "five"], [[4, 2], [5]]).result()


@pytest.mark.parametrize(
    ("function", "answer", "expected", "reward"),
    [
        (exact_match, " yes\n", "yes", 1),
        (exact_match, "Yes", "yes", 0),
        (exact_match, "4", 4, 1),
        (exact_match, "yes", None, None),
        (last_number, "3 + 4 makes 7.", "3 + 4 = 7\n#### 7", 1),
        (last_number, "It is 7, or 8", "7", 0),
        (last_number, "$1,234.50", "1234.5", 1),
        (last_number, "1,2,3", "3", 1),
        (last_number, "pages 10-12", "12", 1),
        (last_number, "It is -12", "12", 0),
        (last_number, "-$5", "\N{MINUS SIGN}5", 1),
        (last_number, "about .5", "0.5", 1),
        (last_number, "9" * 5000, "9", 0),
        (last_number, "none", "7", 0),
        (last_number, "7", "seven", None),
        (valid_json, ' {"a": [1]}\n', None, 1),
        (valid_json, '{"a": 1} and more', None, 0),
        (valid_json, '{"a": NaN}', None, 0),
        (valid_json, "42", None, 0),
        (valid_json, "[" * 100_000, None, 0),
    ],
    ids=lambda value: str(getattr(value, "__name__", value))[:20],
)
def test_shipped_functions_judge_text_and_messages_alike(function, answer, expected, reward):
    completions = [answer, [{"role": "assistant", "content": answer}]]
    assert function(completions=completions, expected=[expected] * 2) == [reward] * 2


def test_a_function_gets_a_group_with_its_columns_and_cannot_change_the_row():
    seen = []

    def spy(**arguments):
        seen.append(pickle.loads(pickle.dumps(arguments)))
        arguments["prompts"][0].clear()
        return [0, 0]

    prompt = Prompt([5], list(MESSAGES), "4", {"completion": "4", "level": 3})
    scored(rewards_of(spy), prompt)
    assert prompt.content == MESSAGES
    assert seen == [
        {
            "prompts": [MESSAGES, MESSAGES],
            "completions": [[{"role": "assistant", "content": text}] for text in ("4", "five")],
            "completion_ids": [[4, 2], [5]],
            "expected": ["4", "4"],
            "level": [3, 3],
        }
    ]


def test_rewards_are_weighted_and_none_is_left_out():
    async def judge(completions, level):
        return [level[0], None]

    rewards = rewards_of(
        rayft.Reward(function=judge, weight=0.5),
        rayft.Reward(function=lambda **_: torch.tensor([1.0, torch.nan]), name="tensor"),
        rayft.Reward(function=lambda **_: [np.True_, None], name="flag", weight=-1),
    )
    first, second = scores = scored(rewards)
    assert first == Score(1.5, {"judge": 3.0, "tensor": 1.0, "flag": 1.0}) and second.total is None
    assert mean_scores([*scores, Score(0.5, {"judge": 1.0})])["reward/judge"] == 2.0


def test_async_calls_for_different_groups_overlap():
    together = asyncio.Barrier(3)

    async def meet(completions):
        await together.wait()
        return [1, 1]

    rewards = rewards_of(rayft.Reward(function=meet, timeout_s=20))
    pending = [rewards.submit(PROMPT, ["a", "b"], [[1], [2]]) for _ in range(3)]
    assert [one.result()[0].total for one in pending] == [1, 1, 1]


async def raises_later(**_):
    raise KeyError("lost")


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda **_: 1 / 0, r"raised ZeroDivisionError.*line \d+, in <lambda>"),
        (raises_later, "raised KeyError: 'lost'"),
        (lambda **_: sys.exit(3), "raised SystemExit"),
        (lambda **_: threading.Event().wait(), "did not return within 0.3 s"),
        (lambda **_: asyncio.Event().wait(), "did not return within 0.3 s"),
        (lambda **_: [1.0], "returned 1 value for 2 completions"),
        (lambda **_: 1.0, "returned float instead of a list"),
        (lambda **_: ["1", 0], "returned '1'"),
        (lambda **_: [float("inf"), 0], "returned inf"),
        (lambda completions, solution: [0, 0], "raised TypeError.*'solution'"),
    ],
)
def test_a_fault_names_the_function_and_the_row(function, fault):
    timeout_s = 0.3 if "within" in fault else 60
    rewards = rewards_of("exact_match", rayft.Reward(function=function, name="mine", timeout_s=timeout_s))
    with pytest.raises(RewardError, match=f"^The reward function mine, for sums.jsonl:12, {fault}"):
        scored(rewards)


def test_a_key_in_a_constant_is_no_part_of_a_functions_code_or_of_its_errors(tmp_path, monkeypatch):
    def judge(key, marker="</think>"):
        monkeypatch.setenv("JUDGE_API_KEY", key[::-1])
        (tmp_path / "judge.py").write_text(
            f"import os\nAPI_KEY, END_TOKEN = {key!r}, {marker!r}\n"
            f"HEADERS = {{'x-api-key': {key.upper()!r}}}\n"
            "HEADERS['Authorization'] = 'Bearer ' + os.environ['JUDGE_API_KEY']\n"
            "def mine(completions):\n    raise ValueError(API_KEY, END_TOKEN, HEADERS)\n"
        )
        return rewards_of(f"{tmp_path}/judge.py:mine")

    first, replaced, changed = (
        judge(*given).functions[0][1].code()
        for given in (["sk-first"], ["sk-other"], ["sk-first", "</thought>"])
    )
    assert first == replaced != changed
    with pytest.raises(RewardError, match=r"\('\*\*\*', '</think>', .*key': '\*\*\*', .*Bearer \*\*\*'"):
        scored(pickle.loads(pickle.dumps(judge("sk-first"))))


def test_a_group_queued_behind_a_hang_names_the_row_that_hangs():
    rewards = rewards_of(rayft.Reward(function=lambda **_: threading.Event().wait(), timeout_s=0.3))
    rewards.submit(Prompt([1], "first", place="sums.jsonl:3"), ["a"], [[1]])
    with pytest.raises(RewardError, match=r"sums\.jsonl:3, did not return"):
        scored(rewards)


def test_rows_that_lack_what_a_function_needs_are_refused_without_a_call():
    with pytest.raises(RewardError, match=r"sums\.jsonl:12, needs 'solution', and is given .*level"):
        rewards_of(lambda completions, solution: 1 / 0).check([PROMPT])
    with pytest.raises(RewardError, match="needs the row's own answer"):
        rewards_of("exact_match").check([Prompt([1], "text")])


def test_a_files_function_reaches_another_process_without_the_file(tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "def short(completions):\n    return [*map(len, completions)]\n"
    )
    config = rayft.load_config(None, [*USUAL, f"rewards=[last_number, '{file}:short']"])
    packed = pickle.dumps(checked_rewards(config))
    file.unlink()
    assert [one.by_name for one in scored(pickle.loads(packed))] == [
        {"last_number": 1, "short": 1},
        {"last_number": 0, "short": 4},
    ]


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        (["rewards=[exact_match, exact_match]"], "Two rewards are named exact_match"),
        (["rewards=exact_mach"], "exact_match, last_number"),
        (["rewards=[{function: valid_json, wieght: 2}]"], r"Did you mean rewards\[0\].weight"),
        (["rewards=[{function: valid_json, weight: inf}]"], "finite"),
        (["train.best_metric=eval_reward"], "does not measure.*or give rewards"),
        (["rewards=valid_json", "train.best_metric=eval_reward/json"], "eval_reward/valid_json"),
        (["train.eval_prompts=5"], "does nothing without rewards"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, error):
    with pytest.raises(rayft.InputError, match=error):
        checked_rewards(rayft.load_config(None, [*USUAL, *settings]))
