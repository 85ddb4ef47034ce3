"""What `auto` chooses for an 8B model as memory gets short, and after it has run out."""

import itertools

import pytest
import torch
import transformers

from benchmarks.architectures import LLAMA_8B
from rayft.config.sections import ParallelConfig
from rayft.memory.budget import Budget, choose_budget
from rayft.memory.sizes import sizes_of
from rayft.sharding.backend import Placement
from tests.support.tiny import skeleton_of, tiny_config

GIB = 2**30
LONGEST = 4096


@pytest.fixture(scope="module")
def choose(tmp_path_factory):
    folder = tmp_path_factory.mktemp("8b")
    transformers.LlamaConfig.from_dict(LLAMA_8B).save_pretrained(folder)
    sizes = sizes_of(skeleton_of(tiny_config(folder, folder)))
    placement = Placement(torch.device("cuda"), torch.bfloat16, 0, 8, 8, offload=False)
    return lambda free_gib, backoffs=0, share=10**6, **settings: choose_budget(
        ParallelConfig(**settings), sizes, placement, LONGEST, free_gib * GIB, backoffs, share
    )


def test_less_memory_costs_first_tokens_then_whole_weights_then_some_blocks_then_all(choose):
    """The weights take 15 GiB, and the activations of the longest example about 14."""
    roomy, whole, sharded, some, every = (choose(free)[0] for free in (140, 48, 32, 18, 4))
    assert roomy == Budget(16384, 0, reshard=False)
    assert LONGEST <= whole.micro_batch_tokens < 8192 and (whole.recomputed_blocks, whole.reshard) == (
        0,
        False,
    )
    assert (sharded.recomputed_blocks, sharded.reshard) == (0, True)
    assert 0 < some.recomputed_blocks < 32 and some.reshard
    assert every == Budget(LONGEST, 32, reshard=True)


def test_each_backoff_gives_something_up_until_nothing_is_left(choose):
    budgets = []
    for backoffs in range(20):
        budget, can_back_off = choose(80, backoffs)
        budgets.append(budget)
        if not can_back_off:
            break
    assert budgets[-1] == Budget(LONGEST, 32, reshard=True) and 3 <= len(budgets) <= 6
    assert all(before != after for before, after in itertools.pairwise(budgets))
    assert budgets[1].micro_batch_tokens <= budgets[0].micro_batch_tokens / 2


def test_a_backoff_goes_below_what_a_step_really_had(choose):
    assert choose(140, backoffs=1, share=6000)[0].micro_batch_tokens < 6000


def test_settings_that_the_user_fixed_are_never_given_up(choose):
    fixed = {"micro_batch_tokens": 9000, "activation_checkpointing": False, "reshard": False}
    assert choose(4, backoffs=2, **fixed) == (Budget(9000, 0, reshard=False), False)
