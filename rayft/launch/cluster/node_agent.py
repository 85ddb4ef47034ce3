"""A small actor on each node: it makes the node ready to train, and is the driver's eyes and hands there."""

from pathlib import Path

import psutil

from rayft.config.sections import Config
from rayft.environment.checks import check_same_environment, check_this_machine, environment
from rayft.errors import RayftError, SetupError
from rayft.launch.cluster.connection import usable_cores
from rayft.launch.cluster.watched_workers import WatchedWorkers
from rayft.launch.fork.starting import ForkServer
from rayft.launch.messages import NodeReady
from rayft.models.hub import fetch_model
from rayft.storage.location import open_folder


class NodeAgent(WatchedWorkers):
    _server: ForkServer | None = None

    def start_importing(self, server_name: str, strategy: str, node_id: str) -> None:
        self._server = ForkServer.if_possible(server_name, strategy, node_id)
        if self._server:
            self._server.import_ray()

    def prepare(
        self,
        config: Config,
        name: str,
        driver_environment: dict[str, str],
        shared_file: tuple[str, str] | None,
    ) -> NodeReady | RayftError:
        """Check the node and fetch the model, once for all its ranks. A fault is returned, not raised."""
        try:
            check_same_environment(driver_environment, environment(), name)
            check_this_machine(config.parallel.strategy)
            if shared_file:
                _check_storage_is_shared(*shared_file)
            adapter = config.lora.init_from if config.lora else None
            for key, source in (("model.name", config.model.name), ("lora.init_from", adapter)):
                if source and Path(source).is_absolute() and not Path(source).is_dir():
                    raise SetupError(f"{key}: it has no folder {source}. Use a shared disk or a hub id.")
            fetch_model(config)
        except RayftError as error:
            return error if name in str(error) else type(error)(f"Node {name}: {error}")
        python = self._server.python if self._server and self._server.becomes_ready() else None
        return NodeReady(usable_cores(), python, forking_failed=bool(self._server and not python))


def _check_storage_is_shared(run_uri: str, lease_file: str) -> None:
    run = open_folder(run_uri)
    try:
        shared = run.exists(lease_file)
        if shared:
            probe = f"{lease_file}.{psutil.Process().pid}.probe"
            run.write(probe, b"")
            run.delete(probe)
    except OSError as error:
        raise SetupError(f"storage: it cannot write to {run}: {error}. Check its permissions.") from None
    if not shared:
        raise SetupError(
            f"storage: it does not see what the driver wrote to {run}. "
            "Use a folder that all nodes share, or storage=s3://bucket/prefix."
        )
