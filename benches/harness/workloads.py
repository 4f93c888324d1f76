"""Every workload, as data."""

from dataclasses import dataclass, field, replace
from typing import Literal

from harness import jobs
from harness.jobs import COLORS, DEFAULT_COLORS, HASH_WITH_TTL, ROWS, Job, Table, batched, colors
from harness.services import ApiMode
from harness.streams import Stream
from harness.topics import Topic

SLUICEBOX = ("sluicebox",)
FLINKS = ("flink-unordered", "flink-ordered")
COALESCING_FLINK = "flink-coalescing"

Sink = Literal["stdout", "kafka"] | None
Kind = Literal[
    "backlog",
    "freshness",
    "idle",
    "wide",
    "catch-up",
    "changes",
    "large-states",
    "chunks",
    "pending",
    "backfill",
    "gate",
    "swap",
    "rows",
]


@dataclass(frozen=True)
class Workload:
    name: str
    about: str
    stream: Stream
    #: How it is measured: see `runner.run`.
    kind: Kind = "backlog"
    contenders: tuple[str, ...] = SLUICEBOX
    api: ApiMode = field(default_factory=ApiMode)
    #: Calls at once, for every contender.
    in_flight: int = 256
    records_per_second: int = 0

    #: On two cores a second subtask only adds CPU time.
    flink_parallelism: int = 1
    #: PyFlink would need hours for `stream`, so it gets a short one with the same share of changes.
    pyflink_stream: Stream | None = None

    # The rest is for sluicebox alone.
    job: Job = COLORS
    #: Merged into the configuration, table by table. None removes a setting.
    config: Table = field(default_factory=dict)
    format: str = "json"
    uniform_tail: int = 0
    from_file: bool = False
    sink: Sink = None
    cluster: bool = False
    instances: int = 1
    one_core: bool = False
    #: The endpoint `down` exists, and nothing listens there.
    has_second_api: bool = False
    #: Some keys fail, one hangs, and some need that endpoint.
    is_troubled: bool = False
    #: Admin routes that are asked in turn, without pause, throughout the run.
    admin_queries: tuple[str, ...] = ()

    @property
    def topic(self) -> Topic:
        return Topic(self.stream, self.format, self.uniform_tail)

    @property
    def gated(self) -> bool:
        """Whether it has a control topic."""
        return self.kind == "gate" or self.instances > 1


STEADY = Stream(records=14_000_000, warm_up=9_000_000, change=0.01)
CHURN = Stream(records=450_000, warm_up=320_000)
SHORT_STEADY = Stream(records=3_000_000, warm_up=500_000, change=0.01)
SHORT_CHURN = Stream(records=150_000, warm_up=30_000)
SLOW_API = ApiMode(delay_ms=20)
BY_MESSAGE_KEY = {"source": {"key": None}}

# What the variations are compared with.
STEADY_BASE = Workload("steady-base", "steady, on the short stream of its variations", SHORT_STEADY)
CHURN_BASE = Workload("churn-base", "churn, on the short stream of its variations", SHORT_CHURN)

MAIN = [
    Workload(
        "steady",
        "10,000 keys, 150-byte records, 1% of them change",
        STEADY,
        contenders=(*SLUICEBOX, "baseline", *FLINKS, "pyflink", "kcat"),
        job=DEFAULT_COLORS,
        pyflink_stream=Stream(records=50_000, warm_up=20_000, keys=100, change=0.01),
    ),
    Workload(
        "churn",
        "every record changes; the API answers at once",
        CHURN,
        contenders=(*SLUICEBOX, "baseline", *FLINKS, "pyflink", "wrk", "awc"),
        pyflink_stream=Stream(records=1000, warm_up=400, keys=100),
    ),
    Workload(
        "slow",
        "every record changes; the API takes 20 ms; 1,000 calls in flight",
        Stream(records=250_000, warm_up=170_000),
        contenders=(*SLUICEBOX, *FLINKS, "pyflink", "wrk"),
        api=SLOW_API,
        in_flight=1000,
        pyflink_stream=Stream(records=200, warm_up=60, keys=50),
    ),
    Workload(
        "freshness",
        "5,000 changes a second are offered; the time from produce to Redis",
        Stream(records=50_000, warm_up=50_000, values=range(5, 1000), partitions=1),
        kind="freshness",
        contenders=(*SLUICEBOX, *FLINKS, "relay"),
        records_per_second=5000,
    ),
    Workload(
        "idle",
        "an empty topic: the time until ready, then the CPU used in waiting",
        Stream(records=0, warm_up=0),
        kind="idle",
        contenders=(*SLUICEBOX, "flink-unordered"),
    ),
]

