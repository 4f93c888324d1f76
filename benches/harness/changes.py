"""Timing changes that may be coalesced: from the produce call until Redis shows that change or a later one.

Each key's values count up, so the square in Redis tells how far the key has come.
"""

import math
import random
import select
import socket
import time
from array import array
from collections import defaultdict, deque

import redis

from harness.contender import Contender, Stage
from harness.freshness import NOTIFICATION, TICK_SECONDS, subscription
from harness.jobs import FAILING_VALUE, HANGING_VALUE, UNREACHABLE_VALUE
from harness.processes import RunFailed
from harness.results import Figures, percentile
from harness.streams import CLEARING_VALUE, Generator, color

WARM_UP_SECONDS = 4
TIMED_SECONDS = 8
DRAIN_SECONDS = 60
#: One key in this many fails, and as many others need the API that is down.
TROUBLED_EVERY = 40
#: The share of all changes that go to the key which hangs.
HANGING_SHARE = 0.05


class Observer:
    def __init__(self, connection: socket.socket, client: redis.Redis) -> None:
        self.latencies_ms: list[float] = []
        self.unseen = 0
        self._connection, self._client = connection, client
        #: By key: each value that is not in Redis yet, with when it was produced if it is timed.
        self._produced: defaultdict[int, deque[tuple[int, float | None]]] = defaultdict(deque)
        self._unread = b""

    def expect(self, key: int, value: int, *, is_timed: bool) -> None:
        self._produced[key].append((value, time.monotonic() if is_timed else None))
        self.unseen += 1

    def listen_until(self, deadline: float) -> None:
        while select.select([self._connection], [], [], max(0, deadline - time.monotonic()))[0]:
            self._unread += self._connection.recv(1 << 16)
            now, matches = time.monotonic(), list(NOTIFICATION.finditer(self._unread))
            if matches:
                self._unread = self._unread[matches[-1].end() :]
                self._look_at([int(match[1]) for match in matches], now)
            if now > deadline:
                return

    def _look_at(self, keys: list[int], now: float) -> None:
        squares = self._client.mget([f"color:{color(key)}:square" for key in keys])
        for key, square in zip(keys, squares, strict=True):
            produced, shown = self._produced[key], math.isqrt(int(square or 0))
            while produced and produced[0][0] <= shown:
                self.unseen -= 1
                if (began := produced.popleft()[1]) is not None:
                    self.latencies_ms.append((now - began) * 1000)


def _trouble(key: int) -> int | None:
    return HANGING_VALUE if key == 0 else {1: FAILING_VALUE, 2: UNREACHABLE_VALUE}.get(key % TROUBLED_EVERY)


def measure(stage: Stage, contender: Contender, generator: Generator) -> Figures:
    keys = stage.workload.stream.keys
    # A key that is never drawn has nothing in Redis, like one that is cleared.
    generator.latest[:] = array("H", [CLEARING_VALUE] * keys)
    return time_changes(stage, contender, generator, keys)


def time_changes(stage: Stage, contender: Contender, generator: Generator, keys: int) -> Figures:
    """Changes the first `keys` keys at the workload's rate."""
    workload, latest, draw = stage.workload, generator.latest, random.Random(3).random
    rate, sent = workload.records_per_second, 0
    producer = stage.kafka.producer(linger_ms=0)
    producer.list_topics(stage.topic, timeout=30)
    contender.processes[0].wait_until("ready", contender.is_ready)

    def produce(observer: Observer, *, is_timed: bool) -> None:
        key = int((keys + 1) ** draw()) - 1 if workload.stream.skewed else int(keys * draw())
        if workload.is_troubled and draw() < HANGING_SHARE:
            key = 0
        if workload.is_troubled and (value := _trouble(key)):
            latest[key] = value
        else:
            latest[key] += 1
            observer.expect(key, latest[key], is_timed=is_timed)
        record = generator.record(sent, key, change=False)
        producer.produce(stage.topic, record, color(key), key % workload.stream.partitions)

    everything = b"__keyspace@0__:color:c*:square"
    with subscription(stage, everything) as connection, redis.Redis("127.0.0.1", stage.redis.port) as client:
        observer, began = Observer(connection, client), time.monotonic()
        for tick in range(1, round((WARM_UP_SECONDS + TIMED_SECONDS) / TICK_SECONDS) + 1):
            while sent < round(tick * TICK_SECONDS * rate):
                produce(observer, is_timed=sent >= WARM_UP_SECONDS * rate)
                sent += 1
            producer.poll(0)
            observer.listen_until(began + tick * TICK_SECONDS)
        deadline = time.monotonic() + DRAIN_SECONDS
        while observer.unseen:
            if time.monotonic() > deadline:
                raise RunFailed(f"{observer.unseen} changes never reached Redis")
            observer.listen_until(time.monotonic() + TICK_SECONDS)
    contender.cpu_seconds()
    return {"p50_ms": percentile(observer.latencies_ms, 50), "p99_ms": percentile(observer.latencies_ms, 99)}
