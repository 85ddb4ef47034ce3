"""The learner's samples are those of the weights as they are, on any layout, sharded or whole."""

import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from rayft.engine.loading import load
from rayft.engine.ranks import Ranks
from rayft.sampling.request import Request
from tests.support.ranks import on_ranks, train_bare
from tests.support.runs import T5
from tests.support.tiny import save_model, tiny_config, token_rows

# On three ranks the last has fewer than the others. The longest has room for only four tokens.
REQUESTS = [Request([9 + at] * size, (at, 100 + at), 6) for at, size in enumerate([3, 17, 1, 252, 8])]
SHARDED, ZERO3 = "sampling.cache_tokens=0", "parallel.strategy=zero3"


def sample_between_steps(_, job, feed):
    """Each request's samples before a step and after, with their largest distance from the trainer."""
    learner, found = load(job, ranks := Ranks())[0], {}
    for step, batch in enumerate(feed.train_batches(1, 2)):
        requests = REQUESTS[ranks.rank :: ranks.count]
        groups = dict(learner.sample(requests, 1.0))
        for at, samples in groups.items():
            found[step, at * ranks.count + ranks.rank] = [one.token_ids for one in samples]
        if learner.plan.sequence == 1:  # or the ranks of a group would have to give the same sequences
            pairs = [(requests[at].prompt, one) for at in groups for one in groups[at]]
            examples = [(learner.framing.exchange(prompt, one.token_ids),) for prompt, one in pairs]
            own = {id(sequence): logprobs.tolist() for sequence, logprobs in learner.logprobs(examples)}
            for (sequence,), (_, one) in zip(examples, pairs, strict=True):
                assert one.logprobs == pytest.approx(own[id(sequence)], abs=1e-4)
        split = learner.split(batch)
        metrics, _ = learner.all_reduce(learner.forward_backward(split), split)
        learner.optim_step(0.05, metrics["grad_norm"])
    return found, learner.plan.cache_tokens


def samples_of(model, storage, workers, *settings, node_sizes=None):
    config = tiny_config(model, storage, *settings)
    run = train_bare(config, token_rows(8), workers, node_sizes=node_sizes, function=sample_between_steps)
    assert all(bool(cache) == (SHARDED not in settings) for _, cache in run.results)
    return {key: ids for found, _ in run.results for key, ids in found.items()}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "tuning", "workers", "layouts"),
    [
        ("llama", "lora.r=4", 3, [["parallel.reshard=false"], [SHARDED]]),
        slow("llama", "lora=null", 3, [[], [ZERO3], [ZERO3, SHARDED]]),
        slow(
            "llama",
            "lora.quantize_base=nf4",
            2,
            [["parallel.offload=true"], [SHARDED, "parallel.sequence=2"]],
        ),
        slow("t5", "lora.r=4", 2, [[], [SHARDED]]),
    ],
)
def test_samples_are_the_same_on_any_layout_and_have_the_trainers_logprobs(
    llama, tmp_path, kind, tuning, workers, layouts
):
    model = llama if kind == "llama" else save_model(tmp_path / "t5", "t5", T5)
    alone = samples_of(model, tmp_path, 1, tuning, "parallel.reshard=auto")
    assert len(alone) == 2 * len(REQUESTS) and alone[0, 1] != alone[1, 1]
    for layout in layouts:
        assert samples_of(model, tmp_path, workers, tuning, *layout) == alone


@pytest.mark.slow
def test_under_hybrid_sharding_a_worker_gathers_within_its_node(llama, tmp_path):
    hybrid = samples_of(llama, tmp_path, 4, "parallel.hybrid=true", node_sizes=(2, 2))
    assert hybrid == samples_of(llama, tmp_path, 1)


def sample_after_a_step(_, job, feed):
    learner = load(job, Ranks())[0]
    batch = learner.split(next(feed.train_batches(1, 1)))
    learner.optim_step(0.05, learner.all_reduce(learner.forward_backward(batch), batch)[0]["grad_norm"])
    [(_, [sample])] = learner.sample([Request([9], (0,), 6)], 1.0)
    [(_, logprobs)] = learner.logprobs([(learner.framing.exchange([9], sample.token_ids),)])
    return sample.logprobs, logprobs.tolist()


def test_a_sharded_model_samples_without_the_dropout_of_its_last_pass(llama, tmp_path):
    """That pass fed one token, as an idle rank's does, and so does each step of the sampler."""
    config = tiny_config(llama, tmp_path, "lora.dropout=0.5", SHARDED)
    rows = [{"input_ids": [9, 8], "labels": [-100, 8]}]
    [(sampled, scored)] = train_bare(config, rows, function=sample_after_a_step).results
    assert sampled == pytest.approx(scored, abs=1e-4)


def wait_for_a_slow_rank(_):
    ranks = Ranks()
    ranks.all(True)
    dist.group.WORLD.set_timeout(timedelta(seconds=1))
    with ranks.raising_together(ValueError):
        time.sleep(2 * ranks.rank)
    return True


@pytest.mark.slow
def test_a_rank_waits_for_anothers_samples_and_rewards_beyond_the_groups_timeout():
    assert on_ranks(2, wait_for_a_slow_rank) == [True, True]
