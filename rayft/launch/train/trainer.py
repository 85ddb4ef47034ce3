"""A TorchTrainer whose controller starts and restarts workers when and where the driver says."""

import copy
import os
import tempfile
from typing import Any
from unittest import mock

from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks import AcceleratorSetupCallback
from ray.train.v2.api import data_parallel_trainer

from rayft.launch.train import worker
from rayft.launch.private_ray.train import (
    Introductions,
    StartWhatIsOrdered,
    TellTheDriver,
    TrainController,
    WorkersJoinThemselves,
)
from rayft.launch.cluster.local import drives_a_local_cluster

_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "15",  # for resources to come free, not for imports
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the driver watches for drains
}


def fit(mailbox: Any, resource: str, wanted_workers: int) -> None:
    """Blocks until the workers have finished or the mailbox is closed."""
    settings = {name: value for name, value in _SETTINGS.items() if name not in os.environ}
    scaling = ScalingConfig(
        num_workers=wanted_workers, use_gpu=resource == "GPU", resources_per_worker={resource: 1}
    )
    with tempfile.TemporaryDirectory(prefix="rayft-") as unused, mock.patch.dict(os.environ, settings):
        trainer = _Trainer(
            worker.main,
            torch_config=WorkersJoinThemselves(),
            scaling_config=scaling,
            run_config=RunConfig(name="rayft", storage_path=unused),
        )
        trainer.mailbox = mailbox
        trainer.fit()


class _Trainer(TorchTrainer):
    """Overrides two private methods, since no argument takes a policy."""

    mailbox: Any

    def _create_default_callbacks(self) -> list[Any]:
        """Of Ray's callbacks only the one that assigns devices; the others start actors that go unused."""
        return [
            AcceleratorSetupCallback(self.backend_config, self.scaling_config),
            Introductions(self.mailbox),
        ]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        arguments["scaling_policy"] = StartWhatIsOrdered(
            copy.copy(self.scaling_config), self.mailbox, is_local=drives_a_local_cluster()
        )
        arguments["failure_policy"] = TellTheDriver(self.run_config.failure_config, self.mailbox)
        with mock.patch.object(data_parallel_trainer, "TrainController", TrainController):
            return super()._initialize_and_run_controller(**arguments)
