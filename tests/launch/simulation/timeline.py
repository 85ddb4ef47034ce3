"""Simulated time. Each thread of each driver is a greenlet, which runs until it sleeps."""

import heapq
import itertools

import greenlet

from rayft.process import Clock

TICK_S = 1.0


class Killed(BaseException):
    """Unwinds a thread whose process is gone."""


class Timeline:
    def __init__(self):
        self.now = 1000.0
        self._queue, self._order, self._main = [], itertools.count(), greenlet.getcurrent()

    def at(self, when, work):
        heapq.heappush(self._queue, (when, next(self._order), greenlet.greenlet(work, self._main)))

    def sleep(self, seconds):
        heapq.heappush(self._queue, (self.now + seconds, next(self._order), greenlet.getcurrent()))
        self._main.switch()

    def run_for(self, seconds):
        until = self.now + seconds
        while self._queue and self._queue[0][0] <= until:
            self.now, _, thread = heapq.heappop(self._queue)
            thread.switch()
        self.now = until

    def close(self):
        while self._queue:
            heapq.heappop(self._queue)[2].throw()


class ProcessClock(Clock):
    """A driver's process, which may be suspended or killed."""

    def __init__(self, timeline, random):
        self.frozen_until, self.is_killed = 0.0, False
        self._timeline, self._random = timeline, random
        self._skew_s = random.uniform(-60, 60)

    def now(self):
        return self._timeline.now

    def date(self):
        return self._timeline.now + self._skew_s

    def sleep(self, seconds):
        self.wait(max(seconds, TICK_S))

    def wait(self, seconds):
        self._timeline.sleep(seconds)
        while self._timeline.now < self.frozen_until:
            self._timeline.sleep(self.frozen_until - self._timeline.now)
        if self.is_killed:
            raise Killed

    def some_seconds(self, least, most):
        return self._random.uniform(least, most)

    def in_background(self, work):
        def until_killed():
            try:
                work()
            except Killed:
                return

        self._timeline.at(self._timeline.now, until_killed)
