"""The actor through which the driver, the controller and the workers talk.

`ray.train.report` would not do: it is a barrier, and takes seconds. The actor dies with the driver.
It passes messages on as bytes, so that it never has to import torch for their types.
"""

import time

from rayft.launch.messages import GroupOrder, Pulse

STOP, HURRY, CLOSED = "stop", "hurry", "closed"


class Mailbox:
    def __init__(self, dozes: bool) -> None:
        """Ray wakes an idle actor 100 times a second, but not one that sleeps in a call. One that `dozes`
        does so in rank 0's heartbeats, and answers everyone later."""
        self._dozes = dozes
        self._attempt: GroupOrder | None = None
        self._claimed: GroupOrder | None = None
        self._orders: set[str] = set()
        self._messages: list[bytes] = []
        self._beats: dict[int, tuple[float, float, int, str]] = {}
        self._port: int | None = None
        self._pause_s = 0.0

    # From the driver

    def order_attempt(self, attempt: GroupOrder) -> None:
        self._attempt, self._orders, self._messages, self._beats, self._port = attempt, set(), [], {}, None

    def order(self, order: str) -> None:
        self._orders.add(order)

    def collect(self, pause_s: float) -> tuple[list[bytes], dict[int, Pulse]]:
        """The others are told how long the driver pauses between its calls, so that they can do the same."""
        self._pause_s = pause_s
        messages, self._messages, now = self._messages, [], time.monotonic()
        return messages, {rank: Pulse(now - beat[0], *beat[1:]) for rank, beat in self._beats.items()}

    # From the controller

    def claim(self) -> tuple[GroupOrder | None, bool, float]:
        """An attempt that has not been started yet, whether the run is over, and how long to pause."""
        fresh = self._attempt if self._attempt is not self._claimed else None
        self._claimed = self._attempt
        return fresh, CLOSED in self._orders, self._pause_s

    def claimed(self) -> GroupOrder | None:
        return self._claimed

    def expect(self, number: int, workers: int) -> None:
        """Silence counts from now, so that a worker which freezes before its first beat is missed too."""
        for rank in range(workers):
            self.beat(number, rank, 0.0, 0, "loading")

    def post_about_claimed(self, message: bytes) -> None:
        if self._claimed:
            self.post(self._claimed.number, message)

    # From the workers. Those of an earlier attempt may linger, and are not heard.

    def post(self, number: int, message: bytes) -> None:
        if self._is_current(number):
            self._messages.append(message)

    def beat(self, number: int, rank: int, idle_s: float, step: int, activity: str) -> tuple[set[str], float]:
        if not self._is_current(number):
            return set(), self._pause_s
        self._beats[rank] = time.monotonic(), idle_s, step, activity
        if self._dozes and rank == 0 and activity == "step" and not self._orders:
            time.sleep(self._pause_s / 2)
        return self._orders, self._pause_s

    def meeting_port(self, number: int, port: int | None = None) -> int | None:
        """Rank 0 gives the port that the others ask for."""
        if port and self._is_current(number):
            self._port = port
        return self._port if self._is_current(number) else None

    def _is_current(self, number: int) -> bool:
        return self._attempt is not None and self._attempt.number == number
