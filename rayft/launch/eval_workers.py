"""One group of Ray Train workers that scores a snapshot. A failure ends it: there is no work to save."""

import signal
import tempfile
import time
from typing import TYPE_CHECKING, Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchTrainer

from rayft.config.sections import Config
from rayft.errors import Interrupted, SetupError, TrainingError
from rayft.launch.cluster.connection import usable_cores
from rayft.launch.private_ray.train import WorkersJoinThemselves
from rayft.launch.policy.failures import Failure, failure_from, first_cause
from rayft.launch.train.worker import join_process_group

if TYPE_CHECKING:
    from rayft.data.store.prepared import PreparedData
    from rayft.inference.scoring import Losses
    from rayft.run.stored.snapshot import Snapshot

_WAIT_FOR_FREE_S = 10.0  # Ray's view lags behind the tasks that have just tokenized the data
_PLACEMENT_ATTEMPT_S = 60.0  # Ray Train's own timeout


class _WorkerError(Exception):
    """Its one argument is a Failure."""


class _Trainer(TorchTrainer):
    """Overrides a private method: on Ctrl-C Ray Train would first let its workers finish starting."""

    interrupted = False

    def _register_sigint_handler(self, controller: Any) -> None:
        def end_controller(*_: object) -> None:
            self.interrupted = True
            signal.signal(signal.SIGINT, earlier)
            ray.kill(controller)  # its workers end with it

        earlier = signal.signal(signal.SIGINT, end_controller)


def score_on_workers(config: Config, snapshot: "Snapshot", data: "PreparedData") -> "Losses":
    patience = FailureConfig(controller_failure_limit=int(config.parallel.max_wait_s / _PLACEMENT_ATTEMPT_S))
    with tempfile.TemporaryDirectory(prefix="rayft-") as unused:
        trainer = _Trainer(
            _work,
            # As bytes, so that the controller need not import what they are made of.
            train_loop_config={"task": ray.cloudpickle.dumps((config, snapshot, data))},
            torch_config=WorkersJoinThemselves(),
            scaling_config=_scaling(config, data.eval_examples),
            run_config=RunConfig(name="rayft-eval", storage_path=unused, failure_config=patience),
        )
        try:
            losses: Losses = ray.cloudpickle.loads(trainer.fit().return_value)
        except TrainingFailedError as error:
            raise _explained(error) from None
        except ray.exceptions.RayActorError:
            if trainer.interrupted:
                raise Interrupted("Stopped by SIGINT.") from None
            raise
    return losses


def _scaling(config: Config, examples: int) -> ScalingConfig:
    from rayft.launch.cluster.nodes import most_resources
    from rayft.launch.policy.sizing import takes_one_worker_a_node, worker_range, worker_resource

    possible = most_resources()
    resource = worker_resource(possible)
    wanted, deadline = worker_range(config), time.monotonic() + _WAIT_FOR_FREE_S
    while (free := int(ray.available_resources().get(resource, 0))) < wanted.least:
        if possible.get(resource) != ray.cluster_resources().get(resource):
            break  # the autoscaler may bring more
        if time.monotonic() > deadline:
            raise SetupError(
                f"The evaluation needs {wanted.least} and the cluster has {free} free {resource}s. "
                "Wait for other jobs to end, add nodes, or lower parallel.workers."
            )
        time.sleep(0.5)
    one_per_node = takes_one_worker_a_node(config, resource)
    if one_per_node:
        free = min(free, sum(1 for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")))
    return ScalingConfig(
        num_workers=max(wanted.least, min(wanted.most, free, examples)),
        use_gpu=resource == "GPU",
        resources_per_worker={resource: 1},
        placement_strategy="SPREAD" if one_per_node else "PACK",
    )


def _explained(error: TrainingFailedError) -> Exception:
    raised = getattr(error, "worker_failures", {}).values()
    failures: list[Failure] = [one.args[0] for one in raised if isinstance(one, _WorkerError)]
    if failures:
        return first_cause(failures, {}).as_error()
    cause = next(iter(raised), None) or getattr(error, "controller_failure", error)
    return TrainingError(
        f"The evaluation's workers failed: {' '.join(str(cause).split())[:500]}\n"
        "Run it again, or check the cluster with `rayft doctor`."
    )


def _work(arguments: dict[str, Any]) -> bytes:
    context = ray.train.get_context()
    rank, world_size = context.get_world_rank(), context.get_world_size()
    try:
        import torch

        from rayft.data.feeding.stream import RayFeed
        from rayft.inference.scoring import score
        from rayft.tracking.console.quiet import quiet_libraries

        config, snapshot, data = ray.cloudpickle.loads(arguments["task"])
        ranks_on_node = context.get_local_world_size()
        torch.set_num_threads(max(1, usable_cores() // ranks_on_node))
        first_host = broadcast_from_rank_zero(ray.util.get_node_ip_address())
        join_process_group(rank, world_size, first_host, lambda port: broadcast_from_rank_zero(port or 0))
        with quiet_libraries():
            losses = score(
                config, snapshot, RayFeed(data, config, rank, world_size), data.longest, ranks_on_node
            )
        return bytes(ray.cloudpickle.dumps(losses))
    except Exception as error:
        raise _WorkerError(failure_from(error, None, 0)) from None