#: Or the draws would be read while most first visits are still pending, and would time those instead.
LITTLE_PENDING = {"limits": {"max_pending": "1 MiB"}}
# One partition, or the parts of the topic would overlap as its partitions are read at different speeds.
WIDE = [
    Workload(
        "wide-1m",
        "a million keys are each visited, then drawn with a skew, then uniformly; 1% of the draws change",
        Stream(records=6_000_000, warm_up=3_000_000, keys=1_000_000, change=0.01, skewed=True, partitions=1),
        kind="wide",
        contenders=(*SLUICEBOX, *FLINKS),
        uniform_tail=4_000_000,
        config=LITTLE_PENDING,
        job=DEFAULT_COLORS,
    ),
    # The first visits are most of the time, so there is one call, in batches.
    Workload(
        "wide-10m",
        "the same with ten million keys",
        Stream(records=11_500_000, warm_up=10_500_000, keys=10_000_000, change=0.01, skewed=True, partitions=1),
        kind="wide",
        uniform_tail=1_000_000,
        config=LITTLE_PENDING,
        job=batched(100, "square"),
    ),
]

NO_BACKLOG = Stream(records=0, warm_up=0, keys=1000, partitions=1)
MILLION_KEYS = Stream(records=1_000_000, warm_up=0, keys=1_000_000, values=range(5, 1000))
WITHOUT_AND_WITH_SINK: tuple[Sink, ...] = (None, "kafka")
WAITING = [
    Workload(
        "catch-up",
        "300,000 changes of 2,000 keys; 40 calls at once to a 20 ms API allow 2,000 calls a second",
        Stream(records=300_000, warm_up=0, keys=2000),
        kind="catch-up",
        contenders=(*SLUICEBOX, COALESCING_FLINK, "flink-ordered"),
        api=SLOW_API,
        in_flight=40,
        job=DEFAULT_COLORS,
    ),
    *(
        Workload(
            name,
            f"{rate:,} changes a second of 200 keys, Zipf-distributed; a 100 ms API has room for 1,280",
            replace(NO_BACKLOG, keys=200, skewed=True),
            kind="changes",
            contenders=(*SLUICEBOX, COALESCING_FLINK, *FLINKS),
            api=ApiMode(delay_ms=100),
            records_per_second=rate,
            job=DEFAULT_COLORS,
        )
        for name, rate in (("hot-keys", 2000), ("hot-keys-light", 800))
    ),
    *(
        Workload(
            f"{name}-sink" if sink else name,
            f"{name}, with a Kafka sink" if sink else about,
            NO_BACKLOG,
            kind="changes",
            api=SLOW_API,
            records_per_second=1000,
            job=jobs.WITH_SECOND_API,
            has_second_api=True,
            is_troubled=name == "troubled",
            sink=sink,
        )
        for sink in WITHOUT_AND_WITH_SINK
        for name, about in {
            "healthy": "1,000 changes a second of 1,000 keys, and a 20 ms API",
            "troubled": "the same, while 2.5% of the keys get 500, a hot one hangs and 2.5% need an API that is down",
        }.items()
    ),
    Workload(
        "pending",
        "a million keys whose calls all fail, then a restart",
        replace(MILLION_KEYS, values=range(jobs.FAILING_VALUE, jobs.FAILING_VALUE + 1), record_bytes=0),
        kind="pending",
        job=DEFAULT_COLORS,
    ),
    Workload(
        "backfill",
        "a backfill makes one call to a 20 ms API for each of a million keys, beside live changes, through a SIGKILL",
        MILLION_KEYS,
        kind="backfill",
        api=SLOW_API,
        in_flight=128,
        records_per_second=1000,
        job=batched(100, "square"),
    ),
]

