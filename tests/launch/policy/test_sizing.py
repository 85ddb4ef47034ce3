"""Which device a run takes, how many its model needs, and what it asks the autoscaler for."""

from types import SimpleNamespace

import pytest
import transformers

from rayft.checkpoint.manifest import Progress
from rayft.config.loading import load_config
from rayft.engine.job import Loaded
from rayft.errors import ConfigError, SetupError
from rayft.execution import ExecutionPlan
from rayft.launch import fitting
from rayft.launch.fitting import least_that_fit, with_sharing
from rayft.launch.messages import NodeReady, NodeReport
from rayft.launch.policy.orders import AgentSeen, ClusterSeen, Demand, GiveUp, NodeSeen, RunSeen, StartGroup
from rayft.launch.policy.sizing import Supply, check_supply, worker_range, worker_resource
from rayft.launch.policy.supervision import Supervision
from rayft.models.opened import OpenedModel
from rayft.run.live.opening import Opening
from rayft.tracking.console.terminal import Console
from rayft.tracking.log.events import Notice, Waiting
from tests.support.tiny import save_model, tiny_config, token_rows, write_rows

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
    least = least_that_fit(config, OpenedModel(config.model), 512, Supply("GPU"))
    supervision = Supervision(config, Supply("GPU"), least, 100)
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


def test_nodes_that_the_autoscaler_has_refused_are_not_waited_for():
    supervision = Supervision(config_with(), Supply("GPU", 10**9), lambda *_: 16, 100)
    assert not orders_of(supervision, [node("a")], StartGroup)
    decided = supervision.decide(ClusterSeen([node("a")], limit=15), RunSeen(Progress(5)), 10)
    assert [order.workers for order in decided if isinstance(order, StartGroup)] == [{"a": 8}]


def test_nodes_that_stay_unfit_are_not_paid_for_until_the_longest_wait_is_over():
    config = config_with("parallel.workers=16", "parallel.max_wait_s=604800")
    supervision = Supervision(config, Supply("GPU", 32, 8), lambda *_: 1, 100)
    nodes = [node("a"), node("b", ready=SetupError("no mount"))]
    when, [order] = next(
        (now, found) for now in range(0, 4000, 20) if (found := orders_of(supervision, nodes, GiveUp, now))
    )
    assert 1800 < when < 1900
    assert "no mount" in str(order.cause)


def test_the_wait_for_the_nodes_of_an_estimate_is_limited_from_when_the_first_is_paid_for():
    config, day = config_with("parallel.workers=[8,32]", "parallel.max_wait_s=604800"), 86400
    supervision = Supervision(config, Supply("GPU", 32, 8), lambda *_: 16, 100)
    assert not orders_of(supervision, [], StartGroup | GiveUp)
    starts = [orders_of(supervision, [node("a")], StartGroup | GiveUp, day + s) for s in (0, 14000, 15000)]
    assert [[start.workers for start in one] for one in starts] == [[], [], [{"a": 8}]]


@pytest.mark.parametrize(
    ("limit", "fits", "least"),
    [
        (64, lambda workers: True, 4),
        (2, lambda workers: True, 1),
        (None, lambda workers: True, 1),
        (64, lambda workers: workers >= 20 and workers % 8 == 0, 24),
        (64, lambda workers: False, 65),
    ],
)
def test_the_fewest_workers_need_no_offloading_if_they_can_be_had(tmp_path, monkeypatch, limit, fits, least):
    def scenario(config, sizes, hardware, workers, longest):
        return SimpleNamespace(
            layout=lambda: SimpleNamespace(fits=fits(workers), offloaded_blocks=workers < 4)
        )

    monkeypatch.setattr(fitting, "Scenario", scenario)
    transformers.LlamaConfig(num_hidden_layers=1).save_pretrained(tmp_path)
    config = config_with(f"model.name={tmp_path}", "lora=null")
    assert (
        least_that_fit(config, OpenedModel(config.model), 512, Supply("GPU", limit))(H100_BYTES, 8) == least
    )


@pytest.mark.parametrize(
    ("resource", "nodes", "workers", "notices"),
    [
        ("CPU", 1, [2], []),
        ("CPU", 13, [1] * 12, ["parallel.sequence=2 does not divide 13 workers, so 12 are used."]),
        ("GPU", 2, [8, 8], []),
    ],
)
def test_a_fixed_degree_divides_the_workers(resource, nodes, workers, notices):
    supervision = Supervision(config_with("parallel.sequence=2"), Supply(resource), lambda *_: 1, 100)
    *told, start = orders_of(supervision, [node(str(at)) for at in range(nodes)], Notice | StartGroup)
    assert (list(start.workers.values()), [one.cause for one in told]) == (workers, notices)


def test_a_degree_beyond_the_machine_is_refused():
    with pytest.raises(SetupError, match="sequence is 2, but the cluster has 1 GPU at most"):
        check_supply(config_with("parallel.sequence=2"), Supply("GPU", is_one_machine=True), present=1)


def test_workers_that_turn_out_not_to_share_are_said_to_be_idle():
    supervision = Supervision(
        config_with("train.batch_size=2"), Supply("GPU", for_an_example=4), lambda *_: 1, 9
    )
    assert orders_of(supervision, [node("a")], StartGroup)
    seen = ClusterSeen([node("a")], [Loaded(ExecutionPlan(precision="bf16"), [])])
    [notice] = [one for one in supervision.decide(seen, RunSeen(Progress(5)), 1) if isinstance(one, Notice)]
    assert "6 of 8 workers will be idle" in notice.cause


def test_data_too_long_to_be_shared_is_refused_before_nodes_are_asked_for(tmp_path, monkeypatch):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 8}
    rope |= {"factor": 32.0, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    model, data = (
        save_model(tmp_path / "model", rope_parameters=rope),
        write_rows(tmp_path / "a.jsonl", token_rows(4)),
    )
    opening = Opening(tiny_config(model, tmp_path, f"data.train={data}", "parallel.sequence=2"))
    prepared = SimpleNamespace(longest=24, has_images=False)
    monkeypatch.setattr(opening.examples, "prepare", lambda *_, **__: prepared)
    with pytest.raises(ConfigError, match="depends on the longest example"):
        opening.prepare_data(Console())
