"""What a chunked document costs when it comes again with the same text."""

import select

from harness.contender import Contender, Stage
from harness.freshness import subscription
from harness.measure import follow
from harness.results import Figures
from harness.streams import Generator, color

QUIET_SECONDS = 1.5


def measure(stage: Stage, contender: Contender) -> Figures:
    """Each document comes twice more: as it was, and with another `id`, which the rules write."""
    stream = stage.workload.stream
    follow(stage, contender, stream.records)
    calls = stage.api.stats()["calls"]
    with subscription(stage, b"__keyspace@0__:color:*:vector:*") as connection:
        producer = stage.kafka.producer(linger_ms=100)
        for start in (b'{"id":', b'{"id":1'):
            for key, record in Generator(stream):
                producer.produce(stage.topic, record.replace(b'{"id":', start), color(key), key % stream.partitions)
        producer.flush()
        follow(stage, contender, 3 * stream.records)
        notices = b""
        while select.select([connection], [], [], QUIET_SECONDS)[0]:
            notices += connection.recv(1 << 16)
    return {"rewritten_vectors": notices.count(b"pmessage"), "repeated_calls": stage.api.stats()["calls"] - calls}
