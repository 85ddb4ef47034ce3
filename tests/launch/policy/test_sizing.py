"""Which device a run takes, how many its model needs, and what it asks the autoscaler for."""

import pytest
import transformers

from rayft.checkpoint.manifest import Progress
from rayft.config.loading import load_config
from rayft.errors import SetupError
from rayft.launch.fitting import least_that_fit, with_sharing
from rayft.launch.messages import NodeReady, NodeReport
from rayft.launch.policy.observations import AgentSeen, ClusterSeen, NodeSeen, RunSeen
from rayft.launch.policy.orders import Demand, GiveUp, StartGroup
from rayft.launch.policy.sizing import Supply, check_supply, worker_range, worker_resource
from rayft.launch.policy.supervision import Supervision
from rayft.models.opened import OpenedModel
from rayft.tracking.log.events import Waiting

H100_BYTES = 79 << 30


def config_with(*settings):
    return load_config(None, ["model.name=m", "data.train=d", "train.batch_size=64", *settings])


def node(name, free=8, ready=None):
    agent = AgentSeen(ready=ready or NodeReady(96, None, False, H100_BYTES), report=NodeReport(None, {}))
    return NodeSeen(name, name, 96, 8, free, agent=agent)


def orders_of(supervision, nodes, kind, now=0.0):
    decided = supervision.decide(ClusterSeen(nodes), RunSeen(Progress(5)), now)
    return [order for order in decided if isinstance(order, kind)]


@pytest.mark.parametrize(
    ("device", "offered", "before", "expected"),
    [
        ("auto", {"CPU": 4}, "", "CPU"),
        ("auto", {"CPU": 4, "GPU": 8}, "cpu", "GPU"),
        ("auto", {"CPU": 4}, "gpu", "GPU"),
        ("gpu", {"CPU": 4}, "", "GPU"),
        ("cpu", {"CPU": 4, "GPU": 8}, "gpu", "CPU"),
    ],
)
def test_a_run_waits_for_gpus_if_it_asks_for_them_is_offered_them_or_has_used_them(
    device, offered, before, expected
):
    assert worker_resource(device, offered, before) == expected


def test_only_a_run_that_would_wait_in_vain_is_refused():
    config = config_with("parallel.device=gpu", "parallel.workers=16")
    check_supply(config, Supply("GPU"), present=8)
    with pytest.raises(SetupError, match="has 8 GPUs at most"):
        check_supply(config, Supply("GPU", limit=8), present=0)
    with pytest.raises(SetupError, match="this machine has no GPU"):
        check_supply(config, Supply("GPU", is_one_machine=True), present=0)


def test_a_model_that_needs_two_nodes_waits_for_two(tmp_path):
    """70B in full: 16 bytes for each parameter are 1.1 TB, and eight H100s hold 0.68 TB."""
    transformers.LlamaConfig(
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
    ).save_pretrained(tmp_path)
    config = config_with(f"model.name={tmp_path}", "lora=null")
    fitting = least_that_fit(config, OpenedModel(config.model), 512, Supply("GPU"))
    supervision = Supervision(config, Supply("GPU"), fitting, 100)
    [waiting] = orders_of(supervision, [node("a")], Waiting | StartGroup)
    assert "for the model to fit, and has 8" in waiting.cause
    [start] = orders_of(supervision, [node("a"), node("b")], StartGroup)
    assert start.workers == {"a": 8, "b": 8}


@pytest.mark.parametrize(
    ("workers", "nodes", "demand"),
    [
        ("auto", [], Demand(1, 0)),
        ("[8,20]", [], Demand(16, 0)),
        ("[20,20]", [], Demand(20, 0)),
        ("[8,16]", [node("a"), node("b", free=5)], Demand(16, 3)),
        ("[8,16]", [node("a"), node("b", ready=SetupError("no mount"))], Demand(24, 0)),
    ],
)
def test_it_asks_for_whole_nodes_beside_those_that_it_cannot_use(workers, nodes, demand):
    supervision = Supervision(
        config_with(f"parallel.workers={workers}"), Supply("GPU", 32, 8), lambda *_: 1, 100
    )
    assert orders_of(supervision, nodes, Demand) == [demand]


@pytest.mark.parametrize(
    ("kind", "longest", "setting", "most"),
    [
        ("llama", 65536, "auto", 16),
        ("llama", 4096, "auto", 2),
        ("mamba", 65536, "auto", 2),
        ("llama", 9, 3, 6),
    ],
)
def test_workers_go_beyond_the_batch_size_only_where_they_can_share(tmp_path, kind, longest, setting, most):
    transformers.AutoConfig.for_model(kind, num_hidden_layers=1).save_pretrained(tmp_path)
    settings = [
        "data.train=x",
        "data.max_length=131072",
        "train.batch_size=2",
        f"parallel.sequence={setting}",
    ]
    config = load_config(None, [f"model.name={tmp_path}", *settings])
    supply = with_sharing(Supply("GPU"), config, OpenedModel(config.model), longest)
    assert worker_range(config, supply.for_an_example).most == most


def test_an_estimate_that_no_node_comes_to_meet_is_put_to_the_test():
    supervision = Supervision(config_with(), Supply("GPU"), lambda *_: 16, 100)
    starts = [orders_of(supervision, [node("a")], StartGroup | GiveUp, now) for now in (0, 290, 310)]
    assert [[start.workers for start in one] for one in starts] == [[], [], [{"a": 8}]]
    resumed = Supervision(config_with(), Supply("GPU", has_trained_on=8), lambda *_: 16, 100)
    assert orders_of(resumed, [node("a")], StartGroup)


def test_nodes_that_stay_unfit_are_not_paid_for_until_the_longest_wait_is_over():
    config = config_with("parallel.workers=16", "parallel.max_wait_s=604800")
    supervision = Supervision(config, Supply("GPU", 32, 8), lambda *_: 1, 100)
    nodes = [node("a"), node("b", ready=SetupError("no mount"))]
    when, [order] = next(
        (now, found) for now in range(0, 4000, 20) if (found := orders_of(supervision, nodes, GiveUp, now))
    )
    assert 1800 < when < 1900
    assert "no mount" in str(order.cause)
