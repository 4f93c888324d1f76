"""The floors: what it costs merely to read the records, to pass them on, and to make the calls."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import redis

from harness.contender import Contender, Stage
from harness.processes import Process, RunFailed, spawn
from harness.results import Figures
from harness.tools import api, floor, program

KCAT_RECORDS = 4_000_000
CALLING_SECONDS = 3
PARSED_REPLIES = 40_000
WRK_REQUEST = """
wrk.method = "POST"
wrk.headers["content-type"] = "application/json"
wrk.body = '{"value":123}'
"""


class Relay(Contender):
    """kcat, printing a SET for each record straight into a connection to Redis."""

    def __init__(self, process: Process, client: redis.Redis) -> None:
        super().__init__([process])
        self._client = client

    def is_ready(self) -> bool:
        return True

    def finished_records(self) -> int:
        return int(self._client.info("commandstats").get("cmdstat_set", {"calls": 0})["calls"])


@contextmanager
def relay(stage: Stage) -> Iterator[Relay]:
    connect = f'exec >/dev/tcp/127.0.0.1/{stage.redis.port}; cat <&1 >/dev/null & exec stdbuf -oL "$@"'
    command = ["bash", "-c", connect, "relay", *_consumer(stage), "-f", r"SET color:%k:square 1\n"]
    with spawn(command, stage.directory / "relay.log") as process, redis.Redis("127.0.0.1", stage.redis.port) as client:
        yield Relay(process, client)


def _consumer(stage: Stage) -> list[str]:
    return [program("kcat"), "-C", "-q", "-b", stage.kafka.brokers, "-t", stage.topic, "-o", "beginning"]


def kcat(stage: Stage) -> Figures:
    records = min(KCAT_RECORDS, stage.workload.stream.records)
    with spawn([*_consumer(stage), "-c", records], stage.directory / "kcat.log", keep_stdout=False) as process:
        seconds = _run_to_end(process)
    return _figures(process, records, seconds)


def wrk(stage: Stage) -> Figures:
    script = stage.directory / "post.lua"
    script.write_text(WRK_REQUEST)
    command = [program("wrk"), "-t1", f"-c{stage.workload.in_flight}", f"-d{CALLING_SECONDS}s", "-s", script]
    return _calls(stage, [*command, f"{stage.api.url}/square"])


def awc(stage: Stage) -> Figures:
    return _calls(stage, [floor("awc"), f"{stage.api.url}/square", stage.workload.in_flight, CALLING_SECONDS])


def parse(stage: Stage) -> Figures:
    with spawn([api().with_name("parse"), PARSED_REPLIES], stage.directory / "parse.log") as process:
        seconds = _run_to_end(process)
    return _figures(process, PARSED_REPLIES, seconds)


def _calls(stage: Stage, command: list[object]) -> Figures:
    """Here a "record" is one call."""
    with spawn(command, stage.directory / "floor.log") as process:
        seconds = _run_to_end(process)
    calls = stage.api.stats()["calls"]
    return {**_figures(process, calls, seconds), "calls": calls, "calls_per_second": calls / seconds}


def pull(stage: Stage, endpoint: str, subscription: str) -> Figures:
    records = stage.workload.stream.records
    with spawn([floor("pull"), endpoint, subscription, records], stage.directory / "pull.log") as process:
        seconds = _run_to_end(process)
    return _figures(process, records, seconds)


def _run_to_end(process: Process) -> float:
    while not process.has_finished():
        process.sample()
        if time.monotonic() - process.started > 120:
            raise RunFailed(f"did not finish; see {process.log}")
        time.sleep(0.01)
    process.sample()
    return time.monotonic() - process.started


def _figures(process: Process, count: int, seconds: float) -> Figures:
    return {
        "records_per_second": count / seconds,
        "cpu_us": process.cpu_seconds / count * 1e6,
        "peak_mib": process.peak_bytes / 2**20,
    }
