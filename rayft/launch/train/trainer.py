"""One Ray Train run with its mailbox, in which groups of workers are started and heard from."""

import contextlib
import tempfile
import threading
from collections.abc import Mapping
from typing import Any

import ray
from ray import cloudpickle
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from ray.util.placement_group import PlacementGroup, remove_placement_group

from rayft.launch.cluster.machine import temporary_folder
from rayft.launch.cluster.question import Question, last_line
from rayft.launch.messages import GroupOrder, Pulse, Requests
from rayft.launch.private_ray.train import FollowsOrders
from rayft.launch.train import worker
from rayft.launch.train.backend import WorkersJoinThemselves
from rayft.launch.train.mailbox import Mail, Mailbox
from rayft.redaction import without_secrets

_COLLECTING_S = 0.05
_DRIVER_BEAT_S = 2.0
_SILENCE_S = 15.0
_STARTING_S = 120.0  # for a new mailbox or controller, on a busy machine
_CLAIMING_S = 30.0  # the controller may be starting an earlier group on a node that has gone
_ORDERLY_END_S, _HASTY_END_S = 20.0, 2.0


class _Trainer(FollowsOrders, TorchTrainer):
    introduce = staticmethod(worker.introduce)


class TrainRun:
    def __init__(self, name: str, resource: str, most_workers: int) -> None:
        self.fault: str | None = None  # once the mailbox or the controller is of no more use
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        actor = ray.remote(num_cpus=0, label_selector=here, scheduling_strategy="DEFAULT")(Mailbox)
        self._mailbox: Any = actor.remote()
        self._unused_storage = tempfile.TemporaryDirectory(prefix="rayft-", dir=temporary_folder())
        self._trainer = _Trainer(
            worker.main,
            torch_config=WorkersJoinThemselves(),
            scaling_config=ScalingConfig(
                num_workers=most_workers, use_gpu=resource == "GPU", resources_per_worker={resource: 1}
            ),
            run_config=RunConfig(name=name, storage_path=self._unused_storage.name),
        )
        self._trainer.mailbox = self._mailbox
        self._error: Exception | None = None
        self._number = 0
        self._collecting: Question | None = None
        self._has_answered = False
        self._reservation: PlacementGroup | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._fit, daemon=True)
        self._thread.start()
        # A thread of its own, since the user's `on_step` or the storage may hold up the driver's loop.
        threading.Thread(target=self._show_life, daemon=True).start()

    def start(self, order: GroupOrder) -> None:
        self._number = order.number
        self._mailbox.order.remote(order)

    def request(self, requests: Requests) -> None:
        self._mailbox.request.remote(requests)

    def hear(self) -> tuple[list[object], Mapping[int, Pulse]]:
        """What has come about the latest group."""
        has_ended = not self._thread.is_alive()  # first, or a normal end could pass for a fault
        mail = self._collect()
        if mail and has_ended:
            why = f": {last_line(self._error)}" if self._error else "."
            self.fault = self.fault or f"Ray Train's controller ended{why}"
        if mail and mail.unclaimed_s > (limit := _CLAIMING_S if self._reservation else _STARTING_S):
            self.fault = self.fault or f"Ray Train's controller did not respond for {limit:g} s."
        if mail is None or mail.number != self._number:
            return [], {}
        messages = list(map(cloudpickle.loads, mail.messages))
        for message in messages:
            if isinstance(message, PlacementGroup):
                self._reservation = message
        return messages, mail.pulses

    def ask_to_end(self, error: str | None) -> None:
        """Unless its workers have finished. Ray's dashboard then shows it as errored, or as aborted."""
        with contextlib.suppress(ray.exceptions.RayError):
            if error is None or self.fault:
                self._trainer.abort()
            else:
                self._mailbox.give_up.remote(without_secrets(error))

    def close(self, *, at_once: bool) -> None:
        """Frees all that it holds."""
        with self._unused_storage, contextlib.suppress(ray.exceptions.RayError):
            self._thread.join(_HASTY_END_S if at_once or self.fault else _ORDERLY_END_S)
            self._closed.set()
            self._trainer.kill()
            ray.kill(self._mailbox)
            if self._reservation:  # Ray would keep it until the job ends
                remove_placement_group(self._reservation)

    def _collect(self) -> Mail | None:
        question = self._collecting = self._collecting or Question(self._mailbox.collect.remote())
        if not question.is_answered(_COLLECTING_S):
            if question.silent_s > (limit := _SILENCE_S if self._has_answered else _STARTING_S):
                self.fault = self.fault or f"rayft's message relay did not respond for {limit:g} s."
            return None
        self._collecting, self._has_answered = None, True
        try:
            mail: Mail = question.answer()
        except ray.exceptions.RayError as error:
            self.fault = self.fault or f"rayft's message relay ended: {last_line(error)}"
            return None
        return mail

    def _show_life(self) -> None:
        while not self._closed.wait(_DRIVER_BEAT_S):
            self._mailbox.driver_lives.remote()

    def _fit(self) -> None:
        try:
            self._trainer.fit()
        except Exception as error:
            self._error = error
