"""Flink, in Java and in Python, as contenders. All their tuning is here; the jobs are in benches/peers."""

import json
import mmap
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from harness import tools
from harness.contender import Contender, Stage
from harness.processes import Process, spawn

PROGRESS_BYTES = 4096
SLOT_WORDS = 8

LOOPBACK = {
    "jobmanager.bind-host": "127.0.0.1",
    "taskmanager.bind-host": "127.0.0.1",
    "rest.bind-address": "127.0.0.1",
    "rest.bind-port": "0",
    # A failure ends the run; it must not be timed as a slow one.
    "restart-strategy.type": "none",
}
TUNING = {
    "pipeline.object-reuse": "true",
    "pipeline.generic-types": "false",
    "state.backend.type": "hashmap",
    "taskmanager.memory.network.min": "16mb",
    "taskmanager.memory.network.max": "16mb",
}
JVM = ["-XX:+UseParallelGC", "-Xmx512m", "-Dio.netty.leakDetection.level=disabled"]


class Flink(Contender):
    """Each operator has a slot in a mapped file: the records that it finished, and whether it is running."""

    def __init__(self, process: Process, words: memoryview) -> None:
        super().__init__([process])
        self._words = words

    def is_ready(self) -> bool:
        return any(self._words[1::SLOT_WORDS])

    def finished_records(self) -> int:
        return sum(self._words[::SLOT_WORDS])


@contextmanager
def _launch(stage: Stage, command: Sequence[object], environment: dict[str, str] | None = None) -> Iterator[Contender]:
    progress = stage.directory / "progress"
    progress.write_bytes(bytes(PROGRESS_BYTES))
    with progress.open("r+b") as file:
        words = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
    # Flink unpacks jars into the temporary directory, and a killed JVM leaves them there.
    with tempfile.TemporaryDirectory() as scratch:
        java_options = f"-Djava.io.tmpdir={scratch} -Djava.net.preferIPv4Stack=true -XX:-UsePerfData"
        environment = {"TMPDIR": scratch, "JAVA_TOOL_OPTIONS": java_options, **(environment or {})}
        with spawn(command, stage.directory / "flink.log", environment=environment) as process:
            yield Flink(process, words)


def _settings(directory: Path) -> dict[str, str]:
    return {**LOOPBACK, "execution.checkpointing.dir": (directory / "checkpoints").as_uri()}


@contextmanager
def start_java(stage: Stage, mode: str) -> Iterator[Contender]:
    workload = stage.workload
    settings, jvm = {**_settings(stage.directory), **TUNING}, list(JVM)
    if workload.records_per_second:
        # Hands each record to the next task at once. By default a buffer waits up to 100 ms to fill.
        settings["execution.buffer-timeout.interval"] = "0ms"
        # The optimising compiler's bursts lengthen the tail, and at this rate its code is not needed.
        jvm.append("-XX:TieredStopAtLevel=1")
    options = {
        "topic": stage.topic,
        "api-port": stage.api.port,
        "redis-port": stage.redis.port,
        "progress": stage.directory / "progress",
        "parallelism": workload.flink_parallelism,
        "in-flight": workload.in_flight,
        "mode": mode,
        "kafka.bootstrap.servers": stage.kafka.brokers,
        "kafka.group.id": stage.name,
        "kafka.max.poll.records": 2000,
        "kafka.receive.buffer.bytes": -1,
        # librdkafka does not check them either.
        "kafka.check.crcs": "false",
        **{f"flink.{name}": value for name, value in settings.items()},
    }
    command = ["java", *jvm, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", tools.flink_classpath()]
    arguments = [word for name, value in options.items() for word in (f"--{name}", value)]
    with _launch(stage, [*command, "peer.ColorsJob", *arguments]) as contender:
        yield contender


@contextmanager
def start_python(stage: Stage) -> Iterator[Contender]:
    python = tools.pyflink_python()
    connector = ("flink-connector-kafka-", "kafka-clients-", "zstd-jni-", "jackson-")
    settings = {
        "brokers": stage.kafka.brokers,
        "topic": stage.topic,
        "api_port": stage.api.port,
        "redis_port": stage.redis.port,
        "progress": str(stage.directory / "progress"),
        "parallelism": 2,
        "jars": [jar.as_uri() for jar in tools.flink_jars().iterdir() if jar.name.startswith(connector)],
        "flink": {**_settings(stage.directory), "python.executable": str(python)},
    }
    command = [python, tools.PEERS / "pyflink_job.py", json.dumps(settings)]
    environment = {"FLINK_LOG_DIR": str(stage.directory), "LD_PRELOAD": str(tools.loopback_library())}
    with _launch(stage, command, environment) as contender:
        yield contender