EMBEDDING_STREAM = Stream(records=80_000, warm_up=10_000, keys=2000)
PATHS = [
    STEADY_BASE,
    CHURN_BASE,
    Workload(
        "jitter",
        "1,000 keys, all change; answers take 0 to 40 ms and overtake each other (for wrong values, not for speed)",
        Stream(records=60_000, warm_up=20_000, keys=1000),
        contenders=(*SLUICEBOX, *FLINKS),
        api=ApiMode(jitter_ms=40),
        in_flight=1000,
    ),
    Workload("10kb", "steady, with 10 KB records", Stream(120_000, 20_000, 1000, 0.01, record_bytes=10_000)),
    Workload("500kb", "steady, with 500 KB records", Stream(2400, 400, 100, 0.01, record_bytes=500_000)),
    Workload("200-fields", "steady, with 200 more fields", Stream(400_000, 80_000, change=0.01, extra_fields=200)),
    Workload(
        "large-replies",
        "1,000 keys whose replies of 1 MB are kept whole, at a cold start and after a restart",
        Stream(records=1000, warm_up=0, keys=1000, values=range(5, 1000)),
        kind="large-states",
        job=jobs.LARGE_REPLIES,
    ),
    Workload(
        "embeddings",
        "churn, with one call whose 1,536 numbers are written as a vector",
        EMBEDDING_STREAM,
        contenders=(*SLUICEBOX, "parse"),
        job=jobs.EMBEDDINGS,
    ),
    Workload(
        "embeddings-base",
        "embeddings, with one number and as long a reply",
        EMBEDDING_STREAM,
        job=jobs.PADDED_EMBEDDINGS,
    ),
    Workload(
        "chunks",
        "1,000 documents of 10 KB are embedded chunk by chunk, and come again with the same text",
        Stream(records=1000, warm_up=0, keys=1000, values=range(5, 1000), record_bytes=10_000),
        kind="chunks",
        job=jobs.CHUNKS,
    ),
    Workload(
        "previous",
        "steady, with a filter that reads `previous`",
        SHORT_STEADY,
        job=COLORS.but(filter="previous == null || record.id > previous.id"),
    ),
    Workload("hash-ttl", "churn, written to a hash with a ttl", SHORT_CHURN, job=HASH_WITH_TTL),
    Workload("hash-ttl-steady", "steady, written to a hash with a ttl", SHORT_STEADY, job=HASH_WITH_TTL),
    Workload("stdout-sink", "steady, every record printed", SHORT_STEADY, sink="stdout"),
    Workload("kafka-sink", "steady, every record sent to a topic", SHORT_STEADY, sink="kafka"),
    Workload("file-source", "steady, read from a file", SHORT_STEADY, from_file=True),
    Workload("https", "churn, over TLS and HTTP/1.1", SHORT_CHURN, api=ApiMode(tls="http/1.1")),
    Workload("http2", "churn, over TLS and HTTP/2", SHORT_CHURN, api=ApiMode(tls="h2")),
    Workload("repartition", "steady, shuffled by key", SHORT_STEADY, config={"source": {"scale": "repartition"}}),
    Workload(
        "cluster", "churn, on a Redis Cluster of three", SHORT_CHURN, job=colors(name="color:{{{key}}}"), cluster=True
    ),
    Workload(
        "admin",
        "steady, while the admin API is queried without pause",
        SHORT_STEADY,
        admin_queries=("/status", "/metrics", "/keys/c1", "/dead-letters"),
    ),
    Workload("steady-one-core", "steady, with sluicebox held to one core", SHORT_STEADY, one_core=True),
    Workload("churn-one-core", "churn, with sluicebox held to one core", SHORT_CHURN, one_core=True),
]

CALLS = [
    CHURN_BASE,
    Workload(
        "overlap",
        "5 keys, a 20 ms API, `overlap`",
        replace(SHORT_CHURN, keys=5),
        api=SLOW_API,
        in_flight=1000,
        job=colors(overlap=True),
    ),
    Workload("batch", "churn, in batches of 100", replace(CHURN, warm_up=100_000), job=batched(100)),
    Workload(
        "cache",
        "100,000 keys ask 100 distinct questions, with `cache`",
        Stream(records=100_000, warm_up=10_000, keys=100_000, values=range(5, 105)),
        job=colors("square", cache="1h"),
    ),
    Workload(
        "rate-limit",
        "three instances under one limit of 1000/s",
        Stream(records=7000, warm_up=2000, keys=7000, partitions=6),
        config={**BY_MESSAGE_KEY, "endpoints": {"math": {"rate_limit": ["1000/s"]}}},
        instances=3,
    ),
    Workload(
        "overload",
        "a 20 ms API takes 50 calls at once and answers 429 beyond; `max_in_flight` is 1,000",
        Stream(records=15_000, warm_up=3000),
        api=ApiMode(delay_ms=20, capacity=50),
        in_flight=1000,
    ),
]

LIVE = [
    Workload(
        "gate",
        "the gate is closed and opened by control messages on Kafka, with a record waiting each time",
        Stream(records=100, warm_up=100, keys=100, values=range(5, 1000), partitions=1),
        kind="gate",
    ),
    Workload(
        "swap",
        "steady on two instances, while the rules are replaced 100 times",
        Stream(records=6_000_000, warm_up=200_000, change=0.01),
        kind="swap",
        config=BY_MESSAGE_KEY,
        instances=2,
    ),
    Workload(
        "rows",
        "the rows job: 150-byte messages from the Pub/Sub emulator to a stand-in for BigQuery",
        Stream(records=25_000, warm_up=0),
        kind="rows",
        contenders=(*SLUICEBOX, "pull"),
        job=ROWS,
    ),
]

FORMAT_STREAM = Stream(records=1_000_000, warm_up=200_000, change=0.01)
FORMATS = [
    Workload(name, f"steady, as {what}", FORMAT_STREAM, format=name)
    for name, what in {
        "json": "JSON, for the other formats to be compared with",
        "avro": "Avro with a Schema Registry",
        "protobuf": "Protobuf with a Schema Registry",
        "debezium": "Debezium events in JSON",
        "debezium-schema": "Debezium events in JSON, each wrapped with its schema",
    }.items()
]

GROUPS = {
    "main": MAIN,
    "wide": WIDE,
    "waiting": WAITING,
    "paths": PATHS,
    "calls": CALLS,
    "live": LIVE,
    "formats": FORMATS,
}
GROUPS["all"] = [workload for group in GROUPS.values() for workload in group]
WORKLOADS = {workload.name: workload for workload in GROUPS["all"]}
