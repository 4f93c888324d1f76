"""Timing each change from its produce call to its write in Redis, which a keyspace notification announces."""

import re
import select
import socket
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager

import redis

from harness.contender import Contender, Stage
from harness.measure import follow
from harness.processes import RunFailed
from harness.results import Figures, percentile
from harness.streams import Generator, color

WARM_UP_SECONDS = 3
TIMED_SECONDS = 5
TICK_SECONDS = 0.002
#: One key in five is watched, which keeps the observer's own load small.
WATCH_EVERY = 5
PATTERN = b"__keyspace@0__:color:c*[05]:square"
NOTIFICATION = re.compile(rb"color:c(\d+):square\r\n\$3\r\nset\r\n")


class Observer:
    """Pairs each watched key's writes with its records, in order."""

    def __init__(self, connection: socket.socket) -> None:
        self.latencies_ms: list[float] = []
        self.unseen = 0
        self._connection = connection
        self._produced: defaultdict[int, deque[float]] = defaultdict(deque)
        self._unread = b""

    def expect(self, key: int) -> None:
        self._produced[key].append(time.monotonic())
        self.unseen += 1

    def listen_until(self, deadline: float) -> None:
        while select.select([self._connection], [], [], max(0, deadline - time.monotonic()))[0]:
            received, now, end = self._connection.recv(1 << 16), time.monotonic(), 0
            if not received:
                raise RunFailed("Redis closed the subscription")
            self._unread += received
            for match in NOTIFICATION.finditer(self._unread):
                end = match.end()
                if produced := self._produced[int(match[1])]:
                    self.latencies_ms.append((now - produced.popleft()) * 1000)
                    self.unseen -= 1
            self._unread = self._unread[end:]

    def listen_for_all(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.unseen:
            if time.monotonic() > deadline:
                raise RunFailed(f"{self.unseen} changes never reached Redis")
            self.listen_until(time.monotonic() + 0.002)

    def hears_anything(self, seconds: float) -> bool:
        return bool(select.select([self._connection], [], [], seconds)[0])


@contextmanager
def subscription(stage: Stage, pattern: bytes = PATTERN) -> Iterator[socket.socket]:
    """A connection on which Redis announces the writes of the watched keys."""
    with redis.Redis("127.0.0.1", stage.redis.port) as client:
        client.config_set("notify-keyspace-events", "K$")
    with socket.create_connection(("127.0.0.1", stage.redis.port)) as connection:
        connection.sendall(b"PSUBSCRIBE " + pattern + b"\r\n")
        connection.recv(1 << 16)
        yield connection


def measure(stage: Stage, contender: Contender, generator: Generator) -> Figures:
    """The topic already holds the generator's records, as a first warm-up. A second one runs at the offered rate."""
    stream, rate = stage.workload.stream, stage.workload.records_per_second
    producer = stage.kafka.producer(linger_ms=0)
    producer.list_topics(stage.topic, timeout=30)
    sent = stream.records

    def offer(seconds: float, observer: Observer) -> None:
        nonlocal sent
        began, first = time.monotonic(), sent
        for tick in range(1, round(seconds / TICK_SECONDS) + 1):
            while sent - first < round(tick * TICK_SECONDS * rate):
                # Keys take turns, so no contender can merge two changes of one key into one write.
                key = sent % stream.keys
                record = generator.record(sent, key, change=True)
                if key % WATCH_EVERY == 0:
                    observer.expect(key)
                producer.produce(stage.topic, record, color(key), key % stream.partitions)
                sent += 1
            producer.poll(0)
            observer.listen_until(began + tick * TICK_SECONDS)

    follow(stage, contender, sent)
    with subscription(stage) as connection:
        warm_up = Observer(connection)
        offer(WARM_UP_SECONDS, warm_up)
        follow(stage, contender, sent)
        warm_up.listen_until(time.monotonic() + 0.05)

        observer, began, cpu_before = Observer(connection), time.monotonic(), contender.cpu_seconds()
        offer(TIMED_SECONDS, observer)
        seconds = time.monotonic() - began
        observer.listen_for_all(20)
        cpu_seconds = contender.cpu_seconds() - cpu_before
    (stage.directory / "latencies_ms.txt").write_text("".join(f"{ms:.3f}\n" for ms in observer.latencies_ms))
    follow(stage, contender, sent)
    return {
        "records_per_second": TIMED_SECONDS * rate / seconds,
        "cpu_us": cpu_seconds / (TIMED_SECONDS * rate) * 1e6,
        "p50_ms": percentile(observer.latencies_ms, 50),
        "p99_ms": percentile(observer.latencies_ms, 99),
    }
